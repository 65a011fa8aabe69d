"""What `solve` returns."""

from typing import Any, NamedTuple

import jax
import jax.export
import numpy as np

from adaspider_jax._trees import PyTree, is_traced
from adaspider_jax.solver.status import Code


class Solution(NamedTuple):
    """The answer of `solve`, as a pytree of arrays.

    Attributes:
        params: The point that converged, or else the checked point with the lowest loss.
        converged: Whether the point passed the stopping test.
        code: Why the run ended, as an integer that `status` and `message` decode.
        loss: The whole objective at `params`.
        grad_norm: The norm of its gradient there, or of the gradient mapping.
        passes: The example gradients taken, divided by n.
        aux: The mean auxiliary output at `params`, with `has_aux`.
    """

    params: PyTree
    converged: jax.Array
    code: jax.Array
    loss: jax.Array
    grad_norm: jax.Array
    passes: jax.Array
    aux: PyTree = None

    @property
    def status(self) -> Any:
        """The `Status`, or after `vmap` or `scan` a NumPy array with each problem's."""
        return self._decode("status")

    @property
    def message(self) -> Any:
        """What happened and what to try, or a NumPy array with each problem's message."""
        return self._decode("message")

    def _decode(self, field: str) -> Any:
        if is_traced(self.code):
            raise TypeError(
                f"{field} cannot be read under jit, vmap or scan. Use converged there, or "
                f"return the solution and read its {field} outside."
            )
        decode = np.frompyfunc(lambda code: getattr(Code(code), field), 1, 1)
        return decode(np.asarray(self.code))


jax.export.register_namedtuple_serialization(
    Solution, serialized_name="adaspider_jax.Solution"
)
