"""Every entry point works where JAX refuses to broadcast ranks or to mix types."""

import jax
import numpy as np
import pytest

import adaspider_jax as asj
from tests import stepping
from tests.optimizers.test_contract import METHODS, make
from tests.problems import classification, logistic

START, DATA = np.zeros(5, np.float32), classification()


@pytest.fixture(autouse=True)
def strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": np.arange(200) % 3, "prox": asj.prox.l1(0.01)},
        {"optimizer": asj.autospider(), "rtol": 1e-3},
    ],
    ids=["default", "weights and prox", "autospider"],
)
def test_minimize(options):
    assert asj.minimize(logistic, START, DATA, **options).converged


@pytest.mark.parametrize("name", METHODS)
def test_a_step_and_an_epoch_of_every_method(name):
    optimizer, problem = make(name), asj.FiniteSum(logistic, DATA)
    state = optimizer.init(START)
    stepped = jax.eval_shape(lambda: stepping.step(optimizer, problem, START, state, 0, 0))
    epoch = jax.eval_shape(lambda: asj.run_epoch(optimizer, problem, START, state, 0))
    assert stepped[0].dtype == epoch[0].dtype == START.dtype


def test_solve_its_derivative_and_covariance():
    def fit(weights):
        return asj.solve(logistic, START, DATA, weights=weights, prox=asj.prox.l1(0.1)).loss

    assert jax.eval_shape(jax.grad(fit), DATA[1] ** 2).shape == (200,)
    params = asj.minimize(logistic, START, DATA).params
    assert asj.covariance(asj.FiniteSum(logistic, DATA), params).std_errors.max() < 1


def test_the_users_loss_is_still_held_to_the_rules():
    with pytest.raises(ValueError, match="rank_promotion"):
        asj.minimize(lambda w, x: (w * x).sum(), np.zeros((2, 5)), DATA[0])
