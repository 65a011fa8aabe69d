"""Derivatives of an optimum, from the condition that makes it one.

An optimum x is a fixed point of x ↦ prox(x - T·∇f(x), T), for any positive steps T
(Blondel et al., 2022). Let J be the derivative of the prox there, c its own change, H the
Hessian, g' the change of the gradient and s = √T. Then x changes by c + s·J·u, where

    J·(1 - J + s·H·s·J)·u = J·(c/s - s·H·c - s·g')

That system is symmetric, and J is zero for the parameters that a bound or a kink holds.
Without a prox it is H·x' = -g'.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from adaspider_jax._precision import full_precision
from adaspider_jax._promotion import promoting
from adaspider_jax._trees import PyTree, widen
from adaspider_jax.curvature import dense, krylov
from adaspider_jax.curvature.model import divide, norm, null_curvature
from adaspider_jax.curvature.objective import Rounding
from adaspider_jax.problem import regularizers, second_order
from adaspider_jax.problem.finite_sum import FiniteSum, mean_of
from adaspider_jax.problem.loss import Loss

Linear = Callable[[jax.Array], jax.Array]
# Conjugate gradients need as many products as there are parameters, and more with rounding.
_MAX_PRODUCTS = 4096


def with_derivatives(
    problem: FiniteSum, start: PyTree, answer: PyTree, is_optimum: Any, rounding: Rounding
) -> PyTree:
    """`answer`, which is the parameters, the loss and `aux`, as a function of `problem`.

    Its derivatives are NaN unless it `is_optimum`.
    """

    @jax.custom_jvp
    def identity(problem: FiniteSum, start: PyTree, answer: PyTree, _: Any) -> PyTree:
        return answer

    @functools.partial(identity.defjvp, symbolic_zeros=True)
    @promoting
    @full_precision()
    def differentiate(primals: Any, tangents: Any) -> Any:
        answer = identity(*primals)  # This call carries the higher derivatives.
        leaves, structure = jax.tree.flatten(primals[0])
        changes = _moving(tangents[0])
        values = {i: leaves[i] for i in changes}

        def rebuilt(values: dict[int, Any]) -> FiniteSum:
            return jax.tree.unflatten(
                structure, [values.get(i, x) for i, x in enumerate(leaves)]
            )

        def derivative(function: Callable[[FiniteSum], Any]) -> Any:
            return jax.jvp(lambda values: function(rebuilt(values)), (values,), (changes,))

        def figures(values: dict[int, Any], params: PyTree) -> PyTree:
            problem = rebuilt(values)
            value, aux = mean_of(problem, Loss.mean, params)
            loss = value + regularizers.value(problem.prox, params)
            return optax.tree.cast_like((params, loss, aux), answer)

        move = _Optimum(primals[0], answer[0], rounding).change(derivative)
        _, moves = jax.jvp(figures, (values, answer[0]), (changes, move))
        # The start has no effect on an optimum, but does on any other point.
        idle = 0 * sum(change.sum() for change in _moving(tangents[1]).values())
        factor = jnp.where(primals[3], 1, jnp.nan)
        return answer, jax.tree.map(lambda x: ((x + idle) * factor).astype(x.dtype), moves)

    return identity(problem, start, answer, is_optimum)


def _moving(tangents: PyTree) -> dict[int, Any]:
    return {
        i: tangent
        for i, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    }


class _Optimum:
    """The linear system at the optimum `params` of a `problem`."""

    def __init__(self, problem: FiniteSum, params: PyTree, rounding: Rounding) -> None:
        self._problem, self._params, self._rounding = problem, params, rounding
        self._x, self._unflatten = ravel_pytree(widen(params))

    def change(self, derivative: Callable[[Any], Any]) -> PyTree:
        """How the optimum moves, given the `derivative` of any function of a problem."""
        # The steps and the factors only serve to solve the system, and have no derivative.
        frozen = _Optimum(
            *jax.lax.stop_gradient((self._problem, self._params)), self._rounding
        )
        steps, solve = frozen._solver()
        scale = steps**0.5
        gradient, pushed = derivative(self._gradient)
        target, kept = self._x - steps * gradient, self._kept(steps, gradient)
        right, own = -scale * pushed, jnp.zeros((), scale.dtype)
        if self._problem.prox is not None:
            _, own = derivative(lambda problem: self._prox(problem, steps, target))
            right += own / scale - scale * self._hvp(own)
        system = functools.partial(_system, self._hvp, kept, scale)
        solved = jax.lax.custom_linear_solve(system, kept(right), solve, symmetric=True)
        return optax.tree.cast_like(
            self._unflatten(own + scale * kept(solved)), self._params
        )

    def _solver(self) -> tuple[jax.Array, Callable[[Linear, jax.Array], jax.Array]]:
        """The steps, and a function that solves the system with them."""
        size, eps = len(self._x), self._rounding.arithmetic
        if size > dense.MAX_PARAMETERS:
            units, _ = krylov.equilibrate(
                lambda scale, v: scale * self._hvp(scale * v),
                self._x == self._x,
                0 * self._x,
            )
            return self._steps(units**2), functools.partial(_iterate, eps)

        identity = jnp.eye(size, dtype=self._x.dtype)
        hessian = self._hvps(identity, size)
        steps = self._steps(jnp.abs(jnp.diagonal(hessian)))
        kept = jax.vmap(self._kept(steps, self._gradient(self._problem)))
        matrix = _system(lambda rows: rows @ hessian, kept, steps**0.5, identity)

        def multiply(rows: jax.Array, count: Any) -> jax.Array:
            return _system(lambda rows: self._hvps(rows, count), kept, steps**0.5, rows)

        directions, curvatures, *_ = dense.diagonalise(
            (matrix + matrix.T) / 2, multiply, eps
        )
        # The answer stays put along directions that the data do not determine.
        inverse = divide(1, curvatures * (abs(curvatures) > null_curvature(self._rounding)))
        return steps, lambda _, right: directions @ (inverse * (right @ directions))

    def _steps(self, curvatures: jax.Array) -> jax.Array:
        steps = self._unflatten(1 / jnp.where(curvatures > 0, curvatures, 1))
        shared = regularizers.admissible(self._problem.prox, steps)
        return self._flatten(jax.tree.map(lambda a, b: a + 0 * b, shared, steps))

    def _kept(self, steps: jax.Array, gradient: jax.Array) -> Linear:
        """J, the part of a move that the prox lets through."""
        if self._problem.prox is None:
            return lambda move: move
        prox = functools.partial(self._prox, self._problem, steps)
        return jax.linearize(prox, self._x - steps * gradient)[1]

    def _prox(self, problem: FiniteSum, steps: jax.Array, target: jax.Array) -> jax.Array:
        shared = regularizers.admissible(problem.prox, self._unflatten(steps))
        return self._flatten(
            regularizers.apply(problem.prox, self._unflatten(target), shared)
        )

    def _gradient(self, problem: FiniteSum) -> jax.Array:
        return self._flatten(mean_of(problem, Loss.evaluate, self._params).grad)

    def _hvp(self, vector: jax.Array) -> jax.Array:
        return mean_of(self._problem, second_order.hvp, self._params, vector)

    def _hvps(self, vectors: jax.Array, count: Any) -> jax.Array:
        return mean_of(self._problem, second_order.hvps, self._params, vectors, count)

    def _flatten(self, tree: PyTree) -> jax.Array:
        return ravel_pytree(widen(tree))[0].astype(self._x.dtype)


def _system(
    hessian: Linear, kept: Linear, scale: jax.Array, vector: jax.Array
) -> jax.Array:
    passed = kept(vector)
    return kept(vector - passed + scale * hessian(scale * passed))


def _iterate(eps: float, system: Linear, right: jax.Array) -> jax.Array:
    """Conjugate gradients. A solution with less than a third of its digits is NaN."""
    length = norm(right)
    right = divide(right, length)
    solved, _ = jax.scipy.sparse.linalg.cg(
        system, right, tol=eps**0.75, maxiter=_MAX_PRODUCTS
    )
    return jnp.where(
        norm(system(solved) - right) <= eps ** (1 / 3), length * solved, jnp.nan
    )
