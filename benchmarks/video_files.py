"""Random clips of H.264 files, as uint8. ``memory_limit`` keeps the frames from staying decoded."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from dali_adapt import Clips, DaliLoader, VideoSource

from .baselines import OnDevice
from .datasets import smooth_images
from .workload import WORKER_COUNTS, Contender, Workload, on_backends, worker_options, written_whole

HEIGHT, WIDTH, RATE, KEYFRAME_EVERY = 240, 320, 30, 30
CLIP, CLIPS_EACH, BATCH_SIZE, MEMORY_LIMIT = 16, 16, 8, "256MB"
_DIFFERENT_FILES = 8


def _write(path: Path, frames: int, seed: int) -> None:
    """A scene that pans, with a camera's noise."""
    random = np.random.default_rng(seed)
    scene = smooth_images(random, 1, (3, HEIGHT, WIDTH))[0].transpose(1, 2, 0) // 8 * 7
    with written_whole(path) as partial_path, av.open(str(partial_path), "w", "mp4") as container:
        options = {"x264-params": f"keyint={KEYFRAME_EVERY}:scenecut=0", "preset": "veryfast"}
        stream = container.add_stream("libx264", RATE, options=options)
        stream.height, stream.width = HEIGHT, WIDTH
        for shift in range(frames):
            picture = np.roll(scene, 2 * shift, 1) + random.integers(0, 8, scene.shape, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(picture))))
        container.mux(stream.encode())


class _Clips(Dataset[Any]):
    """It opens the file for each clip, seeks to the keyframe before, and converts only the clip.

    Its frames stay channel-last, which spares it the transposing that ours need.
    """

    def __init__(self, paths: list[Path], frames: int, threads: int) -> None:
        self.paths, self.frames, self.threads = paths, frames, threads

    def __len__(self) -> int:
        return len(self.paths) * CLIPS_EACH

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        number, first = index % len(self.paths), int(torch.randint(self.frames - CLIP + 1, ()))
        clip, done = torch.empty(CLIP, HEIGHT, WIDTH, 3, dtype=torch.uint8), 0
        reformatter = av.video.reformatter.VideoReformatter()
        with av.open(str(self.paths[number])) as container:
            stream = container.streams.video[0]
            stream.thread_type, stream.thread_count = "AUTO", self.threads
            container.seek(start := int(first / stream.time_base / RATE), stream=stream)
            for frame in (frame for frame in container.decode(stream) if frame.pts >= start):
                pixels = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                clip.numpy()[done] = pixels
                if (done := done + 1) == CLIP:
                    break
        return clip, number * self.frames + first


@dataclass
class VideoFiles(Workload):
    name: str
    files: int = _DIFFERENT_FILES
    frames: int = 1800
    with_peers: bool = True

    @contextlib.contextmanager
    def prepared(self, folder: Path) -> Iterator[None]:
        """Files beyond the first eight are copies of those, and are removed after use."""
        self.paths = [folder / f"video-{self.frames}-{n}.mp4" for n in range(self.files)]
        for seed, path in enumerate(self.paths[:_DIFFERENT_FILES]):
            if not path.exists():
                _write(path, self.frames, seed)
        try:
            for number in range(_DIFFERENT_FILES, self.files):
                shutil.copy(self.paths[number % _DIFFERENT_FILES], self.paths[number])
            yield
        finally:
            for path in self.paths[_DIFFERENT_FILES:]:
                path.unlink(missing_ok=True)

    def contenders(self) -> list[Contender]:
        if not self.with_peers:
            return [Contender("DaliLoader", "", partial(self._ours, "auto"))]
        ways = {f"{n} workers": (n, 1) for n in WORKER_COUNTS} | {"FFmpeg's threads": (0, 0)}
        theirs = [Contender("Tuned", how, partial(self._theirs, *way)) for how, way in ways.items()]
        return theirs + on_backends(self._ours, target=1.5)

    def check(self, contender: Contender, batch: Any) -> None:
        """Against decoding from the file's start."""
        for clip, row in list(zip(batch[0].cpu().numpy(), batch[1].tolist(), strict=True))[:2]:
            number, first = divmod(row, self.frames)
            with av.open(str(self.paths[number])) as container:
                container.streams.video[0].thread_count = 1
                counted = zip(range(first + CLIP), container.decode(video=0), strict=False)
                frames = [f.to_ndarray(format="rgb24", threads=1) for n, f in counted if n >= first]
            axes = (0, 1, 2, 3) if contender.name == "Tuned" else (0, 3, 1, 2)
            np.testing.assert_array_equal(clip, np.stack(frames).transpose(axes))

    def _theirs(self, workers: int, threads: int, device: str) -> OnDevice:
        options = {"pin_memory": device != "cpu", **worker_options(workers)}
        clips = _Clips(self.paths, self.frames, threads)
        return OnDevice(DataLoader(clips, BATCH_SIZE, True, **options), device)

    def _ours(self, backend: Any, device: str) -> DaliLoader:
        frames = VideoSource(self.paths, ["frames", "#row"])
        clips = Clips(frames, {"frames": range(CLIP), "#row": 0}, per_segment=CLIPS_EACH)
        options = {"device": device, "backend": backend, "memory_limit": MEMORY_LIMIT}
        return DaliLoader(clips, BATCH_SIZE, True, **options)


WORKLOADS: list[Workload] = [
    VideoFiles("video-files"),
    VideoFiles("video-files-1x", with_peers=False),
    VideoFiles("video-files-10x", 10 * _DIFFERENT_FILES, with_peers=False),
]
