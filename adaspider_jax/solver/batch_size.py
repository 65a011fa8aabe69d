"""The size of a mini-batch."""

import functools
import math
from typing import Any

import jax
from jax.extend import core

from adaspider_jax import _jaxprs
from adaspider_jax._arguments import require_count
from adaspider_jax._cache_keys import Keyed
from adaspider_jax._hardware import hardware
from adaspider_jax._trees import PyTree, count_entries, is_traced, outline_of_rows
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.problem.loss import Loss

# A step of autospider reads or writes about this many vectors of the parameters' size.
_VECTORS = 40
# In the time of one entry of those, a CPU does this many terms of a matrix product.
_PRODUCTS = 8
# With fewer mini-batches in the data, autospider has no inner loop.
_FEWEST_STEPS = 8
# With fewer than this, a run takes many more passes, which count against its budget.
_THRIFTY_STEPS = 32
# An entry that is gathered or scattered takes as long as this many.
_RANDOM_ACCESS = 4


def choose_batch_size(batch_size: int | None, size: int) -> int:
    """The user's choice up to n, or else ⌈√n⌉."""
    if is_traced(batch_size):
        raise TypeError(
            "batch_size sets the shapes of arrays, so it cannot be traced. Bind it with "
            "functools.partial, or give jit static_argnames='batch_size'."
        )
    require_count("batch_size", batch_size)
    return math.isqrt(size - 1) + 1 if batch_size is None else min(int(batch_size), size)


def balanced_batch_size(problem: FiniteSum, params: PyTree) -> int:
    """⌈√n⌉ or more, so that a step's two gradients take as long as the rest of it.

    `problem` is prepared, and takes parameters with the shapes of `params`.
    """
    source, overhead = problem.source, _VECTORS * count_entries(params)
    least = choose_batch_size(None, source.size)
    if 2 * least * source.row_entries >= overhead + hardware().launch:
        return least
    inputs = problem.loss, source.typical_row(), params
    key = jax.tree.structure(inputs), *((x.shape, x.dtype) for x in jax.tree.leaves(inputs))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
    work = max(_work_of_a_row(Keyed(key, shapes)), source.row_entries)
    return int(
        max(
            least,
            min(overhead / (2 * work), source.size // _FEWEST_STEPS),
            min(hardware().launch / (2 * work), source.size // _THRIFTY_STEPS),
        )
    )


@functools.lru_cache(maxsize=32)
def _work_of_a_row(inputs: Keyed) -> float:
    loss, example, params = inputs.value

    def work(count: int) -> float:
        trace = jax.make_jaxpr(Loss.evaluate)(loss, params, outline_of_rows(example, count))
        return sum(_work(x) for x in _jaxprs.nodes(trace) if isinstance(x, core.JaxprEqn))

    return work(3) - work(2)


def _work(equation: Any) -> float:
    """About how many entries of a plain vector could be written in the same time."""
    name, sizes = (
        equation.primitive.name,
        [getattr(x.aval, "size", 0) for x in equation.outvars],
    )
    if _jaxprs.bodies(equation):
        return 0
    if name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        shape = equation.invars[0].aval.shape
        return sizes[0] * math.prod(shape[axis] for axis in summed) / _PRODUCTS
    if name == "conv_general_dilated":
        channels = equation.params["dimension_numbers"].rhs_spec[0]
        kernel = equation.invars[1].aval
        return sizes[0] * kernel.size / kernel.shape[channels] / _PRODUCTS
    if name.startswith("scatter"):
        return _RANDOM_ACCESS * equation.invars[2].aval.size
    return sum(sizes) * (_RANDOM_ACCESS if name == "gather" else 1)
