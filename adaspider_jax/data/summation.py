"""A pass over all rows, in compiled calls that are short enough for Ctrl-C."""

import concurrent.futures
import contextlib
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import optax

from adaspider_jax._chunks import ChunkSize
from adaspider_jax._programs import Program
from adaspider_jax._threads import with_these_settings
from adaspider_jax._trees import PyTree, RunningSum
from adaspider_jax.data.hosts import Hosts
from adaspider_jax.data.source import BlockMean, DataSource, Part, Summable

# XLA shares out a slower block by itself, and several at once might fill the memory.
_QUICK_BLOCK_SECONDS = 1e-3


@Program
def add_blocks(
    rows: Summable, block_mean: BlockMean, total: RunningSum, first: Any, stop: Any
) -> RunningSum:
    """`rows.add_blocks`, compiled."""
    return rows.add_blocks(block_mean, total, first, stop)


@Program
def _join(shares: list[PyTree]) -> PyTree:
    return functools.reduce(optax.tree.add, shares)


class Summation:
    """Takes means over all rows of a source. Use it in a `with` statement.

    XLA works through the blocks one at a time, and a block of a simple model is too small
    for it to share out among a CPU's cores. Calls from different threads, though, run side
    by side, so large data is parted into partial sums.
    """

    def __init__(self, source: DataSource, hosts: Hosts) -> None:
        self._source, self._hosts = source, hosts
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> "Summation":
        self._parts = self._exits.enter_context(self._source.parts())
        self._count = self._source.resident.partial_sums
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

    def mean(self, block_mean: BlockMean, empty: RunningSum, chunk: ChunkSize) -> PyTree:
        """The mean of `block_mean` over all rows, starting from its `empty` sum."""
        totals = [empty] * self._count
        for part in self._parts():
            self._add_part(part, block_mean, totals, chunk)
        shares = [self._source.resident.collect(total) for total in totals]
        return _join(shares) if shares[1:] else shares[0]

    def sampled(self, block_mean: BlockMean, empty: RunningSum, stride: int) -> PyTree:
        """The share that every `stride`-th block has in the mean, one block at a time."""
        total, passed = empty, 0
        for rows, blocks in self._parts():
            for block in range(-passed % stride, blocks, stride):
                total = add_blocks(rows, block_mean, total, block, block + 1)
                self._hosts.attempt(functools.partial(jax.block_until_ready, total))
            passed += blocks
        return self._source.resident.collect(total)

    def _add_part(
        self, part: Part, block_mean: BlockMean, totals: list[RunningSum], chunk: ChunkSize
    ) -> None:
        edges = [part.blocks * i // self._count for i in range(self._count + 1)]

        def add(done: int, amount: int, index: int) -> None:
            first = edges[index] + done
            stop = min(first + amount, edges[index + 1])
            if first < stop:
                total = add_blocks(part.rows, block_mean, totals[index], first, stop)
                totals[index] = jax.block_until_ready(total)

        done, length = 0, -(-part.blocks // self._count)
        while done < length:
            amount, began = min(chunk.amount, length - done), time.perf_counter()
            quick = chunk.rate * self._count * _QUICK_BLOCK_SECONDS > 1
            self._for_each_sum(functools.partial(add, done, amount), quick)
            chunk.learn(amount, self._hosts.seconds_since(began))
            done += amount

    def _for_each_sum(self, task: Callable[[int], None], in_parallel: bool) -> None:
        threads, indices = self._threads if in_parallel else 1, iter(range(self._count))

        def work() -> None:
            for index in indices:
                task(index)

        helpers = [self._pool.submit(with_these_settings(work)) for _ in range(threads - 1)]
        work()
        for helper in helpers:
            helper.result()
