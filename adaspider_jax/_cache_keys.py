"""Keys compiled programs on what functions compute, not on which objects they are.

`jit` knows a function by its identity. It would compile again for each new lambda, and
would miss a change in a global that the function reads. A fresh trace shows both.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.tree_util import Partial

from adaspider_jax._jaxprs import nodes
from adaspider_jax._trees import is_traced, plain_array

_SERIAL = itertools.count()


@dataclasses.dataclass(frozen=True)
class Keyed:
    """A value that equals any other with the same key. Calling it calls the value."""

    key: Hashable
    value: Any = dataclasses.field(compare=False, repr=False)

    def __call__(self, *args: Any) -> Any:
        return self.value(*args)


def keyed_by_trace(function: Callable[..., Any], *args: Any) -> Partial | None:
    """`function` as an argument of `jit`, known by its trace at `args`.

    It is `None` if the function reads a value that is being traced.
    """
    leaves, structure = jax.tree.flatten(function)
    traced = jax.Array | np.ndarray | float
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, traced)}
    rest = [None if i in arrays else leaf for i, leaf in enumerate(leaves)]

    def call(arrays: dict[int, Any], *args: Any) -> Any:
        own = [arrays.get(i, leaf) for i, leaf in enumerate(rest)]
        return jax.tree.unflatten(structure, own)(*args)

    closed, outputs = jax.make_jaxpr(call, return_shape=True)(arrays, *args)
    if is_traced(closed.consts):
        return None
    return Partial(Keyed((digest(closed), jax.tree.structure(outputs)), call), arrays)


def fingerprint(function: Callable[..., Any], *args: Any) -> str:
    """The `digest` of a fresh trace of `function(*args)`."""
    return digest(jax.make_jaxpr(lambda *args: function(*args))(*args))


def digest(closed: core.ClosedJaxpr) -> str:
    """A hash of a trace, and of the values of the arrays inside it."""
    hasher = hashlib.sha256(str(closed.jaxpr).encode())
    arrays = list(constants(closed))
    # A trace shows neither what a host callback does nor what a tracer holds.
    calls_back = any("callback" in getattr(node, "params", ()) for node in nodes(closed))
    if calls_back or is_traced(arrays):
        arrays = [next(_SERIAL)]
    for array in arrays:
        hasher.update(plain_array(array).tobytes())
    return hasher.hexdigest()


def constants(closed: core.ClosedJaxpr) -> Iterator[Any]:
    """The arrays in a trace, whose values its text leaves out."""
    for node in nodes(closed):
        yield from (
            [node.val] if isinstance(node, core.Literal) else getattr(node, "consts", ())
        )
