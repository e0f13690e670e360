"""The torch backend on CUDA: pinned buffers, and a side stream beside the caller's."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from ..rows.dense import DenseRows, select_rows
from ..rows.dtypes import as_tensor
from ..rows.ranges import storage_order
from ..runtime.buffers import BufferPool
from ..runtime.meter import UPLOAD, timed
from ..transforms.base import SlabTransform
from .base import Backend
from .placement import ROW_BYTES_SHUFFLED_ON_DEVICE, Placement


class CudaBackend(Backend):
    def __init__(self, device: torch.device, placement: Placement, idle_limit: int) -> None:
        pool = BufferPool(idle_limit, partial(_pinned, device), smallest=1)
        super().__init__(device, placement, pool)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._thread = threading.local()

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        # The current device and stream belong to the thread, and this is a reader thread.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    @contextmanager
    def working(self) -> Iterator[None]:
        self._thread.being_copied = []
        with self.on_stream():
            try:
                yield
            finally:
                # Waiting here, off the caller's thread, keeps a pinned buffer leased until its
                # copy has ended, and leaves batches that are ready for any stream.
                finished = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
                finished.record(self._stream)
                with timed(UPLOAD):
                    finished.synchronize()
                self._thread.being_copied.clear()

    def staged(self, rows: DenseRows) -> DenseRows:
        """Over a contiguous base of their own, gathered in storage order if they are borrowed."""
        if not rows.borrowed:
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
        self._thread.being_copied.append(staged := self.staged(rows))
        with timed(UPLOAD):
            return DenseRows(self._upload(staged))

    def _upload(self, staged: DenseRows) -> torch.Tensor:
        slab = as_tensor(staged.base).to(self.device, non_blocking=True)
        if staged.indices is None:
            return slab
        order = torch.from_numpy(staged.indices).to(self.device, non_blocking=True)
        return select_rows(slab, order)

    def hand_over(self, values: list[Any]) -> list[Any]:
        # Or the side stream would reuse a dropped batch while the caller's kernels still read it.
        stream = torch.cuda.current_stream(self.device)
        for value in values:
            tensor = value[0] if type(value) is tuple else value
            # DALI's memory is not resizable. It waits for the device before it is freed.
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage().resizable():
                tensor.record_stream(stream)
        return values


def _pinned(device: torch.device, size: int) -> np.ndarray:
    size = 1 << (size - 1).bit_length()  # torch pins that much anyway, and the pool should know
    with torch.cuda.device(device):  # or pinning would start a context on the first GPU
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
