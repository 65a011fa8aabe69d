"""Keeps a second run out of a directory. The system frees it if the first is killed."""

import contextlib
import os
import pathlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def locked(directory: pathlib.Path) -> Iterator[None]:
    """Holds `directory`, or raises `BlockingIOError` if another run does."""
    if sys.platform == "win32":
        try:
            handle = os.open(directory / "lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
        except FileExistsError as error:
            raise BlockingIOError from error
        try:
            yield
        finally:
            os.close(handle)
    else:
        import fcntl

        handle = os.open(directory, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError:  # The file system has no locks. Each save still looks first.
                pass
            yield
        finally:
            with contextlib.suppress(OSError):  # A forked child may share the handle.
                fcntl.flock(handle, fcntl.LOCK_UN)
            os.close(handle)
