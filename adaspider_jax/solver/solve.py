"""`minimize` as a pure function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from adaspider_jax._arguments import require_positive
from adaspider_jax._cache_keys import Keyed
from adaspider_jax._precision import full_precision
from adaspider_jax._programs import Program
from adaspider_jax._promotion import promoting
from adaspider_jax._trees import PyTree, as_arrays, precision, widen
from adaspider_jax.curvature.model import norm
from adaspider_jax.curvature.objective import Rounding
from adaspider_jax.data.dealing import mesh_of, with_auto_axes
from adaspider_jax.data.sampling import seed_words
from adaspider_jax.optimizers.autospider.method import autospider
from adaspider_jax.problem import integers, parameters
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.solver import implicit
from adaspider_jax.solver.costs import Costs
from adaspider_jax.solver.prepared import Prepared, may_pack
from adaspider_jax.solver.run import DEFAULT_MAX_PASSES, Rules
from adaspider_jax.solver.schedule import Policy
from adaspider_jax.solver.solution import Solution
from adaspider_jax.solver.status import Code
from adaspider_jax.solver.step import require_optimizer
from adaspider_jax.solver.traced_run import run_to_end


@promoting
def solve(
    loss: Callable[..., Any],
    params: PyTree,
    data: PyTree,
    *,
    args: tuple[Any, ...] = (),
    weights: Any = None,
    prox: PyTree = None,
    has_aux: bool = False,
    batched: bool = False,
    mesh: jax.sharding.Mesh | None = None,
    trainable: PyTree = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_passes: float | None = None,
    seed: Any = 0,
) -> Solution:
    """[`minimize`][adaspider_jax.minimize] as a pure function, with the same arguments.

    It works under `jit`, `vmap`, `scan` and `jax.export`, in the types that JAX gives its
    inputs. The data must be in memory. It gives no warning, so read `converged`.

    The answer's `params`, `loss` and `aux` have derivatives of any order in the data,
    `args`, the weights, a prox's arguments, frozen parameters, and values that the loss
    closes over. They are implicit, and are NaN unless the run has reached an optimum.

    Examples:
        >>> import jax, adaspider_jax as asj
        >>> def shrunken_mean(strength):
        ...     loss = lambda x, a: (x - a) ** 2 + strength * x**2
        ...     return asj.solve(loss, 0.0, [1.0, 2.0, 9.0]).params
        >>> [round(float(x), 3) for x in jax.value_and_grad(shrunken_mean)(1.0)]
        [2.0, -1.0]
    """
    for name, limit in {"rtol": rtol, "atol": atol, "max_passes": max_passes}.items():
        require_positive(name, limit, or_zero=True)
    if optimizer is not None:
        require_optimizer(optimizer)
    given, frozen = parameters.split(params, trainable)
    free, fixed = parameters.convert((given, frozen))
    mesh = with_auto_axes(mesh_of(data) if mesh is None else mesh)
    options = {"weights": weights, "prox": prox, "has_aux": has_aux, "batched": batched}
    problem = FiniteSum(loss, data, args, mesh=mesh, **options)
    problem.source.require_in_memory()
    if problem.loss.check:
        problem.loss.check(free, fixed)

    outline = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), free)
    prepared = Prepared.of(problem, outline, fixed, optimizer is None and may_pack(free))
    start, unpack = free, lambda params: params
    if prepared.outline is not outline:
        start, unpack = ravel_pytree(free)

    size = prepared.batch_size(batch_size, optimizer)
    plan = _Plan(
        prepared.keyed(autospider() if optimizer is None else optimizer, size),
        size,
        optimizer is None,
        rtol is None and atol is None,
        prepared.costs,
        prepared.arithmetic,
        prepared.data_precision(),
    )
    limits = [0.0 if x is None else x for x in (rtol, atol)]
    limits.append(DEFAULT_MAX_PASSES if max_passes is None else max_passes)
    limits = [1.0 * limit for limit in limits]
    found = _solve(plan, prepared.problem, start, limits, seed_words(seed))
    return found._replace(params=parameters.merge(unpack(found.params), fixed))


class _Plan(NamedTuple):
    """All that the program depends on, beside the shapes of its inputs."""

    optimizer: Keyed
    batch_size: int
    default: bool
    final: bool
    costs: Costs
    arithmetic: float
    data_precision: float


@functools.partial(Program, static=1, size=12)
@full_precision()
def _solve(plan: _Plan, problem: FiniteSum, start: PyTree, limits: Any, seed: Any) -> Any:
    start = jax.tree.map(lambda x: x.astype(x.dtype), as_arrays(start))
    x, unflatten = ravel_pytree(widen(start))
    storage = np.array(precision(start), x.dtype)
    rounding = Rounding(plan.arithmetic, storage, plan.data_precision)
    state = None if plan.default else jax.eval_shape(plan.optimizer.value.init, start)
    rtol, atol, budget = (jax.lax.stop_gradient(jnp.asarray(v, x.dtype)) for v in limits)
    rules = Rules(
        Policy.of(state, plan.final), plan.costs, rtol, atol, budget, plan.arithmetic
    )

    constants = jax.lax.stop_gradient((problem, start))
    method = plan.optimizer, plan.batch_size, seed
    point, code, passes = run_to_end(rules, rounding, method, *constants)
    params = optax.tree.cast_like(unflatten(point.x), start)
    misread = integers.is_misread(constants[0].loss, params, constants[0].source)
    code = jnp.where(misread, Code.BAD_INTEGER.value, code).astype(jnp.int32)

    answer = jax.lax.stop_gradient((params, point.loss, point.aux))
    params, loss, aux = implicit.with_derivatives(
        problem, start, answer, code < Code.RUNAWAY, rounding
    )
    figures = jax.lax.stop_gradient((norm(point.mapping), passes))
    return Solution(params, code <= Code.RUNAWAY, code, loss, *figures, aux)
