"""The checks of a loss that have to wait until there are parameters to try."""

import concurrent.futures
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adaspider_jax._threads import with_these_settings
from adaspider_jax._trees import PyTree, is_traced
from adaspider_jax.data.arrays import Arrays
from adaspider_jax.data.source import DataSource
from adaspider_jax.problem import coupling
from adaspider_jax.problem.integers import require_sound_integers
from adaspider_jax.problem.loss import Loss
from adaspider_jax.problem.traced_loss import trace_loss


class PendingChecks:
    """A loss and its rows, kept until the loss is first used.

    It rides in the static part of a loss, where `jit` cannot hide its values. Any two
    are equal, so that new data compiles nothing.
    """

    def __init__(self, loss: Loss, source: DataSource) -> None:
        # Made-up numbers can show that a loss couples its rows, but not that an id is bad.
        self._real = not is_traced((source, loss))
        if not self._real:
            shapes = source.outline().outline(min(source.size, coupling.ROWS)).data
            source, loss = Arrays(shapes, None), jax.tree.map(_hidden, loss)
        self._pending = (loss, source) if self._real or loss.batched else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PendingChecks)

    def __hash__(self) -> int:
        return hash(PendingChecks)

    def __call__(self, free: PyTree, fixed: PyTree = None) -> None:
        """Raises if the loss is unsound. Once passed, it is free."""
        if self._pending is not None:
            if fixed is None:
                fixed = jax.tree.map(lambda _: None, free)
            hidden = jax.tree.map(_hidden, fixed)
            _apart(self._check, *self._pending, jax.tree.map(_visible, free), hidden)
            self._pending = None

    def _check(self, loss: Loss, source: DataSource, free: PyTree, fixed: PyTree) -> None:
        real = self._real and not any(map(_is_outline, jax.tree.leaves(fixed)))
        if not real:
            loss, fixed = jax.tree.map(_made_up, (loss, fixed))
            source = jax.tree.map(_made_up, source)
        coupling.require_separate_rows(loss, source, free, fixed)
        if not real:
            return
        try:
            traced, _ = trace_loss(loss, free, fixed, source.outline().data)
        except jax.errors.JAXTypeError:  # Outside jit, a loss may branch on its arguments.
            return
        if not is_traced(traced):
            require_sound_integers(traced, free, source)


def _hidden(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_traced(leaf) else leaf


def _is_outline(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _made_up(leaf: Any) -> Any:
    """For an outline, numbers from 0 to 1, which are in the domain of most losses."""
    if not _is_outline(leaf):
        return leaf
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0, dtype=leaf.dtype), leaf.shape)
    numbers = np.random.default_rng(0).uniform(0.1, 0.9, leaf.shape)
    exact = not jax.dtypes.issubdtype(leaf.dtype, np.inexact)
    return jax.device_put(np.asarray(numbers.round() if exact else numbers, leaf.dtype))


def _apart(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` in a new thread, and so outside any trace that this one is in."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(with_these_settings(function), *args).result()


def _visible(leaf: Any) -> np.ndarray:
    kind = jax.typeof(leaf)
    return (
        np.zeros(kind.shape, kind.dtype)
        if is_traced(leaf)
        else np.asarray(leaf, kind.dtype)
    )
