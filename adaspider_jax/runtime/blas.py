"""Keeps NumPy's and SciPy's BLAS to one thread while a run is under way.

After each product, BLAS's other threads spin on the cores that XLA needs for the next pass.
Their number may be a setting of the whole process, so one thread at a time changes it.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

import threadpoolctl

from adaspider_jax.curvature import dense

# With more parameters, the eigenvectors gain more from the threads than the passes lose.
_FEW = 512


_OWNER, _OWN = threading.Lock(), threading.local()


def one_blas_thread(parameters: int) -> contextlib.AbstractContextManager[None]:
    """The limit, for a run on so many `parameters`, unless it may form a large matrix."""
    return _limited(not _FEW < parameters <= dense.LARGEST_MATRIX)


def usual_blas_threads() -> contextlib.AbstractContextManager[None]:
    """Lifts this thread's limit, for the user's own code."""
    return _limited(False)


@contextlib.contextmanager
def _limited(wanted: bool) -> Iterator[None]:
    before = hasattr(_OWN, "limit")
    try:
        _set(wanted)
        yield
    finally:
        _set(before)


def _set(wanted: bool) -> None:
    if wanted and _OWNER.acquire(blocking=False):
        _OWN.limit = _libraries("scipy.linalg" in sys.modules).limit(limits=1)
    elif not wanted and hasattr(_OWN, "limit"):
        vars(_OWN).pop("limit").restore_original_limits()
        _OWNER.release()


@functools.cache
def _libraries(with_scipy: bool) -> Any:
    """Those that are loaded. SciPy's joins NumPy's once XLA has asked for LAPACK."""
    return threadpoolctl.ThreadpoolController().select(user_api="blas")
