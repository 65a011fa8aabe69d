"""The engines for data that is not on one device."""

import functools
import threading
from typing import Any

import jax

from adaspider_jax.numerics import PyTree
from adaspider_jax.problem import summation
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.problem.loss import Evaluation
from adaspider_jax.problem.rows import Rows
from adaspider_jax.problem.stream import ReadAhead, Stream
from adaspider_jax.solve import programs
from adaspider_jax.solve.engine import Engine
from adaspider_jax.solve.lanes import LaneEngine, count_lanes
from adaspider_jax.solve.pace import MAX_COUNT, Pace
from adaspider_jax.solve.programs import Iterate


def engine_for(problem: FiniteSum) -> type[Engine]:
    """The engine that can reach the problem's rows."""
    if isinstance(problem.rows, Rows):
        return LaneEngine if count_lanes(problem.rows) > 1 else Engine
    return StreamEngine if isinstance(problem.rows, Stream) else MeshEngine


class StreamEngine(Engine):
    """Feeds the programs from a stream, which is read while the device works."""

    def __enter__(self) -> "StreamEngine":
        stream, over = self.problem.rows, threading.Event()
        buffer = functools.partial(
            stream.buffer, self.seed, batch_size=self.batch_size, cancel=over
        )
        self._parts = self._exits.enter_context(ReadAhead(stream.part))
        self._buffers = self._exits.enter_context(ReadAhead(buffer))
        self._exits.callback(over.set)  # Nobody needs the buffer that is being read ahead.
        self._held: tuple[int, Any] = (-1, None)
        return self

    def evaluate(self, params: PyTree) -> Evaluation:
        """The smooth part's value and gradient, for one pass."""
        total, count = self._empty, self.problem.rows.parts
        for index in range(count):
            rows, blocks = self._parts.get(index, (index + 1) % count)
            total = self._add_blocks(self.problem.replace(rows=rows), params, total, blocks)
        return total.total

    def _start(self, params: PyTree) -> Any:
        problem = self.problem.replace(rows=self.problem.rows.placeholder())
        return programs.start(self.optimizer, problem, params)

    def _source(self, iterate: Iterate) -> tuple[FiniteSum, int]:
        # The step alone decides the buffer, so a resumed run draws the same rows.
        serves = self.problem.rows.steps_per_buffer(self.batch_size)
        index, used = divmod(int(iterate.step), serves) if serves else (0, 0)
        if self._held[0] != index:
            self._held = (-1, None)  # Frees it before one more is read.
            self._held = (index, self._buffers.get(index, index + 1 if serves else None))
        return self.problem.replace(rows=self._held[1]), (serves or MAX_COUNT) - used


class MeshEngine(Engine):
    """Keeps a copy of all but the rows on every device, and the hosts in step."""

    def __enter__(self) -> "MeshEngine":
        self._exits.enter_context(self.hosts.sharing_interrupts())
        return self

    def evaluate(self, params: PyTree) -> Evaluation:
        """The smooth part's value and gradient, for one pass."""
        rows = self.problem.rows
        blocks = summation.count_blocks(rows.length)
        total = self._add_blocks(self.problem, self.place(params), self._empty, blocks)
        return programs.collect(rows, total)

    def place(self, tree: PyTree) -> PyTree:
        """`tree` on every device of the mesh."""
        everywhere = jax.NamedSharding(self.problem.rows.mesh, jax.P())

        def copy(leaf: Any) -> jax.Array:
            if not self.hosts.several or jax.typeof(leaf).weak_type:
                return jax.device_put(leaf, everywhere)
            if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
                return leaf
            # Across hosts, device_put would send the values round to compare them.
            copies = [jax.device_put(leaf, d) for d in everywhere.mesh.local_devices]
            return jax.make_array_from_single_device_arrays(leaf.shape, everywhere, copies)

        return jax.tree.map(copy, tree)

    def _paces(self) -> tuple[Pace, Pace]:
        """New ones, since one host may remember a run that another does not."""
        return Pace(), Pace()

    def release(self, tree: PyTree) -> PyTree:
        """`tree` as ordinary arrays, which a host can use without the others."""
        return jax.device_put(jax.device_get(tree))

    def _start(self, params: PyTree) -> Any:
        problem = self.problem
        if any(
            not jax.typeof(x).sharding.mesh.empty for x in jax.tree.leaves(problem.loss)
        ):
            raise ValueError(
                "The loss reads an array that was placed on a mesh, which code on one "
                "device cannot do. Pass it in args=, or keep it as a NumPy array."
            )
        loss, prox = self.place((problem.loss, problem.prox))
        self.problem = problem.replace(loss=loss, prox=prox)
        first, empty = programs.start(self.optimizer, self.problem, self.place(params))
        return self.place(first), empty
