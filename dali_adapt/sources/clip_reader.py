"""The reader of Clips: which rows each clip has, and reading them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from ..errors import DataError, warn
from ..order.shuffle import EpochSeed, uniform_per_sample
from ..rows.dense import DenseRows
from ..rows.dtypes import RowType
from ..rows.ranges import edges_of, range_of, runs_of
from ..rows.slab import Rows
from .column import Column
from .frames import FRAMES_AT_ONCE, Offsets, all_frames, clips_at_once, even_runs, merged_frames
from .readers.base import ChooseBlocks, ReadContext, Reader
from .readers.views import ReaderView

_SPANS_PER_BLOCK = 4  # so that few clips reach into the next block, which is then decoded twice
_ROTATION, _JITTER = range(2)


class ClipReader(ReaderView):
    def __init__(
        self,
        inner: Reader,
        offsets: list[Offsets],
        step: int,
        per_segment: int | None,
        repeats: bool,
        across: bool,
    ) -> None:
        self.offsets = offsets
        self._runs = {own: even_runs(own) for own in set(offsets)}
        self._step = step
        self._per_segment = per_segment
        self._repeats, self._across = repeats, across
        reach = np.hstack([0, *offsets])
        self._span = int(reach.max() - reach.min()) + 1
        self._segments = np.array([0, inner.length]) if across else inner.segment_edges()
        lengths = np.diff(self._segments)
        before, needed = (0, 1) if repeats else (-reach.min(), self._span)
        self._first_anchors = self._segments[:-1] + before  # the row at offset 0 of the first clip
        self._choices = np.maximum(0, (lengths - needed) // step + 1)
        if inner.length and not self._choices.any():
            raise DataError(
                f"A clip spans {self._span:,} rows, but the longest segment of {inner.labels[0]} "
                f"has {lengths.max():,}. Use a shorter window, or edges='repeat', or "
                "across_segments=True if the segments continue one another. A gap in a Subset ends "
                "a segment, so split by whole segments, or split the Clips."
            )
        self.short_lengths = lengths[(self._choices == 0) & (lengths > 0)]
        counts = self._choices if per_segment is None else (self._choices > 0) * per_segment
        super().__init__([inner], edges_of(counts))
        self.key_limit = max(self.length, inner.key_limit)
        self.has_clips = True
        if across:
            self.constant_fields = frozenset()
        self.types = [
            kind and kind._replace(shape=(*np.shape(at), *kind.shape))
            for kind, at in zip(inner.types, offsets, strict=True)
        ]

    def warn_of_short_segments(self, known: int) -> None:
        if len(short := self.short_lengths) > known:
            warn(
                f"Clips leave out {len(short):,} of the {len(self._choices):,} segments of "
                f"{self.labels[0]} ({short.sum():,} of {self.parts[0].length:,} rows), since those "
                f"are shorter than a clip's {self._span:,} rows. To keep them all, use a window "
                f"that spans at most {short.min():,}, or edges='repeat'. If you mean to leave them "
                "out, call "
                'warnings.filterwarnings("ignore", "Clips leave out").'
            )

    def fetch(self, rows: np.ndarray, wanted: Sequence[int], context: ReadContext) -> list[Rows]:
        anchors = self.anchors(rows, context.seed)
        found = {}
        for offsets, sharing in self._by_offsets(wanted).items():
            shape = (len(anchors), *np.shape(offsets))
            read = self._read_frames(anchors, offsets, sharing, context)
            for index, frames in zip(sharing, read, strict=True):
                found[index] = frames.grouped(shape, context.allocate)
        return [found[index] for index in wanted]

    def _read_frames(
        self, anchors: np.ndarray, offsets: Offsets, wanted: list[int], context: ReadContext
    ) -> list[Rows]:
        count, (inner,) = len(anchors) * np.size(offsets), self.parts
        kinds = [kind for index in wanted if (kind := inner.types[index]) and not kind.ragged]
        if count <= FRAMES_AT_ONCE or len(kinds) < len(wanted):
            return inner.fetch(self.frames(anchors, offsets), wanted, context)
        read = [context.allocate((count, *kind.shape), kind.dtype) for kind in kinds]
        filled = 0
        for frames in self._all_frames(anchors, offsets):
            for out, piece in zip(read, inner.fetch(frames, wanted, context), strict=True):
                if piece.row_type != RowType(out.dtype, out.shape[1:]):  # from a Source subclass
                    return inner.fetch(self.frames(anchors, offsets), wanted, context)
                cast(DenseRows, piece).gather_into(out[filled : filled + len(frames)])
            filled += len(frames)
        return list(map(DenseRows, read))

    def frames(self, anchors: np.ndarray, offsets: Offsets) -> np.ndarray:
        frames = np.add.outer(anchors, np.ravel(offsets))
        if self._repeats:
            segment = range_of(self._segments, anchors)[:, None]
            frames.clip(self._segments[segment], self._segments[segment + 1] - 1, out=frames)
        return np.asarray(frames.ravel())

    def _all_frames(self, anchors: np.ndarray, offsets: Offsets) -> Iterator[np.ndarray]:
        if not self._repeats:
            return all_frames(anchors, offsets)
        step = clips_at_once(offsets)
        some = np.split(anchors, range(step, len(anchors), step))
        return (self.frames(own, offsets) for own in some)

    def distinct_frames(self, anchors: np.ndarray, offsets: Offsets) -> Iterator[np.ndarray]:
        """The frames of these clips, with few repeats."""
        if self._repeats:
            ends = int(np.min(offsets)), int(np.max(offsets))
            moved = self.frames(anchors, ends).reshape(-1, 2) != np.add.outer(anchors, ends)
            at_an_edge = moved.any(axis=1)
            yield from self._all_frames(anchors[at_an_edge], offsets)
            anchors = anchors[~at_an_edge]
        if len(anchors):
            for run in self._runs[offsets]:
                yield from merged_frames(anchors, run)

    def stored_rows(
        self, rows: np.ndarray, wanted: Sequence[int], seed: EpochSeed | None
    ) -> Iterator[tuple[Column, np.ndarray]]:
        for anchors in self.possible_anchors(rows, seed):
            for offsets, sharing in self._by_offsets(wanted).items():
                for frames in self.distinct_frames(anchors, offsets):
                    yield from super().stored_rows(frames, sharing, seed)

    def clip_columns(self, rows: np.ndarray, wanted: Sequence[int]) -> Iterator[Column]:
        for anchors in self.possible_anchors(rows, None):
            for offsets, sharing in self._by_offsets(wanted).items():
                for frames in self._telling_frames(anchors, offsets):
                    yield from super().clip_columns(frames, sharing)

    def _telling_frames(self, anchors: np.ndarray, offsets: Offsets) -> Iterator[np.ndarray]:
        """Few frames that come to the columns in the order in which ``all_frames`` does."""
        if self.parts[0].has_clips:
            yield from self._all_frames(anchors, offsets)
            return
        if self._across:
            yield from self.distinct_frames(anchors, offsets)
            return
        # A segment's rows all have the same columns, so its first clip stands for the others.
        firsts = np.sort(np.unique(range_of(self._first_anchors, anchors), return_index=True)[1])
        for start, stop in runs_of(firsts // clips_at_once(offsets)):
            yield anchors[firsts[start:stop]]

    def block_keys(self, rows: np.ndarray, choose: ChooseBlocks, least: int = 1) -> np.ndarray:
        if self._per_segment is not None:
            return rows  # where a clip lies changes with the epoch
        overlap = self._span > self._step
        least = max(least * self._step, _SPANS_PER_BLOCK * self._span if overlap else 1)
        return super().block_keys(self.anchors(rows, EpochSeed()), choose, least)

    def stored_at(self, index: int, row: int) -> str:
        return ""

    def segment_edges(self) -> np.ndarray:
        return self.edges

    def identity(self) -> Iterator[bytes]:
        yield repr((self.offsets, self._step, self._per_segment)).encode()
        if self._repeats or self._across:  # states of the other clips were saved without this
            yield repr((self._repeats, self._across)).encode()
        yield from super().identity()

    def _by_offsets(self, wanted: Sequence[int]) -> dict[Offsets, list[int]]:
        grouped: dict[Offsets, list[int]] = {}
        for index in wanted:
            grouped.setdefault(self.offsets[index], []).append(index)
        return grouped

    def anchors(self, clips: np.ndarray, seed: EpochSeed) -> np.ndarray:
        segment = range_of(self.edges, clips)
        choice = clips - self.edges[segment]
        if self._per_segment is not None:
            # One clip from each of k equal stretches, the stretches turned by a random amount:
            # every start is equally likely, and no clip repeats while there are k to choose from.
            choices = self._choices[segment]
            low, high = (place * choices // self._per_segment for place in (choice, choice + 1))
            jitter = uniform_per_sample(seed, _JITTER, clips) * (high - low)
            rotation = uniform_per_sample(seed, _ROTATION, segment) * choices
            choice = (low + jitter.astype(np.int64) + rotation.astype(np.int64)) % choices
        return np.asarray(self._first_anchors[segment] + choice * self._step)

    def possible_anchors(self, clips: np.ndarray, seed: EpochSeed | None) -> Iterator[np.ndarray]:
        if seed is not None or self._per_segment is None:
            yield self.anchors(clips, seed or EpochSeed())
            return
        for segment in np.unique(range_of(self.edges, clips)):
            yield self._first_anchors[segment] + np.arange(self._choices[segment]) * self._step
