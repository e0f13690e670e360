"""Tell which way a pattern drifts, from two fresh clips of each of 50 recordings an epoch."""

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
from torch.nn.functional import cross_entropy

from dali_adapt import Clips, DaliLoader, HDF5Source
from dali_adapt import transforms as T

RECORDINGS, CLIPS_EACH, SPAN, SIZE = 50, 2, 16, 48


def make_data(path: Path, frames: int) -> None:
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(RECORDINGS):
            direction = number % 2
            shift = np.arange(frames)[:, None, None, None] * (2 * direction - 1)
            stripes = 110 + 80 * np.sin((np.arange(SIZE) + shift) / 3)
            video = stripes.astype("u1") + random.integers(0, 30, (frames, 3, SIZE, SIZE), "u1")
            file[f"recording{number}/frames"] = video
            file[f"recording{number}"].attrs["direction"] = direction


class ClipDataset(torch.utils.data.Dataset[Any]):
    """The code that DaliLoader replaces."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def recordings(self) -> list[tuple[h5py.Dataset, int]]:
        return [(g["frames"], g.attrs["direction"]) for g in h5py.File(self.path).values()]

    def __len__(self) -> int:
        return RECORDINGS * CLIPS_EACH

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        frames, direction = self.recordings[index % RECORDINGS]
        start = int(torch.randint(len(frames) - SPAN + 1, ()))
        clip = torch.from_numpy(frames[start : start + SPAN][::2]).float().sub_(125).div_(57)
        return clip.transpose(0, 1), direction


def main(folder: Path, options: argparse.Namespace) -> None:
    path = folder / "videos.h5"
    make_data(path, max(SPAN, options.rows // RECORDINGS))
    frames = HDF5Source(path, ["frames", "@direction"], group="recording*")
    clips = Clips(frames, {"frames": range(0, SPAN, 2)}, per_segment=CLIPS_EACH)
    channels_first = [T.Permute(1, 0, 2, 3), T.Normalize(125, 57)]
    model = nn.Sequential(
        nn.Conv3d(3, 8, (3, 1, 7), stride=(1, 8, 2)),
        nn.ReLU(),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(8, 2),
    )
    with DaliLoader(clips, 10, shuffle=True, transform=channels_first) as loader:
        step = train(model, loader, lambda b: cross_entropy(model(b[0]), b[1]), learning_rate=1e-2)
        race(
            loader,
            worker_choices(ClipDataset(path), batch_size=10, shuffle=True),
            step,
            options.seconds,
        )


if __name__ == "__main__":
    run(main, rows=15_000)
