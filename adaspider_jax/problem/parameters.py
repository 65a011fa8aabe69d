"""Checks the parameters, and parts those that are trained from the rest."""

import itertools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adaspider_jax._compat import enable_x64
from adaspider_jax._trees import PyTree, is_traced
from adaspider_jax.data import conversion
from adaspider_jax.problem import models

# At a start of zero every row may have the same output, so checks of the loss move off it.
# The units are unknown, and a step that shows one loss's fault overflows another.
DISTANCES = (0.3, 1e-2, 1e-4)


def require_floating(params: PyTree) -> None:
    """Refuses parameters that have no real gradient."""
    for path, leaf in jax.tree.leaves_with_path(params):
        if callable(leaf) or isinstance(leaf, str):
            raise TypeError(
                f"{_name(path)} is not an array. Only minimize takes "
                "a whole model: elsewhere pass its arrays, as equinox.partition gives them."
            )
        dtype = jax.typeof(leaf).dtype
        if not jnp.issubdtype(dtype, jnp.floating):
            remedy = (
                "Hold the real and imaginary parts of complex ones as two arrays."
                if jnp.issubdtype(dtype, jnp.complexfloating)
                else "Convert integers with .astype(float), write 0.0 for 0, or freeze "
                "the leaf with minimize's trainable=."
            )
            raise TypeError(
                f"{_name(path)} has dtype {dtype}, but parameters "
                f"must be real floating-point numbers. {remedy}"
            )


def split(params: PyTree, trainable: PyTree = None) -> tuple[PyTree, PyTree]:
    """`params` as two trees, the trained and the fixed, each `None` in the other's places.

    Leaves that are neither arrays nor numbers are fixed, and so is all that a model's
    own library would not train. Arrays keep all of their bits.
    """
    params = jax.tree.map_with_path(_as_leaf, params, is_leaf=_is_unit)
    eligible = jax.tree.map(
        lambda x: models.trained(x) if models.is_model(x) else _is_numeric(x),
        params,
        is_leaf=models.is_model,
    )
    try:
        mask = jax.tree.broadcast(True if trainable is None else trainable, params)
    except ValueError as error:
        raise ValueError(
            "trainable does not fit params. Give it the structure of params, with True "
            "or False for each leaf or branch."
        ) from error
    if any(np.ndim(flag) for flag in jax.tree.leaves(mask)):
        raise ValueError(
            "trainable takes True or False for each leaf. To freeze part of an array, "
            "make that part a leaf of its own."
        )
    mask = jax.tree.map(lambda may, flag: may and bool(flag), eligible, mask)
    free = jax.tree.map(lambda x, flag: x if flag else None, params, mask)
    fixed = jax.tree.map(lambda x, flag: None if flag else x, params, mask)
    require_floating(free)
    if not any(leaf.size for leaf in jax.tree.leaves(free)):
        raise ValueError("There is nothing to train. Pass floating-point arrays as params.")
    jax.tree.map_with_path(_require_finite, free)
    return free, fixed


def convert(params: PyTree) -> PyTree:
    """A result of `split`, in the types that JAX now keeps."""

    def narrow(path: Any, leaf: Any) -> Any:
        return conversion.as_array(leaf, _name(path)) if _is_numeric(leaf) else leaf

    return jax.tree.map_with_path(narrow, params, is_leaf=models.is_model)


def merge(first: PyTree, second: PyTree) -> PyTree:
    """Undoes `split`."""
    return jax.tree.map(
        lambda a, b: b if a is None else a, first, second, is_leaf=lambda x: x is None
    )


def labelled(start: PyTree, found: PyTree) -> PyTree:
    """`found`, with the labels of each pandas series or frame in `start`."""

    def label(own: Any, part: PyTree) -> PyTree:
        if part is None or not hasattr(own, "iloc"):
            return part
        return type(own)(np.array(part), *own.axes)

    return jax.tree.map(label, start, found, is_leaf=_is_unit)


def unlabelled(params: PyTree) -> PyTree:
    """`params` with an array for each pandas series or frame."""
    return jax.tree.map(lambda x: np.asarray(x) if hasattr(x, "iloc") else x, params)


def names(params: PyTree) -> list[str]:
    """A name for each entry: its path in the pytree, and then its labels or its place."""
    found = []
    for path, leaf in jax.tree.leaves_with_path(params):
        array = jax.tree_util.keystr(path, simple=True, separator=".")
        axes = getattr(leaf, "axes", None)
        for place in itertools.product(*(axes or map(range, np.shape(leaf)))):
            entry = ", ".join(map(str, place))
            if axes and not array:
                found.append(entry)
            else:
                found.append((array or "params") + f"[{entry}]" * bool(place))
    return found


def moved(params: PyTree, distance: float, random: np.random.Generator) -> PyTree:
    """A random point near `params`. Entries keep their signs, unless they are zero."""

    def move(leaf: np.ndarray) -> np.ndarray:
        steps = distance * random.normal(size=leaf.shape)
        return np.where(leaf == 0, steps, leaf * np.exp(steps)).astype(leaf.dtype)

    return jax.tree.map(move, jax.device_get(params))


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is a JAX or NumPy array."""
    return isinstance(leaf, jax.Array | np.ndarray)


def _is_unit(node: Any) -> bool:
    return models.is_model(node) or conversion.is_one_array(node)


def _as_leaf(path: Any, leaf: Any) -> Any:
    if models.is_model(leaf):
        return leaf
    if not (isinstance(leaf, numbers.Number | list) or hasattr(leaf, "__array__")):
        return leaf
    with enable_x64(True):
        array = conversion.as_array(leaf, _name(path))
    return array[()] if np.isscalar(leaf) else array


def _is_numeric(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, np.number | np.bool_)


def _require_finite(path: Any, leaf: Any) -> None:
    if not (is_traced(leaf) or np.isfinite(np.asarray(leaf)).all()):
        raise ValueError(f"{_name(path)} holds NaN or infinity. Start from finite values.")


def _name(path: Any) -> str:
    return "params" + jax.tree_util.keystr(path)
