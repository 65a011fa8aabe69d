"""The objective."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from adaspider_jax._arguments import require_count
from adaspider_jax._compat import x64_enabled
from adaspider_jax._control_flow import any_lane, cond
from adaspider_jax._promotion import promoting
from adaspider_jax._trees import PyTree, all_finite, as_arrays, is_traced, widen
from adaspider_jax.data import conversion, frames, sparse
from adaspider_jax.data.arrays import to_device
from adaspider_jax.data.conversion import is_stored
from adaspider_jax.data.dealing import as_shards, mesh_of
from adaspider_jax.data.sampling import seed_words
from adaspider_jax.data.source import Batch, DataSource, with_stand_ins
from adaspider_jax.data.sparse_rows import is_sparse_rows
from adaspider_jax.data.stratifying import as_checked, as_strata
from adaspider_jax.data.stream import Stream
from adaspider_jax.data.table import Readings, Table
from adaspider_jax.problem import regularizers, second_order
from adaspider_jax.problem.checks import PendingChecks
from adaspider_jax.problem.loss import Evaluation, Loss
from adaspider_jax.problem.oracle import Oracle
from adaspider_jax.problem.parameters import require_floating, unlabelled


@jax.tree_util.register_pytree_node_class
class FiniteSum:
    """The mean over the rows of `data` of `loss(params, example, *args)`.

    It is a pytree. Hand it to `jit` as an argument, or the data becomes a constant
    of the compiled program.

    Args:
        loss: Returns one scalar for one example, penalties included, and the same
            one each time it gets the same arguments.
        data: A pytree of arrays that share their first axis. NumPy arrays, data
            frames and series, sparse matrices, and nested lists each count as one array.
            If any is a `numpy.memmap`, an HDF5 or Zarr array or the like, the rows
            stay where they are, and the methods that read them work only outside `jit`.
        args: Further arguments of `loss`. They are traced, so that new values
            compile nothing.
        weights: One weight for each row. The mean is then weighted.
        prox: A non-smooth term from `adaspider_jax.prox`, or a pytree prefix of
            `params` that holds such terms and `None`.
        has_aux: Whether `loss` returns `(value, aux)`. `aux` is averaged too.
        batched: Whether `loss` takes a batch of rows and returns their mean.
        mesh: Deals the rows out over the devices of a `jax.sharding.Mesh`. Across
            hosts, each process passes its own rows.

    Examples:
        >>> import adaspider_jax as asj
        >>> problem = asj.FiniteSum(lambda x, a: (x - a) ** 2, [1.0, 3.0])
        >>> problem.size, float(problem.value(0.0)), float(problem.grad(0.0))
        (2, 5.0, -4.0)
    """

    @promoting
    def __init__(
        self,
        loss: Callable[..., Any],
        data: PyTree,
        args: tuple[Any, ...] = (),
        *,
        weights: Any = None,
        prox: PyTree = None,
        has_aux: bool = False,
        batched: bool = False,
        mesh: jax.sharding.Mesh | None = None,
    ) -> None:
        if not callable(loss):
            raise TypeError(
                f"loss must be a function of (params, example), not {type(loss).__name__}."
            )
        if not isinstance(args, tuple):
            raise TypeError("args must be a tuple. Write one argument as args=(value,).")
        regularizers.require_valid(prox)
        frames.require_same_order(data=data, weights=weights)
        # What the user gave, for work in float64. It does not pass through `jit`.
        self.given, self.narrowed = (data, weights), not x64_enabled()
        self.readings: Readings = {}
        self.source = as_source(data, weights, mesh, self.readings)
        unchecked = Loss(conversion.as_arguments(args), loss, has_aux, batched)
        self.loss = dataclasses.replace(
            unchecked, check=PendingChecks(unchecked, self.source)
        )
        self.prox = prox

    @property
    def size(self) -> int:
        """The number of rows, n."""
        return self.source.size

    @promoting
    def value(self, params: PyTree) -> jax.Array:
        """The mean loss over all rows, without any `prox` term."""
        return mean_of(self, _value, unlabelled(params))

    def grad(self, params: PyTree) -> PyTree:
        """The gradient of `value`."""
        return self.value_and_grad(params)[1]

    @promoting
    def value_and_grad(self, params: PyTree) -> tuple[jax.Array, PyTree]:
        """`value` and `grad` in one pass."""
        value, grad, _ = self.evaluate(params)
        return value, optax.tree.cast_like(grad, as_arrays(unlabelled(params)))

    @promoting
    def evaluate(self, params: PyTree) -> Evaluation:
        """`value`, `grad` and the mean `aux` in one pass, all in float32 at least."""
        require_floating(params := unlabelled(params))
        return mean_of(self, Loss.evaluate, params)

    @promoting
    def hvp(self, params: PyTree, vector: PyTree) -> PyTree:
        """The Hessian of `value` times `vector`, which is a pytree like `params`.

        It is exact wherever JAX can differentiate the loss twice, and otherwise comes
        from differences of gradients.

        Examples:
            >>> import adaspider_jax as asj
            >>> problem = asj.FiniteSum(lambda x, a: a * x**2, [1.0, 3.0])
            >>> float(problem.hvp(0.0, 10.0))
            40.0
        """
        require_floating(params := unlabelled(params))
        params, vector = as_arrays(params), unlabelled(vector)
        if jax.tree.map(jnp.shape, vector) != jax.tree.map(jnp.shape, params):
            raise ValueError(
                f"vector has shapes {jax.tree.map(jnp.shape, vector)}. Pass a pytree with "
                f"the structure and shapes of params, {jax.tree.map(jnp.shape, params)}."
            )
        flat = ravel_pytree(widen(vector))[0]
        product = mean_of(self, second_order.hvp, params, flat)
        return optax.tree.cast_like(ravel_pytree(widen(params))[1](product), params)

    @promoting
    def hessian(self, params: PyTree) -> jax.Array:
        """The Hessian of `value` as a matrix, in the order of `ravel_pytree(params)`.

        It is in float32 at least, and takes one pass over the rows.
        """
        require_floating(params := unlabelled(params))
        size = optax.tree.size(params)
        matrix = mean_of(self, second_order.hvps, as_arrays(params), jnp.eye(size), size)
        return (matrix + matrix.T) / 2

    @promoting
    def oracle(
        self, params: PyTree, indices: Any = None, *, batch: PyTree = None
    ) -> Oracle:
        """What an optimizer may ask about one mini-batch at `params`.

        Args:
            params: The current point.
            indices: Row numbers, drawn uniformly. One that is out of range is an
                error, or under `jit` makes the oracle's value and gradient NaN.
            batch: Instead of `indices`, the rows themselves, structured like `data`.
        """
        if (indices is None) == (batch is None):
            raise TypeError("Pass either indices or batch=, the rows themselves.")
        rows = self._take(indices) if batch is None else self._adopt(batch)
        return Oracle.at(self, params, rows)

    @promoting
    def sample(self, params: PyTree, key: Any, batch_size: int, step: Any = 0) -> Oracle:
        """The oracle of a mini-batch that the problem draws, as `run_epoch` does.

        Args:
            params: The current point.
            key: A JAX key or an integer.
            batch_size: How many rows to draw, with replacement and in proportion to
                any weights. From `size` up, every row is taken once. On a mesh it is
                rounded up to a multiple of the number of devices, and with sparse data to
                one row for each class of lengths.
            step: Each step gives another mini-batch from the same key.
        """
        require_count("batch_size", batch_size)
        return Oracle.at(self, params, self.source.draw(seed_words(key), step, batch_size))

    def replace(self, **parts: Any) -> "FiniteSum":
        """A copy with another `loss`, `source` or `prox`, which are not checked again."""
        other = copy.copy(self)
        vars(other).update(parts)
        return other

    def _take(self, indices: Any) -> Batch:
        indices = conversion.as_indices(indices, self.size)
        rows, weights = self.source.take(indices)
        if is_traced(indices):
            indices = indices.astype(int)
            inside = (indices >= 0) & (indices < self.size)
            weights = jnp.where(inside, 1.0 if weights is None else weights, jnp.nan)
        return Batch(rows, weights)

    def _adopt(self, batch: PyTree) -> Batch:
        if self.source.weighted:
            raise ValueError(
                "The weights of rows passed as batch= are not known. Pass indices, or "
                "let problem.sample draw the rows."
            )
        frames.require_same_order(batch=batch)
        batch = conversion.map_named(_as_rows, batch, "batch")
        leaves = jax.tree.leaves(batch, is_leaf=is_sparse_rows)
        columns, structure = jax.tree.flatten(self.source.outline().data)
        shapes, expected = ([x.shape[1:] for x in xs] for xs in (leaves, columns))
        if shapes != expected:
            raise ValueError(
                f"Each row of batch has shapes {shapes}, but each row of the data has "
                f"{expected}. Pass rows structured like the data, along a first axis."
            )
        batch = jax.tree.unflatten(structure, leaves)
        conversion.count_rows(batch, "batch")
        conversion.map_named(conversion.require_finite, batch, "batch")
        return Batch(jax.tree.map(jnp.asarray, batch))

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        """Lists the children, for JAX."""
        return (self.loss, self.source, self.prox), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any, ...]) -> "FiniteSum":
        """Rebuilds the problem without checks, since JAX passes placeholders too."""
        problem = object.__new__(cls)
        problem.loss, problem.source, problem.prox = children
        problem.given, problem.narrowed = (None, None), False
        return problem


def mean_of(
    problem: FiniteSum, function: Callable[..., PyTree], params: PyTree, *operands: Any
) -> PyTree:
    """The mean of `function(loss, params, *operands, batch)`, with true derivatives."""
    block_mean = Partial(function, problem.loss, params, *operands)
    if not problem.source.masked:
        block_mean = Partial(_unless_unsound, block_mean, problem.loss, params)
    return problem.source.for_parameters(optax.tree.size(params)).mean(block_mean)


def _unless_unsound(block_mean: Any, loss: Loss, params: PyTree, batch: Batch) -> PyTree:
    """A row of weight zero stays, for the derivative in its weight, unless it is NaN."""

    def is_sound(rows: PyTree) -> jax.Array:
        return all_finite(loss.evaluate(params, Batch(rows)))

    sound = cond(
        any_lane(~is_sound(batch.rows)),
        lambda: jax.vmap(is_sound)(jax.tree.map(lambda x: x[:, None], batch.rows)),
        lambda: jnp.ones(batch.size, bool),
    )
    return with_stand_ins(block_mean, batch, sound)


def _as_rows(leaf: Any, name: str) -> Any:
    rows = as_checked(leaf, name)
    return sparse.padded(rows) if sparse.is_sparse(leaf) and not is_traced(leaf) else rows


def _value(loss: Loss, params: PyTree, batch: Batch) -> jax.Array:
    return loss.mean(params, batch)[0]


def as_source(
    data: PyTree,
    weights: Any,
    mesh: jax.sharding.Mesh | None,
    readings: Readings | None = None,
) -> DataSource:
    """The checked rows: sparse, over a mesh, outside memory, or on one device.

    Rows outside memory must agree with any earlier `readings`.
    """
    mesh = mesh_of(data) if mesh is None else mesh
    leaves = jax.tree.leaves(data, is_leaf=conversion.is_one_array)
    if any(map(sparse.is_sparse, leaves)):
        return as_strata(data, weights[:] if is_stored(weights) else weights, mesh)
    if mesh is not None:
        return as_shards(data, weights, mesh, readings)
    if any(map(is_stored, leaves)):
        return Stream(Table(data, weights, readings))
    return to_device(data, weights[:] if is_stored(weights) else weights)
