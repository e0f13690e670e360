"""Windows of consecutive rows as samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import DataError, whole_number
from ..order.shuffle import Draw, uniform_per_sample
from ..rows.ranges import Picked, edges_of, range_of
from .base import BuiltInSource
from .column import Column
from .readers.base import BlockHeights, ReadContext, Reader
from .readers.views import ReaderView
from .wrappers import require_reader

Offsets = int | tuple[int, ...]  # an integer drops the time axis

_SPANS_PER_BLOCK = 4  # so that few clips reach into the next block, which is then decoded twice
_FRAMES_AT_ONCE = 1 << 17  # their row numbers can outweigh the frames themselves
_ROTATION, _JITTER = range(2)


class Clips(BuiltInSource):
    """Samples that are windows of one segment's rows. One starts every ``step`` rows.

    ``window`` is a length, or a dict from each field to its row offsets, where an integer drops the
    time axis. With ``per_segment=k``, each epoch of a DaliLoader draws k fresh clips from each
    segment.
    """

    def __init__(
        self,
        source: Any,
        window: int | Mapping[Any, Any],
        *,
        step: int = 1,
        per_segment: int | None = None,
    ) -> None:
        inner = require_reader(source, "Clips")
        self._source_fields = inner.fields
        self._source = source
        self._offsets = _offsets_by_slot(inner, window)
        self._step = whole_number("step", step, least=1)
        self._per_segment = (
            None if per_segment is None else whole_number("per_segment", per_segment, least=1)
        )
        self._clips: _ClipReader | None = _ClipReader(
            inner, self._offsets, self._step, self._per_segment
        )

    def _own_reader(self) -> Reader:
        if self._clips is None or not self._clips.is_current():
            inner = require_reader(self._source, "Clips")
            self._clips = _ClipReader(inner, self._offsets, self._step, self._per_segment)
        return self._clips

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_clips": None}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} clips of {self._source!r})"


def _offsets_by_slot(inner: Reader, window: int | Mapping[Any, Any]) -> list[Offsets]:
    if not isinstance(window, Mapping):
        whole = tuple(range(whole_number("window", window, least=1)))
        return [0 if slot in inner.constant_slots else whole for slot in inner.slots]
    chosen: dict[int, Offsets] = {}
    for field, offsets in window.items():
        name = f"an offset of window[{field!r}]"
        parsed: Offsets
        if isinstance(offsets, (range, list, tuple)) or np.ndim(offsets):
            parsed = tuple(whole_number(name, offset) for offset in offsets)
            if not parsed:
                raise ValueError(f"window[{field!r}] is empty: give at least one row offset")
        else:
            parsed = whole_number(name, offsets)
        chosen.update(dict.fromkeys(inner.fields.slots(field, "window"), parsed))
    chosen.update(dict.fromkeys(inner.constant_slots, 0))
    if missing := [inner.fields.label(slot) for slot in inner.slots if slot not in chosen]:
        raise ValueError(
            f"window has no offsets for {', '.join(missing)}. Give every field a range of row "
            "offsets, or one integer for a single row."
        )
    return [chosen[slot] for slot in inner.slots]


def _frames(anchors: np.ndarray, offsets: Offsets) -> Iterator[np.ndarray]:
    """The rows of these clips, a bounded number at a time."""
    added = np.asarray(offsets)
    step = max(1, _FRAMES_AT_ONCE // added.size)
    for start in range(0, len(anchors), step):
        yield np.add.outer(anchors[start : start + step], added).ravel()


class _ClipReader(ReaderView):
    def __init__(
        self, inner: Reader, offsets: list[Offsets], step: int, per_segment: int | None
    ) -> None:
        self._offsets = offsets
        self._step = step
        self._per_segment = per_segment
        reach = np.hstack([0, *offsets])
        self._span = int(reach.max() - reach.min()) + 1
        segments = inner.segment_edges()
        lengths = np.diff(segments)
        self._first_anchors = segments[:-1] - reach.min()  # the row at offset 0 of the first clip
        self._choices = np.maximum(0, (lengths - self._span) // step + 1)
        if inner.length and not self._choices.any():
            raise DataError(
                f"A clip spans {self._span:,} rows, but the longest segment of {inner.label(0)} "
                f"has {lengths.max():,}. Use a shorter window. A gap in a Subset ends a segment, "
                "so split by whole segments, or split the Clips."
            )
        counts = self._choices if per_segment is None else (self._choices > 0) * per_segment
        super().__init__(inner, edges_of(counts))
        self.has_clips = True
        self.types = [
            kind and kind._replace(shape=(*np.shape(at), *kind.shape))
            for kind, at in zip(inner.types, offsets, strict=True)
        ]

    def fetch(self, rows: np.ndarray, slots: Sequence[int], context: ReadContext) -> list[Picked]:
        anchors = self._anchors(rows, context.draw)
        found = {}
        for offsets, sharing in self._by_offsets(slots).items():
            shape = (len(anchors), *np.shape(offsets))
            for slot, frames in self._read_frames(anchors, offsets, sharing, context).items():
                found[slot] = Picked(frames.reshape(*shape, *frames.shape[1:]))
        return [found[slot] for slot in slots]

    def _read_frames(
        self, anchors: np.ndarray, offsets: Offsets, slots: list[int], context: ReadContext
    ) -> dict[int, np.ndarray]:
        count = len(anchors) * np.size(offsets)
        kinds = {slot: kind for slot in slots if (kind := self.inner.types[slot])}
        if count <= _FRAMES_AT_ONCE or len(kinds) < len(slots):
            picked = self.inner.fetch(np.add.outer(anchors, offsets).ravel(), slots, context)
            return {s: p.gather(context.allocate) for s, p in zip(slots, picked, strict=True)}
        read = {s: context.allocate((count, *kind.shape), kind.dtype) for s, kind in kinds.items()}
        filled = 0
        for frames in _frames(anchors, offsets):
            for slot, piece in zip(slots, self.inner.fetch(frames, slots, context), strict=True):
                piece.gather_into(read[slot][filled : filled + len(frames)])
            filled += len(frames)
        return read

    def stored_rows(
        self, rows: np.ndarray, slots: Sequence[int], draw: Draw | None
    ) -> Iterator[tuple[Column, np.ndarray]]:
        for anchors in self._possible_anchors(rows, draw):
            for offsets, sharing in self._by_offsets(slots).items():
                for frames in _frames(anchors, offsets):
                    yield from self.inner.stored_rows(frames, sharing, draw)

    def block_keys(self, rows: np.ndarray, heights: BlockHeights, least: int = 1) -> np.ndarray:
        if self._per_segment is not None:
            return rows  # where a clip lies changes with the epoch
        overlap = self._span > self._step
        least = max(least * self._step, _SPANS_PER_BLOCK * self._span if overlap else 1)
        return self.inner.block_keys(self._anchors(rows, Draw()), heights, least)

    @property
    def key_limit(self) -> int:
        return max(self.length, self.inner.key_limit)

    def segment_edges(self) -> np.ndarray:
        return self.edges

    def identity(self) -> Iterator[bytes]:
        yield repr((self._offsets, self._step, self._per_segment)).encode()
        yield from super().identity()

    def _by_offsets(self, slots: Sequence[int]) -> dict[Offsets, list[int]]:
        grouped: dict[Offsets, list[int]] = {}
        for slot in slots:
            grouped.setdefault(self._offsets[slot], []).append(slot)
        return grouped

    def _anchors(self, clips: np.ndarray, draw: Draw) -> np.ndarray:
        segment = range_of(self.edges, clips)
        choice = clips - self.edges[segment]
        if self._per_segment is not None:
            # One clip from each of k equal stretches, the stretches turned by a random amount:
            # every start is equally likely, and no clip repeats while there are k to choose from.
            choices = self._choices[segment]
            low, high = (place * choices // self._per_segment for place in (choice, choice + 1))
            jitter = uniform_per_sample(draw, _JITTER, clips) * (high - low)
            rotation = uniform_per_sample(draw, _ROTATION, segment) * choices
            choice = (low + jitter.astype(np.int64) + rotation.astype(np.int64)) % choices
        return np.asarray(self._first_anchors[segment] + choice * self._step)

    def _possible_anchors(self, clips: np.ndarray, draw: Draw | None) -> Iterator[np.ndarray]:
        if draw is not None or self._per_segment is None:
            yield self._anchors(clips, draw or Draw())
            return
        for segment in np.unique(range_of(self.edges, clips)):
            yield self._first_anchors[segment] + np.arange(self._choices[segment]) * self._step
