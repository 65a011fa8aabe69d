"""The algorithm of `minimize` and `solve`, as pure functions of the state of a run.

Both start a run, and then repeat: judge it, and test it if that is due, or else let the
optimizer take an epoch. `minimize` does so in NumPy, and `solve` under a trace.
"""

import dataclasses
from typing import NamedTuple

from adaspider_jax._control_flow import namespace, select
from adaspider_jax.curvature import termination
from adaspider_jax.curvature.model import norm
from adaspider_jax.curvature.objective import Array, Objective, Point
from adaspider_jax.curvature.report import Finding, Report
from adaspider_jax.solver.costs import Costs
from adaspider_jax.solver.schedule import Policy, Schedule
from adaspider_jax.solver.status import Code

DEFAULT_MAX_PASSES = 1000
# An optimizer that undoes such epochs is given up after this many in a row end at NaN.
_MAX_RETREATS = 20
# A converged point is within this part of the lowest loss checked, and of its gain.
_CLEARLY = 1e-2
# The code of a run that each finding ends.
_ENDINGS = [Code.MOTIONLESS if f is Finding.GAIN else Code[f.name] for f in Finding]


class Run(NamedTuple):
    """All that the checks and the tests so far have shown.

    Attributes:
        checked: The checked point from which the optimizer goes on.
        latest: The last point checked, which may be one that a test reached.
        best: The finite checked point with the lowest loss.
        schedule: When the next test is due.
        report: What the last test found.
        first_loss: The loss at the start.
        first_norm: The gradient norm there.
        checks: How many points have been checked.
        passes: The work up to the last of them.
        failures: How many of the last, in a row, were not finite.
        tested: Whether the last test came after the last epoch.
        fresh: Whether the optimizer's next epoch begins with a new state.
    """

    checked: Point
    latest: Point
    best: Point
    schedule: Schedule
    report: Report
    first_loss: Array
    first_norm: Array
    checks: Array
    passes: Array
    failures: Array
    tested: Array
    fresh: Array

    @classmethod
    def start(cls, point: Point, passes: Array, tests_first: bool, stride: int) -> "Run":
        """A run whose start has been checked."""
        xp = namespace(point.x)
        return cls(
            checked=point,
            latest=point,
            best=point,
            schedule=Schedule.start(point, tests_first),
            report=Report.blank(point, stride),
            first_loss=point.loss,
            first_norm=norm(point.mapping),
            checks=xp.asarray(1),
            passes=passes,
            failures=xp.asarray(0),
            tested=xp.asarray(False),
            fresh=xp.asarray(True),
        )

    def note(self, point: Point, passes: Array) -> "Run":
        """With one more check."""
        xp, best, finite = namespace(point.x), self.best, point.finite
        tied = (point.loss == best.loss) & (norm(point.mapping) < norm(best.mapping))
        return self._replace(
            latest=point,
            best=select(finite & ((point.loss < best.loss) | tied), point, best),
            checks=self.checks + 1,
            passes=passes,
            failures=xp.where(finite, 0, self.failures + 1),
            tested=xp.asarray(False),
        )


@dataclasses.dataclass(frozen=True)
class Rules:
    """What stays the same throughout a run.

    Attributes:
        policy: How the optimizer and the test share the work.
        costs: What a test costs.
        rtol: With `atol`, the user's tolerance, unless the policy is `final`.
        max_passes: The budget.
        eps: The precision in which the optimizer compares losses.
    """

    policy: Policy
    costs: Costs
    rtol: Array
    atol: Array
    max_passes: Array
    eps: float

    @property
    def epochs_first(self) -> bool:
        """Whether a run begins with the optimizer's epochs, and not with tests."""
        return self.costs.price(self.costs.first_stride) > self.policy.newton_price

    def start(self, point: Point, passes: Array) -> Run:
        """A run whose start has been checked."""
        return Run.start(point, passes, not self.epochs_first, self.costs.first_stride)

    def after_epoch(self, run: Run, point: Point, passes: Array, eps: float) -> Run:
        """Takes in the `point` that the optimizer has reached, in a precision of `eps`."""
        schedule = run.schedule.after_check(
            run.checked,
            point,
            norm(point.mapping),
            run.first_loss,
            passes - run.passes,
            eps,
        )
        fresh = namespace(point.x).asarray(False)
        return run.note(point, passes)._replace(
            checked=point, schedule=schedule, fresh=fresh
        )

    def after_warm_start(self, run: Run, point: Point, stride: int, passes: Array) -> Run:
        """Takes in the answer of a sample, whose Hessian had that `stride`."""
        run = run.note(point, passes)
        if run.best is not point:
            return run
        return run._replace(checked=point, report=run.report.with_stride(stride))

    def is_test_due(self, run: Run, passes: Array) -> Array:
        """Whether a test comes next."""
        price = self.costs.price(run.report.memory.stride)
        wide = not self.costs.forms_matrix
        return run.schedule.is_due(passes, self.max_passes, price, self.policy, wide)

    def point_to_test(self, run: Run) -> Point:
        """Where the next test measures the curvature."""
        return run.best if self.policy.leads else run.latest

    def test(
        self, run: Run, objective: Objective, point: Point, matrix: bool = False
    ) -> tuple[Point, Report]:
        """Runs the stopping test at `point`."""
        tolerance = None if self.policy.final else self.tolerance(run)
        memory = run.report.memory
        patience = self.costs.patience(memory.stride)
        return termination.examine(
            objective, point, run.first_loss, memory, tolerance, matrix, patience
        )

    def after_test(self, run: Run, reached: Point, report: Report, passes: Array) -> Run:
        """Takes in what a test has found, and the point that it has `reached`."""
        xp, policy = namespace(reached.x), self.policy
        known = xp.logical_and(run.latest.exact, (reached.x == run.latest.x).all())
        run = select(policy.keeps(report) & ~known, run.note(reached, passes), run)
        # Only the first step from a sample's answer makes do with that sample's Hessian.
        report = report.with_stride(
            xp.minimum(report.memory.stride, self.costs.first_stride)
        )
        price = self.costs.price(report.memory.stride)
        schedule = run.schedule.after_test(report, reached, passes, price, policy)
        restarts = schedule.should_restart(report, reached, policy)
        afresh = schedule.refreshed()._replace(restarted=reached.loss)
        # A move that ends on a kink would teach the optimizer a false curvature.
        follows = policy.leads & ((report.finding != Finding.KINK) | run.fresh | restarts)
        return run._replace(
            checked=select(follows, reached, run.checked),
            best=reached if policy.leads else run.best,
            schedule=select(restarts, afresh, schedule),
            report=report,
            tested=xp.asarray(True),
            fresh=run.fresh | restarts,
        )

    def judge(self, run: Run, trusted: Array = True) -> Array:
        """The `Code` of a run. Only a `trusted` gradient can meet the tolerance."""
        xp, policy, finding = namespace(run.latest.x), self.policy, run.report.finding
        over = run.tested & run.schedule.is_over(finding, policy)
        code = xp.where(over, xp.asarray(_ENDINGS)[finding], Code.RUNNING)
        code = xp.where(self.meets_tolerance(run) & trusted, Code.TOLERANCE, code)
        # However flat it is here, this is no answer. A run that still moves may recover.
        resting = run.schedule.exhausted & (not policy.leads)
        code = xp.where(
            (code != Code.RUNNING) & self.is_above_best(run, run.latest),
            xp.where(resting, Code.ABOVE_BEST, Code.RUNNING),
            code,
        )
        failed = xp.where(run.latest.loss == -xp.inf, Code.MINUS_INFINITY, Code.NON_FINITE)
        retreats = policy.leads & (run.failures < _MAX_RETREATS)
        sound = run.latest.finite | run.tested
        return xp.where(sound, code, xp.where(retreats, Code.RUNNING, failed))

    def answer(self, run: Run, code: Array) -> Point:
        """The point that a run returns."""
        return select(code <= Code.RUNAWAY, run.latest, run.best)

    def tolerance(self, run: Run) -> Array:
        """The user's limit on the gradient norm."""
        return self.atol + self.rtol * run.first_norm

    def meets_tolerance(self, run: Run) -> Array:
        """Without one, whether bounds and kinks hold all, and leave nothing to measure."""
        if self.policy.final:
            return ~(run.latest.mapping.any() | run.latest.free.any())
        return norm(run.latest.mapping) <= self.tolerance(run)

    def is_above_best(self, run: Run, point: Point) -> Array:
        """Whether the best point is clearly lower than `point`."""
        xp, best = namespace(point.x), run.best.loss
        # What rounding the loss, and rounding each parameter, can do to the loss.
        rounding = 16 * self.eps * (abs(best) + abs(point.mapping * point.x).sum())
        clearly = _CLEARLY * xp.minimum(run.first_loss - best, abs(best))
        return point.loss - best > rounding + clearly
