"""A mean over rows that would take too much memory all at once."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from adaspider_jax._hardware import hardware
from adaspider_jax._jaxprs import working_bytes
from adaspider_jax._precision import full_precision, relaxed_on_cpu
from adaspider_jax._trees import PyTree, RunningSum, outline_of_rows


def piece_length(function: Callable[[Any], PyTree], batch: Any) -> int:
    """How many rows of `batch` the `function` may take at once."""

    def needed(count: int) -> int:
        return working_bytes(jax.make_jaxpr(function)(outline_of_rows(batch, count)))

    length, whole = batch.size, needed(batch.size)
    if whole <= (room := hardware().working_bytes) or length == 1:
        return length
    # What one row needs is mostly shared by all, as the gradient is.
    least = needed(1)
    each = max(1, (whole - least) // (length - 1))
    return min(length, max(1, max(room, least - each) // each))


@full_precision()
def in_pieces(mean: Callable[[Any], PyTree], batch: Any) -> PyTree:
    """`mean(batch)`, a few rows at a time if all at once take too much memory."""

    def rows(start: Any, count: int) -> Any:
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, count), batch)

    shared = jax.jit(lambda batch: mean(batch))  # Each shape is traced only once.
    whole = shared.trace(batch)
    fits = working_bytes(whole.jaxpr) <= hardware().working_bytes
    length = batch.size if fits else piece_length(shared, batch)
    if length == batch.size:
        return relaxed_on_cpu(shared, batch)

    def add(start: Any, count: int, total: RunningSum) -> RunningSum:
        return total.add(
            optax.tree.scale(count / batch.size, relaxed_on_cpu(shared, rows(start, count)))
        )

    pieces, rest = divmod(batch.size, length)
    total = jax.lax.fori_loop(
        0,
        pieces,
        lambda i, total: add(i * length, length, total),
        RunningSum.zeros_like(whole.out_info),
    )
    total = add(pieces * length, rest, total) if rest else total
    return jax.tree.map(lambda x, own: x.astype(own.dtype), total.total, whole.out_info)
