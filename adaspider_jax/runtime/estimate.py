"""What `covariance` returns, and how it is shown."""

import dataclasses
import html
import statistics
from typing import Any

import numpy as np

from adaspider_jax._trees import PyTree

_HEADER = ("parameter", "estimate", "std. error", "2.5 %", "97.5 %")
_QUANTILE = statistics.NormalDist().inv_cdf(0.975)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Covariance:
    """The uncertainty of a fit. It prints as a table, with normal 95 % intervals.

    Attributes:
        matrix: The covariance in float64, in the order of `ravel_pytree(params)`. A
            parameter that the data do not determine has an infinite variance, and NaN
            covariances.
        std_errors: The square roots of its diagonal, as a pytree like `params`.
        names: The name of each of its rows.
        estimates: The parameter of each of its rows.
        method: How it was estimated.
    """

    matrix: np.ndarray
    std_errors: PyTree
    names: list[str]
    estimates: np.ndarray
    method: str

    def __repr__(self) -> str:
        rows = [_HEADER, *self._rows()]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = (
            "  ".join([name.ljust(first), *map(str.rjust, figures, widths)])
            for name, *figures in rows
        )
        return "\n".join([*lines, self.method])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Any) -> str:
            name, *figures = map(html.escape, cells)
            rest = "".join(f"<{tag}>{figure}</{tag}>" for figure in figures)
            return f'<tr><{tag} style="text-align: left">{name}</{tag}>{rest}</tr>'

        body = "".join(line("td", row) for row in self._rows())
        # The classes keep a notebook from reading dollar signs in a name as mathematics.
        return (
            '<table class="dataframe tex2jax_ignore mathjax_ignore">'
            f"<caption>{self.method}</caption><thead>{line('th', _HEADER)}</thead>"
            f"<tbody>{body}</tbody></table>"
        )

    def _rows(self) -> list[tuple[str, ...]]:
        errors = np.diagonal(self.matrix) ** 0.5
        return [
            (
                "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name),
                *(
                    f"{v:.6g}"
                    for v in (x, error, x - _QUANTILE * error, x + _QUANTILE * error)
                ),
            )
            for name, x, error in zip(self.names, self.estimates, errors, strict=True)
        ]
