"""A problem as compiled programs take it, and what its trace says about it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend import core

from adaspider_jax._cache_keys import Keyed, digest
from adaspider_jax._jaxprs import nodes
from adaspider_jax._trees import PyTree, count_entries, precision
from adaspider_jax.curvature.dense import LARGEST_MATRIX
from adaspider_jax.curvature.model import FLOAT64_EPS
from adaspider_jax.data.source import Batch
from adaspider_jax.estimators.ledger import Safeguarded, find
from adaspider_jax.optimizers.named import Named
from adaspider_jax.problem import regularizers
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.problem.second_order import stored_per_row
from adaspider_jax.problem.traced_loss import trace_loss
from adaspider_jax.solver.batch_size import balanced_batch_size, choose_batch_size
from adaspider_jax.solver.costs import CHEAP, Costs
from adaspider_jax.solver.step import take_step


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A problem whose functions have cache keys, and close over nothing.

    Attributes:
        problem: That problem.
        outline: The shapes and types in which it takes the trained parameters.
        trace: The trace of a row's gradient.
    """

    problem: FiniteSum
    outline: PyTree
    trace: core.Jaxpr

    @classmethod
    def of(
        cls,
        problem: FiniteSum,
        outline: PyTree,
        fixed: PyTree,
        pack: bool,
        in_float64: bool = False,
    ) -> "Prepared":
        """Traces `problem`. With `pack`, it takes one vector if its prox allows that."""
        data = problem.source.outline().data
        loss, trace = trace_loss(problem.loss, outline, fixed, data, in_float64)
        if pack and regularizers.ignores_structure(problem.prox):
            dtype = jax.tree.leaves(outline)[0].dtype
            outline = jax.ShapeDtypeStruct((count_entries(outline),), dtype)
        prox = regularizers.keyed(problem.prox, outline)
        source = problem.source.for_parameters(count_entries(outline))
        return cls(problem.replace(loss=loss, prox=prox, source=source), outline, trace)

    @property
    def arithmetic(self) -> float:
        """The precision in which the loss is computed."""
        return max(precision(self.outline), _coarsest_result(self.trace))

    def data_precision(self, finest: float = FLOAT64_EPS) -> float:
        """The precision in which the data is held, with that of floats at most `finest`."""
        columns = jax.tree.leaves(self.problem.source.outline().data)
        floats = [x for x in columns if jnp.issubdtype(x.dtype, jnp.floating)]
        return max(precision(floats), finest) if floats else FLOAT64_EPS

    @property
    def costs(self) -> Costs:
        """The sizes that decide between epochs and tests."""
        count = count_entries(self.outline)
        nonlinear = 2 * CHEAP < count <= LARGEST_MATRIX and self._is_nonlinear()
        return Costs(self.problem.size, count, _count_operations(self.trace), nonlinear)

    def batch_size(self, asked: int | None, optimizer: Any) -> int:
        """The user's choice. Only the published methods keep √n whatever a step costs."""
        if asked is None and (optimizer is None or self._is_safeguarded(optimizer)):
            asked = balanced_batch_size(self.problem, self.outline)
        return self.problem.source.fit(choose_batch_size(asked, self.problem.size))

    def keyed(self, optimizer: optax.GradientTransformation, batch_size: int) -> Keyed:
        """`optimizer` as it stands now, with any schedule that it reads."""
        if isinstance(optimizer, Named) and optimizer.recipe:
            return Keyed(optimizer.recipe, optimizer)

        def first_step(problem: FiniteSum, params: PyTree) -> Any:
            oracle = problem.sample(params, 0, batch_size)
            return take_step(optimizer, oracle, optimizer.init(params))

        local = self.problem.replace(source=self.problem.source.outline())
        closed, outputs = jax.make_jaxpr(first_step, return_shape=True)(local, self.outline)
        return Keyed(digest(closed) + str(jax.tree.structure(outputs)), optimizer)

    def _is_safeguarded(self, optimizer: optax.GradientTransformation) -> bool:
        return bool(find(Safeguarded, jax.eval_shape(optimizer.init, self.outline)))

    def _is_nonlinear(self) -> bool:
        problem, known = self.problem, _known_nonlinear(self.trace)
        if not known:
            rows = problem.source.outline().data
            stored = stored_per_row(problem.loss, self.outline, Batch(rows))
            known.append(stored > count_entries(rows) // problem.size)
        return known[0]


def may_pack(params: PyTree) -> bool:
    """Whether to join the parameters, since each array costs operations of its own."""
    leaves = jax.tree.leaves(params)
    return len(leaves) > 1 and len({leaf.dtype for leaf in leaves}) == 1


@functools.lru_cache(maxsize=32)
def _known_nonlinear(trace: core.Jaxpr) -> list[bool]:
    """Room for one answer, which takes two more traces to find."""
    return []


@functools.lru_cache(maxsize=32)
def _count_operations(trace: core.Jaxpr) -> int:
    return sum(isinstance(node, core.JaxprEqn) for node in nodes(trace))


@functools.lru_cache(maxsize=32)
def _coarsest_result(trace: core.Jaxpr) -> float:
    """The spacing of the coarsest type that the loss rounds a float64 to, or float64's."""

    def spacings(variables: Any) -> list[float]:
        arrays = (v.aval for v in variables if hasattr(v.aval, "dtype"))
        return [
            float(jnp.finfo(x.dtype).eps)
            for x in arrays
            if jnp.issubdtype(x.dtype, jnp.floating) and not x.weak_type
        ]

    results = (
        spacing
        for node in nodes(trace)
        if isinstance(node, core.JaxprEqn) and FLOAT64_EPS in spacings(node.invars)
        for spacing in spacings(node.outvars)
    )
    return max(results, default=FLOAT64_EPS)
