"""One problem in two precisions: JAX's own, which is fast, and float64, which is exact.

The second is made only when it is needed, by tracing the loss again with JAX's 64-bit
types switched on. That switch is local to a thread.
"""

import contextlib
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from adaspider_jax._jaxprs import nodes
from adaspider_jax._promotion import standard_rules
from adaspider_jax._trees import PyTree, count_entries, precision
from adaspider_jax.curvature.objective import Point, Rounding
from adaspider_jax.data.conversion import loses_digits
from adaspider_jax.data.hosts import Hosts
from adaspider_jax.data.source import Batch
from adaspider_jax.optimizers.autospider.method import autospider
from adaspider_jax.problem import parameters, regularizers
from adaspider_jax.problem.finite_sum import FiniteSum, as_source
from adaspider_jax.problem.layout import Layout
from adaspider_jax.problem.second_order import stored_per_row
from adaspider_jax.problem.traced_loss import trace_loss
from adaspider_jax.runtime.budget import Budget
from adaspider_jax.runtime.executor import Executor
from adaspider_jax.runtime.stepper import Stepper

_FLOAT64_EPS = float(np.finfo(np.float64).eps)
# Up to so many rows times parameters, a second set of programs costs more than float64.
_SMALL = 2**20


class Precisions:
    """Makes executors and steppers as they are needed. Use it in a `with` statement.

    Attributes:
        narrow: The executor in the types that JAX gives the user's arrays.
        rounded: Whether those types lose digits of what the user gave.
    """

    def __init__(
        self,
        problem: FiniteSum,
        rows: tuple[PyTree, Any],
        layout: Layout,
        fixed: PyTree,
        method: tuple[optax.GradientTransformation | None, int, np.ndarray],
    ) -> None:
        """`rows` is the data and the weights, and `method` the arguments of a `Stepper`."""
        self._problem, self._rows, self._fixed = problem, rows, fixed
        optimizer, batch_size, seed = method
        self._method = (autospider() if optimizer is None else optimizer, batch_size, seed)
        self.layout, self.budget = layout, Budget()
        hosts = Hosts(problem.source.mesh)
        self._rounded_data = any(hosts.share(lambda: loses_digits(rows[0])))
        self._steppers: dict[Executor, Stepper] = {}
        self._exits = contextlib.ExitStack()
        start = parameters.convert(layout.given)
        outline = jax.tree.map(lambda x: _outline(x, jax.typeof(x).dtype), start)
        # Each leaf costs operations of its own in every program. So where nothing but the
        # loss can see the structure, the programs take one vector.
        leaves = jax.tree.leaves(layout.given)
        self._packs = (
            optimizer is None
            and regularizers.ignores_structure(problem.prox)
            and len(leaves) > 1
            and len({leaf.dtype for leaf in leaves}) == 1
        )
        self.narrow, self._trace = self._executor(problem, outline, in_float64=False)
        self.narrow.exact = self.narrow.rounding.arithmetic == _FLOAT64_EPS
        others = (rows[1], fixed, problem.loss.args, layout.start)
        self.rounded = not self.narrow.x64 and (
            self._rounded_data or any(hosts.share(lambda: loses_digits(others)))
        )

    def __enter__(self) -> "Precisions":
        self._exits.enter_context(self.narrow.hosts.sharing_interrupts())
        self._exits.enter_context(self.narrow)
        return self

    def __exit__(self, *_: Any) -> None:
        self._exits.close()

    @property
    def starts_wide(self) -> bool:
        """Whether to use float64 throughout, since it is needed anyway and costs little."""
        row = count_entries(self._problem.source.outline().data) // self.narrow.size
        return (
            self.rounded and self.narrow.size * max(row, len(self.layout.start)) <= _SMALL
        )

    @functools.cached_property
    def wide(self) -> Executor:
        """The executor in float64, or `narrow` if the loss or the device allows no more."""
        if self.narrow.exact or not (wide := self._widen()):
            self.narrow.exact = True
            return self.narrow
        return self._exits.enter_context(wide)

    def exact(self, point: Point) -> Point:
        """`point` in the highest precision, for one more pass unless it is already."""
        if point.exact:
            return point
        if self.wide is self.narrow:
            return point._replace(exact=True)
        # A bound that was rounded to 32 bits lies a little way off the real one.
        with np.errstate(invalid="ignore"):
            outward = np.sign(np.nan_to_num(point.mapping - point.gradient)) * np.abs(
                point.x
            )
        margin = self.narrow.rounding.arithmetic * (self.layout.spacing == _FLOAT64_EPS)
        return self.wide.evaluate(self.wide.project(point.x + margin * outward))

    def is_nonlinear(self) -> bool:
        """Whether a gradient keeps more intermediate values for a row than the row has."""
        problem, known = self.narrow.problem, _known_nonlinear(self._trace)
        if not known:
            rows = problem.source.outline().data
            stored = stored_per_row(problem.loss, self.narrow.outline, Batch(rows))
            known.append(stored > count_entries(rows) // problem.size)
        return known[0]

    def stepper(self, wide: bool) -> Stepper:
        """The optimizer in one of the two precisions."""
        executor = self.wide if wide else self.narrow
        if executor not in self._steppers:
            stepper = Stepper(executor, *self._method)
            self._steppers[executor] = self._exits.enter_context(stepper)
        return self._steppers[executor]

    def _widen(self) -> Executor | None:
        problem, source = self._problem, self._problem.source
        if jax.default_backend() == "tpu":
            return None
        with jax.enable_x64(True):
            if not self.narrow.x64 and (
                self._rounded_data or source.weighted or not source.converted
            ):
                problem = problem.replace(
                    source=as_source(*self._rows, source.mesh, problem.readings)
                )
            outline = jax.tree.map(lambda x: _outline(x, np.float64), self.layout.given)
            try:
                with warnings.catch_warnings(action="ignore"), standard_rules():
                    wide, trace = self._executor(problem, outline, in_float64=True)
            except Exception:  # The loss is the user's, and may insist on its types.
                return None
        return wide if _same_function(self._trace, trace) else None

    def _executor(
        self, problem: FiniteSum, outline: PyTree, in_float64: bool
    ) -> tuple[Executor, core.Jaxpr]:
        data, fixed = problem.source.outline().data, parameters.convert(self._fixed)
        loss, trace = trace_loss(problem.loss, outline, fixed, data, in_float64)
        if self._packs:
            dtype = jax.tree.leaves(outline)[0].dtype
            outline = jax.ShapeDtypeStruct((count_entries(outline),), dtype)
        keyed = problem.replace(loss=loss, prox=regularizers.keyed(problem.prox, outline))
        floats = [x for x in jax.tree.leaves(data) if jnp.issubdtype(x.dtype, jnp.floating)]
        rounding = Rounding(
            arithmetic=max(precision(outline), _coarsest_result(trace)),
            storage=self.layout.spacing,
            data=precision(floats) if floats and not self._rounded_data else _FLOAT64_EPS,
        )
        return Executor(keyed, outline, self.layout, rounding, self.budget), trace


@functools.lru_cache(maxsize=32)
def _known_nonlinear(trace: core.Jaxpr) -> list[bool]:
    """Room for one answer, which takes two more traces to find."""
    return []


def _outline(leaf: Any, dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, dtype)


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
        if isinstance(node, core.JaxprEqn) and _FLOAT64_EPS in spacings(node.invars)
        for spacing in spacings(node.outvars)
    )
    return max(results, default=_FLOAT64_EPS)


@functools.lru_cache(maxsize=32)
def _same_function(narrow: core.Jaxpr, wide: core.Jaxpr) -> bool:
    """Whether two traces of a loss can differ only in their rounding.

    Random numbers of another width are other numbers, and a host callback declares its
    types whatever it is given.
    """

    def draws(trace: core.Jaxpr) -> list[Any]:
        return [
            x.params.get("bit_width") for x in equations(trace) if "bit_width" in x.params
        ]

    def equations(trace: core.Jaxpr) -> list[core.JaxprEqn]:
        return [node for node in nodes(trace) if isinstance(node, core.JaxprEqn)]

    calls_back = any("callback" in x.params and x.outvars for x in equations(wide))
    return not calls_back and draws(narrow) == draws(wide)
