"""Finds the places in a trace at which JAX would silently misread a user's integer.

It clamps an index that is too large, counts a negative one from the end, and lets
arithmetic wrap round.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from adaspider_jax import _jaxprs
from adaspider_jax._jaxprs import Place

_OPERATIONS = """
    add cumprod cumsum dot_general integer_pow mul pow reduce_prod reduce_sum square sub
"""
_ARITHMETIC = frozenset(_OPERATIONS.split())
# A hash wraps round on purpose, and is known by what is done with it next.
_HASHING = frozenset(
    ["and", "or", "rem", "shift_right_arithmetic", "shift_right_logical", "xor"]
)
_Mode = jax.lax.GatherScatterMode


class Kind(enum.Enum):
    """What may go wrong at a site."""

    NEGATIVE = enum.auto()
    """An index counts from the end."""
    OUTSIDE = enum.auto()
    """An index beyond an axis reads its edge, or NaN."""
    DROPPED = enum.auto()
    """An index beyond an axis selects nothing, which is also how padding is masked."""
    OVERFLOW = enum.auto()
    """Arithmetic wraps round, and its result is used as a quantity."""


class Origin(NamedTuple):
    """An input of the trace, and the entry of it if it is a vector and that is known."""

    leaf: int
    entry: int | None = None


@dataclasses.dataclass(frozen=True)
class Site:
    """An integer that depends on the inputs, and the range in which it is read rightly.

    Attributes:
        operand: Which input of the equation it is, or `None` for the output.
        column: Which entry of that input's last axis, if it holds several indices.
        nested: Whether it is inside a loop or a branch.
    """

    kind: Kind
    place: Place
    equation: core.JaxprEqn = dataclasses.field(compare=False)
    origins: frozenset[Origin]
    nested: bool
    lowest: float = 0
    highest: float = np.inf
    operand: int | None = None
    column: int | None = None

    def run(self, operands: list[Any], run: _jaxprs.Run, mend: Any) -> tuple[Any, Any]:
        """The equation's results, and the integer's true values.

        If `mend`, each value that is out of range gives way to one that is not.
        """
        if self.kind is Kind.OVERFLOW:
            true, (result,) = self._in_floats(operands), run(operands)
            wrong = (true < self.lowest) | (true > self.highest)
            return [jnp.where(mend & wrong, 1, result)], true
        assert self.operand is not None
        index = jnp.asarray(operands[self.operand])
        wrong = (index < self.lowest) | (index > self.highest)
        if self.kind is Kind.NEGATIVE:
            # One that counts back to the start, or beyond, reads the first entry already.
            (place,) = run(operands)
            other = ((place <= 0) & (place - index > 1)).astype(place.dtype)
            return [jnp.where(mend & wrong, other, place)], index
        if self.column is not None:
            wrong &= jnp.arange(index.shape[-1]) == self.column
        operands[self.operand] = jnp.where(mend & wrong, 0, index)
        return run(operands), index if self.column is None else index[..., self.column]

    def _in_floats(self, operands: list[Any]) -> jax.Array:
        params = dict(self.equation.params)
        for name in {"out_dtype", "preferred_element_type"} & set(params):
            params[name] = None
        floats = [jnp.asarray(x, jnp.float32) for x in operands]
        return self.equation.primitive.bind(*floats, **params)


class _Flow(NamedTuple):
    """What a value depends on: some inputs, and arithmetic that may have wrapped round."""

    origins: frozenset[Origin] = frozenset()
    unchecked: frozenset[Site] = frozenset()


def find_sites(jaxpr: core.Jaxpr, watched: Sequence[bool]) -> list[Site]:
    """The sites that depend on the `watched` inputs of a trace, in its order."""
    found: set[Site] = set()
    inputs = [_Flow(frozenset([Origin(i)] * flag)) for i, flag in enumerate(watched)]
    _follow(jaxpr, inputs, (), None, False, found)
    return sorted(found, key=lambda site: (site.place, site.operand or 0, site.column or 0))


def _join(flows: Sequence[_Flow]) -> _Flow:
    return _Flow(*(frozenset().union(*parts) for parts in zip(*flows, strict=True)))


def _follow(
    jaxpr: core.Jaxpr,
    inputs: Sequence[_Flow],
    outer: Place,
    caller: str | None,
    nested: bool,
    found: set[Site],
) -> list[_Flow]:
    """What each output of a trace depends on. Adds the sites on the way to `found`."""
    flows: dict[Any, _Flow] = dict(zip(jaxpr.invars, inputs, strict=True))
    makers: dict[Any, core.JaxprEqn] = {}

    def read(atoms: Sequence[Any]) -> list[_Flow]:
        return [
            _Flow() if isinstance(x, core.Literal) else flows.get(x, _Flow()) for x in atoms
        ]

    for number, equation in enumerate(jaxpr.eqns):
        name, place = equation.primitive.name, (*outer, number)
        makers.update(dict.fromkeys(equation.outvars, equation))
        operands = read(equation.invars)
        flow = _join(operands)
        if not flow.origins:
            continue
        for kind, operand, column, highest in _indices(equation, makers, caller):
            (own,) = read([_part(equation.invars[operand], column, makers)])
            if own.origins:
                where = (place, equation, own.origins, nested)
                found.add(Site(kind, *where, 0, highest, operand, column))

        results = [flow] * len(equation.outvars)
        if inner := _jaxprs.bodies(equation):
            hidden, callee = (
                nested or name in _jaxprs.CONTROL_FLOW,
                equation.params.get("name"),
            )
            ends = []
            for index, body in enumerate(map(_jaxprs.opened, inner)):
                own_inputs = operands[len(operands) - len(body.invars) :]
                ends.append(
                    _follow(body, own_inputs, (*place, index), callee, hidden, found)
                )
            results = list(map(_join, zip(*ends, strict=True)))
        elif name in _HASHING or name in ("gather", "dynamic_slice"):
            results = [_Flow(flow.origins)]
        elif _has_output(equation, jnp.inexact):
            found.update(flow.unchecked)
            results = [_Flow(flow.origins)] * len(results)
        elif name in _ARITHMETIC and _has_output(equation, jnp.signedinteger):
            limits = jnp.iinfo(equation.outvars[0].aval.dtype)  # type: ignore[attr-defined]
            where = (place, equation, flow.origins, nested)
            site = Site(Kind.OVERFLOW, *where, float(limits.min), float(limits.max))
            results = [_Flow(flow.origins, flow.unchecked | {site})]
        if name == "slice" and not outer and _is_one_entry(equation, jaxpr):
            (origin,) = flow.origins
            entry = equation.params["start_indices"][0]
            results = [_Flow(frozenset([origin._replace(entry=entry)]))]
        flows.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _indices(
    equation: Any, makers: dict[Any, Any], caller: str | None
) -> list[tuple[Kind, int, int | None, float]]:
    """The kind, the operand, the column and the highest value of each index."""
    name, params, inputs = equation.primitive.name, equation.params, equation.invars
    if name == "select_n" and _counts_from_the_end(makers, *inputs):
        return [(Kind.NEGATIVE, 1, None, np.inf)]
    if caller == "_take" and params.get("name") == "_where":
        counts = _counts_from_the_end(makers, inputs[0], inputs[2], inputs[1])
        return [(Kind.NEGATIVE, 2, None, np.inf)] * counts
    if name == "jit" and params["name"] == "_one_hot" and _is_integer(inputs[-1]):
        length = equation.outvars[0].aval.size // max(1, inputs[-1].aval.size)
        return [(Kind.DROPPED, len(inputs) - 1, None, length - 1)]
    if name in ("dynamic_slice", "dynamic_update_slice"):
        shape = inputs[0].aval.shape
        sizes = params.get("slice_sizes", inputs[-len(shape) - 1].aval.shape)
        return [
            (Kind.OUTSIDE, len(inputs) - len(shape) + axis, None, length - size)
            for axis, (length, size) in enumerate(zip(shape, sizes, strict=True))
        ]
    if not (name == "gather" or name.startswith("scatter")) or params["mode"] == _Mode.CLIP:
        return []
    shape, numbers = inputs[0].aval.shape, params["dimension_numbers"]
    if name != "gather":
        axes = enumerate(numbers.scatter_dims_to_operand_dims)
        return [(Kind.DROPPED, 1, column, shape[axis] - 1) for column, axis in axes]
    # Without a value of the user's own, the filling is NaN or an extreme integer.
    filling = params["fill_value"]
    chosen = params["mode"] == _Mode.FILL_OR_DROP and not (
        np.isnan(filling) or (isinstance(filling, int) and filling <= -(2**31))
    )
    kind, sizes = Kind.DROPPED if chosen else Kind.OUTSIDE, params["slice_sizes"]
    axes = enumerate(numbers.start_index_map)
    return [(kind, 1, column, shape[axis] - sizes[axis]) for column, axis in axes]


def _counts_from_the_end(makers: dict[Any, Any], *inputs: Any) -> bool:
    """Whether a choice among `inputs` is NumPy's rule: i + n if i < 0, and else i."""
    if len(inputs) != 3 or any(isinstance(x, core.Literal) for x in inputs):
        return False
    test, index, shifted = makers.get(inputs[0]), inputs[1], makers.get(inputs[2])
    return bool(
        test
        and shifted
        and _is_integer(index)
        and (test.primitive.name, shifted.primitive.name) == ("lt", "add")
        and test.invars[0] is index is shifted.invars[0]
        and getattr(test.invars[1], "val", None) == 0
    )


def _part(index: Any, column: int | None, makers: dict[Any, Any]) -> Any:
    """The array from which one `column` of several indices came."""
    maker = None if column is None or isinstance(index, core.Literal) else makers.get(index)
    if maker is None or maker.primitive.name != "concatenate":
        return index
    if len(maker.invars) == index.aval.shape[-1] > 1:
        return maker.invars[column]
    return index


def _is_one_entry(equation: Any, jaxpr: core.Jaxpr) -> bool:
    return equation.outvars[0].aval.shape == (1,) and equation.invars[0] in jaxpr.invars


def _is_integer(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.integer)


def _has_output(equation: Any, kind: Any) -> bool:
    types = (getattr(x.aval, "dtype", bool) for x in equation.outvars)
    return any(jnp.issubdtype(dtype, kind) for dtype in types)
