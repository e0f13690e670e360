"""Rows of one shape, and text."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from ..kernels.gather import take_rows
from ..runtime.buffers import Allocate
from .dtypes import RowType, as_array, as_signed

OBJECT_OVERHEAD_BYTES = 112  # the block shuffle depends on it, and so do saved states
_ROWS_SAMPLED_FOR_SIZE = 16


class DenseRows(NamedTuple):
    """The rows ``base[indices]``, not gathered yet, so that a backend can choose how.

    A borrowed base (a mapped file, a user's array) must be copied before it is handed over.
    Any other base was made for this slab alone. No indices means all of it. Rows that are on the
    device already have a tensor as their base, and only ``SelectedRows`` have indices there.
    """

    base: Any
    indices: np.ndarray | None = None
    borrowed: bool = False

    @classmethod
    def of_tensor(cls, rows: torch.Tensor) -> DenseRows:
        on_host = rows.device.type == "cpu"
        return cls(as_array(rows), borrowed=not rows.is_contiguous()) if on_host else cls(rows)

    @property
    def length(self) -> int:
        return len(self.base if self.indices is None else self.indices)

    @property
    def on_device(self) -> bool:
        return not isinstance(self.base, np.ndarray)

    @property
    def row_type(self) -> RowType:
        base = self.base
        if not isinstance(base, np.ndarray):
            return RowType.of(base)
        return RowType(
            base.dtype if base.dtype.isnative else base.dtype.newbyteorder("="), base.shape[1:]
        )

    @property
    def nbytes(self) -> int:
        """Objects are judged from evenly spaced rows."""
        size: int = self.length * math.prod(self.base.shape[1:]) * self.base.dtype.itemsize
        if not size or self.on_device or not self.base.dtype.hasobject:
            return size
        some = self.take(slice(None, None, self.length // _ROWS_SAMPLED_FOR_SIZE + 1)).gather()
        return size + object_bytes(some) * self.length // len(some)

    def take(self, places: slice | np.ndarray | None) -> DenseRows:
        """Some of the rows, or with None all. Two takers of one base must each borrow it."""
        if places is None:
            return self
        if self.indices is not None:
            return DenseRows(self.base, self.indices[places], self.borrowed)
        if isinstance(places, slice):
            return DenseRows(self.base[places], None, self.borrowed)
        return DenseRows(self.base, places, self.borrowed)

    def lent(self) -> DenseRows:
        return self if self.borrowed else DenseRows(self.base, self.indices, True)

    def grouped(self, shape: tuple[int, ...], allocate: Allocate) -> DenseRows:
        """With these axes in place of the first, as for the frames of clips."""
        values = self.gather(allocate)
        return DenseRows(values.reshape((*shape, *values.shape[1:])))

    def gather(self, allocate: Allocate = np.empty) -> Any:
        """The rows as one contiguous array that nothing else refers to."""
        if self.indices is None and not self.borrowed:
            return self.base
        dtype, shape, _ = self.row_type
        self.gather_into(out := allocate((self.length, *shape), dtype))
        return out

    def gather_into(self, out: np.ndarray) -> None:
        if self.indices is None:
            out[...] = self.base
        else:
            take_rows(self.base, self.indices, out)


class DeferredRows(DenseRows):
    """Rows that are held in another form. To code that does not know that form they are borrowed
    rows on the host, whose ``base`` is made when it is first asked for."""

    @cached_property
    def base(self) -> Any:
        return self.gather()

    @property
    def on_device(self) -> bool:
        return False

    @property
    def nbytes(self) -> int:
        return self.length * self.row_type.nbytes

    def gather_into(self, out: np.ndarray) -> None:
        if not (out.flags.c_contiguous and out.dtype == self.row_type.dtype):
            out[...] = self.gather()
        elif out.size:
            self._make_dense(out)

    def _make_dense(self, out: np.ndarray) -> None:
        """``out`` is contiguous, of the rows' type, and not empty."""
        raise NotImplementedError


class SelectedRows(DenseRows):
    """Rows of a cache on the device. They take no memory there until they are gathered.

    The base and the indices are tensors. For clips, the indices have several axes.
    """

    __slots__ = ()
    indices: Any

    @property
    def row_type(self) -> RowType:
        kind = RowType.of(self.base)
        return kind._replace(shape=(*self.indices.shape[1:], *kind.shape))

    @property
    def nbytes(self) -> int:
        return self.length * self.row_type.nbytes

    def take(self, places: slice | np.ndarray | None) -> DenseRows:
        return self if places is None else SelectedRows(self.base, self.indices[places], True)

    def gather(self, allocate: Allocate = np.empty) -> Any:
        return select_rows(self.base, self.indices)


def object_bytes(values: np.ndarray) -> int:
    if values.dtype.names:
        return sum(object_bytes(values[name]) for name in values.dtype.names)
    if not values.dtype.hasobject:
        return 0
    sizes = (v.nbytes if isinstance(v, np.ndarray) else len(v or "") for v in values.flat)
    return sum(sizes) + values.size * OBJECT_OVERHEAD_BYTES


def select_rows(rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """``rows[index]``, of any type."""
    shape = (*index.shape, *rows.shape[1:])
    selected = as_signed(rows).index_select(0, index.flatten())
    return selected.view(rows.dtype).view(shape)
