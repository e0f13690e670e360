"""The torch backend on the host.

The arithmetic is NumPy's, over the memory of the tensors to be: it stays on the calling thread,
where torch would start a team of threads under each reader.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ..kernels.normalize import fold, normalize_rows
from ..rows.dense import DenseRows
from ..rows.dtypes import BFLOAT16, as_tensor, as_tensors
from ..rows.ranges import bounds_of
from ..rows.sparse import SparseRows
from ..runtime.buffers import BufferPool
from ..runtime.meter import UPLOAD, timed
from ..transforms import Cast, Normalize
from ..transforms.base import SlabTransform
from .base import Backend
from .placement import Placement


class CpuBackend(Backend):
    """Also serves devices other than CUDA, by moving each finished batch there."""

    def __init__(
        self, device: torch.device, placement: Placement, idle_limit: int, pin: bool
    ) -> None:
        super().__init__(device, placement, BufferPool(idle_limit))
        self._moves = device.type != "cpu"
        self._pin = pin and not self._moves and torch.cuda.is_available()
        self._folded = lru_cache(64)(lambda step, kind: fold(step._statistics(kind), kind.shape))

    def staged(self, rows: DenseRows) -> DenseRows:
        return DenseRows(rows.gather(self.allocate)) if isinstance(rows, SparseRows) else rows

    def apply(self, rows: DenseRows, steps: Sequence[SlabTransform]) -> DenseRows:
        if rows.on_device:
            return super().apply(rows, steps)
        for step in steps:
            rows = DenseRows(self._applied(step, rows))
        return rows

    def batches(self, rows: DenseRows, sizes: list[int]) -> list[torch.Tensor]:
        if rows.on_device:
            return super().batches(rows, sizes)
        slab = rows.gather(self.allocate)
        batches = as_tensors([slab[a:b] for a, b in bounds_of(sizes)])
        if self._moves:
            with timed(UPLOAD):
                return [batch.to(self.device) for batch in batches]
        return [batch.pin_memory() for batch in batches] if self._pin else batches

    def uneven_batches(self, pieces: list[Any]) -> list[torch.Tensor]:
        if self._moves or self._pin or not isinstance(pieces[0], np.ndarray):
            return super().uneven_batches(pieces)
        return as_tensors(pieces)

    def _applied(self, step: SlabTransform, rows: DenseRows) -> np.ndarray:
        kind = rows.row_type
        dtype, shape, _ = step._result(kind)
        out = self.allocate((rows.length, *shape), dtype)
        if out.size == 0:
            return out
        if isinstance(step, Normalize) and kind.dtype != BFLOAT16:
            normalize_rows(rows.base, rows.indices, self._folded(step, kind), out)
            return out
        values = rows.gather(self.allocate)
        if not isinstance(step, Cast):
            as_tensor(out).copy_(step._apply(as_tensor(values)))
        elif values.dtype.kind in "iu" and np.can_cast(values.dtype, dtype):
            out[...] = values
        else:
            as_tensor(out).copy_(as_tensor(values))
        return out
