"""The promise of `CONVERGED`, and the two statistics that check it.

With g the gradient, H the Hessian and C the mean outer product of the rows' gradients:

    the decrement   gᵀH⁻¹g      is twice the loss that is left to gain
    the score       n·gᵀC⁻¹g    is the squared distance to the optimum, in standard errors

Neither changes under any linear change of the parameters.
"""

from typing import NamedTuple

from adaspider_jax._control_flow import namespace
from adaspider_jax.curvature.model import FLOAT64_EPS, Model
from adaspider_jax.curvature.objective import Array, Objective, Point, Rounding

# A converged point leaves at most this part of the gap from the start and of the loss,
# and is at most this many standard errors from the optimum.
GAP, DISTANCE = 1e-6, 0.01
# The gap is half the decrement on a parabola, and all of it on an exponential. A tenth of
# the promise leaves room for anything between, and for an estimate from below.
AIM = GAP / 10


class Limits(NamedTuple):
    """The sizes of the decrement that matter at one point.

    Attributes:
        floor: Rounding the parameters and the gradient may leave this much.
        aim: At most this is left at an optimum.
        near: Within this, the Hessian is that of the optimum.
        zero: A loss or a variance below this is zero, as far as the numbers can tell.
    """

    floor: Array
    aim: Array
    near: Array
    zero: Array


def plain_aim(point: Point, first_loss: Array, rounding: Rounding) -> Array:
    """The decrement that keeps the promise, down to the last digit of the loss."""
    xp, size = namespace(point.x), abs(point.loss)
    last_digit = min(rounding.arithmetic, GAP) * size
    return xp.maximum(AIM * xp.minimum(first_loss - point.loss, size), last_digit)


def limits(objective: Objective, model: Model, point: Point, first_loss: Array) -> Limits:
    """The limits at `point`, on a run that began at `first_loss`."""
    xp, size, rounding = namespace(point.x), abs(point.loss), objective.rounding
    eps, leverage = rounding.arithmetic, model.leverage(point, rounding)
    # An error in each row's gradient is amplified by the softness of each direction.
    softness = size * model.softness.sum()
    # A loss that tends to zero at zero has no other size to be judged by.
    vanished = eps**2 * xp.minimum(1, abs(first_loss))
    stored = (xp.maximum(rounding.storage, eps) ** 2 * leverage).sum()
    floor = 4 * (stored + eps**2 * softness) + vanished  # Errors of two roundings.
    # Residuals are no noise if they are within four roundings of the user's numbers, or
    # so small that float64 cannot resolve `GAP` of their square.
    resolution = max(rounding.given, FLOAT64_EPS / GAP**0.5)
    zero = (4 * resolution) ** 2 * leverage.sum() + vanished
    # Rounding excuses a point from the aim, but from the promise only if the loss is zero.
    # A start that already keeps the promise has no gap to speak of. One step down an
    # exponential, the model that it was taken on shows a third of the gap.
    gained = first_loss - point.loss
    promised = GAP * xp.where(gained > GAP * size, xp.minimum(gained, size), size)
    vanishes = size <= model.decrement(point) + zero
    excused = xp.where(vanishes, xp.maximum(floor, zero), xp.minimum(floor, promised / 3))
    # Along a curved constraint, Newton steps converge too slowly to chase such a gap.
    excused = xp.maximum(excused, AIM * size * (objective.curved & (gained <= GAP * size)))
    aim = xp.maximum(plain_aim(point, first_loss, rounding), excused)
    return Limits(floor, aim, xp.maximum(xp.maximum(GAP * size, floor), aim), zero)
