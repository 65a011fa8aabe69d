"""The sizes that suit a kind of device. They change the speed of a run, not its answer."""

from typing import NamedTuple

import jax


class Hardware(NamedTuple):
    """What decides how work is cut up.

    Attributes:
        block_rows: The rows in a block, unless their length is a reason for other sizes.
        block_entries: The fewest and the most numbers that a block should have.
        working_bytes: The most for the intermediate values of rows worked on together.
        launch: So many entries of a vector could be written while a step only starts.
        products: How many times faster than the host it multiplies matrices.
    """

    block_rows: int
    block_entries: tuple[int, int]
    working_bytes: int
    launch: int
    products: int


# A block stays in one core's cache. XLA would share a larger one out among the cores, at a
# loss.
CPU = Hardware(1024, (0, 2**15), 2**28, 0, 1)
# Each kernel and each branch waits for the host, so work comes in few, large parts.
ACCELERATOR = Hardware(8192, (2**26, 2**62), 2**31, 2**27, 256)


def hardware() -> Hardware:
    """That of JAX's default device."""
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR
