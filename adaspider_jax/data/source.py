"""The one interface to the rows, wherever they are."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from adaspider_jax._cache_keys import keyed_by_trace
from adaspider_jax._chunks import MAX_COUNT
from adaspider_jax._programs import Program
from adaspider_jax._trees import PyTree, RunningSum, count_entries, is_staging, is_traced
from adaspider_jax.data.pieces import in_pieces
from adaspider_jax.data.table import Table

if TYPE_CHECKING:
    from adaspider_jax.data.arrays import Arrays

# The mean of something over the rows of a batch. It is a `jax.tree_util.Partial`, so that
# the arrays it holds can be sent to other devices.
BlockMean = Callable[["Batch"], PyTree]


class Batch(NamedTuple):
    """Some rows, and the factor on each one's loss (`None` for all ones)."""

    rows: PyTree
    weights: jax.Array | None = None

    @property
    def size(self) -> int:
        """The number of rows."""
        return jax.tree.leaves(self.rows)[0].shape[0]

    def scaled(self, factor: float) -> "Batch":
        """With each row's loss multiplied by `factor`."""
        weights = jnp.ones(self.size) if self.weights is None else self.weights
        return self if factor == 1 else self._replace(weights=factor * weights)

    def weight(self) -> jax.Array:
        """The mean of the factors."""
        return jnp.ones(()) if self.weights is None else self.weights.mean()

    def mean(self, block_mean: BlockMean) -> PyTree:
        """The mean over these rows of what `block_mean` averages over some."""
        return in_pieces(block_mean, self) if is_staging() else block_mean(self)

    def each(self, for_each_row: BlockMean) -> PyTree:
        """A result for each row, stacked along the first axis."""
        return for_each_row(self)


def replace_rows(rows: PyTree, kept: jax.Array, stand_in: PyTree) -> PyTree:
    """`rows`, with the one row `stand_in` in place of each that is not `kept`."""

    def replace(column: jax.Array, row: jax.Array) -> jax.Array:
        chosen = jax.lax.broadcast_in_dim(kept, column.shape, (0,))
        return jax.lax.select(chosen, column, jax.lax.broadcast(row, column.shape[:1]))

    return jax.tree.map(replace, rows, stand_in)


def with_stand_ins(block_mean: BlockMean, batch: Batch, sound: Any = False) -> PyTree:
    """`block_mean(batch)`, with other rows for those that neither count nor are `sound`."""
    kept, mean = (batch.weights != 0) | sound, jax.jit(lambda batch: block_mean(batch))
    stand_in = jax.tree.map(lambda x: x[kept.argmax()], batch.rows)
    batch = batch._replace(rows=replace_rows(batch.rows, kept, stand_in))
    zeros = jax.tree.map(jnp.zeros_like, mean.eval_shape(batch))
    return jax.lax.cond(kept.any(), mean, lambda _: zeros, batch)


class Summable(abc.ABC):
    """Rows that compiled code sums a few blocks at a time, so that a pass can pause."""

    @abc.abstractmethod
    def empty_sum(self, like: PyTree) -> RunningSum:
        """A sum of no blocks, for a mean with the shapes of `like`."""

    @abc.abstractmethod
    def add_blocks(
        self, block_mean: BlockMean, total: RunningSum, first: Any, stop: Any, stride: Any
    ) -> RunningSum:
        """Adds to `total` the shares of the blocks in `range(first, stop, stride)`."""

    @abc.abstractmethod
    def count_blocks(self) -> int:
        """The number of blocks."""

    def collect(self, total: RunningSum) -> PyTree:
        """The mean, once every block has been added to `total`."""
        return total.total


class Part(NamedTuple):
    """Some rows, whose mean is their share of the mean over all rows.

    Attributes:
        rows: The rows. All parts have one shape, and so need one program.
        blocks: The blocks to add.
    """

    rows: Summable
    blocks: range


# A range or an array. Any further rows of a table are padding.
RowNumbers = Any
# Gives the parts of one pass over about one row in so many, and always the same ones.
Parts = Callable[[int], Iterator[Part]]
# Maps the number of a step to the source of its mini-batch, and to how many steps from
# there on may use that source.
Sampler = Callable[[Any], tuple["DataSource", int]]


class DataSource(abc.ABC):
    """Checked rows and their weights: arrays, files or shards. Each is a pytree.

    Attributes:
        size: The number of rows, n.
        weighted: Whether the rows have weights.
        mesh: The devices over which the rows are dealt, or `None`.
        converted: Whether the rows have their types for good, whatever JAX's settings.
        masked: Whether passes see other rows in place of those of weight zero. They do
            unless the weights were traced, and so may have a derivative.
        streamed: Whether each pass reads the rows anew, on a thread of its own.
        least_stride: A sample that is less thin than this costs as much as a whole pass.
    """

    size: int
    weighted: bool
    mesh: jax.sharding.Mesh | None
    converted = True
    masked = True
    streamed = False
    least_stride = 1

    @abc.abstractmethod
    def outline(self) -> "Arrays":
        """The shapes that the rows would have on one device, without their weights."""

    @abc.abstractmethod
    def take(self, indices: Any) -> Batch:
        """The rows at uniformly drawn `indices`, weighted to stay unbiased."""

    @abc.abstractmethod
    def draw(self, seed: Any, step: Any, count: int) -> Any:
        """A mini-batch drawn with replacement, or every row if `count` allows."""

    def mean(self, block_mean: BlockMean) -> PyTree:
        """The mean over all rows of what `block_mean` averages over some."""
        if not is_traced((self, block_mean)) and (
            keyed := keyed_by_trace(block_mean, self.example())
        ):
            return self.compiled_mean(keyed)
        return self.traced_mean(block_mean)

    @abc.abstractmethod
    def traced_mean(self, block_mean: BlockMean, stride: Any = None) -> PyTree:
        """`mean` inside a larger program, or the share of every `stride`-th block in it."""

    def require_in_memory(self) -> None:
        """Refuses rows that compiled code cannot read."""
        return

    def compiled_mean(self, block_mean: BlockMean) -> PyTree:
        """`mean` in a program of its own, which is kept for the next call."""
        return _mean(self, block_mean)

    def example(self) -> Batch:
        """The shapes of a batch of one row."""
        return Batch(self.outline().outline(1).data)

    def parts(self, sampled: bool) -> contextlib.AbstractContextManager[Parts]:
        """Opens the rows for passes that the host drives. Some may be `sampled`."""
        rows, count = self.resident, self.resident.count_blocks()
        return contextlib.nullcontext(
            lambda stride: iter([Part(rows, range(0, count, stride))])
        )

    @abc.abstractmethod
    def tables(self) -> Iterator[tuple[RowNumbers, Table]]:
        """This process's rows on the host, in tables that come with their rows' numbers."""

    def typical_row(self) -> Batch:
        """The shapes of a batch of one row, as it is held."""
        return self.example()

    @property
    def row_entries(self) -> float:
        """The numbers that a row holds."""
        return count_entries(self.typical_row())

    def for_parameters(self, count: int) -> Self:
        """The same rows, in blocks that suit so many parameters."""
        return self

    def fit(self, batch_size: int) -> int:
        """The size of the mini-batch that a request for `batch_size` rows gives."""
        return batch_size

    def sampler(
        self, seed: Any, batch_size: int
    ) -> contextlib.AbstractContextManager[Sampler]:
        """Opens the rows for steps that the host drives."""
        return contextlib.nullcontext(lambda step: (self, MAX_COUNT))

    @property
    def resident(self) -> Summable:
        """Rows of these shapes that are on the devices now, to trace a sum with."""
        assert isinstance(self, Summable)
        return self


@Program
def _mean(source: DataSource, block_mean: BlockMean) -> PyTree:
    return source.traced_mean(block_mean)
