"""Work on other threads, which each have their own JAX settings."""

import concurrent.futures
from collections.abc import Callable
from typing import Any

import jax

from adaspider_jax import _promotion
from adaspider_jax._compat import enable_x64, x64_enabled


def with_these_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` for another thread, which has its own settings for types and places."""
    x64, device = x64_enabled(), jax.default_device.value
    rules = _promotion.current_rules()

    def call(*args: Any) -> Any:
        with enable_x64(x64), jax.default_device(device), _promotion.rules(rules):
            return function(*args)

    return call


class ReadAhead:
    """Calls `read(index)` on another thread, one call ahead of the device."""

    def __init__(self, read: Callable[[int], Any]) -> None:
        self._read = with_these_settings(read)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "adaspider-read")
        self._pending: dict[int, concurrent.futures.Future[Any]] = {}

    def get(self, index: int, following: int | None) -> Any:
        """`read(index)`, with a start made on `read(following)`."""
        wanted = self._pending.pop(index, None) or self._thread.submit(self._read, index)
        self._pending.clear()
        if following is not None:
            self._pending[following] = self._thread.submit(self._read, following)
        return wanted.result()

    def __enter__(self) -> "ReadAhead":
        return self

    def __exit__(self, *_: Any) -> None:
        # Waits, since the caller is free to close the file next.
        self._thread.shutdown(cancel_futures=True)
        self._pending.clear()
