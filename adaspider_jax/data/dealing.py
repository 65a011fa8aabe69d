"""Deals the user's rows out over the devices of a mesh."""

import hashlib
import itertools
import typing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from adaspider_jax._compat import no_mesh
from adaspider_jax._trees import PyTree, is_staging, is_traced
from adaspider_jax.data import conversion
from adaspider_jax.data.arrays import Arrays, Padded, to_device
from adaspider_jax.data.hosts import Hosts
from adaspider_jax.data.sampling import MAX_ROWS
from adaspider_jax.data.sharded import Shards, stack_of_one
from adaspider_jax.data.table import Readings, Table
from adaspider_jax.data.weights import as_weights, require_some_weight


def with_auto_axes(mesh: Any) -> Any:
    """The same devices, with arrays whose types say nothing of them."""
    return Mesh(mesh.devices, mesh.axis_names) if isinstance(mesh, Mesh) else mesh


def off_mesh(tree: PyTree) -> PyTree:
    """`tree`, with every array that is on several devices brought to one."""

    def fetch(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding):
            return jax.device_put(jax.device_get(leaf))
        return leaf

    return jax.tree.map(fetch, tree)


def mesh_of(data: PyTree) -> Mesh | None:
    """The mesh over which the user has already split some of `data`, if there is one."""
    for leaf in jax.tree.leaves(data, is_leaf=conversion.is_one_array):
        if isinstance(leaf, jax.Array) and not is_traced(leaf):
            sharding = leaf.sharding
            if isinstance(sharding, NamedSharding) and not sharding.is_fully_replicated:
                return typing.cast(Mesh, sharding.mesh)
    return None


def as_shards(data: PyTree, weights: Any, mesh: Mesh, readings: Readings | None) -> Shards:
    """Checks this process's rows, and deals them to its devices one device at a time."""
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}. Make one with "
            "jax.make_mesh((jax.device_count(),), ('rows',))."
        )
    if is_staging() or is_traced((data, weights)):
        return deal(to_device(data, weights), mesh)
    hosts, sharding = Hosts(mesh), NamedSharding(mesh, P(mesh.axis_names))
    devices = [device for device in mesh.devices.flat if device in mesh.local_devices]
    table = hosts.attempt(lambda: Table(data, weights, readings))
    hosts.require_same(
        lambda: {
            "the structure, row shapes or types of data": _outline_digest(table),
            "whether they pass weights": table.weighted,
        }
    )
    sizes, lengths, largests = zip(
        *hosts.share(lambda: (table.size, -(-table.size // len(devices)), table.largest)),
        strict=True,
    )
    size, length, unit = sum(sizes), max(lengths), max(largests)
    require_some_weight(unit)
    if size > MAX_ROWS:
        raise ValueError(
            f"The processes have {size} rows, and only {MAX_ROWS} can be counted. Group "
            "several examples into each row."
        )
    total = sum(hosts.share(lambda: table.summed_weights(2**16, unit).sum()))
    stand_in = hosts.attempt(lambda: table.rows(table.heaviest, table.heaviest + 1))
    if not min(largests):  # Some host has no row that counts, and borrows one.
        stand_in = jax.tree.map(lambda x: x[np.argmax(largests)], hosts.gather(stand_in))

    def shard(start: int, stop: int, device: Any) -> Shards:
        rows, own = table.padded(start, stop, length, stand_in, check=True)
        own = own / unit * (mesh.size / total)
        chances = None
        if table.weighted:
            chances = as_weights(own if own.any() else np.ones(length), length)
        figures = (np.int32(sum(sizes[: hosts.index]) + start), np.int32(stop - start))
        starts, counts, shares, chances = stack_of_one((*figures, own.sum(), chances))
        return jax.device_put(
            Shards(
                Padded(table.typed(rows), own * length),
                starts,
                counts,
                shares,
                chances,
                mesh,
                size,
            ),
            device,
        )

    def join(*parts: jax.Array) -> jax.Array:
        shape = (mesh.size * len(parts[0]), *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, list(parts))

    edges = [table.size * i // len(devices) for i in range(len(devices) + 1)]
    places = zip(itertools.pairwise(edges), devices, strict=True)
    with no_mesh():
        parts = hosts.attempt(lambda: [shard(*span, device) for span, device in places])
        return jax.tree.map(join, *parts)


def deal(rows: Arrays, mesh: Mesh) -> Shards:
    """Deals rows that are on a device, or traced. Across hosts, they are those of all."""
    size, count = rows.size, mesh.size
    length = -(-size // count)
    places = jnp.arange(count * length)
    data = jax.tree.map(
        lambda x: x[jnp.minimum(places, size - 1)], rows.block(0, size).rows
    )
    weights = jnp.ones(size) if rows.weights is None else rows.weights.values
    own = jnp.pad(weights, (0, len(places) - size)).reshape(count, length) * (count / size)
    chances = None
    if rows.weighted:
        usable = jnp.where(own.any(axis=1, keepdims=True), own, 1)
        chances = jax.vmap(lambda row: as_weights(row, length))(usable)
    starts = jnp.arange(count, dtype=jnp.int32) * length
    figures = starts, jnp.clip(size - starts, 0, length), own.sum(axis=1), chances
    padded = Padded(data, own.ravel() * length)
    shards = Shards(padded, *figures, mesh, size, masked=rows.masked)
    return jax.device_put(shards, NamedSharding(mesh, P(mesh.axis_names)))


def _outline_digest(table: Table) -> str:
    outline = jax.tree.map(lambda x: (x.shape, x.dtype.name), table.example)
    return hashlib.sha256(repr(outline).encode()).hexdigest()
