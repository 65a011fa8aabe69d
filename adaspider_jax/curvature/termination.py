"""The stopping test: measures the curvature at a point, and says what the point is.

It is pure, and knows nothing of the optimizer that led there. The Newton step that comes
with the curvature is taken, since it costs one pass and shows whether the model is right.
A sequence of tests is therefore a trust-region Newton method. A point is an optimum if

1. the curvature was measured near it, and leaves a small decrement (`criteria`),
2. no negative curvature leads down (`Search.escape`),
3. the loss rises on both sides of any flat direction (`flat_directions`), and
4. the score is small (`score`).
"""

import numpy as np

from adaspider_jax._control_flow import namespace, select, when
from adaspider_jax.curvature import (
    criteria,
    dense,
    flat_directions,
    krylov,
    score,
    trust_region,
)
from adaspider_jax.curvature.criteria import DISTANCE, GAP
from adaspider_jax.curvature.model import Model, divide, huge, norm, size_of_loss
from adaspider_jax.curvature.objective import Array, Objective, Point
from adaspider_jax.curvature.quasi_newton import QuasiNewton
from adaspider_jax.curvature.report import Finding, Memory, Report
from adaspider_jax.curvature.trust_region import Search, Trial


def examine(
    objective: Objective,
    point: Point,
    first_loss: Array,
    memory: Memory,
    tolerance: Array | None = None,
    matrix: bool = False,
    patience: Array = 1,
) -> tuple[Point, Report]:
    """The lowest point that a test of `point` reaches, and what it finds there.

    Args:
        objective: The problem.
        point: Where to measure.
        first_loss: The loss at the start of the run.
        memory: What the last test left.
        tolerance: The user's own limit on the gradient norm. With one, the test calls no
            point an optimum, and only steps.
        matrix: Whether to form the Hessian even of many parameters.
        patience: How many slow steps on one model cost less than another model.
    """
    if matrix or len(point.x) <= dense.MAX_PARAMETERS:
        model = dense.measure(objective, point, memory.stride)
    else:
        near = GAP * abs(point.loss) * (tolerance is None)
        aim = criteria.plain_aim(point, first_loss, objective.rounding)
        model = krylov.measure(objective, point, memory.units, near, aim / 2)
    return _Test(objective, model, point, first_loss, memory, tolerance, patience).run()


class _Test:
    """All that follows from one model.

    Attributes:
        near: Whether the origin is so near an optimum that they share their Hessian.
        least: A gain that does not count, being within the aim or the loss's rounding.
        size: The size of the loss, or of its fall so far.
        complete: Whether the model has every direction.
    """

    def __init__(
        self,
        objective: Objective,
        model: Model,
        origin: Point,
        first_loss: Array,
        memory: Memory,
        tolerance: Array | None,
        patience: Array,
    ) -> None:
        self.objective, self.model, self.origin = objective, model, origin
        self.first_loss, self.memory, self.tolerance = first_loss, memory, tolerance
        self._limits: tuple[Point, criteria.Limits] | None = None
        self.xp, self.patience = namespace(origin.x), patience
        self.limits = self.limits_at(origin)
        self.decrement = model.decrement(origin)
        self.near = self.decrement <= self.limits.near
        self.noise = model.noise(origin, objective.rounding)
        self.least = self.xp.maximum(self.limits.aim, 4 * self.noise)
        self.size = self.xp.maximum(size_of_loss(origin), first_loss - origin.loss)
        self.complete = len(model.curvatures) == len(origin.x)

    def run(self) -> tuple[Point, Report]:
        """Steps, and judges the point reached."""
        xp, model, memory = self.xp, self.model, self.memory
        weights = trust_region.shape(model, self.origin, memory.weights)
        least = xp.minimum(self.least, self.decrement / 100)
        trial, radius = when(
            ~((self.decrement == 0) | self.is_at_floor()),
            lambda: Search(self.objective, model, self.origin).descend(
                weights, memory.radius, least, self.size, ~self.near
            ),
            (Trial.none(self.origin, model), memory.radius),
        )
        moved = trial.accepted & (trial.gain < xp.inf)
        steps = QuasiNewton.start(model, self.origin, trial)
        if self.complete:
            # Away from convexity, only quick steps show that no trust region is needed.
            patience = self.patience * model.convex
            steps = steps.run(self.objective, model, patience, self.is_spent)
        end = steps.point

        # A sample that misleads, or that shows a doubt, gives way to more rows.
        lagging = (model.decrement(end) > self.decrement / 4) & ~self.is_small(end)
        stride = xp.where(lagging, (memory.stride + 1) // 2, memory.stride)
        stride = xp.where(self.near | ~model.convex | ~moved, 1, stride)
        report = Report(
            finding=self.obstacle(trial, end),
            moved=moved,
            near=self.near,
            ample=self.is_ample(end),
            agreement=divide(trial.gain, trial.predicted),
            gain=self.origin.loss - end.loss,
            runaway=xp.zeros_like(model.free),
            passes=model.passes + trial.passes + steps.passes,
            memory=Memory(radius, weights, model.units, stride),
        )
        if self.tolerance is not None:
            return end, report
        return when(
            self.near & (report.finding != Finding.UNBOUNDED),
            lambda: self.unless_saddle(steps, report),
            (end, report),
        )

    def unless_saddle(self, steps: QuasiNewton, report: Report) -> tuple[Point, Report]:
        """Judges a point that is nearly stationary."""
        point = steps.point
        down = when(
            ~self.model.convex,
            lambda: Search(self.objective, self.model, point).escape(self.least),
            Trial.none(point, self.model),
        )
        report, finite = report.costing(down.passes), down.point.finite
        saddle = (
            select(finite, down.point, point),
            report.with_finding(Finding.SADDLE, finite),
        )
        escaped = down.gain > self.least
        return when(
            ~escaped & self.is_small(point),
            lambda: self.unless_flat(steps, report),
            select(escaped, saddle, (point, report)),
        )

    def unless_flat(self, steps: QuasiNewton, report: Report) -> tuple[Point, Report]:
        """Judges a point with a small decrement, and no way down."""
        objective, point = self.objective, steps.point
        zero = self.limits_at(point).zero
        flat = flat_directions.probe(objective, self.model, point, self.first_loss, zero)
        report = report.costing(flat.passes)._replace(runaway=flat.runaway)
        plateau = report.with_finding(Finding.PLATEAU, flat.lowest.loss < point.loss)
        judged = when(
            ~(flat.plateau | flat.runaway.any()),
            lambda: self.by_score(steps, report, zero),
            (point, report.with_finding(Finding.RUNAWAY)),
        )
        return select(flat.plateau, (flat.lowest, plateau), judged)

    def by_score(
        self, steps: QuasiNewton, report: Report, zero: Array
    ) -> tuple[Point, Report]:
        """Judges a point at a minimum of the model."""
        xp, model, objective = self.xp, self.model, self.objective
        if not self.complete:
            return steps.point, report.with_finding(Finding.OPTIMUM)
        steps = steps._replace(passes=0 * steps.passes)
        steps, close = score.close_in(
            objective, model, steps, self.memory.stride, zero, self.patience
        )
        point, rounding = steps.point, objective.rounding
        close &= self.is_small(point)
        # Arithmetic that is coarser than the data may have erased a direction.
        erased = ((model.curvatures == 0) & model.directions.any(axis=0)).any()
        blind = erased & (rounding.arithmetic > rounding.data)
        finding = xp.where(close, Finding.OPTIMUM, report.finding)
        finding = xp.where(blind, Finding.ROUNDING, finding)
        return point, report.costing(steps.passes).with_finding(finding)

    def obstacle(self, trial: Trial, end: Point) -> Array:
        """What keeps a point that is no optimum from getting better, if anything does."""
        xp, model, x, floor = self.xp, self.model, self.origin.x, self.limits.floor
        futile = (self.decrement <= floor) & (model.decrement(end) >= self.decrement / 2)
        # A step that gains a hundredth of its promise has run from one kink into the next,
        # if there is no curvature at all, or if it is too short for a smooth loss to bend.
        short = norm(model.units * (trial.point.x - x)) <= GAP**0.5 * norm(model.units * x)
        little = trial.gain < xp.minimum(self.decrement, abs(self.origin.loss)) / 100
        crawling = little & (model.linear | (short & model.convex))
        # A curvature that is about to overflow, as a variance shrinks to zero, has no end.
        sharp = xp.log2(model.diagonal.max() / self.size) > huge(x)
        return xp.select(
            [
                (trial.gain == xp.inf) | (sharp & trial.accepted),
                (trial.accepted & ~futile & ~crawling) | (model.share < 1),
                self.decrement <= 16 * xp.maximum(floor, self.noise),
                trial.point.finite,
            ],
            [Finding.UNBOUNDED, Finding.GAIN, Finding.ROUNDING, Finding.KINK],
            Finding.EDGE,
        )

    def is_spent(self, steps: QuasiNewton) -> Array:
        """Whether the model has done its work. If it is far off, the next one judges."""
        point = steps.point
        if self.tolerance is not None:
            return self.is_ample(point)
        near = self.model.decrement(point) <= GAP / 10 * abs(point.loss)
        return when(self.near | ~near, lambda: self.is_ample(point), np.True_)

    def is_small(self, point: Point) -> Array:
        """Whether the decrement keeps the promise, and no held parameter wants to move."""
        model, limits = self.model, self.limits_at(point)
        # Where a bound only just holds a parameter, rounding sets it free now and then.
        freed = ~model.free & (point.mapping**2 > GAP * limits.aim * model.diagonal)
        covered = ~freed.any() | (abs(point.loss) <= limits.zero)
        return covered & (model.bound(point) <= limits.aim) & (self.tolerance is None)

    def is_ample(self, point: Point) -> Array:
        """Whether to stop taking cheap steps.

        A standard error costs about 1/n of the loss. A point is ample at a hundredth of
        the promised distance for a hundred rows, and at a third of it for very many.
        """
        if noise := self.objective.sampling_noise:
            return self.model.decrement(point) <= noise * abs(point.loss)
        if self.tolerance is not None:
            return norm(point.mapping) <= self.tolerance
        part = min((DISTANCE / 100) ** 2 / 100, (DISTANCE / 3) ** 2 / self.objective.size)
        goal = self.xp.maximum(part * abs(point.loss), self.limits_at(point).floor)
        return when(
            self.model.bound(point) <= goal, lambda: self.is_small(point), np.False_
        )

    def is_at_floor(self) -> Array:
        """Whether the origin is as good as a step could make it."""
        return self.is_small(self.origin) & (self.decrement <= self.limits.floor / 4)

    def limits_at(self, point: Point) -> criteria.Limits:
        """The limits on the decrement at `point`."""
        if self._limits and self._limits[0] is point:
            return self._limits[1]
        limits = criteria.limits(self.objective, self.model, point, self.first_loss)
        # What was traced inside a branch is not known outside it.
        self._limits = (point, limits) if self.xp is np else None
        return limits
