"""A whole run in one compiled loop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adaspider_jax._cache_keys import Keyed
from adaspider_jax._chunks import MAX_COUNT
from adaspider_jax._control_flow import select, when, while_loop
from adaspider_jax._trees import PyTree, precision
from adaspider_jax.curvature.objective import Point, Rounding
from adaspider_jax.curvature.traced import TracedObjective
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.solver import iterate
from adaspider_jax.solver.run import Rules, Run
from adaspider_jax.solver.status import Code


class _State(NamedTuple):
    run: Run
    iterate: iterate.Iterate | None
    passes: jax.Array
    code: Any


def run_to_end(
    rules: Rules,
    rounding: Rounding,
    method: tuple[Keyed, int, Any],
    problem: FiniteSum,
    params: PyTree,
) -> tuple[Point, jax.Array, jax.Array]:
    """The answer, its `Code` and the passes. `method` is the optimizer, b and the seed."""
    optimizer, batch_size, seed = method
    objective = TracedObjective(problem, params, rounding, rules.costs.first_stride > 1)

    def judged(state: _State, after: _State, affordable: jax.Array) -> _State:
        """As on the host, work that the budget cuts short counts for nothing."""
        spent = state._replace(passes=after.passes.clip(max=rules.max_passes))
        return select(
            affordable,
            after._replace(code=rules.judge(after.run)),
            spent._replace(code=Code.MAX_PASSES.value),
        )

    def test(state: _State) -> _State:
        reached, report = rules.test(state.run, objective, rules.point_to_test(state.run))
        passes = state.passes + report.passes
        run = rules.after_test(state.run, reached, report, passes)
        return judged(
            state, state._replace(run=run, passes=passes), passes <= rules.max_passes
        )

    def epoch(state: _State) -> _State:
        assert state.iterate is not None
        run, part = state.run, batch_size / problem.size
        fresh = iterate.start(optimizer, objective.params(run.checked.x))
        first = select(run.fresh, fresh, state.iterate._replace(params=fresh.params))
        # One pass is kept back, so that the last steps are checked too.
        room = jnp.clip((rules.max_passes - 1 - state.passes) / part, 0, MAX_COUNT)
        limits = jnp.asarray(True), MAX_COUNT, room.astype(jnp.uint32)
        full = objective.evaluation(run.checked)
        end, (steps, batches, _) = iterate.take_steps(
            optimizer, batch_size, problem, first, full, seed, *limits, prefetch=False
        )
        point = objective.evaluate(objective.flatten(end.params))
        passes = state.passes + batches.astype(point.x.dtype) * part + (steps > 0)
        run = rules.after_epoch(run, point, passes, precision(params))
        return judged(state, _State(run, end, passes, state.code), steps > 0)

    def advance(state: _State) -> _State:
        if state.iterate is None:
            return test(state)
        due = rules.is_test_due(state.run, state.passes)
        tested = when(due, lambda: test(state), state)
        return when(~due, lambda: epoch(tested), tested)

    x = objective.flatten(params)
    point = objective.evaluate(objective.land(x, jnp.zeros_like(x), jnp.zeros_like(x)))
    run = rules.start(point, jnp.ones((), x.dtype))
    start = _State(
        run,
        None if rules.policy.tests_only else iterate.start(optimizer, params),
        run.passes,
        jnp.where(point.finite, rules.judge(run), Code.BAD_START.value),
    )
    end = while_loop(lambda state: state.code == Code.RUNNING, advance, start)
    return rules.answer(end.run, end.code), end.code, end.passes
