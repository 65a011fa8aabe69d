"""Runs the compiled programs in calls short enough for Ctrl-C."""

import concurrent.futures
import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from adaspider_jax.hosts import Hosts
from adaspider_jax.numerics import PyTree, RunningSum, host_norm, to_host
from adaspider_jax.problem import summation
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.problem.loss import Evaluation
from adaspider_jax.solve import programs
from adaspider_jax.solve.pace import MAX_COUNT, Pace, paces_of
from adaspider_jax.solve.programs import Iterate
from adaspider_jax.solve.tracing import PinnedOptimizer


class Point(NamedTuple):
    """A point at which the whole objective is known.

    Attributes:
        params: The point.
        full: The smooth part's value and gradient.
        loss: The objective, any non-smooth terms included.
        slope: The gradient, or with such terms the gradient mapping.
        grad_norm: The norm of `slope`.
    """

    params: PyTree
    full: Evaluation
    loss: float
    slope: PyTree
    grad_norm: float

    @property
    def finite(self) -> bool:
        """Whether the loss and the gradient are."""
        return bool(np.isfinite(self.loss) and np.isfinite(self.grad_norm))


class Engine:
    """Takes full gradients and steps on one problem. Use it in a `with` statement.

    This one serves rows on one device, and its subclasses the other kinds.
    """

    def __init__(
        self,
        problem: FiniteSum,
        optimizer: PinnedOptimizer,
        params: PyTree,
        batch_size: int,
        seed: Any,
    ) -> None:
        self.problem, self.optimizer = problem, optimizer
        self.batch_size, self.seed = batch_size, seed
        self.hosts = Hosts(getattr(problem.rows, "mesh", None))
        self.first, self._empty = self._start(params)
        self._blocks, self._steps = self._paces()
        self._take_steps = programs.stepper(problem.size)
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: Any) -> None:
        self._exits.close()

    @property
    def blank(self) -> Evaluation:
        """Zeros with the structure of a full gradient."""
        return self._empty.total

    def place(self, tree: PyTree) -> PyTree:
        """`tree` where the programs expect it."""
        # A program compiles again for an array that is not committed as the last was.
        step = self.first.step
        return jax.device_put(tree, step.sharding if step.committed else None)

    def release(self, tree: PyTree) -> PyTree:
        """`tree` as the user should get it."""
        return tree

    def evaluate(self, params: PyTree) -> Evaluation:
        """The smooth part's value and gradient, for one pass."""
        if not self._blocks.rate:
            self._compile_ahead(params)
        return self._sum_blocks(params)

    def check(self, params: PyTree) -> Point:
        """All that the stopping test and the records need, for one pass."""
        return self.point(params, self.evaluate(params))

    def point(self, params: PyTree, full: Evaluation) -> Point:
        """Adds any non-smooth terms to `full`, the `evaluate` of `params`."""
        loss, slope = float(np.asarray(full.value)), full.grad
        if self.problem.prox is not None:
            term, slope = programs.with_terms(self.problem.prox, params, full)
            loss += float(term)
        return Point(params, full, loss, slope, host_norm(to_host(slope)))

    def project(self, params: PyTree) -> PyTree:
        """The nearest point that meets any constraints."""
        prox = self.problem.prox
        return params if prox is None else programs.project(prox, self.place(params))

    def advance(
        self, iterate: Iterate, full: Evaluation, allowance: int, checked: bool = True
    ) -> Iterator[tuple[Iterate, int]]:
        """Steps up to the next check, within `allowance` example gradients.

        `full` is the last check, and `checked` says that no step has been taken since.
        Yields the iterate and the example gradients taken, after each call.
        """
        done = False
        while not done:
            problem, max_steps = self._source(iterate)
            began = time.perf_counter()
            iterate, counts = self._take_steps(
                self.optimizer,
                self.batch_size,
                problem,
                iterate,
                full,
                self.seed,
                checked,
                min(self._steps.amount, max_steps),
                min(allowance // self.batch_size, MAX_COUNT),
            )
            steps, batches, done = np.asarray(counts).tolist()
            self._steps.learn(steps, self._since(began))
            checked, allowance = False, allowance - batches * self.batch_size
            yield iterate, batches * self.batch_size

    def _start(self, params: PyTree) -> tuple[Iterate, RunningSum]:
        return programs.start(self.optimizer, self.problem, params)

    def _paces(self) -> tuple[Pace, Pace]:
        problem = self.problem
        functions = jax.tree.structure((problem.loss, problem.prox))
        return paces_of(
            (type(self).__name__, functions, self.optimizer, problem.size, self.batch_size)
        )

    def _since(self, began: float) -> float:
        """The seconds since `began` on the slowest host, so that all cut work alike."""
        return max(self.hosts.share(lambda: time.perf_counter() - began))

    def _compile_ahead(self, params: PyTree) -> None:
        """Traces the steps while another thread compiles the full gradient."""
        problem, seed = self.problem, self.seed
        blocks = programs.add_blocks.lower(problem, params, self._empty, 0, 1)
        with concurrent.futures.ThreadPoolExecutor(1, "adaspider-compile") as thread:
            thread.submit(blocks.compile)  # The first call meets any error again.
            method = (self.optimizer, self.batch_size)
            self._take_steps.lower(
                *method, problem, self.first, self.blank, seed, True, 1, 1
            )

    def _source(self, iterate: Iterate) -> tuple[FiniteSum, int]:
        """The problem from which the next mini-batches come, and how many may."""
        return self.problem, MAX_COUNT

    def _sum_blocks(self, params: PyTree) -> Evaluation:
        blocks = summation.count_blocks(self.problem.size)
        return self._add_blocks(self.problem, params, self._empty, blocks).total

    def _add_blocks(
        self, problem: FiniteSum, params: PyTree, total: RunningSum, count: int
    ) -> RunningSum:
        first = 0
        while first < count:
            stop, began = min(count, first + self._blocks.amount), time.perf_counter()
            total = programs.add_blocks(problem, params, total, first, stop)
            total.total.value.block_until_ready()
            self._blocks.learn(stop - first, self._since(began))
            first = stop
        return total
