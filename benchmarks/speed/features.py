"""Each feature through `minimize`, against the plain default call on the same rows."""

import functools

import jax
import numpy as np
import pandas as pd

import adaspider_jax as asj
from benchmarks.harness import problems
from benchmarks.harness.tables import table
from benchmarks.harness.timing import compare

SIZES = [(500, 10), (40_000, 60), (500_000, 20)]


def calls(size, count):
    loss, start, (x, y), _ = problems.logistic(size, 100, features=count)
    start, x, y = (array.astype(float) for array in (start, x, y))
    fit = functools.partial(asj.minimize, progress=False)
    answer, frame, weights = fit(loss, start, (x, y)).params, pd.DataFrame(x), y + 2
    halves = dict(enumerate(np.split(start, 2)))

    def of_batch(w, rows):
        return jax.vmap(loss, (None, 0))(w, rows).mean()

    def of_tree(tree, row):
        return loss(jax.numpy.concatenate(list(tree.values())), row)

    return {
        "plain": lambda: fit(loss, start, (x, y)),
        "weights": lambda: fit(loss, start, (x, y), weights=weights),
        "an L1 term": lambda: fit(loss, start, (x, y), prox=asj.prox.l1(0.003)),
        "bounds": lambda: fit(loss, start, (x, y), prox=asj.prox.box(-0.5, 0.5)),
        "a pytree of parameters": lambda: fit(of_tree, halves, (x, y)),
        "a batched loss": lambda: fit(of_batch, start, (x, y), batched=True),
        "a data frame": lambda: fit(loss, start, (frame, y)),
        "`covariance`": lambda: asj.covariance(asj.FiniteSum(loss, (x, y)), answer),
    }


def main(_):
    times = [compare(calls(*size)) for size in SIZES]
    rows = [[name, *(f"{x[name] / x['plain']:.2g} ×" for x in times)] for name in times[0]]
    rows[0][1:] = [f"{1e3 * x['plain']:.0f} ms" for x in times]
    table(["feature", *(f"{size:,} × {count}" for size, count in SIZES)], rows)
