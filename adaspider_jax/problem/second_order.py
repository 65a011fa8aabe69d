"""Second derivatives of the loss over a batch, and products of its rows' gradients.

Vectors are flat, in the order of `ravel_pytree(params)`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from adaspider_jax._hardware import hardware
from adaspider_jax._jaxprs import nodes
from adaspider_jax._precision import full_precision
from adaspider_jax._trees import (
    PyTree,
    as_arrays,
    count_entries,
    outline_of_rows,
    precision,
    ratio,
    widen,
)
from adaspider_jax.data.source import Batch
from adaspider_jax.problem.loss import Loss

# Products are taken together while their intermediate values have at most so many entries.
_ENTRIES = 2**21
_MOST_TOGETHER = 128

Product = Callable[[jax.Array], jax.Array]


class _FlatLoss:
    """The mean loss of a batch near `params`, as a function of a flat vector."""

    def __init__(self, loss: Loss, params: PyTree, batch: Batch) -> None:
        self._loss, self._params, self._batch = loss, as_arrays(params), batch
        self.point, self._unflatten = ravel_pytree(widen(params))

    def value(self, point: jax.Array) -> jax.Array:
        params = optax.tree.cast_like(self._unflatten(point), self._params)
        return self._loss.mean(params, self._batch)[0]

    def each(self, point: jax.Array) -> jax.Array:
        params = optax.tree.cast_like(self._unflatten(point), self._params)
        return self._loss.each(params, self._batch.rows)[0]

    def products(self, count: int, exact: bool) -> Product:
        """The Hessian times `count` vectors, by the first method that the loss allows."""
        stack = jax.ShapeDtypeStruct((count, *self.point.shape), self.point.dtype)
        for method in (self._forward, self._reverse) if exact else ():
            try:
                # Some rules are found to be missing only when they are batched.
                products = jax.jit(jax.vmap(method))
                products.trace(stack)
            except (TypeError, ValueError, NotImplementedError):
                continue
            return products
        return jax.vmap(self._difference)

    def _forward(self, vector: jax.Array) -> jax.Array:
        return jax.jvp(jax.grad(self.value), (self.point,), (vector,))[1]

    def _reverse(self, vector: jax.Array) -> jax.Array:
        return jax.vjp(jax.grad(self.value), self.point)[1](vector)[0]

    def _difference(self, vector: jax.Array) -> jax.Array:
        """A central difference of gradients (Nocedal and Wright, section 8.1).

        The first length goes by the parameters' sizes. The second is shorter if the
        curvature says that the first was long in the loss's own units.
        """

        def across(length: jax.Array) -> jax.Array:
            sides = self.point + jnp.stack([length * vector, -length * vector])
            ahead, behind = jax.vmap(jax.grad(self.value))(sides)
            return ratio(ahead - behind, 2 * length)

        part = precision(self._params) ** (1 / 3)
        size = ratio(jnp.abs(vector) @ (jnp.abs(self.point) + 1), vector @ vector)
        curvature = jnp.abs(vector @ across(part * size))
        natural = jnp.sqrt(jnp.abs(self.value(self.point)) / curvature)
        return across(part * jnp.clip(jnp.nan_to_num(natural), part * size, size))


def hvp(
    loss: Loss, params: PyTree, vector: Any, batch: Batch, *, exact: bool = True
) -> jax.Array:
    """The Hessian times `vector`. Unless `exact`, it comes from a difference."""
    flat = _FlatLoss(loss, params, batch)
    return flat.products(1, exact)(jnp.asarray(vector, flat.point.dtype)[None])[0]


def hvps(
    loss: Loss,
    params: PyTree,
    vectors: Any,
    count: Any,
    batch: Batch,
    *,
    exact: bool = True,
) -> jax.Array:
    """`hvp` for at least the first `count` rows of `vectors`, and zeros for the rest."""
    flat = _FlatLoss(loss, params, batch)
    vectors = jnp.asarray(vectors, flat.point.dtype)
    entries = max(_ENTRIES, 2 * hardware().block_entries[0])
    room = entries // (batch.size * max(1, stored_per_row(loss, params, batch)))
    groups = -(-len(vectors) // min(max(room, 1), _MOST_TOGETHER))
    width = -(-len(vectors) // groups)
    products = flat.products(width, exact)
    if groups == 1:
        return products(vectors)

    def fill(group: Any, done: jax.Array) -> jax.Array:
        # Both slices move a last group that overhangs back alike.
        some = jax.lax.dynamic_slice_in_dim(vectors, group * width, width)
        return jax.lax.dynamic_update_slice_in_dim(done, products(some), group * width, 0)

    return jax.lax.fori_loop(0, -(-count // width), fill, jnp.zeros_like(vectors))


def penalty_hvps(loss: Loss, params: PyTree, vectors: Any) -> jax.Array:
    """The Hessian of the loss's `penalty` times each row of `vectors`."""
    penalty = Loss((loss,), lambda params, _, loss: loss.penalty(params))
    return hvps(penalty, params, vectors, len(vectors), Batch(jnp.zeros(1)))


def concavity(
    loss: Loss, params: PyTree, vector: Any, least: Any, batch: Batch
) -> jax.Array:
    """How far the rows' second derivatives along `vector` fall below `least`, on average.

    It is positive only beyond their rounding, and NaN if the loss has no forward mode.
    """
    flat = _FlatLoss(loss, params, batch)
    vector = jnp.asarray(vector, flat.point.dtype)

    def derivative(function: Product) -> Product:
        return lambda point: jax.jvp(function, (point,), (vector,))[1]

    rule = any(
        "bwd" in getattr(x, "params", ())
        for x in nodes(jax.make_jaxpr(flat.each)(flat.point))
    )
    curvatures = (
        jnp.full(batch.size, jnp.nan)
        if rule
        else derivative(derivative(flat.each))(flat.point)
    )
    short = jnp.maximum(least - curvatures, 0) - precision(params) ** (2 / 3) * abs(
        curvatures
    )
    return jnp.mean(
        short if batch.weights is None else short * batch.weights, dtype=vector.dtype
    )


@full_precision()
def scores(loss: Loss, params: PyTree, basis: Any, shift: Any, batch: Batch) -> jax.Array:
    """For each row, without its weight, basisᵀ·(its gradient + shift)."""
    gradients = loss.per_example_grad(params, Batch(batch.rows))
    return (jax.vmap(lambda tree: ravel_pytree(tree)[0])(gradients) + shift) @ basis


def outer_products(
    loss: Loss, params: PyTree, basis: Any, shift: Any, batch: Batch
) -> jax.Array:
    """The weighted mean outer product of the `scores`."""
    each = scores(loss, params, basis, shift, batch)
    weighted = each if batch.weights is None else each * batch.weights[:, None]
    return weighted.T @ each / batch.size


def stored_per_row(loss: Loss, params: PyTree, batch: Batch) -> int:
    """How many intermediate values a gradient keeps for each row, beyond the row itself."""

    def stored(count: int) -> int:
        rows = outline_of_rows(batch.rows, count)
        kept = jax.eval_shape(functools.partial(_pullback, loss), params, rows)
        return count_entries(kept) - count_entries(rows)

    return stored(3) - stored(2)


def _pullback(loss: Loss, params: PyTree, rows: PyTree) -> Any:
    return jax.vjp(lambda params: loss.mean(params, Batch(rows))[0], params)[1]
