"""The compiled loop of steps, which prefetches small mini-batches many at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from adaspider_jax._compat import in_one_kernel
from adaspider_jax._control_flow import while_loop
from adaspider_jax.data.source import Batch
from adaspider_jax.problem.finite_sum import FiniteSum

# Anything with a `step`, the number of the next mini-batch.
Carry = TypeVar("Carry", bound=Any)

# Prefetched mini-batches stay in a CPU's cache until they have been used.
_PREFETCH_BYTES = 2**16
_FEWEST_PREFETCHED, _MOST_PREFETCHED = 8, 256
# Fewer steps in an epoch would not repay the compilation of a second loop.
_MANY_STEPS = 256


def prefetch_count(problem: FiniteSum, batch_size: int) -> int | None:
    """How many mini-batches to gather at once, if they are small and many enough."""
    if (
        jax.default_backend() != "cpu"
        or problem.source.mesh is not None
        or problem.size < _MANY_STEPS * batch_size
    ):
        return None
    batch = jax.eval_shape(lambda: problem.source.draw((0, 0), jnp.uint32(0), batch_size))
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(batch))
    count = min(_PREFETCH_BYTES // max(size, 1), _MOST_PREFETCHED)
    return count if count >= _FEWEST_PREFETCHED else None


def step_while(
    goes_on: Callable[[Carry], jax.Array],
    take: Callable[[Carry, Batch], Carry],
    carry: Carry,
    problem: FiniteSum,
    seed: Any,
    batch_size: int,
    prefetch: bool = True,
) -> Carry:
    """Gives `take` one mini-batch after another, for as long as `goes_on`.

    Fetching rows from all over memory is mostly waiting, and the waits for many
    mini-batches overlap. They are the same however many are fetched at once. A loop that
    may be batched must not `prefetch`.
    """

    def draw(step: jax.Array) -> Batch:
        return problem.source.draw(seed, step, batch_size)

    count = prefetch_count(problem, batch_size) if prefetch else None
    if count is None:
        return while_loop(goes_on, lambda now: take(now, draw(now.step)), carry)

    def prefetch_and_step(start: Carry) -> Carry:
        batches = jax.vmap(draw)(start.step + jnp.arange(count, dtype=jnp.uint32))

        def holds_more(now: Carry) -> jax.Array:
            return goes_on(now) & (now.step - start.step < count)

        def step(now: Carry) -> Carry:
            return take(now, jax.tree.map(lambda x: x[now.step - start.step], batches))

        return in_one_kernel(lambda: jax.lax.while_loop(holds_more, step, start))

    return jax.lax.while_loop(goes_on, prefetch_and_step, carry)
