"""Predict a robot's next actions from its last observations, with one HDF5 group an episode."""

from __future__ import annotations

import argparse
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from common import race, run, train, worker_choices
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import Subset

from dali_adapt import Clips, DaliLoader, HDF5Source
from dali_adapt import transforms as T

EPISODES, JOINTS, SEEN, PLANNED = 40, 7, 2, 8
WINDOW = {"obs/joints": range(1 - SEEN, 1), "actions": range(PLANNED)}


def make_data(path: Path, steps: int) -> None:
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(EPISODES):
            time = np.arange(steps + random.integers(20))[:, None] / 4
            angles = (time + 6 * random.random(JOINTS)).astype("f4")
            file[f"data/demo_{number}/obs/joints"] = 90 + 40 * np.sin(angles)
            file[f"data/demo_{number}/actions"] = np.cos(angles)


class WindowDataset(torch.utils.data.Dataset[Any]):
    """The code that DaliLoader replaces."""

    def __init__(self, path: Path, lengths: list[int], normalize: T.Normalize) -> None:
        self.path = path
        self.mean, self.std = normalize.mean.astype("f4"), normalize.std.astype("f4")
        self.starts = [
            (number, now)
            for number, length in enumerate(lengths)
            for now in range(SEEN - 1, length - PLANNED + 1)
        ]

    @cached_property
    def episodes(self) -> list[list[h5py.Dataset]]:
        data = h5py.File(self.path)["data"]
        return [[data[f"demo_{number}/{name}"] for name in WINDOW] for number in range(EPISODES)]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        number, now = self.starts[index]
        joints, actions = self.episodes[number]
        seen = (joints[now + 1 - SEEN : now + 1] - self.mean) / self.std
        return seen, actions[now : now + PLANNED]


def main(folder: Path, options: argparse.Namespace) -> None:
    path = folder / "demos.h5"
    make_data(path, max(SEEN + PLANNED, options.rows // EPISODES))
    steps = HDF5Source(path, list(WINDOW), group="data/demo_*")
    # Split by episode: windows overlap, so a split by window would leak.
    episodes = steps.segments[:32], steps.segments[32:]
    training, held_out = (Subset(steps, np.concatenate(part)) for part in episodes)
    normalize = T.Normalize.fit(training, "obs/joints")
    policy = nn.Sequential(
        nn.Flatten(),
        nn.Linear(SEEN * JOINTS, PLANNED * JOINTS),
        nn.Unflatten(1, (PLANNED, JOINTS)),
    )

    def loss_of(batch: list[torch.Tensor]) -> torch.Tensor:
        return mse_loss(policy(batch[0]), batch[1])

    with DaliLoader(Clips(training, WINDOW), 256, shuffle=True, transform=normalize) as loader:
        step = train(policy, loader, loss_of, learning_rate=3e-2)
        with DaliLoader(Clips(held_out, WINDOW), 256, transform=normalize) as unseen:
            print(f"  on held-out episodes: {sum(map(loss_of, unseen)) / len(unseen):.4f}")
        before = WindowDataset(path, list(map(len, episodes[0])), normalize)
        race(loader, worker_choices(before, batch_size=256, shuffle=True), step, options.seconds)


if __name__ == "__main__":
    run(main, rows=20_000)
