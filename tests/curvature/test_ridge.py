"""A ridge on convex rows bounds what conjugate gradients have left."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adaspider_jax as asj
from adaspider_jax.curvature import dense, ridge
from adaspider_jax.curvature.objective import Rounding
from adaspider_jax.curvature.traced import TracedObjective
from adaspider_jax.solver.prepared import Prepared
from tests.problems import classification

RNG = np.random.default_rng(0)
X, Y = classification(dtype=float)
X, W = X + 30, RNG.normal(size=6) / 100


def score(w, example):
    return example[1] * (example[0] @ w[1:] + w[0])


def penalty(w):
    return 1e-3 * w[1:] @ w[1:]


LOSSES = {
    "a ridge": lambda w, e: jax.nn.softplus(score(w, e)) + penalty(w),
    "scaled": lambda w, e: (penalty(w) - jax.nn.log_sigmoid(score(w, e))) / 7,
    "concave rows": lambda w, e: jnp.tanh(score(w, e)) + penalty(w),
    "a full matrix": lambda w, e: score(w, e) ** 2 + jnp.sum(jnp.diff(w) ** 2),
    "no summand": lambda w, e: score(w, e) ** 2 * (1 + penalty(w)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_bound_holds_where_it_is_claimed(name, x64):
    problem, eps = asj.FiniteSum(LOSSES[name], (X, Y)), 2.0**-52
    prepared = Prepared.of(problem, jax.ShapeDtypeStruct((6,), float), None, False)
    objective = TracedObjective(prepared.problem, W, Rounding(eps, np.array(eps), eps))
    hessian, signs = problem.hessian(W), jnp.array([1.0, -1, 1, 1, -1, 1])
    bound = ridge.measure(
        objective, objective.evaluate(W), abs(signs), hessian.dot, signs, 1e-12
    )
    assert bool(bound and bound.holds) == (name in ("a ridge", "scaled"))
    if bound and bound.holds:
        for residual in RNG.normal(size=(20, 6)):
            exact = residual @ np.linalg.solve(hessian, residual)
            assert exact <= bound.hidden(residual) < 1e4 * exact


def test_it_spares_products_and_keeps_the_promise(monkeypatch):
    monkeypatch.setattr(dense, "MAX_PARAMETERS", 0)
    x, y = classification(300, 100, dtype=float)

    def fit(loss, start):
        return asj.minimize(loss, start, (x, y), optimizer=asj.newton())

    hidden = jax.jit(LOSSES["a ridge"])  # Its summands cannot be seen.
    found, expected = (fit(loss, np.zeros(101)) for loss in (LOSSES["a ridge"], hidden))
    assert found.converged
    assert found.loss == pytest.approx(expected.loss, rel=1e-7)
    again = [fit(loss, expected.params).passes for loss in (LOSSES["a ridge"], hidden)]
    assert again[0] < again[1]
