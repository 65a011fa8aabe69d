"""Finds the summand of a loss that is the same for every row, as a ridge is."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from adaspider_jax._jaxprs import Edit, Place

_SUMS = """
    add add_any broadcast_in_dim convert_element_type neg reduce_sum reshape squeeze sub
"""


def without_rows(jaxpr: core.Jaxpr, row: Sequence[Any]) -> dict[Place, Edit] | None:
    """Edits that drop from the first output each summand that reads the inputs `row`.

    It is `None` if no summand would be left.
    """
    makers: dict[Any, tuple[int, Any]] = {}

    def reads(atom: Any) -> bool:
        return not isinstance(atom, core.Literal) and (atom in makers or atom in row)

    for number, equation in enumerate(jaxpr.eqns):
        if any(map(reads, equation.invars)):
            makers.update(dict.fromkeys(equation.outvars, (number, equation)))

    edits: dict[Place, Edit] = {}
    pending, seen, found = [jaxpr.outvars[0]], set(), False
    while pending:
        atom = pending.pop()
        if not reads(atom):
            found |= not isinstance(atom, core.Literal)
        elif atom in makers and atom not in seen:
            seen.add(atom)
            number, equation = makers[atom]
            name, flags = equation.primitive.name, list(map(reads, equation.invars))
            if name in _SUMS.split():
                pending += equation.invars
            elif (name == "mul" and not all(flags)) or (name == "div" and not flags[1]):
                pending.append(equation.invars[flags.index(True)])
            else:
                edits[(number,)] = lambda operands, run: list(
                    map(jnp.zeros_like, run(operands))
                )
    return edits if found else None
