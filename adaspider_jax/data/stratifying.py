"""Checks data with sparse matrices, and sorts its rows into strata by their length."""

from typing import Any

import jax
import numpy as np

from adaspider_jax._trees import PyTree, is_traced
from adaspider_jax.data import conversion, sparse
from adaspider_jax.data.arrays import Arrays, on_device
from adaspider_jax.data.dealing import deal
from adaspider_jax.data.hosts import Hosts
from adaspider_jax.data.strata import Strata
from adaspider_jax.data.weights import Weights, as_weights

# Lengths that differ by less than this factor share a stratum.
_ALIKE = 1.1
# A stratum is compiled apart, so it must save this part of all entries, and this many.
_WORTHWHILE, _FEWEST_SAVED = 0.06, 2**15


def as_strata(data: PyTree, weights: Any, mesh: jax.sharding.Mesh | None) -> Strata:
    """The checked rows on the device, or on those of `mesh`."""
    if Hosts(mesh).several:
        raise ValueError(
            "Sparse matrices cannot be dealt over several hosts. Use one host's devices, "
            "or pass each row's columns and values as arrays, padded with zeros."
        )
    data = conversion.map_named(as_checked, data, "data")
    size = conversion.count_rows(data)
    weights = None if weights is None else as_weights(weights, size)
    masked = not is_traced(weights)
    if masked:
        kept = None if weights is None else weights.values > 0
        conversion.map_named(lambda x, name: _require_finite(x, name, kept), data, "data")

    matrices = list(filter(sparse.is_sparse, jax.tree.leaves(data)))
    lengths = sum((np.diff(x.indptr) for x in matrices), np.zeros(size, int))
    groups = _groups(lengths, sum(x.shape[1] for x in matrices))
    strata = [
        on_device(Arrays(_select(data, rows), weights and weights.part(rows), masked))
        for rows in groups
    ]
    places = np.empty(size, np.int32)
    places[np.concatenate(groups)] = np.arange(size)
    counted = [_is_counted(weights, rows) if masked else None for rows in groups]
    return on_device(
        Strata(
            tuple(strata if mesh is None else (deal(rows, mesh) for rows in strata)),
            places,  # type: ignore[arg-type]
            tuple(counted),
        )
    )


def as_checked(leaf: Any, name: str) -> Any:
    """A dense or sparse array in the types that JAX keeps, with CSR for a matrix."""
    if not sparse.is_sparse(leaf):
        return conversion.as_array(leaf[:] if conversion.is_stored(leaf) else leaf, name)
    if is_traced(leaf):
        return sparse.from_traced(leaf, name)
    matrix = sparse.as_csr(leaf, name)
    matrix.data = conversion.as_array(matrix.data, f"{name}.data")
    return matrix


def _require_finite(leaf: Any, name: str, kept: np.ndarray | None) -> None:
    if not sparse.is_sparse(leaf):
        conversion.require_finite(leaf, name, kept)
    elif (bad := np.flatnonzero(~np.isfinite(leaf.data))).size:
        faults = np.zeros(leaf.shape[0], leaf.dtype)
        faults[leaf.indptr.searchsorted(bad, "right") - 1] = leaf.data[bad]
        conversion.require_finite(faults, name, kept)


def _is_counted(weights: Weights | None, rows: np.ndarray) -> Any:
    return None if weights is None else weights.values[rows].any()


def _select(data: PyTree, rows: np.ndarray) -> PyTree:
    def select(leaf: Any) -> Any:
        return sparse.padded(leaf[rows]) if sparse.is_sparse(leaf) else leaf[rows]

    return jax.tree.map(select, data)


def _groups(lengths: np.ndarray, width: int) -> list[np.ndarray]:
    """The row numbers of each stratum, chosen by dynamic programming for the least work.

    A stratum costs its padded entries, and some passes over parameters of that `width`.
    """
    ranks = np.ceil(np.log1p(lengths) / np.log(_ALIKE)).astype(int)
    counts = np.bincount(ranks)
    present = np.flatnonzero(counts)
    longest, below = _ALIKE**present, np.append(0, counts[present].cumsum())
    overhead = max(_WORTHWHILE * lengths.sum(), _FEWEST_SAVED, width)
    costs, cuts = np.zeros(len(below)), [0] * len(below)
    for stop in range(1, len(below)):
        options = costs[:stop] + (below[stop] - below[:stop]) * longest[stop - 1] + overhead
        cuts[stop], costs[stop] = int(options.argmin()), options.min()
    groups, stop = list[np.ndarray](), len(present)
    while stop:
        inside = (ranks >= present[cuts[stop]]) & (ranks <= present[stop - 1])
        groups, stop = [np.flatnonzero(inside), *groups], cuts[stop]
    return groups
