"""The torch backend on CUDA: pinned buffers, and a side stream beside the caller's."""

from __future__ import annotations

import re
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from ..rows.dense import DenseRows, select_rows
from ..rows.dtypes import as_tensor
from ..rows.ranges import storage_order
from ..rows.sparse import SparseRows, StagedSparseRows
from ..runtime.buffers import BufferPool
from ..runtime.meter import UPLOAD, timed
from ..runtime.streams import on_side_stream, uploaded, wait_for_stream
from ..transforms.base import SlabTransform
from .base import Backend
from .placement import ROW_BYTES_SHUFFLED_ON_DEVICE, Placement

# How DALI words it. Its errors have no type of their own.
_DALI_OUT_OF_MEMORY = re.compile(r"Can't allocate \d+ bytes on device|CUDA allocation failed")


class _Copies(threading.local):
    sources: list[Any] | None = None  # within ``working``: the pinned buffers that they read


class CudaBackend(Backend):
    uploads_later = True

    def __init__(self, device: torch.device, placement: Placement, idle_limit: int) -> None:
        pool = BufferPool(idle_limit, partial(_pinned, device), smallest=1)
        super().__init__(device, placement, pool)
        self._copies = _Copies()

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        try:
            with on_side_stream(self.device):
                yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold what the work had got so far
            raise torch.cuda.OutOfMemoryError(
                f"{self.device} ran out of memory while the loader made this batch. Lower "
                "device_memory_limit or batch_size, or use less of the GPU for a cache or the "
                f"model. The next batch is tried as usual. The cause: {error}"
            ) from None

    @contextmanager
    def working(self) -> Iterator[None]:
        self._copies.sources = []
        with self.on_stream():
            try:
                yield
            finally:
                # Waiting here keeps a pinned buffer leased until its copy has ended, and leaves
                # batches that are ready for any stream.
                with timed(UPLOAD):
                    wait_for_stream()
                self._copies.sources = None

    def upload(self, samples: torch.Tensor) -> torch.Tensor:
        if samples.is_cuda:
            return samples
        self._hold(samples)
        with timed(UPLOAD):
            return samples.to(self.device, non_blocking=True)

    def _hold(self, source: Any) -> None:
        assert self._copies.sources is not None  # within ``working``
        self._copies.sources.append(source)

    def staged(self, rows: DenseRows) -> DenseRows:
        """Over a contiguous base of their own, gathered in storage order if they are borrowed."""
        if isinstance(rows, SparseRows):
            return rows.staged(self.allocate)
        if not rows.borrowed or rows.on_device:
            return rows
        if rows.indices is None or rows.row_type.nbytes < ROW_BYTES_SHUFFLED_ON_DEVICE:
            return DenseRows(rows.gather(self.allocate))
        distinct, restore = storage_order(rows.indices)
        return DenseRows(rows._replace(indices=distinct).gather(self.allocate), restore)

    def apply(self, rows: DenseRows, steps: Sequence[SlabTransform]) -> DenseRows:
        return super().apply(self._on_device(rows), steps)

    def batches(self, rows: DenseRows, sizes: list[int]) -> list[torch.Tensor]:
        return super().batches(self._on_device(rows), sizes)

    def _on_device(self, rows: DenseRows) -> DenseRows:
        if rows.on_device:
            return rows
        self._hold(staged := self.staged(rows))
        with timed(UPLOAD):
            return DenseRows(self._upload(staged))

    def _upload(self, staged: DenseRows) -> torch.Tensor:
        if isinstance(staged, StagedSparseRows):
            return staged.dense_on(self.device)
        slab = as_tensor(staged.base).to(self.device, non_blocking=True)
        if staged.indices is None:
            return slab
        return select_rows(slab, uploaded(torch.from_numpy(staged.indices), self.device))

    def hand_over(self, values: list[Any]) -> list[Any]:
        # Or the side stream would reuse a dropped batch while the caller's kernels still read it.
        stream = torch.cuda.current_stream(self.device)
        for value in values:
            # Several are padded rows with their lengths, or samples that the caller will pad.
            for tensor in value if type(value) in (tuple, list) else (value,):
                if not (isinstance(tensor, torch.Tensor) and tensor.is_cuda):
                    break
                tensor.record_stream(stream)
        return values


def is_out_of_memory(error: BaseException) -> bool:
    said = _DALI_OUT_OF_MEMORY.search(str(error)) is not None
    return said or isinstance(error, torch.cuda.OutOfMemoryError)


def _pinned(device: torch.device, size: int) -> np.ndarray:
    size = 1 << (size - 1).bit_length()  # torch pins that much anyway, and the pool should know
    with torch.cuda.device(device):  # or pinning would start a context on the first GPU
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
