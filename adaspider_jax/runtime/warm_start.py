"""Solves large data on a growing sample first (Mokhtari et al., 2016).

Until a point is within a sample's own noise of the optimum, more rows say nothing more.
"""

from collections.abc import Iterator

import numpy as np

from adaspider_jax.curvature import termination
from adaspider_jax.curvature.report import Finding, Memory
from adaspider_jax.runtime.executor import Executor
from adaspider_jax.solver.costs import Costs

# A sample that needs more tests than this is left to the next.
_MAX_TESTS = 12


def answers(
    executor: Executor, costs: Costs, start: np.ndarray
) -> Iterator[tuple[np.ndarray, int]]:
    """Ever better answers, each with the stride of the Hessian that has served for it."""
    x = start
    for stride in costs.sample_strides(executor.problem.source.least_stride):
        sample = executor.sample(stride)
        own, first = costs._replace(size=sample.size), sample.evaluate(start)
        # The last answer may have fitted its rows at the expense of rare ones.
        point = first if x is start else sample.evaluate(x)
        point = point if point.finite and point.loss < first.loss else first
        memory = Memory.start(start, own.first_stride)
        for _ in range(_MAX_TESTS * bool(point.finite)):
            patience = own.patience(memory.stride)
            point, report = termination.examine(
                sample, point, first.loss, memory, 0.0, patience=patience
            )
            if report.finding != Finding.GAIN:
                break
            x, memory = point.x, report.memory
            yield x, stride * int(memory.stride)
            if report.ample or not report.moved:
                break
