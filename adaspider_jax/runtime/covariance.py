"""Standard errors of a fit."""

import contextlib
import functools
from typing import Any, Literal

import jax
import numpy as np

from adaspider_jax._compat import enable_x64, no_mesh
from adaspider_jax._programs import Program
from adaspider_jax._promotion import promoting
from adaspider_jax._trees import PyTree, is_staging, is_traced, outline_of_rows
from adaspider_jax.curvature import dense
from adaspider_jax.curvature.covariance import Scores, estimate
from adaspider_jax.curvature.objective import Point
from adaspider_jax.data import frames
from adaspider_jax.data.blocks import block_size
from adaspider_jax.data.pieces import piece_length
from adaspider_jax.data.source import Batch
from adaspider_jax.problem import parameters, second_order
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.problem.layout import Layout, unflatten
from adaspider_jax.runtime.estimate import Covariance
from adaspider_jax.runtime.executor import Executor
from adaspider_jax.runtime.precisions import Precisions

_scores = Program(second_order.scores)


@promoting
def covariance(
    problem: FiniteSum,
    params: PyTree,
    kind: Literal["sandwich", "hessian"] = "sandwich",
    clusters: Any = None,
) -> Covariance:
    """The covariance of the optimum `params`, and its standard errors.

    It works in float64, on the arrays or files that `problem` was made from. Only the
    ratios of any weights matter, as with sampling weights. No factor corrects for degrees
    of freedom.

    Args:
        problem: The objective.
        params: Its optimum, such as the `params` of a run that converged.
        kind: `"sandwich"` holds for any loss. `"hessian"` is the inverse information,
            and holds if the loss is the negative log-likelihood of a correct model.
        clusters: A label for each row. Rows that share one may be correlated.

    Raises:
        ValueError: If `params` is no optimum, a prox acts on it, or it has more than
            4,096 entries.

    Examples:
        >>> import adaspider_jax as asj
        >>> problem = asj.FiniteSum(lambda p, a: (p["mean"] - a) ** 2, [1, 3, 3, 5])
        >>> asj.covariance(problem, {"mean": 3.0})
        parameter  estimate  std. error   2.5 %  97.5 %
        mean              3    0.707107  1.6141  4.3859
        Sandwich estimate from 4 rows.
    """
    _require_valid(problem, params, kind, clusters)
    given, frozen = parameters.split(params)
    layout = Layout(given)
    if len(layout.start) > dense.LARGEST_MATRIX:
        raise ValueError(
            f"params has {len(layout.start):,} entries, and a covariance matrix can have "
            f"at most {dense.LARGEST_MATRIX:,} rows. Bootstrap the fit with asj.solve."
        )
    codes = None if clusters is None else _as_codes(clusters, problem)
    if problem.loss.check:
        problem.loss.check(*parameters.convert((given, frozen)))

    with contextlib.ExitStack() as stack:
        stack.enter_context(no_mesh())
        stack.enter_context(np.errstate(all="ignore"))
        method = None, 1, np.zeros(2, np.uint32)
        precisions = Precisions(problem, layout, frozen, method)
        executor = stack.enter_context(precisions).wide
        point = executor.evaluate(layout.start)
        _require_no_prox(executor, point)
        scores_at = functools.partial(_sum_scores, executor, codes)
        matrix, count = estimate(executor, point, scores_at, kind == "sandwich")

    wide = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, float), given)
    errors = jax.tree.map(lambda x: x[()], unflatten(np.diagonal(matrix) ** 0.5, wide))
    source = f"{count:,} rows" + (
        "" if codes is None else f" in {codes.max() + 1:,} clusters"
    )
    return Covariance(
        matrix,
        parameters.labelled(params, errors),
        parameters.names(parameters.labelled(params, given)),
        layout.start,
        f"{kind.capitalize()} estimate from {source}.",
    )


def _require_valid(problem: Any, params: PyTree, kind: Any, clusters: Any) -> None:
    if not isinstance(problem, FiniteSum):
        raise TypeError(
            f"problem must be a FiniteSum, not {type(problem).__name__}. Make one with "
            "asj.FiniteSum(loss, data)."
        )
    if hasattr(params, "converged") and hasattr(params, "params"):
        raise TypeError("params is a whole result. Pass its .params.")
    if is_staging() or is_traced((problem, params)):
        raise TypeError(
            "covariance cannot run under jit, vmap or grad. Call it outside, or work with "
            "problem.hessian(params)."
        )
    if kind not in ("sandwich", "hessian"):
        raise ValueError(f"kind must be 'sandwich' or 'hessian', not {kind!r}.")
    if kind == "hessian" and clusters is not None:
        raise ValueError("kind='hessian' takes rows to be independent. Leave kind out.")


def _as_codes(clusters: Any, problem: FiniteSum) -> np.ndarray:
    """A number from zero for each label."""
    if jax.process_count() > 1 and problem.source.mesh is not None:
        raise ValueError("clusters cannot span hosts. Call covariance on one host's mesh.")
    frames.require_same_order(data=problem.given, clusters=clusters)
    labels = frames.values(clusters) if frames.is_series(clusters) else np.asarray(clusters)
    if labels.shape != (problem.size,):
        raise ValueError(
            f"clusters has shape {labels.shape}. Pass one label for each row: "
            f"({problem.size},)."
        )
    try:
        kinds, codes = np.unique(labels, return_inverse=True)
        if (kinds != kinds).any():
            raise TypeError
    except TypeError as error:
        raise ValueError(
            "clusters has missing labels, or labels of several types. Give each row a "
            "label, and make them all numbers or all text."
        ) from error
    if len(kinds) < 2:
        raise ValueError("clusters has only one label. Standard errors need many clusters.")
    return codes


def _require_no_prox(executor: Executor, point: Point) -> None:
    pull = abs(point.mapping - point.gradient) > abs(point.gradient) / 2
    held = ~point.free | (pull & (abs(point.gradient * point.x) > 1e-6 * abs(point.loss)))
    if executor.regularized and (point.loss != point.value or held.any()):
        raise ValueError(
            "The prox is active at params, so the estimate is not normal and has no "
            "standard errors. Fit again without the prox, leaving out the parameters that "
            "it holds, or bootstrap the fit with asj.solve."
        )


def _sum_scores(
    executor: Executor, codes: np.ndarray | None, x: np.ndarray, basis: np.ndarray
) -> Scores:
    """Goes through the rows on the host, which can sum by cluster in any order."""
    products, total, count = np.zeros((len(x), len(x))), 0.0, 0.0
    sums = np.zeros((0 if codes is None else codes.max() + 1, len(x)))
    source, params = executor.problem.source, unflatten(x, executor.outline)
    with enable_x64(executor.x64):
        each = functools.partial(
            _scores, executor.prepared.problem.loss, params, basis, 0.0
        )
        for numbers, table in source.tables():
            stand_in = table.rows(table.heaviest, table.heaviest + 1)
            length = min(table.size, block_size())
            shapes = outline_of_rows(table.typed(stand_in), length)
            length = piece_length(each, Batch(shapes))
            for start, stop, rows, weights in table.runs(length, stand_in):
                # Only a file's weights are not scaled yet, and may square to infinity.
                weights = weights[: stop - start] / (
                    1 if source.converted else table.largest
                )
                found = np.asarray(each(Batch(table.typed(rows))), float)[: stop - start]
                scores = np.where(weights[:, None] > 0, found * weights[:, None], 0)
                products += scores.T @ scores
                total, count = total + weights.sum(), count + (weights > 0).sum()
                if codes is not None:
                    own = codes[numbers[start:stop]]
                    np.add.at(sums, own, scores[: len(own)])
        # As bytes, since JAX sends no float64 unless it is on.
        sent = np.append(products, [total, count]).view(np.uint8)
    whole = executor.hosts.gather(sent).view(float).sum(axis=0)
    total, count = whole[-2:]
    by_row = whole[:-2].reshape(products.shape) / total**2
    return Scores(by_row, by_row if codes is None else sums.T @ sums / total**2, int(count))
