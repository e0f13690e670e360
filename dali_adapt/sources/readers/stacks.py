"""Stacked fields of columns in memory. Each is stacked once, and then read as one array."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np

from ...rows.dense import DenseRows
from ...rows.dtypes import RowType
from ...rows.fields import Fields
from ...rows.slab import Rows
from ..column import Column, MemoryColumn
from .base import ReadContext
from .columns import ColumnReader, whole_located

_TILE_BYTES = 1 << 20  # stays in the cache while each column is written to it
_FEWEST_TILE_ROWS = 1024


class Layer(Column):
    """A column whose values lie in a stack, perhaps in a wider type. It pickles as its array."""

    def __init__(self, stack: np.ndarray, place: int, dtype: np.dtype[Any], label: str) -> None:
        self._values = stack[..., place]
        super().__init__(label, RowType(dtype, self._values.shape[1:]), len(stack))

    def described(self) -> list[str]:
        return ["gathered from memory"]

    def in_place(self, rows: np.ndarray) -> Rows | None:
        is_widened = self._values.dtype != self.row_type.dtype
        return None if is_widened else DenseRows(self._values, rows, borrowed=True)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        out[...] = self._narrowed(self._values[rows])

    def array(self) -> np.ndarray:
        return self._narrowed(self._values)

    def equals(self, values: np.ndarray) -> bool:
        """Bit for bit. A stack of floats rounds the largest integers."""
        if values.dtype == self._values.dtype:
            return True
        with np.errstate(invalid="ignore"):
            return self.array().tobytes() == values.tobytes()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return np.ascontiguousarray(self.array()).__reduce_ex__(protocol)

    def _narrowed(self, values: np.ndarray) -> np.ndarray:
        dtype = self.row_type.dtype
        return (values if dtype.kind == "c" else values.real).astype(dtype, copy=False)


def stacked(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Along a new last axis."""
    dtype = np.result_type(*{array.dtype for array in arrays})
    stack = np.empty((*arrays[0].shape, len(arrays)), dtype)
    row_bytes = math.prod(stack.shape[1:]) * stack.itemsize
    step = max(_FEWEST_TILE_ROWS, _TILE_BYTES // max(1, row_bytes))
    for start in range(0, len(stack), step):
        for place, array in enumerate(arrays):
            stack[start : start + step, ..., place] = array[start : start + step]
    return stack


class StackReader(ColumnReader):
    """``stacks`` has the array of each stacked field, by the field's index."""

    def __init__(
        self,
        fields: Fields,
        columns: Mapping[str, Column],
        edges: np.ndarray,
        stacks: Mapping[int, np.ndarray],
    ) -> None:
        super().__init__(fields, whole_located(columns), edges)
        self._stacks = {i: MemoryColumn(stack, self.labels[i]) for i, stack in stacks.items()}

    def fetch(self, rows: np.ndarray, wanted: Sequence[int], context: ReadContext) -> list[Rows]:
        single = iter(super().fetch(rows, [i for i in wanted if i not in self._stacks], context))
        return [
            context.pick(self._stacks[index], rows) if index in self._stacks else next(single)
            for index in wanted
        ]
