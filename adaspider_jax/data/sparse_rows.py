"""Sparse rows as the devices hold them."""

import dataclasses
from typing import Any

import jax
import numpy as np

from adaspider_jax._trees import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseRows:
    """Rows of `width` entries, as their columns and values, padded with zeros."""

    columns: Any
    values: Any
    width: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that they would have if they were dense."""
        return (*self.values.shape[:-1], self.width)

    @property
    def dtype(self) -> Any:
        """The type of the values."""
        return self.values.dtype


def is_sparse_rows(node: Any) -> bool:
    """Whether `node` is `SparseRows`."""
    return isinstance(node, SparseRows)


def densified(rows: PyTree) -> PyTree:
    """A few `rows` on the host, all as dense arrays."""

    def dense(part: Any) -> Any:
        if not is_sparse_rows(part):
            return part
        array = np.zeros(part.shape, part.dtype)
        np.add.at(array, (np.arange(len(array))[:, None], part.columns), part.values)
        return array

    return jax.tree.map(dense, rows, is_leaf=is_sparse_rows)
