"""Label each pixel. An image and its mask are cropped and flipped alike, and classes stay whole."""

from __future__ import annotations

import argparse
import random
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from common import race, run, train, worker_choices
from torch import nn
from torch.nn.functional import cross_entropy, interpolate

from dali_adapt import DaliLoader, HDF5Source
from dali_adapt import transforms as T

STORED, SIDE, MEAN, STD = 96, 64, 110, 40
COLOURS = np.array([(90, 90, 90), (180, 90, 70), (70, 100, 180)])  # of each class


def make_data(path: Path, rows: int) -> None:
    generator = np.random.default_rng(0)
    masks = np.zeros((rows, STORED, STORED), np.uint8)
    for mask in masks:
        for kind in (1, 2):
            top, left = generator.integers(0, STORED - 40, 2)
            mask[top : top + 40, left : left + 40] = kind
    images = COLOURS[masks] + generator.integers(-40, 40, (*masks.shape, 3))
    with h5py.File(path, "w") as file:
        file["image"], file["mask"] = images.transpose(0, 3, 1, 2).astype(np.uint8), masks


class PairDataset(torch.utils.data.Dataset[Any]):
    """The code that DaliLoader replaces."""

    def __init__(self, path: Path, rows: int) -> None:
        self.path, self.rows = path, rows

    @cached_property
    def datasets(self) -> tuple[h5py.Dataset, h5py.Dataset]:
        file = h5py.File(self.path)
        return file["image"], file["mask"]

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> tuple[torch.Tensor, torch.Tensor]:
        side = random.randint(STORED * 2 // 3, STORED)
        top, left = random.randint(0, STORED - side), random.randint(0, STORED - side)
        image, mask = (
            torch.from_numpy(stored[row])[None, ..., top : top + side, left : left + side]
            for stored in self.datasets
        )
        image = interpolate(image, SIDE, mode="bilinear", antialias=True)[0]
        mask = interpolate(mask[None], SIDE, mode="nearest-exact")[0, 0]
        if random.random() < 0.5:
            image, mask = image.flip(-1), mask.flip(-1)
        return image.float().sub_(MEAN).div_(STD), mask.long()


def main(folder: Path, options: argparse.Namespace) -> None:
    path = folder / "pairs.h5"
    make_data(path, options.rows)
    transform = {
        ("image", "mask"): [
            T.RandomResizedCrop(SIDE, scale=(0.45, 1), masks=["mask"]),
            T.RandomHorizontalFlip(),
        ],
        "image": T.Normalize(MEAN, STD),
        "mask": T.Cast(torch.int64),
    }
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, len(COLOURS), 1))
    with DaliLoader(HDF5Source(path, ["image", "mask"]), 16, True, transform=transform) as loader:
        step = train(model, loader, lambda batch: cross_entropy(model(batch[0]), batch[1]))
        before = PairDataset(path, options.rows)
        race(loader, worker_choices(before, batch_size=16, shuffle=True), step, options.seconds)


if __name__ == "__main__":
    run(main, rows=512)
