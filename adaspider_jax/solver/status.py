"""Why a run ends, in words that name the cause and the remedy."""

import enum


class Status(enum.Enum):
    """Why a run ended."""

    CONVERGED = "converged"
    """The point passed the stopping test."""
    MAX_PASSES = "max_passes"
    """The budget ran out."""
    STALLED = "stalled"
    """More passes would not help."""
    NON_FINITE = "non_finite"
    """The run met NaN or infinity, and did not recover."""
    STOPPED = "stopped"
    """The callback or Ctrl-C ended the run."""


_RUNAWAY = (
    "That happens when a feature separates the classes, or all counts in a group are "
    "zero. Add a penalty, or drop the feature."
)
_GUARD = (
    "Guard operations such as log, sqrt and exp in the loss, or keep the parameters in its "
    "domain with prox=."
)
_UNBOUNDED = (
    "The loss falls without bound, so it has no minimum. Check its sign, and add a "
    "penalty, or a constraint with prox=, if a scale or a variance can reach zero."
)


class Code(enum.IntEnum):
    """Why a run ended, as a number that compiled code can hold."""

    status: Status
    message: str

    def __new__(
        cls, number: int, status: Status | None = None, message: str = ""
    ) -> "Code":
        """Gives each member its status and its message."""
        code = int.__new__(cls, number)
        code._value_, code.status, code.message = number, status or Status.STOPPED, message
        return code

    RUNNING = -1
    OPTIMUM = (
        0,
        Status.CONVERGED,
        "The curvature shows that the loss has next to nothing left to gain.",
    )
    TOLERANCE = 1, Status.CONVERGED, "The gradient norm is within the tolerance."
    RUNAWAY = (
        2,
        Status.CONVERGED,
        "The loss has reached its infimum, but some parameters run away and have no "
        f"finite optimum. {_RUNAWAY}",
    )
    MAX_PASSES = (
        3,
        Status.MAX_PASSES,
        "The run did not converge within max_passes. Raise max_passes.",
    )
    SADDLE = (
        4,
        Status.STALLED,
        "The optimizer is at a saddle point: the gradient vanishes, but the loss falls "
        "along a direction of negative curvature. Start from small random values.",
    )
    PLATEAU = (
        5,
        Status.STALLED,
        "The run is on a plateau, where the loss has no slope and no curvature, as when "
        "every prediction is clipped or saturated. Start elsewhere, such as nearer to "
        "zero.",
    )
    UNBOUNDED = 6, Status.STALLED, _UNBOUNDED
    ROUNDING = (
        7,
        Status.STALLED,
        "Rounding keeps the point from the optimum. Centre and scale the features and the "
        "target, or turn on float64 with jax.config.update('jax_enable_x64', True).",
    )
    KINK = (
        8,
        Status.STALLED,
        "The loss does not follow its derivatives here, as at a kink of abs, max or relu, "
        "so the point cannot be checked. Smooth the loss, or move the term to prox=.",
    )
    MOTIONLESS = (
        9,
        Status.STALLED,
        "The optimizer has stopped moving, although the loss has more to gain.",
    )
    ABOVE_BEST = (
        10,
        Status.STALLED,
        "A long step has carried the optimizer to a plateau or to a worse minimum than a "
        "point that it had reached. The result holds the lower point: go on from there "
        "with shorter steps.",
    )
    BAD_INTEGER = (
        11,
        Status.STALLED,
        "An id in the data or in args is negative or out of range, or integer arithmetic "
        "overflows. Call minimize on the same problem to have its column and row named.",
    )
    EDGE = (
        12,
        Status.NON_FINITE,
        f"The loss is still falling where it becomes NaN or infinite. {_GUARD}",
    )
    NON_FINITE = (
        13,
        Status.NON_FINITE,
        "The loss or its gradient became NaN or infinite, and the run did not recover. "
        f"{_GUARD}",
    )
    MINUS_INFINITY = 14, Status.NON_FINITE, _UNBOUNDED
    BAD_START = (
        15,
        Status.NON_FINITE,
        "The loss or its gradient is NaN or infinite at the start. Look for NaN in the "
        "data, for weights that are negative or all zero, and for a start outside the "
        "loss's domain.",
    )


def runaway_message(names: str) -> str:
    """The message of `Code.RUNAWAY`, with the `names` of the parameters."""
    return (
        "The loss has reached its infimum, but these parameters run away and have no "
        f"finite optimum: {names}. {_RUNAWAY}"
    )
