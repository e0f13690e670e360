"""Each HDF5 workload at its own size and at ten times that, on the default backend.

To fit the disk, contiguous files are sparse, and compressed ones repeat a few coarse images. Both
sizes are made alike, and removed after use.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from .datasets import Data, smooth_images
from .hdf5 import WORKLOADS as HDF5_WORKLOADS
from .hdf5 import HDF5Workload
from .workload import Contender, Workload

_AUTO_CHUNKS = (96, 1, 28, 25)  # h5py's own, for scans at their usual size
_ROWS_WRITTEN = 96


class Grown(HDF5Workload):
    @contextlib.contextmanager
    def prepared(self, folder: Path) -> Iterator[None]:
        self.path = folder / f"{self.name}.h5"
        try:
            _write(self.path, self.data)
            with open(self.path, "rb") as file:  # into the page cache, holes too
                while file.read(1 << 24):
                    pass
            yield
        finally:
            self.path.unlink(missing_ok=True)

    def contenders(self) -> list[Contender]:
        return [Contender("DaliLoader", "", partial(self.ours, "auto"))]


def _write(path: Path, data: Data) -> None:
    random, shape = np.random.default_rng(0), (data.rows, *data.shape)
    with h5py.File(path, "w") as file:
        file["y"] = np.arange(data.rows)
        if not data.chunks:
            x = file.create_dataset("x", shape, data.dtype, fill_time="never")
            x[-_ROWS_WRITTEN:] = random.integers(0, 256, (_ROWS_WRITTEN, *data.shape))
            return
        chunks = _AUTO_CHUNKS if data.chunks is True else data.chunks
        x = file.create_dataset("x", shape, data.dtype, chunks=chunks, compression="gzip")
        x[:_ROWS_WRITTEN] = smooth_images(random, _ROWS_WRITTEN, data.shape) & 0xC0
        for corner in itertools.product(
            *map(range, [0] * x.ndim, (_ROWS_WRITTEN, *data.shape), chunks)
        ):
            _, stored = x.id.read_direct_chunk(corner)
            for row in range(corner[0] + _ROWS_WRITTEN, data.rows, _ROWS_WRITTEN):
                x.id.write_direct_chunk((row, *corner[1:]), stored)


WORKLOADS: list[Workload] = [
    Grown(
        f"{usual.name}-{times}x",
        dataclasses.replace(usual.data, rows=usual.data.rows * times),
        usual.batch_size,
        usual.target,
        usual.memory_limit,
    )
    for usual in HDF5_WORKLOADS
    if not usual.cold and usual.name != "small-chunks"
    for times in (1, 10)
]
