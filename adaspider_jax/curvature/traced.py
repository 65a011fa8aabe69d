"""The objective inside compiled code."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from adaspider_jax._control_flow import when
from adaspider_jax._trees import PyTree, all_finite, is_staging, widen
from adaspider_jax.curvature.objective import Objective, Point, Rounding
from adaspider_jax.data.source import Batch, with_stand_ins
from adaspider_jax.problem import regularizers, second_order
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.problem.loss import Evaluation, Loss
from adaspider_jax.problem.oracle import mask_like


class TracedObjective(Objective):
    """A problem as a function of parameters with the structure and types of `params`.

    Unless it `samples`, every Hessian reads all rows.
    """

    def __init__(
        self, problem: FiniteSum, params: PyTree, rounding: Rounding, samples: bool = False
    ) -> None:
        self._problem, self._params, self.samples = problem, params, samples
        self._start, self._unflatten = ravel_pytree(widen(params))
        self.size, self.rounding = problem.size, rounding
        self.regularized = problem.prox is not None
        self.penalised = problem.loss.penalised
        self.curved = regularizers.is_curved(problem.prox)
        # A pass is traced once, however many places take one.
        self._pass = (
            jax.jit(self._over_rows, static_argnums=(0, 1))
            if is_staging()
            else self._over_rows
        )

    def evaluate(self, x: jax.Array) -> Point:
        """The objective at `x`, rounded to the types of the parameters."""
        params = self.params(x)
        return self.point(params, *self._mean(Loss.evaluate, None, params))

    def point(
        self, params: PyTree, value: jax.Array, grad: PyTree, aux: PyTree = None
    ) -> Point:
        """Adds any regularizers to the mean loss and its gradient at `params`."""
        prox, value = self._problem.prox, value.astype(self._start.dtype)
        grad = mask_like(grad, params)
        loss = (value + regularizers.value(prox, params)).astype(value.dtype)
        x, gradient = self.flatten(params), self.flatten(grad)
        if not self.regularized:
            return Point(x, value, loss, gradient, gradient, aux)
        mapping = self.flatten(regularizers.gradient_mapping(prox, params, grad))
        return Point(x, value, loss, gradient, mapping, aux)

    def evaluation(self, point: Point) -> Evaluation:
        """`point` as an optimizer takes a full gradient."""
        return Evaluation(point.value, self._unflatten(point.gradient))

    def land(self, target: jax.Array, pull: jax.Array, steps: jax.Array) -> jax.Array:
        """`target`, stopped by any bound or kink on the way."""
        if not self.regularized:
            return target
        trees = self.params(target), self._unflatten(pull), self._unflatten(steps)
        return self.flatten(regularizers.land(self._problem.prox, *trees))

    def hvp(self, x: jax.Array, vector: jax.Array) -> jax.Array:
        """The Hessian times `vector`."""
        product, _ = self._sampled(second_order.hvp, None, x, vector)
        return product + self._bend(x, vector[None])[0]

    def hvps(self, x: jax.Array, vectors: jax.Array, count: Any, stride: Any) -> Any:
        """`hvp` for the first `count` rows of `vectors`."""
        stride = stride if self.samples else None
        products, share = self._sampled(second_order.hvps, stride, x, vectors, count)
        return products + self._bend(x, vectors), share

    def penalty_hvps(self, x: jax.Array, vectors: jax.Array) -> jax.Array:
        """The Hessian of the penalty times each row of `vectors`."""
        return second_order.penalty_hvps(self._problem.loss, self.params(x), vectors)

    def are_rows_convex(self, x: jax.Array, vector: jax.Array, least: Any) -> jax.Array:
        """Whether each row's loss curves by at least `least` along `vector`."""
        return self._mean(second_order.concavity, None, self.params(x), vector, least) <= 0

    def outer_products(
        self, x: jax.Array, basis: Any, shift: Any, stride: Any
    ) -> tuple[jax.Array, jax.Array]:
        """The mean outer product of the rows' gradients."""
        return self._sampled(second_order.outer_products, stride, x, basis, shift)

    def params(self, x: jax.Array) -> PyTree:
        """`x` as the loss takes it."""
        return optax.tree.cast_like(self._unflatten(x), self._params)

    def flatten(self, tree: PyTree) -> jax.Array:
        """A pytree like the parameters as a vector."""
        return ravel_pytree(widen(tree))[0].astype(self._start.dtype)

    def _bend(self, x: jax.Array, vectors: jax.Array) -> jax.Array:
        if not self.curved:
            return jnp.zeros(1, x.dtype)
        return regularizers.hvps(self._problem.prox, self._unflatten(x), vectors)

    def _sampled(
        self, function: Any, stride: Any, x: jax.Array, *operands: Any
    ) -> tuple[jax.Array, jax.Array]:
        """The mean over every `stride`-th block, and their share of the total weight."""
        share = jnp.ones((), x.dtype)
        if stride is not None:
            part = self._problem.source.traced_mean(Partial(Batch.weight), stride)
            stride = jnp.where(part > 0, stride, 1)
            share = jnp.where(stride == 1, share, part.astype(x.dtype))
        mean = self._mean(function, stride, self.params(x), *operands).astype(x.dtype)
        return jnp.where(jnp.isfinite(mean), mean, 0) / share, share

    def _mean(self, function: Any, stride: Any, *operands: Any) -> PyTree:
        """Lanes that differ only in their weights share their rows, until one meets NaN."""
        plain = self._pass(function, False, stride, operands)
        if self._problem.source.masked:
            return plain
        return when(
            ~all_finite(plain), lambda: self._pass(function, True, stride, operands), plain
        )

    def _over_rows(
        self, function: Callable[..., PyTree], mask: bool, stride: Any, operands: Any
    ) -> PyTree:
        source, block_mean = (
            self._problem.source,
            Partial(function, self._problem.loss, *operands),
        )
        if mask:
            block_mean = Partial(with_stand_ins, block_mean)
        return (
            source.mean(block_mean)
            if stride is None
            else source.traced_mean(block_mean, stride)
        )
