"""Feeds a trace from one vector, where it takes the parameters as many arrays.

Every array costs operations of its own in every program. A loss that joins its arrays again
gets the joined one straight from the vector.
"""

import itertools
from typing import Any

import jax
import numpy as np
from jax.extend import core

from adaspider_jax._jaxprs import Edit, Place

_RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze"})
_JOINS: dict[str, Any] = {"concatenate": np.concatenate, "stack": np.stack}


class Packing:
    """The values of a trace that only rearrange its first `count` inputs."""

    def __init__(self, jaxpr: core.Jaxpr, count: int) -> None:
        self._inputs: list[Any] = list(jaxpr.invars[:count])
        edges = [0, *itertools.accumulate(x.aval.size for x in self._inputs)]
        # For each such value, the place of each of its entries in the vector.
        views = {
            x: np.arange(*span).reshape(x.aval.shape)
            for x, span in zip(self._inputs, itertools.pairwise(edges), strict=True)
        }
        self._skipped: dict[Place, Any] = {}
        read = list(jaxpr.outvars)
        for number, equation in enumerate(jaxpr.eqns):
            view = _rearranged(equation, views)
            if view is None:
                read += equation.invars
            else:
                (self._skipped[(number,)],) = equation.outvars
                views[equation.outvars[0]] = view
        used = {x for x in read if not isinstance(x, core.Literal)}
        self._views = {x: view for x, view in views.items() if x in used}

    def unpack(self, vector: jax.Array) -> tuple[list[Any], dict[Place, Edit]]:
        """The inputs, and edits for the equations that rearrange them."""
        views, values = self._views, {}
        if views:
            order = np.concatenate([view.ravel() for view in views.values()])
            if not np.array_equal(order, np.arange(len(vector))):
                vector = vector[order]
            parts = jax.lax.split(vector, [view.size for view in views.values()])
            shapes = [view.shape for view in views.values()]
            values = dict(zip(views, map(jax.lax.reshape, parts, shapes), strict=True))

        def giving(value: Any) -> Edit:
            return lambda *_: [value]

        edits = {place: giving(values.get(x)) for place, x in self._skipped.items()}
        return [values.get(x) for x in self._inputs], edits


def _rearranged(equation: Any, views: dict[Any, np.ndarray]) -> np.ndarray | None:
    name, params = equation.primitive.name, equation.params
    if any(isinstance(x, core.Literal) or x not in views for x in equation.invars):
        return None
    operands = [views[x] for x in equation.invars]
    if name in _JOINS:
        return _JOINS[name](operands, params.get("dimension", params.get("axis")))
    if name in _RESHAPES and (name == "squeeze" or params.get("dimensions") is None):
        result = equation.outvars[0].aval
        in_order = list(axes := params.get("broadcast_dimensions", ())) == sorted(axes)
        if in_order and result.size == operands[0].size:
            return operands[0].reshape(result.shape)
    return None
