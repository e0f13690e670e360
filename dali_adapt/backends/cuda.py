"""The torch backend on CUDA: pinned buffers, and a side stream beside the caller's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from ..rows.dtypes import as_tensor
from ..rows.ranges import Picked
from ..runtime import meter
from ..runtime.buffers import BufferPool
from ..transforms.base import Transform
from .base import Backend, Front
from .device import own_batches, shuffle_rows, stage


class CudaBackend(Backend):
    def __init__(self, device: torch.device, idle_limit: int) -> None:
        pool = BufferPool(idle_limit, partial(_pinned, device), smallest=1)
        super().__init__(device, pool)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def _batches(
        self, picked: Picked, steps: Sequence[Transform], sizes: list[int], front: Front | None
    ) -> list[torch.Tensor]:
        with self.working():
            staged = stage(picked, self.allocate)
            with meter.stage(meter.UPLOAD):
                done = front.run(staged, steps) if front is not None else None
                slab, steps = done or (self._upload(staged), steps)
            for step in steps:
                slab = step._apply(slab)
            return own_batches(slab, sizes)

    @contextmanager
    def working(self) -> Iterator[None]:
        # The current device and stream belong to the thread, and this is a reader thread.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                # Waiting here, off the caller's thread, keeps a pinned buffer leased until its
                # copy has ended, and leaves batches that are ready for any stream.
                finished = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
                finished.record(self._stream)
                with meter.stage(meter.UPLOAD):
                    finished.synchronize()

    def _upload(self, staged: Picked) -> torch.Tensor:
        slab = as_tensor(staged.base).to(self.device, non_blocking=True)
        return slab if staged.rows is None else shuffle_rows(slab, staged.rows)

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
