"""More steps on a model that has been measured, at one pass each.

BFGS's update (Nocedal and Wright, section 6.1) teaches it what a sample of the rows has
missed, and how the curvature has changed since.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from adaspider_jax._control_flow import namespace, select, when, while_loop
from adaspider_jax.curvature.model import Model, divide
from adaspider_jax.curvature.objective import Array, Objective, Point
from adaspider_jax.curvature.trust_region import Search, Trial

# A step is slow if it leaves more than this part of the decrement.
_SLOW = 0.1


class QuasiNewton(NamedTuple):
    """Where the steps have led, and what they have shown.

    Attributes:
        point: The lowest point.
        inverse: The inverse Hessian, in a basis in which the model's is the identity.
        slow: How many steps were slow, or infinity once there is no hope.
        passes: The steps tried.
    """

    point: Point
    inverse: Array
    slow: Array
    passes: Array

    @classmethod
    def start(cls, model: Model, origin: Point, trial: Trial) -> "QuasiNewton":
        """The state after a `trial` from `origin`, whose own passes are not counted."""
        xp, zero = namespace(origin.x), 0 * origin.loss
        identity = xp.eye(len(model.curvatures), dtype=origin.x.dtype)
        return cls(origin, identity, zero, zero)._after(model, trial)

    def run(
        self,
        objective: Objective,
        model: Model,
        patience: Array,
        is_done: Callable[["QuasiNewton"], Array],
    ) -> "QuasiNewton":
        """Steps until it `is_done`, or more steps than `patience` have been slow."""
        xp, whiten = namespace(self.point.x), model.softness**0.5

        def advance(now: QuasiNewton) -> QuasiNewton:
            search = Search(objective, model, now.point)
            slopes = model.slopes(now.point) * whiten
            # Only the model's own step is known to stop at bounds and kinks.
            plain, image = search.stopped.any(), now.inverse @ slopes
            step = xp.where(plain, search.newton, -whiten * image)
            predicted = xp.where(plain, model.gain(now.point, step), slopes @ image / 2)
            after = now._after(model, search.attempt(step, predicted))
            return after._replace(passes=now.passes + 1)

        def goes_on(now: QuasiNewton) -> Array:
            return when(now.slow <= patience, lambda: ~is_done(now), np.False_)

        return while_loop(goes_on, advance, self)

    def _after(self, model: Model, trial: Trial) -> "QuasiNewton":
        xp, before, point = namespace(self.point.x), self.point, trial.point
        whiten = model.softness**0.5
        move = trial.step * abs(model.curvatures) ** 0.5
        change = (model.slopes(point) - model.slopes(before)) * whiten
        # Scaled to a product of 1. Without a positive one, the pair is left out.
        scale = divide(1, xp.maximum(move @ change, 0)) ** 0.5
        move, change = scale * move, scale * change
        image = self.inverse @ change
        half = move[:, None] * ((1 + change @ image) / 2 * move - image)
        inverse = select(point.finite, self.inverse + half + half.T, self.inverse)
        kept = trial.accepted & point.finite
        left = divide(model.decrement(point), model.decrement(before))
        # A step also goes wrong where a sample has missed a curvature, which is now known.
        hopeful = (kept & (left < 1)) | (point.finite & (model.share < 1) & (scale > 0))
        slow = xp.where(hopeful, self.slow + ~(kept & (left < _SLOW)), xp.inf)
        return QuasiNewton(select(kept, point, before), inverse, slow, self.passes)
