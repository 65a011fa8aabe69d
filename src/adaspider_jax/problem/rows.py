"""Data that lives on one device."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adaspider_jax.numerics import PyTree, is_traced
from adaspider_jax.problem import inputs
from adaspider_jax.problem.sampling import random_below
from adaspider_jax.problem.summation import BlockMean, Blocks
from adaspider_jax.problem.weights import Weights, as_weights


class Batch(NamedTuple):
    """Some rows, and the factor on each one's loss (`None` for all ones)."""

    rows: PyTree
    weights: jax.Array | None = None

    @property
    def size(self) -> int:
        """The number of rows."""
        return jax.tree.leaves(self.rows)[0].shape[0]

    def mean(self, block_mean: BlockMean) -> PyTree:
        """The mean over these rows of what `block_mean` averages over some."""
        return block_mean(self)

    def each(self, for_each_row: BlockMean) -> PyTree:
        """A result for each row, stacked along the first axis."""
        return for_each_row(self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows(Blocks):
    """Checked arrays that share their first axis, with their weights."""

    data: PyTree
    weights: Weights | None

    @property
    def size(self) -> int:
        """The number of rows."""
        return Batch(self.data).size

    @property
    def weighted(self) -> bool:
        """Whether the rows have weights."""
        return self.weights is not None

    def outline(self, size: int | None = None) -> "Rows":
        """The shapes of these rows without their weights, or of `size` such rows."""

        def shape(column: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(
                (size or self.size, *column.shape[1:]), column.dtype
            )

        return Rows(jax.tree.map(shape, self.data), None)

    def fit(self, batch_size: int) -> int:
        """The size of the mini-batch that a request for `batch_size` rows gives."""
        return batch_size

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
            return self.block(0, self.size)
        if self.weights is None:
            return Batch(self._gather(random_below(seed, step, count, self.size)))
        return Batch(self._gather(self.weights.draw(seed, step, count)))

    def block(self, start: Any, count: int) -> Batch:
        """`count` consecutive rows."""
        if self.weights is not None:
            return self.take(start + jnp.arange(count))
        return Batch(
            jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, count), self.data)
        )

    def _gather(self, indices: Any) -> PyTree:
        return jax.tree.map(lambda x: jnp.take(x, indices, 0, mode="clip"), self.data)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Padded(Blocks):
    """A part of the data: finite rows, and the factor on each one's loss."""

    data: PyTree
    factors: Any

    @property
    def size(self) -> int:
        """The number of rows, padding included."""
        return len(self.factors)

    def block(self, start: Any, count: int) -> Batch:
        """`count` consecutive rows."""
        return Batch(*Rows((self.data, self.factors), None).block(start, count).rows)


def as_rows(data: PyTree, weights: Any = None) -> Rows:
    """Checks users' data and puts it on the device."""
    convert = functools.partial(inputs.as_array, copy=jax.default_backend() == "cpu")
    data = inputs.map_named(convert, data, "data")
    size = inputs.count_rows(data)
    counted = None
    if weights is not None:
        weights = as_weights(weights, size)
    # Traced weights may hide any row, so nothing can be said against one.
    if not is_traced(weights):
        if weights is not None:
            counted = np.asarray(weights.values) > 0
        inputs.map_named(lambda x, n: inputs.require_finite(x, n, counted), data, "data")
    # Unlike `device_put`, `jnp.asarray` would copy the copies.
    data = jax.tree.map(
        lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), data
    )
    return Rows(data, weights)
