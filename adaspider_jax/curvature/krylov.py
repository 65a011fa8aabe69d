"""The model of many parameters: a Newton step by conjugate gradients."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from adaspider_jax._control_flow import namespace, select, when, while_loop
from adaspider_jax.curvature import ridge
from adaspider_jax.curvature.model import (
    Model,
    curvature_or_stand_in,
    divide,
    huge,
    least_units,
    norm,
    null_curvature,
    size_of_loss,
)
from adaspider_jax.curvature.objective import Array, Objective, Point

# A residual r hides at most ‖r‖²/μ behind a curvature of μ. This is that of a feature
# whose mean is a million times its spread, beside an intercept.
_SOFTEST = 1e-12
# A solve may take a quarter of the default budget.
MAX_PRODUCTS = 128
# Each round of equilibration halves the logarithm of the units' error, so six leave a
# factor of 2 of one of 2**64.
_MAX_ROUNDS = 6
_PROBES = 3


class _Iterate(NamedTuple):
    """Conjugate gradients in scaled units.

    Attributes:
        solution: The step so far.
        residual: The model's gradient after it.
        direction: The next direction.
        curvature: The Rayleigh quotient of `direction`, if that is what ended the solve.
        decrement: The estimate so far, which grows towards the truth.
        recent: Its growth of late, by which Hestenes and Stiefel estimate its error.
        count: The products taken.
    """

    solution: Array
    residual: Array
    direction: Array
    curvature: Array
    decrement: Array
    recent: Array
    count: Array


def measure(
    objective: Objective, point: Point, units: Array, near: Array, aim: Array
) -> Model:
    """A model along the Newton step, and along any negative curvature met on the way.

    Args:
        objective: Gives the products.
        point: Where to measure.
        units: Those of the last model, or zeros.
        near: Above this decrement the point is no answer, and a rough step will do.
        aim: The decrement that the step should leave at most.
    """
    xp, size, free = namespace(point.x), len(point.x), point.free

    def product(scale: Array, vector: Array) -> Array:
        return scale * objective.hvp(point.x, scale * vector)

    measured, rounds = equilibrate(product, free, units)
    units = xp.maximum(measured, least_units(point))
    # Far down a tail, the inverse of a unit would overflow when it is squared.
    units = xp.maximum(
        units, (units > 0) * xp.asarray(2.0 ** (-0.9 * huge(units)), units.dtype)
    )
    scale = divide(1, units)
    # The curvature that this adds vanishes with the gradient.
    damping = 1 - (scale * measured) ** 2
    gradient = scale * point.mapping

    def apply(vector: Array) -> Array:
        return product(scale, vector) + damping * vector

    bound = ridge.measure(
        objective, point, scale, apply, xp.asarray(signs(size, 0), scale.dtype), _SOFTEST
    )
    bounded = xp.asarray(False) if bound is None else bound.holds
    # At a saddle, the gradient may have no part along the way down. A random start has
    # (Carmon and Duchi, 2018), and the residual cannot fall below that part.
    enough = _SOFTEST * xp.maximum(near, aim)
    # It leaves out parameters that are so far down a tail that it would fling them away.
    flung = (abs(point.x) > 1) & ((units * point.x) ** 2 < 4 * enough)
    start = (4 * enough) ** 0.5 * ((measured > 0) & ~flung & ~bounded) * signs(size, 0)
    residual = when(~bounded, lambda: gradient + apply(start), gradient)
    first, least = residual @ residual, null_curvature(objective.rounding)

    def leftover(now: _Iterate) -> Array:
        squares = now.residual @ now.residual
        softness = divide(now.solution @ now.solution, now.decrement)
        guess = xp.where(squares <= enough, squares * softness, now.recent)
        if bound is None:
            return guess
        hidden = bound.hidden(now.residual)
        return xp.where(bounded & (hidden <= aim), hidden, guess)

    def is_solved(now: _Iterate) -> Array:
        solved = (now.residual @ now.residual <= enough) & (leftover(now) <= aim)
        if bound is None:
            return solved
        return solved | (bounded & (now.count > 0) & (bound.hidden(now.residual) <= aim))

    def goes_on(now: _Iterate) -> Array:
        squares = now.residual @ now.residual
        # The forcing term of Nocedal and Wright's algorithm 7.1.
        forcing = xp.minimum(1e-2, (now.decrement / size_of_loss(point)) ** 0.5)
        rough = (now.decrement > near) & (squares <= forcing * first)
        unfinished = (squares > 0) & (now.count < MAX_PRODUCTS)
        return unfinished & (now.curvature > least) & ~is_solved(now) & ~rough

    def improve(now: _Iterate) -> _Iterate:
        image, squares = apply(now.direction), now.residual @ now.residual
        along = now.direction @ image
        curvature, length = along / (now.direction @ now.direction), squares / along
        residual = now.residual + length * image
        following = _Iterate(
            now.solution + length * now.direction,
            residual,
            (residual @ residual) / squares * now.direction - residual,
            curvature,
            now.decrement + length * squares,
            (1 - 4 / MAX_PRODUCTS) * now.recent + length * squares,
            now.count + 1,
        )
        return select(
            curvature > least,
            following,
            now._replace(curvature=curvature, count=now.count + 1),
        )

    zero = 0 * first
    end = while_loop(
        goes_on, improve, _Iterate(start, residual, -residual, zero + 1, zero, zero, zero)
    )
    length, broke_down = norm(end.solution), end.curvature <= least
    newton = divide(end.solution, length)
    other = divide(end.direction, norm(end.direction)) * broke_down
    directions = xp.stack([newton, other], axis=1)
    curvatures = xp.stack(
        [newton @ divide(end.residual - gradient, length), end.curvature * broke_down]
    )
    curvatures = curvature_or_stand_in(
        curvatures, gradient @ directions, point, objective.rounding
    )
    rest = xp.where(broke_down, end.residual @ end.residual, leftover(end))
    products = _PROBES * rounds + ~bounded + end.count
    passes = 2 * (products + (0 if bound is None else bound.products))
    return Model(
        scale[:, None] * directions,
        curvatures,
        units,
        measured**2,
        free,
        zero + 1,
        rest,
        passes,
    )


@functools.lru_cache(maxsize=_MAX_ROUNDS * _PROBES + 1)
def signs(size: int, seed: int) -> np.ndarray:
    """A fixed pattern of random signs."""
    return 2 * np.random.default_rng(seed).integers(2, size=size, dtype=np.int8) - 1


def equilibrate(
    product: Callable[[Array, Array], Array], free: Array, units: Array
) -> tuple[Array, Array]:
    """Units in which the Hessian's rows have lengths near 1, and the rounds taken.

    A row of zeros has a unit of zero. This is stochastic binormalisation (Bradley and
    Murray, 2011): the mean square of a row's products with random signs is its squared
    length.
    """
    xp = namespace(units)
    probes = xp.asarray(
        np.stack([signs(len(units), seed + 1) for seed in range(_MAX_ROUNDS * _PROBES)])
    )

    def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        units, _, done = carry
        scale = divide(1, units)
        images = [product(scale, probes[done * _PROBES + i]) for i in range(_PROBES)]
        lengths = functools.reduce(xp.hypot, images) / _PROBES**0.5  # Squares underflow.
        return units * lengths**0.5, lengths, done + 1

    def is_uneven(carry: tuple[Array, Array, Array]) -> Array:
        _, lengths, done = carry
        uneven = (lengths > 30) | ((lengths > 0) & (lengths < 1 / 1000))
        return (done == 0) | (uneven.any() & (done < _MAX_ROUNDS))

    units = xp.where(units > 0, units, 1) * free
    units, _, rounds = while_loop(is_uneven, improve, (units, 0 * units, xp.asarray(0)))
    return units, rounds
