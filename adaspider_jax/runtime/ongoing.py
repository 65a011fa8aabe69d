"""A run of `minimize` that is under way."""

import dataclasses

from adaspider_jax.runtime.result import Record
from adaspider_jax.solver.iterate import Iterate
from adaspider_jax.solver.run import Run


@dataclasses.dataclass
class Ongoing:
    """All that changes as `minimize` works, and so all that resuming it needs.

    Attributes:
        run: What the checks and the tests have shown.
        records: One for each check.
        examples: Example gradients taken, as of the last mark.
        wide: Whether the optimizer works in float64.
        iterate: Where the optimizer's last step has left it, once it has begun.
        moved: Whether it has taken steps since the last check.
    """

    run: Run
    records: list[Record] = dataclasses.field(default_factory=list)
    examples: int = 0
    wide: bool = False
    iterate: Iterate | None = None
    moved: bool = False
