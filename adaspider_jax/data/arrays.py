"""Data that lives on one device."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adaspider_jax._trees import PyTree, is_traced, outline_of_rows
from adaspider_jax.data import conversion
from adaspider_jax.data.blocks import Blocks, block_size_for
from adaspider_jax.data.sampling import random_below
from adaspider_jax.data.source import Batch, DataSource, replace_rows
from adaspider_jax.data.sparse_rows import is_sparse_rows
from adaspider_jax.data.table import Table
from adaspider_jax.data.weights import Weights, as_weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arrays(Blocks, DataSource):
    """Checked arrays that share their first axis, with their weights."""

    data: PyTree
    weights: Weights | None
    masked: bool = dataclasses.field(default=True, metadata={"static": True})
    longest: int | None = dataclasses.field(default=None, metadata={"static": True})
    mesh = None

    @property
    def size(self) -> int:  # type: ignore[override]
        """The number of rows."""
        return Batch(self.data).size

    @property
    def weighted(self) -> bool:  # type: ignore[override]
        """Whether the rows have weights."""
        return self.weights is not None

    def outline(self, size: int | None = None) -> "Arrays":
        """The shapes of these rows without their weights, or of `size` such rows."""
        return Arrays(outline_of_rows(self.data, size or self.size, is_sparse_rows), None)

    def typical_row(self) -> Batch:
        """The shapes of a batch of one row, as it is held."""
        return Batch(outline_of_rows(self.data, 1))

    def for_parameters(self, count: int) -> "Arrays":
        """The same rows, in blocks that suit so many parameters."""
        return dataclasses.replace(self, longest=block_size_for(count, self.row_entries))

    def tables(self) -> Iterator[tuple[range, Table]]:
        """All rows are one table."""
        yield range(self.size), Table(self.data, self.weights and self.weights.values)

    def take(self, indices: Any) -> Batch:
        """The rows at uniformly drawn `indices`, weighted to stay unbiased."""
        if self.weights is None:
            return Batch(self._gather(indices))
        weights = self.weights.values[indices]
        indices = jnp.where(weights > 0, indices, self.weights.heaviest)
        return Batch(self._gather(indices), weights)

    def draw(self, seed: Any, step: Any, count: int) -> Batch:
        """A mini-batch drawn with replacement, or every row if `count` allows."""
        if count >= self.size:
            return dataclasses.replace(self, masked=True).block(0, self.size)
        if self.weights is None:
            return Batch(self._gather(random_below(seed, step, count, self.size)))
        rows, mean = self._gather(self.weights.draw(seed, step, count)), self.weights.mean
        return Batch(rows, None if mean is None else jnp.full(count, mean))

    def block(self, start: Any, count: int) -> Batch:
        """`count` consecutive rows."""
        columns = self.data, self.weights and self.weights.values
        rows, weights = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, start, count), columns
        )
        if self.weights is None or not self.masked:
            return Batch(rows, weights)
        stand_in = self._gather(self.weights.heaviest)
        return Batch(replace_rows(rows, weights != 0, stand_in), weights)

    def _gather(self, indices: Any) -> PyTree:
        return jax.tree.map(lambda x: jnp.take(x, indices, 0, mode="clip"), self.data)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Padded(Blocks):
    """A part of the data: finite rows, and the factor on each one's loss."""

    data: PyTree
    factors: Any
    longest: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def size(self) -> int:
        """The number of rows, padding included."""
        return len(self.factors)

    def block(self, start: Any, count: int) -> Batch:
        """`count` consecutive rows."""
        return Batch(*Arrays((self.data, self.factors), None).block(start, count).rows)


def to_device(data: PyTree, weights: Any = None) -> Arrays:
    """Checks users' data and puts it on the device."""
    convert = functools.partial(conversion.as_array, copy=jax.default_backend() == "cpu")
    data = conversion.map_named(convert, data, "data")
    size = conversion.count_rows(data)
    counted, masked = None, not is_traced(weights)
    if weights is not None:
        weights = as_weights(weights, size)
    # Traced weights may hide any row, so nothing can be said against one.
    if masked:
        if weights is not None:
            counted = np.asarray(weights.values) > 0
        conversion.map_named(
            lambda x, n: conversion.require_finite(x, n, counted), data, "data"
        )
    return on_device(Arrays(data, weights, masked))


def on_device(tree: PyTree) -> PyTree:
    """`tree` with JAX's arrays. Unlike `device_put`, `jnp.asarray` would copy copies."""
    return jax.tree.map(
        lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), tree
    )
