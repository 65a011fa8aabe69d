"""Refuses a batch loss that is not the mean of its rows' own losses.

A `batched` loss is only ever called on batches of one row. If it couples its rows, as
batch normalisation does, that would quietly be another objective than the user's.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from adaspider_jax._cache_keys import Keyed
from adaspider_jax._programs import Program
from adaspider_jax._trees import PyTree, is_traced, widen
from adaspider_jax.data.source import DataSource
from adaspider_jax.data.sparse_rows import densified
from adaspider_jax.problem import parameters
from adaspider_jax.problem.loss import Loss
from adaspider_jax.problem.parameters import DISTANCES, moved

ROWS = 8
_TYPES = {"bf16[": jnp.bfloat16, "f16[": jnp.float16, "f32[": jnp.float32}

_GROWS = (
    "With batched=True the loss must return the mean over its rows, but it changes when "
    "the rows are repeated, as a sum does. Use .mean() in place of .sum(), and divide any "
    "penalty by the number of rows in the data to keep its strength. If the loss draws "
    "random numbers, put a key for each row in the data."
)
_COUPLED = (
    "The loss couples the rows of a batch: its value or gradient is not the mean of those "
    "of the rows alone, so it is not a finite sum. Batch normalisation in training does "
    "that: use layer normalisation, or fixed statistics. So do dividing by a count of "
    "labels or tokens (pass weights=), one random key for a whole batch (put one for each "
    "row in the data), and broadcasting shape (b, 1) against (b,)."
)

BatchLoss = Callable[[PyTree, PyTree, Any], jax.Array]


def require_separate_rows(
    loss: Loss, source: DataSource, free: PyTree, fixed: PyTree = None
) -> None:
    """Refuses a `batched` loss that is not the mean of its rows' own losses."""

    def on_batch(params: PyTree, rows: PyTree, args: Any) -> jax.Array:
        return dataclasses.replace(loss, args=args).on_batch(params, rows)

    if loss.batched:
        _require_mean(on_batch, jax.device_get(free), fixed, _sample(source), loss.args)


def _sample(source: DataSource) -> PyTree:
    # With weights, more are drawn, since a row that does not count cannot be used.
    count = min(source.size, ROWS * (ROWS if source.weighted else 1))
    data, weights = source.take(np.random.default_rng(0).choice(source.size, count, False))
    dropped = np.zeros(count) if weights is None else np.asarray(weights) == 0
    chosen = np.argsort(dropped, kind="stable")[:ROWS]

    def on_host(column: jax.Array) -> Any:
        if jnp.issubdtype(column.dtype, jax.dtypes.prng_key):
            words, impl = jax.random.key_data(column), jax.random.key_impl(column)
            return jax.random.wrap_key_data(on_host(words), impl=impl)
        return np.asarray(column)[chosen]

    return densified(jax.tree.map(on_host, data))


def _require_mean(
    loss: BatchLoss, start: PyTree, fixed: PyTree, rows: PyTree, args: Any
) -> None:
    traced = jax.tree.map(
        lambda x: x if parameters.is_array(x) or isinstance(x, float) else None, args
    )

    def value(free: PyTree, rows: PyTree, traced: Any) -> jax.Array:
        params = free if fixed is None else parameters.merge(free, fixed)
        return loss(params, rows, parameters.merge(traced, args))

    def both_ways(free: PyTree, rows: PyTree, traced: Any) -> Any:
        def evaluate(rows: PyTree) -> jax.Array:
            return ravel_pytree(widen(jax.value_and_grad(value)(free, rows, traced)))[0]

        return evaluate(rows), jax.vmap(evaluate)(jax.tree.map(lambda x: x[:, None], rows))

    closed = jax.make_jaxpr(both_ways)(start, rows, traced)
    if is_traced(closed.consts):  # The loss reads a value that is being traced.
        return
    # Known by its text, so that checking the same loss again compiles nothing.
    text = str(closed.jaxpr)
    trace = Keyed(text, closed.jaxpr)
    coarsest = next((t for name, t in _TYPES.items() if name in text), jnp.float64)
    eps, random = float(jnp.finfo(coarsest).eps), np.random.default_rng(0)

    def measure(point: PyTree, rows: PyTree) -> Any:
        return jax.device_get(_replay(trace, closed.consts, (point, rows, traced)))

    def differs(distance: float) -> bool:
        point = moved(start, distance, random)
        nudged = jax.tree.map(lambda x: _nudged(x, eps, random), (point, rows))
        together, alone = measure(point, rows)
        return _beyond_rounding(together, alone, measure(*nudged)[1], eps)

    # Rounding may tip one random point over a kink, but hardly two.
    if any(differs(distance) and differs(distance) for distance in DISTANCES):
        doubled = jax.tree.map(lambda x: x[np.arange(2 * len(x)) // 2], rows)
        point = moved(start, DISTANCES[1], random)
        once, twice = measure(point, rows)[0][0], jax.jit(value)(point, doubled, traced)
        grows = abs(float(twice) - once) > 0.05 * abs(once)
        raise ValueError(_GROWS if grows else _COUPLED)


def _evaluate(trace: Keyed, consts: Any, inputs: PyTree) -> Any:
    return jax.core.eval_jaxpr(trace.value, consts, *jax.tree.leaves(inputs))


_replay = Program(_evaluate, static=1)


def _nudged(leaf: Any, eps: float, random: np.random.Generator) -> Any:
    """`leaf` as rounding might have left it. Whole numbers may be labels, and stay."""
    if not jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf
    factors = 1 + 2 * eps * random.normal(size=leaf.shape)
    return np.where(leaf == np.floor(leaf), leaf, leaf * factors).astype(leaf.dtype)


def _beyond_rounding(
    together: np.ndarray, alone: np.ndarray, nudged: np.ndarray, eps: float
) -> bool:
    """Each array holds a value and then a gradient, the last two for each row."""
    if not (np.isfinite(together).all() and np.isfinite(alone).all()):
        return bool(np.isfinite(together).all())

    def sizes(array: np.ndarray) -> np.ndarray:
        parts = np.split(np.atleast_2d(array), [1], axis=1)
        return np.array([np.linalg.norm(part, axis=1).mean() for part in parts])

    alone = alone.astype(np.float64)
    mean = alone.mean(axis=0)
    # What all rows share, such as a penalty, is given less room than what they do not.
    room = eps**0.5 * sizes(alone - mean) + 8 * eps * sizes(alone)
    return bool((sizes(together - mean) > room + 8 * sizes(nudged - alone)).any())
