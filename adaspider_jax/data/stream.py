"""Data that stays outside memory, and reaches the device a part at a time."""

import contextlib
import copy
import dataclasses
import functools
import operator
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from adaspider_jax._chunks import MAX_COUNT
from adaspider_jax._threads import ReadAhead
from adaspider_jax._trees import PyTree, is_staging, is_traced
from adaspider_jax.data import blocks
from adaspider_jax.data.arrays import Arrays, Padded
from adaspider_jax.data.hosts import Hosts
from adaspider_jax.data.memory import aligned_empty
from adaspider_jax.data.source import Batch, BlockMean, DataSource, Part, Parts, Sampler
from adaspider_jax.data.summation import Summation
from adaspider_jax.data.table import READ_BYTES, Table
from adaspider_jax.data.weights import require_some_weight

# A buffer takes this much memory, or up to eight times as much for `_BUFFER_ROWS` rows.
BUFFER_BYTES = 2**24
_BUFFER_ROWS = 2**13
# It comes from many places, so that it resembles even a sorted file.
_FEWEST_PLACES, _MOST_PLACES = 64, 512
# Its rows are drawn at most so often on average, however dear they were to read.
_MAX_REUSE = 16
_MAX_PIECES = 2**18
# Sampled passes read rows that are kept in memory, in up to this much of it.
_KEPT_BYTES = 2**26
_LEAST_STRIDE = 4

_NOT_COMPILED = (
    "The data is outside memory, where code under jit, vmap or grad cannot read it, and "
    "neither can solve, run_epoch or problem.sample. Use minimize, call problem.value or "
    "problem.grad outside jit, or load the data, as numpy.array(x) does."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Buffer(DataSource):
    """A sample of a stream of `size` rows, from which mini-batches are drawn.

    Attributes:
        sample: The rows, which already follow any weights.
        order: The random order in which they are dealt. `None` if they are the stream.
    """

    sample: Arrays
    order: Any
    size: int = dataclasses.field(metadata={"static": True})
    weighted, mesh = False, None

    def draw(self, seed: Any, step: Any, count: int) -> Batch:
        """A mini-batch in which each row of the stream is as likely as its weight."""
        if self.order is None:
            return self.sample.draw(seed, step, count)
        # Drawing from a sample with replacement would double the variance.
        start = step % (self.sample.size // count) * count
        return self.sample.take(jax.lax.dynamic_slice_in_dim(self.order, start, count))

    def outline(self) -> Arrays:
        """The shapes that the stream's rows would have on one device."""
        return self.sample.outline(self.size)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        """All else needs the whole stream."""
        raise ValueError(
            "This optimizer calls oracle.full() inside its step, which cannot read data "
            "outside memory. Let it ask through a Ledger and oracle.full_if, as the "
            "library's optimizers do, or load the data."
        )

    mean = traced_mean = take = parts = tables = _refuse


@jax.tree_util.register_static
class Stream(DataSource):
    """Rows that are read whenever they are needed.

    A pass goes through the *parts* in order. A buffer is drawn from *pieces*, which are
    the shortest runs of rows that are worth a read.
    """

    converted, streamed = False, True

    def __init__(self, table: Table) -> None:
        require_some_weight(table.largest)
        self._table, self.size, self.weighted = table, table.size, table.weighted
        self._stand_in = table.rows(table.heaviest, table.heaviest + 1)
        self.mesh, self._longest = None, blocks.block_size()
        self.least_stride = max(
            _LEAST_STRIDE, -(-self.size * table.row_bytes // _KEPT_BYTES)
        )

        length = max(1, READ_BYTES // table.row_bytes)
        unit = table.grain if table.grain > 1 else min(length, blocks.block_size())
        self._part_length = min(self.size, max(1, length // unit) * unit)
        self.part_count = -(-self.size // self._part_length)
        self._checked = np.zeros(self.part_count, bool)

        room = np.clip(_BUFFER_ROWS * table.row_bytes, BUFFER_BYTES, 8 * BUFFER_BYTES)
        self._capacity = max(1, int(room) // table.row_bytes)
        shortest = max(self._capacity // _MOST_PLACES, -(-self.size // _MAX_PIECES))
        self._piece_length = -(-shortest // table.grain) * table.grain
        affordable = _MAX_REUSE * self._capacity // self._piece_length
        self._places = int(np.clip(affordable, _FEWEST_PLACES, _MOST_PLACES))
        piece_weights = table.summed_weights(self._piece_length, table.largest)
        self._running_weight = piece_weights.cumsum()

    def for_parameters(self, count: int) -> "Stream":
        """The same rows, in blocks that suit so many parameters."""
        other = copy.copy(self)
        other._longest = blocks.block_size_for(count, self.row_entries)
        return other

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
        return jax.device_put(
            Buffer(Arrays(self._table.typed(rows), None), dealt, self.size)
        )

    @contextlib.contextmanager
    def parts(self, sampled: bool) -> Iterator[Parts]:
        """Each part is read while the device works on the one before.

        Thin passes read rows that are kept, by the first pass if some are `sampled`.
        """
        count, every, length = self.part_count, self.least_stride, self._part_length
        filled = -(-self.size // every)
        kept = functools.cache(lambda: self._blank(filled + -filled % length))
        missing = np.ones(count, bool)

        def read(index: int, keep: bool = sampled) -> Part:
            start, stop, rows = self._read_part(index)
            if keep and missing[index]:
                for room, column in zip(*map(jax.tree.leaves, (kept(), rows)), strict=True):
                    some = column[-start % every : stop - start : every]
                    room[-(-start // every) :][: len(some)] = some
                missing[index] = False
            return self._as_part(rows, stop - start)

        @functools.cache
        def sample() -> list[Part]:
            for index in np.flatnonzero(missing).tolist():
                read(index, keep=True)
            return [
                self._as_part(
                    jax.tree.map(operator.itemgetter(slice(i, i + length)), kept()),
                    min(length, filled - i),
                )
                for i in range(0, filled, length)
            ]

        def parts(stride: int) -> Iterator[Part]:
            if stride >= every:
                return _thinned(sample(), round(stride / every))
            return _thinned((reader.get(i, (i + 1) % count) for i in range(count)), stride)

        with ReadAhead(read) as reader:
            yield parts

    @contextlib.contextmanager
    def sampler(self, seed: Any, batch_size: int) -> Iterator[Sampler]:
        """The step alone decides the buffer, so a resumed run draws the same rows."""
        serves, over = self.steps_per_buffer(batch_size), threading.Event()
        held: dict[int, Buffer] = {}

        def source(step: Any) -> tuple[Buffer, int]:
            index, used = divmod(int(step), serves) if serves else (0, 0)
            if index not in held:
                held.clear()  # Frees it before one more is read.
                held[index] = reader.get(index, index + 1 if serves else None)
            return held[index], (serves or MAX_COUNT) - used

        read = functools.partial(self.buffer, seed, batch_size=batch_size, cancel=over)
        with ReadAhead(read) as reader:
            try:
                yield source
            finally:
                over.set()  # Nobody needs the buffer that is being read ahead.

    def tables(self) -> Iterator[tuple[range, Table]]:
        """All rows are one table."""
        yield range(self.size), self._table

    @property
    def resident(self) -> Arrays:
        """One row."""
        return Arrays(self._table.typed(self._stand_in), None)

    def outline(self) -> Arrays:
        """The shapes that the rows would have on one device."""
        return self.resident.outline(self.size)

    def require_in_memory(self) -> None:
        """Refuses."""
        raise TypeError(_NOT_COMPILED)

    def traced_mean(self, block_mean: BlockMean, stride: Any = None) -> PyTree:
        """Refuses: only the host can read the rows."""
        raise TypeError(_NOT_COMPILED)

    def compiled_mean(self, block_mean: BlockMean) -> PyTree:
        """`mean`, a part at a time."""
        if is_staging():
            raise TypeError(_NOT_COMPILED)
        with Summation(self, Hosts()) as summation:
            return summation.of(block_mean)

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

    def _read_part(self, index: int) -> tuple[int, int, Any]:
        """A part's start and stop, and its rows with their factors.

        The first time, they are checked.
        """
        start, length = index * self._part_length, self._part_length
        stop, check = min(start + length, self.size), not self._checked[index]
        rows, weights = self._table.padded(
            start, stop, length, self._stand_in, check=check, view=True
        )
        self._checked[index] = True
        factors = weights / self._table.largest * (length / self._running_weight[-1])
        return start, stop, (rows, factors)

    def _as_part(self, rows: Any, filled: int) -> Part:
        data, factors = rows
        padded = jax.device_put(Padded(self._table.typed(data), factors, self._longest))
        return Part(padded, range(padded.count_blocks(filled)))

    def _blank(self, length: int) -> Any:
        """Room for so many rows and their factors, which so far count for nothing."""

        def room(filler: np.ndarray) -> np.ndarray:
            rows = aligned_empty((length, *filler.shape[1:]), filler.dtype)
            rows[:] = filler
            return rows

        return jax.tree.map(room, (self._stand_in, np.zeros(1)))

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


def _thinned(parts: Iterable[Part], stride: int) -> Iterator[Part]:
    """`parts` with every `stride`-th block, counting through them all."""
    passed = 0
    for rows, own in parts:
        yield Part(rows, own[-passed % stride :: stride])
        passed += len(own)


def _stratified(random: np.random.Generator, running: np.ndarray, count: int) -> np.ndarray:
    """One random place in each of `count` equal shares of a running sum of weights."""
    marks = (np.arange(count) + random.random(count)) * (running[-1] / count)
    return running.searchsorted(np.minimum(marks, np.nextafter(running[-1], 0)), "right")
