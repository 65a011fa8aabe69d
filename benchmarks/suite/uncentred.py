"""Prints how often `CONVERGED` is true, for float32 features that are far from zero.

Each row of the table is least squares and logistic regression, with an intercept and
default settings, from a NumPy start. Either all features are moved from zero, and their
spread along their narrowest combination is 2, 20 or 200 times less than along the widest,
where it is 1. Or one to three are moved, among independent features with a spread of 1.
"""

import collections
import itertools
import warnings

import numpy as np

import adaspider_jax as asj
from benchmarks.harness import reference
from benchmarks.harness.reference import logistic, squares
from benchmarks.harness.tables import table

# The numbers of rows and of parameters, and the seeds.
NARROW = [(2000, size, seed) for size in (4, 12, 40) for seed in range(100, 112)]
WIDE = [(8000, 1100, 100)]


def all_moved(loss, rows, size, seed, narrowing, mean):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(size - 1, size - 1)))[0]
    x = rng.normal(size=(rows, size - 1)) * np.geomspace(1, 1 / narrowing, size - 1) @ basis
    y = labels(loss, x @ coefficients(size, rng), rng)
    x += mean * (1 if seed % 2 else rng.uniform(0, 2, size - 1))
    return np.c_[np.ones(rows), x].astype(np.float32), y


def some_moved(loss, rows, size, seed, count, mean):
    rng = np.random.default_rng(seed)
    x, w = rng.normal(size=(rows, size - 1)), coefficients(size, rng)
    w[:count] *= (0, 0.03, 1)[seed % 3]  # A weak effect is the easiest to miss.
    y = labels(loss, x @ w, rng)
    x[:, :count] += mean
    return np.c_[np.ones(rows), x].astype(np.float32), y


def coefficients(size, rng):
    """Many parameters get smaller ones, or they would separate the classes."""
    return rng.normal(size=size - 1) * (1 if size < 100 else size**-0.5)


def labels(loss, signal, rng):
    y = 3 + signal + rng.normal(size=len(signal))
    if loss is logistic:
        y = 0.5 + signal + rng.logistic(size=len(signal)) > 0
    return y.astype(np.float32)


def count(generate, shapes, variants, mean):
    """The numbers of fits that were claimed or not, and solved or not."""
    counts = collections.Counter()
    for loss, shape, variant in itertools.product((squares, logistic), shapes, variants):
        data = generate(loss, *shape, variant, mean)
        result = asj.minimize(loss, np.zeros(shape[1]), data, seed=shape[2])
        error = reference.error(loss, *data, result.params)
        if shape in WIDE:  # Nothing is promised of standard errors there.
            error = error._replace(distance=0)
        counts[result.converged, error.keeps_promise] += 1
    return [str(counts[kind]) for kind in itertools.product((True, False), repeat=2)]


def main():
    warnings.simplefilter("ignore", asj.ConvergenceWarning)
    families = [
        ("all", all_moved, (2, 20, 200), (0, 10, 100, 1000)),
        ("one to three", some_moved, (1, 2, 3), (100, 1000, 100_000)),
    ]
    rows = [
        [sizes, name, f"{mean:,}", *count(generate, shapes, variants, mean)]
        for sizes, shapes in (("4 to 40", NARROW), ("1,100", WIDE))
        for name, generate, variants, means in families
        for mean in means
    ]
    claims = ["converged, rightly", "converged, wrongly", "not converged, but solved"]
    table(["parameters", "features moved", "by", *claims, "neither"], rows)


if __name__ == "__main__":
    main()
