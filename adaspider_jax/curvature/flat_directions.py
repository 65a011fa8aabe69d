"""Tells a minimum from a plateau and from a slope that flattens out at infinity.

At all three the gradient is tiny. Only at a minimum does the loss rise on both sides.
"""

from typing import NamedTuple

from adaspider_jax._control_flow import namespace, select, when, while_loop
from adaspider_jax.curvature.criteria import GAP
from adaspider_jax.curvature.model import Model, divide
from adaspider_jax.curvature.objective import Array, Objective, Point
from adaspider_jax.curvature.trust_region import visit

# Down a tail exp(-x), a Newton step is 1. The tail underflows in float64 at x = 745.
_DEEPEST = 1024
# After this many such steps, a tail has fallen to float64's rounding.
_SHALLOWEST = 36
# A side counts as level if it rises by less than this part of the other.
_LEVEL = 1e-3


class Flatness(NamedTuple):
    """What probes on both sides of a point have shown.

    Attributes:
        plateau: Whether the loss has no slope and no curvature, and is not zero.
        runaway: The parameters that can grow for ever, but not shrink, at no cost.
        lowest: The lowest of the point and the probes.
        passes: How many probes there were.
    """

    plateau: Array
    runaway: Array
    lowest: Point
    passes: Array


def probe(
    objective: Objective, model: Model, point: Point, first_loss: Array, zero: Array
) -> Flatness:
    """Looks a long way to both sides, if the model is suspiciously flat."""
    xp, x, rounding = namespace(point.x), point.x, objective.rounding
    noise, vanished = model.noise(point, rounding) + zero, abs(point.loss) <= zero

    # A tail shows as a Newton step that leads outwards and stays long although it gains
    # nothing. Where it is one parameter's, that step may be lost in the others' rounding,
    # but the parameter's own derivatives show it, unless they have underflowed.
    pull, stiffness = -point.mapping * x, model.diagonal * x**2
    responses, alone = stiffness + abs(pull), divide(abs(point.mapping), model.units)
    # The diagonal of a wide model is known to a factor of 32.
    on_tail = (pull * 32 * _DEEPEST >= stiffness) & (pull * 8 <= stiffness)
    faded = responses <= GAP * abs(point.loss)
    # Its step is too rough to show a tail, which there stands out by what it has left.
    wide = len(model.curvatures) < len(x)
    foremost = wide & (alone > alone.max() / 32)
    tail = xp.where(faded, on_tail | (pull * stiffness == 0), on_tail & foremost)
    lost = model.free & (x != 0) & tail
    rough = wide & lost.any()
    step = xp.where(lost | rough, 0, model.directions @ model.newton(point))
    long = (abs(step) * _DEEPEST > abs(x)) & (step * x > 0)
    reach = xp.maximum(divide(abs(x), abs(step) * long).max(), _SHALLOWEST)
    way = xp.where(lost, x, reach * step * long.any())

    # The whole model is flat if moving every parameter by its own size would do nothing.
    # A loss of zero is then approached by scaling them all. Otherwise the way is uneven,
    # so that it is unlikely to be one that the model ignores.
    size = abs(xp.where(vanished, first_loss, point.loss))
    flat = model.free.all() & (responses.sum() <= rounding.arithmetic**0.5 * size)
    uneven = (3 + xp.cos(xp.arange(len(x)))) / 4 * (x + xp.where(x < 0, -1, 1))
    way = xp.where(flat, xp.where(vanished, x, uneven), way).astype(x.dtype)

    def look() -> Flatness:
        # A loop compiles the pass once.
        _, behind, ahead = while_loop(
            lambda sides: sides[0] <= 1,
            lambda sides: (
                sides[0] + 2,
                sides[2],
                visit(objective, model, point, sides[0] * way, 0.0),
            ),
            (-xp.ones((), x.dtype), point, point),
        )
        back, forth = (
            xp.where(p.finite, p.loss - point.loss, xp.inf) for p in (behind, ahead)
        )
        plateau = flat & ~vanished & (xp.minimum(back, forth) <= noise)
        wall = xp.minimum(back, abs(first_loss) + abs(point.loss))
        one_sided = ~plateau & (xp.maximum(abs(forth), noise) < _LEVEL * wall)
        lowest = select(back < forth, behind, ahead)
        lowest = select(xp.minimum(back, forth) < -noise, lowest, point)
        return Flatness(
            plateau, one_sided & (abs(way) > abs(x) / 10), lowest, xp.asarray(2)
        )

    neither = Flatness(xp.asarray(False), xp.zeros_like(lost), point, xp.asarray(0))
    return when(flat | (long | lost).any(), look, neither)
