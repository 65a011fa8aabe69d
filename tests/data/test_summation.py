"""Large data is parted into partial sums, on as many threads as there are cores."""

import os
import threading

import jax
import numpy as np
import pytest

import adaspider_jax as asj
from adaspider_jax import _chunks
from adaspider_jax._compat import enable_x64
from adaspider_jax.data import summation
from adaspider_jax.data.arrays import Arrays
from tests.compilations import compilations
from tests.problems import classification, squares

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only on a CPU.")
X, Y = classification(6500, dtype=float)  # Six blocks and a ragged one.


@pytest.fixture
def four_sums(monkeypatch):
    monkeypatch.setattr(summation, "_PARTIAL_SUM_ENTRIES", 2**13)
    monkeypatch.setattr(summation, "_QUICK_BLOCK_SECONDS", 1e3)
    monkeypatch.setattr(os, "cpu_count", lambda: 3)


def fit(**options):
    def loss(w, example):
        return squares(w, example), example[1]

    options = {"optimizer": asj.autospider(), "has_aux": True, "rtol": 1e-3, **options}
    return asj.minimize(loss, np.ones(5), (X, Y), **options)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((10**4, 10), 1), ((10**5, 100), 4), ((10**9, 100), 16)],
)
def test_the_size_of_the_data_sets_the_number_of_sums(shape, expected):
    rows = Arrays(jax.ShapeDtypeStruct(shape, np.float32), None)
    assert summation.count_partial_sums(rows) == expected


@pytest.mark.parametrize("weights", [None, np.arange(6500) % 3], ids=["plain", "weighted"])
@pytest.mark.slow
def test_every_row_counts_once(four_sums, weights):
    result = fit(weights=weights)
    errors = X @ np.asarray(result.params) - Y
    grad = np.average(X * errors[:, None], 0, weights)
    assert result.loss == pytest.approx(np.average(errors**2, 0, weights) / 2, rel=1e-5)
    assert result.grad_norm == pytest.approx(np.linalg.norm(grad), rel=1e-3)
    assert result.aux == pytest.approx(np.average(Y, 0, weights), abs=1e-6)


def test_neither_the_cores_nor_the_cuts_change_a_bit(four_sums, monkeypatch):
    expected = fit()
    for cores, seconds in [(1, 0.1), (2, 0), (64, 0.1)]:
        monkeypatch.setattr(os, "cpu_count", lambda cores=cores: cores)
        monkeypatch.setattr(_chunks, "CALL_SECONDS", seconds)
        np.testing.assert_array_equal(fit().history.grad_norm, expected.history.grad_norm)


def test_other_threads_keep_64_bits(four_sums):
    with enable_x64(True), compilations() as compiled:
        result = fit()
    errors = X @ np.asarray(result.params) - Y
    assert result.loss == pytest.approx(np.mean(errors**2) / 2, rel=1e-12)
    assert compiled.count("jit(add_blocks)") <= 1


def test_an_error_on_another_thread_reaches_the_caller(four_sums, monkeypatch):
    fit()
    real, failed = summation.adder(len(X)), threading.Event()

    def fail_elsewhere(*args):
        if threading.current_thread().name.startswith("adaspider"):
            failed.set()
            raise MemoryError
        failed.wait(10)
        return real(*args)

    monkeypatch.setattr(summation, "adder", lambda _: fail_elsewhere)
    with pytest.raises(MemoryError):
        fit()
    assert not any(thread.name.startswith("adaspider") for thread in threading.enumerate())
