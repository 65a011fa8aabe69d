"""The messages of `minimize`, which add what only the host knows to those of the codes."""

from typing import NamedTuple

import numpy as np

from adaspider_jax.curvature.objective import Rounding
from adaspider_jax.curvature.report import Finding
from adaspider_jax.runtime.ongoing import Ongoing
from adaspider_jax.runtime.precisions import Precisions
from adaspider_jax.solver.run import Rules
from adaspider_jax.solver.status import Code, Status, runaway_message

# Units that differ by this factor make a condition number of its square.
_UNEVEN = 100
_OBSTACLES = (
    Finding.SADDLE,
    Finding.PLATEAU,
    Finding.UNBOUNDED,
    Finding.KINK,
    Finding.EDGE,
)
_DIVERGED = (
    "The optimizer diverged: the loss rose far above its start. Lower its step size."
)
_CHAIN_ADVICE = (
    " The default optimizer needs no step size. Weight decay or freezing inside a chain "
    "keeps the gradient from vanishing: put penalties in the loss, and freeze with "
    "trainable=."
)


class Verdict(NamedTuple):
    """Why a run ends, and whether that calls for a warning."""

    status: Status
    message: str
    warns: bool = True


CTRL_C = Verdict(
    Status.STOPPED,
    "Ctrl-C stopped the run. To go on, start another from its params, or with "
    "checkpoint_dir repeat the call.",
    warns=False,
)


def of(code: Code, state: Ongoing, rules: Rules, precisions: Precisions) -> Verdict:
    """The verdict on a run that has ended, or that the callback has stopped."""
    if code is Code.RUNNING:
        return Verdict(Status.STOPPED, "The callback stopped the run.", warns=False)
    message = _message(code, state, rules, precisions)
    if code.status is not Status.CONVERGED and not rules.policy.leads:
        message += _CHAIN_ADVICE
    return Verdict(code.status, message, code not in (Code.OPTIMUM, Code.TOLERANCE))


def _message(code: Code, state: Ongoing, rules: Rules, precisions: Precisions) -> str:
    run, grad_norm = state.run, state.records[-1].grad_norm
    match code:
        case Code.TOLERANCE:
            return (
                f"The gradient norm {grad_norm:.3g} is within {rules.tolerance(run):.3g}."
            )
        case Code.RUNAWAY:
            return runaway_message(precisions.layout.name(run.report.runaway))
        case Code.ROUNDING:
            remedy = _against_rounding(precisions.wide.rounding)
            return f"Rounding holds the gradient norm at about {grad_norm:.3g}. {remedy}"
        case Code.MOTIONLESS:
            return f"{code.message} {_cause(state, rules) or 'Lengthen its steps.'}"
        case Code.MAX_PASSES:
            return (
                f"The run did not converge within max_passes={rules.max_passes:g}. "
                f"{_cause(state, rules) or 'Raise max_passes.'}"
            )
        case Code.ABOVE_BEST:
            return (
                f"The optimizer has come to rest at a loss of {run.latest.loss:.6g}, "
                f"although it had reached {run.best.loss:.6g}. {code.message}"
            )
        case Code.NON_FINITE if _has_diverged(state, rules):
            return f"{code.message} {_DIVERGED}"
    return code.message


def _has_diverged(state: Ongoing, rules: Rules) -> bool:
    if rules.policy.leads:  # It steps back from every rise.
        return False
    losses = [record.loss for record in state.records if not np.isnan(record.loss)]
    return losses[-1] - losses[0] > max(abs(losses[0]), losses[0] - min(losses))


def _cause(state: Ongoing, rules: Rules) -> str | None:
    """What has held the optimizer back, as far as that was measured."""
    if _has_diverged(state, rules):
        return _DIVERGED
    finding, units = Finding(int(state.run.report.finding)), state.run.report.memory.units
    if finding in _OBSTACLES:
        return Code[finding.name].message
    units = units[units > 0]
    if not rules.policy.leads and units.size and units.max() > _UNEVEN * units.min():
        return (
            f"The parameters' units differ by a factor of {units.max() / units.min():.1g}, "
            "which slows an optimizer down. Scale the features, or raise max_passes."
        )
    return None


def _against_rounding(rounding: Rounding) -> str:
    float64 = np.finfo(np.float64).eps
    if rounding.arithmetic > float64:
        return (
            "The loss or the device does not allow float64. Centre and scale the features "
            "and the target, or remove what fixes the loss's types."
        )
    if rounding.storage.max() > float64:
        return (
            "The type of the start cannot hold a better answer. Pass the start in "
            "float64, as NumPy arrays."
        )
    return (
        "That is the limit of float64. Centre the features and the target, or loosen any "
        "tolerance."
    )
