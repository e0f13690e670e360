"""Shuffled, normalized batches from one HDF5 file."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dali_adapt import DaliLoader, HDF5Source
from dali_adapt import transforms as T

from . import baselines, datasets, peers
from .limit import Limit
from .workload import WORKER_COUNTS, Contender, Workload, is_installed, on_backends

_RAW = ", no transform"


@dataclass
class HDF5Workload(Workload):
    name: str
    data: datasets.Data
    batch_size: int
    target: float
    memory_limit: str = "2GiB"
    cold: bool = False

    def make(self, folder: Path) -> None:
        self.path = self.data.write(folder)

    def contenders(self) -> list[Contender]:
        given = (self.path, self.data, self.batch_size)
        found = []
        for workers in WORKER_COUNTS:
            variant = f"{workers} workers"
            by_row = partial(baselines.by_row, *given, workers)
            by_batch = partial(baselines.by_batch, *given, workers)
            recipe = partial(by_row, True)
            found.append(Contender("Recipe", f"by row, {variant}", recipe, also_counts_as="Tuned"))
            found.append(Contender("Tuned", f"by batch, {variant}", partial(by_batch, True)))
            if self.cold:
                continue
            for way, build in (("by row", by_row), ("by batch", by_batch)):
                raw = partial(build, False)
                found.append(Contender("Tuned" + _RAW, f"{way}, {variant}", raw, "Tuned" + _RAW))
            plain = partial(baselines.PlainDali, *given, workers)
            found.append(Contender("Plain DALI", variant, plain))
        for name, (package, _) in peers.PEERS.items():
            if self.cold or not is_installed(package):
                continue
            for threads in peers.THREAD_COUNTS:
                build = partial(peers.build, name, *given, threads)
                found.append(Contender(name, f"{threads} thread(s)", build))
        found += on_backends(self.ours, target=self.target)
        if not self.cold:
            raw = partial(self.ours, "auto", normalize=False)
            found.append(Contender("DaliLoader" + _RAW, "", raw, "Tuned" + _RAW))
            found.append(Contender("Limit", "", partial(Limit, *given)))
        return found

    def check(self, contender: Contender, batch: Any) -> None:
        if contender.name == "Limit":
            return
        x, y = (field.cpu().numpy() for field in batch)
        rows, restore = np.unique(y, return_inverse=True)
        np.testing.assert_equal(len(rows), self.batch_size)
        with h5py.File(self.path, "r") as file:
            expected = file["x"][rows][restore]
        if not contender.name.endswith(_RAW):
            mean, std = self.data.statistics()
            expected = (expected - mean) / std
        if x.dtype != expected.dtype or not np.allclose(x, expected, rtol=1e-5, atol=1e-5):
            raise AssertionError(f"{contender.name} differs from h5py on {self.name}")

    def drop_page_cache(self) -> None:
        with open(self.path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def ours(
        self, backend: Any, device: str, normalize: bool = True, threads: int = 0
    ) -> DaliLoader:
        return DaliLoader(
            HDF5Source(self.path, ["x", "y"]),
            self.batch_size,
            shuffle=True,
            num_workers=threads,
            transform=T.Normalize(*self.data.statistics()) if normalize else None,
            device=device,
            backend=backend,
            memory_limit=self.memory_limit,
        )


WORKLOADS = [
    HDF5Workload("scans", datasets.SCANS, 64, 9),
    HDF5Workload("features", datasets.FEATURES, 128, 6),
    HDF5Workload("thumbnails", datasets.THUMBNAILS, 256, 20),
    HDF5Workload("tabular", datasets.TABULAR, 1024, 150),
    HDF5Workload("scans-gzip", datasets.SCANS_GZIP, 64, 3, "200MB"),
    HDF5Workload("scans-auto", datasets.SCANS_AUTO, 64, 40, "200MB"),
    HDF5Workload("small-chunks", datasets.SMALL_CHUNKS, 256, 4, "50MB"),
    HDF5Workload("cold", datasets.FEATURES, 128, 3, cold=True),
]
