"""The compiled loop of steps, which deals small mini-batches many at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.problem.rows import Batch
from adaspider_jax.problem.shards import Shards
from adaspider_jax.solve.kernel import in_one_kernel

# Anything with a `step`, the number of the next mini-batch.
Carry = TypeVar("Carry", bound=Any)

# A hand of mini-batches stays in a CPU's cache until it has been played.
_HAND_BYTES = 2**16
_SMALLEST_HAND, _LARGEST_HAND = 8, 256
# Fewer steps in an epoch would not repay the compilation of a second loop.
_MANY_STEPS = 256


def hand_size(problem: FiniteSum, batch_size: int) -> int | None:
    """How many mini-batches to gather at once, if they are small and many enough."""
    if (
        jax.default_backend() != "cpu"
        or isinstance(problem.rows, Shards)
        or problem.size < _MANY_STEPS * batch_size
    ):
        return None
    batch = jax.eval_shape(lambda: problem.rows.draw((0, 0), jnp.uint32(0), batch_size))
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(batch))
    count = min(_HAND_BYTES // max(size, 1), _LARGEST_HAND)
    return count if count >= _SMALLEST_HAND else None


def step_while(
    goes_on: Callable[[Carry], jax.Array],
    take: Callable[[Carry, Batch], Carry],
    carry: Carry,
    problem: FiniteSum,
    seed: Any,
    batch_size: int,
) -> Carry:
    """Hands `take` one mini-batch after another, for as long as `goes_on`.

    Fetching rows from all over memory is mostly waiting, and the waits for a hand of
    them overlap. The mini-batches are the same however they are dealt.
    """

    def draw(step: jax.Array) -> Batch:
        return problem.rows.draw(seed, step, batch_size)

    count = hand_size(problem, batch_size)
    if count is None:
        return jax.lax.while_loop(goes_on, lambda now: take(now, draw(now.step)), carry)

    def play_a_hand(start: Carry) -> Carry:
        hand = jax.vmap(draw)(start.step + jnp.arange(count, dtype=jnp.uint32))

        def holds_more(now: Carry) -> jax.Array:
            return goes_on(now) & (now.step - start.step < count)

        def play(now: Carry) -> Carry:
            return take(now, jax.tree.map(lambda x: x[now.step - start.step], hand))

        return in_one_kernel(lambda: jax.lax.while_loop(holds_more, play, start))

    return jax.lax.while_loop(goes_on, play_a_hand, carry)
