"""A pass over all rows, in compiled calls that are short enough for Ctrl-C."""

import concurrent.futures
import contextlib
import functools
import math
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adaspider_jax._chunks import ChunkSize
from adaspider_jax._compat import quick_jit
from adaspider_jax._programs import FEW_ROWS, Program
from adaspider_jax._threads import with_these_settings
from adaspider_jax._trees import PyTree, RunningSum, count_entries
from adaspider_jax.data.blocks import ENTRIES_OF_A_LOSS
from adaspider_jax.data.hosts import Hosts
from adaspider_jax.data.source import BlockMean, DataSource, Part, Summable

# XLA shares out a slower block by itself, and several at once might fill the memory.
_QUICK_BLOCK_SECONDS = 1e-2
# A shorter sum gains no more than it costs to hand it to a thread.
_PARTIAL_SUM_ENTRIES = 2**19
_MOST_PARTIAL_SUMS = 16


def add_blocks(
    rows: Summable, block_mean: BlockMean, total: RunningSum, blocks: Any
) -> RunningSum:
    """`rows.add_blocks`, for `blocks` that hold the first, the stop and the stride."""
    return rows.add_blocks(block_mean, total, *blocks)


def adder(size: int) -> Program:
    """`add_blocks`, compiled as suits `size` rows."""
    return _ADDERS[size < FEW_ROWS]


_ADDERS = Program(add_blocks), Program(add_blocks, jit=quick_jit)


def count_partial_sums(source: DataSource) -> int:
    """The number of separate sums. It sets the rounding, so no cores are counted."""
    if source.mesh is not None or source.streamed or jax.default_backend() != "cpu":
        return 1
    count = 2 ** int(math.log2(max(1, _entries(source) / _PARTIAL_SUM_ENTRIES)) / 2)
    return min(count, _MOST_PARTIAL_SUMS)


def _entries(source: DataSource) -> float:
    return source.size * (source.row_entries + ENTRIES_OF_A_LOSS)


class Summation:
    """Takes means over all rows of a source. Use it in a `with` statement.

    XLA works through the blocks one at a time, and a block of a simple model is too small
    for it to share out among a CPU's cores. Calls from different threads, though, run side
    by side, so large data is parted into partial sums.

    `sampled` says that some of the passes will have a stride.
    """

    def __init__(self, source: DataSource, hosts: Hosts, sampled: bool = False) -> None:
        self._source, self._hosts, self._sampled = source, hosts, sampled
        self._add, self._exits = adder(source.size), contextlib.ExitStack()

    def __enter__(self) -> "Summation":
        self._parts = self._exits.enter_context(self._source.parts(self._sampled))
        self._count = count_partial_sums(self._source)
        self._entries = _entries(self._source)
        self._threads = min(self._count, os.cpu_count() or 1)
        self._pool = self._exits.enter_context(
            concurrent.futures.ThreadPoolExecutor(self._threads, "adaspider-sum")
        )
        return self

    def __exit__(self, *_: Any) -> None:
        self._exits.close()

    def of(self, block_mean: BlockMean) -> PyTree:
        """The mean of `block_mean` over all rows, for a job that is done once."""
        like = jax.eval_shape(lambda batch: block_mean(batch), self._source.example())
        return self.mean(block_mean, self._source.resident.empty_sum(like), ChunkSize())

    def mean(
        self, block_mean: BlockMean, empty: RunningSum, chunk: ChunkSize, stride: int = 1
    ) -> PyTree:
        """The mean of `block_mean`, or the share in it of one block in every `stride`."""
        count = min(self._count, max(2, self._count // math.isqrt(stride)))
        if count > 1:  # Each sum must be worth the numbers that it holds.
            count = min(count, max(1, int(self._entries // count_entries(empty))))
        totals = [empty] * count
        for part in self._parts(stride):
            self._add_part(part, block_mean, totals, chunk)
        shares = [self._source.resident.collect(total) for total in totals]
        return jax.tree.map(_join, *shares) if shares[1:] else shares[0]

    def lower(self, block_mean: BlockMean, empty: RunningSum) -> jax.stages.Lowered:
        """The program of `mean` for rows that are resident, not yet compiled."""
        args = self._source.resident, block_mean, empty, _as_array(range(1))
        return self._add.at(*args).lower(*args)

    def _add_part(
        self, part: Part, block_mean: BlockMean, totals: list[RunningSum], chunk: ChunkSize
    ) -> None:
        count, blocks = len(totals), part.blocks
        edges = [len(blocks) * i // count for i in range(count + 1)]

        def add(done: int, amount: int, index: int) -> None:
            if own := blocks[edges[index] : edges[index + 1]][done : done + amount]:
                total = self._add(part.rows, block_mean, totals[index], _as_array(own))
                # One call's results are ready together.
                jax.tree.leaves(total)[0].block_until_ready()
                totals[index] = total

        done, length = 0, -(-len(blocks) // count)
        while done < length:
            amount, began = min(chunk.amount, length - done), time.perf_counter()
            quick = chunk.rate * count * _QUICK_BLOCK_SECONDS > 1
            self._for_each_sum(functools.partial(add, done, amount), count, quick)
            chunk.learn(amount, self._hosts.seconds_since(began))
            done += amount

    def _for_each_sum(
        self, task: Callable[[int], None], count: int, in_parallel: bool
    ) -> None:
        threads = min(self._threads, count) if in_parallel else 1
        indices = iter(range(count))

        def work() -> None:
            for index in indices:
                task(index)

        helpers = [self._pool.submit(with_these_settings(work)) for _ in range(threads - 1)]
        work()
        for helper in helpers:
            helper.result()


def _as_array(blocks: range) -> np.ndarray:
    return np.array([blocks.start, blocks.stop, blocks.step], np.int32)


def _join(*shares: jax.Array) -> np.ndarray:
    """There are several only on a CPU, where NumPy reads them in place."""
    return functools.reduce(np.add, map(np.asarray, shares))
