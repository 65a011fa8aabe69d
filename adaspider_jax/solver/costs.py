"""What a stopping test costs, from the sizes of a problem alone."""

from typing import NamedTuple

from adaspider_jax._hardware import hardware
from adaspider_jax.curvature import dense, krylov
from adaspider_jax.curvature.objective import Array
from adaspider_jax.data.blocks import ENTRIES_OF_A_LOSS, block_size

# A Hessian reads this many rows for each parameter, which makes it right to about a third.
_ROWS_PER_PARAMETER = 32
# So much arithmetic takes no longer than the rest of a test.
_NEGLIGIBLE = 2**24
# Beyond this many operations, the time to compile a gradient grows with their square.
_SHORT_TRACE = 128
# Up to this price in passes, Newton's method beats any epochs.
CHEAP = 16.0
# Each sample has this many times the rows of the last.
_GROWTH = 8
# The host's own work around a pass takes as long as reading so many numbers.
_OVERHEAD = 2**20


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
    def forms_matrix(self) -> bool:
        """Whether a test forms the Hessian."""
        return self.parameters <= dense.MAX_PARAMETERS

    @property
    def newton_first(self) -> bool:
        """Whether the default optimizer begins with Newton's method."""
        return self.price(self.first_stride) <= CHEAP

    def price(self, stride: Array) -> Array:
        """About how many passes take as long as one test.

        Its steps take a few. A sampled Hessian is quicker, but needs more steps.
        """
        size, count, speed = self.size, self.parameters, hardware().products
        if not self.forms_matrix:
            return krylov.MAX_PRODUCTS / 2
        # Epochs are not worth compiling where whole Hessians take less time than that.
        compiling = _NEGLIGIBLE / 4 * max(1, self.operations / _SHORT_TRACE) ** 2
        if (size / speed + 4 * count / speed**0.5) * count**2 <= compiling:
            return 6.0
        return 6 + self._model(stride ** (1 / 3))

    def patience(self, stride: Array) -> Array:
        """How many slow quasi-Newton steps cost as much as another model."""
        return 1 + self._model(stride)

    def sample_strides(self, least: int) -> list[int]:
        """Those of the samples that are worth solving first, down to the `least`."""
        size, count = self.size, self.parameters
        stride, strides = max(_GROWTH, least), list[int]()
        rows = max(_ROWS_PER_PARAMETER * count, 4 * block_size())
        while size // stride >= rows and self._entries * _GROWTH / stride >= 4 * _OVERHEAD:
            strides, stride = [stride, *strides], stride * _GROWTH
        return strides

    def needs_matrix(self, passes: float) -> bool:
        """Whether conjugate gradients have had their chance, on a Hessian that fits.

        Many features that are both correlated and uncentred take thousands of products.
        """
        slow = passes > 3 * krylov.MAX_PRODUCTS
        return slow and self.parameters <= dense.LARGEST_MATRIX and not self.nonlinear

    @property
    def _entries(self) -> float:
        """The time of a pass, in the numbers that the host could read meanwhile."""
        return self.size * (self.parameters + ENTRIES_OF_A_LOSS) / hardware().products

    def _model(self, stride: Array) -> Array:
        """How many passes take as long as a Hessian and its eigenvectors.

        A linear model's is a matrix product, at a ninth of a pass for each parameter. A
        large nonlinear model's takes two passes for each.
        """
        count = float(self.parameters)
        each = 2 if self.nonlinear else 1 / 9
        work = each * count * self._entries / stride + 2 * count**3
        return work / (self._entries + _OVERHEAD)
