"""The test is one pure function, on the host and in compiled code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adaspider_jax as asj
from adaspider_jax.curvature import dense, termination
from adaspider_jax.curvature.objective import Rounding
from adaspider_jax.curvature.report import Finding, Memory
from adaspider_jax.curvature.traced import TracedObjective
from tests import problems

EPS = 2.0**-52


def examine(problem, params):
    objective = TracedObjective(problem, params, Rounding(EPS, np.array(EPS), EPS))
    point = objective.evaluate(params)
    return termination.examine(objective, point, point.loss, Memory.start(params))


def two_wells(w, a):
    return (w[0] ** 2 - a) ** 2 + (w[1:] - 1) @ (w[1:] - 1)


@pytest.mark.parametrize("limit", [1024, 0], ids=["dense", "krylov"])
@pytest.mark.slow
def test_each_lane_of_a_vmap_has_its_own_finding(limit, monkeypatch, x64):
    monkeypatch.setattr(dense, "MAX_PARAMETERS", limit)
    problem = asj.FiniteSum(two_wells, [3.0, 5.0])
    starts = jnp.array([[2.0, 1, 1], [0.0, 1, 1], [3.0, 0, 5]])
    points, reports = jax.jit(jax.vmap(lambda x: examine(problem, x)))(starts)
    assert reports.finding.tolist() == [Finding.OPTIMUM, Finding.SADDLE, Finding.GAIN]
    assert reports.moved.tolist()[1:] == [True, True]
    assert (points.loss[1:] < jax.vmap(problem.value)(starts)[1:]).all()


@pytest.mark.slow
def test_the_host_takes_the_same_step_for_the_same_passes(x64):
    data, start = problems.classification(dtype=np.float64), np.full(5, 3.0)
    point, report = jax.jit(examine)(asj.FiniteSum(problems.logistic, data), start)
    result = asj.minimize(
        problems.logistic, start, data, callback=lambda r, _: r.passes > 1
    )
    np.testing.assert_allclose(result.params, point.x, rtol=1e-9)
    assert result.passes == 1 + report.passes
