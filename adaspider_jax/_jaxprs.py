"""Walks through traces, and runs them again with some of their equations changed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

from adaspider_jax._compat import bind

# The way to an equation: its number, after those of each equation and body around it.
Place = tuple[int, ...]
Run = Callable[[list[Any]], list[Any]]
# Stands in for an equation, given its inputs and a function that runs it.
Edit = Callable[[list[Any], Run], list[Any]]

CONTROL_FLOW = frozenset({"cond", "scan", "while"})
# The parameter that holds the body of each kind of equation.
_BODIES = {
    "cond": "branches",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "scan": "jaxpr",
    "while": "body_jaxpr",
}


def nodes(node: Any) -> Iterator[Any]:
    """Every trace, equation and literal in a trace, itself included."""
    if isinstance(node, tuple | list):
        for item in node:
            yield from nodes(item)
    elif isinstance(node, core.Literal):
        yield node
    elif isinstance(node, core.ClosedJaxpr | core.Jaxpr):
        yield node
        for equation in node.eqns:
            yield equation
            yield from nodes([*equation.invars, *equation.params.values()])


def working_bytes(trace: Any) -> int:
    """The size of all the values that a trace computes, of which XLA stores only some."""
    equations = (node for node in nodes(trace) if isinstance(node, core.JaxprEqn))
    arrays: Any = (x.aval for step in equations if not bodies(step) for x in step.outvars)
    return sum(x.size * x.dtype.itemsize for x in arrays if hasattr(x, "dtype"))


def bodies(equation: core.JaxprEqn) -> Sequence[Any]:
    """The traces inside an equation. Their inputs are the last of the equation's."""
    key = _BODIES.get(equation.primitive.name)
    if key is None or equation.params.get("branches_platforms"):
        return ()
    found = equation.params[key]
    return found if isinstance(found, tuple) else (found,)


def opened(trace: Any) -> core.Jaxpr:
    """`trace` without its constants."""
    return getattr(trace, "jaxpr", trace)


def replay(
    jaxpr: core.Jaxpr,
    consts: Sequence[Any],
    inputs: Sequence[Any],
    edits: Mapping[Place, Edit],
    evaluate: Callable[[core.JaxprEqn, list[Any]], list[Any]] = bind,
) -> list[Any]:
    """Runs a trace with `edits`. A call that holds one loses any rule of its own."""
    entered = {place[:end] for place in edits for end in range(1, len(place), 2)}

    def run(jaxpr: core.Jaxpr, consts: Any, inputs: Any, outer: Place) -> list[Any]:
        values = dict(zip(jaxpr.constvars, consts, strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [x.val if isinstance(x, core.Literal) else values[x] for x in atoms]

        for number, equation in enumerate(jaxpr.eqns):
            place = (*outer, number)
            apply, operands = applier(equation, place), read(equation.invars)
            results = edits[place](operands, apply) if place in edits else apply(operands)
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def applier(equation: core.JaxprEqn, place: Place) -> Run:
        if place not in entered:
            return lambda operands: evaluate(equation, operands)

        def runner(number: int, body: Any) -> Run:
            consts = getattr(body, "consts", ())
            return lambda operands: run(opened(body), consts, operands, (*place, number))

        runners = [runner(*pair) for pair in enumerate(bodies(equation))]
        return lambda operands: _enter(equation, runners, operands)

    return run(jaxpr, consts, inputs, ())


def _enter(equation: core.JaxprEqn, runners: list[Run], operands: list[Any]) -> list[Any]:
    """Does what `equation` does, with `runners` for its bodies."""
    name, params, body = equation.primitive.name, equation.params, runners[0]
    if name == "cond":
        return jax.lax.switch(operands[0], runners, operands[1:])
    if name == "while":
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]
        test = core.jaxpr_as_fun(params["cond_jaxpr"])
        return jax.lax.while_loop(
            lambda carry: test(*operands[:first], *carry)[0],
            lambda carry: body(operands[first:second] + carry),
            operands[second:],
        )
    if name != "scan":
        return body(operands)

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    inner = opened(params["jaxpr"])
    carried = unstacked(equation.outvars, inner.outvars)
    second = unstacked(equation.invars, inner.invars)
    first = second - carried

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(operands[:first] + carry + slices)
        return results[:carried], results[carried:]

    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    carry, stacked = jax.lax.scan(
        step, operands[first:second], operands[second:], **options
    )
    return carry + stacked
