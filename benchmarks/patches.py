"""Random patches of volumes, contiguous or in gzip chunks, at their own size and at ten times that.

To fit the disk, the larger data is sparse or repeats coarse chunks, and is removed after use.
"""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from dali_adapt import DaliLoader, HDF5Source, Patches

from .baselines import OnDevice
from .workload import WORKER_COUNTS, Contender, Workload, on_backends, worker_options, written_whole

SIDE, CHUNK, BATCH_SIZE, PER_VOLUME = 64, (32, 32, 32), 8, 64
_BAND = 16  # values on which a patch is searched for


def _volume(number: int, shape: tuple[int, ...]) -> np.ndarray:
    """Smooth tissue under noise, which gzip shrinks about as much as it does a CT scan."""
    generator = np.random.default_rng(number)
    coarse = torch.from_numpy(generator.normal(0, 300, (1, 1, 6, 8, 8)).astype(np.float32))
    smooth = torch.nn.functional.interpolate(coarse, shape, mode="trilinear")[0, 0].numpy()
    return smooth.astype(np.int16) + generator.integers(-16, 16, shape, np.int16)


class _Slices(Dataset[Any]):
    """The usual way: the file is opened once in each worker, and its datasets are kept."""

    def __init__(self, path: Path, volumes: int) -> None:
        self.path, self.count = path, volumes

    @cached_property
    def volumes(self) -> list[h5py.Dataset]:
        file = h5py.File(self.path, "r")
        return [file[f"scan{number}/x"] for number in range(self.count)]

    def __len__(self) -> int:
        return self.count * PER_VOLUME

    def __getitem__(self, sample: int) -> tuple[np.ndarray, int]:
        volume = self.volumes[number := sample // PER_VOLUME]
        corner = (random.randint(0, extent - SIDE) for extent in volume.shape)
        return volume[tuple(slice(at, at + SIDE) for at in corner)], number


@dataclass
class PatchWorkload(Workload):
    name: str
    gzip: bool
    target: float | None = None
    volumes: int = 8
    shape: tuple[int, ...] = (160, 256, 256)

    def make(self, folder: Path) -> None:
        self.path = folder / f"{self.name}.h5"
        if self.path.exists():
            return
        with written_whole(self.path) as partial_path, h5py.File(partial_path, "w") as file:
            for number in range(self.volumes):
                self._write(file, number)

    def _write(self, file: h5py.File, number: int) -> None:
        file.create_dataset(f"scan{number}/x", data=_volume(number, self.shape), **self._options)

    @property
    def _options(self) -> dict[str, Any]:
        return {"chunks": CHUNK, "compression": "gzip"} if self.gzip else {}

    def contenders(self) -> list[Contender]:
        theirs = [
            Contender("Tuned", f"{n} workers", partial(self._theirs, n)) for n in WORKER_COUNTS
        ]
        return theirs + on_backends(self.ours, target=self.target)

    def check(self, contender: Contender, batch: Any) -> None:
        """Each patch must be found in its volume."""
        with h5py.File(self.path, "r") as file:
            for patch, number in zip(batch[0].cpu().numpy(), batch[1].tolist(), strict=True):
                if patch.shape != (SIDE,) * 3 or not _holds(file[f"scan{number}/x"][()], patch):
                    raise AssertionError(f"A patch is no box of volume {number} of {self.path}")

    def _theirs(self, workers: int, device: str) -> OnDevice:
        options = {"pin_memory": device != "cpu", **worker_options(workers)}
        slices = _Slices(self.path, self.volumes)
        return OnDevice(DataLoader(slices, BATCH_SIZE, True, **options), device)

    def ours(self, backend: Any, device: str) -> DaliLoader:
        source = HDF5Source(self.path, ["x", "#row"], group="scan*", axis=None)
        limit = {"memory_limit": "50MB"} if self.gzip else {}
        options = {"device": device, "backend": backend, **limit}
        patches = Patches(source, (SIDE,) * 3, per_row=PER_VOLUME)
        return DaliLoader(patches, BATCH_SIZE, True, **options)


def _holds(volume: np.ndarray, patch: np.ndarray) -> bool:
    firsts = volume[tuple(slice(extent - SIDE + 1) for extent in volume.shape)]
    corners = np.argwhere(firsts == patch[0, 0, 0])
    for step in range(1, _BAND):
        corners = corners[volume[tuple((corners + 4 * step).T)] == patch[(4 * step,) * 3]]
    boxes = (volume[tuple(slice(at, at + SIDE) for at in corner)] for corner in corners)
    return any(np.array_equal(box, patch) for box in boxes)


class Grown(PatchWorkload):
    @contextlib.contextmanager
    def prepared(self, folder: Path) -> Iterator[None]:
        try:
            self.make(folder)
            with open(self.path, "rb") as file:  # into the page cache, holes too
                while file.read(1 << 24):
                    pass
            yield
        finally:
            self.path.unlink(missing_ok=True)

    def _write(self, file: h5py.File, number: int) -> None:
        name = f"scan{number}/x"
        x = file.create_dataset(name, self.shape, np.int16, fill_time="never", **self._options)
        if not self.gzip:
            x[-CHUNK[0] :] = _volume(number, (CHUNK[0], *self.shape[1:]))
            return
        x[tuple(map(slice, CHUNK))] = _volume(number, CHUNK) & -64
        _, stored = x.id.read_direct_chunk((0, 0, 0))
        for corner in itertools.product(*map(range, [0] * 3, self.shape, CHUNK)):
            x.id.write_direct_chunk(corner, stored)

    def contenders(self) -> list[Contender]:
        return [Contender("DaliLoader", "", partial(self.ours, "auto"))]


_USUAL = [PatchWorkload("patches", False, 4), PatchWorkload("patches-gzip", True, 1.2)]
WORKLOADS: list[Workload] = [
    *_USUAL,
    *(
        Grown(f"{usual.name}-{times}x", usual.gzip, volumes=usual.volumes * times)
        for usual in _USUAL
        for times in (1, 10)
    ),
]
