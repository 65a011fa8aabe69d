"""What every transformation that reads the oracle checks and promises."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from adaspider_jax._arguments import require_positive
from adaspider_jax._promotion import promoting
from adaspider_jax._trees import (
    PyTree,
    all_finite,
    as_arrays,
    is_traced,
    precision,
    squared_norm,
)
from adaspider_jax.problem.oracle import Oracle, mask_like
from adaspider_jax.problem.parameters import require_floating

_NOT_THE_GRADIENT = (
    "updates must be oracle.grad, unchanged: an estimator subtracts another gradient "
    "of the same mini-batch from it. Move any transformation, such as clipping, to "
    "after the estimator in the chain. In place of optax.MultiSteps, raise the batch size."
)


def from_oracle(
    init: Callable[[PyTree], Any],
    update: Callable[[Any, PyTree, Oracle], tuple[PyTree, Any]],
) -> optax.GradientTransformationExtraArgs:
    """Makes an Optax transformation of `update(state, params, oracle)`.

    It checks its arguments, and gives updates in the types of the parameters. Where
    they would not be finite they are zero, since no later update can undo a NaN.

    Args:
        init: Maps the parameters to a state. A state that holds a `Ledger` has its
            passes counted, and shares its full gradients with `minimize`.
        update: Maps `(state, params, oracle)` to the updates and the next state.

    Examples:
        Gradient descent, as an estimator whose every step is due a full gradient:

        >>> import optax, adaspider_jax as asj
        >>> def update(ledger, params, oracle):
        ...     _, gradient = oracle.full_if(ledger.due)
        ...     return gradient, ledger.tick(oracle, period=1)
        >>> exact = asj.from_oracle(lambda params: asj.Ledger.start(), update)
        >>> optimizer = optax.chain(exact, optax.sgd(0.5))
        >>> loss = lambda x, a: (x - a) ** 2
        >>> result = asj.minimize(loss, 0.0, [1.0, 2.0, 6.0], optimizer=optimizer)
        >>> round(float(result.params), 2)
        3.0
    """

    def checked_init(params: PyTree) -> Any:
        require_floating(params)
        return init(params)

    def checked_update(
        updates: PyTree, state: Any, params: PyTree = None, *, oracle: Any = None, **_: Any
    ) -> tuple[PyTree, Any]:
        oracle = require_oracle(oracle)
        require_params(params)
        genuine = _is_own_gradient(updates, oracle)
        params = as_arrays(params)
        updates, state = update(state, params, oracle)
        updates = finite_or_zero(optax.tree.cast_like(as_arrays(updates), params))
        if is_traced(genuine):
            updates = jax.tree.map(lambda u: jnp.where(genuine, u, jnp.nan), updates)
        return updates, state

    return optax.GradientTransformationExtraArgs(
        promoting(checked_init), promoting(checked_update)
    )


@jax.custom_jvp
def without_derivative(tree: PyTree) -> PyTree:
    """`tree`, for steps that search and branch, and so may not be differentiated."""
    return tree


@without_derivative.defjvp
def _refuse_derivative(*_: Any) -> Any:
    raise TypeError(
        "The steps of autospider and newton cannot be differentiated, because they search "
        "and branch. Use asj.solve, whose answer has exact derivatives, or differentiate "
        "through a method such as asj.adaspider()."
    )


def finite_or_zero(tree: PyTree) -> PyTree:
    """`tree`, or zeros if any leaf holds NaN or infinity."""
    finite = all_finite(tree)
    return jax.tree.map(lambda leaf: jnp.where(finite, leaf, 0), tree)


def require_oracle(oracle: Any) -> Oracle:
    """Refuses an `update` that was not given its oracle."""
    if not isinstance(oracle, Oracle):
        raise TypeError(
            "This optimizer needs the keyword oracle=. Make one with oracle = "
            "problem.oracle(params, indices), then call "
            "optimizer.update(oracle.grad, state, params, oracle=oracle)."
        )
    return oracle


def require_params(params: PyTree) -> None:
    """Refuses an `update` that was not given the parameters."""
    if params is None:
        raise ValueError(
            "This optimizer needs params. Call "
            "optimizer.update(oracle.grad, state, params, oracle=oracle)."
        )


def require_fraction(name: str, value: Any) -> None:
    """Refuses anything but `None` or a number above 0 and at most 1."""
    require_positive(name, value)
    if value is not None and not is_traced(value) and value > 1:
        raise ValueError(f"{name} must be at most 1, not {value}.")


def _is_own_gradient(updates: PyTree, oracle: Oracle) -> Any:
    """Raises if `updates` is visibly not `oracle.grad`, or else gives a flag."""
    try:
        grad = mask_like(oracle.grad, updates)
    except ValueError as error:
        raise ValueError(_NOT_THE_GRADIENT) from error
    pairs = zip(jax.tree.leaves(updates), jax.tree.leaves(grad), strict=True)
    if all(given is own for given, own in pairs):
        return True
    # No value can be seen under a trace, so there nothing but the gradient itself will do.
    if oracle.original and is_traced(updates):
        raise ValueError(_NOT_THE_GRADIENT)
    # A user's own jax.grad may sum in another order, so allow for rounding. A
    # gradient that is not finite compares as equal, and is dealt with as such.
    eps = precision(grad)
    genuine = ~(squared_norm(optax.tree.sub(updates, grad)) > eps * squared_norm(grad))
    if not is_traced(genuine) and not genuine:
        raise ValueError(_NOT_THE_GRADIENT)
    return genuine
