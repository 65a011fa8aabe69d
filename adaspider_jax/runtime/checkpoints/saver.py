"""Decides when a run is saved, and whether a stored one may be resumed."""

import contextlib
import dataclasses
import time
import warnings
from typing import Any

import numpy as np

from adaspider_jax._interrupts import ctrl_c_deferred
from adaspider_jax._trees import precision, to_host
from adaspider_jax.estimators.ledger import Safeguarded, find
from adaspider_jax.runtime.checkpoints import formats
from adaspider_jax.runtime.checkpoints.identity import Call, Identity
from adaspider_jax.runtime.checkpoints.store import CheckpointError, Store
from adaspider_jax.runtime.ongoing import Ongoing
from adaspider_jax.runtime.precisions import Precisions


class Saver:
    """Keeps a run's checkpoints. Leaving its `with` statement, in any way, saves.

    Every host reads the checkpoint. The first alone writes, on its own clock: it holds
    the whole state, and needs nothing from the others.
    """

    def __init__(
        self, store: Store, every: float | None, call: Call, precisions: Precisions
    ) -> None:
        self._store, self._precisions = store, precisions
        self._every = np.inf if every is None else every
        self._start, self._hosts = call.start, precisions.narrow.hosts
        state = (
            None if call.optimizer is None else precisions.stepper(False).outline().state
        )
        self._identity = Identity(call, state, self._hosts)
        self._safeguarded = state is None or bool(find(Safeguarded, state))
        self._description: dict[str, Any] | None = None
        self._unsaved: tuple[Ongoing, int] | None = None
        self._saved_at: float | None = None
        self._exits = contextlib.ExitStack()

    def resume(self) -> Ongoing | None:
        """The stored run if there is one. It must be this call's."""
        hosts, identity = self._hosts, self._identity
        contents = hosts.attempt(self._store.read)
        if len(set(hosts.share(lambda: self._store.checksum))) > 1:
            raise CheckpointError(
                "The processes find different checkpoints. Give all of them one "
                "checkpoint_dir, on a file system that they share."
            )
        if contents is None:
            self._description = hosts.attempt(lambda: identity.describe(self._start))
            return None

        self._description = contents.notes["call"]
        outdated = contents.format == 1 and self._safeguarded
        if outdated:
            self._description = identity.with_own_optimizer(self._description)
        self._refuse(identity.other_fact(self._description))
        self._start = formats.like(self._start, contents.arrays["start"])
        self._refuse(identity.other_function(self._description, self._start))
        precisions = self._precisions
        state = formats.decode(contents, precisions, identity.aux, outdated)
        run = state.run
        known = [to_host(self._start), run.best.x, run.latest.x, run.checked.x]
        known += [to_host(state.iterate.params)] if state.iterate else []
        if not any(_same_point(precisions.layout.start, x) for x in known):
            self._refuse("another start")
        # The test points saw a few rows. This sees them all.
        executor = precisions.wide if run.best.exact else precisions.narrow
        then, now = run.best.value, executor.evaluate(run.best.x).value
        scale = abs(then) + abs(run.first_loss) / 100
        if not abs(now - then) <= max(1e-4, precision(self._start)) * scale:
            self._refuse("another loss")
        return state

    def mark(self, state: Ongoing) -> None:
        """Notes a state from which the run could go on, and saves it if that is due."""
        self._unsaved = dataclasses.replace(state), len(state.records)
        if self._saved_at is None:
            # A directory that cannot be written is an error while nothing is at stake.
            self._hosts.attempt(self._save)
        elif time.monotonic() - self._saved_at >= self._every:
            self._save_or_warn()

    def __enter__(self) -> "Saver":
        def reserve() -> None:
            if self._hosts.index == 0:
                self._exits.enter_context(self._store.reserved())

        self._hosts.attempt(reserve)
        return self

    def __exit__(self, *_: Any) -> None:
        with self._exits:
            self._save_or_warn()

    @ctrl_c_deferred()
    def _save(self) -> None:
        try:
            if self._unsaved and self._hosts.index == 0:
                state, checks = self._unsaved
                state = dataclasses.replace(state, records=state.records[:checks])
                contents = formats.encode(state, self._start, self._description)
                self._store.write(contents)
        except Exception:
            if self._saved_at is None:
                self._unsaved = None
            raise
        else:
            self._unsaved = None
        finally:
            self._saved_at = time.monotonic()

    def _save_or_warn(self) -> None:
        try:
            self._save()
        except (OSError, CheckpointError) as error:
            warnings.warn(
                f"The run could not be saved to {self._store.directory} ({error}). Earlier "
                "checkpoints stand.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _refuse(self, difference: str | None) -> None:
        if difference:
            raise CheckpointError(
                f"The checkpoint {self._store.newest} belongs to a run with {difference}. "
                "Repeat that run's call to resume it, or pass another checkpoint_dir."
            )


def _same_point(first: np.ndarray, second: np.ndarray) -> bool:
    """Allows for a random start, whose last bits depend on the machine."""
    return bool(np.abs(first - second).max() <= 1e-5 * np.abs(first).max())
