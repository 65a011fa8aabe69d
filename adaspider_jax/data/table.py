"""The user's arrays on the host, read a few rows at a time."""

import contextlib
import functools
import itertools
import math
import numbers
import operator
import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any

import jax
import numpy as np
import xxhash

from adaspider_jax._trees import PyTree
from adaspider_jax.data import conversion
from adaspider_jax.data.conversion import is_stored
from adaspider_jax.data.memory import aligned_empty, is_aligned
from adaspider_jax.data.weights import require_one_for_each_row, require_weights

READ_BYTES = 2**23
_WEIGHTS_READ = 2**17
# A read of this much costs little more than a read of one row.
_CHEAP_READ_BYTES = 2**15
# Chunks whose rows take more than this, as those of whole columns do, are read in parts.
_LARGEST_GRAIN_BYTES = 2**24

# A hash of the first reading of each array's rows, by its name and their start and stop.
Readings = dict[tuple[str, int, int], int]


class ReadError(OSError):
    """An array outside memory did not give the rows that it was asked for."""


class Column:
    """One array, of which nothing is asked but its shape and slices of its rows.

    Attributes:
        stored: Whether it is outside memory.
    """

    def __init__(
        self, array: Any, name: str, readings: Readings, convert: Any = conversion.as_array
    ) -> None:
        self.name, self._convert, self.stored = name, convert, is_stored(array)
        self._readings, self._key_impl = readings, None
        if isinstance(array, jax.Array):
            if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
                self._key_impl, self._convert = (
                    jax.random.key_impl(array),
                    conversion.as_numbers,
                )
                array = jax.random.key_data(array)
            array = _own_rows(array, name)
        elif not self.stored and type(array) is not np.ndarray:
            array = convert(array, name)
        self._array, self.shape = array, tuple(map(int, array.shape))
        self._file = self._file_status()

    @functools.cached_property
    def row_bytes(self) -> int:
        """The size of one row, whichever types JAX keeps: 64 bits count as 32."""
        return math.prod(self.shape[1:]) * min(self._stored_dtype.itemsize, 4)

    @functools.cached_property
    def grain(self) -> int:
        """The rows to read together, if it is stored in chunks."""
        rows, *_ = getattr(self._array, "chunks", None) or (1,)
        if not isinstance(rows, numbers.Integral):
            return 1
        size = min(int(rows), self.shape[0]) * self.row_bytes
        return -(-min(int(rows), self.shape[0]) // max(1, -(-size // _LARGEST_GRAIN_BYTES)))

    def read(self, start: int, stop: int) -> np.ndarray:
        """Consecutive rows, in a type that JAX keeps. They must be as they were before."""
        rows = self._slice(start, stop)
        converted = self._convert(rows, f"{self.name}[{start}:{stop}]")
        if self.stored and stop > start + 1:
            # This touches each page of a mapped file too: here, and not on the device.
            digest = xxhash.xxh3_64_intdigest(np.ravel(rows, "K").view(np.uint8).data)
            if self._readings.setdefault((self.name, start, stop), digest) != digest:
                raise ReadError(
                    f"Rows {start} to {stop - 1} of {self.name} differ from their first "
                    "reading, so the store has been changed, truncated or removed."
                )
        return converted

    def gather(
        self, indices: np.ndarray, span: int, cancel: threading.Event | None
    ) -> np.ndarray:
        """The rows at ascending `indices`, with one read for each `span` of rows."""
        rows = aligned_empty((len(indices), *self.shape[1:]), self._stored_dtype)
        if isinstance(self._array, np.ndarray):
            self._require_whole_file()
            if self._array.flags.c_contiguous:  # `take` copies any other array whole.
                np.take(self._array, indices, 0, rows, mode="clip")
            else:
                rows[:] = self._array[indices]
            return self._convert(rows, self.name)
        span = max(span, self.grain, _CHEAP_READ_BYTES // max(1, rows[0].nbytes))
        edges = np.flatnonzero(np.diff(indices // span)) + 1
        for first, stop in itertools.pairwise([0, *edges.tolist(), len(indices)]):
            if cancel and cancel.is_set():
                raise CancelledError
            lowest, highest = int(indices[first]), int(indices[stop - 1])
            part = self._slice(lowest, highest + 1)
            np.take(part, indices[first:stop] - lowest, 0, rows[first:stop], mode="clip")
        return self._convert(rows, self.name)

    def typed(self, rows: Any) -> Any:
        """`rows` as the loss takes them: JAX keys are read as their words."""
        if self._key_impl is None:
            return rows
        return jax.random.wrap_key_data(rows, impl=self._key_impl)

    @functools.cached_property
    def _stored_dtype(self) -> np.dtype:
        return self._slice(0, 1).dtype

    def _slice(self, start: int, stop: int) -> np.ndarray:
        try:
            self._require_whole_file()
            rows = self._array[start:stop]
            if not (isinstance(rows, np.ma.MaskedArray) and np.ma.is_masked(rows)):
                rows = np.asarray(rows)
            if rows.shape != (stop - start, *self.shape[1:]):
                raise OSError(f"it gave an array of shape {rows.shape}")
        except Exception as error:
            raise ReadError(
                f"Rows {start} to {stop - 1} of {self.name} could not be read "
                f"({type(error).__name__}: {error})."
            ) from error
        return rows

    def _file_status(self) -> os.stat_result | None:
        if self.stored and isinstance(self._array, np.memmap) and self._array.filename:
            with contextlib.suppress(OSError):  # A deleted file stays mapped.
                return os.stat(self._array.filename)
        return None

    def _require_whole_file(self) -> None:
        """Touching a page that a mapped file has lost kills the process."""
        before, now = self._file, self._file and self._file_status()
        if (
            before
            and now
            and os.path.samestat(before, now)
            and now.st_size < before.st_size
        ):
            raise ReadError(f"The file of {self.name} has been truncated.")


class Table:
    """Arrays that share their first axis, and their weights.

    Attributes:
        example: The first row, with a first axis of length 1.
        row_bytes: The size of one row of all arrays.
        grain: The rows in a chunk of the widest array.
        read_length: How many rows to read at a time when going through them all.
        largest: The largest weight. Here weights may all be zero.
        heaviest: The row that has it.
    """

    def __init__(
        self, data: PyTree, weights: Any = None, readings: Readings | None = None
    ) -> None:
        column = functools.partial(Column, readings={} if readings is None else readings)
        self.columns = conversion.map_named(column, data, "data")
        self.size = conversion.count_rows(self.columns)
        self.example = self.rows(0, 1)
        widths = [x.row_bytes for x in jax.tree.leaves(self.columns)]
        self.row_bytes = max(1, sum(widths))
        self.grain = jax.tree.leaves(self.columns)[np.argmax(widths)].grain
        self.read_length = max(1, READ_BYTES // self.row_bytes // self.grain) * self.grain
        self.weighted, self.largest, self.heaviest = weights is not None, 1.0, 0
        if self.weighted:
            self._weights = column(weights, "weights", convert=conversion.as_numbers)
            self._check_weights()

    def rows(self, start: int, stop: int) -> PyTree:
        """Consecutive rows of every array, as they are."""
        return jax.tree.map(lambda column: column.read(start, stop), self.columns)

    def typed(self, rows: PyTree) -> PyTree:
        """Rows that were read from here, as the loss takes them."""
        return jax.tree.map(Column.typed, self.columns, rows)

    def weights(self, start: int, stop: int) -> np.ndarray:
        """The weights of consecutive rows, as they were given."""
        if not self.weighted:
            return np.ones(stop - start)
        return self._weights.read(start, stop).astype(np.float64, casting="same_kind")

    def spans(self, length: int) -> Iterator[tuple[int, int]]:
        """The start and stop of each run of `length` rows."""
        return ((i, min(i + length, self.size)) for i in range(0, self.size, length))

    def summed_weights(self, length: int, unit: float) -> np.ndarray:
        """The weight of each run of `length` rows, in a `unit` that prevents overflow."""
        if not self.weighted:
            return np.diff(np.arange(0, self.size, length), append=self.size) / unit
        sums = [
            np.add.reduceat(
                self.weights(start, stop) / unit, range(0, stop - start, length)
            )
            for start, stop in self.spans(max(1, _WEIGHTS_READ // length) * length)
        ]
        return np.concatenate(sums)

    def take(self, indices: Iterable[int], *, check: bool) -> tuple[PyTree, np.ndarray]:
        """A few `typed` rows, in any order, and their weights."""
        stand_in = self.rows(self.heaviest, self.heaviest + 1)
        rows = (self.padded(i, i + 1, 1, stand_in, check=check) for i in indices)
        data, weights = jax.tree.map(lambda *parts: np.concatenate(parts), *rows)
        return self.typed(data), weights

    def padded(
        self,
        start: int,
        stop: int,
        length: int,
        stand_in: PyTree,
        *,
        check: bool,
        view: bool = False,
    ) -> tuple[PyTree, np.ndarray]:
        """Some rows and their weights, filled to `length` with rows of weight zero.

        A weight of zero hides a row's loss but not its NaN gradient, so `stand_in`
        takes the place of each such row. With `check`, the others must be finite. With
        `view`, the result may share its memory with a mapped file.
        """
        weights = np.zeros(length)
        weights[: stop - start] = self.weights(start, stop)
        counted = weights > 0
        whole = counted.all()

        def pad(column: Column, filler: np.ndarray) -> np.ndarray:
            rows = column.read(start, stop) if stop > start else filler[:0]
            if check and len(rows):
                conversion.require_finite(rows, column.name, counted[: len(rows)], start)
            if view and whole and column.stored and is_aligned(rows):
                return rows
            filled = aligned_empty((length, *rows.shape[1:]), rows.dtype)
            filled[: len(rows)] = rows
            filled[~counted] = filler
            return filled

        return jax.tree.map(pad, self.columns, stand_in), weights

    def runs(
        self, length: int, stand_in: PyTree
    ) -> Iterator[tuple[int, int, PyTree, np.ndarray]]:
        """The start and stop of each run of `length` rows, and the run `padded`."""
        read = max(1, self.read_length // length) * length
        for first, last in self.spans(read):
            room = -(-(last - first) // length) * length
            part = self.padded(first, last, room, stand_in, check=False)
            for start in range(first, last, length):
                run = operator.itemgetter(slice(start - first, start - first + length))
                rows, weights = jax.tree.map(run, part)
                yield start, min(start + length, last), rows, weights

    def _check_weights(self) -> None:
        require_one_for_each_row(self._weights.shape, self.size)
        self.largest = 0.0
        for start, stop in self.spans(_WEIGHTS_READ):
            weights = self._weights.read(start, stop)
            require_weights(weights, start)
            if weights.max() > self.largest:
                self.largest = float(weights.max())
                self.heaviest = start + int(weights.argmax())


def _own_rows(array: jax.Array, name: str) -> np.ndarray:
    """The rows of `array` that this process holds."""
    if array.is_fully_addressable:
        return np.asarray(array)
    shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    if any(shard.shape[1:] != array.shape[1:] for shard in shards.values()):
        raise ValueError(
            f"{name} is split between hosts along another axis than its first. Pass each "
            "process its own rows."
        )
    return np.concatenate([np.asarray(shards[start]) for start in sorted(shards)])
