"""Passes that the host drives: their programs, their samples and their cost."""

import copy
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.tree_util import Partial

from adaspider_jax._chunks import ChunkSize, chunk_size_of
from adaspider_jax._compat import x64_enabled
from adaspider_jax._trees import PyTree, RunningSum
from adaspider_jax.data.summation import Summation
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.runtime.budget import Budget


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """The mean of `function(loss, *operands, batch)`, at a `cost` in passes."""

    function: Callable[..., PyTree]
    cost: int

    def __call__(self, *operands: Any) -> tuple[PyTree, jax.Array]:
        """The function of a batch, and the batch's mean weight."""
        return self.function(*operands), operands[-1].weight()


class Passes:
    """Does jobs on the rows of a problem, in the precision in which it was made.

    Attributes:
        stride: It reads one block of rows in so many.
    """

    def __init__(self, problem: FiniteSum, summation: Summation, budget: Budget) -> None:
        self._problem, self._summation, self._budget = problem, summation, budget
        self.stride, self._share, self._size = 1, 1.0, problem.size
        parts = (problem.loss, problem.prox, problem.source.resident)
        self._key = jax.tree.structure(parts), self._size, x64_enabled()
        self._weight = jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(float))
        self._empties: dict[Job, RunningSum] = {}
        self._chunks: dict[Hashable, ChunkSize] = {}

    def sample(self, stride: int) -> "Passes":
        """Passes over one block in every `stride`."""
        other = copy.copy(self)
        other.stride = stride
        return other

    def mean(
        self, job: Job, like: PyTree, *operands: Any, stride: int = 1
    ) -> tuple[PyTree, float]:
        """The mean over every `stride`-th block, and their share of the total weight.

        The mean has the shapes of `like`.
        """
        work = *self._work(job, like, operands), self.chunk_size(job)
        if stride * self.stride == 1:
            self._budget.spend(job.cost * self._size)
            return self._summation.mean(*work)[0], 1.0
        total, weight = jax.device_get(self._summation.mean(*work, stride * self.stride))
        if not weight and stride > 1:  # Those rows all have a weight of zero.
            return self.mean(job, like, *operands)
        self._budget.spend(round(job.cost * self._size * float(weight)))
        if stride == 1:
            self._share = float(weight)
        mean = jax.tree.map(lambda x: x / weight, total)
        return mean, 1.0 if stride == 1 else float(weight) / self._share

    def lower(self, job: Job, like: PyTree, *operands: Any) -> jax.stages.Lowered:
        """The program of `mean`, not yet compiled."""
        return self._summation.lower(*self._work(job, like, operands))

    def chunk_size(self, job: Hashable) -> ChunkSize:
        """How much of `job` to do in one call."""
        if job not in self._chunks:
            # One host may remember a run that another does not.
            alone = self._problem.source.mesh is None
            self._chunks[job] = chunk_size_of((job, self._key)) if alone else ChunkSize()
        return self._chunks[job]

    def _work(self, job: Job, like: PyTree, operands: Any) -> tuple[Partial, RunningSum]:
        if job not in self._empties:
            rows = self._problem.source.resident
            self._empties[job] = rows.empty_sum((like, self._weight))
        return Partial(job, self._problem.loss, *operands), self._empties[job]
