"""The user's loss, called on one example or averaged over a batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adaspider_jax._precision import full_precision
from adaspider_jax._promotion import users_rules
from adaspider_jax._trees import PyTree, widen
from adaspider_jax.data.source import Batch
from adaspider_jax.problem.sparsify import sparsified

_MISUSE = (TypeError, ValueError, IndexError)


class Evaluation(NamedTuple):
    """Means over some rows: of the loss, its gradient and its auxiliary output."""

    value: jax.Array
    grad: PyTree
    aux: PyTree = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss function with its extra arguments, which are the pytree's leaves.

    Attributes:
        check: Is shown the parameters at each use, and raises if the loss is unsound.
    """

    args: tuple[Any, ...]
    function: Callable[..., Any] = dataclasses.field(metadata={"static": True})
    has_aux: bool = dataclasses.field(default=False, metadata={"static": True})
    batched: bool = dataclasses.field(default=False, metadata={"static": True})
    check: Callable[..., None] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )

    def __call__(self, params: PyTree, example: PyTree) -> tuple[jax.Array, PyTree]:
        """The value and auxiliary output for one example, in float32 at least."""
        example = jax.tree.map(_widen_integers, example)
        if self.batched:
            example = jax.tree.map(lambda x: x[None], example)
        value, aux = self._output(params, example)
        return widen((self._scalar(value), aux))

    def on_batch(self, params: PyTree, rows: PyTree) -> jax.Array:
        """The value of a `batched` loss that is given several rows at once."""
        value, _ = self._output(params, jax.tree.map(jax.vmap(_widen_integers), rows))
        each = getattr(value, "shape", None) == (Batch(rows).size,)
        return self._scalar(value.mean() if each else value)

    def mean(self, params: PyTree, batch: Batch) -> tuple[jax.Array, PyTree]:
        """The weighted means of the value and the auxiliary output."""
        if self.check is not None:
            self.check(params)

        def average(outputs: jax.Array) -> jax.Array:
            if batch.weights is not None:
                outputs = (outputs.T * batch.weights.astype(outputs.dtype)).T
            return outputs.mean(axis=0)

        return jax.tree.map(average, self.each(params, batch.rows))

    def each(self, params: PyTree, rows: PyTree) -> tuple[jax.Array, PyTree]:
        """The value and the auxiliary output for each row."""
        return jax.vmap(functools.partial(sparsified, functools.partial(self, params)))(
            rows
        )

    @property
    def penalised(self) -> bool:
        """Whether a summand is known that is the same for every row."""
        return False

    @full_precision()  # A custom derivative is traced after the loss has returned.
    def evaluate(self, params: PyTree, batch: Batch) -> Evaluation:
        """Differentiates the mean: twice as fast as a gradient for each example."""
        (value, aux), grad = jax.value_and_grad(self.mean, has_aux=True)(params, batch)
        return Evaluation(value, grad, aux)

    def per_example_grad(self, params: PyTree, batch: Batch) -> PyTree:
        """Each row's weighted gradient, stacked along a new first axis."""

        def grad(row: Batch) -> PyTree:
            return self.evaluate(params, jax.tree.map(lambda x: x[None], row)).grad

        return jax.vmap(grad)(batch)

    def _output(self, params: PyTree, example: PyTree) -> tuple[Any, PyTree]:
        # A boolean column may be a number, where True + True must be 2, or a mask.
        numbers = jax.tree.map(lambda x: x.astype(float) if x.dtype == bool else x, example)
        try:
            output = self._call(params, numbers)
        except _MISUSE:
            if not any(x.dtype == bool for x in jax.tree.leaves(example)):
                raise
            output = self._call(params, example)
        if self.has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError("With has_aux=True the loss must return a pair: (value, aux).")
        return output if self.has_aux else (output, None)

    def _call(self, params: PyTree, example: PyTree) -> Any:
        params = jax.tree.map(_as_jax, params)
        args = jax.tree.map(lambda x: _widen_integers(_as_jax(x)), self.args)
        with full_precision(), users_rules():
            try:
                return self.function(params, example, *args)
            except _MISUSE as error:
                advice = " That is one row: if the loss takes a batch, pass batched=True."
                error.add_note(
                    "The loss is called as loss(params, example, *args), and example has "
                    f"shapes {jax.tree.map(jnp.shape, example)}."
                    + ("" if self.batched else advice)
                )
                raise

    def _scalar(self, value: Any) -> jax.Array:
        if value is None or isinstance(value, tuple | list | dict):
            raise TypeError(
                f"The loss must return a scalar, but returned {type(value).__name__}. "
                "Return one number, or (value, aux) with has_aux=True."
            )
        value = jnp.asarray(value)
        if self.batched and value.shape == (1,):
            value = value[0]
        if self.batched and value.shape:
            raise ValueError(
                "With batched=True the loss must return a scalar, or one number for each "
                f"row, but returned shape {value.shape}. Take its mean."
            )
        if value.shape:
            raise ValueError(
                f"The loss must return a scalar, but returned shape {value.shape}. It "
                "is called with one example, not a batch: reduce its output to one "
                "number, or pass batched=True if it was written for a batch."
            )
        if not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(
                f"The loss must return a real floating-point scalar, not {value.dtype}. "
                "A count or a comparison has no gradient: use a smooth loss."
            )
        return value


def _as_jax(leaf: Any) -> Any:
    """A traced index cannot read a NumPy array."""
    numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "mMOSU"
    return jnp.asarray(leaf) if numeric else leaf


def _widen_integers(leaf: Any) -> Any:
    """Arithmetic on small integers wraps round: -y is 255 for a uint8 label of 1."""
    if not (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.integer)):
        return leaf
    # A pair of uint32 words is a raw JAX key, and stays one.
    unsigned = leaf.dtype.kind == "u" and leaf.shape[-1:] != (2,)
    return leaf.astype(int) if leaf.dtype.itemsize < 4 or unsigned else leaf
