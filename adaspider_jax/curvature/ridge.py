"""An upper bound on what conjugate gradients have left, for a convex loss with a ridge.

If the rest of each row's loss is convex, the Hessian A is at least the ridge's diagonal D,
and a residual r hides rᵀA⁻¹r ≤ rᵀD⁻¹r. A few parameters, such as intercepts, may have no
ridge. They are eliminated first, and the Schur complement is still at least D.
"""

from collections.abc import Callable
from typing import NamedTuple

from adaspider_jax._control_flow import namespace, when, while_loop
from adaspider_jax._trees import is_traced
from adaspider_jax.curvature.model import divide
from adaspider_jax.curvature.objective import Array, Objective, Point

_MOST_UNPENALISED = 16


class Ridge(NamedTuple):
    """A lower bound on the Hessian, in scaled units.

    Attributes:
        holds: Whether there is such a bound.
        inverse: Of the ridge's diagonal, and zero for the parameters that have none.
        axes: Rows that span those parameters, and are orthonormal in the Hessian.
        images: The Hessian times each of them.
        products: The products that it took to find.
    """

    holds: Array
    inverse: Array
    axes: Array
    images: Array
    products: Array

    def hidden(self, residual: Array) -> Array:
        """At most this much of the decrement is left, if the bound `holds`."""
        along = self.axes @ residual
        return along @ along + (residual - along @ self.images) ** 2 @ self.inverse


def measure(
    objective: Objective,
    point: Point,
    scale: Array,
    apply: Callable[[Array], Array],
    signs: Array,
    softest: float,
) -> Ridge | None:
    """The bound at `point`, or `None` if the loss has no penalty.

    `apply` multiplies by the Hessian of the parameters over `scale`, and `signs` are
    random. A curvature below `softest` counts as none.
    """
    if not objective.penalised:
        return None
    xp, size = namespace(scale), len(scale)
    plain, signed = objective.penalty_hvps(point.x, xp.stack([xp.ones_like(scale), signs]))
    diagonal = plain * scale**2
    bare = (scale > 0) & (diagonal <= softest)
    usable = (signed == signs * plain).all() & (plain >= 0).all()
    usable &= bare.sum() <= _MOST_UNPENALISED
    convex = when(
        usable,
        lambda: objective.are_rows_convex(point.x, scale * signs, diagonal.sum()),
        xp.asarray(False),
    )
    count = bare.sum() * convex
    # Under a trace the shapes are fixed, and spare rows ride along as zeros.
    rows = xp.arange(min(size, _MOST_UNPENALISED) if is_traced(count) else count)
    units = (bare & (bare.cumsum() == rows[:, None] + 1)).astype(scale.dtype)

    def add(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        done, images = carry
        return done + 1, xp.where((rows == done)[:, None], apply(units[done]), images)

    _, images = while_loop(lambda carry: carry[0] < count, add, (0 * count, 0 * units))
    curvatures, vectors = xp.linalg.eigh(images @ units.T)
    whiten = (vectors / xp.maximum(curvatures, softest) ** 0.5).T
    inverse = divide(1, xp.where(bare, 0, diagonal))
    return Ridge(convex, inverse, whiten @ units, whiten @ images, count + usable)
