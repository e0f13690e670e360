"""The frames of some videos as one column. The frames from one keyframe to the next are a chunk."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import av
import numpy as np

from ...rows.dense import OBJECT_OVERHEAD_BYTES
from ...rows.dtypes import OBJECT, RowType
from ...rows.ragged import RaggedRows
from ...rows.ranges import edges_of, range_of, runs_of
from ...runtime.allowance import reserve
from ...runtime.meter import DECODE, timed
from ...storage.base import Watched
from ...storage.files import LocalFile
from ..chunks import Chunking
from ..column import Column
from .colours import UPRIGHT
from .container import Unreadable, damaged
from .decoder import Decoder, FalseStart, close_idle, decoder_bytes, keep_idle, take_idle
from .index import FrameIndex


class VideoFile(LocalFile):
    def __init__(self, path: str, index: FrameIndex) -> None:
        super().__init__(path)
        self.index = index

    def release(self) -> None:
        close_idle([self.stamp])

    def decode(self, chunk: int, rows: list[int], out: Sequence[np.ndarray]) -> None:
        """Write ascending rows of one chunk."""
        try:
            try:
                self._decode(take_idle(self.stamp), chunk, rows, out)
            except Unreadable:  # perhaps of a later frame, or of headers that it saw elsewhere
                self._decode(None, chunk, rows, out)
        except FalseStart:
            self._decode(None, 0, rows, out)

    def _decode(
        self, decoder: Decoder | None, chunk: int, rows: list[int], out: Sequence[np.ndarray]
    ) -> None:
        decoder = decoder or Decoder(self.stamp, self.stamp.path, self.index)
        try:
            decoder.read(chunk, rows, out)
        except BaseException as error:
            decoder.close()
            if isinstance(error, av.FFmpegError):
                raise damaged(error) from None
            raise
        keep_idle(decoder)


class FrameColumn(Column):
    """Frames are variable-length rows where the videos differ in size."""

    worth_caching = takes_any_order = True
    least_window_share = 1 / 16

    def __init__(self, videos: list[VideoFile], label: str) -> None:
        self._videos, indexes = videos, [video.index for video in videos]
        self._edges = edges_of([len(index.times) for index in indexes])
        self._shapes = np.array([index.shape for index in indexes])
        kind = RowType(np.dtype(np.uint8), tuple(self._shapes[0].tolist()))
        alike = (self._shapes == self._shapes[0]).all()
        super().__init__(label, kind if alike else RowType(OBJECT, (), True), int(self._edges[-1]))
        starts = [index.starts + first for index, first in zip(indexes, self._edges, strict=False)]
        edges = np.concatenate([*starts, [self.length]])
        self.chunking = Chunking(edges, np.diff(edges))
        self.scratch_bytes = max(map(decoder_bytes, indexes))
        weakref.finalize(self, close_idle, {video.stamp for video in videos})

    @cached_property
    def row_bytes(self) -> int:
        mean = int(self._shapes.prod(axis=1) @ np.diff(self._edges)) // self.length
        return mean + OBJECT_OVERHEAD_BYTES if self.row_type.ragged else mean

    def read(self, rows: np.ndarray, out: Any) -> None:
        """Each frame goes straight to its place in the batch."""
        distinct, firsts, owners = np.unique(rows, return_index=True, return_inverse=True)
        self._decode(distinct, [out[place] for place in firsts.tolist()])
        for place in np.flatnonzero(firsts[owners] != np.arange(len(rows))).tolist():
            out[place][...] = out[firsts[owners[place]]]

    def _decode(self, rows: np.ndarray, out: list[np.ndarray]) -> None:
        with timed(DECODE):
            for start, stop in runs_of(self.chunking.start_of(rows)):
                video, first = self._video_of(int(rows[start]))
                own = (rows[start:stop] - first).tolist()
                try:
                    video.decode(int(video.index.chunk_of(own[0])), own, out[start:stop])
                except Unreadable as problem:
                    span = f"frame {own[0]:,}" + (f" to {own[-1]:,}" if len(own) > 1 else "")
                    what = f"{self.label} at row {rows[start]:,} ({span} of its video)"
                    raise problem.as_error(what, video.stamp.path) from None

    def read_ragged(self, rows: np.ndarray) -> RaggedRows:
        shapes = self._shapes[range_of(self._edges, rows)]
        edges = edges_of(shapes.prod(axis=1))
        reserve(int(edges[-1]))
        values = np.empty(edges[-1], np.uint8)
        flat = np.split(values, edges[1:-1])
        self.read(rows, [one.reshape(shape) for one, shape in zip(flat, shapes, strict=False)])
        return RaggedRows.end_to_end(values, shapes)

    def described(self) -> list[str]:
        codecs = " and ".join(sorted({video.index.codec for video in self._videos}))
        spacing = self.length / len(self.chunking.rows_per_chunk)
        return [f"{codecs} video decoded by PyAV, from keyframes {spacing:,.0f} frames apart"]

    def stored_at(self, row: int) -> str:
        video, first = self._video_of(row)
        return f"frame {row - first} of {video.stamp.path!r}"

    def files(self, rows: np.ndarray | None = None) -> Iterable[Watched]:
        if rows is None:
            return self._videos
        return [self._videos[number] for number in np.unique(range_of(self._edges, rows))]

    def identity(self) -> Iterator[bytes]:
        """Not the pixels, which differ between processors and versions of FFmpeg."""
        for video in self._videos:
            yield video.index.checksums.astype("<u4").tobytes()
            yield video.index.rows.astype("<i4").tobytes()
            if video.index.orientation != UPRIGHT:
                yield np.array(video.index.orientation, np.int8).tobytes()

    def _video_of(self, row: int) -> tuple[VideoFile, int]:
        """With the number of its first row."""
        number = int(self._edges.searchsorted(row, side="right")) - 1
        return self._videos[number], int(self._edges[number])
