"""Matrix products at full precision on every platform, and at full speed on a CPU.

Accelerators round float32 products to fewer bits unless told otherwise, which would set a
floor under the gradient norm. So everything is traced with that request. A CPU rounds
nothing, and the request only costs it its fast kernels, so there it is taken back.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from adaspider_jax import _jaxprs
from adaspider_jax._compat import bind
from adaspider_jax._jaxprs import Edit, Place
from adaspider_jax._trees import PyTree

_HIGHEST, _DEFAULT = (jax.lax.Precision.HIGHEST,) * 2, (jax.lax.Precision.DEFAULT,) * 2


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Asks for full precision, unless the user has chosen another."""
    with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
        yield


def relaxed_on_cpu(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`function(*args)`, without the request where the program is lowered for a CPU."""
    closed, shapes = jax.make_jaxpr(lambda: function(*args), return_shape=True)()
    edits = dict(_relaxations(closed.jaxpr))

    def run(edits: dict[Place, Edit]) -> Callable[[], list[Any]]:
        return lambda: _jaxprs.replay(closed.jaxpr, closed.consts, [], edits)

    results = (
        jax.lax.platform_dependent(cpu=run(edits), default=run({})) if edits else run({})()
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _relaxations(jaxpr: Any, outer: Place = ()) -> Iterator[tuple[Place, Edit]]:
    for number, equation in enumerate(jaxpr.eqns):
        name, place = equation.primitive.name, (*outer, number)
        if name == "jit" or name in _jaxprs.CONTROL_FLOW:
            for index, body in enumerate(_jaxprs.bodies(equation)):
                yield from _relaxations(body, (*place, index))
        elif equation.params.get("precision") == _HIGHEST:
            yield place, _relaxed(equation)


def _relaxed(equation: Any) -> Edit:
    changed = equation.replace(params=equation.params | {"precision": _DEFAULT})
    return lambda operands, _: bind(changed, operands)
