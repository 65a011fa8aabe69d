"""Large data is solved on samples first, which saves passes and changes no answer."""

import jax
import numpy as np
import pytest

import adaspider_jax as asj
from adaspider_jax.solver.costs import Costs
from benchmarks.harness import reference
from benchmarks.harness.reference import poisson

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Sized for a CPU.")
N, START = 200_000, np.zeros(4)
RNG = np.random.default_rng(0)
X = np.c_[np.ones(N), 2000 + 5 * RNG.normal(size=N), RNG.gamma(2, size=(N, 2))]
Y = 1.0 * RNG.poisson(np.exp(X @ [-94, 0.05, 0.2, -0.3]))


def fit(x=X, y=Y, **options):
    return asj.minimize(poisson, START, (x, y), **options)


def without_samples(monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr(Costs, "sample_strides", lambda *_: [])
        return fit(**options)


@pytest.mark.parametrize("stored", [False, True], ids=["memory", "file"])
def test_it_saves_passes(stored, monkeypatch, tmp_path):
    np.save(tmp_path / "x.npy", X)
    x = np.load(tmp_path / "x.npy", mmap_mode="r") if stored else X
    result = fit(x)
    assert result.converged
    assert reference.error(poisson, X, Y, result.params).keeps_promise
    assert result.passes < 0.7 * without_samples(monkeypatch, x=x).passes
    losses = [np.mean(np.exp(X @ w) - Y * (X @ w)) for w in (START, result.params)]
    assert result.history.loss[[0, -1]] == pytest.approx(losses, rel=1e-10)


def sorted_by_target():
    return X[Y.argsort()], np.sort(Y)


def rare_dummy():
    rare = np.isin(np.arange(N), [1500, 1501, 90_000])
    return np.c_[X[:, :3], rare], Y


def outlier_that_overflows_at_a_samples_answer():
    x = X.copy()
    x[1500, 2] = 1e4
    return x, Y


@pytest.mark.parametrize(
    "make", [sorted_by_target, rare_dummy, outlier_that_overflows_at_a_samples_answer]
)
def test_a_sample_that_misleads_does_no_harm(make):
    x, y = make()
    result = fit(x, y)
    assert result.converged
    assert reference.error(poisson, x, y, result.params).keeps_promise


@pytest.mark.parametrize(
    "options",
    [
        {"weights": np.arange(N) % 7},
        {"weights": np.arange(N) // 500 == 3},
        {"prox": asj.prox.box(-100, 0.1)},
    ],
    ids=["weights", "no weight in the sample", "bounds"],
)
def test_the_answer_is_that_of_a_run_without_samples(options, monkeypatch):
    result, plain = fit(**options), without_samples(monkeypatch, **options)
    assert result.converged
    np.testing.assert_allclose(result.params, plain.params, rtol=1e-5)


def test_a_small_budget_keeps_what_the_samples_have_gained():
    with pytest.warns(asj.ConvergenceWarning, match="max_passes"):
        result = fit(max_passes=4)
    assert result.passes <= 4
    assert result.loss < fit().loss / 2 < 0


def test_a_resumed_run_has_the_same_bits(tmp_path):
    stopped = fit(checkpoint_dir=tmp_path, callback=lambda record, _: record.passes > 1)
    resumed, whole = fit(checkpoint_dir=tmp_path), fit()
    assert stopped.passes < resumed.passes == whole.passes
    np.testing.assert_array_equal(resumed.params, whole.params)
