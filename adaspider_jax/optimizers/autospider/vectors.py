"""Products and sums of flat vectors, in few compiled kernels."""

import functools

import jax
import jax.numpy as jnp

from adaspider_jax._precision import relaxed_on_cpu
from adaspider_jax._trees import is_staging


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """A matrix product at full precision."""
    product = functools.partial(jnp.matmul, precision="highest")
    return relaxed_on_cpu(product, a, b) if is_staging() else product(a, b)


def totals(*terms: jax.Array) -> tuple[jax.Array, ...]:
    """The sum of each array along its first axis.

    XLA makes three kernels of one `sum` on a CPU, and one kernel of all these. Both the
    time to compile and the time of a step go by the number of kernels.
    """
    dtype = jnp.result_type(*terms)
    return tuple(
        jax.lax.reduce(
            [term.astype(dtype) for term in terms],
            [dtype.type(0) for _ in terms],
            lambda first, second: list(map(jnp.add, first, second)),
            dimensions=(0,),
        )
    )
