"""Loaders that run a batch-reading function in threads: SPDL, torchdata.nodes, and by hand.

All three get the same function, in its quickest form. It reads a sorted batch from a memory map,
or inflates rows that are chunks of their own with libdeflate; both release the GIL. Other chunks go
through h5py. It normalizes in NumPy.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import deflate
import h5py
import numpy as np
import torch

from .datasets import Data

Batch = list[torch.Tensor]

THREAD_COUNTS = (1, len(os.sched_getaffinity(0)))


class BatchReader:
    def __init__(self, path: Path, data: Data, device: str) -> None:
        file = h5py.File(path, "r")
        self._x, self._y, self._device = file["x"], file["y"][...], device
        if not self._x.chunks:
            mapped = np.memmap(path, data.dtype, "r", self._x.id.get_offset(), self._x.shape)
            self._x = mapped.view(np.ndarray)
        mean, std = data.statistics()
        self._mean, self._scale = mean, 1 / std
        self._on_device = [torch.from_numpy(v).to(device) for v in (self._mean, self._scale)]

    def __call__(self, rows: np.ndarray) -> Batch:
        rows = np.sort(rows)
        x = self._read(rows)
        y = torch.from_numpy(self._y.take(rows)).to(self._device, non_blocking=True)
        if self._device != "cpu":
            mean, scale = self._on_device
            moved = torch.from_numpy(x).pin_memory().to(self._device, non_blocking=True)
            return [moved.float().sub_(mean).mul_(scale), y]
        x = np.subtract(x, self._mean, out=x if x.dtype == np.float32 else None)
        x *= self._scale
        return [torch.from_numpy(x), y]

    def _read(self, rows: np.ndarray) -> np.ndarray:
        x = self._x
        if isinstance(x, np.ndarray):
            return x.take(rows, axis=0)
        if x.chunks != (1, *x.shape[1:]):
            return x[rows]
        out = np.empty((len(rows), *x.shape[1:]), x.dtype)
        for row, target in zip(rows.tolist(), out.reshape(len(rows), -1), strict=True):
            _, stored = x.id.read_direct_chunk((row, *[0] * (x.ndim - 1)))
            target[...] = np.frombuffer(deflate.zlib_decompress(stored, target.nbytes), out.dtype)
        return out


class Shuffled:
    """The rows of each batch, in a new order every time."""

    def __init__(self, rows: int, batch_size: int) -> None:
        self._rows, self._batch_size, self._random = rows, batch_size, np.random.default_rng()

    def __iter__(self) -> Iterator[np.ndarray]:
        order, size = self._random.permutation(self._rows), self._batch_size
        return (order[start : start + size] for start in range(0, self._rows, size))


class ByHand:
    def __init__(self, read: Callable[[Any], Batch], batches: Shuffled, threads: int) -> None:
        self._read, self._batches, self._threads = read, batches, threads
        self._pool = ThreadPoolExecutor(threads)

    def __iter__(self) -> Iterator[Batch]:
        if self._threads == 1:  # with no step to overlap, a lone thread only costs
            yield from map(self._read, self._batches)
            return
        pending: deque[Any] = deque()
        for rows in self._batches:
            pending.append(self._pool.submit(self._read, rows))
            if len(pending) > 2 * self._threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class Spdl:
    """One pipeline for all epochs."""

    def __init__(self, read: Callable[[Any], Batch], batches: Shuffled, threads: int) -> None:
        from spdl.pipeline import PipelineBuilder

        builder = PipelineBuilder().add_source(batches, continuous=True)
        builder = builder.pipe(read, concurrency=threads).add_sink(2 * threads)
        self._pipeline = builder.build(num_threads=threads, use_thread_output_queue=True)
        self._pipeline.start()
        self.close = weakref.finalize(self, self._pipeline.stop)

    def __iter__(self) -> Iterator[Batch]:
        return self._pipeline.get_iterator()


def nodes(read: Callable[[Any], Batch], batches: Shuffled, threads: int) -> Any:
    from torchdata.nodes import IterableWrapper, Loader, ParallelMapper

    options = {"in_order": False, "snapshot_frequency": 0}
    return Loader(
        ParallelMapper(IterableWrapper(batches), read, threads, method="thread", **options)
    )


PEERS: dict[str, tuple[str, Any]] = {  # with the package that each needs
    "NumPy by hand": ("numpy", ByHand),
    "SPDL": ("spdl", Spdl),
    "torchdata.nodes": ("torchdata", nodes),
}


def build(name: str, path: Path, data: Data, batch_size: int, threads: int, device: str) -> Any:
    return PEERS[name][1](BatchReader(path, data, device), Shuffled(data.rows, batch_size), threads)
