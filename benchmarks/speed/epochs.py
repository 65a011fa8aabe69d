"""An epoch of `adaspider`, against a gradient and against a loop written by hand."""

import functools

import jax
import numpy as np

import adaspider_jax as asj
from benchmarks.harness import peers, problems
from benchmarks.harness.timing import against, report
from benchmarks.speed import numba_loop
from benchmarks.speed.any_loss import NAMES


def _epoch(problem, batch_size=None):
    optimizer, start = asj.adaspider(), jax.device_put(problem.start)
    epoch = jax.jit(functools.partial(asj.run_epoch, optimizer, batch_size=batch_size))
    total = asj.FiniteSum(problem.loss, problem.data)
    return functools.partial(epoch, total, start, optimizer.init(start), jax.random.key(0))


def measure(name, folder):
    problem = problems.load(name, folder)
    grad = jax.jit(jax.grad(peers.mean_loss(problem.loss)))
    plain = functools.partial(grad, *jax.device_put((problem.start, problem.data)))
    yield against(f"{name}, b = √n", _epoch(problem), "a gradient", plain)
    if "-" in name:
        ridge = np.float32(name.endswith("l2") / problem.size)
        by_hand = functools.partial(numba_loop.epoch, *problem.data, problem.start, ridge)
        yield against(f"{name}, b = 1", _epoch(problem, 1), "Numba", by_hand)


def main(options):
    report([x for name in options.problems or NAMES for x in measure(name, options.data)])
