"""Non-smooth terms and constraints, for `prox=`.

A term covers each array under its place in the parameters. To leave some alone, pass
a pytree prefix, such as `{"w": l1(0.1), "b": None}`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adaspider_jax._trees import is_traced, ratio

__all__ = ["Prox", "box", "group_l1", "l1", "non_negative"]

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prox:
    """A convex term h, applied to each array of the parameters that it covers.

    Attributes:
        value: `value(x, *args)` is h(x), a scalar. For a constraint it is zero: the
            library keeps x inside.
        apply: `apply(x, step, *args)` minimises step·h(z) + ‖z - x‖²/2 over z. With a
            step of zero it moves x only to meet a constraint.
        args: Arrays or numbers, such as a strength. They are traced, so that new
            values compile nothing.
        elementwise: Whether h is a sum over the entries of x. `step` may then be an
            array shaped like x, which is faster where features differ in scale.
        slope: `slope(x, grad, *args)` is the shortest vector in grad + ∂h(x), by which
            a run is judged. By default it is measured with `apply`.
        share: For a term that couples entries, `share(step, *args)` lowers a step for
            each entry to one that `apply` takes. The default is the smallest of them.

    Examples:
        The constraint ‖x‖ ≤ radius:

        >>> import jax.numpy as jnp, adaspider_jax as asj
        >>> def project(x, step, radius):
        ...     return x * radius / jnp.maximum(radius, jnp.linalg.norm(x))
        >>> ball = asj.prox.Prox(lambda x, radius: 0.0, project, args=(1.0,))
        >>> loss = lambda x, a: jnp.sum((x - a) ** 2)
        >>> result = asj.minimize(loss, jnp.zeros(2), [[2.0, 4.0], [4.0, 4.0]], prox=ball)
        >>> [round(float(x), 2) for x in result.params]
        [0.6, 0.8]
    """

    value: Callable[..., Any] = dataclasses.field(metadata=_STATIC)
    apply: Callable[..., Any] = dataclasses.field(metadata=_STATIC)
    args: tuple[Any, ...] = ()
    elementwise: bool = dataclasses.field(default=False, metadata=_STATIC)
    slope: Callable[..., Any] | None = dataclasses.field(default=None, metadata=_STATIC)
    share: Callable[..., Any] | None = dataclasses.field(default=None, metadata=_STATIC)


def l1(strength: Any) -> Prox:
    """The term Σ strength·|x|, which sets entries to exactly zero.

    Args:
        strength: A number, or an array that broadcasts to the parameters. An entry
            with a strength of zero, such as an intercept, is not penalised.

    Examples:
        >>> import jax.numpy as jnp, adaspider_jax as asj
        >>> loss = lambda x, a: jnp.sum((x - a) ** 2) / 2
        >>> data = [[2.0, 0.1], [4.0, 0.3]]
        >>> result = asj.minimize(loss, jnp.zeros(2), data, prox=asj.prox.l1(0.5))
        >>> round(float(result.params[0]), 2), float(result.params[1])
        (2.5, 0.0)
    """
    return Prox(_l1_value, _l1_apply, (_as_strength(strength),), True, _l1_slope)


def _l1_value(x: jax.Array, strength: Any) -> jax.Array:
    return jnp.sum(_fit("strength", strength, x) * jnp.abs(x))


def _l1_apply(x: jax.Array, step: Any, strength: Any) -> jax.Array:
    threshold = step * _fit("strength", strength, x)
    return x - jnp.clip(x, -threshold, threshold)


def _l1_slope(x: jax.Array, grad: jax.Array, strength: Any) -> jax.Array:
    elsewhere = grad + _fit("strength", strength, grad) * jnp.sign(x)
    return jnp.where(x == 0, _l1_apply(grad, 1, strength), elsewhere)


def group_l1(
    strength: Any, axis: int | tuple[int, ...] | None = None, *, groups: Any = None
) -> Prox:
    """The term Σ strength·‖group‖, which sets whole groups of entries to exactly zero.

    With neither `axis` nor `groups`, each array is one group.

    Args:
        strength: A number, or one for each group: in the order of the sorted labels,
            or shaped like the array without `axis`. To weigh groups by the square
            root of their size, as some texts do, multiply it in here.
        axis: The axes that each norm runs over. With 1, a matrix's rows are the groups.
        groups: A label for each entry, a number or a string, in an array that
            broadcasts to the parameters. Entries with equal labels form a group.

    Examples:
        >>> import jax.numpy as jnp, adaspider_jax as asj
        >>> loss = lambda x, a: jnp.sum((x - a) ** 2) / 2
        >>> term = asj.prox.group_l1(1.0, groups=["size", "size", "age"])
        >>> result = asj.minimize(loss, jnp.zeros(3), [[3.0, 4.0, 0.5]], prox=term)
        >>> [round(float(x), 2) for x in result.params]
        [2.4, 3.2, 0.0]

    """
    strength = _as_strength(strength)
    if groups is not None and axis is not None:
        raise ValueError("Pass either axis or groups to group_l1, not both.")
    grouping = _along(axis) if groups is None else _labelled(groups)
    args = (strength, grouping)
    return Prox(_group_value, _group_apply, args, False, _group_slope, _group_share)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Along:
    """Groups that run along some axes."""

    axes: tuple[int, ...] | None

    def sum(self, x: jax.Array) -> jax.Array:
        return jnp.sum(x, self._axes(x))

    def min(self, x: jax.Array) -> jax.Array:
        return jnp.min(x, self._axes(x), initial=jnp.inf)

    def spread(self, per_group: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(jnp.expand_dims(per_group, self._axes(x)), x.shape)

    def _axes(self, x: jax.Array) -> tuple[int, ...]:
        if self.axes is None:
            return tuple(range(x.ndim))
        if not all(-x.ndim <= axis < x.ndim for axis in self.axes):
            raise ValueError(
                f"axis={self.axes} does not fit an array of shape {x.shape}. Choose "
                "another axis, or put None in that array's place in prox."
            )
        return self.axes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Labelled:
    """Groups given by a number from 0 to `count - 1` for each entry."""

    codes: Any
    count: int = dataclasses.field(metadata=_STATIC)

    def sum(self, x: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(x.ravel(), self._codes(x).ravel(), self.count)

    def min(self, x: jax.Array) -> jax.Array:
        return jax.ops.segment_min(x.ravel(), self._codes(x).ravel(), self.count)

    def spread(self, per_group: jax.Array, x: jax.Array) -> jax.Array:
        return per_group[self._codes(x)]

    def _codes(self, x: jax.Array) -> jax.Array:
        return _fit("groups", self.codes, x, jnp.int32)


def _along(axis: Any) -> _Along:
    if axis is None:
        return _Along(None)
    axes = np.atleast_1d(axis)
    if axes.dtype.kind not in "iu" or axes.ndim > 1 or isinstance(axis, list | np.ndarray):
        raise TypeError(
            f"axis must be an integer or a tuple of them, not {axis!r}. Pass a label "
            "for each entry as groups=."
        )
    return _Along(tuple(axes.tolist()))


def _labelled(groups: Any) -> _Labelled:
    try:
        labels, codes = np.unique(np.asarray(groups), return_inverse=True)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "groups must hold one label for each entry, all numbers or all strings, "
            "such as [0, 0, 1]. It takes no lists of indices, and cannot be traced."
        ) from error
    if codes.ndim == 0 or (labels != labels).any():
        raise ValueError("groups must hold a label for each entry, and none may be NaN.")
    return _Labelled(codes.astype(np.int32), len(labels))


def _norms(x: jax.Array, groups: Any) -> jax.Array:
    squares = groups.sum(jnp.square(x))
    # The derivative of a root is not finite at zero.
    return jnp.sqrt(jnp.where(squares == 0, 1, squares)) * (squares != 0)


def _group_value(x: jax.Array, strength: Any, groups: Any) -> jax.Array:
    norms = _norms(x, groups)
    return jnp.sum(_fit("strength", strength, norms, each="group") * norms)


def _group_apply(x: jax.Array, step: Any, strength: Any, groups: Any) -> jax.Array:
    norms = _norms(x, groups)
    strength = groups.spread(_fit("strength", strength, norms, each="group"), x)
    threshold, norms = step * strength, groups.spread(norms, x)
    return jnp.where(norms < threshold, 0, x - threshold * ratio(x, norms))


def _group_slope(x: jax.Array, grad: jax.Array, strength: Any, groups: Any) -> jax.Array:
    x = x.astype(grad.dtype)
    norms = _norms(x, groups)
    pull = groups.spread(_fit("strength", strength, norms, each="group"), x)
    norms = groups.spread(norms, x)
    at_zero = _group_apply(grad, 1, strength, groups)
    return jnp.where(norms == 0, at_zero, grad + pull * ratio(x, norms))


def _group_share(step: jax.Array, strength: Any, groups: Any) -> jax.Array:
    return groups.spread(groups.min(step), step)


def box(lower: Any = None, upper: Any = None) -> Prox:
    """The constraint lower ≤ x ≤ upper. A start outside it is moved to the nearest point.

    Args:
        lower: A number, or an array that broadcasts to the parameters. `None`, or
            minus infinity in an entry, sets no bound.
        upper: Likewise.

    Examples:
        >>> import adaspider_jax as asj
        >>> loss = lambda x, a: (x - a) ** 2
        >>> float(asj.minimize(loss, 0.0, [1.0, 5.0], prox=asj.prox.box(-2, 2)).params)
        2.0
    """
    lower = _as_numbers("lower", -math.inf if lower is None else lower)
    upper = _as_numbers("upper", math.inf if upper is None else upper)
    try:
        np.broadcast_shapes(lower.shape, upper.shape)
    except ValueError as error:
        raise ValueError(
            f"lower has shape {lower.shape} and upper {upper.shape}. Give each as one "
            "number, or as one for each entry."
        ) from error
    if not is_traced((lower, upper)):
        low, high = np.broadcast_arrays(lower, upper)
        empty = ~(low <= high) | (low == math.inf) | (high == -math.inf)
        if empty.any():
            raise ValueError(
                f"No number lies between lower={low[empty][0]} and upper={high[empty][0]}. "
                "Keep lower ≤ upper, and write -inf or inf where there is no bound."
            )
    return Prox(_box_value, _box_apply, (lower, upper), True, _box_slope)


def non_negative() -> Prox:
    """The constraint x ≥ 0.

    Examples:
        >>> import adaspider_jax as asj
        >>> loss = lambda x, a: (x - a) ** 2
        >>> result = asj.minimize(loss, 1.0, [-1.0, -5.0], prox=asj.prox.non_negative())
        >>> float(result.params)
        0.0
    """
    return box(0.0)


def _box_value(x: jax.Array, lower: Any, upper: Any) -> float:
    return 0.0


def _box_apply(x: jax.Array, step: Any, lower: Any, upper: Any) -> jax.Array:
    return jnp.clip(x, _fit("lower", lower, x), _fit("upper", upper, x))


def _box_slope(x: jax.Array, grad: jax.Array, lower: Any, upper: Any) -> jax.Array:
    # The bounds are rounded as x is, or a bfloat16 x might never reach one.
    lower, upper = _fit("lower", lower, x), _fit("upper", upper, x)
    blocked = ((x <= lower) & (grad > 0)) | ((x >= upper) & (grad < 0))
    return jnp.where(blocked, 0, grad)


def _as_numbers(name: str, value: Any) -> Any:
    """One type for 1, 1.0 and a NumPy scalar, so that they share compiled code."""
    if is_traced(value):
        return jnp.asarray(value, float)
    try:
        return np.asarray(value).astype(float, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a number or an array of numbers, not {value!r}. To treat "
            "the arrays of params differently, pass a pytree of terms as prox."
        ) from error


def _as_strength(strength: Any) -> Any:
    strength = _as_numbers("strength", strength)
    if not is_traced(strength):
        bad = ~np.isfinite(strength) | (strength < 0)
        if bad.any():
            raise ValueError(
                f"strength must be finite and zero or positive, not {strength[bad][0]}."
            )
    return strength


def _fit(
    name: str, value: Any, x: jax.Array, dtype: Any = None, each: str = "entry"
) -> jax.Array:
    """`value` in the shape of `x`. Plain broadcasting could enlarge `x` instead."""
    value = jnp.asarray(value, dtype or jnp.result_type(x))
    try:
        return jnp.broadcast_to(value, jnp.shape(x))
    except ValueError as error:
        raise ValueError(
            f"{name} has shape {value.shape}, which does not broadcast to one for each "
            f"{each}, {jnp.shape(x)}. Reshape it, or pass a pytree as prox, with a term "
            "or None for each array."
        ) from error
