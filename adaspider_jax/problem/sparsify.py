"""Runs a function that was written for a dense row on a sparse one.

The function is traced on a dense row. Each equation that reads the row then runs on the
stored entries alone, with its other operands gathered to match. That is exact for every
operation under which a zero stays zero, and any other is refused.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adaspider_jax import _jaxprs
from adaspider_jax._compat import bind
from adaspider_jax._trees import PyTree
from adaspider_jax.data.sparse_rows import is_sparse_rows

_KEEP_ZERO = """
    abs asinh atan convert_element_type copy expm1 log1p neg sign sin sqrt square
    stop_gradient tanh
"""
_ADVICE = {
    "add sub": "Multiply first, as in x @ w - mean @ w for (x - mean) @ w.",
    "concatenate pad scatter": "Write x @ w[:-1] + w[-1] for an intercept, and "
    "x @ w + z @ v for further features.",
    "dynamic_slice gather slice split": "Slice the matrix beforehand, and pass a column "
    "that the loss reads alone as a dense array beside it.",
    "cond custom_jvp_call custom_vjp_call scan while": "Compute x @ w beforehand.",
}


class _Compressed(NamedTuple):
    """An array that is zero along its `axis` except at some `columns`."""

    columns: jax.Array
    values: jax.Array
    axis: int


def sparsified(function: Callable[[PyTree], PyTree], example: PyTree) -> PyTree:
    """`function(example)`, where some arrays of the example may be sparse."""
    parts, structure = jax.tree.flatten(example, is_leaf=is_sparse_rows)
    if not any(map(is_sparse_rows, parts)):
        return function(example)
    dense = jax.tree.unflatten(
        structure, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in parts]
    )
    closed, shapes = jax.make_jaxpr(lambda row: function(row), return_shape=True)(dense)
    results = _run(closed, list(map(_compress, parts)))
    if any(isinstance(result, _Compressed) for result in results):
        raise TypeError("The loss returns a sparse row. Return a product, such as x @ w.")
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _compress(part: Any) -> Any:
    if not is_sparse_rows(part):
        return part
    if part.width == 1:  # An axis of length 1 could not be told from the others.
        return part.values.sum(keepdims=True)
    return _Compressed(part.columns, part.values, 0)


def _run(trace: Any, inputs: list[Any]) -> list[Any]:
    consts = getattr(trace, "consts", ())
    return _jaxprs.replay(_jaxprs.opened(trace), consts, inputs, {}, _apply)


def _apply(equation: Any, operands: list[Any]) -> list[Any]:
    name, sparse = (
        equation.primitive.name,
        [x for x in operands if isinstance(x, _Compressed)],
    )
    if not sparse:
        return bind(equation, operands)
    # A rule for derivatives does not matter to a function of the data alone.
    if name in ("jit", "remat2") or (name.startswith("custom_") and len(operands) == 1):
        return _run(_jaxprs.bodies(equation)[0], operands)
    alike = all(x.columns is sparse[0].columns for x in sparse)
    rule = _contract if name == "dot_general" else _elementwise if operands[1:] else _unary
    if alike and (result := rule(equation, *operands)) is not None:
        return [result]
    advice = next((text for names, text in _ADVICE.items() if name in names.split()), "")
    raise TypeError(
        f"The loss applies {name!r} to a sparse row x, which would need all of its zeros. "
        "Use x in products: x @ w, w @ x or x @ W, after scaling it if you like. "
        + (advice or "Transform the matrix beforehand, or pass matrix.toarray().")
    )


def _unary(equation: Any, x: _Compressed) -> Any:
    name, params = equation.primitive.name, equation.params
    if name in _KEEP_ZERO.split() or (name == "integer_pow" and params["y"] > 0):
        return x._replace(values=bind(equation, [x.values])[0])
    if name == "transpose":
        order = params["permutation"]
        return _Compressed(x.columns, x.values.transpose(order), order.index(x.axis))
    if name in ("reduce_sum", "squeeze"):
        axes = params.get("axes", params.get("dimensions"))
        (values,) = bind(equation, [x.values])
        axis = x.axis - sum(other < x.axis for other in axes)
        return values if x.axis in axes else _Compressed(x.columns, values, axis)

    before, after = equation.invars[0].aval.shape, list(equation.outvars[0].aval.shape)
    if name == "broadcast_in_dim":
        axes = params["broadcast_dimensions"]
        after[axis := axes[x.axis]] = len(x.columns)
        return _Compressed(x.columns, jax.lax.broadcast_in_dim(x.values, after, axes), axis)
    if name == "reshape" and x.values.size == len(x.columns) and before[x.axis] in after:
        after[axis := after.index(before[x.axis])] = len(x.columns)
        return _Compressed(x.columns, x.values.reshape(after), axis)
    return None


def _elementwise(equation: Any, *operands: Any) -> Any:
    name, flags = equation.primitive.name, [isinstance(x, _Compressed) for x in operands]
    keeps_zero = (
        name == "mul"
        or (name == "div" and flags == [True, False])
        or (name in ("add", "max", "min", "sub") and all(flags))
    )
    x = operands[flags.index(True)]
    if not keeps_zero or (all(flags) and operands[1].axis != x.axis):
        return None
    (values,) = bind(equation, [_matching(other, x, x.axis) for other in operands])
    return x._replace(values=values)


def _contract(equation: Any, *operands: Any) -> Any:
    summed, _ = equation.params["dimension_numbers"]
    side = int(not isinstance(operands[0], _Compressed))
    x = operands[side]
    if x.axis not in summed[side]:
        return None
    axes = [own[summed[side].index(x.axis)] for own in summed]
    pairs = list(zip(operands, axes, strict=True))
    if any(isinstance(other, _Compressed) and other.axis != axis for other, axis in pairs):
        return None
    return bind(equation, [_matching(other, x, axis) for other, axis in pairs])[0]


def _matching(other: Any, x: _Compressed, axis: int) -> Any:
    """The entries of `other` along `axis` that meet the stored ones of `x`."""
    if isinstance(other, _Compressed):
        return other.values
    if jnp.ndim(other) == 0 or other.shape[axis] == 1:
        return other
    return jnp.take(other, x.columns, axis, mode="clip")
