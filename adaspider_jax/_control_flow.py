"""Control flow that stays cheap outside `jit` and under `vmap`, whose copies are *lanes*.

With `namespace`, one function runs in NumPy on the host and in JAX under a trace.

Under `vmap`, JAX runs both sides of a branch, and runs a loop in every lane until the last
is done. `when` and `while_loop` do no work that only idle lanes ask for.
"""

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from adaspider_jax._trees import is_traced

Carry = TypeVar("Carry")

# Whether a lane has any use for the code that is being traced.
_ACTIVE: contextvars.ContextVar[Any] = contextvars.ContextVar("active", default=None)


def namespace(array: Any) -> Any:
    """`jax.numpy` for a JAX array or a tracer, and NumPy for anything else."""
    return np if type(array) is np.ndarray or not isinstance(array, jax.Array) else jnp


def cond(predicate: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`lax.cond`, which outside `jit` would compile both branches at every call."""
    if isinstance(predicate, jax.core.Tracer):
        return jax.lax.cond(predicate, if_true, if_false)
    return if_true() if predicate else if_false()


def select(predicate: Any, if_true: Carry, if_false: Carry) -> Carry:
    """One of two pytrees."""
    if not isinstance(predicate, jax.core.Tracer):
        return if_true if predicate else if_false
    return jax.tree.map(
        lambda a, b: a if a is b else jnp.where(predicate, a, b), if_true, if_false
    )


def when(flag: Any, changed: Callable[[], Carry], unchanged: Carry) -> Carry:
    """`changed()` if `flag` is set. Under `vmap` it runs only if some lane needs it."""
    if not isinstance(flag, jax.core.Tracer):
        return changed() if flag else unchanged
    flag = _if_active(flag)

    def in_own_lanes() -> Carry:
        own = own_lane(flag)
        return select(own, _like(_in_lanes(own, changed), unchanged), unchanged)

    return jax.lax.cond(any_lane(flag), in_own_lanes, lambda: unchanged)


def while_loop(
    goes_on: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """`lax.while_loop` under a trace, and otherwise Python's loop."""
    if not is_traced(carry):
        while goes_on(carry):
            carry = body(carry)
        return carry

    def advance(state: tuple[Carry, Any]) -> tuple[Carry, Any]:
        now, alive = state
        after = _like(_in_lanes(own_lane(alive), lambda: body(now)), now)
        return after, goes_on(after)

    start = carry, _if_active(goes_on(carry))
    return jax.lax.while_loop(lambda state: state[1], advance, start)[0]


def _if_active(flag: Any) -> Any:
    active = _ACTIVE.get()
    return flag if active is None else flag & active


def _in_lanes(active: Any, work: Callable[[], Carry]) -> Carry:
    token = _ACTIVE.set(active)
    try:
        return work()
    finally:
        _ACTIVE.reset(token)


def _like(tree: Carry, model: Carry) -> Carry:
    """`tree` in the types of `model`."""

    def cast(leaf: Any, own: Any) -> Any:
        dtype = jax.typeof(own).dtype
        return leaf if jax.typeof(leaf).dtype == dtype else jnp.asarray(leaf, dtype)

    return jax.tree.map(cast, tree, model)


def any_lane(flag: Any) -> Any:
    """Whether `flag` is set in any lane of a `vmap`."""
    return _any_lane(flag) if is_traced(flag) else flag


@jax.custom_batching.custom_vmap
def _any_lane(flag: jax.Array) -> jax.Array:
    return flag


@_any_lane.def_vmap
def _reduce_lanes(_size: int, _batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return _any_lane(jnp.any(flags)), False


def own_lane(flag: Any) -> Any:
    """`flag`, where `any_lane(flag)` is known to hold. Outside `vmap` it costs nothing."""
    return _own_lane(flag) if is_traced(flag) else flag


@jax.custom_batching.custom_vmap
def _own_lane(flag: jax.Array) -> jax.Array:
    return jnp.array(True)


@_own_lane.def_vmap
def _keep_lanes(_size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return flags, batched[0]
