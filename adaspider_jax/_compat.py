"""Every test of a JAX version and every XLA option, each with the version that ends it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from adaspider_jax._control_flow import cond
from adaspider_jax._trees import PyTree

# From this many entries XLA hands an operation to a library, which a kernel cannot call.
_LARGE = 4096
# Inputs are copied, and a loop may read only a little of a large one.
_LARGEST_INPUT = 2**16
_CONTAINERS = "cond custom_jvp_call custom_vjp_call custom_vmap_call jit scan while"
_OPERATIONS = """
    abs add add_any and broadcast_in_dim cbrt clamp concatenate convert_element_type
    copy cos div dot_general dynamic_slice dynamic_update_slice eq erf erfc exp expm1 ge
    gt integer_pow iota is_finite le log log1p logistic lt max min mul ne neg not
    one_minus_square or pad platform_index pow reduce reduce_and reduce_max reduce_min
    reduce_or reduce_sum rem reshape rsqrt select_n shift_right_logical sign sin slice
    split sqrt square squeeze stack stop_gradient sub tanh transpose unstack xor
"""
_SIMPLE = frozenset(_OPERATIONS.split())
_TYPES = ("bool", "int8", "uint8", "int32", "uint32", "int64", "float32", "float64")


# Until JAX 0.8, this was `jax.experimental.enable_x64`.
enable_x64: Any = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64


def x64_enabled() -> bool:
    """Whether this thread has JAX's 64-bit types."""
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def no_mesh() -> Any:
    """A context without the user's mesh. Until JAX 0.8, `set_mesh` takes no `None`."""
    empty = jax.sharding.Mesh(np.empty((), object), ())
    return jax.set_mesh(empty if jax.__version_info__ < (0, 8) else None)


def quick_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`, for a program that takes longer to compile than to run. Until JAX 0.11.

    Before it, XLA still has its older code generator for CPUs. That takes two thirds of
    the time, and its code is as fast, but for a sixth more over a sparse loss.
    """
    if jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11):
        options["compiler_options"] = {"xla_cpu_use_fusion_emitters": False}
    return jax.jit(function, **options)


def detach_constants(closed: core.ClosedJaxpr) -> tuple[core.Jaxpr, list[Any]]:
    """A trace, and copies of its NumPy constants, with no hold on the originals.

    For as long as JAX's float32 copy of a float64 array lives, every trace gets that copy,
    even if the array has changed or 64 bits are on. In JAX 0.12 a trace holds them itself.
    """
    jaxpr: Any = closed.jaxpr
    consts = [x if isinstance(x, jax.Array) else np.array(x) for x in closed.consts]
    holds_them = closed.jaxpr is closed
    return (jaxpr.with_consts(consts) if holds_them else jaxpr), consts


def bind(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    """The results of one equation. Before JAX 0.10 its functions were passed apart."""
    params: Any = equation.primitive.get_bind_params(equation.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    with equation.ctx.manager:
        results = equation.primitive.bind(*functions, *operands, **params)
    return results if equation.primitive.multiple_results else [results]


def unfused(compute: Callable[[], jax.Array], like: jax.Array) -> jax.Array:
    """`compute()`, which XLA may not fuse into the operations that use it.

    JAX 0.10 fuses across an `optimization_barrier`, but not across a branch. The branch
    can go with the first release that keeps the barrier.
    """
    return cond(jax.lax.optimization_barrier(np.True_), compute, lambda: like)


def in_one_kernel(loop: Callable[[], PyTree]) -> PyTree:
    """Has XLA make one CPU kernel of a loop of small operations. For JAX 0.10 and 0.11.

    Otherwise it launches each operation by itself, which takes four times as long as the
    arithmetic of a step on one row. From JAX 0.12, XLA picks such loops out unasked.
    Before, it has to be told, and fails on a loop with anything but simple operations.

    `loop()` must never be batched or differentiated.
    """
    # With several devices, XLA may put communication anywhere.
    if not (0, 10) <= jax.__version_info__ < (0, 12) or jax.device_count() > 1:
        return loop()
    closed, shapes = jax.make_jaxpr(loop, return_shape=True)()

    def run(inputs: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(closed.jaxpr, inputs)

    def fused() -> list[Any]:
        # XLA aborts on a kernel that ignores an input, so each is an output as well.
        call = jax.jit(lambda inputs: (run(inputs), jax.lax.optimization_barrier(inputs)))
        # Metadata on a value goes to the operation that made it, which is the call.
        marked = set_xla_metadata(
            call(closed.consts), xla_cpu_small_call=True, inlineable=False
        )
        return jax.lax.optimization_barrier(marked)[0]

    plain = functools.partial(run, closed.consts)
    small = all(jnp.size(x) <= _LARGEST_INPUT for x in closed.consts)
    if small and _is_simple(closed.jaxpr):
        results = jax.lax.platform_dependent(cpu=fused, default=plain)
    else:
        results = plain()
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _is_simple(jaxpr: core.Jaxpr) -> bool:
    return all(
        all(map(_is_simple, core.jaxprs_in_params(equation.params)))
        and _is_simple_operation(equation)
        for equation in jaxpr.eqns
    )


def _is_simple_operation(equation: Any) -> bool:
    name = equation.primitive.name
    if name not in _SIMPLE:
        return name in _CONTAINERS.split()
    read = [] if name == "dynamic_slice" else equation.invars
    arrays = [variable.aval for variable in (*read, *equation.outvars)]
    if any(array.size >= _LARGE or array.dtype.name not in _TYPES for array in arrays):
        return False
    if name != "dot_general":
        return True
    # A product of two matrices goes to a library at any size.
    (summed, _), _ = equation.params["dimension_numbers"]
    left, right, _ = arrays
    length = math.prod(left.shape[axis] for axis in summed)
    return length in (1, left.size, right.size) and left.dtype == right.dtype
