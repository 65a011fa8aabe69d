"""Compiled programs, of which only so many are kept.

`jax.jit` keeps a program for as long as its function lives, and each holds megabytes and
dozens of memory mappings. Linux aborts a process that has too many of those.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

# A run takes from four to a dozen.
MAX_PROGRAMS = 192


class Program:
    """Like `jit(function)`, with the first `static` arguments static.

    Each signature gets a function of its own, which dies once it has long been unused.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        static: int = 0,
        jit: Callable[..., Any] = jax.jit,
        **options: Any,
    ) -> None:
        self._function, self._static = function, static
        self._jit = functools.partial(jit, static_argnums=range(static), **options)

    def __call__(self, *args: Any) -> Any:
        return self.at(*args)(*args)

    def at(self, *args: Any) -> Any:
        """The jitted function that serves `args`."""
        leaves, structure = jax.tree.flatten(args[self._static :])
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        types = tuple(getattr(leaf, "dtype", None) for leaf in leaves if _has_rows(leaf))
        return _jitted(self, (args[: self._static], structure, shapes, types))

    def _new(self) -> Any:
        return self._jit(
            functools.wraps(self._function)(lambda *args: self._function(*args))
        )


def _has_rows(leaf: Any) -> bool:
    """A scalar may come as Python's or as an array, and is the same to `jit`."""
    return bool(getattr(leaf, "shape", ()))


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _jitted(program: Program, signature: Hashable) -> Any:
    return program._new()
