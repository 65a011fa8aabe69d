"""When the stopping test is worth its price. Nothing here can make a run converge."""

import math
from typing import NamedTuple

from adaspider_jax._control_flow import namespace
from adaspider_jax._trees import PyTree
from adaspider_jax.curvature import dense
from adaspider_jax.curvature.criteria import AIM, GAP
from adaspider_jax.curvature.objective import Array, Point
from adaspider_jax.curvature.report import Finding, Report
from adaspider_jax.curvature.trust_region import GOOD
from adaspider_jax.estimators.ledger import Safeguarded, SecondOrder, find
from adaspider_jax.solver.costs import CHEAP

# Checks without progress after which a test is due, and after which it may end the run.
_PATIENCE, _PATIENCE_TO_FAIL = 3, 12
# A dearer test counts as a few passes too, so the budget would not bound a chain of them.
_DEAR = 512


class Policy(NamedTuple):
    """How the optimizer and the test share a run.

    Attributes:
        leads: Whether the optimizer goes on from the points that tests reach.
        newton_price: Up to this price of a test, tests take the place of its epochs.
        final: Whether the test decides on convergence, the user having set no tolerance.
    """

    leads: bool
    newton_price: float
    final: bool

    @classmethod
    def of(cls, state: PyTree, final: bool) -> "Policy":
        """The policy for an optimizer with this `state`, or with `None` for the default.

        That is Newton's method where the Hessian is cheap, and autospider elsewhere.
        """
        if state is None:
            return cls(True, CHEAP, final)
        if find(SecondOrder, state):
            return cls(True, math.inf, final)
        return cls(bool(find(Safeguarded, state)), 0.0, final)

    @property
    def tests_only(self) -> bool:
        """Whether the optimizer's own steps are those of the test."""
        return self.newton_price == math.inf

    def keeps(self, report: Report) -> Array:
        """Whether the point that a test reached counts.

        An optimizer that is not led stays on its own path. Tests only finish its work.
        """
        finishing = (report.finding != Finding.SADDLE) & (report.finding != Finding.PLATEAU)
        return self.leads | (self.final & report.near & finishing)


class Schedule(NamedTuple):
    """What the checks so far say about the optimizer's progress.

    Attributes:
        loss: The loss at the last progress.
        grad_norm: The gradient norm then.
        idle: Checks since either last reached a new low.
        still: Those of them, in a row, at which the parameters had not moved.
        rate: What the last few epochs have gained for each pass.
        settled: How many of the last moves, in a row, gained next to nothing.
        follow: Whether another test comes before any epoch.
        tested: The passes at the last test.
        wait: The passes from then to the next.
        milestone: With many parameters, the gradient norm when it last fell fourfold.
        slow_passes: The passes that epochs have taken since.
        restarted: The loss at which the optimizer last began afresh.
    """

    loss: Array
    grad_norm: Array
    idle: Array
    still: Array
    rate: Array
    settled: Array
    follow: Array
    tested: Array
    wait: Array
    milestone: Array
    slow_passes: Array
    restarted: Array

    @classmethod
    def start(cls, point: Point, tests_first: bool) -> "Schedule":
        """The schedule at the first check."""
        xp, zero = namespace(point.x), 0 * point.loss
        # A start may be the optimum if its slope is nothing beside the loss, or the loss
        # is nothing beside its slope.
        leverage, size = abs(point.mapping * point.x).sum(), abs(point.loss)
        lopsided = xp.minimum(leverage, size) <= GAP**0.5 * xp.maximum(leverage, size)
        settled = zero + _PATIENCE * ((lopsided & (leverage > 0)) | ~point.mapping.any())
        follow = xp.asarray(tests_first)
        counts = dict.fromkeys(("idle", "still", "rate", "tested", "wait"), zero)
        unset = dict.fromkeys(("grad_norm", "milestone", "restarted"), zero + xp.inf)
        # A run with few parameters is never spared a test for its pace.
        slow = zero + (xp.inf if len(point.x) <= dense.MAX_PARAMETERS else 0)
        return cls(
            point.loss, settled=settled, follow=follow, slow_passes=slow, **counts, **unset
        )

    @property
    def exhausted(self) -> Array:
        """Whether the optimizer has had its chance to make progress."""
        return self.idle >= _PATIENCE_TO_FAIL

    @property
    def motionless(self) -> Array:
        """Whether the optimizer has stopped moving."""
        return self.still >= _PATIENCE_TO_FAIL

    def after_check(
        self,
        before: Point,
        point: Point,
        grad_norm: Array,
        first_loss: Array,
        passes: Array,
        eps: float,
    ) -> "Schedule":
        """Notes the optimizer's move from `before` to `point`.

        It has taken so many `passes`, in a precision of `eps`.
        """
        xp, size, move = namespace(point.x), abs(point.loss), point.x - before.x
        lower = point.loss < self.loss - 8 * eps * size
        progress = point.finite & (lower | (grad_norm < 0.9 * self.grad_norm))
        moved = progress | ~(abs(move) <= 4 * eps * abs(point.x)).all()
        # Unlike a difference of losses, this is not lost in their rounding.
        work = abs(before.mapping @ move) + abs(point.mapping @ move)
        scale = xp.maximum(size, GAP**2 * (first_loss - point.loss))
        # Conjugate gradients are several times slower than epochs that are converging.
        brisk = (grad_norm < self.milestone / 4) & (len(move) > dense.MAX_PARAMETERS)
        return self._replace(
            milestone=xp.where(brisk, grad_norm, self.milestone),
            slow_passes=xp.where(brisk, 0, self.slow_passes + passes),
            loss=xp.where(progress, xp.minimum(self.loss, point.loss), self.loss),
            grad_norm=xp.where(
                progress, xp.minimum(self.grad_norm, grad_norm), self.grad_norm
            ),
            idle=xp.where(progress, 0, self.idle + 1),
            still=xp.where(moved, 0, self.still + 1),
            rate=self.rate
            + (xp.where(lower, self.loss - point.loss, 0) / passes - self.rate) / 4,
            settled=xp.where(point.finite & (work <= AIM * scale), self.settled + 1, 0),
        )

    def after_test(
        self, report: Report, point: Point, passes: Array, price: Array, policy: Policy
    ) -> "Schedule":
        """Notes a test that reached `point`. Each wait for epochs is twice the last."""
        xp, finding, cheap = (
            namespace(point.x),
            report.finding,
            price <= policy.newton_price,
        )
        trusted = (report.agreement > GOOD) & (report.agreement < 1 / GOOD)
        quicker = report.gain > self.rate * price
        worthwhile = (trusted | quicker) & (price <= _DEAR)
        follow = policy.keeps(report) & xp.select(
            [
                finding == Finding.OPTIMUM,
                finding == Finding.GAIN,
                finding == Finding.SADDLE,
            ],
            [
                cheap & report.moved & ~report.ample,
                cheap | report.near | worthwhile,
                cheap,
            ],
            (finding == Finding.PLATEAU) & report.moved,
        )
        # The optimizer has new ground to cover if the test has gained much.
        progress = (
            policy.leads
            & (finding != Finding.KINK)
            & (point.loss < self.loss - GAP * abs(point.loss))
        )
        # The epochs get a fair part of what a long test has taken.
        longer = xp.maximum(
            2 * self.wait, xp.maximum(xp.minimum(price, CHEAP), report.passes / 2)
        )
        return self.refreshed(progress)._replace(
            loss=xp.where(progress, point.loss, self.loss),
            settled=0 * self.settled,
            follow=follow,
            tested=passes,
            wait=xp.where(follow, self.wait, longer),
        )

    def refreshed(self, flag: Array = True) -> "Schedule":
        """If `flag`, with the optimizer's record of idleness wiped."""
        xp = namespace(self.idle)
        return self._replace(
            grad_norm=xp.where(flag, xp.inf, self.grad_norm),
            idle=xp.where(flag, 0, self.idle),
            still=xp.where(flag, 0, self.still),
        )

    def is_due(
        self, passes: Array, budget: float, price: Array, policy: Policy, wide: bool
    ) -> Array:
        """Whether to test now. A `wide` problem's test takes conjugate gradients."""
        since = passes - self.tested
        # Those may take a quarter of the budget, and so wait for more than a pause.
        rests = (
            self.settled >= _PATIENCE
            if wide
            else (self.idle >= _PATIENCE) | (self.settled > 0)
        )
        ripe = (policy.final & rests) | self.exhausted
        last_chance = (self.idle == _PATIENCE_TO_FAIL) | (self.still == _PATIENCE_TO_FAIL)
        # Epochs that have cost two tests without an end in sight may be the slower way.
        # For an optimizer that is not led, one test can name what holds it back.
        overdue = since >= 2 * price + (self.wait if policy.leads else budget / 2)
        overdue &= (policy.leads | policy.final) & (self.slow_passes >= 2 * price)
        return self.follow | (
            (since > 0) & ((ripe & (since >= self.wait)) | overdue | last_chance)
        )

    def should_restart(self, report: Report, point: Point, policy: Policy) -> Array:
        """Whether a led optimizer that is stuck at a kink may do better with a new state.

        Quasi-Newton steps shrink there for good. It is tried until it stops helping.
        """
        helped = point.loss < self.restarted - GAP * abs(point.loss)
        return policy.leads & (report.finding == Finding.KINK) & self.exhausted & helped

    def is_over(self, finding: Array, policy: Policy) -> Array:
        """Whether what a test has just found ends the run."""
        xp = namespace(self.idle)
        return ~self.follow & xp.select(
            [
                (finding == Finding.OPTIMUM) | (finding == Finding.RUNAWAY),
                (finding == Finding.KINK) | (finding == Finding.EDGE),
                (finding == Finding.GAIN) | (finding == Finding.SADDLE),
            ],
            [
                xp.asarray(policy.final),
                self.exhausted | policy.tests_only,
                self.motionless & (not policy.leads),
            ],
            True,
        )
