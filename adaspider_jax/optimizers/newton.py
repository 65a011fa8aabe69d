"""Newton's method in a trust region."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from adaspider_jax._precision import full_precision
from adaspider_jax._trees import PyTree, precision, wide_dtype, widen
from adaspider_jax.curvature import termination
from adaspider_jax.curvature.objective import Rounding
from adaspider_jax.curvature.report import Memory
from adaspider_jax.curvature.traced import TracedObjective
from adaspider_jax.estimators.contract import from_oracle, without_derivative
from adaspider_jax.estimators.ledger import Ledger, SecondOrder
from adaspider_jax.optimizers.named import named
from adaspider_jax.problem.oracle import Oracle, masked_loss
from adaspider_jax.steps.rule import Proximal


class NewtonState(NamedTuple):
    """The trust region, and the highest loss so far, which stands for the first."""

    ledger: Ledger
    memory: Memory
    first_loss: jax.Array
    proximal: Proximal = Proximal(())
    second_order: SecondOrder = SecondOrder()


@named
def newton() -> optax.GradientTransformationExtraArgs:
    """Newton's method in a trust region, on the whole objective.

        x[t+1] = x[t] - (|H| + μ·D²)⁻¹ · ∇f(x[t])

    |H| is the Hessian with its negative eigenvalues turned over, and D holds the
    parameters' units. The damping μ is zero for as long as whole steps gain what they
    predict. Above 1,024 parameters, conjugate gradients take the place of the matrix. At a
    saddle the step follows negative curvature.

    Each update reads all rows several times and ignores its mini-batch, so give
    `run_epoch` a batch size of n. Updates are whole steps, and need nothing after them.

    References:
        Moré and Sorensen, "Computing a trust region step", SIAM Journal on Scientific
        and Statistical Computing, 1983.

    Examples:
        >>> import jax.numpy as jnp, adaspider_jax as asj
        >>> loss = lambda x, a: jnp.exp(x) - a * x
        >>> result = asj.minimize(loss, 0.0, [1.0, 2.0, 6.0], optimizer=asj.newton())
        >>> round(float(jnp.exp(result.params)), 4)
        3.0
    """
    return from_oracle(_init, _update)


def _init(params: PyTree) -> NewtonState:
    x = jnp.zeros(optax.tree.size(params), wide_dtype(params))
    return NewtonState(Ledger.start(), Memory.start(x), jnp.array(-jnp.inf, x.dtype))


def _update(
    state: NewtonState, params: PyTree, oracle: Oracle
) -> tuple[PyTree, NewtonState]:
    own, unflatten = ravel_pytree(widen(params))
    if not own.size:
        return params, state
    eps, problem = precision(params), oracle.problem.replace(loss=masked_loss(oracle))
    objective = TracedObjective(
        problem, params, Rounding(eps, np.array(eps, own.dtype), eps)
    )
    point = objective.point(params, *without_derivative(oracle.full_if(state.ledger.due)))
    first_loss = jnp.fmax(state.first_loss, point.loss)
    with full_precision():
        reached, report = termination.examine(objective, point, first_loss, state.memory)
    fulls = state.ledger.fulls + 1 + report.passes.astype(jnp.uint32)
    return unflatten(reached.x - own), state._replace(
        ledger=state.ledger._replace(fulls=fulls),
        memory=report.memory,
        first_loss=first_loss,
    )
