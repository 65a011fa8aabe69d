"""Holds Ctrl-C back from work that must not be cut short."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def on_ctrl_c(action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` in place of raising `KeyboardInterrupt`."""
    main = threading.current_thread() is threading.main_thread()
    if not (main and callable(signal.getsignal(signal.SIGINT))):
        yield  # Nothing would have been raised here.
        return
    previous = signal.signal(signal.SIGINT, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@contextlib.contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Delivers a Ctrl-C only once the work is done."""
    pressed = threading.Event()
    try:
        with on_ctrl_c(pressed.set):
            yield
    finally:
        if pressed.is_set():
            signal.raise_signal(signal.SIGINT)
