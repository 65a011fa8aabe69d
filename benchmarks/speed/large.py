"""The default call on many rows of 100 features, against one plain gradient."""

import functools

import jax

from benchmarks.harness import peers, problems
from benchmarks.harness.timing import against, report
from benchmarks.speed.any_loss import default_call


def against_gradient(name, problem):
    grad = jax.jit(jax.grad(peers.mean_loss(problem.loss)))
    plain = functools.partial(grad, *jax.device_put((problem.start, problem.data)))
    return against(name, default_call(problem), "a gradient", plain)


def main(options):
    report(
        [
            against_gradient(f"{rows:,} rows, {name}", problems.logistic(rows, condition))
            for rows in options.rows
            for name, condition in (("well conditioned", 1), ("ill conditioned", 1e4))
        ]
    )
