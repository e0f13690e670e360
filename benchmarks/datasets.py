"""The HDF5 files of the benchmarks. Each has rows ``x``, and their numbers as labels ``y``."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from .workload import written_whole


@dataclass(frozen=True)
class Data:
    name: str
    rows: int
    shape: tuple[int, ...]
    dtype: str
    chunks: tuple[int, ...] | bool | None = None  # chunks are compressed with gzip

    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """One mean and std for each channel or feature, shaped to broadcast over a row."""
        shape = (self.shape[0], *[1] * (len(self.shape) - 1))
        spread = np.linspace(1, 1.2, self.shape[0], dtype=np.float32).reshape(shape)
        return (110 * spread, 50 * spread) if self.dtype == "uint8" else (spread - 1, spread)

    def write(self, folder: Path) -> Path:
        path = folder / f"{self.name}.h5"
        if not path.exists():
            options: dict[str, Any] = {}
            if self.chunks:
                options = {"chunks": self.chunks, "compression": "gzip"}
            with written_whole(path) as partial, h5py.File(partial, "w") as file:
                file.create_dataset("x", data=self._values(), **options)
                file["y"] = np.arange(self.rows)
        return path

    def _values(self) -> np.ndarray:
        random = np.random.default_rng(0)
        if self.dtype != "uint8":
            return random.standard_normal((self.rows, *self.shape), np.dtype(self.dtype))
        return smooth_images(random, self.rows, self.shape)


def smooth_images(random: np.random.Generator, count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Waves plus noise, so that a compressor has real work."""
    down, across = (np.linspace(0, 6, size, dtype=np.float32) for size in shape[-2:])
    images = np.empty((count, *shape), np.uint8)
    for start in range(0, count, 64):
        block = images[start : start + 64]
        phases = random.random((2, *block.shape[:-2], 1, 1), np.float32) * 6
        waves = 110 + 70 * np.sin(down[:, None] + phases[0]) * np.cos(across + phases[1])
        block[...] = (waves + 6 * random.standard_normal(block.shape, np.float32)).clip(0, 255)
    return images


SCANS = Data("scans", 1536, (1, 440, 400), "uint8")
FEATURES = Data("features", 12_800, (6144,), "float32")
THUMBNAILS = Data("thumbnails", 50_000, (3, 32, 32), "uint8")
TABULAR = Data("tabular", 1_000_000, (28,), "float32")
SCANS_GZIP = Data("scans-gzip", SCANS.rows, SCANS.shape, "uint8", (1, *SCANS.shape))
SMALL_CHUNKS = Data("small-chunks", THUMBNAILS.rows, THUMBNAILS.shape, "uint8", (1, 3, 32, 32))
SCANS_AUTO = Data("scans-auto", SCANS.rows, SCANS.shape, "uint8", True)
