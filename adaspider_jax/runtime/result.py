"""What `minimize` returns."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from adaspider_jax._trees import PyTree
from adaspider_jax.runtime import plotting
from adaspider_jax.solver.status import Status


class ConvergenceWarning(UserWarning):
    """A run ended by itself without converging, or some parameters ran away."""


class Record(NamedTuple):
    """One point that was checked, by a full gradient.

    Attributes:
        passes: Example gradients so far, divided by n.
        seconds: Time since the call began, compilation included.
        loss: The whole objective.
        grad_norm: The norm of its gradient, or with `prox` of the gradient mapping.
        aux: The mean auxiliary output, with `has_aux`.
    """

    passes: float
    seconds: float
    loss: float
    grad_norm: float
    aux: PyTree = None


class History(NamedTuple):
    """The fields of every `Record` as arrays, the start included."""

    passes: np.ndarray
    seconds: np.ndarray
    loss: np.ndarray
    grad_norm: np.ndarray
    aux: PyTree = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The answer, and how far to trust it.

    Attributes:
        params: The point that converged, or at which the callback stopped the run.
            Otherwise the checked point with the lowest loss.
        status: Why the run ended.
        message: What happened, and what to try.
        loss: The whole objective at `params`.
        grad_norm: The norm of its gradient there, or of the gradient mapping.
        passes: All example gradients taken, divided by n.
        history: An entry for each point that was checked.
        last_params: Where the optimizer was when the run ended.
        aux: The mean auxiliary output at `params`, with `has_aux`.
    """

    params: PyTree
    status: Status
    message: str
    loss: float
    grad_norm: float
    passes: float
    history: History
    last_params: PyTree
    aux: PyTree = None

    @property
    def converged(self) -> bool:
        """Whether `status` is `CONVERGED`."""
        return self.status is Status.CONVERGED

    def plot(
        self,
        ax: Any = None,
        *,
        x: plotting.Horizontal = "passes",
        y: plotting.Vertical | None = None,
        label: str | None = None,
    ) -> Any:
        """Draws this run as [`plot`][adaspider_jax.plot] does, and returns the axes."""
        return plotting.plot({label: self}, ax, x=x, y=y)

    def __repr__(self) -> str:
        return (
            f"Result({self.status.name}, loss={self.loss:.6g}, "
            f"grad_norm={self.grad_norm:.3g}, passes={self.passes:.1f})\n{self.message}"
        )
