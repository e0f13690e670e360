"""From a decoded frame to upright, channel-first RGB, with the values of PyAV's ``rgb24``."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

_WORTH_TRYING_PLANES = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p")

# Whether a picture is transposed to show it, and then the steps along its rows and its columns.
Orientation = tuple[bool, int, int]
UPRIGHT: Orientation = (False, 1, 1)


def orientation_of(frame: Any) -> Orientation:
    """Phones store what their sensor saw, and a matrix that turns it. Only right angles count."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if not matrix:
        return UPRIGHT
    a, b, _, c, d = np.sign(np.frombuffer(matrix, np.int32)[:5]).tolist()
    if a and d and not (b or c):
        return False, d, a
    return (True, b, c) if b and c and not (a or d) else UPRIGHT


class Converter:
    """For one thread at a time. It keeps swscale's tables from frame to frame."""

    def __init__(self, orientation: Orientation = UPRIGHT) -> None:
        self._reformatter, self._orientation = VideoReformatter(), orientation

    def write(self, frame: Any, out: np.ndarray) -> None:
        is_transposed, down, across = self._orientation
        out = out[:, ::down, ::across]
        out = out.transpose(0, 2, 1) if is_transposed else out
        kind = frame.format.name, frame.width, frame.height, frame.colorspace, frame.color_range
        planar = not frame.interlaced_frame and _planes_are_exact(*kind)
        (self.by_planes if planar else self.by_pixels)(frame, out)

    def by_pixels(self, frame: Any, out: np.ndarray) -> None:
        pixels = self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        out[...] = pixels.transpose(2, 0, 1)

    def by_planes(self, frame: Any, out: np.ndarray) -> None:
        """Over twice as fast, since nothing is transposed."""
        planes = self._reformatter.reformat(frame, format="gbrp", threads=1).planes
        for channel, plane in zip((1, 2, 0), planes, strict=True):
            out[channel] = np.ndarray(out.shape[1:], np.uint8, plane, 0, (plane.line_size, 1))


@lru_cache(256)
def _planes_are_exact(name: str, width: int, height: int, space: int, extent: int) -> bool:
    """swscale rounds and interpolates by the processor and the size, so only trying tells."""
    if name not in _WORTH_TRYING_PLANES:
        return False
    frame, random = av.VideoFrame(width, height, name), np.random.default_rng(0)
    frame.colorspace, frame.color_range = space, extent
    for plane in frame.planes:
        plane.update(random.bytes(plane.buffer_size))
    planar, packed = np.empty((2, 3, height, width), np.uint8)
    Converter().by_planes(frame, planar)
    Converter().by_pixels(frame, packed)
    return bool(np.array_equal(planar, packed))
