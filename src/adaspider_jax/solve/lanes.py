"""Takes the full gradient of large data on several cores of a CPU.

XLA works through the blocks one at a time, and a block of a simple model is too small
for it to share out. Calls from different threads, though, run side by side.
"""

import concurrent.futures
import functools
import math
import os
import time
from collections.abc import Callable

import jax

from adaspider_jax.numerics import PyTree, RunningSum, with_these_settings
from adaspider_jax.problem import summation
from adaspider_jax.problem.loss import Evaluation
from adaspider_jax.problem.rows import Rows
from adaspider_jax.solve import programs
from adaspider_jax.solve.engine import Engine

# A shorter lane gains no more than it costs to hand it to a thread.
_LANE_BYTES = 2**25
_MOST_LANES = 16
# XLA shares out a slower block by itself, and several at once might fill the memory.
_QUICK_BLOCK_SECONDS = 1e-3


def count_lanes(rows: Rows) -> int:
    """The number of separate sums. It sets the rounding, so no cores are counted."""
    if jax.default_backend() != "cpu":
        return 1
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(rows.data))
    lanes = 2 ** int(math.log2(max(1, size / _LANE_BYTES)))
    return min(lanes, _MOST_LANES, summation.count_blocks(rows.size))


class LaneEngine(Engine):
    """Parts the blocks into lanes, each with a sum of its own."""

    def __enter__(self) -> "LaneEngine":
        self._lanes = count_lanes(self.problem.rows)
        self._threads = min(self._lanes, os.cpu_count() or 1)
        self._pool = self._exits.enter_context(
            concurrent.futures.ThreadPoolExecutor(self._threads, "adaspider-lane")
        )
        return self

    def _sum_blocks(self, params: PyTree) -> Evaluation:
        count = summation.count_blocks(self.problem.size)
        edges = [count * lane // self._lanes for lane in range(self._lanes + 1)]
        totals: list[RunningSum] = [self._empty] * self._lanes

        def add(done: int, amount: int, lane: int) -> None:
            first = edges[lane] + done
            stop = min(first + amount, edges[lane + 1])
            if first < stop:
                total = programs.add_blocks(self.problem, params, totals[lane], first, stop)
                total.total.value.block_until_ready()
                totals[lane] = total

        done, length = 0, -(-count // self._lanes)
        while done < length:
            amount, began = min(self._blocks.amount, length - done), time.perf_counter()
            self._for_each_lane(functools.partial(add, done, amount))
            self._blocks.learn(amount, self._since(began))
            done += amount
        return programs.join([total.total for total in totals])

    def _for_each_lane(self, task: Callable[[int], None]) -> None:
        quick = self._blocks.rate * self._lanes * _QUICK_BLOCK_SECONDS > 1
        threads, lanes = self._threads if quick else 1, iter(range(self._lanes))

        def work() -> None:
            for lane in lanes:
                task(lane)

        helpers = [self._pool.submit(with_these_settings(work)) for _ in range(threads - 1)]
        work()
        for helper in helpers:
            helper.result()
