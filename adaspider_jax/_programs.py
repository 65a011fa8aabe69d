"""Compiled programs, of which only so many are kept.

`jax.jit` keeps a program for as long as its function lives, and each holds megabytes and
dozens of memory mappings. Linux aborts a process that has too many of those.
"""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

# Small programs, or fewer large ones. A run takes from four to a dozen.
MAX_PROGRAMS = 192
_KEPT: collections.OrderedDict[tuple["Program", Hashable], Any] = collections.OrderedDict()
_LOCK = threading.Lock()


class Program:
    """Like `jit(function)`, with the first `static` arguments static.

    Each signature gets a function of its own, which dies once it has long been unused.
    It counts as `size` small programs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        static: int = 0,
        jit: Callable[..., Any] = jax.jit,
        size: int = 1,
        **options: Any,
    ) -> None:
        self._function, self._static, self._size = function, static, size
        self._jit = functools.partial(jit, static_argnums=range(static), **options)

    def __call__(self, *args: Any) -> Any:
        return self.at(*args)(*args)

    def at(self, *args: Any) -> Any:
        """The jitted function that serves `args`."""
        leaves, structure = jax.tree.flatten(args[self._static :])
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        types = tuple(getattr(leaf, "dtype", None) for leaf in leaves if _has_rows(leaf))
        key = self, (args[: self._static], structure, shapes, types)
        with _LOCK:
            if (jitted := _KEPT.pop(key, None)) is None:
                while sum(x._size for x, _ in _KEPT) + self._size > MAX_PROGRAMS:
                    _KEPT.popitem(last=False)
                jitted = self._new()
            _KEPT[key] = jitted
        return jitted

    def _new(self) -> Any:
        return self._jit(
            functools.wraps(self._function)(lambda *args: self._function(*args))
        )


def _has_rows(leaf: Any) -> bool:
    """A scalar may come as Python's or as an array, and is the same to `jit`."""
    return bool(getattr(leaf, "shape", ()))
