"""What a stopping test costs, from the sizes of a problem alone."""

from typing import NamedTuple

from adaspider_jax._hardware import hardware
from adaspider_jax.curvature import dense, krylov
from adaspider_jax.curvature.objective import Array
from adaspider_jax.data.blocks import block_size

# A Hessian reads this many rows for each parameter, which makes it right to about a third.
_ROWS_PER_PARAMETER = 32
# So much arithmetic takes no longer than the rest of a test.
_NEGLIGIBLE = 2**24
# Beyond this many operations, the time to compile a gradient grows with their square.
_SHORT_TRACE = 128
# Up to this price in passes, Newton's method beats any epochs.
CHEAP = 16.0


class Costs(NamedTuple):
    """The sizes of a problem.

    Attributes:
        size: The rows.
        parameters: The entries of the trained parameters.
        operations: The equations in the trace of a gradient.
        nonlinear: Whether the parameters are many for a matrix, and a gradient keeps more
            values for a row than the row has.
    """

    size: int
    parameters: int
    operations: int
    nonlinear: bool

    @property
    def first_stride(self) -> int:
        """How thinly the first Hessian may sample the rows, to cost a few gradients."""
        size, count = self.size, self.parameters
        rows = max(_ROWS_PER_PARAMETER * count, 8 * size // count, block_size())
        return max(1, size // max(rows, _NEGLIGIBLE * hardware().products // count**2))

    @property
    def newton_first(self) -> bool:
        """Whether the default optimizer begins with Newton's method."""
        return self.price(self.first_stride) <= CHEAP

    def price(self, stride: Array) -> Array:
        """About how many passes in float32 take as long as one test.

        Its steps take a few passes in float64, and the eigenvectors d³. A linear model's
        Hessian is a matrix product, at a third of a pass for each parameter. A large
        nonlinear model's takes two passes for each. A sample is quicker, but needs more
        steps.
        """
        size, count, speed = self.size, self.parameters, hardware().products
        if count > dense.MAX_PARAMETERS:
            return krylov.MAX_PRODUCTS / 2
        # Epochs are not worth compiling where whole Hessians take less time than that.
        compiling = _NEGLIGIBLE / 4 * max(1, self.operations / _SHORT_TRACE) ** 2
        if (size / speed + 4 * count / speed**0.5) * count**2 <= compiling:
            return 6.0
        each = (2.0 if self.nonlinear else 0.3) / speed**0.25
        return 6 + each * count / stride ** (1 / 3) + count**2 / size

    def needs_matrix(self, passes: float) -> bool:
        """Whether conjugate gradients have had their chance, on a Hessian that fits.

        Many features that are both correlated and uncentred take thousands of products.
        """
        slow = passes > 3 * krylov.MAX_PRODUCTS
        return slow and self.parameters <= dense.LARGEST_MATRIX and not self.nonlinear
