"""The objective for a host that drives the passes, in calls short enough for Ctrl-C."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from adaspider_jax._compat import enable_x64, x64_enabled
from adaspider_jax._hardware import CPU, hardware
from adaspider_jax._trees import PyTree, home_of, to_host, wide_dtype
from adaspider_jax.curvature import dense
from adaspider_jax.curvature.model import huge
from adaspider_jax.curvature.objective import Objective, Point, Rounding
from adaspider_jax.data import summation
from adaspider_jax.data.hosts import Hosts
from adaspider_jax.problem import regularizers, second_order
from adaspider_jax.problem.layout import Layout, unflatten
from adaspider_jax.problem.loss import Evaluation, Loss
from adaspider_jax.problem.traced_loss import TracedLoss
from adaspider_jax.runtime import placement, programs
from adaspider_jax.runtime.budget import Budget
from adaspider_jax.runtime.passes import Job, Passes
from adaspider_jax.solver.prepared import Prepared

_EVALUATE = Job(Loss.evaluate, 1)
# A second derivative may be NaN or infinite where the first is not, as that of |x|^1.5 at
# zero is. A difference of gradients then takes over.
_HVP, _HVPS = (
    [Job(functools.partial(product, exact=exact), 2) for exact in (True, False)]
    for product in (second_order.hvp, second_order.hvps)
)
_CONCAVITY = Job(second_order.concavity, 2)
_OUTER_PRODUCTS = Job(second_order.outer_products, 1)


def in_own_precision(method: Callable[..., Any]) -> Any:
    """Runs a method with JAX's 64-bit types on or off, as its object's `x64` says."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if x64_enabled() == self.x64:
            return method(self, *args, **kwargs)
        with enable_x64(self.x64):
            return method(self, *args, **kwargs)

    return call


class Executor(Objective):
    """Takes passes over one problem in one precision. Use it in a `with` statement.

    Attributes:
        problem: The problem, with cache keys on its functions.
        outline: The shapes and types in which it takes the parameters.
        exact: Whether the run has no higher precision.
        passes: Does the work on the rows.
        lowest: The lowest finite point that it has evaluated.
    """

    def __init__(
        self, prepared: Prepared, layout: Layout, rounding: Rounding, budget: Budget
    ) -> None:
        self.prepared, problem, outline = prepared, prepared.problem, prepared.outline
        self.outline, self.layout, self.rounding = outline, layout, rounding
        self.x64, self.size, self.exact = x64_enabled(), problem.size, True
        self._mesh, self._budget = problem.source.mesh, budget
        self.hosts, self.regularized = Hosts(self._mesh), problem.prox is not None
        self.penalised = problem.loss.penalised
        self.curved = regularizers.is_curved(problem.prox)
        placement.require_off_mesh(problem.loss, self._mesh)
        loss, prox = placement.place((problem.loss, problem.prox), self._mesh)
        self.problem = problem.replace(loss=loss, prox=prox)
        # Gradients are summed in float32 at least.
        self._sums = jax.tree.map(lambda x: x.update(dtype=wide_dtype(x)), outline)
        value, aux = cast(TracedLoss, problem.loss).outputs
        self._scalar = jax.ShapeDtypeStruct((), wide_dtype(outline))
        self._flat = self._scalar.update(shape=layout.start.shape)
        self._square = self._scalar.update(shape=2 * layout.start.shape)
        self._evaluation = Evaluation(value, self._sums, aux)
        # The answer's types. Parameters that are joined into one vector share theirs.
        given = iter(jax.tree.leaves(layout.given))
        self._types = jax.tree.map(lambda x: x.update(dtype=next(given).dtype), outline)
        self._home = home_of(problem.source.resident)
        self.lowest: Point | None = None
        self._last: tuple[Point, Evaluation] | None = None
        self._exits = contextlib.ExitStack()

    @in_own_precision
    def __enter__(self) -> "Executor":
        sampled = self.x64 and len(self.layout.start) <= dense.MAX_PARAMETERS
        sums = summation.Summation(self.problem.source, self.hosts, sampled)
        self.passes = Passes(self.problem, self._exits.enter_context(sums), self._budget)
        return self

    def __exit__(self, *_: Any) -> None:
        self._exits.close()

    def sample(self, stride: int) -> "Executor":
        """The objective of one block of rows in every `stride`."""
        other = copy.copy(self)
        other.passes, other.size = self.passes.sample(stride), self.size // stride
        other.sampling_noise = len(self.layout.start) / other.size
        return other

    @in_own_precision
    def place(self, tree: PyTree) -> PyTree:
        """`tree` where the programs expect it."""
        if self._mesh is not None:
            return placement.place(tree, self._mesh)
        return tree if self._home is None else jax.device_put(tree, self._home)

    def params(self, x: np.ndarray) -> PyTree:
        """`x` as the programs take it."""
        return self.place(unflatten(x, self.outline))

    def evaluate(self, x: np.ndarray) -> Point:
        """The objective at `x`, rounded to the types of the answer, for one pass."""
        return self.check(self.params(self.layout.round(x)))

    @in_own_precision
    def check(self, params: PyTree) -> Point:
        """The objective at `params`, which are as the programs take them."""
        full, _ = self.passes.mean(_EVALUATE, self._evaluation, params)
        for leaf in jax.tree.leaves(full) if hardware() is not CPU else ():
            leaf.copy_to_host_async()  # One wait for them all.
        value, grad, aux = jax.tree.map(np.asarray, full)
        point = self.point(to_host(params), np.float64(value), to_host(grad), aux)
        self._last = point, full._replace(aux=None)
        if (self.lowest is None or point.loss < self.lowest.loss) and point.finite:
            self.lowest = point
        return point

    @in_own_precision
    def point(self, x: np.ndarray, value: Any, gradient: np.ndarray, aux: PyTree) -> Point:
        """Adds any regularizers to the mean loss and its gradient at `x`."""
        loss, mapping = value, gradient
        if self.problem.prox is not None:
            grad = self.place(unflatten(gradient, self._sums))
            term, mapping = programs.regularize(
                self.problem.prox, self.params(x), self._stored(x), grad
            )
            loss, mapping = loss + float(np.asarray(term)), to_host(mapping)
        return Point(x, value, loss, gradient, mapping, aux, self.exact)

    @in_own_precision
    def evaluation(self, point: Point) -> Evaluation:
        """`point` as an optimizer takes a full gradient."""
        if self._last and self._last[0] is point:  # It is on the device already.
            return self.place(self._last[1]) if self._home else self._last[1]
        value: Any = np.asarray(point.value, self._scalar.dtype)
        return self.place(Evaluation(value, unflatten(point.gradient, self._sums)))

    @in_own_precision
    def land(self, target: np.ndarray, pull: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """`target`, stopped by any bound or kink on the way."""
        if self.problem.prox is None:
            return target
        pull, steps = self.params(pull), self.params(steps)
        return to_host(programs.land(self.problem.prox, self._stored(target), pull, steps))

    def project(self, x: np.ndarray) -> np.ndarray:
        """The nearest point that meets any constraints."""
        return self.land(x, np.zeros_like(x), np.zeros_like(x))

    @in_own_precision
    def hvp(self, x: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """The Hessian times `vector`, for two passes."""
        operands = self.params(x), self.place(vector)
        for product in _HVP:
            image = to_host(self.passes.mean(product, self._flat, *operands)[0])
            if _is_usable(image, product is _HVP[0]):
                return image + self._bend(x, vector[None])[0]
        return np.zeros_like(vector)

    @in_own_precision
    def hvps(
        self, x: np.ndarray, vectors: np.ndarray, count: Any, stride: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """`hvp` for the first `count` rows of `vectors`, at two passes for a row read."""
        operands = self.params(x), *self.place((vectors, np.int32(count)))
        for products in _HVPS:
            images, share = self._matrix(products, stride, *operands)
            if _is_usable(images, products is _HVPS[0]):
                return images + self._bend(x, vectors), share
        return np.zeros_like(vectors), share

    @in_own_precision
    def penalty_hvps(self, x: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """The Hessian of the penalty times each row of `vectors`."""
        operands = self.params(x), self.place(vectors)
        return np.asarray(programs.penalty_hvps(self.problem.loss, *operands), float)

    @in_own_precision
    def are_rows_convex(self, x: np.ndarray, vector: np.ndarray, least: Any) -> Any:
        """Whether each row's loss curves by at least `least` along `vector`."""
        operands = self.params(x), *self.place((vector, np.asarray(least)))
        return np.asarray(self.passes.mean(_CONCAVITY, self._scalar, *operands)[0]) <= 0

    @in_own_precision
    def outer_products(
        self, x: np.ndarray, basis: np.ndarray, shift: np.ndarray, stride: Any
    ) -> tuple[np.ndarray, Any]:
        """The mean outer product of the rows' gradients, at one pass for a row read."""
        operands = self.params(x), *self.place((basis, shift))
        products, share = self._matrix(_OUTER_PRODUCTS, stride, *operands)
        return np.where(np.isfinite(products), products, 0), share

    @property
    def has_run(self) -> bool:
        """Whether a pass has run on this problem, in this call or an earlier one."""
        return bool(self.passes.chunk_size(_EVALUATE).rate)

    @in_own_precision
    def lower_gradient(self) -> jax.stages.Lowered:
        """The program of a full gradient, not yet compiled."""
        return self.passes.lower(
            _EVALUATE, self._evaluation, self.params(self.layout.start)
        )

    @in_own_precision
    def lower_hessian(self) -> jax.stages.Lowered:
        """That of `hvps`."""
        x = self.layout.start
        operands = self.params(x), *self.place((np.eye(len(x)), np.int32(0)))
        return self.passes.lower(_HVPS[0], self._square, *operands)

    @in_own_precision
    def lower_scores(self) -> jax.stages.Lowered:
        """That of `outer_products`."""
        x = self.layout.start
        operands = self.params(x), *self.place((np.eye(len(x)), x))
        return self.passes.lower(_OUTER_PRODUCTS, self._square, *operands)

    def _bend(self, x: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """The regularizers' part in Hessian-vector products."""
        if not self.curved:
            return np.zeros(1)
        operands = self.params(x), self.place(vectors)
        return np.asarray(programs.regularizer_hvps(self.problem.prox, *operands))

    def _stored(self, x: np.ndarray) -> PyTree:
        return self.place(unflatten(x, self._types))

    def _matrix(self, job: Job, stride: Any, *operands: Any) -> tuple[np.ndarray, Any]:
        mean, share = self.passes.mean(job, self._square, *operands, stride=int(stride))
        return np.asarray(mean, float), np.float64(share)


def _is_usable(products: np.ndarray, exact: bool) -> bool:
    """A huge difference has not mended an overflow, but hidden it."""
    return bool(np.abs(products).max() < (np.inf if exact else 2.0 ** huge(products)))
