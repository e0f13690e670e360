"""The user's own code: a function of each sample, and mixup on each batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from dali_adapt import DaliLoader, HDF5Source
from dali_adapt import transforms as T

from . import datasets
from .baselines import LazyFile, OnDevice
from .workload import WORKER_COUNTS, Contender, Workload, on_backends, worker_options

Function = Callable[[np.ndarray], np.ndarray]

_IN_THE_LOOP = "Mixup in the loop"
_SHARE = 0.25  # fixed, so that batches can be checked


def blur(image: np.ndarray) -> np.ndarray:
    """SciPy releases the GIL."""
    from scipy.ndimage import gaussian_filter

    return np.asarray(gaussian_filter(image, 1, axes=(-2, -1)))


def smooth_in_python(image: np.ndarray) -> np.ndarray:
    """A running mean, which holds the GIL throughout."""
    level, smoothed = 0, bytearray()
    for value in image.tobytes():
        level = (3 * level + value) // 4
        smoothed.append(level)
    return np.frombuffer(smoothed, np.uint8).reshape(image.shape)


class _WithFunction(LazyFile, Dataset[Any]):
    """Indexed with a row, or with the rows of a batch."""

    def __init__(self, path: Path, data: datasets.Data, function: Function, normalizes: bool):
        super().__init__(path, data)
        self._function, self._normalizes = function, normalizes

    def __getitem__(self, rows: int | list[int]) -> tuple[torch.Tensor, Any]:
        x, y = self.datasets
        if isinstance(rows, list):
            rows = sorted(rows)
            made = torch.from_numpy(np.stack(list(map(self._function, x[rows]))))
        else:
            made = torch.from_numpy(self._function(x[rows]))
        return made.float().sub_(self.mean).div_(self.std) if self._normalizes else made, y[rows]


@dataclass
class _OnHDF5(Workload):
    name: str
    data: datasets.Data
    batch_size: int
    target: float

    def make(self, folder: Path) -> None:
        self.path = self.data.write(folder)

    def _loader(self, first: list[Any], backend: Any, device: str, **options: Any) -> DaliLoader:
        source = HDF5Source(self.path, ["x", "y"])
        steps = [*first, T.Normalize(*self.data.statistics())]
        options.update(transform=steps, backend=backend, device=device)
        return DaliLoader(source, self.batch_size, shuffle=True, **options)

    def _check(self, contender: Contender, batch: Any, make: Function) -> None:
        """``make`` takes the stored rows to what is then normalized."""
        x, y = (field.cpu().numpy() for field in batch)
        rows, restore = np.unique(y, return_inverse=True)
        np.testing.assert_equal(len(rows), self.batch_size)
        with h5py.File(self.path, "r") as file:
            stored = file["x"][rows][restore]
        mean, std = self.data.statistics()
        if x.dtype != np.float32 or not np.allclose(x, (make(stored) - mean) / std, 1e-5, 1e-5):
            raise AssertionError(f"{contender.name} differs from h5py on {self.name}")


@dataclass
class PerSample(_OnHDF5):
    function: Function
    in_processes: bool
    step_seconds: float = 0.0

    def contenders(self) -> list[Contender]:
        found = []
        for workers in WORKER_COUNTS:
            recipe = partial(self._data_loader, workers, False, True)
            variant = f"{workers} workers"
            found.append(Contender("Recipe", f"by row, {variant}", recipe, also_counts_as="Tuned"))
            for way, by_batch in (("by row", False), ("by batch", True)):
                build = partial(self._data_loader, workers, by_batch, False)
                found.append(Contender("Tuned", f"{way}, normalized later, {variant}", build))
        step = T.PerSample(self.function, processes=WORKER_COUNTS[-1] * self.in_processes)
        return [*found, *on_backends(partial(self._loader, [step]), target=self.target)]

    def check(self, contender: Contender, batch: Any) -> None:
        self._check(contender, batch, lambda rows: np.stack(list(map(self.function, rows))))

    def _data_loader(self, workers: int, by_batch: bool, normalizes: bool, device: str) -> OnDevice:
        dataset = _WithFunction(self.path, self.data, self.function, normalizes)
        options = {"pin_memory": device != "cpu", **worker_options(workers)}
        batches = BatchSampler(RandomSampler(dataset), self.batch_size, drop_last=False)
        if by_batch:
            loader = DataLoader(dataset, None, sampler=batches, **options)
        else:
            loader = DataLoader(dataset, batch_sampler=batches, **options)
        return OnDevice(loader, device, None if normalizes else self.data)


def mixup(batch: list[torch.Tensor]) -> list[torch.Tensor]:
    x, y = batch
    return [x.lerp_(x.roll(1, 0), _SHARE), y]


class _MixedInTheLoop:
    def __init__(self, make: Callable[[str], DaliLoader], device: str) -> None:
        self._loader = make(device)

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        return map(mixup, self._loader)


class Mixup(_OnHDF5):
    def contenders(self) -> list[Contender]:
        in_the_loop = partial(_MixedInTheLoop, partial(self._loader, [], "auto"))
        ours = partial(self._loader, [], batch_transform=mixup)
        return [
            Contender(_IN_THE_LOOP, "", in_the_loop, _IN_THE_LOOP),
            *on_backends(ours, _IN_THE_LOOP, self.target),
        ]

    def check(self, contender: Contender, batch: Any) -> None:
        self._check(contender, batch, lambda x: (1 - _SHARE) * x + _SHARE * np.roll(x, 1, 0))


WORKLOADS = [
    PerSample("per-sample", datasets.SCANS, 64, 1, blur, False, 0.06),
    PerSample("per-sample-python", datasets.THUMBNAILS, 256, 0.95, smooth_in_python, True),
    Mixup("mixup", datasets.THUMBNAILS, 256, 0.9),
]
