"""Rows that still lie packed in mapped files, so that a kernel can unpack them on its one pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..kernels.one_pass import Packed, gather_compiled
from ..runtime.buffers import Allocate
from .dense import DenseRows
from .dtypes import RowType


class PackedRows(DenseRows):
    """To all but the kernel's executor they are borrowed rows of real values, whose ``base`` is
    unpacked when it is first asked for. They are made only once the kernels have loaded."""

    packed: Packed
    stored: Sequence[np.ndarray]  # the arrays that the addresses lie in, all of one type and layout

    def __new__(cls, packed: Packed, stored: Sequence[np.ndarray]) -> PackedRows:
        rows = super().__new__(cls, None, None, True)
        rows.packed, rows.stored = packed, stored
        return rows

    @cached_property
    def base(self) -> Any:
        return self.gather()

    @property
    def length(self) -> int:
        return len(self.packed.addresses)

    @property
    def on_device(self) -> bool:
        return False

    @property
    def row_type(self) -> RowType:
        frames = self.packed.addresses.shape[1:]
        return RowType(self.packed.dtype, (*frames, *self.stored[0].shape[1:]))

    @property
    def nbytes(self) -> int:
        return self.length * self.row_type.nbytes

    def take(self, places: slice | np.ndarray | None) -> DenseRows:
        if places is None:
            return self
        addresses, lines, dtype = self.packed
        return PackedRows(Packed(addresses[places], lines[places], dtype), self.stored)

    def grouped(self, shape: tuple[int, ...], allocate: Allocate) -> DenseRows:
        addresses, lines, dtype = self.packed
        addresses, lines = (part.reshape((*shape, *part.shape[1:])) for part in (addresses, lines))
        return PackedRows(Packed(addresses, lines, dtype), self.stored)

    def gather_into(self, out: np.ndarray) -> None:
        if not (out.flags.c_contiguous and out.dtype == self.packed.dtype):
            out[...] = self.gather()
        elif math.prod(out.shape):
            done = gather_compiled(self.stored[0], None, out, packed=self.packed)
            assert done
