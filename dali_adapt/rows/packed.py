"""Rows that still lie packed in mapped files, so that a kernel can unpack them on its one pass."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..kernels.one_pass import Packed, gather_compiled
from ..runtime.buffers import Allocate
from .dense import DeferredRows, DenseRows
from .dtypes import RowType


class PackedRows(DeferredRows):
    """They are made only once the kernels have loaded, since only a kernel unpacks them."""

    packed: Packed
    stored: Sequence[np.ndarray]  # the arrays that the addresses lie in, all of one type and layout

    def __new__(cls, packed: Packed, stored: Sequence[np.ndarray]) -> PackedRows:
        rows = super().__new__(cls, None, None, True)
        rows.packed, rows.stored = packed, stored
        return rows

    @property
    def length(self) -> int:
        return len(self.packed.addresses)

    @property
    def row_type(self) -> RowType:
        frames = self.packed.addresses.shape[1:]
        return RowType(self.packed.dtype, (*frames, *self.stored[0].shape[1:]))

    def take(self, places: slice | np.ndarray | None) -> DenseRows:
        if places is None:
            return self
        addresses, lines, dtype = self.packed
        return PackedRows(Packed(addresses[places], lines[places], dtype), self.stored)

    def grouped(self, shape: tuple[int, ...], allocate: Allocate) -> DenseRows:
        addresses, lines, dtype = self.packed
        addresses, lines = (part.reshape((*shape, *part.shape[1:])) for part in (addresses, lines))
        return PackedRows(Packed(addresses, lines, dtype), self.stored)

    def _make_dense(self, out: np.ndarray) -> None:
        done = gather_compiled(self.stored[0], None, out, packed=self.packed)
        assert done
