"""The Newton step under bounds and kinks, which stop the parameters that reach them."""

from typing import NamedTuple

from adaspider_jax._control_flow import namespace, while_loop
from adaspider_jax.curvature.model import Model, divide, norm
from adaspider_jax.curvature.objective import Array, Objective, Point


class Bounded(NamedTuple):
    """A step, as coefficients of a model's directions.

    Attributes:
        step: The coefficients.
        stopped: The parameters that it takes to a bound or a kink.
        stops: Where exactly those are, as moves from the origin.
    """

    step: Array
    stopped: Array
    stops: Array


def newton(objective: Objective, model: Model, origin: Point) -> Bounded:
    """Follows the Newton step, and solves again whenever a parameter is stopped.

    This is the inner loop of Lawson and Hanson's active-set method. Merely projecting the
    step would ruin it wherever parameters compensate each other, as an intercept and the
    coefficients of uncentred features do. It takes a model of all directions, and terms
    that are linear between their kinks.
    """
    xp, x, step = namespace(origin.x), origin.x, model.newton(origin)
    nowhere = xp.zeros_like(model.free)
    if not objective.regularized or objective.curved or len(step) < len(x):
        return Bounded(step, nowhere, 0 * x)
    far = 1e3 * (abs(x) + abs(model.directions) @ abs(step))
    lower, upper = (_wall(objective, origin, side * far) for side in (-1, 1))
    # In these coordinates the Hessian is the identity, and the best step is the gradient.
    whiten = model.softness**0.5
    basis = model.directions * whiten

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        taken, left, rows, stopped, stops, _ = carry
        move, way = basis @ taken, xp.where(stopped, 0, basis @ left)
        walls = xp.where(way > 0, upper, lower)
        parts = xp.where(way == 0, xp.inf, xp.maximum(divide(walls - move, way), 0))
        first = xp.argmin(parts)
        part, hit = (
            xp.minimum(parts[first], 1),
            (xp.arange(len(x)) == first) & (parts[first] < 1),
        )
        # From here on, all moves are at right angles to that parameter's own.
        normal = divide(rows[first], norm(rows[first]))
        rest = (1 - part) * (left - (normal @ left) * normal)
        rows = rows - (rows @ normal)[:, None] * normal
        return (
            taken + part * left,
            rest,
            rows,
            stopped | hit,
            xp.where(hit, walls, stops),
            hit.any(),
        )

    start = (
        0 * step,
        -model.slopes(origin) * whiten,
        basis,
        nowhere,
        0 * x,
        xp.asarray(True),
    )
    taken, _, _, stopped, stops, _ = while_loop(lambda carry: carry[-1], advance, start)
    return Bounded(taken * whiten, stopped, stops)


def _wall(objective: Objective, origin: Point, push: Array) -> Array:
    """How far each parameter can go towards `push`, if a second push gets no farther."""
    xp, pull = namespace(push), origin.mapping - origin.gradient
    steps = divide(4 * abs(push), abs(pull))
    once, twice = (objective.land(origin.x + k * push, pull, steps) for k in (1, 2))
    walls = xp.where(once == twice, once - origin.x, xp.where(push < 0, -xp.inf, xp.inf))
    return xp.where(origin.free, walls, 0)
