"""What an epoch costs, and what `minimize` adds. Each gives our time and the other's."""

import functools

import jax
import numpy as np

import adaspider_jax as asj
from benchmarks.speed import numba_loop
from benchmarks.speed.ours import minimize
from benchmarks.speed.problems import RTOL
from benchmarks.speed.timing import compare


def _bare(problem, optimizer, batch_size=None):
    """A function that runs so many epochs from the start, and returns their passes."""
    epoch = jax.jit(functools.partial(asj.run_epoch, optimizer, batch_size=batch_size))
    total = asj.FiniteSum(problem.loss, problem.data)
    first, key = optimizer.init(problem.start), functools.cache(jax.random.key)

    def run(epochs):
        w, state, passes = problem.start, first, []
        for index in range(epochs):
            w, state, info = epoch(total, w, state, key(index))
            passes.append(info.passes)
        return jax.device_get(passes)

    return run


def _compare(ours, other):
    return list(compare({"ours": ours, "other": other}).values())


def against_gradient(problem):
    """An `adaspider` epoch at b = √n, and a jitted gradient of the mean loss."""
    run, grad = _bare(problem, asj.adaspider()), jax.jit(jax.grad(problem.objective))
    count = 10 if problem.x.size < 2e7 else 1

    def gradients():
        jax.block_until_ready([grad(problem.start, problem.data) for _ in range(count)])

    return [seconds / count for seconds in _compare(lambda: run(count), gradients)]


def against_numba(problem):
    """An `adaspider` epoch at b = 1, and the same by hand."""
    run = _bare(problem, asj.adaspider(), batch_size=1)
    ridge = np.float32(1 / problem.size if problem.kind == "l2" else 0)
    arguments = problem.x, problem.y, np.array(problem.start), ridge
    return _compare(lambda: run(1), lambda: numba_loop.epoch(*arguments))


def against_bare(problem, name):
    """Seconds for a pass of `minimize`, and of about as many passes of `run_epoch`."""
    optimizer, small = getattr(asj, name)(), problem.x.size < 2e7
    options = {"optimizer": optimizer} if name == "adaspider" else {}
    options |= {"rtol": RTOL, "max_passes": 150 if small else 20}
    passes = minimize(problem, **options).passes

    run, epochs = _bare(problem, optimizer), 1
    while (spent := np.cumsum(run(epochs)))[-1] < passes and epochs < passes:
        epochs *= 2
    last = int(np.argmin(np.abs(spent - passes)))
    whole, bare = _compare(
        lambda: minimize(problem, **options).params, lambda: run(last + 1)
    )
    return whole / passes, bare / float(spent[last])
