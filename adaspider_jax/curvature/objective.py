"""The whole objective as a function of one flat vector.

The mathematics in this package and in the stopping test sees nothing else of a problem.
It is pure, and runs on NumPy's arrays when the host drives the passes over the rows, and
on JAX's under a trace.
"""

import abc
from typing import Any, NamedTuple

from adaspider_jax._trees import PyTree

# A NumPy or JAX array.
Array = Any


class Point(NamedTuple):
    """A point at which the whole objective is known.

    Attributes:
        x: The parameters.
        value: The mean loss.
        loss: The objective, any regularizers included.
        gradient: The gradient of `value`.
        mapping: The gradient, or with regularizers the gradient mapping.
        aux: The mean auxiliary output.
        exact: Whether it was evaluated in the highest precision that the run has.
    """

    x: Array
    value: Array
    loss: Array
    gradient: Array
    mapping: Array
    aux: PyTree = None
    exact: Array = True

    @property
    def finite(self) -> Array:
        """Whether the loss and the gradient are."""
        return abs(self.loss) + abs(self.mapping).max() < float("inf")

    @property
    def free(self) -> Array:
        """The parameters that no bound or kink of a regularizer holds."""
        return (self.mapping != 0) | (self.gradient == 0)


class Rounding(NamedTuple):
    """Relative spacings of floating-point numbers.

    Attributes:
        arithmetic: That in which the loss is computed.
        storage: That in which the answer is held, for each parameter.
        data: That in which the user gave the data.
    """

    arithmetic: float
    storage: Array
    data: float

    @property
    def given(self) -> float:
        """The finer of those of the data and the start."""
        return min(self.data, float(self.storage.max()))


class Objective(abc.ABC):
    """Passes over the rows. Those with a `stride` may read only every so many blocks.

    Attributes:
        size: The number of rows, n.
        rounding: The precision of its results.
        regularized: Whether there is a prox.
        curved: Whether it may have curvature, which then counts in the Hessian.
        penalised: Whether the loss has a known summand that is the same for every row.
        samples: Whether a stride can be more than 1.
        sampling_noise: If it is itself a sample, the part of its loss that is no gain.
    """

    size: int
    rounding: Rounding
    regularized: bool
    curved: bool
    penalised: bool
    samples = True
    sampling_noise = 0.0

    @abc.abstractmethod
    def evaluate(self, x: Array) -> Point:
        """The objective at `x`, rounded to the types of the answer."""

    @abc.abstractmethod
    def land(self, target: Array, pull: Array, steps: Array) -> Array:
        """`target`, stopped by any bound or kink on the way. See `regularizers.land`."""

    @abc.abstractmethod
    def hvp(self, x: Array, vector: Array) -> Array:
        """The Hessian times `vector`."""

    @abc.abstractmethod
    def hvps(
        self, x: Array, vectors: Array, count: Array, stride: Array
    ) -> tuple[Array, Array]:
        """`hvp` for the first `count` rows of `vectors`, and the share of the data read."""

    @abc.abstractmethod
    def penalty_hvps(self, x: Array, vectors: Array) -> Array:
        """The Hessian of that summand times each row of `vectors`, for no pass."""

    @abc.abstractmethod
    def are_rows_convex(self, x: Array, vector: Array, least: Array) -> Array:
        """Whether each row's loss curves by at least `least` along `vector`."""

    @abc.abstractmethod
    def outer_products(
        self, x: Array, basis: Array, shift: Array, stride: Array
    ) -> tuple[Array, Array]:
        """The mean of s·sᵀ, for s = basisᵀ·(a gradient + shift), and the share read."""
