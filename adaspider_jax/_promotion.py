"""Lets the library's arithmetic broadcast and promote, however strict the user's JAX is.

The user's own loss is still held to the user's rules.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output")

_STANDARD = ("allow", "standard")
_USERS: contextvars.ContextVar[Any] = contextvars.ContextVar("promotion", default=None)


def current_rules() -> tuple[Any, Any]:
    """JAX's rules for ranks and for types."""
    return jax.numpy_rank_promotion.value, jax.numpy_dtype_promotion.value


@contextlib.contextmanager
def rules(active: tuple[Any, Any], users: tuple[Any, Any] | None = None) -> Iterator[None]:
    """Applies the `active` rules, and notes those of the user if they differ."""
    token = _USERS.set(users)
    try:
        with jax.numpy_rank_promotion(active[0]), jax.numpy_dtype_promotion(active[1]):
            yield
    finally:
        _USERS.reset(token)


def promoting(function: Callable[Arguments, Output]) -> Callable[Arguments, Output]:
    """Runs one of the library's entry points under the standard rules."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Output:
        if (active := current_rules()) == _STANDARD:
            return function(*args, **kwargs)
        with rules(_STANDARD, active):
            return function(*args, **kwargs)

    return call


def has_users_rules() -> bool:
    """Whether the library was called under other rules than the standard ones."""
    return _USERS.get() is not None


def users_rules() -> contextlib.AbstractContextManager[None]:
    """The rules under which the library was called."""
    users = _USERS.get()
    return contextlib.nullcontext() if users is None else rules(users)


def standard_rules() -> contextlib.AbstractContextManager[None]:
    """The standard rules, even for the user's own code."""
    return rules(_STANDARD)
