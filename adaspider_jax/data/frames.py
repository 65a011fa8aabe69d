"""Data frames and series of any library: pandas, polars, Arrow and the like."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from adaspider_jax._trees import PyTree, is_stream

_PLAIN = (np.ndarray, np.generic, jax.Array, int, float, list, tuple, str)


def is_frame(value: Any) -> bool:
    """Whether `value` is a table of named columns."""
    if isinstance(value, _PLAIN):
        return False
    from narwhals import dependencies  # It takes a tenth of a second to import.

    return dependencies.is_into_dataframe(value) or dependencies.is_polars_lazyframe(value)


def is_series(value: Any) -> bool:
    """Whether `value` is one column."""
    if isinstance(value, _PLAIN):
        return False
    from narwhals import dependencies

    return dependencies.is_into_series(value)


def columns(frame: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    """The name that errors give each column, and its values."""
    import narwhals as nw

    labels = None
    if nw.dependencies.is_pandas_like_dataframe(frame):  # Its labels may repeat.
        labels, frame = frame.columns, frame.set_axis(range(frame.shape[1]), axis=1)
    frame = nw.from_native(frame)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame, which has no rows yet. Call .collect().")
    labels = frame.columns if labels is None else labels
    for label, column in zip(labels, frame.iter_columns(), strict=True):
        yield f"{name}, column {label!r},", values(column)


def values(series: Any) -> np.ndarray:
    """A column as an array, in which a missing number is NaN."""
    import narwhals as nw

    series = nw.from_native(series, series_only=True)
    array = series.to_numpy()
    # NumPy has no decimals, and no booleans with gaps.
    if array.dtype == object and (series.dtype.is_numeric() or series.dtype == nw.Boolean):
        return series.cast(nw.Float64).to_numpy()
    return array


def require_same_order(**trees: PyTree) -> None:
    """Refuses pandas objects whose indexes hold the same labels in different orders."""
    indexes: dict[str, Any] = {}
    for name, tree in trees.items():
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_opaque):
            if hasattr(leaf, "iloc") and not any(map(leaf.index.equals, indexes.values())):
                indexes[name + jax.tree_util.keystr(path)] = leaf.index
    for (first, one), (second, other) in itertools.combinations(indexes.items(), 2):
        alike = len(one) == len(other) and one.nlevels == other.nlevels
        if alike and one.isin(other).all() and other.isin(one).all():
            raise ValueError(
                f"The indexes of {first} and {second} hold the same labels in another "
                "order, so it is unclear which rows belong together. To match them by "
                "label, reorder one, as y.loc[X.index] does. To match them by position, "
                "pass .to_numpy(), or call .reset_index(drop=True) on both."
            )


def _is_opaque(node: Any) -> bool:
    """Anything but a container that may hold frames, such as a long list of numbers."""
    if isinstance(node, list):
        return not any(hasattr(item, "iloc") for item in node[:64])
    return is_stream(node)
