"""Ordinary Datasets, for which only the word DataLoader has been changed."""

from __future__ import annotations

from functools import cached_property, partial
from pathlib import Path
from typing import Any

import h5py
import torch
from torch.utils.data import DataLoader, Dataset

from dali_adapt import DaliLoader

from . import videos
from .baselines import OnDevice
from .workload import WORKER_COUNTS, Contender, Workload, worker_options


class InMemory(Dataset[Any]):
    """So cheap that any cost of the loader shows."""

    def __init__(self) -> None:
        seeded = torch.Generator().manual_seed(0)
        self.images = torch.randint(256, (20_000, 3, 32, 32), dtype=torch.uint8, generator=seeded)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        return self.images[row], row


def _loader(ours: bool, dataset: Any, batch_size: int, workers: int, device: str) -> Any:
    options = {"batch_size": batch_size, "shuffle": True, **worker_options(workers)}
    if ours:
        return DaliLoader(dataset(), device=device, **options)
    plain = DataLoader(dataset(), pin_memory=device != "cpu", **options)
    return plain if device == "cpu" else OnDevice(plain, device)


class AnyDataset(Workload):
    name = "ordinary"

    def contenders(self) -> list[Contender]:
        found = []
        for workers in WORKER_COUNTS:
            theirs, ours = (partial(_loader, o, InMemory, 64, workers) for o in (False, True))
            base = f"DataLoader, {workers} workers"
            found.append(Contender(base, "", theirs, base))
            found.append(Contender(f"DaliLoader, {workers} workers", "", ours, base, 0.95))
        return found

    def check(self, contender: Contender, batch: Any) -> None:
        assert torch.equal(batch[0].cpu(), InMemory().images[batch[1].cpu()])


class RandomClips(Dataset[Any]):
    def __init__(self, path: Path, per_recording: int) -> None:
        self.path, self.per_recording = path, per_recording

    @cached_property
    def recordings(self) -> list[h5py.Dataset]:
        file = h5py.File(self.path, "r")
        return [file[f"video{number}/frames"] for number in range(videos.RECORDINGS)]

    def __len__(self) -> int:
        return videos.RECORDINGS * self.per_recording

    def __getitem__(self, clip: int) -> tuple[torch.Tensor, int]:
        number = clip % videos.RECORDINGS
        first = int(torch.randint(videos.FRAMES - videos.CLIP + 1, ()))
        frames = torch.from_numpy(self.recordings[number][first : first + videos.CLIP])
        return frames.float().sub_(videos.MEAN).div_(videos.STD), number * videos.FRAMES + first


class OrdinaryVideos(videos.Videos):
    name = "videos-ordinary"

    def contenders(self) -> list[Contender]:
        def build(ours: bool, per_recording: int) -> Any:
            clips = partial(RandomClips, self.path, per_recording)
            return partial(_loader, ours, clips, videos.BATCH_SIZE, 2)

        long = "One long epoch"
        return [
            Contender(long, "", build(True, 100), long),
            Contender("50 clips an epoch, DaliLoader", "", build(True, 1), long, 0.95),
            Contender("50 clips an epoch, DataLoader", "", build(False, 1), long),
        ]


WORKLOADS = [AnyDataset(), OrdinaryVideos()]
