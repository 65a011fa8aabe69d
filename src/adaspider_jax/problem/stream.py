"""Data that stays outside memory, and reaches the device a part at a time."""

import concurrent.futures
import dataclasses
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from adaspider_jax.numerics import PyTree, is_traced, with_these_settings
from adaspider_jax.problem import summation
from adaspider_jax.problem.rows import Batch, Padded, Rows
from adaspider_jax.problem.summation import BlockMean
from adaspider_jax.problem.table import READ_BYTES, Table, require_some_weight

# A buffer takes this much memory, or up to eight times as much for `_BUFFER_ROWS` rows.
BUFFER_BYTES = 2**24
_BUFFER_ROWS = 2**13
# It comes from many places, so that it resembles even a sorted file.
_FEWEST_PLACES, _MOST_PLACES = 64, 512
# Its rows are drawn at most so often on average, however dear they were to read.
_MAX_REUSE = 16
_MAX_PIECES = 2**18

_NOT_COMPILED = (
    "The data is outside memory, where code under jit, vmap or grad cannot read it, and "
    "neither can run_epoch or problem.sample. Use minimize, call problem.value or "
    "problem.grad outside jit, or load the data, as numpy.array(x) does."
)


class Part(NamedTuple):
    """Consecutive rows, whose mean is their share of the mean over all rows.

    Attributes:
        rows: The rows. All parts have one shape, and so need one program.
        blocks: How many blocks hold more than padding.
    """

    rows: Padded
    blocks: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Buffer:
    """A sample of a stream of `size` rows, from which mini-batches are drawn.

    Attributes:
        sample: The rows, which already follow any weights.
        order: The random order in which they are dealt. `None` if they are the stream.
    """

    sample: Rows
    order: Any
    size: int = dataclasses.field(metadata={"static": True})

    def draw(self, seed: Any, step: Any, count: int) -> Batch:
        """A mini-batch in which each row of the stream is as likely as its weight."""
        if self.order is None:
            return self.sample.draw(seed, step, count)
        # Drawing from a sample with replacement would double the variance.
        start = step % (self.sample.size // count) * count
        return self.sample.take(jax.lax.dynamic_slice_in_dim(self.order, start, count))

    def empty_sum(self, block_mean: BlockMean) -> Any:
        """A sum of no blocks."""
        return self.sample.empty_sum(block_mean)

    def mean(self, block_mean: BlockMean) -> PyTree:
        """Refuses, since the mean of the sample is not that of the stream."""
        raise ValueError(
            "This optimizer calls oracle.full() inside its step, which cannot read data "
            "outside memory. Let it ask through a Ledger and oracle.full_if, as the "
            "library's optimizers do, or load the data."
        )


@jax.tree_util.register_static
class Stream:
    """Rows that are read whenever they are needed.

    A pass goes through the *parts* in order. A buffer is drawn from *pieces*, which are
    the shortest runs of rows that are worth a read.
    """

    def __init__(self, table: Table) -> None:
        require_some_weight(table.largest)
        self._table, self.size, self.weighted = table, table.size, table.weighted
        self._stand_in = table.rows(table.heaviest, table.heaviest + 1)
        self._checked = 0

        length = max(1, READ_BYTES // table.row_bytes)
        unit = table.grain if table.grain > 1 else min(length, summation.block_size())
        self._part_length = min(self.size, max(1, length // unit) * unit)
        self.parts = -(-self.size // self._part_length)

        room = np.clip(_BUFFER_ROWS * table.row_bytes, BUFFER_BYTES, 8 * BUFFER_BYTES)
        self._capacity = max(1, int(room) // table.row_bytes)
        shortest = max(self._capacity // _MOST_PLACES, -(-self.size // _MAX_PIECES))
        self._piece_length = -(-shortest // table.grain) * table.grain
        affordable = _MAX_REUSE * self._capacity // self._piece_length
        self._places = int(np.clip(affordable, _FEWEST_PLACES, _MOST_PLACES))
        piece_weights = table.summed_weights(self._piece_length, table.largest)
        self._running_weight = piece_weights.cumsum()

    def part(self, index: int) -> Part:
        """Reads a part. The first time, its rows are checked."""
        start, length = index * self._part_length, self._part_length
        stop = min(start + length, self.size)
        rows, weights = self._table.padded(
            start, stop, length, self._stand_in, check=index >= self._checked
        )
        self._checked += index == self._checked
        factors = weights / self._table.largest * (length / self._running_weight[-1])
        rows = jax.device_put(Padded(self._table.typed(rows), factors))
        return Part(rows, summation.count_blocks(stop - start))

    def steps_per_buffer(self, batch_size: int) -> int | None:
        """Enough to draw as many rows as were read for it. `None` if it holds them all."""
        length = self._buffer_length(batch_size)
        if length == self.size and not self.weighted:
            return None
        read = min(self.size, self._places * self._piece_length)
        return int(np.clip(read, length, _MAX_REUSE * length)) // batch_size

    def buffer(
        self, seed: Any, index: int, batch_size: int, cancel: threading.Event | None = None
    ) -> Buffer:
        """Reads a sample that is a pure function of `seed` and `index`, until `cancel`."""
        random = np.random.default_rng([*np.asarray(seed).tolist(), index])
        indices = self._choose(random, self._buffer_length(batch_size))
        rows = jax.tree.map(
            lambda column: column.gather(indices, self._piece_length, cancel),
            self._table.columns,
        )
        order = random.permutation(len(indices)).astype(np.int32)
        dealt = order if self.steps_per_buffer(batch_size) else None
        return jax.device_put(Buffer(Rows(self._table.typed(rows), None), dealt, self.size))

    def placeholder(self) -> Buffer:
        """A buffer of one row, for programs that need only the shapes."""
        return Buffer(Rows(self._table.typed(self._stand_in), None), None, self.size)

    def outline(self) -> Rows:
        """The shapes that the rows would have on one device."""
        return self.placeholder().sample.outline(self.size)

    def fit(self, batch_size: int) -> int:
        """The size of the mini-batch that a request for `batch_size` rows gives."""
        return batch_size

    def mean(self, block_mean: BlockMean) -> PyTree:
        """The mean over all rows of what `block_mean` averages over some."""
        total = self.placeholder().empty_sum(block_mean)
        add = jax.jit(lambda total, rows, stop: rows.add_blocks(block_mean, total, 0, stop))
        with ReadAhead(self.part) as parts:
            for index in range(self.parts):
                part = parts.get(index, index + 1 if index + 1 < self.parts else None)
                total = jax.block_until_ready(add(total, *part))
                if is_traced(total):
                    raise TypeError(_NOT_COMPILED)
        return total.total

    def take(self, indices: Any) -> Batch:
        """The rows at uniformly drawn `indices`, weighted to stay unbiased."""
        if is_traced(indices):
            raise TypeError(_NOT_COMPILED)
        table = self._table
        rows, weights = table.take(indices.tolist(), check=True)
        weights = weights / table.largest * (self.size / self._running_weight[-1])
        return jax.device_put(Batch(rows, weights if self.weighted else None))

    def draw(self, seed: Any, step: Any, count: int) -> Batch:
        """Refuses: mini-batches come from a `buffer`."""
        raise TypeError(_NOT_COMPILED)

    def _buffer_length(self, batch_size: int) -> int:
        return min(self.size, max(self._capacity, batch_size))

    def _choose(self, random: np.random.Generator, count: int) -> np.ndarray:
        """Ascending row numbers, each row expected in proportion to its weight."""
        if count == self.size and not self.weighted:
            return np.arange(count)
        few = len(self._running_weight) <= self._places
        places = count if few else min(count, self._places)
        starts = _stratified(random, self._running_weight, places) * self._piece_length
        # Where the places do not divide the count, the odd rows go to random ones.
        quotas = count // places + (random.permutation(places) < count % places)
        starts, firsts = np.unique(starts, return_index=True)
        quotas = np.add.reduceat(quotas, firsts)
        stops = np.minimum(starts + self._piece_length, self.size)
        if not self.weighted:  # What the loop below does, for all pieces at once.
            start, length, quota, before = np.repeat(
                [starts, stops - starts, quotas, quotas.cumsum() - quotas], quotas, axis=1
            )
            marks = (np.arange(count) - before + random.random(count)) * (length / quota)
            return start + np.minimum(marks.astype(int), length - 1)
        chosen = []
        for start, stop, quota in np.stack([starts, stops, quotas], 1).tolist():
            running = (self._table.weights(start, stop) / self._table.largest).cumsum()
            chosen.append(start + _stratified(random, running, quota))
        return np.concatenate(chosen)


def _stratified(random: np.random.Generator, running: np.ndarray, count: int) -> np.ndarray:
    """One random place in each of `count` equal shares of a running sum of weights."""
    marks = (np.arange(count) + random.random(count)) * (running[-1] / count)
    return running.searchsorted(np.minimum(marks, np.nextafter(running[-1], 0)), "right")


class ReadAhead:
    """Calls `read(index)` on another thread, one call ahead of the device."""

    def __init__(self, read: Callable[[int], Any]) -> None:
        self._read = with_these_settings(read)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "adaspider-read")
        self._pending: dict[int, concurrent.futures.Future[Any]] = {}

    def get(self, index: int, following: int | None) -> Any:
        """`read(index)`, with a start made on `read(following)`."""
        wanted = self._pending.pop(index, None) or self._thread.submit(self._read, index)
        self._pending.clear()
        if following is not None:
            self._pending[following] = self._thread.submit(self._read, following)
        return wanted.result()

    def __enter__(self) -> "ReadAhead":
        return self

    def __exit__(self, *_: Any) -> None:
        # Waits, since the caller is free to close the file next.
        self._thread.shutdown(cancel_futures=True)
        self._pending.clear()
