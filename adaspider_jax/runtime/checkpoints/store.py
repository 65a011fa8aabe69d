"""A directory of numbered checkpoints, each of which is whole or absent.

A checkpoint is a directory of plain arrays: a NumPy archive, or in format 1 Orbax's files.
One array is a JSON header, which holds the version of the format and lists the others.
Another is a hash of them all.
"""

import contextlib
import hashlib
import json
import os
import pathlib
import re
import shutil
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adaspider_jax.runtime.checkpoints.lock import locked

FORMAT = 2
_ARCHIVE = "run.npz"
_PREFIX = "adaspider-"
_KEPT = 2


class CheckpointError(ValueError):
    """A checkpoint is damaged, or belongs to another run. It is left as it was."""


class Contents(NamedTuple):
    """What a checkpoint holds: JSON, and named lists of arrays, in some format."""

    notes: dict[str, Any]
    arrays: dict[str, list[np.ndarray]]
    format: int


class Store:
    """Reads the newest checkpoint in a directory, and adds newer ones.

    Attributes:
        checksum: That of the checkpoint that was read, if any.
    """

    def __init__(self, directory: Any) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise TypeError(f"checkpoint_dir must be a path, not {directory!r}.")
        if "://" in str(directory) or not str(directory):
            raise ValueError(
                f"checkpoint_dir must name a local or mounted directory, not {directory!r}."
            )
        self.directory = pathlib.Path(directory).expanduser().resolve()
        if self.directory.exists() and not self.directory.is_dir():
            raise NotADirectoryError(
                f"checkpoint_dir is {self.directory}, which is a file. Name a directory."
            )
        self._ours: list[int] = []
        self.checksum: str | None = None

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Makes the directory, and keeps other runs out of it."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(locked(self.directory))
            except BlockingIOError:
                raise self._in_use() from None
            yield

    @property
    def newest(self) -> pathlib.Path:
        """The checkpoint that was last read or written."""
        return self._path(self._ours[-1])

    def read(self) -> Contents | None:
        """The newest checkpoint, if there is one."""
        numbers = self._numbers()
        if not numbers:
            return None
        path = self._path(numbers[-1])
        try:
            tree = _load(path)
            header = json.loads(tree["header"].tobytes())
            if header["format"] > FORMAT:
                raise CheckpointError(
                    f"{path} has format {header['format']}, and this release reads up to "
                    f"{FORMAT}. Upgrade adaspider-jax to resume it."
                )
            self.checksum = tree.pop("checksum").tobytes().hex()
            if self.checksum != _checksum(tree).hex():
                raise ValueError("its contents do not match their checksum")
        except (CheckpointError, ImportError):
            raise
        except Exception as error:
            then = "resume from the one before" if numbers[1:] else "start afresh"
            raise CheckpointError(
                f"The checkpoint {path} is damaged or unreadable ({str(error)[:200]}). "
                f"Restore it, or move it away to {then}."
            ) from error
        self._ours = [*header["earlier"], numbers[-1]]
        arrays = {
            name: [
                _typed(tree.get(f"{name}_{i}"), shape, dtype)
                for i, (shape, dtype) in enumerate(outlines)
            ]
            for name, outlines in header["arrays"].items()
        }
        return Contents(header["notes"], arrays, header["format"])

    def write(self, contents: Contents) -> None:
        """Adds a checkpoint, and only then removes old ones of the same run."""
        number = self._ours[-1] + 1 if self._ours else 1
        if any(other >= number for other in self._numbers()):
            raise self._in_use()
        outlines = {
            name: [(array.shape, array.dtype.name) for array in arrays]
            for name, arrays in contents.arrays.items()
        }
        header = {
            "format": contents.format,
            "earlier": self._ours,
            "arrays": outlines,
            "notes": contents.notes,
        }
        tree = {
            f"{name}_{i}": np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            for name, arrays in contents.arrays.items()
            for i, array in enumerate(arrays)
        }
        tree["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        tree["checksum"] = np.frombuffer(_checksum(tree), np.uint8)

        path = self._path(number)
        unfinished = path.with_suffix(".unfinished")
        try:
            unfinished.mkdir(parents=True, exist_ok=True)
            with open(unfinished / _ARCHIVE, "wb") as file:
                np.savez(file, **tree)  # type: ignore[arg-type]
                file.flush()
                os.fsync(file.fileno())
            # A place that loses what it is given is found out while nothing is at stake.
            if number == 1 and _checksum(_load(unfinished)) != _checksum(tree):
                raise OSError(f"{unfinished} does not hold what was written to it.")
            unfinished.rename(path)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
        self._ours.append(number)
        while len(self._ours) > _KEPT:
            shutil.rmtree(self._path(self._ours.pop(0)), ignore_errors=True)

    def _in_use(self) -> CheckpointError:
        return CheckpointError(
            f"Another run is saving to {self.directory}. Wait for it to end, or give each "
            "run a checkpoint_dir of its own."
        )

    def _path(self, number: int) -> pathlib.Path:
        return self.directory / f"{_PREFIX}{number:06d}"

    def _numbers(self) -> list[int]:
        names = os.listdir(self.directory) if self.directory.exists() else []
        matches = (re.fullmatch(_PREFIX + r"([0-9]{6,})", name) for name in names)
        return sorted(int(match[1]) for match in matches if match)


def _load(path: pathlib.Path) -> dict[str, np.ndarray]:
    if not (path / "_METADATA").exists():
        with np.load(path / _ARCHIVE) as archive:
            return dict(archive)
    try:
        import orbax.checkpoint as ocp
    except ImportError as error:
        raise ImportError(
            f"{path} was written by release 0.1.0, and reading it needs Orbax. Install it "
            "with pip install orbax-checkpoint."
        ) from error
    # Every host holds the whole state, so each works as if it were alone.
    index = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(index, {index}, f"{_PREFIX}{index}")
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone).restore(path)


def _typed(stored: np.ndarray | None, shape: list[int], dtype: str) -> np.ndarray:
    """An archive holds bytes, since it knows no bfloat16. Orbax held no empty arrays."""
    content = b"" if stored is None else stored.tobytes()
    return np.frombuffer(bytearray(content), jnp.dtype(dtype)).reshape(shape)


def _checksum(tree: dict[str, np.ndarray]) -> bytes:
    hasher = hashlib.sha256()
    for name, array in sorted(tree.items()):
        hasher.update(f"{name} {array.dtype.name} {array.shape}".encode())
        hasher.update(array.tobytes())
    return hasher.digest()
