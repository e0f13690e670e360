"""Tell which way a pattern drifts, from two fresh clips of each of 50 H.264 files an epoch."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from common import race, run, train, worker_choices
from torch import nn
from torch.nn.functional import cross_entropy

from dali_adapt import Clips, DaliLoader, VideoSource
from dali_adapt import transforms as T

RECORDINGS, CLIPS_EACH, SPAN, SIZE, RATE = 50, 2, 16, 48, 30


def make_video(path: Path, frames: int, direction: int) -> None:
    random = np.random.default_rng(0)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE, options={"g": "30", "preset": "veryfast"})
        stream.height = stream.width = SIZE
        for shift in np.arange(frames) * (2 * direction - 1):
            stripes = 110 + 80 * np.sin((np.arange(SIZE)[:, None] + shift) / 3)
            picture = stripes.astype("u1") + random.integers(0, 30, (SIZE, SIZE, 3), "u1")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        container.mux(stream.encode())


class ClipDataset(torch.utils.data.Dataset[Any]):
    """The code that DaliLoader replaces."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths) * CLIPS_EACH

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        recording, pictures = index % len(self.paths), []
        with av.open(str(self.paths[recording])) as container:
            stream = container.streams.video[0]
            stream.thread_count = 1  # FFmpeg's threads can hang a forked worker
            first = int(torch.randint(stream.frames - SPAN + 1, ()))
            container.seek(int(first / stream.time_base / RATE), stream=stream)
            for frame in container.decode(stream):
                if round(frame.time * RATE) in range(first, first + SPAN, 2):
                    pictures.append(frame.to_ndarray(format="rgb24", threads=1))
                if len(pictures) == SPAN // 2:
                    break
        clip = torch.from_numpy(np.stack(pictures)).float().sub_(125).div_(57)
        return clip.permute(3, 0, 1, 2), recording


def main(folder: Path, options: argparse.Namespace) -> None:
    paths = [folder / f"recording{number}.mp4" for number in range(RECORDINGS)]
    directions = torch.arange(RECORDINGS) % 2
    for path, direction in zip(paths, directions.tolist(), strict=True):
        make_video(path, max(SPAN, options.rows // RECORDINGS), direction)

    frames = VideoSource(paths, ["frames", "#segment"])  # "#segment" is the file's number
    clips = Clips(frames, {"frames": range(0, SPAN, 2), "#segment": 0}, per_segment=CLIPS_EACH)
    channels_first = [T.Permute(1, 0, 2, 3), T.Normalize(125, 57)]
    model = nn.Sequential(
        nn.Conv3d(3, 8, (3, 1, 7), stride=(1, 8, 2)),
        nn.ReLU(),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(8, 2),
    )
    with DaliLoader(clips, 10, shuffle=True, transform=channels_first) as loader:
        labels = directions.to(loader.device)

        def loss_of(batch: list[torch.Tensor]) -> torch.Tensor:
            return cross_entropy(model(batch[0]), labels[batch[1]])

        step = train(model, loader, loss_of, learning_rate=1e-2)
        others = worker_choices(ClipDataset(paths), batch_size=10, shuffle=True)
        race(loader, others, step, options.seconds)


if __name__ == "__main__":
    run(main, rows=15_000)
