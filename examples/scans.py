"""Locate a spot in grey scans, which lie in HDF5 groups beside their statistics."""

from __future__ import annotations

import argparse
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from common import print_who_transforms, race, run, train, worker_choices
from torch import nn
from torch.nn.functional import mse_loss

from dali_adapt import DaliLoader, HDF5Source
from dali_adapt import transforms as T

HEIGHT, WIDTH = 440, 400


def make_data(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    down, across = np.linspace(0, 1, HEIGHT)[:, None], np.linspace(0, 1, WIDTH)
    with h5py.File(path, "w") as file:
        for group, count in (("training", rows), ("evaluation", 64), ("testing", 64)):
            file[f"{group}/labels"] = places = random.random((count, 2), np.float32)
            inputs = file.create_dataset(f"{group}/inputs", (count, 1, HEIGHT, WIDTH), "u1")
            for row, (y, x) in enumerate(places):
                spot = 150 * np.exp(-20 * (down - y) ** 2) * np.exp(-20 * (across - x) ** 2)
                inputs[row, 0] = spot.astype("u1") + random.integers(60, 100, spot.shape, "u1")
        sample = file["training/inputs"][:64]
        file["normalization/mean"], file["normalization/std"] = sample.mean(), sample.std()


class ScanDataset(torch.utils.data.Dataset[Any]):
    """The code that DaliLoader replaces."""

    def __init__(self, path: Path, rows: int, mean: float, std: float) -> None:
        self.path, self.rows, self.mean, self.std = path, rows, mean, std

    @cached_property
    def datasets(self) -> tuple[h5py.Dataset, h5py.Dataset]:
        group = h5py.File(self.path)["training"]
        return group["inputs"], group["labels"]

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> tuple[torch.Tensor, np.ndarray]:
        inputs, labels = self.datasets
        return torch.from_numpy(inputs[row]).float().sub_(self.mean).div_(self.std), labels[row]


def main(folder: Path, options: argparse.Namespace) -> None:
    path = folder / "scans.h5"
    make_data(path, options.rows)
    with h5py.File(path) as file:
        mean, std = file["normalization/mean"][()], file["normalization/std"][()]

    def scans(group: str, shuffle: bool, backend: Any = "auto") -> DaliLoader:
        source = HDF5Source(path, ["inputs", "labels"], group=group)
        transform = {"inputs": T.Normalize(mean, std)}
        return DaliLoader(source, 64, shuffle, transform=transform, backend=backend)

    model = nn.Sequential(nn.AvgPool2d(40), nn.Flatten(), nn.Linear(110, 2))

    def loss_of(batch: list[torch.Tensor]) -> torch.Tensor:
        return mse_loss(model(batch[0]), batch[1])

    with scans("training", shuffle=True) as loader:
        # Named outright, since without a GPU "auto" leaves this transform to a quicker kernel.
        with scans("training", shuffle=True, backend=loader.backend) as named:
            step = train(model, named, loss_of, learning_rate=1e-2)
        with scans("evaluation", shuffle=False) as held_out, torch.no_grad():
            print(f"  on the evaluation group: {sum(map(loss_of, held_out)) / len(held_out):.4f}")
        print('Racing with backend="auto"')
        print_who_transforms(loader)
        before = ScanDataset(path, options.rows, mean, std)
        race(loader, worker_choices(before, batch_size=64, shuffle=True), step, options.seconds)


if __name__ == "__main__":
    run(main, rows=1024)
