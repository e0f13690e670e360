"""Windows of consecutive rows as samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np

from ..errors import DataError, warn, whole_number
from ..order.shuffle import EpochSeed, uniform_per_sample
from ..rows.dense import DenseRows
from ..rows.dtypes import RowType
from ..rows.ranges import edges_of, range_of, runs_of
from ..rows.slab import Rows
from .base import BuiltInSource
from .column import Column
from .frames import FRAMES_AT_ONCE, Offsets, all_frames, clips_at_once, even_runs, merged_frames
from .readers.base import ChooseBlocks, ReadContext, Reader
from .readers.views import ReaderView
from .wrappers import require_reader

_SPANS_PER_BLOCK = 4  # so that few clips reach into the next block, which is then decoded twice
_ROTATION, _JITTER = range(2)


class Clips(BuiltInSource):
    """Samples that are windows of one segment's rows. One starts every ``step`` rows.

    Args:
        source: A source, or a Subset, ConcatDataset or StackDataset of sources.
        window: A length, or a dict from each field to its row offsets, where an integer drops the
            time axis.
        step: The number of rows from one clip to the next.
        per_segment: Each epoch of a DaliLoader draws so many fresh clips from each segment.
        edges: With "drop", a clip lies wholly within its segment. A segment that is shorter than a
            clip gives none, and a LoaderWarning counts those. With "repeat", every ``step``-th row
            is a clip's offset 0, and offsets beyond the segment repeat its first or last row.
        across_segments: Whether all rows are one series, as in files that continue one another.

    Raises:
        DataError: If no segment is long enough for a clip.

    Example:
        >>> from dali_adapt import ArraySource
        >>> steps = ArraySource({"action": [10, 11, 12]})
        >>> Clips(steps, 3, edges="repeat")[1]["action"]
        tensor([11, 12, 12])
    """

    _repeats = _across_segments = False  # for pickles that have neither

    def __init__(
        self,
        source: Any,
        window: int | Mapping[Any, Any],
        *,
        step: int = 1,
        per_segment: int | None = None,
        edges: Literal["drop", "repeat"] = "drop",
        across_segments: bool = False,
    ) -> None:
        inner = require_reader(source, "Clips", checked_often=True)
        super().__init__(inner.fields.as_argument())
        if not isinstance(edges, str) or edges not in ("drop", "repeat"):
            raise ValueError(f'edges must be "drop" or "repeat", not {edges!r}')
        if not isinstance(across_segments, (bool, np.bool_)):
            raise TypeError(f"across_segments must be True or False, not {across_segments!r}")
        self._source = source
        self._repeats, self._across_segments = edges == "repeat", bool(across_segments)
        self._offsets = _offsets_by_field(inner, window, self._across_segments)
        self._step = whole_number("step", step, least=1)
        self._per_segment = (
            None if per_segment is None else whole_number("per_segment", per_segment, least=1)
        )
        self._source_reader = reader = self._clips_of(inner)
        reader.warn_of_short_segments(known=0)

    def _new_reader(self) -> Reader:
        inner = require_reader(self._source, "Clips", checked_often=True)
        reader = self._clips_of(inner)
        if isinstance(earlier := self._source_reader, ClipReader):  # the source has changed
            reader.warn_of_short_segments(known=len(earlier.short_lengths))
        return reader

    def _clips_of(self, inner: Reader) -> ClipReader:
        options = self._step, self._per_segment, self._repeats, self._across_segments
        return ClipReader(inner, self._offsets, *options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} clips of {self._source!r})"


def _offsets_by_field(
    inner: Reader, window: int | Mapping[Any, Any], across: bool
) -> list[Offsets]:
    if not isinstance(window, Mapping):
        whole = tuple(range(whole_number("window", window, least=1)))
        return [0 if index in inner.constant_fields else whole for index in inner.all_fields]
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
        chosen.update(dict.fromkeys(inner.fields.indices_of(field, "window"), parsed))
    for index in inner.constant_fields:  # across segments, even those change within a clip
        chosen[index] = chosen.get(index, 0) if across else 0
    if missing := [inner.fields.label(index) for index in inner.all_fields if index not in chosen]:
        raise ValueError(
            f"window has no offsets for {', '.join(missing)}. Give every field a range of row "
            "offsets, or one integer for a single row."
        )
    return [chosen[index] for index in inner.all_fields]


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
        some = np.split(anchors, range(step := clips_at_once(offsets), len(anchors), step))
        return (self.frames(own, offsets) for own in some)

    def distinct_frames(self, anchors: np.ndarray, offsets: Offsets) -> Iterator[np.ndarray]:
        """The frames of these clips, with few repeats."""
        if self._repeats:
            ends = int(np.min(offsets)), int(np.max(offsets))
            moved = self.frames(anchors, ends).reshape(-1, 2) != np.add.outer(anchors, ends)
            yield from self._all_frames(anchors[at_an_edge := moved.any(axis=1)], offsets)
            anchors = anchors[~at_an_edge]
        for run in self._runs[offsets] if len(anchors) else ():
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
