"""One epoch as a pure function."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adaspider_jax._control_flow import cond
from adaspider_jax._promotion import promoting
from adaspider_jax._trees import PyTree, RunningSum, wide_zeros
from adaspider_jax.data.sampling import seed_words
from adaspider_jax.data.source import Batch
from adaspider_jax.estimators.ledger import is_due, spent
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.problem.loss import Evaluation
from adaspider_jax.problem.oracle import Oracle
from adaspider_jax.solver.batch_size import choose_batch_size
from adaspider_jax.solver.fast_path import fast_path
from adaspider_jax.solver.loop import prefetch_count, step_while
from adaspider_jax.solver.step import require_optimizer, take_step


class EpochInfo(NamedTuple):
    """What an epoch cost and saw.

    Attributes:
        passes: Example gradients taken, divided by n.
        loss: The mean of the mini-batch losses.
    """

    passes: jax.Array
    loss: jax.Array


class _Progress(NamedTuple):
    params: PyTree
    state: PyTree
    losses: RunningSum
    step: jax.Array


@promoting
def run_epoch(
    optimizer: optax.GradientTransformation,
    problem: FiniteSum,
    params: PyTree,
    state: PyTree,
    key: Any,
    batch_size: int | None = None,
) -> tuple[PyTree, PyTree, EpochInfo]:
    """Takes ⌈n/b⌉ steps in one compiled loop.

    It is pure, and works under `jit`, `vmap` and an outer `scan`. Called without
    `jit`, it compiles anew each time.

    Args:
        optimizer: One of this library's, or any Optax transformation.
        problem: The objective.
        params: The starting point.
        state: The optimizer's state.
        key: A JAX key. Pass another for each epoch.
        batch_size: The rows in a mini-batch, b. The default is ⌈√n⌉.

    Returns:
        The new parameters, the new state and an `EpochInfo`.

    Examples:
        >>> import functools, jax, jax.numpy as jnp, adaspider_jax as asj
        >>> problem = asj.FiniteSum(lambda x, a: (x - a) ** 2, jnp.arange(100.0))
        >>> optimizer, params = asj.adaspider(), jnp.zeros(())
        >>> epoch = jax.jit(functools.partial(asj.run_epoch, optimizer))
        >>> state, key = optimizer.init(params), jax.random.key(0)
        >>> params, state, info = epoch(problem, params, state, key)
        >>> round(float(info.passes), 1)
        2.9
    """
    require_optimizer(optimizer)
    if not isinstance(problem, FiniteSum):
        raise TypeError(
            f"problem must be a FiniteSum, not {type(problem).__name__}. Make one with "
            "asj.FiniteSum(loss, data)."
        )
    size = problem.size
    batch_size = problem.source.fit(choose_batch_size(batch_size, size))
    steps = -(-size // batch_size)
    seed = seed_words(key)

    def take(now: _Progress, batch: Batch, full: Evaluation | None = None) -> _Progress:
        oracle = Oracle.at(problem, now.params, batch)
        moved = take_step(optimizer, oracle, now.state, full)
        return _Progress(*moved, now.losses.add(oracle.value), now.step + 1)

    def scan() -> _Progress:
        def step(now: _Progress, _: None) -> tuple[_Progress, None]:
            return take(now, problem.source.draw(seed, now.step, batch_size)), None

        return jax.lax.scan(step, start, length=steps)[0]

    def to_next_reset(first: _Progress) -> _Progress:
        due, full = is_due(first.state), None
        if due is not None:
            full = cond(
                due,
                lambda: problem.evaluate(first.params),
                lambda: wide_zeros(jax.eval_shape(problem.evaluate, first.params)),
            )

        def goes_on(now: _Progress) -> jax.Array:
            unfinished, due = now.step < steps, is_due(now.state)
            return (
                unfinished
                if due is None
                else unfinished & (~due | (now.step == first.step))
            )

        step = functools.partial(take, full=full)
        return step_while(goes_on, step, first, problem, seed, batch_size)

    def by_periods() -> _Progress:
        """With the full gradients outside it, a loop of small steps can be one kernel."""
        return jax.lax.while_loop(lambda now: now.step < steps, to_next_reset, start)

    loss = jax.eval_shape(lambda: problem.sample(params, seed, batch_size).value)
    start = _Progress(params, state, RunningSum.zeros_like(loss), jnp.uint32(0))
    end = fast_path(by_periods, scan) if prefetch_count(problem, batch_size) else scan()
    batches, fulls = spent(state, end.state)
    passes = fulls + (batches + steps) * (batch_size / size)
    return end.params, end.state, EpochInfo(passes.astype(float), end.losses.total / steps)
