"""Prints how often `CONVERGED` is true in float32, for features far from zero.

Each row of the table is least squares and logistic regression, with an intercept, 4 to 40
parameters and default settings. Either all features are moved from zero, and their spread
along their narrowest combination is 2, 20 or 200 times less than along the widest, where
it is 1. Or one to three are moved, among independent features with a spread of 1.
"""

import collections
import itertools
import warnings

import jax
import numpy as np
from scipy.special import expit

import adaspider_jax as asj
from benchmarks.suite.tables import table

ROWS, SEEDS, PROMISE = 2000, range(100, 112), 1e-4


def squares(w, example):
    return (example[0] @ w - example[1]) ** 2 / 2


def logistic(w, example):
    return jax.nn.softplus(-example[1] * (example[0] @ w))


def all_moved(loss, size, narrowing, mean, seed):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(size - 1, size - 1)))[0]
    x = rng.normal(size=(ROWS, size - 1)) * np.geomspace(1, 1 / narrowing, size - 1) @ basis
    y = labels(loss, x @ rng.normal(size=size - 1), rng)
    x += mean * (1 if seed % 2 else rng.uniform(0, 2, size - 1))
    return np.c_[np.ones(ROWS), x].astype(np.float32), y


def some_moved(loss, size, count, mean, seed):
    rng = np.random.default_rng(seed)
    x, w = rng.normal(size=(ROWS, size - 1)), rng.normal(size=size - 1)
    w[:count] *= (0, 0.03, 1)[seed % 3]  # A weak effect is the easiest to miss.
    y = labels(loss, x @ w, rng)
    x[:, :count] += mean
    return np.c_[np.ones(ROWS), x].astype(np.float32), y


def labels(loss, signal, rng):
    y = 3 + signal + rng.normal(size=ROWS)
    if loss is logistic:
        y = np.sign(0.5 + signal + rng.logistic(size=ROWS))
    return y.astype(np.float32)


def gap_left(loss, x, y, w):
    """The part of the gap from zero to the optimum that `w` leaves, in float64."""
    x, w = x.astype(float), np.asarray(w, float)
    basis = np.linalg.qr(x)[0]
    if loss is squares:
        best = basis @ (basis.T @ y)
    else:
        best = np.zeros(ROWS)
        for _ in range(12):
            p = expit(-y * best)
            hessian = basis.T * (p * (1 - p)) @ basis
            best += basis @ np.linalg.solve(hessian, basis.T @ (y * p))
    first, last, least = (
        np.mean((z - y) ** 2 / 2 if loss is squares else np.logaddexp(0, -y * z))
        for z in (0 * best, x @ w, best)
    )
    return (last - least) / (first - least)


def count(generate, variants, mean):
    """The numbers of fits that were claimed or not, and solved or not."""
    counts = collections.Counter()
    cases = itertools.product((squares, logistic), (4, 12, 40), variants, SEEDS)
    for loss, size, variant, seed in cases:
        data = generate(loss, size, variant, mean, seed)
        result = asj.minimize(loss, np.zeros(size), data, seed=seed)
        counts[result.converged, gap_left(loss, *data, result.params) <= PROMISE] += 1
    return [str(counts[kind]) for kind in itertools.product((True, False), repeat=2)]


def main():
    warnings.simplefilter("ignore", asj.ConvergenceWarning)
    families = [
        ("all", all_moved, (2, 20, 200), (0, 10, 100, 1000)),
        ("one to three", some_moved, (1, 2, 3), (100, 1000, 100_000)),
    ]
    rows = [
        [name, f"{mean:,}", *count(generate, variants, mean)]
        for name, generate, variants, means in families
        for mean in means
    ]
    claims = ["converged, rightly", "converged, wrongly", "not converged, but solved"]
    table(["features moved", "by", *claims, "neither"], rows)


if __name__ == "__main__":
    main()
