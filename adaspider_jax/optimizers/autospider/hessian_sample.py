"""The base of the preconditioner, from the exact Hessians of a few mini-batches.

With few parameters it is the inverse of their mean, as in Dereziński's (2022) variance-
reduced Newton method. With any number, it rescales parameters whose units are uneven.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adaspider_jax._control_flow import cond
from adaspider_jax._trees import ratio
from adaspider_jax.data.sampling import random_bits
from adaspider_jax.optimizers.autospider.flat_oracle import FlatOracle
from adaspider_jax.optimizers.autospider.preconditioner import PAIRS, Dense, Preconditioner
from adaspider_jax.optimizers.autospider.vectors import dot, totals

# Up to this many parameters, a matrix costs less than the epochs that it saves.
MAX_DENSE = 128
_ROWS_PER_PARAMETER = 20
# The mean square of this many products with random signs is right to about a half.
_PRODUCTS = 8
# Units change only if curvatures are typically this far from their middle, or one is the
# square of that above it. Closer than that the user's units are better, since a penalty
# is uniform in them.
_UNEVEN = 30.0
# Once they have been changed, rounds go on until the curvatures are this even.
_SETTLED = 3.0
# Each round halves the logarithm of the units' error.
_MAX_ROUNDS = 6


class HessianSample(NamedTuple):
    """Mini-batch Hessians, in the preconditioner's units.

    Attributes:
        active: Whether the next step adds to the sample.
        wait: Epochs until another sample may begin.
        interval: The wait after that one. It doubles each time.
        round: Samples in a row so far. All but the last have changed the units.
        rescaled: Whether the units have ever been changed.
        batches: The mini-batches in this one.
        matrix: The sum of their Hessians, if there are few parameters.
        vector: The alternating sum of their diagonals, or with many parameters the sum of
            the squares of their products with random signs.
    """

    active: jax.Array
    wait: jax.Array
    interval: jax.Array
    round: jax.Array
    rescaled: jax.Array
    batches: jax.Array
    matrix: jax.Array | None
    vector: jax.Array

    @classmethod
    def idle(cls, size: int, dtype: Any) -> "HessianSample":
        """A sample that may begin after the first epoch."""
        matrix = jnp.zeros((size, size), dtype) if size <= MAX_DENSE else None
        wait, interval, first_round, batches = map(jnp.int32, (0, 2, 0, 0))
        active, rescaled = jnp.array(False), jnp.array(False)
        return cls(
            active,
            wait,
            interval,
            first_round,
            rescaled,
            batches,
            matrix,
            jnp.zeros(size, dtype),
        )

    def after_epoch(self, wanted: jax.Array) -> "HessianSample":
        """Begins a sample if one is `wanted` and the last is long enough ago."""
        active = wanted & (self.wait <= 1)
        return self._replace(
            active=active,
            wait=jnp.where(active, self.interval, jnp.maximum(self.wait - 1, 0)),
            interval=jnp.where(active, jnp.minimum(2 * self.interval, 64), self.interval),
            round=jnp.int32(0),
        )

    def add(
        self, flat: FlatOracle, preconditioner: Preconditioner, step: Any
    ) -> "HessianSample":
        """Adds the oracle's mini-batch, unless its Hessian is not finite."""
        # The scale keeps the products near 1, where float32 can square them.
        units = preconditioner.scaling * jnp.sqrt(preconditioner.scale)
        if self.matrix is None:
            signs = jnp.where(random_bits((0,), step, len(units), stream=2) >> 31, 1, -1)
            squares = jnp.square(units * flat.hvp(units * signs))
            vector = self.vector + jnp.where(jnp.isfinite(squares), squares, 0)
            return self._replace(batches=self.batches + 1, vector=vector)
        # A loss made of kinks has no Hessian, but its gradients spread as one would
        # (Berndt, Hall, Hall and Hausman, 1974).
        hessian = units * flat.hvps(jnp.diag(units)) + flat.outer_products(units) / 10
        hessian = jnp.where(jnp.isfinite(hessian), hessian, 0)
        vector = jnp.diagonal(hessian) - self.vector
        return self._replace(
            batches=self.batches + 1, matrix=self.matrix + hessian, vector=vector
        )

    def is_complete(self, size: int, batch_size: int) -> jax.Array:
        """Whether there are enough mini-batches, for a problem of `size` rows."""
        if self.matrix is None:
            return self.batches >= max(_PRODUCTS, size // 100 // batch_size)
        rows = min(max(_ROWS_PER_PARAMETER * len(self.vector), 256, size // 100), size // 2)
        return self.batches >= 2 * -(-rows // (2 * batch_size))

    def conclude(
        self, preconditioner: Preconditioner, batch_size: int
    ) -> tuple["HessianSample", Preconditioner]:
        """Ends a round, with new units and another round, or with the dense matrix."""
        if self.matrix is None:
            # Bradley and Murray's (2011) estimate of the length of each row.
            curvatures = jnp.sqrt(self.vector / self.batches)
        else:
            curvatures = jnp.abs(jnp.diagonal(self.matrix)) / self.batches
        # The exact pairs bound the diagonal from below, for rows that were not drawn too.
        changes = (
            preconditioner.changes * preconditioner.coupling.reshape(-1, 1)[:: PAIRS + 1]
        )
        exact = preconditioner.scale * jnp.square(preconditioner.scaling * changes).max(
            axis=0
        )
        stiffness = jnp.maximum(curvatures, exact)

        seen = stiffness > 0
        logs = jnp.where(seen, jnp.log(stiffness), 0)
        # A mere lower bound says nothing of how far the curvatures are from their middle.
        measured = jnp.where(curvatures > 0, logs, 0)
        count, firsts, seconds = totals(curvatures > 0, measured, measured**2)
        logs = jnp.where(seen, logs - firsts / count, 0)
        spread = jnp.maximum(
            jnp.sqrt(seconds / count - (firsts / count) ** 2), logs.max() / 2
        )
        uneven = spread > jnp.log(jnp.where(self.rescaled, _SETTLED, _UNEVEN))
        uneven &= self.round < _MAX_ROUNDS - 1
        # A lower bound alone may shrink a unit, but not grow it.
        logs = jnp.where(curvatures > 0, logs, jnp.maximum(logs, 0))
        factors = jnp.where(uneven, jnp.exp(-logs / 2), 1)
        preconditioner = preconditioner._replace(scaling=preconditioner.scaling * factors)

        if (dense := preconditioner.dense) is not None:
            known = curvatures.any()
            inverse = cond(
                known,
                lambda: self._inverse(factors, batch_size),
                lambda: dense.inverse,
            )
            preconditioner = preconditioner._replace(dense=Dense(inverse, known))
        cleared = jax.tree.map(jnp.zeros_like, (self.batches, self.matrix, self.vector))
        again = uneven & (self.matrix is None)
        sample = HessianSample(
            again,
            self.wait,
            self.interval,
            self.round + 1,
            self.rescaled | uneven,
            *cleared,
        )
        return sample, preconditioner.rescale()

    def _inverse(self, factors: jax.Array, batch_size: int) -> jax.Array:
        """The damped inverse of the matrix in new units, its negative part turned over."""
        assert self.matrix is not None
        diagonal = jnp.abs(jnp.diagonal(self.matrix))
        matrix = factors[:, None] * self.matrix * factors
        values, axes = jnp.linalg.eigh(matrix / (diagonal * factors**2).mean())
        # A direction that the rows leave out gets the curvature of one typical row. That
        # risk is as great as the even and the odd mini-batches disagree on any parameter.
        risk = jnp.minimum(jnp.abs(ratio(self.vector, diagonal)).max(), 1) ** 2
        damping = risk * len(values) / (self.batches * batch_size)
        damping = jnp.maximum(damping, 8 * len(values) * jnp.finfo(values.dtype).eps)
        return dot(axes / (jnp.abs(values) + damping), axes.T)
