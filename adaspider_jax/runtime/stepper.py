"""Runs an optimizer from one check to the next, in calls short enough for Ctrl-C."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

from adaspider_jax._chunks import MAX_COUNT
from adaspider_jax._compat import enable_x64
from adaspider_jax.curvature.objective import Point
from adaspider_jax.problem.loss import Evaluation
from adaspider_jax.runtime import programs
from adaspider_jax.runtime.executor import Executor, in_own_precision
from adaspider_jax.solver.iterate import Iterate


class Stepper:
    """An optimizer on an executor's problem. Use it in a `with` statement."""

    def __init__(
        self,
        executor: Executor,
        optimizer: optax.GradientTransformation,
        batch_size: int,
        seed: np.ndarray,
    ) -> None:
        self.executor, self.x64 = executor, executor.x64
        self._batch_size, self._seed = batch_size, seed
        with enable_x64(self.x64):
            self._optimizer = executor.prepared.keyed(optimizer, batch_size)
        self._chunk = executor.passes.chunk_size((self._optimizer, batch_size))
        self._take_steps = programs.stepper(executor.size)
        self._exits = contextlib.ExitStack()

    @in_own_precision
    def __enter__(self) -> "Stepper":
        sampler = self.executor.problem.source.sampler(self._seed, self._batch_size)
        self._sampler = self._exits.enter_context(sampler)
        return self

    def __exit__(self, *_: Any) -> None:
        self._exits.close()

    @in_own_precision
    def outline(self) -> Iterate:
        """The shapes and types of an iterate."""
        args = self._optimizer, self.executor.outline
        return programs.start.at(*args).eval_shape(*args)

    @in_own_precision
    def start(self, x: np.ndarray) -> Iterate:
        """The first iterate."""
        return self.executor.place(programs.start(self._optimizer, self.executor.params(x)))

    @in_own_precision
    def adopt(self, iterate: Iterate) -> Iterate:
        """An iterate of another precision, or from a checkpoint, in this one."""

        def cast(own: Any, leaf: Any) -> Any:
            if jax.dtypes.issubdtype(own.dtype, jax.dtypes.prng_key):
                if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                    return leaf
                return jax.random.wrap_key_data(leaf, dtype=own.dtype)
            leaf = np.asarray(leaf).astype(own.dtype)
            return (
                jax.numpy.asarray(leaf.item()) if own.weak_type and not leaf.ndim else leaf
            )

        return self.executor.place(jax.tree.map(cast, self.outline(), iterate))

    def advance(
        self, iterate: Iterate, point: Point, allowance: int, checked: bool
    ) -> Iterator[tuple[Iterate, int]]:
        """Steps up to the next check, within `allowance` example gradients.

        `point` is the last check, and `checked` says that no step has been taken since.
        Yields the iterate and the example gradients taken, after each call.
        """
        full, done = self.executor.evaluation(point), False
        while not done:
            iterate, examples, done = self._call(iterate, full, allowance, checked)
            checked, allowance = False, allowance - examples
            yield iterate, examples

    @property
    def has_run(self) -> bool:
        """Whether it has taken steps on this problem, in this call or an earlier one."""
        return bool(self._chunk.rate)

    @in_own_precision
    def lower(self) -> jax.stages.Lowered:
        """The program of its steps, not yet compiled."""
        executor, x = self.executor, self.executor.layout.start
        full = executor.evaluation(Point(x, 0.0, 0.0, x, x))
        method = (self._optimizer, self._batch_size)
        args = (*method, executor.problem, self.start(x), full, self._seed, True, 1, 1)
        return self._take_steps.at(*args).lower(*args)

    @in_own_precision
    def _call(
        self, iterate: Iterate, full: Evaluation, allowance: int, checked: bool
    ) -> tuple[Iterate, int, bool]:
        source, max_steps = self._sampler(iterate.step)
        began = time.perf_counter()
        iterate, counts = self._take_steps(
            self._optimizer,
            self._batch_size,
            self.executor.problem.replace(source=source),
            iterate,
            full,
            self._seed,
            checked,
            min(self._chunk.amount, max_steps),
            min(allowance // self._batch_size, MAX_COUNT),
        )
        steps, batches, done = np.asarray(counts).tolist()
        self._chunk.learn(steps, self.executor.hosts.seconds_since(began))
        return iterate, batches * self._batch_size, bool(done)
