"""The covariance of an optimum, from the Hessian H and the outer products C of the scores.

The sandwich H⁻¹·C·H⁻¹ (Huber, 1967; White, 1980) holds for any loss. For the negative
log-likelihood of a correct model C is H/n, which leaves H⁻¹/n. All is worked out in a basis
in which H is the identity, so that correlated features cost no digits.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from adaspider_jax.curvature import criteria, dense, flat_directions
from adaspider_jax.curvature.model import null_curvature
from adaspider_jax.curvature.objective import Objective, Point

# A point may be this many standard errors from the optimum. It has about the same errors.
_FARTHEST = 0.25
# Along a direction in which the loss is flat, scores vary this much less than elsewhere.
_QUIET = 1e-3
_SOFT = 1e-6
_NO_OPTIMUM = (
    "params is not an optimum of the problem: {}. Pass the params of a run that converged "
    "on the same loss, data, args and weights."
)


class Scores(NamedTuple):
    """Sums of outer products of the rows' weighted gradients, whose weights sum to 1.

    Attributes:
        by_row: The sum over the rows.
        by_cluster: The sum over the clusters, each of which is summed first.
        rows: The rows with a positive weight.
    """

    by_row: np.ndarray
    by_cluster: np.ndarray
    rows: int


def estimate(
    objective: Objective,
    point: Point,
    scores_at: Callable[[np.ndarray, np.ndarray], Scores],
    sandwich: bool,
) -> tuple[np.ndarray, int]:
    """The covariance matrix at `point`, and the number of rows that count.

    `scores_at(x, basis)` gives the scores at `x` along the columns of `basis`.
    """
    if not point.finite:
        raise ValueError(_NO_OPTIMUM.format("the loss or its gradient is not finite there"))
    model = dense.measure(objective, point, 1)
    if model.linear:
        raise ValueError(
            "The loss has no curvature at params, as on a plateau or between the kinks of "
            "abs, max or relu, and so no standard errors. Smooth the loss, or bootstrap it."
        )
    curvatures, directions = model.curvatures, model.directions
    basis = directions * model.softness**0.5
    # Rows that are fitted exactly have no gradient here, however the point was rounded.
    optimum = point.x + directions @ model.newton(point)
    scores = scores_at(optimum, basis)
    variances = np.diagonal(scores.by_row)
    if not np.isfinite(scores.by_row).all():
        raise ValueError(_NO_OPTIMUM.format("a Newton step leaves the loss's domain"))

    start = point.loss + max(1, abs(point.loss))  # No start is known.
    limits = criteria.limits(objective, model, point, start)
    runaway = flat_directions.probe(objective, model, point, start, limits.zero).runaway
    slopes = (point.mapping @ basis) ** 2
    distance = (slopes / variances)[slopes > limits.near + limits.zero].sum() ** 0.5
    if not (distance <= _FARTHEST or runaway.all()):
        raise ValueError(_NO_OPTIMUM.format(f"it is {distance:.2g} standard errors away"))

    # Along a curved valley or a tail, the curvature vanishes with the gradient.
    flat = (variances <= _QUIET * variances.max()) & (curvatures != 0)
    flat &= scores.rows * variances.max() > limits.zero
    if flat.any():
        images, _ = objective.hvps(optimum, directions.T, len(directions), 1)
        fading = abs((images * directions.T).sum(axis=1) - curvatures) > abs(curvatures) / 2
        flat &= fading | (abs(curvatures) <= _SOFT)
    flat |= curvatures == 0
    if (curvatures[~flat] < 0).any():
        raise ValueError(_NO_OPTIMUM.format("it is a saddle point or a maximum"))

    kept = basis * ~flat
    middle = scores.by_cluster if sandwich else np.eye(len(kept)) / scores.rows
    matrix = kept @ middle @ kept.T
    matrix = (matrix + matrix.T) / 2

    # A parameter is undetermined if a flat direction moves it by more than rounding would.
    parts = np.linalg.norm(model.units[:, None] * directions * flat, axis=1)
    blur = max(null_curvature(objective.rounding) ** 0.25, abs(curvatures * flat).max())
    spread = np.linalg.norm(model.units[:, None] * kept, axis=1)
    undetermined = (
        (parts > np.minimum(blur * spread, 1e-2)) | (model.diagonal == 0) | runaway
    )
    matrix[undetermined | undetermined[:, None]] = np.nan
    np.fill_diagonal(matrix, np.where(undetermined, np.inf, np.diagonal(matrix).clip(0)))
    return matrix, scores.rows
