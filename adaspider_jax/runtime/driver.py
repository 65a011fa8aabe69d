"""The loop of `minimize`, which adds precisions, a history and pauses to `solver.run`."""

import dataclasses
import functools
import time
from collections.abc import Callable

import numpy as np

from adaspider_jax._trees import host_norm, precision, to_host
from adaspider_jax.curvature.objective import Point
from adaspider_jax.curvature.report import Finding
from adaspider_jax.data.table import ReadError
from adaspider_jax.runtime import verdicts, warm_start
from adaspider_jax.runtime.budget import OutOfPassesError
from adaspider_jax.runtime.compilation import compile_ahead
from adaspider_jax.runtime.ongoing import Ongoing
from adaspider_jax.runtime.precisions import Precisions
from adaspider_jax.runtime.result import Record
from adaspider_jax.runtime.verdicts import Verdict
from adaspider_jax.solver.run import Rules, Run
from adaspider_jax.solver.status import Code, Status


@dataclasses.dataclass
class Driver:
    """Works on a run until it ends.

    Attributes:
        precisions: The problem and the optimizer.
        rules: The algorithm.
        observe: Is shown each check, and returns whether to stop.
        mark: Is called wherever a copy of the run could be driven on to the same end. One
            such place is between a check and its judgement, so that a finished run is
            judged afresh under a new budget or tolerance.
        began: When the run did.
        state: A resumed run. A new one is here from its first check on.
    """

    precisions: Precisions
    rules: Rules
    observe: Callable[[Record, Point], bool]
    mark: Callable[[Ongoing], None]
    began: float
    state: Ongoing | None = None

    @np.errstate(all="ignore")
    def drive(self) -> tuple[Verdict, Point | None]:
        """Why the run ended, and its answer: `None` if Ctrl-C came before any check."""
        precisions, budget = self.precisions, self.precisions.budget
        budget.spent = self.state.examples if self.state else 0
        try:
            state = self.state or self._begin()
            # One pass is kept back, to take the answer's figures on the data as given.
            reserve = not state.wide and precisions.rounded
            budget.limit = int(self.rules.max_passes * self._size) - reserve * self._size
            try:
                code = self._loop(state)
            except OutOfPassesError:
                code = Code.MAX_PASSES
            verdict = verdicts.of(code, state, self.rules, precisions)
            budget.limit, point = np.inf, self.rules.answer(state.run, code)
            exact = point if self._is_trusted(point) else precisions.exact(point)
            return verdict, exact if exact.finite else point
        except KeyboardInterrupt:
            return verdicts.CTRL_C, self.state.run.best if self.state else None
        except ReadError as error:
            if self.state is None:
                raise
            message = f"{error} The run ended there, and returns its best point so far."
            return Verdict(Status.STOPPED, message), self.state.run.best

    def _begin(self) -> Ongoing:
        """Checks the start, as the user gave it."""
        precisions, epochs_first = self.precisions, self.rules.epochs_first
        narrow = epochs_first and not (precisions.starts_wide or precisions.rounded)
        executor = precisions.narrow if narrow else precisions.wide
        wide, start = precisions.starts_wide, executor.project(precisions.layout.start)
        compile_ahead(precisions, self.rules)
        point = executor.evaluate(start)
        if not point.finite:  # It may only overflow in 32 bits.
            wide, point = True, precisions.exact(point)
        if not point.finite:
            raise ValueError(
                f"At the starting params the loss is {point.loss} and its gradient norm is "
                f"{host_norm(point.mapping)}, but both must be finite, not NaN or "
                "infinity. Start elsewhere, or guard operations such as log, exp and "
                "division. The gradient of sqrt or of a norm is not finite at zero."
            )
        state = Ongoing(self.rules.start(point, self._passes), wide=wide)
        self._update(state, state.run)
        self.state = state
        self._mark(state)
        return state

    def _loop(self, state: Ongoing) -> Code:
        """The code that ends the run, or `RUNNING` if the callback does."""
        hosts, rules, observed, stop = self.precisions.first.hosts, self.rules, 0, False
        if state.moved:
            self._run_epoch(state)
        while True:
            run = state.run
            if observed < run.checks:
                shown = functools.partial(self.observe, state.records[-1], run.latest)
                stop, observed = any(hosts.share(shown)), run.checks
            trusted = self._is_trusted(run.latest)
            code = Code(int(rules.judge(run, trusted)))
            if stop and run.latest.finite and code.status is not Status.CONVERGED:
                return Code.RUNNING
            if code is not Code.RUNNING:
                return code
            if not trusted and rules.meets_tolerance(run):
                self._confirm(state)
            elif self._is_cold(run):
                self._warm_start(state)
            elif rules.is_test_due(run, self._passes):
                self._test(state)
            else:
                self._run_epoch(state)

    def _is_cold(self, run: Run) -> bool:
        """Whether Newton's method is about to begin, and samples should go first."""
        begins = run.checks == 1 and run.schedule.follow and not run.schedule.tested
        least = self.precisions.first.problem.source.least_stride
        return bool(
            begins and not run.schedule.settled and self.rules.costs.sample_strides(least)
        )

    def _warm_start(self, state: Ongoing) -> None:
        """Solves on samples, and checks their answer on all rows."""
        executor, costs, start = self.precisions.wide, self.rules.costs, state.run.best.x
        x, stride = start, costs.first_stride
        with self.precisions.budget.reserving(self._size):
            for answer in warm_start.answers(executor, costs, start):
                x, stride = answer
        point = state.run.best if x is start else executor.evaluate(x)
        self._update(
            state, self.rules.after_warm_start(state.run, point, stride, self._passes)
        )
        self._mark(state)

    def _run_epoch(self, state: Ongoing) -> None:
        """Steps up to the next check, and takes it."""
        stepper, budget = self.precisions.stepper(state.wide), self.precisions.budget
        checked, executor = state.run.checked, stepper.executor
        if state.iterate is None or (state.run.fresh and not state.moved):
            first = stepper.start(checked.x)
        elif state.moved:
            first = state.iterate
        else:
            first = state.iterate._replace(params=executor.params(checked.x))
        # One pass is kept back, so that the last steps are checked too.
        allowance = max(0, int(budget.limit) - self._size - budget.spent)
        for iterate, examples in stepper.advance(
            first, checked, allowance, not state.moved
        ):
            if examples:
                budget.spend(examples)
                state.iterate, state.moved = iterate, True
                self._mark(state)
        if not (state.iterate and state.moved):
            raise OutOfPassesError
        if state.wide:  # The optimizer may hold more digits than the answer can.
            point = executor.evaluate(to_host(state.iterate.params))
        else:
            point = executor.check(state.iterate.params)
        eps = max(precision(executor.outline), self.precisions.layout.spacing.max())
        self._update(state, self.rules.after_epoch(state.run, point, self._passes, eps))
        state.moved = False
        self._mark(state)

    def _confirm(self, state: Ongoing) -> None:
        """Checks on the data as given a point that meets the tolerance in 32 bits."""
        exact = self.precisions.exact(state.run.latest)
        self._update(state, state.run.note(exact, self._passes))
        if not self.rules.meets_tolerance(state.run):
            self._promote(state, exact)
        self._mark(state)

    def _test(self, state: Ongoing) -> None:
        """Runs the stopping test in float64."""
        precisions, rules, run = self.precisions, self.rules, state.run
        known, leads = rules.point_to_test(run), rules.policy.leads
        point = precisions.exact(known)
        point = point if point.finite else known  # It may be on the edge of the domain.
        smooth = bool(run.schedule.tested and run.report.finding != Finding.KINK)
        matrix = smooth and rules.costs.needs_matrix(self._passes)
        try:
            reached, report = rules.test(run, precisions.wide, point, matrix)
        except OutOfPassesError:
            self._keep_lowest(state)
            raise
        # A loss in 32 bits may only seem to be lower.
        if not leads and rules.policy.keeps(report) and rules.is_above_best(run, reached):
            run = run._replace(best=precisions.exact(run.best))
        self._update(state, rules.after_test(run, reached, report, self._passes))
        # Rounding in 32 bits has stopped the optimizer if it is as large as the gradient.
        blurred = host_norm(known.gradient - point.gradient) > host_norm(point.mapping) / 10
        stopped = point is not known and (blurred or state.run.schedule.motionless)
        if stopped and not state.wide and report.finding == Finding.GAIN:
            self._promote(state, reached if leads else point)
        self._mark(state)

    def _keep_lowest(self, state: Ongoing) -> None:
        """Adds the best point of a test that was cut short."""
        lowest = self.precisions.wide.lowest
        if self.rules.policy.leads and lowest and lowest.loss < state.run.best.loss:
            self._update(state, state.run.note(lowest, self._passes))
            self._mark(state)
            shown = functools.partial(self.observe, state.records[-1], lowest)
            self.precisions.first.hosts.share(shown)

    def _promote(self, state: Ongoing, exact: Point) -> None:
        """Has the optimizer go on in float64, from the point `exact`."""
        run, best = state.run, self.precisions.exact(state.run.best)
        if state.iterate:
            state.iterate = self.precisions.stepper(True).adopt(state.iterate)
        state.wide = True
        state.run = run._replace(
            checked=exact, best=best, schedule=run.schedule.refreshed()
        )

    def _is_trusted(self, point: Point) -> bool:
        """Whether the figures of `point` are those of the data as given."""
        return bool(point.exact or not self.precisions.rounded)

    @property
    def _size(self) -> int:
        return self.precisions.first.size

    @property
    def _passes(self) -> np.float64:
        return np.float64(self.precisions.budget.spent / self._size)

    def _update(self, state: Ongoing, run: Run) -> None:
        state.run, point = run, run.latest
        if run.checks > len(state.records):
            seconds = time.perf_counter() - self.began
            figures = float(point.loss), host_norm(point.mapping), point.aux
            state.records.append(Record(float(run.passes), seconds, *figures))

    def _mark(self, state: Ongoing) -> None:
        state.examples = self.precisions.budget.spent
        self.mark(state)
