"""Short epochs of clips under a training step, against the same loader on one long epoch."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dali_adapt import Clips, DaliLoader, HDF5Source
from dali_adapt import transforms as T

from .datasets import smooth_images
from .workload import BACKENDS, Contender, Workload, written_whole

RECORDINGS, FRAMES, FRAME_SHAPE, CLIP, BATCH_SIZE = 50, 240, (3, 64, 64), 16, 10
MEAN, STD = 110.0, 50.0


class Videos(Workload):
    name = "videos"
    step_seconds = 0.005

    def make(self, folder: Path) -> None:
        self.path = folder / "videos.h5"
        if self.path.exists():
            return
        random = np.random.default_rng(0)
        with written_whole(self.path) as partial, h5py.File(partial, "w") as file:
            for number in range(RECORDINGS):
                file[f"video{number}/frames"] = smooth_images(random, FRAMES, FRAME_SHAPE)
                file[f"video{number}/position"] = np.arange(FRAMES) + number * FRAMES

    def contenders(self) -> list[Contender]:
        found = []
        for backend in BACKENDS:
            long = f"One long epoch, {backend}"
            found.append(Contender(long, "", partial(self._ours, backend, 100), long))
            short = partial(self._ours, backend, 1)
            found.append(Contender(f"50 clips an epoch, {backend}", "", short, long, 0.95))
        return found

    def check(self, contender: Contender, batch: Any) -> None:
        with h5py.File(self.path, "r") as file:
            for clip, position in zip(batch[0].cpu().numpy(), batch[1].tolist(), strict=True):
                number, first = divmod(position, FRAMES)
                frames = file[f"video{number}/frames"][first : first + CLIP]
                np.testing.assert_allclose(clip, (frames - MEAN) / STD, rtol=1e-5, atol=1e-5)

    def _ours(self, backend: Any, per_segment: int, device: str) -> DaliLoader:
        frames = HDF5Source(self.path, ["frames", "position"], group="video*")
        clips = Clips(frames, {"frames": range(CLIP), "position": 0}, per_segment=per_segment)
        normalize = T.Normalize(MEAN, STD)
        return DaliLoader(
            clips, BATCH_SIZE, shuffle=True, transform=normalize, device=device, backend=backend
        )
