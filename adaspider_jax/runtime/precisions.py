"""One problem in two precisions: JAX's own, which is fast, and float64, which is exact.

The second is made only when it is needed, by tracing the loss again with JAX's 64-bit
types switched on. That switch is local to a thread.
"""

import contextlib
import functools
import warnings
from typing import Any

import jax
import numpy as np
import optax
from jax.extend import core

from adaspider_jax._compat import enable_x64
from adaspider_jax._jaxprs import nodes
from adaspider_jax._promotion import standard_rules
from adaspider_jax._trees import PyTree
from adaspider_jax.curvature.model import FLOAT64_EPS
from adaspider_jax.curvature.objective import Point, Rounding
from adaspider_jax.data.conversion import loses_digits
from adaspider_jax.data.hosts import Hosts
from adaspider_jax.optimizers.autospider.method import autospider
from adaspider_jax.problem import parameters
from adaspider_jax.problem.finite_sum import FiniteSum, as_source
from adaspider_jax.problem.layout import Layout
from adaspider_jax.runtime.budget import Budget
from adaspider_jax.runtime.executor import Executor
from adaspider_jax.runtime.stepper import Stepper
from adaspider_jax.solver.prepared import Prepared, may_pack

# Up to so many rows times parameters, a second set of programs costs more than float64.
_SMALL = 2**20


class Precisions:
    """Makes executors and steppers as they are needed. Use it in a `with` statement.

    Attributes:
        narrow: The executor in the types that JAX gives the user's arrays.
        batch_size: The rows in a mini-batch.
        costs: What a test costs.
        rounded: Whether those types lose digits of what the user gave.
    """

    def __init__(
        self,
        problem: FiniteSum,
        layout: Layout,
        fixed: PyTree,
        method: tuple[optax.GradientTransformation | None, int | None, np.ndarray],
    ) -> None:
        """`method` holds the arguments of a `Stepper`."""
        rows = problem.given
        self._problem, self._rows, self._fixed = problem, rows, fixed
        optimizer, batch_size, seed = method
        self.layout, self.budget = layout, Budget()
        hosts = Hosts(problem.source.mesh)
        self._rounded_data = any(hosts.share(lambda: loses_digits(rows[0])))
        self._steppers: dict[Executor, Stepper] = {}
        self._exits = contextlib.ExitStack()
        start = parameters.convert(layout.given)
        outline = jax.tree.map(lambda x: _outline(x, jax.typeof(x).dtype), start)
        self._packs = optimizer is None and may_pack(layout.given)
        self.narrow, prepared = self._executor(problem, outline, in_float64=False)
        self._trace, self.costs = prepared.trace, prepared.costs
        self.batch_size = prepared.batch_size(batch_size, optimizer)
        self._method = (
            autospider() if optimizer is None else optimizer,
            self.batch_size,
            seed,
        )
        self.narrow.exact = self.narrow.rounding.arithmetic == FLOAT64_EPS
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
        row = self._problem.source.row_entries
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
        margin = self.narrow.rounding.arithmetic * (self.layout.spacing == FLOAT64_EPS)
        return self.wide.evaluate(self.wide.project(point.x + margin * outward))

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
        with enable_x64(True):
            inexact = self._rounded_data or source.weighted or not source.converted
            if inexact and problem.narrowed:
                problem = problem.replace(
                    source=as_source(*self._rows, source.mesh, problem.readings)
                )
            outline = jax.tree.map(lambda x: _outline(x, np.float64), self.layout.given)
            try:
                with warnings.catch_warnings(action="ignore"), standard_rules():
                    wide, prepared = self._executor(problem, outline, in_float64=True)
            except Exception:  # The loss is the user's, and may insist on its types.
                return None
        return wide if _same_function(self._trace, prepared.trace) else None

    def _executor(
        self, problem: FiniteSum, outline: PyTree, in_float64: bool
    ) -> tuple[Executor, Prepared]:
        fixed = parameters.convert(self._fixed)
        prepared = Prepared.of(problem, outline, fixed, self._packs, in_float64)
        data = FLOAT64_EPS if self._rounded_data else prepared.data_precision
        rounding = Rounding(prepared.arithmetic, self.layout.spacing, data)
        return Executor(prepared, self.layout, rounding, self.budget), prepared


def _outline(leaf: Any, dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, dtype)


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
