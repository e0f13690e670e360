"""Shuffled, normalized batches from an HDF5 file behind a server that is slow to answer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import h5py
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from dali_adapt import DaliLoader, HDF5Source
from dali_adapt import transforms as T

from . import datasets
from .baselines import BatchDataset, OnDevice, RawRowDataset
from .hdf5 import HDF5Workload
from .range_server import served_apart
from .workload import Contender, on_backends, worker_options

_DELAY_SECONDS = 0.02
_WORKERS = 8


class _OverFsspec:
    """With no read-ahead, which a shuffle would waste. The labels are read once."""

    path: Any

    @cached_property
    def datasets(self) -> tuple[Any, Any]:
        import fsspec

        file = h5py.File(fsspec.filesystem("http").open(self.path, cache_type="none"), "r")
        return file["x"], file["y"][:]


class _Rows(_OverFsspec, RawRowDataset):
    pass


class _Batches(_OverFsspec, BatchDataset):
    pass


@dataclass
class Remote(HDF5Workload):
    @contextlib.contextmanager
    def prepared(self, folder: Path) -> Iterator[None]:
        self.make(folder)
        with served_apart(self.path.parent, _DELAY_SECONDS) as server:
            self.url = f"{server}/{self.path.name}"
            yield

    def contenders(self) -> list[Contender]:
        theirs = [
            Contender("Tuned", f"by {way}, {_WORKERS} workers", partial(self._theirs, way))
            for way in ("row", "batch")
        ]
        return theirs + on_backends(self.ours, target=self.target)

    def _theirs(self, way: str, device: str) -> OnDevice:
        options = {"pin_memory": device != "cpu", **worker_options(_WORKERS)}
        if way == "row":
            loader = DataLoader(_Rows(self.url, self.data), self.batch_size, True, **options)
        else:
            batches = _Batches(self.url, self.data)
            sampler = BatchSampler(RandomSampler(batches), self.batch_size, drop_last=False)
            loader = DataLoader(batches, None, sampler=sampler, **options)
        return OnDevice(loader, device, self.data)

    def ours(
        self, backend: Any, device: str, normalize: bool = True, threads: int = 0
    ) -> DaliLoader:
        return DaliLoader(
            HDF5Source(self.url, ["x", "y"]),
            self.batch_size,
            shuffle=True,
            num_workers=threads,
            transform=T.Normalize(*self.data.statistics()) if normalize else None,
            device=device,
            backend=backend,
            memory_limit=self.memory_limit,
        )


WORKLOADS = [Remote("remote", datasets.FEATURES, 128, 30, "200MB")]
