"""Counts what XLA compiles, which a count of traces would only suggest."""

import contextlib

import jax.monitoring

_LISTS = []


@jax.monitoring.register_event_duration_secs_listener
def _listen(event, _seconds, **details):
    if event == "/jax/core/compile/backend_compile_duration":
        for names in _LISTS:
            names.append(details.get("fun_name"))


@contextlib.contextmanager
def compilations():
    """Gives a list that grows by the name of each program compiled."""
    _LISTS.append([])
    try:
        yield _LISTS[-1]
    finally:
        _LISTS.pop()
