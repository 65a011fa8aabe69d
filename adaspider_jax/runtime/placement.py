"""Where the arrays of a run live, all but its rows."""

from typing import Any

import jax

from adaspider_jax._trees import PyTree
from adaspider_jax.data.hosts import Hosts


def place(tree: PyTree, mesh: jax.sharding.Mesh | None) -> PyTree:
    """`tree` with a copy on every device of `mesh`, or as it is if there is none."""
    if mesh is None:
        return tree
    everywhere, several = jax.NamedSharding(mesh, jax.P()), Hosts(mesh).several

    def copy(leaf: Any) -> jax.Array:
        if not several or jax.typeof(leaf).weak_type:
            return jax.device_put(leaf, everywhere)
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return leaf
        # Across hosts, device_put would send the values round to compare them.
        copies = [jax.device_put(leaf, device) for device in mesh.local_devices]
        return jax.make_array_from_single_device_arrays(leaf.shape, everywhere, copies)

    return jax.tree.map(copy, tree)


def require_off_mesh(arrays: PyTree, mesh: jax.sharding.Mesh | None) -> None:
    """Refuses a loss whose `arrays` are on a mesh, if it is to run on each device."""
    placed = (not jax.typeof(x).sharding.mesh.empty for x in jax.tree.leaves(arrays))
    if mesh is not None and any(placed):
        raise ValueError(
            "The loss reads an array that was placed on a mesh, which code on one "
            "device cannot do. Pass it in args=, or keep it as a NumPy array."
        )
