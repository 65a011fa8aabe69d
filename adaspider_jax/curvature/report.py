"""What the stopping test finds, and what it remembers."""

import enum
from typing import NamedTuple

from adaspider_jax._control_flow import namespace
from adaspider_jax.curvature.objective import Array, Point


class Finding(enum.IntEnum):
    """What the test found."""

    GAIN = 0
    """The loss has more to gain."""
    OPTIMUM = 1
    """The point keeps the promise."""
    RUNAWAY = 2
    """The loss is at its infimum, which some parameters reach only at infinity."""
    SADDLE = 3
    """The gradient vanishes, but the loss falls along negative curvature."""
    PLATEAU = 4
    """There is no slope and no curvature, and the loss is not zero."""
    UNBOUNDED = 5
    """The loss falls without bound."""
    ROUNDING = 6
    """Rounding explains the gradient, but leaves the point short of the promise."""
    KINK = 7
    """Steps fail to gain what the derivatives predict."""
    EDGE = 8
    """Even the shortest step leaves the domain of the loss."""


class Memory(NamedTuple):
    """What one test hands to the next.

    Attributes:
        radius: The trust radius.
        weights: Of each parameter, in the norm that it bounds.
        units: Those of the last model.
        stride: The Hessian reads every so many blocks of rows.
    """

    radius: Array
    weights: Array
    units: Array
    stride: Array

    @classmethod
    def start(cls, x: Array, stride: int = 1) -> "Memory":
        """The memory before the first test, for parameters like `x`."""
        xp = namespace(x)
        infinite = xp.asarray(xp.inf, x.dtype)
        return cls(infinite, xp.zeros_like(x), xp.zeros_like(x), xp.asarray(stride))


class Report(NamedTuple):
    """The result of a test.

    Attributes:
        finding: A `Finding`.
        moved: Whether the test reached a lower point than it was given.
        near: Whether the given point had at most `GAP` of its loss left to gain.
        ample: Whether the point reached is well beyond the promise.
        agreement: The actual gain of the step, over the predicted one.
        gain: The gain of all its steps.
        runaway: The parameters that run away.
        passes: What the test cost, if it read all rows.
        memory: For the next test.
    """

    finding: Array
    moved: Array
    near: Array
    ample: Array
    agreement: Array
    gain: Array
    runaway: Array
    passes: Array
    memory: Memory

    @classmethod
    def blank(cls, point: Point, stride: int) -> "Report":
        """The report before any test, in a run that starts at `point`."""
        xp = namespace(point.x)
        no, zero = xp.asarray(False), xp.zeros_like(point.loss)
        nowhere, memory = xp.zeros_like(point.free), Memory.start(point.x, stride)
        return cls(xp.asarray(Finding.GAIN), no, no, no, zero, zero, nowhere, zero, memory)

    def with_finding(self, finding: Array, moved: Array = False) -> "Report":
        """With another finding, and perhaps a further move."""
        finding = namespace(self.finding).asarray(finding, self.finding.dtype)
        return self._replace(finding=finding, moved=self.moved | moved)

    def with_stride(self, stride: Array) -> "Report":
        """With another stride for the next Hessian."""
        stride = namespace(self.finding).asarray(stride)
        return self._replace(memory=self.memory._replace(stride=stride))

    def costing(self, passes: Array) -> "Report":
        """With further passes."""
        return self._replace(passes=self.passes + passes)
