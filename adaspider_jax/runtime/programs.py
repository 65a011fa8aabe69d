"""The compiled programs of `minimize`. Each can do any part of its job in one call."""

import functools
from typing import Any

import jax

from adaspider_jax._compat import quick_jit
from adaspider_jax._programs import FEW_ROWS, Program
from adaspider_jax._trees import PyTree
from adaspider_jax.problem import regularizers, second_order
from adaspider_jax.solver import iterate

start = Program(iterate.start, static=1)
penalty_hvps = Program(second_order.penalty_hvps)
land = Program(regularizers.land)
regularizer_hvps = Program(regularizers.hvps)


@Program
def regularize(
    prox: PyTree, params: PyTree, stored: PyTree, grad: PyTree
) -> tuple[Any, PyTree]:
    """The value of the regularizers, and the gradient mapping.

    `stored` is `params` in the types of the answer, to which any bounds are rounded.
    """
    return regularizers.value(prox, params), regularizers.gradient_mapping(
        prox, stored, grad
    )


def stepper(size: int) -> Any:
    """`take_steps`, compiled as suits a problem of `size` rows."""
    return _compiled_steps(size < FEW_ROWS)


@functools.cache
def _compiled_steps(quickly: bool) -> Any:
    return Program(iterate.take_steps, 2, quick_jit if quickly else jax.jit, size=2)
