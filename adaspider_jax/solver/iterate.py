"""An optimizer's way from one check to the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adaspider_jax._cache_keys import Keyed
from adaspider_jax._trees import PyTree
from adaspider_jax.data.source import Batch
from adaspider_jax.estimators.ledger import Ledger, Safeguarded, find, is_due, spent
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.problem.loss import Evaluation
from adaspider_jax.problem.oracle import Oracle
from adaspider_jax.solver.loop import step_while
from adaspider_jax.solver.step import take_step


class Iterate(NamedTuple):
    """Where the optimizer is. The number of steps taken keys the next mini-batch."""

    params: PyTree
    state: PyTree
    step: jax.Array


def start(optimizer: Keyed, params: PyTree) -> Iterate:
    """The first iterate."""
    return Iterate(params, optimizer.value.init(params), jnp.uint32(0))


def take_steps(
    optimizer: Keyed,
    batch_size: int,
    problem: FiniteSum,
    iterate: Iterate,
    full: Evaluation,
    seed: Any,
    checked: Any,
    max_steps: Any,
    max_batches: Any,
    *,
    prefetch: bool = True,
) -> tuple[Iterate, jax.Array]:
    """Steps until the next check is due, or a limit is reached.

    `full` is the last check, and `checked` says that no step has been taken since.

    Returns:
        The iterate, and three counts: steps, mini-batch gradients, and 1 if the
        check is due or the budget is spent.
    """
    epoch_length = -(-problem.size // batch_size)
    # A difference costs each estimator one more gradient.
    dearest_step = 1 + len(find((Ledger, Safeguarded), iterate.state))

    def counts(now: Iterate) -> tuple[jax.Array, jax.Array, jax.Array]:
        steps = now.step - iterate.step
        batches = steps + spent(iterate.state, now.state)[0]
        due = is_due(now.state)
        if due is None:
            due = now.step % epoch_length == 0
        due &= ~(checked & (steps == 0))
        return steps, batches, due | (batches + dearest_step > max_batches)

    def goes_on(now: Iterate) -> jax.Array:
        steps, _, done = counts(now)
        return ~done & (steps < max_steps)

    def take(now: Iterate, batch: Batch) -> Iterate:
        oracle = Oracle.at(problem, now.params, batch)
        return Iterate(*take_step(optimizer.value, oracle, now.state, full), now.step + 1)

    end = step_while(goes_on, take, iterate, problem, seed, batch_size, prefetch)
    return end, jnp.stack(counts(end))
