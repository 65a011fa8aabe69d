"""One problem in two precisions: JAX's own, which is fast, and float64, which is exact.

Each is made only when it is needed, by tracing the loss with JAX's 64-bit types off or on.
That switch is local to a thread.
"""

import contextlib
import functools
import warnings
from typing import Any

import jax
import numpy as np
import optax
from jax.extend import core

from adaspider_jax._compat import enable_x64, x64_enabled
from adaspider_jax._jaxprs import nodes
from adaspider_jax._promotion import has_users_rules, standard_rules
from adaspider_jax._trees import PyTree
from adaspider_jax.curvature import dense
from adaspider_jax.curvature.model import FLOAT64_EPS
from adaspider_jax.curvature.objective import Point, Rounding
from adaspider_jax.data.conversion import as_arguments, loses_digits
from adaspider_jax.data.hosts import Hosts
from adaspider_jax.optimizers.autospider.method import autospider
from adaspider_jax.problem import parameters
from adaspider_jax.problem.finite_sum import FiniteSum, as_source
from adaspider_jax.problem.integers import has_sites
from adaspider_jax.problem.layout import Layout
from adaspider_jax.runtime.budget import Budget
from adaspider_jax.runtime.executor import Executor
from adaspider_jax.runtime.stepper import Stepper
from adaspider_jax.solver.prepared import Prepared, may_pack

# Up to so many rows times parameters, a second set of programs costs more than float64.
_SMALL = 2**20
# Data of these types is the same whether 64 bits are on or off.
_KEPT_TYPES = set(map(np.dtype, [bool, np.int8, np.uint8, np.int32, np.float32]))
_FLOAT32_EPS = 2.0**-23


def suits_float64(layout: Layout, optimizer: Any) -> bool:
    """Whether a run may well need float64 alone, as far as its sizes are known yet."""
    few = optimizer is None and len(layout.start) <= dense.MAX_PARAMETERS
    # Strict rules for promotion are meant for the user's own types.
    return few and jax.default_backend() != "tpu" and not has_users_rules()


class Precisions:
    """Makes executors and steppers as they are needed. Use it in a `with` statement.

    Attributes:
        starts_wide: Whether to use float64 throughout, being needed anyway and no dearer.
        first: `narrow`, unless the run has no use for it.
        batch_size: The rows in a mini-batch.
        costs: What a test costs.
    """

    def __init__(
        self,
        problem: FiniteSum,
        layout: Layout,
        fixed: PyTree,
        method: tuple[optax.GradientTransformation | None, int | None, np.ndarray],
        wide_first: bool = False,
    ) -> None:
        """`method` holds the arguments of a `Stepper`.

        With `wide_first`, `problem` was made with 64 bits, and float64 is tried first.
        """
        self._problem, self._fixed, self._x64 = problem, fixed, x64_enabled()
        optimizer, batch_size, seed = method
        self.layout, self.budget = layout, Budget()
        self._steppers: dict[Executor, Stepper] = {}
        self._exits = contextlib.ExitStack()
        self._packs = optimizer is None and may_pack(layout.given)
        self._wide_first = wide_first and not self._x64

        first = self.wide if self._wide_first else self.narrow
        with enable_x64(first.x64):
            self.costs, own = first.prepared.costs, first.problem
            integers = has_sites(own.loss, first.outline, own.source)
        entries = first.size * max(problem.source.row_entries, len(layout.start))
        if optimizer is None:
            self.starts_wide = entries <= _SMALL or self.costs.newton_first
        else:
            self.starts_wide = entries <= _SMALL and self.rounded
        # Integers are checked in the types that they have in the user's own code.
        self.first = first if self.starts_wide and not integers else self.narrow
        with enable_x64(self.first.x64):
            self.batch_size = self.first.prepared.batch_size(batch_size, optimizer)
        self._optimizer, self._seed = optimizer, seed

    def __enter__(self) -> "Precisions":
        self._exits.enter_context(self.first.hosts.sharing_interrupts())
        return self

    def __exit__(self, *_: Any) -> None:
        self._exits.close()

    @functools.cached_property
    def narrow(self) -> Executor:
        """The executor in the types that JAX gives the user's arrays."""
        problem = self._problem
        with enable_x64(self._x64):
            if self._wide_first:
                as_arguments(problem.loss.args)
                types = {x.dtype for x in jax.tree.leaves(problem.source)}
                if not (problem.source.converted and types <= _KEPT_TYPES):
                    problem = self._converted_again()
            start = parameters.convert(self.layout.given)
            outline = jax.tree.map(lambda x: _outline(x, jax.typeof(x).dtype), start)
            narrow = self._executor(self._prepared(problem, outline, in_float64=False))
        narrow.exact = narrow.rounding.arithmetic == FLOAT64_EPS
        return narrow

    @functools.cached_property
    def wide(self) -> Executor:
        """The executor in float64, or `narrow` if the loss or the device allows no more."""
        if (self._wide_first or not self.narrow.exact) and (wide := self._widen()):
            return wide
        self.narrow.exact = True
        return self.narrow

    @functools.cached_property
    def rounded(self) -> bool:
        """Whether the types of `narrow` lose digits of what the user gave."""
        others = self._problem.given[1], self._fixed, self._problem.loss.args
        return not self._x64 and (
            self._rounded_data or self._loses_digits((others, self.layout.start))
        )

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
            optimizer = autospider() if self._optimizer is None else self._optimizer
            stepper = Stepper(executor, optimizer, self.batch_size, self._seed)
            self._steppers[executor] = self._exits.enter_context(stepper)
        return self._steppers[executor]

    @functools.cached_property
    def _rounded_data(self) -> bool:
        return self._loses_digits(self._problem.given[0])

    def _loses_digits(self, tree: PyTree) -> bool:
        return any(Hosts(self._problem.source.mesh).share(lambda: loses_digits(tree)))

    def _converted_again(self) -> FiniteSum:
        problem = self._problem
        source = as_source(*problem.given, problem.source.mesh, problem.readings)
        return problem.replace(source=source)

    def _widen(self) -> Executor | None:
        problem, source = self._problem, self._problem.source
        if jax.default_backend() == "tpu":
            return None
        with enable_x64(True):
            if problem.narrowed and (
                self._rounded_data or source.weighted or not source.converted
            ):
                problem = self._converted_again()
            outline = jax.tree.map(lambda x: _outline(x, np.float64), self.layout.given)
            try:
                with warnings.catch_warnings(action="ignore"), standard_rules():
                    prepared = self._prepared(problem, outline, in_float64=True)
            except Exception:  # The loss is the user's, and may insist on its types.
                return None
            # Random numbers of another width are other numbers, and a host callback
            # declares its types whatever it is given.
            draws, calls_back = _draws_and_callbacks(prepared.trace)
            if calls_back or (
                draws and draws != _draws_and_callbacks(self.narrow.prepared.trace)[0]
            ):
                return None
            return self._executor(prepared)

    def _prepared(self, problem: FiniteSum, outline: PyTree, in_float64: bool) -> Prepared:
        fixed = parameters.convert(self._fixed)
        return Prepared.of(problem, outline, fixed, self._packs, in_float64)

    def _executor(self, prepared: Prepared) -> Executor:
        data = prepared.data_precision()
        # Beside anything coarser than float64, the data is as fine as its values are.
        if (
            not self._x64
            and max(prepared.arithmetic, self.layout.spacing.max()) > FLOAT64_EPS
        ):
            coarse = prepared.data_precision(_FLOAT32_EPS)
            data = FLOAT64_EPS if self._rounded_data else coarse
        rounding = Rounding(prepared.arithmetic, self.layout.spacing, data)
        executor = Executor(prepared, self.layout, rounding, self.budget)
        return self._exits.enter_context(executor)


def _outline(leaf: Any, dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, dtype)


@functools.lru_cache(maxsize=32)
def _draws_and_callbacks(trace: core.Jaxpr) -> tuple[list[int], bool]:
    """The widths of the random bits in a trace, and whether it asks the host for values."""
    equations = [node for node in nodes(trace) if isinstance(node, core.JaxprEqn)]
    draws = [x.params["bit_width"] for x in equations if "bit_width" in x.params]
    return draws, any("callback" in x.params and x.outvars for x in equations)
