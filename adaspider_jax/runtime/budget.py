"""Counts the work of a run."""

import contextlib
import dataclasses
from collections.abc import Iterator


class OutOfPassesError(Exception):
    """The next pass would exceed the budget."""


@dataclasses.dataclass
class Budget:
    """Example gradients: how many a run has taken, and how many it may take."""

    limit: float = float("inf")
    spent: int = 0

    def spend(self, examples: int) -> None:
        """Books some work that is about to be done, or raises if there is no room."""
        if self.spent + examples > self.limit:
            raise OutOfPassesError
        self.spent += examples

    @contextlib.contextmanager
    def reserving(self, examples: int) -> Iterator[None]:
        """Ends the work inside quietly, while there is still room for so many more."""
        self.limit -= examples
        try:
            with contextlib.suppress(OutOfPassesError):
                yield
        finally:
            self.limit += examples
