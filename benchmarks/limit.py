"""The unavoidable work alone, on all cores: gather or inflate, and one write of the output."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import deflate
import h5py
import numpy as np

from .datasets import Data

_TILE_BYTES = 256 << 10


class Limit:
    """Yields one item an epoch, ``[range(rows)]``: it normalizes nothing and hands nothing over."""

    def __init__(self, path: Path, data: Data, batch_size: int, device: str) -> None:
        self._data = data
        self._bytes = np.memmap(path, np.uint8, "r").view(np.ndarray)
        self._chunks: list[tuple[int, int]] = []
        with h5py.File(path, "r") as file:
            x = file["x"]
            if x.chunks:
                x.id.chunk_iter(lambda chunk: self._chunks.append((chunk.byte_offset, chunk.size)))
                self._chunk_bytes = int(np.prod(x.chunks)) * x.dtype.itemsize
            else:
                self._x = np.ndarray(x.shape, x.dtype, self._bytes, x.id.get_offset())
            self._y = file["y"][...]
        cores = len(os.sched_getaffinity(0))
        self._pool = ThreadPoolExecutor(cores)
        order = np.random.default_rng(0).permutation(len(self._chunks) or data.rows)
        self._shares = np.array_split(order, cores)
        # Several small batches at once, or Python's overhead would count as unavoidable.
        rows = max(batch_size, (4 << 20) // (4 * int(np.prod(data.shape))))
        self._outputs = [np.zeros((rows, *data.shape), np.float32) for _ in range(cores)]

    def __iter__(self) -> Iterator[list[range]]:
        work = self._inflate if self._chunks else self._gather
        list(self._pool.map(work, self._shares, self._outputs))
        yield [range(self._data.rows)]

    def _gather(self, share: np.ndarray, out: np.ndarray) -> None:
        step = max(1, _TILE_BYTES // self._x[0].nbytes)
        for start in range(0, len(share), len(out)):
            rows = share[start : start + len(out)]
            self._y.take(rows)
            if self._x.dtype == out.dtype:
                self._x.take(rows, axis=0, out=out[: len(rows)], mode="clip")
                continue
            for place in range(0, len(rows), step):
                tile = rows[place : place + step]
                out[place : place + len(tile)] = self._x[tile[0] if step == 1 else tile]

    def _inflate(self, share: np.ndarray, out: np.ndarray) -> None:
        slots = out.ravel()[: out.size // self._chunk_bytes * self._chunk_bytes]
        slots = slots.reshape(-1, self._chunk_bytes)
        for place, chunk in enumerate(share.tolist()):
            start, size = self._chunks[chunk]
            inflated = deflate.zlib_decompress(self._bytes[start : start + size], self._chunk_bytes)
            slots[place % len(slots)] = np.frombuffer(inflated, np.uint8)
