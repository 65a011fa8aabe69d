"""The checks of a loss that have to wait until there are parameters to try."""

import concurrent.futures
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adaspider_jax._threads import with_these_settings
from adaspider_jax._trees import PyTree, is_traced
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
        self._pending = None if is_traced((source, loss)) else (loss, source)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PendingChecks)

    def __hash__(self) -> int:
        return hash(PendingChecks)

    def __call__(self, params: PyTree) -> None:
        """Raises if the loss is unsound. Once passed, it is free."""
        if self._pending is not None:
            _apart(_check, *self._pending, jax.tree.map(_visible, params))
            self._pending = None


def _check(loss: Loss, source: DataSource, params: PyTree) -> None:
    coupling.require_separate_rows(loss, source, params)
    nothing = jax.tree.map(lambda _: None, params)
    try:
        traced, _ = trace_loss(loss, params, nothing, source.outline().data)
    except jax.errors.JAXTypeError:  # Outside jit, a loss may branch on its arguments.
        return
    if not is_traced(traced):
        require_sound_integers(traced, params, source)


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
