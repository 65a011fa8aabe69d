"""Sparse data, as groups of rows of about one length.

Each group, or stratum, is padded to its own longest row, and is a source like any other. A
mini-batch takes its share of every stratum, which keeps it unbiased and its shapes fixed.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from adaspider_jax._trees import PyTree, RunningSum
from adaspider_jax.data.arrays import Arrays
from adaspider_jax.data.sharded import Shards
from adaspider_jax.data.source import Batch, BlockMean, DataSource, Summable
from adaspider_jax.data.table import Table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StratifiedBatch:
    """A mini-batch from each stratum, whose weights make a plain mean over all unbiased."""

    batches: tuple[Any, ...]
    counted: Any

    @property
    def size(self) -> int:
        """The number of rows."""
        return sum(batch.size for batch in self.batches)

    def mean(self, block_mean: BlockMean) -> PyTree:
        """The mean over these rows of what `block_mean` averages over some."""
        return _sum(
            _scaled(batch.mean(block_mean), batch.size / self.size, counted)
            for batch, counted in zip(self.batches, self.counted, strict=True)
        )

    def each(self, for_each_row: BlockMean) -> PyTree:
        """A result for each row, stacked along the first axis."""
        results = (
            _if_counted(batch.each(for_each_row), counted)
            for batch, counted in zip(self.batches, self.counted, strict=True)
        )
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *results)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Strata(DataSource, Summable):
    """Sources whose rows differ only in their padding. The last has the most.

    Attributes:
        strata: The sources. Their weights have a mean of 1 only when taken together.
        places: Where each of the user's rows is, counting through all strata.
        counted: For each stratum, whether any row has weight, or `None` to read it anyway.
    """

    strata: tuple[Arrays | Shards, ...]
    places: jax.Array
    counted: tuple[Any, ...]

    @property
    def size(self) -> int:  # type: ignore[override]
        """The number of rows."""
        return sum(stratum.size for stratum in self.strata)

    @property
    def weighted(self) -> bool:  # type: ignore[override]
        """Whether the rows have weights."""
        return self.strata[0].weighted

    @property
    def mesh(self) -> Any:  # type: ignore[override]
        """The devices over which each stratum is dealt."""
        return self.strata[0].mesh

    @property
    def masked(self) -> bool:  # type: ignore[override]
        """Whether passes see other rows in place of those of weight zero."""
        return self.strata[0].masked

    def typical_row(self) -> Batch:
        """The shapes of a row of the stratum that holds the most entries."""
        return max(self.strata, key=lambda x: x.size * x.row_entries).typical_row()

    def outline(self) -> Arrays:
        """The shapes that the rows would have if they were dense."""
        return self.strata[0].outline().outline(self.size)

    def for_parameters(self, count: int) -> "Strata":
        """The same rows, in blocks that suit so many parameters."""
        strata = tuple(stratum.for_parameters(count) for stratum in self.strata)
        return dataclasses.replace(self, strata=strata)

    def fit(self, batch_size: int) -> int:
        """`batch_size` rounded up, so that every stratum has a row on every device."""
        unit = self._unit
        return min(self.size, max(len(self.strata), -(-batch_size // unit)) * unit)

    def draw(self, seed: Any, step: Any, count: int) -> StratifiedBatch:
        """A mini-batch drawn with replacement, or every row if `count` allows."""
        sizes = np.array([stratum.size for stratum in self.strata])
        if (count := self.fit(count)) < self.size:
            spare = count // self._unit - len(sizes)
            counts = self._unit * (
                1 + np.diff(spare * sizes.cumsum() // self.size, prepend=0)
            )
        else:
            counts = sizes
        batches = [
            stratum.draw(jnp.append(seed, np.uint32(number)), step, int(own))
            for number, (stratum, own) in enumerate(zip(self.strata, counts, strict=True))
        ]
        drawn = sum(batch.size for batch in batches)
        weighted = (
            batch.scaled(float(size * drawn / (self.size * batch.size)))
            for batch, size in zip(batches, sizes, strict=True)
        )
        return StratifiedBatch(tuple(weighted), self.counted)

    def take(self, indices: Any) -> Batch:
        """The rows at `indices`, all padded to the longest in the data."""
        places, batches, first = self.places[indices], [], 0
        owners = jnp.zeros_like(places)
        for stratum in self.strata:
            batches.append(stratum.take(jnp.clip(places - first, 0, stratum.size - 1)))
            first += stratum.size
            owners += places >= first

        def choose(*parts: jax.Array) -> jax.Array:
            shape = tuple(map(max, zip(*(part.shape for part in parts), strict=True)))
            widened = [
                x if x.shape == shape else jnp.pad(x, [(0, 0), (0, shape[1] - x.shape[1])])
                for x in parts
            ]
            return jax.lax.select_n(jax.lax.broadcast_in_dim(owners, shape, (0,)), *widened)

        return jax.tree.map(choose, *batches)

    def traced_mean(self, block_mean: BlockMean, stride: Any = None) -> PyTree:
        """The mean over all rows, or the share of every `stride`-th block in it."""
        return _sum(x.traced_mean(share, stride) for x, share in self._shares(block_mean))

    def count_blocks(self) -> int:
        """The most blocks in any stratum. The n-th block is the n-th of every stratum."""
        return max(stratum.count_blocks() for stratum in self.strata)

    def empty_sum(self, like: PyTree) -> RunningSum:
        """A sum of no blocks."""
        return self.strata[0].empty_sum(like)

    def add_blocks(
        self, block_mean: BlockMean, total: RunningSum, first: Any, stop: Any, stride: Any
    ) -> RunningSum:
        """Adds to `total` the shares of the blocks in `range(first, stop, stride)`."""
        for stratum, share in self._shares(block_mean):
            last = jnp.minimum(stop, stratum.count_blocks())
            total = stratum.add_blocks(share, total, first, last, stride)
        return total

    def collect(self, total: RunningSum) -> PyTree:
        """The mean, once every block has been added to `total`."""
        return self.strata[0].collect(total)

    def tables(self) -> Iterator[tuple[np.ndarray, Table]]:
        """The tables of each stratum."""
        numbers, first = np.argsort(np.asarray(self.places)), 0
        for stratum in self.strata:
            for own, table in stratum.tables():
                yield numbers[first + own.start : first + own.stop], table
            first += stratum.size

    @property
    def _unit(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def _shares(self, block_mean: BlockMean) -> Iterator[tuple[Any, BlockMean]]:
        for stratum, counted in zip(self.strata, self.counted, strict=True):
            yield stratum, Partial(_share, block_mean, stratum.size / self.size, counted)


def _share(block_mean: BlockMean, part: float, counted: Any, batch: Batch) -> PyTree:
    return _scaled(block_mean(batch), part, counted)


def _scaled(mean: PyTree, part: float, counted: Any) -> PyTree:
    return _if_counted(optax.tree.scale(part, mean), counted)


def _if_counted(tree: PyTree, counted: Any) -> PyTree:
    """A stratum with no weight has no row to stand in for those that are NaN."""
    return (
        tree if counted is None else jax.tree.map(lambda x: jnp.where(counted, x, 0), tree)
    )


def _sum(terms: Iterator[PyTree]) -> PyTree:
    return jax.tree.map(lambda first, *others: sum(others, first), *terms)
