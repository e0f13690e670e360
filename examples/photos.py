"""Tell the colour of a disc in JPEG photos of differing sizes, which lie in HDF5 as bytes."""

from __future__ import annotations

import argparse
import io
import random
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from common import race, run, train, worker_choices
from PIL import Image, ImageDraw
from torch import nn
from torch.nn.functional import cross_entropy

from dali_adapt import DaliLoader, HDF5Source
from dali_adapt import transforms as T

COLOURS = ["crimson", "gold", "seagreen", "royalblue"]
SIDE, MEAN, STD = 64, [124, 116, 104], [58, 57, 57]


def make_data(path: Path, rows: int) -> None:
    generator = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["label"] = labels = generator.integers(0, len(COLOURS), rows)
        files = file.create_dataset("jpeg", rows, h5py.vlen_dtype(np.uint8))
        for row, label in enumerate(labels):
            height, width = generator.integers(160, 260, 2)
            image = Image.fromarray(generator.integers(90, 150, (height, width, 3), np.uint8))
            box = (width // 4, height // 4, width * 3 // 4, height * 3 // 4)
            ImageDraw.Draw(image).ellipse(box, COLOURS[label])
            image.save(encoded := io.BytesIO(), "JPEG")
            files[row] = np.frombuffer(encoded.getvalue(), np.uint8)


class PhotoDataset(torch.utils.data.Dataset[Any]):
    """The code that DaliLoader replaces."""

    def __init__(self, path: Path, rows: int) -> None:
        self.path, self.rows = path, rows
        self.mean, self.std = torch.tensor([MEAN, STD])[..., None, None]

    @cached_property
    def datasets(self) -> tuple[h5py.Dataset, h5py.Dataset]:
        file = h5py.File(self.path)
        return file["jpeg"], file["label"]

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        files, labels = self.datasets
        image = Image.open(io.BytesIO(files[row]))
        side = int(min(image.size) * random.uniform(0.6, 1))
        left, top = (random.randint(0, size - side) for size in image.size)
        box = (left, top, left + side, top + side)
        pixels = torch.tensor(np.array(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)))
        pixels = pixels.flip(1) if random.random() < 0.5 else pixels
        return pixels.permute(2, 0, 1).float().sub_(self.mean).div_(self.std), labels[row]


def main(folder: Path, options: argparse.Namespace) -> None:
    path = folder / "photos.h5"
    make_data(path, options.rows)
    source = HDF5Source(path, ["jpeg", "label"])
    augment = [T.RandomResizedCrop(SIDE, scale=(0.3, 1)), T.RandomHorizontalFlip()]
    centre = [T.Resize(SIDE), T.CenterCrop(SIDE)]

    def photos(steps: list[Any], shuffle: bool) -> DaliLoader:
        steps = [T.DecodeImage(), *steps, T.Normalize(MEAN, STD)]
        return DaliLoader(source, 32, shuffle, transform={"jpeg": steps})

    model = nn.Sequential(
        nn.Conv2d(3, 16, 8, stride=8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, len(COLOURS)),
    )
    with photos(augment, shuffle=True) as loader:
        step = train(model, loader, lambda batch: cross_entropy(model(batch[0]), batch[1]))
        with photos(centre, shuffle=False) as plain, torch.no_grad():
            right = sum((model(x).argmax(1) == y).sum().item() for x, y in plain)
        print(f"  right on centre crops: {right / options.rows:.0%}")
        before = PhotoDataset(path, options.rows)
        race(loader, worker_choices(before, batch_size=32, shuffle=True), step, options.seconds)


if __name__ == "__main__":
    run(main, rows=1024)
