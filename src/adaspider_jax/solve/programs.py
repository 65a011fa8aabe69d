"""The compiled programs of `minimize`. Each can do any part of its job in one call."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from adaspider_jax.estimators.ledger import Ledger, find, is_due, spent
from adaspider_jax.numerics import PyTree, RunningSum
from adaspider_jax.optimizers.autospider.survey import Survey
from adaspider_jax.problem import terms
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.problem.loss import Evaluation, Loss
from adaspider_jax.problem.oracle import Oracle
from adaspider_jax.problem.rows import Batch
from adaspider_jax.problem.shards import Shards
from adaspider_jax.solve.loop import step_while
from adaspider_jax.solve.step import take_step
from adaspider_jax.solve.tracing import PinnedOptimizer

# Below this many rows, compiling usually takes far longer than the run.
_FEW_ROWS = 10_000


class Iterate(NamedTuple):
    """Where the optimizer is. The number of steps taken keys the next mini-batch."""

    params: PyTree
    state: PyTree
    step: jax.Array


# Rows that are committed to a device must commit the results too, as they do those of
# the other programs, which would otherwise compile for both kinds.
@functools.partial(jax.jit, static_argnums=0, keep_unused=True)
def start(
    pinned: PinnedOptimizer, problem: FiniteSum, params: PyTree
) -> tuple[Iterate, RunningSum]:
    """The first iterate, inside any constraints, and a sum of no blocks."""
    params = terms.project(problem.prox, params)
    block_mean = Partial(Loss.evaluate, problem.loss, params)
    empty = problem.rows.empty_sum(block_mean)
    return Iterate(params, pinned.optimizer.init(params), jnp.uint32(0)), empty


@jax.jit
def add_blocks(
    problem: FiniteSum, params: PyTree, total: RunningSum, first: Any, stop: Any
) -> RunningSum:
    """Adds some blocks to a full gradient."""
    block_mean = Partial(Loss.evaluate, problem.loss, params)
    return problem.rows.add_blocks(block_mean, total, first, stop)


@jax.jit
def join(shares: list[Evaluation]) -> Evaluation:
    """Adds up the lanes' shares of a full gradient."""
    return jax.tree.map(lambda *terms: sum(terms), *shares)


@jax.jit
def collect(rows: Shards, total: RunningSum) -> Evaluation:
    """Joins the devices' parts of a full gradient."""
    return rows.collect(total)


project = jax.jit(terms.project)


@jax.jit
def with_terms(prox: PyTree, params: PyTree, full: Evaluation) -> tuple[Any, PyTree]:
    """The value of the non-smooth terms, and the gradient mapping."""
    return terms.value(prox, params), terms.slope(prox, params, full.grad)


def stepper(size: int) -> Any:
    """`take_steps`, compiled as suits a problem of `size` rows."""
    possible = jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11)
    return _compiled_steps(possible and size < _FEW_ROWS)


@functools.cache
def _compiled_steps(in_haste: bool) -> Any:
    # JAX 0.10 still has XLA's older code generator. It takes two thirds of the time, and
    # its code is as fast, except that it takes a sixth longer over a sparse loss.
    options = {"xla_cpu_use_fusion_emitters": False} if in_haste else None
    return jax.jit(take_steps, static_argnums=(0, 1), compiler_options=options)


def take_steps(
    pinned: PinnedOptimizer,
    batch_size: int,
    problem: FiniteSum,
    iterate: Iterate,
    full: Evaluation,
    seed: Any,
    checked: Any,
    max_steps: Any,
    max_batches: Any,
) -> tuple[Iterate, jax.Array]:
    """Steps until the next check is due, or a limit is reached.

    `full` is the last check, and `checked` says that no step has been taken since.

    Returns:
        The iterate, and three counts: steps, mini-batch gradients, and 1 if the
        check is due or the budget is spent.
    """
    epoch_length = -(-problem.size // batch_size)
    # A difference costs each estimator one more gradient, and a survey's probe two.
    dearest_step = 1 + len(find(Ledger, iterate.state) + find(Survey, iterate.state))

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
        return Iterate(*take_step(pinned.optimizer, oracle, now.state, full), now.step + 1)

    end = step_while(goes_on, take, iterate, problem, seed, batch_size)
    return end, jnp.stack(counts(end))
