"""Ctrl-C ends a run between compiled calls, and loses nothing."""

import functools
import signal

import jax
import numpy as np
import pytest

import adaspider_jax as asj
from adaspider_jax import _chunks
from adaspider_jax.data import summation
from adaspider_jax.runtime import programs
from tests.problems import classification, logistic

START = np.zeros(5, np.float32)
fit = functools.partial(asj.minimize, logistic, START, classification(3000), rtol=1e-4)
both = pytest.mark.parametrize(
    "optimizer", [asj.autospider(), asj.adaspider()], ids=["auto", "ada"]
)


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A test run in the background inherits a SIGINT that is ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def press_ctrl_c(monkeypatch, program, when):
    """Sends SIGINT as a call of `program` returns, and lists the calls that follow."""
    maker = (programs, "stepper") if program == "take_steps" else (summation, "adder")
    real, later = getattr(*maker)(3000), []

    def call(*args):
        output = jax.block_until_ready(real(*args))
        if when():
            later.append(program)
            signal.raise_signal(signal.SIGINT)
        return output

    call.at = real.at
    monkeypatch.setattr(*maker, lambda _: call)
    monkeypatch.setattr(_chunks, "CALL_SECONDS", 0)  # One block or step in each call.
    return later


@both
@pytest.mark.parametrize("program", ["add_blocks", "take_steps"])
def test_ctrl_c_inside_a_full_gradient_or_an_epoch(monkeypatch, optimizer, program):
    seen = []
    calls = press_ctrl_c(monkeypatch, program, lambda: len(seen) == 2)
    result = fit(optimizer=optimizer, callback=lambda r, w: seen.append((r.loss, w)))
    loss, params = min(seen, key=lambda pair: pair[0])
    assert (result.status, result.converged) == (asj.Status.STOPPED, False)
    assert "Ctrl-C" in result.message
    assert (len(calls), len(result.history.loss), result.loss) == (1, 2, loss)
    np.testing.assert_array_equal(result.params, params)


def test_ctrl_c_inside_a_hessian(monkeypatch):
    seen = []
    calls = press_ctrl_c(monkeypatch, "add_blocks", lambda: len(seen) == 2)
    result = fit(rtol=None, callback=lambda _, w: seen.append(w))
    assert (result.status, len(calls)) == (asj.Status.STOPPED, 1)
    np.testing.assert_array_equal(result.params, seen[-1])


def test_ctrl_c_before_the_first_check_gives_the_start(monkeypatch):
    press_ctrl_c(monkeypatch, "add_blocks", lambda: True)
    result = fit()
    assert (result.status, len(result.history.loss)) == (asj.Status.STOPPED, 0)
    assert np.isnan(result.loss)
    np.testing.assert_array_equal(result.params, START)


def test_ctrl_c_inside_the_callback():
    def press(record, _):
        if record.passes > 1:
            signal.raise_signal(signal.SIGINT)

    result = fit(optimizer=asj.adaspider(), callback=press)
    assert result.status is asj.Status.STOPPED
    assert result.loss == result.history.loss[1] < result.history.loss[0]


@pytest.mark.parametrize("unit_seconds", [1e-7, 1e-3, 0.5])
def test_calls_are_sized_to_stay_well_under_a_second(unit_seconds):
    learner = _chunks.ChunkSize()
    for _ in range(10):
        seconds = 1e-4 + learner.amount * unit_seconds
        learner.learn(learner.amount, seconds)
        assert seconds < 0.6
    assert seconds > 0.05


def test_a_short_job_does_not_slow_the_pace_but_a_long_call_does():
    learner = _chunks.ChunkSize(rate=1e4)
    learner.learn(1, 1e-3)
    assert learner.amount == 1000
    learner.learn(500, 5.0)
    assert learner.amount == 10
