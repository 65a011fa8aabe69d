"""The mean over all rows, in blocks, so that neither memory nor error grows with n."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adaspider_jax._control_flow import any_lane, cond, select
from adaspider_jax._hardware import CPU, hardware
from adaspider_jax._trees import PyTree, RunningSum, home_of, wide_dtype, widen
from adaspider_jax.data.pieces import in_pieces
from adaspider_jax.data.source import Batch, BlockMean, Summable

# The loss of a row, with an exponential in it, takes as long as reading so many numbers.
ENTRIES_OF_A_LOSS = 20
_ENTRIES_PER_PARAMETER = 8
# A block has between these multiples of the usual rows. With fewer, products of matrices
# slow down. With more, XLA's scratch memory comes fresh from the system at every call.
_SHORTEST, _LONGEST = 1 / 4, 16


def block_size() -> int:
    """The usual rows in a block."""
    return hardware().block_rows


def block_size_for(parameters: int, row_entries: float) -> int:
    """Fewer for a cache, and more for an accelerator or if parameters swamp the rows."""
    (fewest, most), entries = hardware().block_entries, block_size() * max(row_entries, 1)
    merged = min(_ENTRIES_PER_PARAMETER * parameters // entries, _LONGEST)
    factor = max(_SHORTEST, min(1, most / entries), merged, fewest // entries)
    return int(block_size() * factor)


def count_blocks(size: int, longest: int | None) -> int:
    """How many blocks `size` rows make, with the usual rows or at most `longest`."""
    return -(-size // (longest or block_size()))


def zero_sum(like: PyTree, *stacked: int) -> RunningSum:
    """A sum of no terms in NumPy, or `stacked` such sums."""
    zeros = jax.tree.map(lambda x: np.zeros((*stacked, *x.shape), wide_dtype(x)), like)
    return RunningSum(zeros, zeros)


class Blocks(Summable):
    """Rows on one device, summed a block at a time.

    All blocks have one length, and so need one program. Where that does not divide the
    rows, neighbours share a row and count it half each.

    Attributes:
        longest: The most rows in a block, if not `block_size()`.
    """

    longest: int | None

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of rows."""

    def count_blocks(self, filled: int | None = None) -> int:
        """The number of blocks, or of those that hold the first `filled` rows."""
        count = count_blocks(self.size, self.longest)
        return count if filled is None else min(count, -(-filled // (self.size // count)))

    @abc.abstractmethod
    def block(self, start: Any, count: int) -> Batch:
        """`count` consecutive rows."""

    def share(self, block_mean: BlockMean, index: Any) -> PyTree:
        """The share that one block has in the mean."""
        count = self.count_blocks()
        length, longer = divmod(self.size, count)
        if not longer:
            batch = self.block(index * length, length)
        else:
            start, length = index * length + jnp.minimum(index, longer - 1), length + 1
            batch, places = self.block(start, length), jnp.arange(length)
            halved = (places == 0) & (index >= longer)
            halved |= (places == length - 1) & (index >= longer - 1) & (index < count - 1)
            weights = 1.0 if batch.weights is None else batch.weights
            batch = batch._replace(weights=jnp.where(halved, weights / 2, weights))
        return optax.tree.scale(length / self.size, widen(in_pieces(block_mean, batch)))

    def empty_sum(self, like: PyTree) -> RunningSum:
        """A sum of no blocks."""
        home, zeros = home_of(self), zero_sum(like)
        # A CPU reads NumPy's zeros in place, and any other device is sent them once.
        return zeros if home is None and hardware() is CPU else jax.device_put(zeros, home)

    def add_blocks(
        self, block_mean: BlockMean, total: RunningSum, first: Any, stop: Any, stride: Any
    ) -> RunningSum:
        """Adds to `total` the shares of the blocks in `range(first, stop, stride)`."""

        def add(carry: tuple[Any, RunningSum]) -> tuple[Any, RunningSum]:
            index, total = carry
            return index + stride, total.add(self.share(block_mean, index))

        return jax.lax.while_loop(lambda carry: carry[0] < stop, add, (first, total))[1]

    def traced_mean(self, block_mean: BlockMean, stride: Any = None) -> PyTree:
        """The mean over all rows, or the share of every `stride`-th block in it."""
        if (count := self.count_blocks()) == 1:
            return self.share(block_mean, 0)
        share = jax.jit(lambda index: self.share(block_mean, index))

        def add(index: Any, total: RunningSum) -> RunningSum:
            if stride is None:
                return total.add(share(index))
            # Lanes with different strides still share the rows of each block.
            wanted = index % stride == 0
            return cond(
                any_lane(wanted),
                lambda: select(wanted, total.add(share(index)), total),
                lambda: total,
            )

        empty = RunningSum.zeros_like(share.eval_shape(0))
        return jax.lax.fori_loop(0, count, add, empty).total
