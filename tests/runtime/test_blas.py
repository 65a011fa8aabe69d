"""A run holds BLAS to one thread, but not for the user's own code, and not afterwards."""

import threading

import pytest
import threadpoolctl

import adaspider_jax as asj
from adaspider_jax.runtime import blas


def threads():
    return {x["num_threads"] for x in blas._libraries(True).info()}


@pytest.fixture(autouse=True)
def three_threads():
    pytest.importorskip("scipy.linalg")
    if not threads():
        pytest.skip("This BLAS has no control of its threads.")
    with threadpoolctl.threadpool_limits(3, "blas"):
        yield


def test_a_callback_and_later_code_have_their_threads():
    seen = []

    def fail(*_):
        seen.append(threads())
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        asj.minimize(lambda x, a: (x - a) ** 2, 0.0, [1.0, 2.0], callback=fail)
    assert seen == [{3}] == [threads()]


def test_two_runs_that_overlap_leave_the_threads_as_they_were():
    begun, may_end = threading.Event(), threading.Event()

    def second():
        with blas.one_blas_thread(5):
            begun.set()
            may_end.wait(10)

    other = threading.Thread(target=second)
    with blas.one_blas_thread(5):
        other.start()
        begun.wait(10)
        between = threads()
    may_end.set()
    other.join()
    assert (between, threads()) == ({1}, {3})
