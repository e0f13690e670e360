"""Label each voxel of scans that differ in size: train on random patches, then stitch a grid."""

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
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset

from dali_adapt import DaliLoader, HDF5Source, Patches
from dali_adapt import transforms as T

SCANS, SIDE, MEAN, STD = 4, 16, 40, 60


def make_data(path: Path) -> None:
    """Noisy scans with a bright ball in each. The last one is kept for testing."""
    generator = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(SCANS + 1):
            shape = generator.integers(40, 60, 3)
            offsets = np.indices(shape).T - shape * generator.uniform(0.4, 0.6, 3)
            mask = (np.linalg.norm(offsets, axis=-1).T < 17).astype(np.uint8)
            image = (mask * 100 + generator.normal(0, 40, shape)).astype(np.int16)
            file.create_dataset(
                f"scan{number}/image", data=image[None], chunks=(1, 16, 16, 16), compression="gzip"
            )
            file.create_dataset(
                f"scan{number}/mask", data=mask, chunks=(16, 16, 16), compression="gzip"
            )


class PatchDataset(torch.utils.data.Dataset[Any]):
    """The code that DaliLoader replaces."""

    def __init__(self, path: Path, per_scan: int) -> None:
        self.path, self.per_scan = path, per_scan

    @cached_property
    def scans(self) -> list[tuple[h5py.Dataset, h5py.Dataset]]:
        file = h5py.File(self.path)
        return [(file[f"scan{n}/image"], file[f"scan{n}/mask"]) for n in range(SCANS)]

    def __len__(self) -> int:
        return SCANS * self.per_scan

    def __getitem__(self, sample: int) -> tuple[torch.Tensor, torch.Tensor]:
        image, mask = self.scans[sample % SCANS]
        box = box_at([random.randint(0, extent - SIDE) for extent in mask.shape])
        values = torch.from_numpy(image[(0, *box)][None]).float()
        return values.sub_(MEAN).div_(STD), torch.from_numpy(mask[box]).long()


def box_at(corner: list[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + SIDE) for at in corner)


def segment(model: nn.Module, scan: Any, shape: torch.Size, transform: Any) -> torch.Tensor:
    """Scores are added up where the boxes of the grid overlap."""
    grid = Patches(scan, (SIDE,) * 3, step=SIDE * 3 // 4)
    corners, scores = iter(grid.corners(range(len(grid))).tolist()), torch.zeros(2, *shape)
    with DaliLoader(grid, 16, transform=transform) as loader, torch.no_grad():
        for image, _ in loader:
            for own in model(image).cpu():
                scores[(slice(None), *box_at(next(corners)))] += own
    return scores.argmax(0).bool()


def main(folder: Path, options: argparse.Namespace) -> None:
    make_data(path := folder / "scans.h5")
    scans = HDF5Source(path, ["image", "mask"], group="scan*", axis=None)
    per_scan = max(1, options.rows // SCANS)
    patches = Patches(Subset(scans, range(SCANS)), (SIDE,) * 3, per_row=per_scan)
    transform = {"image": T.Normalize(MEAN, STD), "mask": T.Cast(torch.int64)}
    model = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 2, 1))
    with DaliLoader(patches, 8, True, transform=transform) as loader:
        step = train(model, loader, lambda b: cross_entropy(model(b[0]), b[1]), learning_rate=0.02)
        truth = scans[SCANS][1].bool()
        found = segment(model, Subset(scans, [SCANS]), truth.shape, transform)
        dice = 2 * (found & truth).sum() / (found.sum() + truth.sum())
        print(f"Dice score on a new scan: {dice:.2f}")
        before = PatchDataset(path, per_scan)
        race(loader, worker_choices(before, batch_size=8, shuffle=True), step, options.seconds)


if __name__ == "__main__":
    run(main, rows=256)
