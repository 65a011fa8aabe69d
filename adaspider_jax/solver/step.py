"""One step of any optimizer, as both runners take it."""

import dataclasses
from typing import Any

import optax

from adaspider_jax._trees import PyTree
from adaspider_jax.estimators.ledger import Ledger, find
from adaspider_jax.problem import regularizers
from adaspider_jax.problem.loss import Evaluation
from adaspider_jax.problem.oracle import Oracle
from adaspider_jax.steps.rule import Proximal

_LINE_SEARCHES = (
    optax.ScaleByZoomLinesearchState,
    optax.ScaleByBacktrackingLinesearchState,
)


def require_optimizer(optimizer: Any) -> None:
    """Refuses anything that is not an Optax transformation."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an Optax transformation, not {optimizer!r}. Call the "
            "factory, as in optimizer=asj.adaspider() or optimizer=optax.adam(1e-2)."
        )


def take_step(
    optimizer: optax.GradientTransformation,
    oracle: Oracle,
    state: PyTree,
    exact: Evaluation | None = None,
) -> tuple[PyTree, PyTree]:
    """The next parameters and state. `exact` is the full gradient, if one is due."""
    prox = oracle.problem.prox
    if find(_LINE_SEARCHES, state):
        raise ValueError(
            "A line search needs the whole objective at every trial point, and a step "
            "sees one mini-batch. Use the default optimizer, or run optax.lbfgs in a "
            "loop of your own on FiniteSum.value_and_grad."
        )
    if any(find(Ledger, inner) for inner in find(optax.MultiStepsState, state)):
        raise ValueError(
            "optax.MultiSteps averages several mini-batches, but an estimator needs one "
            "mini-batch at two points. Raise the batch size instead."
        )
    if prox is not None and not find(Proximal, state):
        raise ValueError(
            "This optimizer never applies the problem's prox, so it would solve another "
            "problem. Use the default optimizer, or a named one such as asj.adaspider()."
        )
    oracle = dataclasses.replace(oracle, exact=exact)
    updates, state = optax.with_extra_args_support(optimizer).update(
        oracle.grad, state, oracle.params, oracle=oracle, value=oracle.value
    )
    params = optax.apply_updates(oracle.params, updates)
    # x + (bound - x) may round to just outside the bound.
    return (params if prox is None else regularizers.snap(prox, params)), state
