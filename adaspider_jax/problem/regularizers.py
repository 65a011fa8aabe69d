"""Applies the problem's regularizers, or non-smooth terms, to a pytree of parameters.

`prox` is what `prox=` was given: a `Prox`, `None`, or a pytree prefix of them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from adaspider_jax._cache_keys import Keyed, fingerprint
from adaspider_jax._precision import full_precision
from adaspider_jax._trees import PyTree, as_arrays, ratio, wide_dtype, widen
from adaspider_jax.prox import Prox

_FUNCTIONS = ("value", "apply", "slope", "share")
# Wide enough for any units of the loss and the parameters that float32 can square.
_TRIAL_STEPS = 16.0 ** np.arange(-16, 17)
# Beyond this, a norm inside `apply` may overflow.
_LONGEST_MOVE = 2.0**48
# The error that a user's `apply` may make, in units of the last place.
_ROUNDINGS = 8


def value(prox: PyTree, params: PyTree) -> Any:
    """The sum of the terms at `params`."""
    return sum(jax.tree.leaves(_map(_value, lambda x: 0.0, prox, widen(params))))


def admissible(prox: PyTree, steps: PyTree) -> PyTree:
    """`steps`, one for each leaf or entry, made equal where a term couples entries."""

    def shared(term: Prox, step: Any) -> Any:
        if term.elementwise or jnp.ndim(step) == 0:
            return step
        if term.share is None:
            return jnp.min(step) if jnp.size(step) else jnp.zeros((), step.dtype)
        return term.share(step, *term.args)

    return _map(shared, lambda step: step, prox, steps)


def apply(prox: PyTree, point: PyTree, steps: PyTree) -> PyTree:
    """The proximal operator at `point`, for `admissible` steps."""
    point = as_arrays(point)
    return optax.tree.cast_like(_map(_apply, lambda x, step: x, prox, point, steps), point)


def project(prox: PyTree, params: PyTree) -> PyTree:
    """The nearest point that meets the constraints."""
    return apply(prox, params, jax.tree.map(lambda _: 0.0, params))


def snap(prox: PyTree, params: PyTree) -> PyTree:
    """`project` for the terms on single entries, after a step has been rounded.

    A term that couples entries would spread the rounding over all, exact zeros too.
    """

    def of_term(term: Prox, x: jax.Array) -> jax.Array:
        return _apply(term, x, 0.0) if term.elementwise else x

    return optax.tree.cast_like(_map(of_term, lambda x: x, prox, params), params)


def land(prox: PyTree, target: PyTree, pull: PyTree, steps: PyTree) -> PyTree:
    """`target`, stopped at any bound or kink that lies on the way.

    `pull` is the gradient of the regularizers, which the move to `target` has followed.
    Taking `steps` of it back, and leaving that to the prox, changes nothing where the
    regularizers are linear.
    """
    shared = admissible(prox, steps)
    point = jax.tree.map(lambda x, step, pull: x + step * pull, target, shared, pull)
    return apply(prox, optax.tree.cast_like(point, as_arrays(target)), shared)


def gradient_mapping(prox: PyTree, params: PyTree, grad: PyTree) -> PyTree:
    """The gradient mapping in the limit of a small step, where it is longest."""

    def of_term(term: Prox, x: jax.Array, grad: jax.Array) -> jax.Array:
        x, grad = jnp.asarray(x), widen(grad)
        if term.slope is None:
            mapping = _measured_mapping(term, x, grad)
        else:
            mapping = _shaped_like(x, term.slope(x, grad, *term.args), "slope")
        # A bound must not hide a gradient that is not finite.
        return jnp.where(jnp.isfinite(grad), mapping, grad)

    return _map(of_term, lambda x, grad: grad, prox, params, grad)


def is_curved(prox: PyTree) -> bool:
    """Whether any term may have curvature of its own, as L1 terms and boxes do not."""
    terms = jax.tree.leaves(prox, is_leaf=_is_prox)
    return any(term.slope is None or not term.elementwise for term in terms)


def ignores_structure(prox: PyTree) -> bool:
    """Whether the terms treat all entries of all arrays alike."""
    return prox is None or (
        _is_prox(prox) and prox.elementwise and not any(map(np.ndim, jax.tree.leaves(prox)))
    )


@full_precision()
def hvps(prox: PyTree, params: PyTree, vectors: jax.Array) -> jax.Array:
    """The terms' Hessian times each flat row of `vectors`, and zero at their kinks."""
    point, unflatten = ravel_pytree(widen(params))

    def total(point: jax.Array) -> jax.Array:
        return jnp.asarray(value(prox, unflatten(point)), point.dtype)

    def product(vector: jax.Array) -> jax.Array:
        return jax.jvp(jax.grad(total), (point,), (vector,))[1]

    try:
        products = jax.vmap(product)(vectors.astype(point.dtype))
    except (
        TypeError,
        ValueError,
        NotImplementedError,
    ):  # A term need not be differentiable.
        return jnp.zeros_like(vectors)
    return jnp.where(jnp.isfinite(products), products, 0)


def require_valid(prox: PyTree) -> None:
    """Refuses anything but a `Prox`, `None`, or a pytree of them."""
    for path, term in jax.tree.leaves_with_path(prox, is_leaf=_is_prox):
        name = "prox" + jax.tree_util.keystr(path)
        if not _is_prox(term):
            raise TypeError(
                f"{name} must be a term or None, not {term!r}. Call a factory, as in "
                "asj.prox.l1(0.1) or asj.prox.non_negative(), or wrap functions of your "
                "own in asj.prox.Prox(value, apply)."
            )
        if not (callable(term.value) and callable(term.apply)):
            raise TypeError(
                f"{name} needs two functions: Prox(value, apply), which are called as "
                "value(x, *args) and apply(x, step, *args)."
            )
        if not isinstance(term.args, tuple):
            raise TypeError(f"{name}.args must be a tuple. Write one as args=(value,).")


def keyed(prox: PyTree, params: PyTree) -> PyTree:
    """Checks `prox` against the trained `params`, and keys them on what they compute.

    Args:
        prox: What `prox=` was given.
        params: The trained parameters, with `None` for frozen ones.

    Returns:
        Terms that equal any others with the same trace, or `None` if none covers
        anything.
    """
    require_valid(prox)
    if not jax.tree.leaves(_map(lambda term, x: True, lambda x: None, prox, params)):
        return None

    def every_use(prox: PyTree, x: PyTree, grad: PyTree) -> PyTree:
        moved = apply(prox, grad, admissible(prox, grad))
        return value(prox, x), moved, project(prox, x), gradient_mapping(prox, x, grad)

    prox = jax.device_put(prox)
    wide = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, wide_dtype(x)), params)
    digest = fingerprint(every_use, prox, params, wide)

    def with_key(term: Prox) -> Prox:
        functions: dict[str, Any] = {
            name: Keyed(digest, getattr(term, name))
            for name in _FUNCTIONS
            if getattr(term, name) is not None
        }
        return dataclasses.replace(term, **functions)

    return jax.tree.map(with_key, prox, is_leaf=_is_prox)


def _is_prox(node: Any) -> bool:
    return isinstance(node, Prox)


@full_precision()
def _map(
    covered: Callable[..., Any], plain: Callable[..., Any], prox: PyTree, *trees: PyTree
) -> PyTree:
    """Maps `covered(term, *leaves)` over leaves with a term, and `plain` over the rest."""
    require_valid(prox)
    prefix: Any
    placed, prefix = jax.tree.flatten_with_path(
        prox, is_leaf=lambda node: node is None or _is_prox(node)
    )
    try:
        branches = [prefix.flatten_up_to(tree) for tree in trees]
    except ValueError as error:
        raise ValueError(
            "prox does not fit params. Pass one term for all of them, or the structure "
            "of params with a term or None for each array or branch, as in "
            "{'w': asj.prox.l1(0.1), 'b': None}. Each array takes one term."
        ) from error

    def over_branch(place: Any, term: Prox | None, *branch: PyTree) -> PyTree:
        def over_leaf(path: Any, *leaves: Any) -> Any:
            try:
                return plain(*leaves) if term is None else covered(term, *leaves)
            except Exception as error:
                error.add_note(
                    f"In the term on params{jax.tree_util.keystr(place + path)}."
                )
                raise

        return jax.tree.map_with_path(over_leaf, *branch)

    return prefix.unflatten(
        [over_branch(*pair, *rest) for pair, *rest in zip(placed, *branches, strict=True)]
    )


def _value(term: Prox, x: jax.Array) -> Any:
    result = term.value(x, *term.args)
    if result is None or jnp.ndim(result):
        raise ValueError(
            "A term's value must return a scalar. Sum it over the entries, or return 0.0 "
            "for a constraint."
        )
    return result


def _apply(term: Prox, x: jax.Array, step: Any) -> jax.Array:
    x = widen(x)
    step = jnp.asarray(step, x.dtype)
    moved = _shaped_like(x, term.apply(x, step, *term.args), "apply")
    # The usual formulas, such as x·max(0, 1 - step/‖x‖), are 0/0 at a step of zero.
    return jnp.where(jnp.isnan(moved) & (step == 0), x, moved).astype(x.dtype)


def _shaped_like(x: jax.Array, result: Any, name: str) -> jax.Array:
    shape = getattr(result, "shape", type(result).__name__)
    if shape != x.shape:
        raise ValueError(
            f"A term's {name} returned {shape} for an array of shape {x.shape}. It must "
            "return one array of that shape."
        )
    return result


def _measured_mapping(term: Prox, x: jax.Array, grad: jax.Array) -> jax.Array:
    """The longest gradient mapping that rounding does not explain.

    No one step serves. A long one is cut short by a bound or a kink, and a short one
    is lost in rounding x: either makes a point look stationary when it is not. The
    exact mapping only grows as the step shrinks, so this tries steps of all sizes, and
    keeps the one whose length, less its possible error, is greatest.
    """

    def length(vector: jax.Array) -> jax.Array:
        if term.elementwise:
            return jnp.abs(vector)
        return jnp.abs(vector).max(initial=0)

    eps = _ROUNDINGS * float(jnp.finfo(grad.dtype).eps)
    stored = float(jnp.finfo(x.dtype).eps)
    x = x.astype(grad.dtype)
    # An `apply` that iterates or factorises errs by more, and shows it at a step of zero.
    blur = (eps + stored) * length(x) + _ROUNDINGS * length(_apply(term, x, 0.0) - x)

    def mapping_at(step: jax.Array) -> jax.Array:
        return (x - _apply(term, x - step * grad, step)) / step

    def attempt(best: tuple[Any, Any], step: jax.Array) -> tuple[tuple[Any, Any], None]:
        mapping = mapping_at(step)
        certain = jnp.maximum(jnp.abs(mapping) - blur / step - eps * length(grad), 0)
        if not term.elementwise:
            certain = jnp.square(certain).sum()
        usable = jnp.isfinite(certain) & (step * length(grad) < _LONGEST_MOVE)
        better = usable & (certain > best[0])
        return optax.tree.where(better, (certain, mapping), best), None

    # Where all of them are within their error, the step that moves x by its own length
    # errs no more than `grad` itself.
    steps = jnp.asarray(_TRIAL_STEPS, x.dtype)
    natural = jnp.clip(ratio(length(x), length(grad)), steps[0], steps[-1])
    return jax.lax.scan(attempt, (jnp.zeros_like(blur), mapping_at(natural)), steps)[0][1]
