"""Makes Optax transformations of a rule for the step size."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adaspider_jax._promotion import promoting
from adaspider_jax._trees import PyTree, as_arrays, ratio, widen
from adaspider_jax.estimators.contract import require_params
from adaspider_jax.problem import regularizers


class StepRule(NamedTuple):
    """A step size as two pure functions.

    Attributes:
        init: Maps the parameters to a state.
        update: Maps `(direction, state, oracle)` to the step size and the next state.
            The size is a scalar, or a pytree like `direction`. `oracle` may be `None`.
    """

    init: Callable[[PyTree], Any]
    update: Callable[[PyTree, Any, Any], tuple[PyTree, Any]]


class Proximal(NamedTuple):
    """Marks the state of a transformation that applies the problem's `prox`."""

    inner: Any


class Descent(NamedTuple):
    """One step.

    Attributes:
        move: What to add to the parameters.
        mapping: The direction, or with a `prox` the gradient mapping: minus the move,
            divided by the step size.
    """

    move: PyTree
    mapping: PyTree


def step_against(direction: PyTree, size: PyTree, params: PyTree, oracle: Any) -> Descent:
    """A step of a known size, through the problem's `prox` if it has one."""
    steps = jax.tree.broadcast(size, direction)
    if not has_prox(oracle):
        return Descent(jax.tree.map(lambda s, v: -s * v, steps, direction), direction)
    require_params(params)
    prox, start = oracle.problem.prox, widen(params)
    steps = regularizers.admissible(prox, steps)
    target = jax.tree.map(lambda x, s, v: x - s * v, start, steps, direction)
    move = optax.tree.sub(regularizers.apply(prox, target, steps), start)
    return Descent(move, jax.tree.map(lambda d, s: ratio(-d, s), move, steps))


def descend(
    rule: StepRule, direction: PyTree, state: Proximal, params: PyTree, oracle: Any
) -> tuple[Descent, Proximal]:
    """A step of the size that `rule` gives, and the rule's next state."""
    size, inner = rule.update(direction, state.inner, oracle)
    if has_prox(oracle):
        # The direction does not vanish at the optimum, and would shrink an adaptive
        # step for ever. The rule sees the gradient mapping instead.
        mapping = step_against(direction, size, params, oracle).mapping
        size, inner = rule.update(mapping, state.inner, oracle)
    return step_against(direction, size, params, oracle), Proximal(inner)


def has_prox(oracle: Any) -> bool:
    """Whether there is an oracle, and its problem has a non-smooth term."""
    return oracle is not None and oracle.problem.prox is not None


def scale_by(rule: StepRule) -> optax.GradientTransformationExtraArgs:
    """Multiplies the updates by the step size, and leaves their sign to the chain.

    It refuses a problem with a `prox`, which only the whole step can apply.
    """

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, oracle: Any = None, **_: Any
    ) -> tuple[PyTree, Any]:
        if has_prox(oracle):
            raise ValueError(
                "A scale_by rule cannot apply the problem's prox, since later links of "
                "the chain change the step. Use a named optimizer such as "
                "asj.adaspider(), or end the chain with asj.descend_by(rule)."
            )
        size, state = rule.update(updates, state, oracle)
        scaled = jax.tree.map(jnp.multiply, jax.tree.broadcast(size, updates), updates)
        return optax.tree.cast_like(scaled, as_arrays(updates)), state

    return optax.GradientTransformationExtraArgs(promoting(rule.init), promoting(update))


def descend_by(rule: StepRule) -> optax.GradientTransformationExtraArgs:
    """The whole step against the incoming direction, through the problem's `prox`.

    It comes last in a chain.

    Examples:
        >>> import optax, adaspider_jax as asj
        >>> quarter = asj.StepRule(lambda params: (), lambda v, state, _: (0.25, state))
        >>> optimizer = optax.chain(asj.estimate_by_svrg(), asj.descend_by(quarter))
        >>> loss, prox = lambda x, a: (x - a) ** 2, asj.prox.l1(2.0)
        >>> result = asj.minimize(loss, 0.0, [1.0, 5.0], prox=prox, optimizer=optimizer)
        >>> round(float(result.params), 2)
        2.0
    """

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, oracle: Any = None, **_: Any
    ) -> tuple[PyTree, Proximal]:
        descent, state = descend(rule, updates, state, params, oracle)
        return optax.tree.cast_like(descent.move, as_arrays(updates)), state

    return optax.GradientTransformationExtraArgs(
        promoting(lambda params: Proximal(rule.init(params))), promoting(update)
    )
