"""Data that is dealt out over the devices of a mesh.

Each device draws from its own rows and sums its own rows, under `shard_map`. Only
means cross between devices, and they are taken after differentiation.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from adaspider_jax._programs import Program
from adaspider_jax._trees import PyTree, RunningSum, is_traced
from adaspider_jax.data.arrays import Arrays, Padded
from adaspider_jax.data.blocks import block_size_for, count_blocks, zero_sum
from adaspider_jax.data.sampling import random_below
from adaspider_jax.data.source import Batch, BlockMean, DataSource, Summable
from adaspider_jax.data.table import Table
from adaspider_jax.data.weights import Weights

_STATIC = {"static": True}


def _on_each_device(
    mesh: Mesh,
    function: Callable[..., PyTree],
    shared: PyTree,
    *shards: PyTree,
    same: bool = False,
) -> PyTree:
    """Calls `function(shared, *shards)` on each device, with its part of each first axis.

    The results are joined along their first axes, unless all devices give the `same`.
    """
    # An array that is only closed over keeps a type from outside, and mixes with none.
    leaves, structure = jax.tree.flatten(shared)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

    def local(arrays: dict[int, jax.Array], shards: PyTree) -> PyTree:
        own = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        return function(jax.tree.unflatten(structure, own), *shards)

    split = P(mesh.axis_names)
    # With the check on, differentiation would sum over devices of its own accord.
    mapped = jax.shard_map(
        local,
        mesh=mesh,
        in_specs=(P(), split),
        out_specs=P() if same else split,
        check_vma=False,
    )
    # Outside jit, shard_map compiles each operation by itself.
    return (mapped if is_traced(shards) else jax.jit(mapped))(arrays, shards)


def _first(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[0], tree)


def stack_of_one(tree: PyTree) -> PyTree:
    """`tree` as the part that one device has of a stack."""
    return jax.tree.map(lambda x: x[None], tree)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShardedBatch:
    """A mini-batch of `size` rows, of which every device has drawn its own share."""

    rows: PyTree
    weights: jax.Array
    mesh: Mesh = dataclasses.field(metadata=_STATIC)
    size: int = dataclasses.field(metadata=_STATIC)

    def scaled(self, factor: float) -> "ShardedBatch":
        """With each row's loss multiplied by `factor`."""
        return dataclasses.replace(self, weights=factor * self.weights)

    def mean(self, block_mean: BlockMean) -> PyTree:
        """The mean over these rows of what `block_mean` averages over some."""

        def local(block_mean: BlockMean, batch: Batch) -> PyTree:
            return jax.lax.pmean(batch.mean(block_mean), self.mesh.axis_names)

        batch = Batch(self.rows, self.weights)
        return _on_each_device(self.mesh, local, block_mean, batch, same=True)

    def each(self, for_each_row: BlockMean) -> PyTree:
        """A result for each row, stacked along the first axis."""
        # Along an explicit axis, each product over the rows would have to say where its
        # result goes, and optimizers know nothing of meshes. There the results are sent.
        send = AxisType.Explicit in self.mesh.axis_types

        def local(for_each_row: BlockMean, batch: Batch) -> PyTree:
            own = for_each_row(batch)
            return (
                jax.lax.all_gather(own, self.mesh.axis_names, tiled=True) if send else own
            )

        batch = Batch(self.rows, self.weights)
        return _on_each_device(self.mesh, local, for_each_row, batch, same=send)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shards(DataSource, Summable):
    """Rows on many devices. Every array is split along its first axis.

    Attributes:
        padded: The rows, padded to one length on every device.
        starts: The number of each device's first row.
        counts: How many rows each device has.
        shares: Each device's part of the total weight, with a mean of 1.
        weights: Each device's weights, for drawing rows.
    """

    padded: Padded
    starts: jax.Array
    counts: jax.Array
    shares: jax.Array
    weights: Weights | None
    mesh: Mesh = dataclasses.field(metadata=_STATIC)
    size: int = dataclasses.field(metadata=_STATIC)
    masked: bool = dataclasses.field(default=True, metadata=_STATIC)

    @property
    def weighted(self) -> bool:  # type: ignore[override]
        """Whether the rows have weights."""
        return self.weights is not None

    @property
    def length(self) -> int:
        """The rows on each device, padding included."""
        return self.padded.size // self.mesh.size

    def outline(self) -> Arrays:
        """The shapes that the rows would have on one device."""
        return Arrays(self.padded.data, None).outline(self.size)

    def typical_row(self) -> Batch:
        """The shapes of a batch of one row, as it is held."""
        return Arrays(self.padded.data, None).typical_row()

    def for_parameters(self, count: int) -> "Shards":
        """The same rows, in blocks that suit so many parameters."""
        longest = block_size_for(count, self.row_entries)
        return dataclasses.replace(
            self, padded=dataclasses.replace(self.padded, longest=longest)
        )

    def count_blocks(self) -> int:
        """The number of blocks on each device."""
        return count_blocks(self.length, self.padded.longest)

    def fit(self, batch_size: int) -> int:
        """`batch_size` rounded up, so that all devices draw the same number of rows."""
        return min(self.size, -(-batch_size // self.mesh.size) * self.mesh.size)

    def draw(self, seed: Any, step: Any, count: int) -> ShardedBatch:
        """A mini-batch drawn with replacement, or every row if `count` allows."""
        count = self.fit(count)
        if count >= self.size:
            return ShardedBatch(self.padded.data, self.padded.factors, self.mesh, count)
        each = count // self.mesh.size

        def local(key: Any, own: Shards) -> Batch:
            seed, step = key
            words = jnp.append(seed, device_number())
            if own.weights is None:
                indices = random_below(words, step, each, own.counts[0])
            else:
                indices = _first(own.weights).draw(words, step, each)
            rows = Arrays(own.padded.data, None).take(indices).rows
            return Batch(rows, jnp.repeat(own.shares, each))

        drawn = _on_each_device(self.mesh, local, (seed, step), self)
        return ShardedBatch(drawn.rows, drawn.weights, self.mesh, count)

    def take(self, indices: Any) -> Batch:
        """The rows at `indices`, which unlike drawn ones are sent to every device."""

        def local(indices: Any, own: Shards) -> Batch:
            places = jnp.asarray(indices).astype(jnp.int32) - own.starts[0]
            mine = (places >= 0) & (places < own.counts[0])

            def send(column: jax.Array) -> jax.Array:
                if jnp.issubdtype(column.dtype, jax.dtypes.prng_key):
                    words, impl = jax.random.key_data(column), jax.random.key_impl(column)
                    return jax.random.wrap_key_data(send(words), impl=impl)
                rows = jnp.take(column, places, 0, mode="clip")
                rows = jnp.where(mine, rows.T, jnp.zeros((), rows.dtype)).T
                return jax.lax.psum(rows, self.mesh.axis_names).astype(column.dtype)

            weights = send(own.padded.factors) * (self.size / self.padded.size)
            return Batch(
                jax.tree.map(send, own.padded.data), weights if self.weighted else None
            )

        return _on_each_device(self.mesh, local, indices, self, same=True)

    def empty_sum(self, like: PyTree) -> RunningSum:
        """A sum of no blocks for each device."""
        sharding = NamedSharding(self.mesh, P(self.mesh.axis_names))
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
            zero_sum(like, self.mesh.size),
        )

    def add_blocks(
        self, block_mean: BlockMean, total: RunningSum, first: Any, stop: Any, stride: Any
    ) -> RunningSum:
        """Each device adds some of its blocks to its own sum. Nothing is sent."""

        def local(job: Any, rows: Padded, total: RunningSum) -> RunningSum:
            block_mean, *blocks = job
            return stack_of_one(rows.add_blocks(block_mean, _first(total), *blocks))

        return _on_each_device(
            self.mesh, local, (block_mean, first, stop, stride), self.padded, total
        )

    def collect(self, total: RunningSum) -> PyTree:
        """The mean of the devices' sums."""
        return _mean_over_devices(self.mesh, total.total)

    def tables(self) -> Iterator[tuple[range, Table]]:
        """A table for each of this process's devices."""

        def own(tree: PyTree, place: int) -> PyTree:
            return jax.tree.map(lambda x: x.addressable_shards[place].data, tree)

        for place in range(len(self.starts.addressable_shards)):
            start, count = (
                np.asarray(x)[0] for x in own((self.starts, self.counts), place)
            )
            if count:
                yield (
                    range(start, start + count),
                    Table(*own((self.padded.data, self.padded.factors), place)),
                )

    def traced_mean(self, block_mean: BlockMean, stride: Any = None) -> PyTree:
        """The mean over all rows, or the share of every `stride`-th block in it."""

        def local(job: Any, rows: Padded) -> PyTree:
            return jax.lax.pmean(rows.traced_mean(*job), self.mesh.axis_names)

        return _on_each_device(
            self.mesh, local, (block_mean, stride), self.padded, same=True
        )


@functools.partial(Program, static=1)
def _mean_over_devices(mesh: Mesh, stacked: PyTree) -> PyTree:
    def local(_: None, own: PyTree) -> PyTree:
        return jax.lax.pmean(_first(own), mesh.axis_names)

    return _on_each_device(mesh, local, None, stacked, same=True)


def device_number() -> Any:
    """Tells the devices apart under `shard_map`, so that each has its own random draws."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return jax.lax.axis_index(axes).astype(jnp.uint32) if axes else np.uint32(0)
