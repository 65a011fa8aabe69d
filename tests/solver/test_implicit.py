"""Derivatives of the answer, against closed forms and differences."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adaspider_jax as asj
from adaspider_jax.curvature import dense
from tests import problems
from tests.problems import squares

pytestmark = pytest.mark.usefixtures("x64")
START, (X, Y) = np.zeros(5), problems.regression(40, dtype=float)
WEIGHTS = np.arange(40.0) % 3
solve = functools.partial(asj.solve, optimizer=asj.newton())


def ridge(inputs):
    strength, shift, weights, x, y = inputs

    def loss(w, example, strength):
        return squares(w, (example[0], example[1] - shift)) + strength * w @ w / 2

    found = solve(loss, START, (x, y), args=(strength,), weights=weights)
    return found.params, found.loss


def closed_form(inputs):
    strength, shift, weights, x, y = inputs
    shares, y = weights / weights.sum(), y - shift
    w = jnp.linalg.solve(x.T * shares @ x + strength * jnp.eye(5), x.T * shares @ y)
    return w, shares @ (x @ w - y) ** 2 / 2 + strength * w @ w / 2


INPUTS = 0.3, 0.7, WEIGHTS, X, Y


@pytest.mark.parametrize(
    ("jacobian", "limit"),
    [
        (jax.jacrev, 1024),
        pytest.param(jax.jacfwd, 1024, marks=pytest.mark.slow),
        pytest.param(jax.jacrev, 0, marks=pytest.mark.slow),
    ],
    ids=["reverse", "forward", "conjugate gradients"],
)
def test_in_args_closures_weights_of_zero_too_and_data(jacobian, limit, monkeypatch):
    monkeypatch.setattr(dense, "MAX_PARAMETERS", limit)
    # Another row count keeps each limit's program apart.
    inputs = (*INPUTS[:2], *(x[not limit :] for x in INPUTS[2:]))
    found, expected = (jax.jit(jacobian(f))(inputs) for f in (ridge, closed_form))
    # With many parameters, the answer itself has fewer digits.
    chex.assert_trees_all_close(found, expected, atol=1e-6 if limit else 1e-5)


@pytest.mark.slow
def test_second_derivatives():
    def hessian(function):
        def scalar(some):
            w, loss = function((*some, X, Y))
            return w @ w + loss

        return jax.jit(jax.hessian(scalar))(INPUTS[:3])

    chex.assert_trees_all_close(hessian(ridge), hessian(closed_form), atol=1e-6)


def ball(radius):
    def project(x, step, radius):
        return x * radius / jnp.maximum(radius, jnp.linalg.norm(x))

    return asj.prox.Prox(lambda x, radius: 0.0, project, (radius,))


TERMS = {
    "l1": asj.prox.l1,
    "box": lambda bound: asj.prox.box(-bound, bound),
    "groups": lambda strength: asj.prox.group_l1(strength, groups=[0, 1, 1, 2, 3]),
    "ball": ball,
}


@pytest.mark.parametrize("name", TERMS)
@pytest.mark.slow
def test_with_a_prox(name):
    def fit(inputs, solve=solve, **options):
        found = solve(
            squares, START, (X, Y + inputs[1]), prox=TERMS[name](inputs[0]), **options
        )
        return jnp.append(found.params, found.loss)

    def difference(step):
        ahead, behind = (fit(at + s, asj.minimize, atol=1e-11) for s in (step, -step))
        return (ahead - behind) / 2e-4

    at = np.array([0.5, 0.0])
    expected = np.transpose([difference(step) for step in 1e-4 * np.eye(2)])
    assert np.abs(expected).min(axis=1).max() > 0.01
    np.testing.assert_allclose(jax.jit(jax.jacrev(fit))(at), expected, atol=2e-3)


@pytest.mark.slow
def test_only_a_solve_that_has_converged_has_derivatives():
    def fit(strength, start, budget):
        data = X, np.sign(Y)
        found = solve(problems.logistic, start, data, args=(strength,), max_passes=budget)
        return found.params.sum() + found.loss

    slopes = jax.vmap(jax.grad(fit, (0, 1)), (None, None, 0))
    in_strength, in_start = jax.jit(slopes)(0.1, START, np.array([100.0, 4.0]))
    assert np.isfinite(in_strength).tolist() == [True, False]
    np.testing.assert_array_equal(in_start, [0 * START, np.nan * START])


@pytest.mark.slow
def test_collinear_columns_leave_the_predictions_their_derivative():
    x = np.c_[X[:, :4], X[:, 0] + X[:, 1]]
    found = jax.jit(jax.jacfwd(lambda y: x @ solve(squares, START, (x, y)).params))(Y)
    np.testing.assert_allclose(found, x @ np.linalg.pinv(x), atol=1e-9)


def test_the_derivative_in_a_weight_of_zero_is_that_of_its_own_row():
    def value(weights, x):
        return asj.FiniteSum(squares, (x, Y), weights=weights).value(START + 1)

    expected = jax.grad(lambda c: c @ (X.sum(1) - Y) ** 2 / 2 / c.sum())(WEIGHTS)
    np.testing.assert_allclose(jax.grad(value)(WEIGHTS, X), expected)
    # A row that holds NaN has none, and spoils no other row's.
    holed = np.where(np.arange(40)[:, None] == 0, np.nan, X)
    np.testing.assert_allclose(jax.grad(value)(WEIGHTS, holed)[1:], expected[1:])


@pytest.mark.parametrize("method", [asj.autospider, asj.newton])
def test_the_derivative_of_an_epoch_that_adapts_points_to_solve(method):
    def after_an_epoch(strength):
        problem = asj.FiniteSum(problems.logistic, (X, Y), args=(strength,))
        return asj.run_epoch(method(), problem, START, method().init(START), 0)[0].sum()

    with pytest.raises(TypeError, match=r"asj\.solve"):
        jax.eval_shape(jax.grad(after_an_epoch), 0.1)
