"""Sample weights, and drawing rows in proportion to them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adaspider_jax._trees import is_traced
from adaspider_jax.data import conversion
from adaspider_jax.data.sampling import random_below


class Weights(NamedTuple):
    """Checked weights.

    Attributes:
        values: One for each row, with a mean of 1.
        tickets: Their running sum in whole numbers, which unlike floats add exactly.
        heaviest: A row that counts. It stands in for those that do not, because a
            weight of zero hides a row's loss but not its NaN gradient.
        mean: Their mean, if they are a `part` of the weights and it is not 1.
    """

    values: jax.Array
    tickets: jax.Array
    heaviest: jax.Array
    mean: jax.Array | None = None

    def part(self, rows: np.ndarray) -> "Weights":
        """Those of some `rows`, at the same scale."""
        values = self.values[rows]
        tickets = _tickets(values, len(self.values))
        return Weights(values, tickets, values.argmax(), values.mean())

    def draw(self, seed: Any, step: Any, count: int) -> jax.Array:
        """`count` row numbers, each in proportion to its weight."""
        drawn = random_below(seed, step, count, self.tickets[-1])
        return jnp.searchsorted(self.tickets, drawn, side="right")


def as_weights(weights: Any, size: int) -> Weights:
    """Checks one weight for each of `size` rows, as far as their values can be seen."""
    weights = conversion.as_numbers(weights, "weights")
    require_one_for_each_row(weights.shape, size)
    require_weights(weights)
    xp: Any = jnp if is_traced(weights) else np
    weights = xp.asarray(weights, float)
    if xp is np:
        require_some_weight(weights.max())
    else:
        weights = jnp.where(weights < 0, jnp.nan, weights)
    # Only their ratios matter, so scale them first: 1e300 and 1e-300 both fit then.
    weights = weights / weights.max()
    weights = (weights / weights.mean()).astype(jax.dtypes.canonicalize_dtype(float))
    # A row that does not count in float32 counts in no precision.
    if xp is np:
        weights = np.where(weights.astype(np.float32) == 0, 0, weights)
    return Weights(weights, _tickets(weights, size), weights.argmax())


def _tickets(weights: Any, size: int) -> Any:
    xp: Any = jnp if is_traced(weights) else np
    shares = xp.ceil(xp.asarray(weights, float) * (2**30 / size)).astype(np.uint32)
    return shares.cumsum(dtype=np.uint32)


def require_one_for_each_row(shape: tuple[int, ...], size: int) -> None:
    """Refuses weights of any shape but `(size,)`."""
    if shape != (size,):
        raise ValueError(f"weights has shape {shape}. Pass one for each row: ({size},).")


def require_weights(weights: Any, first_row: int = 0) -> None:
    """Refuses complex weights, and any that are visibly negative or not finite."""
    if jnp.iscomplexobj(weights):
        raise TypeError("weights are complex. Pass real ones, such as their magnitudes.")
    if is_traced(weights):
        return
    weights = np.asarray(weights, float)
    bad = ~np.isfinite(weights) | (weights < 0)
    if bad.any():
        raise ValueError(
            f"weights holds {weights[bad.argmax()]} in row {first_row + bad.argmax()}. "
            "Weights must be finite and not negative: use zero to drop a row."
        )


def require_some_weight(largest: float) -> None:
    """Refuses weights of which the largest is zero."""
    if not largest:
        raise ValueError("All weights are zero. Give some row a positive weight.")
