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
        names = np.array([f"demo_{number}" for number in random.permutation(EPISODES)], "S")
        file["mask/train"], file["mask/valid"] = names[:32], names[32:]


class WindowDataset(torch.utils.data.Dataset[Any]):
    """The code that DaliLoader replaces."""

    def __init__(self, path: Path, groups: list[str], normalize: T.Normalize) -> None:
        self.path, self.groups = path, groups
        self.mean, self.std = normalize.mean.astype("f4"), normalize.std.astype("f4")
        with h5py.File(path) as file:
            lengths = [len(file[group]["actions"]) for group in groups]
        self.steps = [(number, now) for number, n in enumerate(lengths) for now in range(n)]

    @cached_property
    def episodes(self) -> list[list[h5py.Dataset]]:
        file = h5py.File(self.path)
        return [[file[group][name] for name in WINDOW] for group in self.groups]

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        number, now = self.steps[index]
        joints, actions = self.episodes[number]
        seen, planned = joints[max(0, now + 1 - SEEN) : now + 1], actions[now : now + PLANNED]
        if len(seen) < SEEN:
            seen = np.pad(seen, [(SEEN - len(seen), 0), (0, 0)], "edge")
        if len(planned) < PLANNED:
            planned = np.pad(planned, [(0, PLANNED - len(planned)), (0, 0)], "edge")
        return (seen - self.mean) / self.std, planned


def main(folder: Path, options: argparse.Namespace) -> None:
    path = folder / "demos.h5"
    make_data(path, max(SEEN + PLANNED, options.rows // EPISODES))
    # The file lists the episodes of each split. Windows overlap, so a split by window would leak.
    with h5py.File(path) as file:
        splits = [[f"data/{name}" for name in file["mask"][s].asstr()] for s in ("train", "valid")]
    training, held_out = (HDF5Source(path, list(WINDOW), group=groups) for groups in splits)
    normalize = T.Normalize.fit(training, "obs/joints")
    policy = nn.Sequential(
        nn.Flatten(),
        nn.Linear(SEEN * JOINTS, PLANNED * JOINTS),
        nn.Unflatten(1, (PLANNED, JOINTS)),
    )

    def loss_of(batch: list[torch.Tensor]) -> torch.Tensor:
        return mse_loss(policy(batch[0]), batch[1])

    def windows(steps: HDF5Source, shuffle: bool) -> DaliLoader:
        # Repeating the edges gives every step a window, the first and the last too.
        return DaliLoader(Clips(steps, WINDOW, edges="repeat"), 256, shuffle, transform=normalize)

    with windows(training, shuffle=True) as loader:
        step = train(policy, loader, loss_of, learning_rate=3e-2)
        with windows(held_out, shuffle=False) as unseen, torch.no_grad():
            print(f"  on held-out episodes: {sum(map(loss_of, unseen)) / len(unseen):.4f}")
        before = WindowDataset(path, splits[0], normalize)
        race(loader, worker_choices(before, batch_size=256, shuffle=True), step, options.seconds)


if __name__ == "__main__":
    run(main, rows=20_000)
