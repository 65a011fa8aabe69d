"""Sizes compiled calls, which cannot be cancelled, so that Ctrl-C never waits long."""

import dataclasses
import functools
from collections.abc import Hashable

CALL_SECONDS = 0.1
MAX_COUNT = 2**30


@dataclasses.dataclass
class Pace:
    """Learns how much work fits into one call. The amount changes no bit of a result.

    Attributes:
        rate: Units of work a second, or zero before the first call.
    """

    rate: float = 0.0

    @property
    def amount(self) -> int:
        """The units of work for the next call."""
        return max(1, min(int(self.rate * CALL_SECONDS), MAX_COUNT))

    def learn(self, done: int, seconds: float) -> None:
        """Notes that a call has finished `done` units in so many `seconds`."""
        rate = done / max(seconds, 1e-6)
        # A call cut short by the end of its job is mostly overhead, and says little.
        if done >= self.amount or seconds > CALL_SECONDS:
            self.rate = rate


@functools.lru_cache(maxsize=64)
def paces_of(programs: Hashable) -> tuple[Pace, Pace]:
    """The paces of blocks and of steps, kept for the next run of the same `programs`."""
    return Pace(), Pace()
