"""The model of few parameters: every eigenvector of the Hessian."""

from collections.abc import Callable

from adaspider_jax._control_flow import namespace, when
from adaspider_jax._trees import is_traced
from adaspider_jax.curvature.model import (
    FLOAT64_EPS,
    WILD,
    Model,
    curvature_or_stand_in,
    divide,
    least_units,
    size_of_loss,
)
from adaspider_jax.curvature.objective import Array, Objective, Point

MAX_PARAMETERS = 1024
# The eigenvectors of this many parameters take 130 MB and some seconds.
LARGEST_MATRIX = 4096


def measure(objective: Objective, point: Point, stride: Array) -> Model:
    """Diagonalises the Hessian of the free parameters, from every `stride`-th block."""
    xp, size, free = namespace(point.x), len(point.x), point.free
    identity = xp.eye(size, dtype=point.x.dtype)
    products, share = objective.hvps(point.x, identity, size, stride)
    hessian = xp.where(free & free[:, None], products / 2 + products.T / 2, 0)

    diagonal = abs(xp.diagonal(products))
    damping = _damping(point, _equilibrate(hessian), diagonal)

    def multiply(vectors: Array, count: Array) -> Array:
        return objective.hvps(point.x, vectors, count, stride)[0] + damping * vectors

    directions, curvatures, units, refined = diagonalise(
        hessian + xp.diag(damping), multiply, objective.rounding.arithmetic
    )
    slopes = point.mapping @ directions
    curvatures = curvature_or_stand_in(curvatures, slopes, point, objective.rounding)
    passes = 2 * share * (1 + refined)
    return Model(directions, curvatures, units, diagonal, free, share, 0 * share, passes)


def diagonalise(
    matrix: Array, multiply: Callable[[Array, Array], Array], eps: float
) -> tuple[Array, Array, Array, Array]:
    """Directions that are conjugate in a symmetric matrix, and its curvature along each.

    `multiply(vectors, count)` gives its products with the first `count` rows, to a
    precision of `eps`. The further results are the units in which the directions have
    length 1, and whether there was a call of `multiply`.
    """
    xp, units = namespace(matrix), _equilibrate(matrix)
    scale = divide(1, units)
    # A parameter that does nothing stands apart, and is not taken for a soft direction.
    scaled = xp.nan_to_num(scale[:, None] * matrix * scale) + xp.diag(units == 0)
    curvatures, axes = xp.linalg.eigh(scaled)
    order = xp.argsort(abs(curvatures))
    curvatures, directions = curvatures[order], scale[:, None] * axes[:, order]

    # Below this, an eigenvalue has less than a third of its digits left.
    soft = abs(curvatures) <= eps ** (2 / 3) * abs(curvatures[-1])
    directions, curvatures = when(
        soft.any(),
        lambda: _refine(multiply, directions, curvatures, soft),
        (directions, curvatures),
    )
    return directions, curvatures, units, soft.any()


def _damping(point: Point, units: Array, diagonal: Array) -> Array:
    """Curvature to add to parameters that have a slope but next to none of their own.

    Such a one promises far more than the loss itself, and than the others do. Where all
    promise too much alike, a shorter step is remedy enough.
    """
    xp, promises = namespace(units), divide(point.mapping, units) ** 2
    usual = xp.maximum(size_of_loss(point), WILD**2 * xp.median(promises))
    wild = (units == 0) | (promises > WILD * usual)
    return wild * xp.maximum(least_units(point) ** 2 - diagonal, 0)


def _equilibrate(hessian: Array) -> Array:
    """Units in which each row's largest entry is near 1, or zero for a row of zeros.

    For a convex loss the diagonal gives them. Near a saddle it may vanish, and a few of
    Ruiz's (2001) iterations take over.
    """
    xp, sizes = namespace(hessian), abs(hessian)
    diagonal = xp.diagonal(sizes)
    units = xp.where(diagonal > 0, diagonal, sizes.max(axis=1)) ** 0.5
    for _ in range(3):
        scale = divide(1, units)
        units = units * (scale * (sizes * scale).max(axis=1)) ** 0.5
    return units


def _refine(
    multiply: Callable[[Array, Array], Array],
    directions: Array,
    curvatures: Array,
    soft: Array,
) -> tuple[Array, Array]:
    """Measures the `soft` directions again, which come first.

    A Hessian squares the condition number of the features, so its rounded entries hide
    what an intercept and a timestamp do together. A product with that very direction
    loses no more digits than the features do.
    """
    xp = namespace(directions)
    products = multiply(directions.T, soft.sum())
    # Under a trace the shapes are fixed, and the hard directions ride along as zeros.
    width = len(soft) if is_traced(soft) else int(soft.sum())
    chosen = soft[:width]
    products = xp.where(chosen[:, None], products[:width], 0)
    coupling = xp.where(
        soft[:, None], 0, divide((products @ directions).T, curvatures[:, None])
    )
    conjugate = directions[:, :width] * chosen - directions @ coupling
    block = products @ conjugate
    apart = xp.diag(~chosen * (2 * abs(block).sum() + FLOAT64_EPS**2))
    values, axes = xp.linalg.eigh(xp.nan_to_num((block + block.T) / 2 + apart))
    refined = xp.where(chosen, conjugate @ axes, directions[:, :width])
    values = xp.where(chosen, values, curvatures[:width])
    return (
        xp.concatenate([refined, directions[:, width:]], axis=1),
        xp.concatenate([values, curvatures[width:]]),
    )
