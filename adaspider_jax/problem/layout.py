"""The trained parameters as one float64 vector on the host, and back."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adaspider_jax._trees import PyTree, to_host

# A message names this many entries of one array, and this many arrays.
_NAMED = 5


def unflatten(vector: np.ndarray, like: PyTree) -> PyTree:
    """`vector` as NumPy arrays with the structure, shapes and types of `like`."""
    leaves, structure = jax.tree.flatten(like)
    edges = itertools.pairwise([0, *itertools.accumulate(leaf.size for leaf in leaves)])
    with np.errstate(over="ignore"):
        return jax.tree.unflatten(
            structure,
            [
                vector[start:stop].reshape(leaf.shape).astype(leaf.dtype)
                for (start, stop), leaf in zip(edges, leaves, strict=True)
            ],
        )


class Layout:
    """The start, whose structure and types the answer keeps.

    Attributes:
        given: The start as it was given.
        start: Its entries.
        spacing: The relative spacing of the numbers that hold each entry.
    """

    def __init__(self, given: PyTree) -> None:
        self.given, self.start = given, to_host(given)
        leaves = jax.tree.leaves(given)
        spacings = [float(jnp.finfo(leaf.dtype).eps) for leaf in leaves]
        self.spacing = np.array(spacings[0])
        if len(set(spacings)) > 1:
            self.spacing = np.repeat(spacings, [leaf.size for leaf in leaves])

    def round(self, vector: np.ndarray) -> np.ndarray:
        """The nearest vector that the start's types can hold."""
        if self.spacing.max() == np.finfo(float).eps:
            return vector
        return to_host(unflatten(vector, self.given))

    def as_given(self, vector: np.ndarray) -> PyTree:
        """`vector` as the user holds parameters: in JAX's arrays or NumPy's."""

        def revive(own: Any, array: np.ndarray) -> Any:
            if isinstance(own, jax.Array):
                return jax.device_put(array)
            return array[()] if isinstance(own, np.generic) else array

        return jax.tree.map(revive, self.given, unflatten(vector, self.given))

    def name(self, chosen: np.ndarray) -> str:
        """The `chosen` entries, by their paths in the pytree."""
        names = []
        for path, flags in jax.tree.leaves_with_path(unflatten(chosen, self.given)):
            array, places = "params" + jax.tree_util.keystr(path), np.argwhere(flags)
            if len(places) == flags.size > 0:
                names.append(array)
            elif len(places):
                some = ", ".join(array + str(at.tolist()) for at in places[:_NAMED])
                more = len(places) - _NAMED
                names.append(some + (f" and {more} more of {array}" if more > 0 else ""))
        more = len(names) - _NAMED
        return ", ".join(names[:_NAMED]) + (f" and {more} more arrays" if more > 0 else "")
