"""Augmented images from HDF5, against a DataLoader that does the same to each sample."""

from __future__ import annotations

import io
import math
import random
from abc import abstractmethod
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.utils.data import DataLoader, Dataset

from dali_adapt import DaliLoader, HDF5Source
from dali_adapt import transforms as T

from . import datasets
from .baselines import LazyFile, OnDevice
from .workload import WORKER_COUNTS, Contender, Workload, on_backends, worker_options, written_whole

MEAN, STD = datasets.THUMBNAILS.statistics()
_BASELINE = "Per sample"
_CHECKED_SAMPLES = 16


class Augmenting(LazyFile, Dataset[Any]):
    def __init__(self, path: Path, workload: _Images, normalize: bool = True) -> None:
        super().__init__(path, replace(datasets.THUMBNAILS, rows=workload.rows))
        self._workload, self._normalize = workload, normalize

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        x, y = self.datasets
        image = self._workload.cropped(x[row])
        image = image[:, :, ::-1] if random.random() < 0.5 else image
        if not self._normalize:
            return torch.from_numpy(image.copy()), y[row]
        floats = torch.from_numpy(image.astype(np.float32, order="C"))
        return floats.sub_(self.mean).div_(self.std), y[row]


class _Images(Workload):
    rows: int
    batch_size: int
    target: float
    path: Path

    @abstractmethod
    def cropped(self, stored: np.ndarray) -> np.ndarray:
        """The baseline's work on one sample, up to the flip."""

    @abstractmethod
    def crop_steps(self) -> list[Any]: ...

    @abstractmethod
    def is_a_crop(self, pixels: np.ndarray, stored: np.ndarray) -> bool: ...

    def contenders(self) -> list[Contender]:
        theirs = [
            Contender(_BASELINE, f"{n} workers", partial(self._theirs, n), _BASELINE)
            for n in WORKER_COUNTS
        ]
        return theirs + on_backends(self.ours, _BASELINE, self.target)

    def check(self, contender: Contender, batch: Any) -> None:
        x, y = (field[:_CHECKED_SAMPLES].cpu().numpy() for field in batch)
        with h5py.File(self.path, "r") as file:
            for pixels, row in zip(x * STD + MEAN, y, strict=True):
                stored = file["x"][row]
                if not any(self.is_a_crop(seen, stored) for seen in (pixels, pixels[..., ::-1])):
                    raise AssertionError(f"{contender.name} gives no crop of row {row}")

    def _theirs(self, workers: int, device: str) -> OnDevice:
        options = {"pin_memory": device != "cpu", **worker_options(workers)}
        dataset = Augmenting(self.path, self)
        return OnDevice(DataLoader(dataset, self.batch_size, True, **options), device)

    def ours(self, backend: Any, device: str) -> DaliLoader:
        steps = [*self.crop_steps(), T.RandomHorizontalFlip(), T.Normalize(MEAN, STD)]
        source = HDF5Source(self.path, ["x", "y"])
        return DaliLoader(
            source, self.batch_size, True, transform=steps, device=device, backend=backend
        )


class AugmentedThumbnails(_Images):
    name, rows, batch_size = "augment", datasets.THUMBNAILS.rows, 256
    target = 8

    def make(self, folder: Path) -> None:
        self.path = replace(datasets.THUMBNAILS, rows=self.rows).write(folder)

    def cropped(self, stored: np.ndarray) -> np.ndarray:
        top, left = random.randrange(9), random.randrange(9)
        return _padded(stored)[:, top : top + 32, left : left + 32]

    def crop_steps(self) -> list[Any]:
        return [T.RandomCrop(32, padding=4)]

    def is_a_crop(self, pixels: np.ndarray, stored: np.ndarray) -> bool:
        crops = sliding_window_view(_padded(stored), pixels.shape)
        return bool((np.abs(crops - pixels).max(axis=(-3, -2, -1)) < 0.01).any())


def _padded(image: np.ndarray) -> np.ndarray:
    padded = np.zeros((3, 40, 40), np.uint8)  # several times as quick as np.pad
    padded[:, 4:36, 4:36] = image
    return padded


class Photos(_Images):
    """Red rises downwards and green to the right, so that a crop shows where it was taken."""

    name, rows, batch_size = "jpeg", 1024, 64
    target = 1.5
    height, width, side = 375, 500, 224
    ramp = (20, 235)

    def make(self, folder: Path) -> None:
        from PIL import Image

        self.path = folder / "photos.h5"
        if self.path.exists():
            return
        generator = np.random.default_rng(0)
        with written_whole(self.path) as partial_path, h5py.File(partial_path, "w") as file:
            file["y"] = np.arange(self.rows)
            x = file.create_dataset("x", self.rows, h5py.vlen_dtype(np.uint8))
            for row in range(self.rows):
                pixels = 6 * generator.standard_normal((self.height, self.width, 3), np.float32)
                pixels[..., 0] += np.linspace(*self.ramp, self.height)[:, None]
                pixels[..., 1] += np.linspace(*self.ramp, self.width)
                pixels[..., 2] = datasets.smooth_images(generator, 1, (self.height, self.width))[0]
                image = Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8))
                image.save(encoded := io.BytesIO(), "JPEG", quality=90)
                x[row] = np.frombuffer(encoded.getvalue(), np.uint8)

    def cropped(self, stored: np.ndarray) -> np.ndarray:
        """As torchvision's RandomResizedCrop treats a Pillow image."""
        height = width = self.height
        for _ in range(10):
            area = self.height * self.width * random.uniform(0.08, 1)
            ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
            tried = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if tried[0] <= self.height and tried[1] <= self.width:
                height, width = tried
                break
        top, left = random.randint(0, self.height - height), random.randint(0, self.width - width)
        return self._resized(stored, (left, top, left + width, top + height))

    def crop_steps(self) -> list[Any]:
        return [T.DecodeImage(), T.RandomResizedCrop(self.side)]

    def is_a_crop(self, pixels: np.ndarray, stored: np.ndarray) -> bool:
        edges = []
        for profile, size in ((pixels[1].mean(0), self.width), (pixels[0].mean(1), self.height)):
            places = np.interp(profile, self.ramp, (0.5, size - 0.5))
            line = np.polyfit(np.arange(self.side) + 0.5, places, 1)
            edges.append(np.polyval(line, [0, self.side]).round().clip(0, size).astype(int))
        (left, right), (top, bottom) = edges
        if left >= right or top >= bottom:
            return False
        return bool(np.abs(self._resized(stored, (left, top, right, bottom)) - pixels).mean() < 4)

    def _resized(self, stored: np.ndarray, box: tuple[int, int, int, int]) -> np.ndarray:
        from PIL import Image

        region = Image.open(io.BytesIO(stored)).crop(box)
        resized = region.resize((self.side, self.side), Image.Resampling.BILINEAR)
        return np.asarray(resized).transpose(2, 0, 1)


WORKLOADS: list[Workload] = [AugmentedThumbnails(), Photos()]
