"""Steps waste few passes, and the score is right on a sample and where it is flat."""

import numpy as np
import optax
import pytest
from scipy.special import expit

import adaspider_jax as asj
from benchmarks.harness import reference

RNG = np.random.default_rng(0)
X = np.c_[np.ones(500), RNG.normal(size=(500, 3))]


@pytest.mark.parametrize(("mean", "most"), [(1e2, 30), (1e4, 32), (1e6, 36), (1e9, 50)])
def test_large_counts_from_zeros_take_few_passes(mean, most):
    """The first Newton step is `mean` long, where the answer is its logarithm."""
    y = 1.0 * np.random.default_rng(1).poisson(mean * np.exp(X[:, 1:] @ [0.3, -0.2, 0.1]))
    result = asj.minimize(reference.poisson, np.zeros(4), (X, y))
    assert result.converged
    assert reference.error(reference.poisson, X, y, result.params).keeps_promise
    assert result.passes <= most


@pytest.mark.parametrize("budget", [4, 5, 6])
def test_a_test_that_the_budget_cuts_short_keeps_its_best_point(budget):
    y = 1.0 * (np.random.default_rng(1).random(500) < expit(X @ [0, 3, -2, 1]))
    with pytest.warns(asj.ConvergenceWarning, match="max_passes"):
        result = asj.minimize(reference.logistic, np.zeros(4), (X, y), max_passes=budget)
    assert result.passes <= budget
    assert result.loss == result.history.loss.min() < 0.7 * np.log(2)


@pytest.mark.parametrize("seed", range(8))
def test_softmax_converges_although_all_biases_may_move_together(seed):
    rng = np.random.default_rng(seed)
    x = np.c_[np.ones(5000), rng.normal(size=(5000, 3))]
    labels = np.argmax(x @ rng.normal(size=(4, 5)) + rng.gumbel(size=(5000, 5)), axis=1)

    def loss(w, example):
        entropy = optax.softmax_cross_entropy(example[0] @ w, example[1])
        return entropy + 1e-3 * (w[1:] ** 2).sum()

    assert asj.minimize(loss, np.zeros((4, 5)), (x, np.eye(5)[labels])).converged


@pytest.mark.parametrize("seed", range(3))
def test_rare_dummies_that_a_sample_misses_are_within_their_standard_errors(seed):
    rng, size = np.random.default_rng(seed), 20_000
    groups = rng.permutation(np.r_[np.repeat(np.arange(1, 41), 4), np.zeros(size - 160)])
    dummies = groups[:, None] == np.arange(1, 41)
    x = np.c_[np.ones(size), rng.normal(size=(size, 20)), dummies]
    y = 1.0 * rng.poisson(np.exp(3 + x @ rng.normal(size=61) / 10))
    result = asj.minimize(reference.poisson, np.zeros(61), (x, y))
    assert result.converged
    assert reference.error(reference.poisson, x, y, result.params).keeps_promise
