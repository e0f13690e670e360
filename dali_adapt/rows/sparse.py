"""Rows of a sparse matrix, which stay sparse until they are where their batch will be."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from ..kernels.runs import join_runs
from ..kernels.sparse import joined_entries, spread
from ..runtime.buffers import Allocate
from ..runtime.streams import uploaded
from .dense import DeferredRows
from .dtypes import RowType, as_signed, as_tensor
from .ragged import RaggedRows

_DEVICE_BYTES_FOR_A_PLACE = 24  # of an entry in its slab, while that is computed


class SparseRows(DeferredRows):
    """A row's ``entries`` are records of a column and a value, with no column twice."""

    entries: RaggedRows
    shape: tuple[int, ...]  # of one row of the matrix

    def __new__(cls, entries: RaggedRows, shape: tuple[int, ...]) -> SparseRows:
        rows = super().__new__(cls, None, None, True)
        rows.entries, rows.shape = entries, shape
        return rows

    @classmethod
    def joined(cls, pieces: Sequence[SparseRows]) -> SparseRows:
        """Of one row type."""
        parts = [piece.entries.compacted() for piece in pieces]
        values = joined_entries([part.values for part in parts])
        sizes = np.concatenate([part.shapes for part in parts])
        return cls(RaggedRows.end_to_end(values, sizes), pieces[0].shape)

    @property
    def length(self) -> int:
        return self.entries.length

    @property
    def row_type(self) -> RowType:
        return RowType(self.entries.dtype["value"], (*self.entries.starts.shape[1:], *self.shape))

    @property
    def device_scratch_bytes(self) -> int:
        """What ``dense_on`` takes beside its result."""
        return 3 * self.entries.nbytes + int(self.entries.shapes.sum()) * _DEVICE_BYTES_FOR_A_PLACE

    def take(self, places: slice | np.ndarray | None) -> SparseRows:
        return self if places is None else SparseRows(self.entries.take(places), self.shape)

    def grouped(self, shape: tuple[int, ...], allocate: Allocate) -> SparseRows:
        return SparseRows(self.entries.grouped(shape, allocate), self.shape)

    def _make_dense(self, out: np.ndarray) -> None:
        values, starts, sizes, *_ = self.entries
        spread(values, starts.ravel(), sizes.ravel(), out.reshape(starts.size, -1))

    def staged(self, allocate: Allocate) -> StagedSparseRows:
        values, starts, sizes, *_ = self.entries
        own = allocate((int(sizes.sum()),), values.dtype)
        join_runs(values, starts.ravel(), sizes.ravel(), out=own)
        return StagedSparseRows(RaggedRows.end_to_end(own, sizes), self.shape)


class StagedSparseRows(SparseRows):
    """Their entries lie end to end in a buffer of their own, from which they cross the bus."""

    def staged(self, allocate: Allocate) -> StagedSparseRows:
        return self

    def dense_on(self, device: torch.device) -> torch.Tensor:
        """It waits for nothing, so the rows must be kept until the stream has caught up."""
        (entries, starts, sizes, *_), kind = self.entries, self.row_type
        dense = torch.zeros((self.length, *kind.shape), dtype=kind.tensor_dtype, device=device)
        if len(entries):
            lines = as_tensor(entries.view(np.uint8).reshape(len(entries), -1))
            lines = lines.to(device, non_blocking=True)
            columns = lines[:, :4].reshape(-1).clone().view(torch.int32)
            values = lines[:, 4:].reshape(-1).clone().view(kind.tensor_dtype)
            firsts = torch.arange(starts.size, device=device) * math.prod(self.shape)
            counts = uploaded(torch.from_numpy(sizes.ravel()), device)
            places = firsts.repeat_interleave(counts, output_size=len(entries)).add_(columns)
            as_signed(dense).view(-1).index_copy_(0, places, as_signed(values))
        return dense
