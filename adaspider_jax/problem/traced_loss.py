"""The loss as it stands now, traced, with a key that says what it computes.

Every array and number that it reads becomes an argument. A loss that closes over a new
value therefore gives the new answer, and compiles nothing.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, cast

import jax
import numpy as np
from jax.extend import core

from adaspider_jax import _jaxprs
from adaspider_jax._cache_keys import Keyed, digest
from adaspider_jax._compat import detach_constants
from adaspider_jax._jaxprs import Place
from adaspider_jax._trees import PyTree, is_traced
from adaspider_jax.problem import parameters, penalty
from adaspider_jax.problem.loss import Loss
from adaspider_jax.problem.packing import Packing

# In other operations an integer is a place or a divisor, which XLA does well to know.
_INTEGER_OPERATIONS = "add convert_element_type eq ge gt le lt max min mul ne sub"
_INTEGER_ARITHMETIC = frozenset(_INTEGER_OPERATIONS.split())
# XLA turns these powers into products and roots.
_QUICK_POWERS = (-1, -0.5, 0.5, 1, 2, 3)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedLoss(Loss):
    """A loss whose trace already holds the conversions and checks of `Loss`.

    Its arguments are the arrays and the numbers that it closes over, the frozen
    parameters, and the user's arguments. It takes the parameters in their own structure,
    or joined into one vector.
    """

    def __call__(self, params: PyTree, example: PyTree) -> tuple[jax.Array, PyTree]:
        """The value and auxiliary output for one example."""
        return self._replay.cached(params, example, *self.args)

    def inlined(self, params: PyTree, example: PyTree) -> tuple[jax.Array, PyTree]:
        """The same, with its equations at the top of the caller's trace."""
        return self._replay(params, example, *self.args)

    @property
    def penalised(self) -> bool:
        """Whether a summand is known that is the same for every row."""
        return self._replay.without_rows is not None

    def penalty(self, params: PyTree) -> jax.Array:
        """That summand."""
        replay = self._replay
        row = [jax.numpy.zeros(x.aval.shape, x.aval.dtype) for x in replay.row]
        return replay(params, row, *self.args, further=replay.without_rows)[0]

    @property
    def outputs(self) -> tuple[Any, PyTree]:
        """The shapes of the value and the auxiliary output."""
        return self._replay.outputs

    @property
    def _replay(self) -> "_Replay":
        return cast(Keyed, self.function).value


def trace_loss(
    loss: Loss, free: PyTree, fixed: PyTree, data: PyTree, in_float64: bool = False
) -> tuple[TracedLoss, core.Jaxpr]:
    """`loss` as a function of the `free` parameters alone.

    With `in_float64`, it gets all floating-point arrays in that type. The second result is
    the trace of its value and gradient, which is one object for equal losses.
    """
    held = (fixed, jax.tree.map(_as_argument, loss.args))
    # Python's numbers are traced in args, but in a model they are sizes and switches.
    traced = (
        jax.tree.map(lambda x: x if parameters.is_array(x) else None, held[0]),
        jax.tree.map(lambda x: x if _is_numeric(x) else None, held[1]),
    )

    def call(free: PyTree, example: PyTree, traced: PyTree) -> Any:
        if in_float64:
            example, traced = jax.tree.map(_as_float64, (example, traced))
        fixed, args = parameters.merge(traced, held)
        return dataclasses.replace(loss, args=args)(parameters.merge(free, fixed), example)

    example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), data)
    closed, outputs = jax.make_jaxpr(call, return_shape=True)(free, example, traced)
    jaxpr, consts = detach_constants(closed)
    numbers, slots = _pack(_numbers(jaxpr))
    args = (consts, numbers, *traced)

    known = _known((_structure(jaxpr, slots), jax.tree.structure(outputs)))
    if not known:
        replay = _Replay(jaxpr, slots, (free, example), outputs)
        # A custom derivative is part of the loss, and only the gradient shows it.
        differentiated = jax.value_and_grad(replay, has_aux=True)
        gradient = jax.make_jaxpr(differentiated)(free, example, *args)
        known += [
            Keyed((digest(gradient), jax.tree.structure(outputs)), replay),
            gradient.jaxpr,
        ]
    args = jax.tree.map(lambda x: x if is_traced(x) else jax.device_put(x), args)
    return TracedLoss(args, known[0], has_aux=True), known[1]


# For each equation, the inputs to replace: their position, their type, and where the
# vector of that type holds them.
_Slots = dict[Place, list[tuple[int, str, int]]]


class _Replay:
    """Runs a trace, with other values for its numbers."""

    def __init__(
        self, jaxpr: core.Jaxpr, slots: _Slots, inputs: PyTree, outputs: Any
    ) -> None:
        self._jaxpr, self._slots, self.outputs = jaxpr, slots, outputs
        self._count, columns = (len(jax.tree.leaves(tree)) for tree in inputs)
        self.row: Any = jaxpr.invars[self._count : self._count + columns]
        # JAX transforms a jitted function once, however many programs call it.
        self.cached = jax.jit(self.__call__)

    def __call__(
        self,
        params: PyTree,
        example: PyTree,
        consts: Any,
        numbers: Any,
        *held: Any,
        further: Any = None,
    ) -> Any:
        def edit(slots: Any, operands: list[Any], run: _jaxprs.Run) -> list[Any]:
            for position, dtype, index in slots:
                operands[position] = scalars[dtype][index]
            return run(operands)

        scalars = {dtype: jax.numpy.unstack(x) for dtype, x in numbers.items()}
        edits: dict[Place, _jaxprs.Edit] = {
            at: functools.partial(edit, own) for at, own in self._slots.items()
        }
        edits |= further or {}
        inputs = jax.tree.leaves(params)
        if len(inputs) < self._count:
            inputs, skips = self._packing.unpack(*inputs)
            edits |= skips
        inputs += jax.tree.leaves((example, held))
        results = _jaxprs.replay(self._jaxpr, consts, inputs, edits)
        return jax.tree.unflatten(jax.tree.structure(self.outputs), results)

    @functools.cached_property
    def without_rows(self) -> dict[Place, _jaxprs.Edit] | None:
        return penalty.without_rows(self._jaxpr, self.row)

    @functools.cached_property
    def _packing(self) -> Packing:
        return Packing(self._jaxpr, self._count)


def _numbers(jaxpr: Any, outer: Place = ()) -> Iterator[tuple[Place, int, Any]]:
    """The literals that may become arguments, each with its place and position."""
    for number, equation in enumerate(jaxpr.eqns):
        name, place = equation.primitive.name, (*outer, number)
        for position, atom in enumerate(equation.invars):
            if isinstance(atom, core.Literal) and _may_vary(name, position, atom):
                yield place, position, atom
        # A call with an edit is inlined, and `integer_sites` knows these by their names.
        lookup = equation.params.get("name") in ("_one_hot", "_take")
        if (name == "jit" and not lookup) or name in _jaxprs.CONTROL_FLOW:
            for index, body in enumerate(_jaxprs.bodies(equation)):
                yield from _numbers(body, (*place, index))


def _may_vary(operation: str, position: int, literal: Any) -> bool:
    if literal.aval.shape:
        return False
    if jax.dtypes.issubdtype(literal.aval.dtype, np.floating):
        return not (
            operation == "pow" and position and np.asarray(literal.val) in _QUICK_POWERS
        )
    # A test for a negative number marks an index: see `integer_sites`.
    return (
        jax.dtypes.issubdtype(literal.aval.dtype, np.integer)
        and operation in _INTEGER_ARITHMETIC
        and not (operation == "lt" and literal.val == 0)
    )


def _pack(literals: Iterator[tuple[Place, int, Any]]) -> tuple[dict[str, Any], _Slots]:
    """One vector of each type, since every further argument slows a call."""
    values: dict[str, list[Any]] = {}
    slots: _Slots = {}
    for place, position, literal in literals:
        dtype = literal.aval.dtype.name
        vector = values.setdefault(dtype, [])
        slots.setdefault(place, []).append((position, dtype, len(vector)))
        vector.append(np.asarray(literal.val))
    return {dtype: np.array(vector, dtype) for dtype, vector in values.items()}, slots


@functools.lru_cache(maxsize=32)
def _known(structure: tuple[Any, ...]) -> list[Any]:
    """Room for a key and a gradient's trace, which take longer than a small problem."""
    return []


def _structure(jaxpr: core.Jaxpr, slots: _Slots) -> tuple[Any, ...]:
    """Equal only for traces that compute the same, derivatives included.

    Inner traces and derivative rules compare by identity. Those of jitted functions,
    such as `jax.nn.softplus`, stay the same objects, and any others never match.
    """
    numbers: dict[Any, int] = {}

    def name(atom: Any, varies: bool) -> Any:
        if isinstance(atom, core.Literal):
            return atom.aval, None if varies else np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def names(atoms: Any, place: Place = ()) -> tuple[Any, ...]:
        varying = [position for position, *_ in slots.get(place, ())]
        return tuple(name(atom, i in varying) for i, atom in enumerate(atoms))

    return (
        names([*jaxpr.constvars, *jaxpr.invars]),
        *(
            (
                step.primitive,
                *step.params.items(),
                names([*step.invars, *step.outvars], (i,)),
            )
            for i, step in enumerate(jaxpr.eqns)
        ),
        names(jaxpr.outvars),
    )


def _as_float64(leaf: jax.Array) -> jax.Array:
    floating = jax.dtypes.issubdtype(leaf.dtype, np.floating) and not leaf.weak_type
    return leaf.astype(np.float64) if floating else leaf


def _as_argument(leaf: Any) -> Any:
    """A NumPy scalar as a Python one, so that a sweep mixing both compiles once."""
    return leaf.item() if isinstance(leaf, np.number) else leaf


def _is_numeric(leaf: Any) -> bool:
    return parameters.is_array(leaf) or type(leaf) in (int, float, complex)
