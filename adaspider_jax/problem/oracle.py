"""What an optimizer may ask about one mini-batch."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from adaspider_jax._control_flow import any_lane, cond
from adaspider_jax._promotion import promoting
from adaspider_jax._trees import PyTree, as_arrays, wide_zeros, widen
from adaspider_jax.data.sampling import random_bits
from adaspider_jax.data.sharded import device_number
from adaspider_jax.data.source import Batch
from adaspider_jax.problem.loss import Evaluation, Loss
from adaspider_jax.problem.parameters import require_floating

if TYPE_CHECKING:
    from adaspider_jax.problem.finite_sum import FiniteSum


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Oracle:
    """One mini-batch at one point, as `FiniteSum.oracle` makes it.

    Attributes:
        params: The point.
        value: The mini-batch's mean loss there.
        grad: Its gradient.
        aux: The mini-batch's mean auxiliary output, if the loss has one.
    """

    problem: "FiniteSum"
    batch: Batch
    params: PyTree
    value: jax.Array
    grad: PyTree
    aux: PyTree
    # The full gradient that `minimize` took when the optimizer said one was due.
    exact: Evaluation | None = None
    # Whether `grad` has its first leaves still. A trip through `jit` makes others.
    original: bool = False

    @classmethod
    def at(cls, problem: "FiniteSum", params: PyTree, batch: Batch) -> "Oracle":
        """Evaluates `batch` at `params`."""
        require_floating(params)
        here = batch.mean(Partial(Loss.evaluate, problem.loss, params))
        return cls(problem, batch, params, here.value, here.grad, here.aux, original=True)

    @property
    def size(self) -> int:
        """The number of rows in the problem, n."""
        return self.problem.size

    @property
    def batch_size(self) -> int:
        """The number of rows in the mini-batch, b."""
        return self.batch.size

    @property
    def epoch_length(self) -> int:
        """The number of steps in an epoch, ⌈n/b⌉."""
        return -(-self.size // self.batch_size)

    @promoting
    def grad_difference(self, other: PyTree) -> PyTree:
        """`grad`, less the same mini-batch's gradient at `other`."""
        loss, point = self.problem.loss, _fill(other, self.params)
        there = self.batch.mean(Partial(_grad, loss, point))
        return mask_like(optax.tree.sub(widen(self.grad), widen(there)), other)

    @promoting
    def per_example_difference(self, other: PyTree) -> PyTree:
        """`grad_difference` for each example, stacked along a new first axis."""
        loss = self.problem.loss
        here, there = (
            widen(self.batch.each(Partial(Loss.per_example_grad, loss, point)))
            for point in (self.params, _fill(other, self.params))
        )
        return mask_like(optax.tree.sub(here, there), other)

    @promoting
    def probe(self, lengths: PyTree, step: Any) -> tuple[PyTree, PyTree]:
        """Each example's change of gradient across a random offset of its own.

        It costs two gradients for each example.

        Args:
            lengths: How far each parameter moves, either way from `params`.
            step: Each value gives other offsets.

        Returns:
            The signs of the offsets, and the changes, along a new first axis.
        """
        offsets = jax.tree.map(
            lambda length, x: jnp.broadcast_to(
                0 if _is_masked(length) else length, jnp.shape(x)
            ),
            lengths,
            self.params,
            is_leaf=_is_masked,
        )
        ask = Partial(_probe, self.problem.loss, self.params, offsets, step)
        signs, changes = self.batch.each(ask)
        return mask_like(signs, lengths), mask_like(changes, lengths)

    def full(self) -> tuple[jax.Array, PyTree]:
        """The whole objective's value and gradient at `params`."""
        return self.problem.value_and_grad(self.params)

    @promoting
    def full_if(self, due: jax.Array) -> tuple[jax.Array, PyTree]:
        """`full()` in float32 at least if a `Ledger` is `due`, else placeholders."""
        if self.exact is not None:
            return self.exact[:2]
        return cond(
            any_lane(due),
            lambda: self.problem.evaluate(self.params)[:2],
            lambda: wide_zeros((self.value, self.grad)),
        )

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        """Lists the children, for JAX."""
        here = (self.params, self.value, self.grad, self.aux)
        return (self.problem, self.batch, *here, self.exact), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any, ...]) -> "Oracle":
        """Rebuilds the oracle, for JAX."""
        return cls(*children)


def mask_like(tree: PyTree, model: PyTree) -> PyTree:
    """Hides the leaves of `tree` that `optax.masked` has hidden in `model`."""
    return jax.tree.map(
        lambda m, x: m if _is_masked(m) else x, model, tree, is_leaf=_is_masked
    )


def masked_loss(oracle: Oracle) -> Loss:
    """The loss of points in which `optax.masked` may have hidden some leaves."""
    return _MaskedLoss((oracle.problem.loss, oracle.params), _fill)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _MaskedLoss(Loss):
    def __call__(self, params: PyTree, example: PyTree) -> tuple[jax.Array, PyTree]:
        loss, whole = self.args
        return loss(self.function(params, whole), example)


def _fill(point: PyTree, whole: PyTree) -> PyTree:
    """Completes a point of which `optax.masked` has hidden some leaves."""
    return jax.tree.map(
        lambda x, own: own if _is_masked(x) else optax.tree.cast_like(x, own),
        as_arrays(point),
        as_arrays(whole),
        is_leaf=_is_masked,
    )


def _grad(loss: Loss, params: PyTree, batch: Batch) -> PyTree:
    return loss.evaluate(params, batch).grad


def _probe(
    loss: Loss, params: PyTree, lengths: PyTree, step: Any, batch: Batch
) -> tuple[PyTree, PyTree]:
    flat, unflatten = ravel_pytree(widen(params))
    bits = random_bits((device_number(),), step, batch.size * flat.size, stream=2)
    signs = jnp.where(bits >> 31, 1, -1).astype(flat.dtype).reshape(batch.size, -1)
    offsets = signs * ravel_pytree(lengths)[0].astype(flat.dtype)

    def grad(point: jax.Array, row: Batch) -> jax.Array:
        row = jax.tree.map(lambda x: x[None], row)
        grad = _grad(loss, optax.tree.cast_like(unflatten(point), as_arrays(params)), row)
        return ravel_pytree(widen(grad))[0]

    # A row that both sides shared would make many tiny matrix products, which are slow.
    twice = jax.tree.map(lambda x: jax.lax.broadcast(x, (2,)), batch)
    sides = jnp.array([1, -1], flat.dtype)[:, None, None]
    ahead, behind = jax.vmap(jax.vmap(grad))(flat + sides * offsets, twice)
    return jax.vmap(unflatten)(signs), jax.vmap(unflatten)(ahead - behind)


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)
