"""A trust-region step: the model's best within a radius, tried on the objective itself.

Section and algorithm numbers are those of Nocedal and Wright's Numerical Optimization.
"""

from typing import NamedTuple

from adaspider_jax._control_flow import namespace, select, when, while_loop
from adaspider_jax.curvature import active_set
from adaspider_jax.curvature.criteria import GAP
from adaspider_jax.curvature.model import WILD, Model, divide, huge, norm, size_of_loss
from adaspider_jax.curvature.objective import Array, Objective, Point

# A step is kept if it gains the first part of what was predicted, and doubles the radius
# if it gains the second (algorithm 4.1).
POOR, GOOD = 0.25, 0.75
# The region is at most this many times narrower in one parameter than its curvature says.
_NARROWEST = 1e3
# Within the first radius, a parameter moves by at most its own size over this.
_RELATIVE = 0.3


class Trial(NamedTuple):
    """A step that has been tried.

    Attributes:
        point: Where it led.
        step: Its coefficients in the model's directions.
        predicted: The decrease that the model predicted.
        gain: The actual decrease: infinity if the loss has no lower bound, and otherwise
            minus infinity if the point is not finite.
        passes: The points tried so far, this one included.
    """

    point: Point
    step: Array
    predicted: Array
    gain: Array
    passes: Array

    @classmethod
    def none(cls, point: Point, model: Model) -> "Trial":
        """No step from `point`."""
        xp = namespace(point.x)
        return cls(point, xp.zeros_like(model.curvatures), *[xp.zeros_like(point.loss)] * 3)

    def after(self, earlier: "Trial") -> "Trial":
        """With the passes of an `earlier` trial added."""
        return self._replace(passes=self.passes + earlier.passes)

    @property
    def accepted(self) -> Array:
        """Whether it gained enough of what was predicted."""
        return self.gain > POOR * self.predicted


def shape(model: Model, origin: Point, last: Array) -> Array:
    """The weight of each parameter in the region's norm, given the `last` weights.

    A parameter whose curvature has faded is heading for a plateau. So, as in Moré (1978),
    the weights do not fall. One with little effect moves by a few times its size at most.
    """
    xp, size = namespace(last), size_of_loss(origin)
    relative = divide(_RELATIVE * size**0.5, abs(origin.x))
    return xp.clip(xp.maximum(last, relative), model.units, _NARROWEST * model.units)


def visit(
    objective: Objective, model: Model, origin: Point, move: Array, fraction: Array
) -> Point:
    """The point after `move`, which is about that `fraction` of a Newton step."""
    steps, pull = fraction * model.scale**2, origin.mapping - origin.gradient
    return objective.evaluate(objective.land(origin.x + move, pull, steps))


class Search:
    """Steps from one `origin` on one model. Each point tried costs a pass.

    Attributes:
        newton: The whole step.
        stopped: The parameters that it takes to a bound or a kink.
    """

    def __init__(self, objective: Objective, model: Model, origin: Point) -> None:
        self.objective, self.model, self.origin = objective, model, origin
        self._xp, self._slopes = namespace(origin.x), model.slopes(origin)
        self.newton, self.stopped, self._stops = active_set.newton(objective, model, origin)
        # Differences of losses below this have fewer than two digits.
        self._coarse = 100 * model.noise(origin, objective.rounding)
        decrement = model.decrement(origin)
        self._measurable = decrement > self._coarse
        # The prox that catches a kink also bends a step. Near the optimum of a curved
        # penalty no kink is left to catch, and the model has bent the step already.
        penalty = objective.curved & (origin.loss != origin.value)
        self._kinks = ~(penalty & (decrement <= GAP**0.5 * abs(origin.loss)))

    def _visit(self, move: Array, fraction: Array = 1.0) -> Point:
        return visit(self.objective, self.model, self.origin, move, fraction * self._kinks)

    def attempt(self, step: Array, predicted: Array | None = None) -> Trial:
        """Tries one step, whose gain is that of the model unless another is `predicted`."""
        xp, origin = self._xp, self.origin
        predicted = self.model.gain(origin, step) if predicted is None else predicted
        fraction = xp.minimum(1, divide(norm(step), norm(self.newton)))
        # What reaches a bound or a kink must do so exactly.
        along = self.stopped & (step @ self.newton > 0)
        move = xp.where(along, fraction * self._stops, self.model.directions @ step)
        point = self._visit(move, fraction)
        # Where losses are too coarse to compare, the trapezoid rule on the gradients tells.
        gain = origin.loss - point.loss
        blurred = ~self._measurable & (xp.maximum(abs(gain), predicted) <= self._coarse)
        gain = xp.where(
            blurred, (origin.x - point.x) @ (origin.mapping + point.mapping) / 2, gain
        )
        gain = xp.where(point.finite | (gain == xp.inf), gain, -xp.inf)
        return Trial(point, step, predicted, gain, xp.ones_like(gain))

    def descend(
        self, weights: Array, radius: Array, least: Array, size: Array, far: Array
    ) -> tuple[Trial, Array]:
        """Shrinks a step until it is accepted, or predicts no more than `least`.

        Args:
            weights: Of each parameter in the norm that `radius` bounds.
            radius: What the last step left, or infinity.
            least: A gain that is not worth having.
            size: The size of the loss, or of its changes.
            far: Whether a step may be lengthened beyond the model's.

        Returns:
            The last trial, and the next radius.
        """
        xp, model = self._xp, self.model
        weighted = weights[:, None] * model.directions

        def length(step: Array) -> Array:
            return norm(weighted @ step)

        def retry(last: Trial) -> Trial:
            # To the minimum of a parabola, within limits (section 3.5).
            slope = -self._slopes @ last.step
            shrink = xp.clip(divide(slope, 2 * (slope - last.gain)), 0.1, 0.5)
            shorter = xp.minimum(shrink * length(last.step), radius)
            tame = xp.minimum(shorter, size / norm(self._slopes))
            shorter = xp.where(last.predicted > WILD * size, tame, shorter)
            # A convex model is first believed all the way, as in a line search.
            first = xp.where(model.convex, xp.inf, radius)
            explosive, part = self._below_explosion(last)
            step = when(
                ~explosive,
                lambda: self._constrain(
                    weighted, xp.where(last.passes == 0, first, shorter)
                ),
                part * last.step,
            )
            return self._correct(self.attempt(step), weighted).after(last)

        def is_wanting(trial: Trial) -> Array:
            # Where the model is not convex, a step that it predicts poorly may have left
            # for another basin.
            enough = xp.where(model.convex, POOR, GOOD) * trial.predicted
            return (trial.passes == 0) | (
                ~(trial.gain > enough) & (trial.predicted > least)
            )

        # A radius that allows no gain worth having is out of date. Without one, a move of
        # √|f| changes the loss by about its own size.
        radius = xp.where(radius * norm(self._slopes) > 1000 * least, radius, xp.inf)
        radius = xp.where(
            model.convex | (radius < xp.inf), radius, size_of_loss(self.origin) ** 0.5
        )
        trial = while_loop(is_wanting, retry, Trial.none(self.origin, model))
        # Away from convexity a long step finds a plateau, unless the loss may have no end.
        bold = far & trial.accepted & (model.convex | (trial.point.loss < 0))
        trial = when(bold, lambda: self._extend(trial), trial)
        grown = length(trial.step) * xp.where(trial.gain > GOOD * trial.predicted, 2, 1)
        return trial, xp.where(trial.accepted, grown, xp.inf)

    def escape(self, least: Array) -> Trial:
        """Looks for a gain of more than `least` along negative curvature, either way.

        Directions that curve about as much as the most negative are taken together, which
        breaks the symmetry between all factors of a product in one step.
        """
        xp, curvatures = self._xp, self.model.curvatures
        way = xp.maximum(curvatures / curvatures.min(), 0) ** 8
        way = way / (-(curvatures * way) @ way / 2) ** 0.5

        def try_next(last: Trial) -> Trial:
            """Forwards, then backwards, and then both again at a tenth of the length."""
            back = last.passes % 2 == 1
            predicted = xp.where(back, last.predicted, last.predicted / 100)
            trial = self.attempt(xp.where(back, -1, 1) * predicted**0.5 * way)
            return trial._replace(predicted=predicted).after(last)

        def goes_on(last: Trial) -> Array:
            untried = (last.passes == 0) | (last.passes % 2 == 1)
            return ~(last.gain > least) & (untried | (last.predicted > 100 * least))

        first = Trial.none(self.origin, self.model)
        return while_loop(
            goes_on, try_next, first._replace(predicted=10 * size_of_loss(self.origin))
        )

    def _below_explosion(self, trial: Trial) -> tuple[Array, Array]:
        """Whether a convex loss has outgrown its model, and the part of the step to keep.

        Along the step, the curvature is taken to grow as exp(k·t), as that of a generalised
        self-concordant function may (Sun and Tran-Dinh, 2019). The trial's loss gives k.
        """
        xp, model, step = self._xp, self.model, trial.step
        slope, curvature = -self._slopes @ step, (model.curvatures * step) @ step
        excess = divide(slope + trial.point.loss - self.origin.loss, curvature)
        # This nearly solves (exp(k) - 1 - k) / k² = excess.
        k = xp.log(2 * xp.clip(excess, 1, 2.0 ** (2 * huge(excess))))
        k = k + 2 * xp.log(xp.maximum(k, 1))
        part = xp.minimum(xp.log1p(k * divide(slope, curvature)) / k, 0.5)
        # An overflow only bounds k from below, so each further one counts for more.
        part = part ** xp.where(excess == xp.inf, trial.passes, 1)
        return model.convex & (excess > 1) & (part > 0), part

    def _damped(self, metric: Array, damping: Array, slopes: Array) -> Array:
        """(|H| + damping·metric)⁻¹·slopes, on the directions that the model keeps."""
        xp, sizes = self._xp, abs(self.model.curvatures)
        kept = sizes > 0
        extra = damping * metric * (kept & kept[:, None])
        return xp.linalg.solve(xp.diag(xp.where(kept, sizes, 1)) + extra, slopes * kept)

    def _constrain(self, weighted: Array, radius: Array) -> Array:
        """The best step within `radius`, by Moré and Sorensen's algorithm 4.3."""

        def is_long(carry: tuple[Array, Array]) -> Array:
            return norm(weighted @ carry[1]) > 1.1 * radius

        def shorten() -> Array:
            metric = weighted.T @ weighted

            def improve(carry: tuple[Array, Array]) -> tuple[Array, Array]:
                damping, step = carry
                length = norm(weighted @ step)
                normal = metric @ (step / length)
                softness = normal @ self._damped(metric, damping, normal)
                damping = damping + (length / radius - 1) / softness
                return damping, -self._damped(metric, damping, self._slopes)

            return while_loop(is_long, improve, start)[1]

        start = (0 * self._coarse, self.newton)
        # A step that parameters have been stopped on keeps its direction.
        part = self._xp.where(
            is_long(start), divide(radius, norm(weighted @ self.newton)), 1
        )
        return when(is_long(start) & ~self.stopped.any(), shorten, part * self.newton)

    def _correct(self, trial: Trial, weighted: Array) -> Trial:
        """Bends a disappointing step back to the floor of a curved valley.

        These are second-order corrections (section 15.6). Levenberg's damping keeps each
        shorter than the step, and they go on while each halves the shortfall.
        """
        model, length = self.model, norm(weighted @ trial.step)
        expected = self._slopes + model.curvatures * trial.step

        def is_wanting(trial: Trial) -> Array:
            tame = trial.gain > -WILD * size_of_loss(self.origin)
            return tame & (trial.gain <= GOOD * trial.predicted)

        def bend(carry: tuple[Trial, Array]) -> tuple[Trial, Array]:
            last, _ = carry
            error = model.slopes(last.point) - expected
            change = -self._damped(weighted.T @ weighted, norm(error) / length, error)
            shortfall = last.predicted - last.gain

            def take() -> tuple[Trial, Array]:
                move = last.point.x - self.origin.x
                point = self._visit(move + model.directions @ change)
                bent = last._replace(point=point, gain=self.origin.loss - point.loss)
                better = point.finite & (bent.gain - last.gain > shortfall / 2)
                kept = select(better, bent, last)._replace(passes=last.passes + 1)
                return kept, better & is_wanting(bent)

            slight = norm(weighted @ change) < length / 2
            hopeful = slight & (-error @ change > shortfall / 2)
            return when(hopeful, take, (last, hopeful))

        start = trial, self._measurable & is_wanting(trial)
        return while_loop(lambda carry: carry[1], bend, start)[0]

    def _extend(self, trial: Trial) -> Trial:
        """Lengthens a step in the directions in which the loss still falls steeply.

        Newton's method crawls down an exponential at one unit a step. While the gain
        grows the factor does too, so that a loss with no lower bound soon overflows.
        """
        xp, model = self._xp, self.model
        steep = model.slopes(trial.point) * self._slopes > POOR * self._slopes**2

        def lengthen(carry: tuple[Trial, Array, Array]) -> tuple[Trial, Array, Array]:
            best, factor, _ = carry
            step = xp.where(steep, factor * best.step, best.step)
            point = self._visit(model.directions @ step)
            gain = self.origin.loss - point.loss
            gain = xp.where(point.finite | (gain == xp.inf), gain, -xp.inf)
            # Down a bounded tail, all further steps together gain a few times the first.
            endless = ~(xp.log2(abs(point.x).max()) < huge(point.x)) & (
                best.gain > 8 * trial.gain
            )
            longer = Trial(
                point, step, best.predicted, xp.where(endless, xp.inf, gain), best.passes
            )
            better = longer.gain > best.gain
            falling = (longer.gain < xp.inf) & (model.slopes(point) @ (steep * step) < 0)
            kept = select(better, longer, best)._replace(passes=best.passes + 1)
            # On a tail the factor stays 2, and the steps end before its slope is lost.
            more = longer.gain - best.gain
            factor = xp.where(more > trial.gain, 2 * factor, 2)
            return kept, factor, better & falling & (more > best.gain / 1000)

        promising = (
            (model.slopes(trial.point) @ trial.step < POOR * self._slopes @ trial.step)
            & self._measurable
            & ~self.stopped.any()
            & (trial.gain > GOOD * trial.predicted)
        )
        carry = (trial, 0 * self._coarse + 2, promising & (trial.gain < xp.inf))
        return while_loop(lambda carry: carry[2], lengthen, carry)[0]
