"""Compiled programs, of which only so many are kept.

`jax.jit` keeps a program for as long as its function lives, and each holds megabytes and
dozens of memory mappings. Linux aborts a process that has too many of those.
"""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

# Small programs, or fewer large ones. A run takes from four to a dozen.
MAX_PROGRAMS = 192
# Below this many rows, compiling usually takes far longer than the run.
FEW_ROWS = 10_000
_KEPT: dict[tuple["Program", Hashable], "_Kept"] = {}
_LOCK, _CLOCK = threading.Lock(), itertools.count()


@dataclasses.dataclass
class _Kept:
    jitted: Any
    used: int = 0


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
    ) -> None:
        self._function, self._static, self._size = function, static, size
        self._jit = functools.partial(jit, static_argnums=range(static))

    def __call__(self, *args: Any) -> Any:
        return self.at(*args)(*args)

    def at(self, *args: Any) -> Any:
        """The jitted function that serves `args`."""
        leaves, structure = jax.tree.flatten(args[self._static :])
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        types = tuple(getattr(leaf, "dtype", None) for leaf in leaves if _has_rows(leaf))
        key = self, (args[: self._static], structure, shapes, types)
        with _LOCK:
            if (kept := _KEPT.get(key)) is None:
                while sum(x._size for x, _ in _KEPT) + self._size > MAX_PROGRAMS:
                    del _KEPT[min(_KEPT, key=lambda key: _KEPT[key].used)]
                kept = _KEPT[key] = _Kept(self._new())
            kept.used = next(_CLOCK)
        return kept.jitted

    def _new(self) -> Any:
        return self._jit(
            functools.wraps(self._function)(lambda *args: self._function(*args))
        )


def _has_rows(leaf: Any) -> bool:
    """A scalar may come as Python's or as an array, and is the same to `jit`."""
    return bool(getattr(leaf, "shape", ()))
