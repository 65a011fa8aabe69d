"""The score n·gᵀC⁻¹g: the squared distance to the optimum, in standard errors.

A sample of the rows gives a lower bound on C, and so an upper bound on the score. The
bound is loose, but a few more steps often cost less than more rows would.
"""

from typing import NamedTuple

from adaspider_jax._control_flow import namespace, while_loop
from adaspider_jax.curvature.criteria import DISTANCE
from adaspider_jax.curvature.model import Model, divide
from adaspider_jax.curvature.objective import Array, Objective, Point
from adaspider_jax.curvature.quasi_newton import QuasiNewton
from adaspider_jax.data.blocks import block_size

# The first sample has this many rows for each parameter.
_ROWS = 8
# A row's gradient may be wrong by this many roundings, if its terms cancel.
_ROUNDINGS = 100
# Rounding explains at most this part of the largest variance.
_QUIET = 1e-4


class _Bound(NamedTuple):
    """The bound for any gradient, with a weight on its slope along each axis."""

    axes: Array
    weights: Array

    def excess(self, point: Point) -> Array:
        """The bound over its limit."""
        # Half the distance leaves room for another estimate of the standard errors.
        return (point.mapping @ self.axes) ** 2 @ self.weights / (DISTANCE / 2) ** 2


class _State(NamedTuple):
    steps: QuasiNewton
    stride: Array
    close: Array
    done: Array


def close_in(
    objective: Objective,
    model: Model,
    steps: QuasiNewton,
    stride: Array,
    zero: Array,
    patience: Array,
) -> tuple[QuasiNewton, Array]:
    """`steps` and any further work, and whether they end within the promised distance.

    Args:
        objective: The problem.
        model: Has every direction.
        steps: Have led to a minimum of it.
        stride: That of its Hessian, to which the sample grows if it must.
        zero: A variance that is none.
        patience: About the passes that the Hessian has cost.
    """
    xp = namespace(steps.point.x)

    def attempt(state: _State) -> _State:
        last, steps = state.stride == stride, state.steps
        bound, share = _measure(objective, model, steps.point, state.stride, zero, last)
        enough = xp.nan_to_num(state.stride / (4 * bound.excess(steps.point)))
        following = xp.clip(enough, stride, xp.maximum(stride, state.stride // 4))
        if objective.samples:
            # The price of what would come next, for steps that gain as the model's do.
            rows = xp.where(last, 2 * stride * (stride > 1), (stride == 1) / following)
            limit = steps.passes + (patience - 1) * rows
            steps = steps.run(
                objective,
                model,
                limit,
                lambda now: (bound.excess(now.point) <= 1) | (now.passes + 1 > limit),
            )
        close = bound.excess(steps.point) <= 1
        steps = steps._replace(passes=steps.passes + share)
        return _State(steps, following.astype(state.stride.dtype), close, close | last)

    rows, no = max(_ROWS * len(model.curvatures), block_size()), xp.asarray(False)
    start = _State(steps, xp.maximum(stride, objective.size // rows), no, no)
    end = while_loop(lambda state: ~state.done, attempt, start)
    return end.steps, end.close


def _measure(
    objective: Objective,
    model: Model,
    point: Point,
    stride: Array,
    zero: Array,
    last: Array,
) -> tuple[_Bound, Array]:
    """The bound near `point`, and the share of the rows that it rests on.

    C is taken where the Newton step ends. Rows that are fitted exactly have no gradient
    there, however the answer is rounded, and so their directions drop out of the `last`
    sample. An earlier one may only have missed a direction, and assumes the worst of it.
    """
    xp, eps = namespace(point.x), objective.rounding.arithmetic
    basis = model.directions * model.softness**0.5
    optimum = point.x + model.directions @ model.newton(point)
    shift = point.mapping - point.gradient
    products, share = objective.outer_products(optimum, basis, shift, stride)
    variances, axes = xp.linalg.eigh(products)
    # Where the loss is flat, as softmax is along all biases, curvature and variance are
    # both mere rounding.
    blur = xp.minimum((_ROUNDINGS * eps) ** 2 * model.softness @ axes**2, _QUIET)
    least = xp.maximum(zero, (16 * eps + blur) * variances[-1])
    assumed = xp.where(variances > least, variances, xp.where(last, 0, least))
    weights = divide(objective.size / share, assumed)
    # Without any variance, there is nothing to assume.
    return _Bound(basis @ axes, xp.where(last | (least > 0), weights, xp.inf)), share
