"""Keeps NumPy's and SciPy's BLAS to one thread while a run is under way.

After each product, BLAS's other threads spin on the cores that XLA needs for the next pass.
Their number is a setting of the whole process, which the last run to end restores.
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


class _Limit:
    """Counts the threads that want the limit."""

    def __init__(self) -> None:
        self._lock, self._holders = threading.Lock(), set[int]()
        self._limiter: Any = None

    @contextlib.contextmanager
    def held(self, wanted: bool) -> Iterator[None]:
        before = threading.get_ident() in self._holders
        try:
            self._hold(wanted)
            yield
        finally:
            self._hold(before)

    def _hold(self, wanted: bool) -> None:
        with self._lock:
            (self._holders.add if wanted else self._holders.discard)(threading.get_ident())
            if self._holders and self._limiter is None:
                self._limiter = _libraries("scipy.linalg" in sys.modules).limit(limits=1)
            elif not self._holders and self._limiter is not None:
                self._limiter.restore_original_limits()
                self._limiter = None


_LIMIT = _Limit()


def one_blas_thread(parameters: int) -> contextlib.AbstractContextManager[None]:
    """The limit, for a run on so many `parameters`, unless it may form a large matrix."""
    return _LIMIT.held(not _FEW < parameters <= dense.LARGEST_MATRIX)


def usual_blas_threads() -> contextlib.AbstractContextManager[None]:
    """Lifts this thread's limit, for the user's own code."""
    return _LIMIT.held(False)


@functools.cache
def _libraries(with_scipy: bool) -> Any:
    """Those that are loaded. SciPy's joins NumPy's once XLA has asked for LAPACK."""
    return threadpoolctl.ThreadpoolController().select(user_api="blas")
