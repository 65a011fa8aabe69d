"""Prints how often `CONVERGED` is true in float32, for features far from zero.

Each row of the table is 216 fits with an intercept and default settings: least squares
and logistic regression, 4 to 40 parameters, and features whose spread along their
narrowest combination is 2, 20 or 200 times less than along the widest, where it is 1.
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


def generate(loss, size, narrowing, mean, seed):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(size - 1, size - 1)))[0]
    x = rng.normal(size=(ROWS, size - 1)) * np.geomspace(1, 1 / narrowing, size - 1) @ basis
    signal = x @ rng.normal(size=size - 1)
    y = 3 + signal + rng.normal(size=ROWS)
    if loss is logistic:
        y = np.sign(0.5 + signal + rng.logistic(size=ROWS))
    x += mean * (1 if seed % 2 else rng.uniform(0, 2, size - 1))
    return np.c_[np.ones(ROWS), x].astype(np.float32), y.astype(np.float32)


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


def main():
    warnings.simplefilter("ignore", asj.ConvergenceWarning)
    rows = []
    for mean in 0, 3, 10, 30, 100, 300, 1000:
        counts = collections.Counter()
        cases = itertools.product((squares, logistic), (4, 12, 40), (2, 20, 200), SEEDS)
        for loss, size, narrowing, seed in cases:
            data = generate(loss, size, narrowing, mean, seed)
            result = asj.minimize(loss, np.zeros(size), data, seed=seed)
            counts[result.converged, gap_left(loss, *data, result.params) <= PROMISE] += 1
        kinds = itertools.product((True, False), repeat=2)
        rows.append([f"{mean:,}", *(str(counts[kind]) for kind in kinds)])
    claims = ["converged, rightly", "converged, wrongly"]
    table(["mean", *claims, "not converged, but solved", "neither"], rows)


if __name__ == "__main__":
    main()
