"""The optimizer as it stands at a call of `minimize`, with a cache key."""

from typing import Any

import jax
import optax

from adaspider_jax._cache_keys import Keyed, digest
from adaspider_jax._trees import PyTree
from adaspider_jax.optimizers.named import Named
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.solver.step import take_step


def keyed_optimizer(
    optimizer: optax.GradientTransformation,
    problem: FiniteSum,
    params: PyTree,
    batch_size: int,
) -> Keyed:
    """`optimizer` as it stands now, with any schedule that it reads."""
    if isinstance(optimizer, Named) and optimizer.recipe:
        return Keyed(optimizer.recipe, optimizer)

    def first_step(problem: FiniteSum, params: PyTree) -> Any:
        oracle = problem.sample(params, 0, batch_size)
        return take_step(optimizer, oracle, optimizer.init(params))

    closed, outputs = jax.make_jaxpr(first_step, return_shape=True)(problem, params)
    return Keyed(digest(closed) + str(jax.tree.structure(outputs)), optimizer)
