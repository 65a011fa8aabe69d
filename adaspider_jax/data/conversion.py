"""Turns data, as users hold it, into checked arrays."""

import mmap
import numbers
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adaspider_jax._compat import enable_x64, x64_enabled
from adaspider_jax._trees import PyTree, is_stream, is_traced
from adaspider_jax.data import frames, memory, sparse
from adaspider_jax.data.sampling import MAX_ROWS

# Enough for Python's work on each column of a frame not to show. At a power of two, the
# columns would compete for the same places in a cache.
_ROWS_OF_A_COLUMN = 10_000
# What marks tensors, data frames and sparse matrices, which are in memory already.
_IN_MEMORY = ("__dlpack__", "__array_interface__", "to_numpy", "tocsr", "todense")
# JAX arrays never change, so a sweep over the same ones reads them for NaN only once.
_FINITE: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


class NeedsMoreBitsError(ValueError):
    """A number overflows or changes in the floating-point type that JAX would give it."""


def is_stored(leaf: Any) -> bool:
    """Whether `leaf` is an array that keeps its rows outside memory."""
    if isinstance(leaf, np.memmap):
        # A memmap's `astype` and `copy` give memmaps with no file behind them.
        while isinstance(leaf, np.ndarray):
            leaf = leaf.base
        return isinstance(leaf, mmap.mmap)
    if isinstance(leaf, jax.Array) or any(hasattr(type(leaf), name) for name in _IN_MEMORY):
        return False
    sliced = hasattr(leaf, "shape") and hasattr(leaf, "__getitem__")
    return sliced and not frames.is_frame(leaf)


def loses_digits(tree: PyTree) -> bool:
    """Whether float32 would round any array in `tree`."""

    def is_rounded(leaf: Any) -> bool:
        if frames.is_frame(leaf):
            return any(is_rounded(column) for _, column in frames.columns(leaf, ""))
        if frames.is_series(leaf):
            leaf = frames.values(leaf)
        if sparse.is_sparse(leaf):
            leaf = np.asarray(sparse.stored_values(leaf))
            leaf = leaf.astype(float) if leaf.dtype.kind in "iu" else leaf
        dtype = getattr(leaf, "dtype", None)
        if isinstance(leaf, jax.Array) and dtype != np.float64:
            return False
        if getattr(dtype, "kind", "f") != "f" or getattr(dtype, "itemsize", 8) < 8:
            return False
        if is_stored(leaf) or not getattr(leaf, "is_fully_addressable", True):
            return True  # It is not worth reading to find out.
        array = np.atleast_1d(leaf)
        if array.dtype.kind != "f":
            return False
        with np.errstate(over="ignore", invalid="ignore"):
            parts = (array[rows] for rows in memory.slices(array.shape))
            return any((x != x.astype(np.float32)).any() for x in parts)

    leaves = jax.tree.leaves(tree, is_leaf=is_one_array)
    arrays = (
        x for x in leaves if isinstance(x, list) or getattr(x, "shape", frames.is_series(x))
    )
    return any(map(is_rounded, arrays))


def is_one_array(node: Any) -> bool:
    """Whether `node` is meant as one array, though JAX would look inside it."""
    if not isinstance(node, list):
        return sparse.is_sparse(node) or is_stream(node)
    while isinstance(node, list | tuple) and node:
        node = node[0]
    return isinstance(node, numbers.Number | np.generic | str | list)


def map_named(function: Any, tree: PyTree, name: str) -> PyTree:
    """Maps `function(array, its_name)` over a tree, so that errors can name it."""
    return jax.tree.map_with_path(
        lambda path, leaf: function(leaf, name + jax.tree_util.keystr(path)),
        tree,
        is_leaf=is_one_array,
    )


def as_array(value: Any, name: str, *, copy: bool = False) -> Any:
    """`value` as a JAX or NumPy array of numbers, in a type that JAX keeps.

    With `copy`, a NumPy result is a new array that the device can take over.
    """
    if frames.is_frame(value):
        return _from_frame(value, name)
    array = as_numbers(value, name)
    if isinstance(array, jax.Array):
        return array
    if not (copy and array.ndim):
        return _narrow(array, name)
    return memory.assemble(
        array.shape, lambda rows: _narrow(array[rows], name, first_row=rows.start)
    )


def as_arguments(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """`args` with arrays for its frames, refused if JAX would change a number in it.

    Floats keep all of their bits, and whatever is not numeric stays as it is.
    """

    def check(path: Any, leaf: Any) -> Any:
        name = "args" + jax.tree_util.keystr(path)
        if frames.is_frame(leaf) or frames.is_series(leaf):
            as_array(leaf, name)
            with enable_x64(True):
                leaf = as_array(leaf, name)
        if isinstance(leaf, int | np.ndarray | np.generic):
            array = np.asarray(leaf)
            if array.dtype.kind in "iuf":
                _require_signed(_narrow(array, name), name, array.shape)
        return leaf

    return jax.tree.map_with_path(check, args)


def as_numbers(value: Any, name: str) -> Any:
    """`value` as a JAX or NumPy array of numbers, with all of its bits."""
    if isinstance(value, jax.Array):
        return value
    if sparse.is_sparse(value):
        raise TypeError(f"{name} is sparse, which only data may be. Call .todense().")
    if isinstance(value, Iterable) and not (
        hasattr(value, "__array__") or isinstance(value, Sequence | Mapping)
    ):
        raise TypeError(
            f"{name} is a generator or other iterable ({type(value).__name__}), but "
            "rows are read many times and in any order. Stack them into arrays."
        )
    if isinstance(value, Mapping):
        raise TypeError(
            f"{name} is a {type(value).__name__}, not an array. Pass the arrays that it "
            "holds, alone or in a plain dict."
        )
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries. Drop those rows or fill them.")
    if frames.is_series(value):
        value = frames.values(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} has rows of different lengths. Pad them to one length. A list of "
            "lists is one array: to pass several, put them in a tuple."
        ) from error
    if array.dtype.kind != "m" and (
        jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool
    ):
        return array
    if array.size == 0:
        return np.zeros(array.shape)
    raise TypeError(
        f"{name} holds text, dates or objects (dtype {array.dtype}), not numbers. "
        "Encode it, as pandas.get_dummies does, or convert it with .astype(float)."
    )


def _from_frame(frame: Any, name: str) -> np.ndarray:
    """Goes column by column, since a frame of mixed types converts to objects."""
    named = list(frames.columns(frame, name))
    if not named:
        raise ValueError(f"{name} has no columns. Select at least one.")
    names, columns = [n for n, _ in named], [as_numbers(c, n) for n, c in named]
    for label, column in zip(names, columns, strict=True):
        if column.ndim > 1:
            raise ValueError(f"{label} holds arrays. Pass it beside the frame, in a tuple.")
    kinds = {column.dtype.kind for column in columns}
    dtype: Any = bool if kinds == {"b"} else int
    if not kinds <= set("biu"):
        dtype = np.result_type(np.float32, *(column.dtype for column in columns))

    def read(rows: slice) -> np.ndarray:
        pairs = zip(columns, names, strict=True)
        return np.stack(
            [_narrow(c[rows], n, np.dtype(dtype), rows.start) for c, n in pairs]
        ).T

    return memory.assemble((len(columns[0]), len(columns)), read, _ROWS_OF_A_COLUMN)


def _narrow(
    array: np.ndarray, name: str, dtype: Any = None, first_row: int = 0
) -> np.ndarray:
    """Casts to what JAX holds. That may round a float, and must change nothing else."""
    dtype = (array.dtype if dtype is None else dtype).newbyteorder("=")
    if dtype.char in "gG":  # NumPy's long doubles.
        dtype = np.dtype(float if dtype.kind == "f" else complex)
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = array.astype(dtype)
        if array.dtype.kind in "iu":
            changed = (narrow.astype(array.dtype) != array) | ((narrow < 0) != (array < 0))
        else:
            changed = np.isinf(narrow)
            if changed.any():
                changed &= ~np.isinf(array)
    if changed.any():
        where = np.unravel_index(changed.argmax(), changed.shape)
        row = f" in row {first_row + where[0]}" if where else ""
        remedy = "Rescale or renumber it"
        if array.dtype.kind in "iu":
            remedy = "Renumber it if it is an id, or else convert it with .astype(float)"
        if not x64_enabled():
            remedy += ", or turn on 64 bits with jax.config.update('jax_enable_x64', True)"
        raise (NeedsMoreBitsError if narrow.dtype.kind == "f" else ValueError)(
            f"{name} holds {array[where]}{row}, which overflows or changes in "
            f"{np.dtype(dtype)}. {remedy}."
        )
    return narrow


def count_rows(data: PyTree, name: str = "data") -> int:
    """The length that all arrays of `data` share."""
    shapes = {
        name + jax.tree_util.keystr(path): leaf.shape
        for path, leaf in jax.tree.leaves_with_path(data)
    }
    for label, shape in shapes.items():
        if not shape:
            raise ValueError(
                f"{label} is a scalar, but every array needs a first axis of rows. "
                "Stack the examples into arrays, and pass constants in args=."
            )
    lengths = {shape[0] for shape in shapes.values()}
    if len(lengths) > 1:
        listing = ", ".join(f"{k} has {s[0]}" for k, s in list(shapes.items())[:8])
        raise ValueError(
            f"The arrays have different lengths: {listing} rows. Give each one row for "
            "each example along its first axis, and pass anything else in args=."
        )
    size = lengths.pop() if lengths else 0
    if size == 0:
        raise ValueError(f"{name} is empty: it has no rows. Pass at least one example.")
    if size > MAX_ROWS:
        raise ValueError(
            f"{name} has {size} rows, and only {MAX_ROWS} can be sampled fairly. "
            "Group several examples into each row."
        )
    return size


def require_finite(
    array: Any, name: str, counted: np.ndarray | None = None, first_row: int = 0
) -> None:
    """Refuses NaN and infinity in any row, or in those where `counted` is true.

    An unsigned integer that would turn negative is refused too.
    """
    if is_traced(array) or _FINITE.get(id(array)) is array:
        return
    _require_signed(array, name, array.shape[1:], first_row)
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return
    values = np.asarray(array)
    for rows in memory.slices(values.shape):
        finite = np.isfinite(values[rows])
        if finite.all():
            continue
        bad = ~finite.reshape(len(finite), -1).all(axis=1)
        if counted is not None:
            bad &= counted[rows]
        if bad.any():
            row = rows.start + int(bad.argmax())
            kind = "NaN" if np.isnan(values[row]).any() else "infinity"
            raise ValueError(
                f"{name} holds {kind} in row {first_row + row}, and must be finite. "
                "Drop such rows, fill them in, or give them a weight of zero."
            )
    if isinstance(array, jax.Array) and counted is None:
        _FINITE[id(array)] = array


def _require_signed(
    array: Any, name: str, seen: tuple[int, ...], first_row: int = 0
) -> None:
    """The loss gets unsigned integers as signed ones, unless a pair is a raw JAX key."""
    if array.dtype in (np.uint32, np.uint64) and seen[-1:] != (2,):
        _narrow(np.asarray(array), name, np.dtype(int), first_row)


def as_indices(indices: Any, size: int) -> Any:
    """Row numbers as a vector, refused if visibly out of range."""
    indices = jnp.asarray(indices) if is_traced(indices) else np.asarray(indices)
    if indices.ndim > 1 or indices.size == 0:
        raise ValueError(
            f"indices has shape {indices.shape}. Pass a vector of at least one row number."
        )
    if indices.dtype.kind not in "iu":
        raise TypeError(
            f"indices must be integers, not {indices.dtype}. For a boolean mask, pass "
            "np.flatnonzero(mask)."
        )
    if not is_traced(indices):
        outside = indices[(indices < 0) | (indices >= size)]
        if outside.size:
            raise ValueError(
                f"Index {outside[0]} is out of range for {size} rows. "
                f"Draw indices from 0 to {size - 1}."
            )
    return indices.reshape(-1)
