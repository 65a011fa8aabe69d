"""Figures are those of the data as given, and the answer has the types of the start."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import adaspider_jax as asj
from adaspider_jax._compat import x64_enabled
from adaspider_jax.runtime import precisions, stepper
from benchmarks.harness import reference
from benchmarks.harness.reference import squares
from tests import problems

RNG = np.random.default_rng(0)
U, NOISE = RNG.random(2000), RNG.normal(size=2000)
# In float32, a minute of Unix time is one or two values.
MINUTE = np.c_[np.ones(2000), 1.7e9 + 60 * U], 10 * U + NOISE
X, Y = DATA = problems.regression(dtype=np.float64)


@pytest.fixture
def large(monkeypatch):
    """Has small data treated as large data is: in float32, for as long as that serves."""
    monkeypatch.setattr(precisions, "_SMALL", 0)


@pytest.fixture
def widths(monkeypatch):
    """Whether each epoch was in float64."""
    seen, advance = [], stepper.Stepper.advance

    def noting(self, iterate, *rest):
        seen.append(iterate.params.dtype == np.float64)
        return advance(self, iterate, *rest)

    monkeypatch.setattr(stepper.Stepper, "advance", noting)
    return seen


def assert_true_figures(result, x, y):
    residuals = x @ np.asarray(result.params, float) - y
    assert result.loss == pytest.approx(
        np.mean(residuals**2) / 2, rel=1e-7 if x is MINUTE[0] else 1e-13
    )
    if x is X:
        norm = np.linalg.norm(residuals @ x / len(y))
        assert result.grad_norm == pytest.approx(norm, rel=1e-9, abs=1e-14)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("optimizer", [None, asj.autospider()], ids=["default", "auto"])
@pytest.mark.parametrize("stored", [False, True], ids=["memory", "file"])
def test_a_column_that_float32_loses(optimizer, stored, tmp_path):
    x, y = MINUTE
    np.save(tmp_path / "x.npy", x)
    given = np.load(tmp_path / "x.npy", mmap_mode="r") if stored else x
    result = asj.minimize(squares, np.zeros(2), (given, y), optimizer=optimizer)
    assert result.converged
    assert reference.error(squares, x, y, result.params).keeps_promise
    assert_true_figures(result, x, y)
    assert not x64_enabled()


def test_a_float64_array_that_the_loss_closes_over_keeps_its_digits():
    origin = np.array([1e9 + 1, 0.1])
    result = asj.minimize(
        lambda w, a: jnp.sum((w - origin - a) ** 2), np.zeros(2), [0.0, 1.0]
    )
    assert result.converged
    np.testing.assert_allclose(result.params, origin + 0.5, rtol=1e-14)


def test_a_frame_with_dates_as_integers():
    frame = pd.DataFrame({"one": 1.0, "day": 20240101 + (28 * U).astype(int), "z": NOISE})
    y, settings = 10 * U + RNG.normal(size=2000), []
    result = asj.minimize(
        squares,
        np.zeros(3),
        (frame, y),
        callback=lambda *_: settings.append(x64_enabled()),
    )
    assert result.converged
    assert reference.error(squares, frame, y, result.params).keeps_promise
    assert not any(settings)


@pytest.mark.parametrize(
    "start", [np.zeros(5, np.float32), jnp.zeros(5)], ids=["np", "jax"]
)
def test_a_start_that_cannot_hold_the_answer_stalls_and_says_what_to_pass(start):
    data = np.c_[X[:, :4], np.ones(200)], Y + 1e9 + 21
    with pytest.warns(asj.ConvergenceWarning, match="Pass the start in float64"):
        result = asj.minimize(squares, start, data)
    assert result.status is asj.Status.STALLED
    assert result.params.dtype == np.float32
    exact = asj.minimize(squares, np.zeros(5), data)
    assert exact.converged
    np.testing.assert_allclose(exact.params, np.linalg.lstsq(*data)[0], rtol=1e-5)


def test_each_leaf_comes_back_as_it_was_given():
    start = {
        "double": np.zeros(2),
        "single": np.zeros(2, np.float32),
        "jax": jnp.zeros(2),
        "python": 0.0,
        "no axes": np.zeros(()),
        "frozen": np.array([0.1, 0.2]),
    }

    def loss(p, a):
        return sum(jnp.sum((leaf - a) ** 2) for leaf in p.values())

    seen = []
    trainable = {name: name != "frozen" for name in start}
    result = asj.minimize(
        loss, start, [0.1, 0.7], trainable=trainable, callback=lambda _, p: seen.append(p)
    )
    for params in (result.params, result.last_params, *seen):
        assert all(isinstance(params[name], type(start[name])) for name in start)
        assert all(np.asarray(params[k]).dtype == np.asarray(start[k]).dtype for k in start)
    assert result.params["double"] == pytest.approx(0.4, abs=1e-14)
    assert result.params["frozen"].tolist() == [0.1, 0.2]


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("options", [{}, {"rtol": 1e-4}], ids=str)
def test_where_float32_is_enough_the_optimizer_stays_in_it(options, widths):
    result = asj.minimize(squares, np.zeros(5), DATA, optimizer=asj.autospider(), **options)
    assert result.converged
    assert set(widths) == {False}
    assert_true_figures(result, X, Y)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("data", [DATA, problems.regression()], ids=["doubles", "singles"])
def test_a_tolerance_beyond_float32_is_reached_in_float64(data, widths):
    result = asj.minimize(squares, np.zeros(5), data, optimizer=asj.svrg(0.2), rtol=1e-12)
    assert result.converged
    assert (widths[0], widths[-1]) == (False, True)
    exact = np.linalg.lstsq(*(np.asarray(part, float) for part in data))[0]
    np.testing.assert_allclose(result.params, exact, atol=1e-10)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("budget", [1, 2, 9])
def test_a_run_that_fails_has_true_figures_too(budget):
    with pytest.warns(asj.ConvergenceWarning):
        result = asj.minimize(
            squares, np.zeros(5), DATA, optimizer=asj.svrg(0.01), max_passes=budget
        )
    assert result.passes <= budget
    assert_true_figures(result, X, Y)


@pytest.mark.usefixtures("large")
def test_a_bound_that_float32_rounds_is_met_exactly():
    box = asj.prox.box(-0.1, 0.1)
    result = asj.minimize(squares, np.zeros(5), DATA, prox=box, optimizer=asj.adaspider())
    assert result.converged
    assert np.abs(result.params).max() == 0.1


def in_float32_only(w, example):
    def add(total, pair):
        return total + pair[0] * pair[1], None

    return (
        jax.lax.scan(add, jnp.zeros((), jnp.float32), (w, example[0]))[0] - example[1]
    ) ** 2


def test_a_loss_that_insists_on_float32_is_checked_in_it():
    result = asj.minimize(in_float32_only, np.zeros(5), DATA)
    assert result.converged
    np.testing.assert_allclose(result.params, np.linalg.lstsq(X, Y)[0], atol=1e-5)


@pytest.mark.parametrize(
    "loss", [in_float32_only, lambda w, e: (e[0].astype(jnp.float32) @ w - e[1]) ** 2]
)
@pytest.mark.slow
def test_and_stalls_where_that_is_not_enough(loss):
    with pytest.warns(asj.ConvergenceWarning, match="does not allow float64"):
        assert asj.minimize(loss, np.zeros(2), MINUTE).status is asj.Status.STALLED


def test_random_numbers_in_the_loss_stay_the_same():
    keys = jax.random.split(jax.random.key(0), 50)
    result = asj.minimize(lambda x, key: (x - jax.random.normal(key)) ** 2, 0.0, keys)
    assert result.converged
    assert result.params == pytest.approx(
        float(jax.vmap(jax.random.normal)(keys).mean()), abs=1e-6
    )


def test_a_small_default_call_traces_the_loss_once_and_in_float64():
    seen = []

    def loss(w, example):
        seen.append(w.dtype)
        return squares(w, example)

    assert asj.minimize(loss, np.zeros(5), DATA).converged
    assert seen == [np.float64]
