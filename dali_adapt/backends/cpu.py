"""The torch backend on the host.

The arithmetic is NumPy's, over the memory of the tensors to be: it stays on the calling thread,
where torch would start a team of threads under each reader.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from ..kernels.normalize import Folded, fold
from ..rows.dtypes import BFLOAT16, as_array, as_tensor, as_tensors, numpy_type, torch_type
from ..rows.ranges import TILE_BYTES, Picked, bounds_of, take_rows
from ..runtime.buffers import BufferPool
from ..runtime.meter import UPLOAD, stage
from ..transforms import Cast, Normalize
from ..transforms.base import Sample, Transform
from .base import Backend, Front

_FLOAT32 = np.dtype(np.float32)
_ROW_BYTES_READ_IN_PLACE = 96 << 10
_CROWDED_OUT_SECONDS, _CROWDED_TILE_BYTES = 0.004, 64 << 20
_NUMPY_BUFFER_VALUES = 1024  # a ufunc casts through a buffer, best one within the first-level cache


class CpuBackend(Backend):
    """Also serves devices other than CUDA, by moving each finished batch there."""

    def __init__(self, device: torch.device, idle_limit: int, pin: bool) -> None:
        super().__init__(device, BufferPool(idle_limit))
        self._moves = device.type != "cpu"
        self._pin = pin and not self._moves and torch.cuda.is_available()
        self._fold = lru_cache(maxsize=64)(fold)

    def uneven_batches(
        self, arrays: list[np.ndarray], steps: Sequence[Transform]
    ) -> list[torch.Tensor]:
        if steps or self._moves or self._pin:
            return super().uneven_batches(arrays, steps)
        return as_tensors(arrays)

    def _batches(
        self, picked: Picked, steps: Sequence[Transform], sizes: list[int], front: Front | None
    ) -> list[torch.Tensor]:
        if front is not None and (done := front.run(picked, steps)) is not None:
            picked, steps = Picked(as_array(done[0])), done[1]
        for step in steps:
            picked = Picked(self._apply(step, picked))
        slab = picked.gather(self.allocate)
        batches = as_tensors([slab[a:b] for a, b in bounds_of(sizes)])
        if self._moves:
            with stage(UPLOAD):
                return [batch.to(self.device) for batch in batches]
        return [batch.pin_memory() for batch in batches] if self._pin else batches

    def _apply(self, step: Transform, picked: Picked) -> np.ndarray:
        sample = Sample(torch_type(picked.dtype), picked.row_shape)
        result = step._result(sample)
        dtype = numpy_type(result.dtype)
        assert dtype is not None  # other casts run late
        out = self.allocate((picked.length, *result.shape), dtype)
        if out.size == 0:
            return out
        if isinstance(step, Normalize) and picked.dtype != BFLOAT16:
            with np.errstate(all="ignore"):  # as silent as torch and DALI
                np.setbufsize(_NUMPY_BUFFER_VALUES)
                normalize_rows(picked, self._fold(step, sample), out)
            return out
        rows = picked.gather(self.allocate)
        if not isinstance(step, Cast):
            as_tensor(out).copy_(step._apply(as_tensor(rows)))
        elif rows.dtype.kind in "iu" and np.can_cast(rows.dtype, dtype):
            out[...] = rows
        else:
            as_tensor(out).copy_(as_tensor(rows))
        return out


def normalize_rows(picked: Picked, folded: Folded, out: np.ndarray) -> None:
    """Gather and normalize tile by tile, so that only the first pass goes to main memory.

    Each NumPy call has to get the GIL back. Where the loop holds on to it, that takes far longer
    than a tile, and the rest goes in one piece.
    """
    direct = picked.dtype == _FLOAT32 and not folded.statistics.wide
    tile_row_bytes = out[0].size * folded.statistics.mean.itemsize + picked.row_bytes * (not direct)
    in_place = picked.rows is not None and picked.row_bytes >= _ROW_BYTES_READ_IN_PLACE
    step = 1 if in_place else max(1, TILE_BYTES // tile_row_bytes)
    start, began, own = 0, time.perf_counter(), time.thread_time()
    while start < len(out):
        _normalize_tile(picked, slice(start, start + step), folded, out[start : start + step])
        start += step
        if time.perf_counter() - began > _CROWDED_OUT_SECONDS + 2 * (time.thread_time() - own):
            step = max(step, _CROWDED_TILE_BYTES // tile_row_bytes)


def _normalize_tile(picked: Picked, some: slice, folded: Folded, target: np.ndarray) -> None:
    base, rows, _ = picked
    mean, scale, view = folded.statistics.mean, folded.scale, (-1, *folded.view)
    if mean.size == 1:
        mean, scale, view = mean.reshape(()), scale.reshape(()), (-1,)
    wide = folded.statistics.wide
    if rows is None:
        tile = base[some]
    elif len(target) == 1:
        tile = base[rows[some.start], ...]
    else:
        direct = picked.dtype == _FLOAT32 and not wide
        tile = target if direct else np.empty(target.shape, picked.dtype)
        take_rows(base, rows[some], tile)
    centred = (np.empty(target.shape, np.float64) if wide else target).reshape(view)
    np.subtract(tile.reshape(view), mean, out=centred, dtype=mean.dtype)
    np.multiply(centred, scale, out=target.reshape(view), casting="same_kind")
