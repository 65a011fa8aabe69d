"""Arithmetic on pytrees that Optax does not offer."""

import functools
from collections.abc import Iterator, MappingView
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

PyTree = Any


def is_stream(node: Any) -> bool:
    """Whether `node` is a generator or the like, which JAX warns of meeting in a pytree."""
    return _is_stream_type(type(node))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _is_stream_type(kind: type) -> bool:
    return issubclass(kind, Iterator | MappingView)


def is_traced(tree: PyTree) -> bool:
    """Whether the values of any leaf are hidden by a JAX transformation."""
    leaves = jax.tree.leaves(tree, is_leaf=is_stream)
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def is_staging() -> bool:
    """Whether operations are being recorded for a program, as under `jit`, and not run."""
    return is_traced(jax.device_put(np.int32(0)))


def home_of(tree: PyTree) -> jax.sharding.Sharding | None:
    """Where `tree` is committed to. Others must go there, or a program compiles again."""
    homes = (x.sharding for x in jax.tree.leaves(tree) if getattr(x, "committed", False))
    return next(homes, None)


def wide_dtype(tree: PyTree) -> np.dtype:
    """The widest type among the leaves, and float32 at least."""
    dtypes = (
        getattr(x, "dtype", None) or jnp.result_type(x) for x in jax.tree.leaves(tree)
    )
    return jax.dtypes.canonicalize_dtype(_widest(frozenset(dtypes)))


@functools.cache
def _widest(dtypes: frozenset[np.dtype]) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return functools.reduce(jnp.promote_types, dtypes, np.dtype(np.float32))


def count_entries(tree: PyTree) -> int:
    """Like `optax.tree.size`, but the leaves may be mere shapes."""
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def outline_of_rows(rows: PyTree, count: int, is_leaf: Any = None) -> PyTree:
    """The shapes and types of `count` rows like these."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype),
        rows,
        is_leaf=is_leaf,
    )


def precision(tree: PyTree) -> float:
    """The relative spacing of the coarsest leaf's numbers."""
    return max(float(jnp.finfo(jnp.result_type(x)).eps) for x in jax.tree.leaves(tree))


def widen(tree: PyTree) -> PyTree:
    """Each leaf in float32 at least."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, wide_dtype(leaf)), tree)


def wide_zeros(tree: PyTree) -> PyTree:
    """Zeros shaped like `tree`, in float32 at least."""
    return jax.tree.map(lambda leaf: jnp.zeros(jnp.shape(leaf), wide_dtype(leaf)), tree)


def copy(tree: PyTree) -> PyTree:
    """New buffers, so that `tree` and the copy can both be donated."""
    return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), tree)


def as_arrays(tree: PyTree) -> PyTree:
    """Python's numbers and NumPy's arrays as JAX's, in the types that JAX gives them."""
    return jax.tree.map(jnp.asarray, tree)


def squared_norm(tree: PyTree) -> jax.Array:
    """The sum of squares over all leaves, in float32 at least."""
    return jnp.asarray(optax.tree.norm(widen(tree), squared=True), wide_dtype(tree))


def all_finite(tree: PyTree) -> jax.Array:
    """Whether no leaf holds NaN or infinity."""

    def faults(leaf: jax.Array) -> jax.Array:
        # On a CPU, XLA makes three kernels of `all`, and one of a reduction of a pair.
        flags = [test(leaf).astype(jnp.int32) for test in (jnp.isnan, jnp.isinf)]
        nan, infinite = jax.lax.reduce(
            flags,
            [np.int32(0)] * 2,
            lambda first, second: list(map(jnp.bitwise_or, first, second)),
            range(jnp.ndim(leaf)),
        )
        return nan | infinite

    return jnp.equal(sum(map(faults, jax.tree.leaves(tree))), 0)


def ratio(numerator: Any, denominator: Any) -> jax.Array:
    """The quotient, or zero where the denominator is."""
    zero = denominator == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


def plain_array(leaf: Any) -> np.ndarray:
    """`leaf` on the host, and a JAX key as its words."""
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return np.asarray(leaf)


def to_host(tree: PyTree) -> np.ndarray:
    """All leaves as one float64 NumPy vector."""
    leaves = [np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)]
    return np.concatenate(leaves) if leaves[1:] else leaves[0]


def host_norm(vector: np.ndarray) -> float:
    """The Euclidean norm, scaled so that a tiny gradient does not square to zero."""
    largest = float(np.abs(vector).max(initial=0))
    if not 0 < largest < np.inf:
        return largest
    return largest * float(np.sqrt(np.square(vector / largest).sum()))


class RunningSum(NamedTuple):
    """Kahan's compensated sum of pytrees. A plain float32 sum of ones stops at 2**24.

    Attributes:
        total: The sum so far.
        excess: What rounding has added to it.
    """

    total: PyTree
    excess: PyTree

    @classmethod
    def zeros_like(cls, tree: PyTree) -> "RunningSum":
        """An empty sum of terms shaped like `tree`."""
        return cls(wide_zeros(tree), wide_zeros(tree))

    def add(self, term: PyTree) -> "RunningSum":
        """The sum with one more term."""
        term = optax.tree.sub(optax.tree.cast_like(term, self.total), self.excess)
        total = optax.tree.add(self.total, term)

        def excess(new: jax.Array, old: jax.Array, added: jax.Array) -> jax.Array:
            # An infinite sum must stay infinite, and inf - inf is NaN.
            return jnp.where(jnp.isfinite(new), (new - old) - added, 0)

        return RunningSum(total, jax.tree.map(excess, total, self.total, term))
