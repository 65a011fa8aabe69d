"""The user's sparse matrices, from SciPy or JAX, on the host."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from adaspider_jax.data.memory import aligned_empty
from adaspider_jax.data.sparse_rows import SparseRows


def is_sparse(node: Any) -> bool:
    """Whether `node` is a sparse matrix."""
    return hasattr(type(node), "todense")


def stored_values(matrix: Any) -> Any:
    """The entries that `matrix` holds, in any order."""
    is_tabular = getattr(matrix, "format", None) in ("dok", "lil")
    return (matrix.tocoo() if is_tabular else matrix).data


def as_csr(matrix: Any, name: str) -> Any:
    """`matrix` as SciPy's rows of floats, sorted and without duplicates."""
    import scipy.sparse  # It is slow to import.

    if len(matrix.shape) != 2:
        raise ValueError(
            f"{name} is sparse with shape {matrix.shape}, and only a matrix may be. Call "
            ".todense(), or reshape it to one row for each example."
        )
    if matrix.shape[1] >= 2**31:
        raise ValueError(f"{name} has {matrix.shape[1]} columns. Drop the empty ones.")
    if hasattr(matrix, "indptr") and getattr(matrix, "format", "csr") == "csr":
        edges = np.asarray(matrix.indptr)
        values, places = (np.asarray(x)[: edges[-1]] for x in (matrix.data, matrix.indices))
        parts: tuple[Any, ...] = (places, edges)
    else:
        values, places = _entries(matrix, name)
        parts = (places,)
    # Duplicates are summed as floats, in which they cannot wrap round.
    if values.dtype not in (np.float32, np.float64, np.complex64, np.complex128):
        values = values.astype(np.float64 if values.dtype.kind in "iu" else np.float32)
    try:
        rows = scipy.sparse.csr_array((values, *parts), matrix.shape)
        rows.check_format()
    except ValueError as error:
        raise ValueError(f"{name} is not a valid sparse matrix: {error}.") from error
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def _entries(matrix: Any, name: str) -> tuple[np.ndarray, Any]:
    """The values, and their rows and columns."""
    if hasattr(matrix, "tocoo"):
        matrix = matrix.tocoo()
        return matrix.data, (matrix.row, matrix.col)
    if getattr(matrix, "n_dense", 1) or matrix.n_batch > 1:
        raise ValueError(f"{name} has another layout than BCOO.fromdense gives. Use that.")
    values, places = np.asarray(matrix.data), np.moveaxis(np.asarray(matrix.indices), -1, 0)
    rows = np.arange(matrix.shape[0])[:, None] if matrix.n_batch else places[0]
    values, rows, columns = np.broadcast_arrays(values, rows, places[-1])
    inside = (rows < matrix.shape[0]) & (columns < matrix.shape[1])  # The rest is padding.
    return values[inside], (rows[inside], columns[inside])


def padded(matrix: Any) -> SparseRows:
    """A result of `as_csr`, or some rows of one, padded to the longest."""
    counts, width = np.diff(matrix.indptr), matrix.shape[1]
    places = np.arange(max(1, counts.max()), dtype=counts.dtype)
    filled = places < counts[:, None]
    columns, values = (aligned_empty(filled.shape, t) for t in (np.int32, matrix.dtype))
    # Padding that all pointed at one column would queue up to add its zeros there.
    columns[:], values[:] = places, 0
    columns[filled], values[filled] = matrix.indices, matrix.data
    return SparseRows(columns, values, width)


def from_traced(matrix: Any, name: str) -> SparseRows:
    """A traced matrix, whose type has to say how long its rows are."""
    if hasattr(matrix, "indptr") or (matrix.n_batch, matrix.n_sparse, matrix.n_dense) != (
        1,
        1,
        0,
    ):
        raise TypeError(
            f"{name} is a sparse matrix that is being traced, so the lengths of its rows "
            "are not known. Let the function close over it, make a FiniteSum of it "
            "outside, or pass a BCOO with n_batch=1, whose rows are padded."
        )
    matrix = matrix.astype(jnp.result_type(matrix.dtype, float))
    if not matrix.unique_indices:
        matrix = matrix.sum_duplicates(matrix.nse, remove_zeros=False)
    columns, values = jnp.broadcast_arrays(matrix.indices[..., 0], matrix.data)
    inside = columns < matrix.shape[1]
    return SparseRows(columns * inside, jnp.where(inside, values, 0), matrix.shape[1])


def digests(matrix: Any) -> np.ndarray:
    """Two words that stand for each row of a result of `as_csr`. Checkpoints hold them."""
    bits = np.ascontiguousarray(matrix.data.real, np.float64).view(np.uint64)
    mixed = bits ^ (matrix.indices.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's finaliser.
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(factor)
    sums = np.append(np.uint64(0), (mixed * (matrix.data != 0)).cumsum())
    return np.diff(sums[matrix.indptr]).view(np.uint32).reshape(-1, 2)


class DenseSlices:
    """A result of `as_csr` as an array, of which a few rows may be read."""

    def __init__(self, matrix: Any) -> None:
        self._matrix, self.shape = matrix, matrix.shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._matrix[rows].toarray()
