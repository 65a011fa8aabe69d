"""A quadratic model of the objective, along directions that do not interact."""

import dataclasses

import numpy as np

from adaspider_jax._control_flow import namespace
from adaspider_jax.curvature.objective import Array, Point, Rounding

FLOAT64_EPS = 2.0**-52
# A model that promises this many times the loss itself says little of the way there.
WILD = 100


def divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or zero where the denominator is."""
    zero = denominator == 0
    if zero is np.False_:
        return numerator / denominator
    return namespace(denominator).where(zero, 0, numerator / (denominator + zero))


def huge(like: Array) -> int:
    """A little beyond this power of two, a square overflows in the type of `like`."""
    return namespace(like).finfo(like.dtype).maxexp * 125 // 256


def null_curvature(rounding: Rounding) -> float:
    """Below this part of its parameters' own curvature, a direction has none.

    Rounding features by ε leaves a curvature of up to ε² along an exact collinearity, and
    two rounds of eigendecomposition in float64 resolve about ε^1.5.
    """
    return max(FLOAT64_EPS**1.5, (4 * rounding.arithmetic) ** 2, rounding.given**2 / 4)


def size_of_loss(point: Point) -> Array:
    """|f|, or 1 where that is zero and so says nothing of the loss's unit."""
    return abs(point.loss) + (point.loss == 0)


def least_units(point: Point) -> Array:
    """Units in which no parameter's own Newton step is much longer than the parameter.

    Far down an exponential, a parameter has a slope but next to no curvature, and its step
    would drown all others. One that is near zero may still gain a thousandth of the loss.
    """
    slope = abs(point.mapping)
    return slope / (slope * abs(point.x) + size_of_loss(point) / 1000) ** 0.5


def curvature_or_stand_in(
    curvatures: Array, slopes: Array, point: Point, rounding: Rounding
) -> Array:
    """`curvatures`, in scaled units, with zero for the directions to leave out.

    A direction with no curvature but a real slope gets that of Polyak's step, which
    promises to gain as much as the loss itself.
    """
    xp, least = namespace(slopes), null_curvature(rounding)
    curvatures = xp.where(
        abs(curvatures) > least, curvatures, slopes**2 / size_of_loss(point)
    )
    return xp.where(abs(curvatures) > least, curvatures, 0)


@dataclasses.dataclass
class Model:
    """The Hessian H at some point, diagonalised along some directions.

    Attributes:
        directions: Columns that are conjugate in H, and have unit length in `units`.
        curvatures: H along each, or zero for one that the data do not determine.
        units: The square root of each parameter's own curvature, or a stand-in for it.
        diagonal: The size of that curvature.
        free: The parameters that the directions cover.
        share: The part of the data that H was measured on.
        leftover: An estimate of the decrement that lies outside the directions.
        passes: What it cost to measure.
        softness: One over the size of each curvature, or zero.
        scale: One over each unit, or zero.
    """

    directions: Array
    curvatures: Array
    units: Array
    diagonal: Array
    free: Array
    share: Array
    leftover: Array
    passes: Array

    def __post_init__(self) -> None:
        self.softness, self.scale = divide(1, abs(self.curvatures)), divide(1, self.units)
        self._decrements: list[tuple[Point, Array]] = []

    def slopes(self, point: Point) -> Array:
        """The derivative along each direction."""
        return point.mapping @ self.directions

    def decrement(self, point: Point) -> Array:
        """The squared Newton decrement gᵀ|H|⁻¹g: twice the loss that is left to gain."""
        for known, decrement in self._decrements:
            if known is point:
                return decrement
        xp, along = namespace(point.x), self.slopes(point) ** 2 @ self.softness
        # No parameter gains more alone than all do together.
        alone = (point.mapping * self.scale) ** 2
        decrement = xp.maximum(along + self.leftover, alone.max())
        if xp is np:  # What was traced inside a branch is not known outside it.
            self._decrements = [(point, decrement), *self._decrements[:2]]
        return decrement

    def bound(self, point: Point) -> Array:
        """An upper bound on `decrement`, since convex rows left out only add curvature."""
        return self.decrement(point) / self.share

    def newton(self, point: Point) -> Array:
        """The Newton step, as coefficients of the directions.

        Negative curvatures count by their size (Dauphin et al., 2014).
        """
        return -self.slopes(point) * self.softness

    @property
    def linear(self) -> Array:
        """Whether no parameter has any curvature."""
        return ~self.diagonal.any()

    @property
    def convex(self) -> Array:
        """Whether no curvature is negative."""
        return (self.curvatures >= 0).all()

    def gain(self, point: Point, step: Array) -> Array:
        """The decrease that the model predicts for `step`."""
        return -(self.slopes(point) + self.curvatures * step / 2) @ step

    def leverage(self, point: Point, rounding: Rounding) -> Array:
        """For each parameter, the decrement from a relative error of ε in it, over ε².

        One whose slope is a hundred times less than such an error would leave is exact, as
        a mean is that sits on one row, and counts that much less.
        """
        xp = namespace(point.x)
        error = xp.maximum(rounding.storage, rounding.arithmetic)
        return xp.minimum(
            self.diagonal * point.x**2, (100 * point.mapping * self.scale / error) ** 2
        )

    def noise(self, point: Point, rounding: Rounding) -> Array:
        """How far rounding in its computation may move the loss at `point`."""
        eps, size = rounding.arithmetic, abs(point.loss)
        # The error of a prediction x·a grows with its terms, which may cancel.
        cancelled = eps**2 * self.leverage(point, rounding).sum()
        return 4 * (eps * size + (size * cancelled) ** 0.5 + cancelled)


def norm(vector: Array) -> Array:
    """The Euclidean norm, without overflow in the squares."""
    largest = abs(vector).max()
    return largest * (divide(vector, largest) ** 2).sum() ** 0.5
