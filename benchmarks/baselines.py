"""What people run today on an HDF5 file: DataLoader two ways, and DALI as its docs show it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from .datasets import Data
from .workload import worker_options


class LazyFile:
    def __init__(self, path: Path, data: Data) -> None:
        self.path, self.data = path, data
        self.mean, self.std = map(torch.from_numpy, data.statistics())

    @cached_property
    def datasets(self) -> tuple[h5py.Dataset, h5py.Dataset]:
        file = h5py.File(self.path, "r")
        return file["x"], file["y"]

    def __len__(self) -> int:
        return self.data.rows


class RowDataset(LazyFile, Dataset[Any]):
    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        x, y = self.datasets
        return torch.from_numpy(x[row]).float().sub_(self.mean).div_(self.std), y[row]


class RawRowDataset(LazyFile, Dataset[Any]):
    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        x, y = self.datasets
        return x[row], y[row]


class BatchDataset(LazyFile, Dataset[Any]):
    def __getitem__(self, rows: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        x, y = self.datasets
        ascending = np.sort(rows)
        return torch.from_numpy(x[ascending]), torch.from_numpy(y[ascending])


class OnDevice:
    """A DataLoader's batches moved to the device, and there normalized in place if asked."""

    def __init__(self, loader: DataLoader[Any], device: str, normalize: Data | None = None) -> None:
        self.loader, self._device = loader, device
        statistics = normalize.statistics() if normalize else ()
        self._statistics = [torch.from_numpy(value).to(device) for value in statistics]

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for batch in self.loader:
            x, y = (field.to(self._device, non_blocking=True) for field in batch)
            if self._statistics:
                x = x.float().sub_(self._statistics[0]).div_(self._statistics[1])
            yield [x, y]


def by_row(
    path: Path, data: Data, batch_size: int, workers: int, normalize: bool, device: str
) -> OnDevice:
    dataset = (RowDataset if normalize else RawRowDataset)(path, data)
    options = {"pin_memory": device != "cpu", **worker_options(workers)}
    return OnDevice(DataLoader(dataset, batch_size, True, **options), device)


def by_batch(
    path: Path, data: Data, batch_size: int, workers: int, normalize: bool, device: str
) -> OnDevice:
    dataset = BatchDataset(path, data)
    sampler = BatchSampler(RandomSampler(dataset), batch_size, drop_last=False)
    options = {"pin_memory": device != "cpu", **worker_options(workers)}
    loader = DataLoader(dataset, None, sampler=sampler, **options)
    return OnDevice(loader, device, data if normalize else None)


class _RowsForDali(LazyFile):
    """One row for each call, as DALI's parallel external source wants."""

    batches = 0
    _epoch = -1

    def __call__(self, sample: Any) -> tuple[np.ndarray, np.ndarray]:
        if sample.iteration >= self.batches:
            raise StopIteration
        if sample.epoch_idx != self._epoch:
            self._epoch = sample.epoch_idx
            self._order = np.random.default_rng(sample.epoch_idx).permutation(self.data.rows)
        x, y = self.datasets
        row = self._order[sample.idx_in_epoch]
        return x[row], np.array(y[row])


class PlainDali:
    def __init__(self, path: Path, data: Data, batch_size: int, workers: int, device: str) -> None:
        from nvidia.dali import Pipeline, fn, types
        from nvidia.dali.plugin.pytorch import DALIGenericIterator

        rows = _RowsForDali(path, data)
        rows.batches = data.rows // batch_size
        device_id = None if device == "cpu" else torch.device(device).index or 0
        pipeline = Pipeline(
            batch_size, 2, device_id, py_num_workers=max(1, workers), exec_dynamic=True
        )
        with pipeline:
            x, y = fn.external_source(rows, num_outputs=2, batch=False, parallel=workers > 0)
            x, y = (x, y) if device_id is None else (x.gpu(), y.gpu())
            mean, std = (s.item() if s.size == 1 else s for s in data.statistics())
            pipeline.set_outputs(fn.normalize(x, mean=mean, stddev=std, dtype=types.FLOAT), y)
        self._iterator = DALIGenericIterator(pipeline, ["x", "y"], auto_reset=True)

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        return ([batch["x"], batch["y"]] for (batch,) in self._iterator)
