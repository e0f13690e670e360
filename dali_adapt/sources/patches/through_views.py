"""Cutters that pass boxes on: through a Subset or a ConcatDataset, clips, and stacked fields."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import DataError
from ...order.shuffle import EpochSeed
from ..boxes import Boxes
from ..clip_reader import ClipReader
from ..frames import clips_at_once
from ..readers.base import ReadContext, Reader
from ..readers.columns import ColumnReader
from ..readers.views import ReaderView
from ..readers.zipped import ZippedReader
from .cutters import ColumnCutter, Cutter, RowCutter, StoredRows, Tiles, shapes_with_equal_axes
from .grid import Size


class Cutters:
    """Finds the cutter for a field. Fields that share a column share its decoded chunks too."""

    def __init__(self) -> None:
        self._made: dict[Any, ColumnCutter | None] = {}

    def of(self, reader: Reader, index: int, size: Size, frames: int = 1) -> Cutter:
        """``frames`` is the length of the clips that the reader's rows end up in."""
        label = reader.labels[index]
        if isinstance(reader, ColumnReader):
            entry = reader.fields.entries[index]
            if isinstance(entry, str):
                return self._of_name(reader, entry, size, frames) or RowCutter(reader, index)
            layers = [self._of_name(reader, name, size[:-1], frames) for name in entry]
            if all(layers):
                return StackCutter(list(filter(None, layers)), label)
        elif isinstance(reader, ZippedReader):
            number, own = reader.owners[index]
            return self.of(reader.parts[number], own, size, frames)
        elif isinstance(reader, ClipReader):
            frames *= int(np.size(reader.offsets[index]))
            return ClipCutter(reader, index, self.of(reader.parts[0], index, size, frames))
        elif isinstance(reader, ReaderView) and type(reader).stored_rows is ReaderView.stored_rows:
            parts = {
                number: self.of(part, reader.index_in(number, index), size, frames)
                for number, part in enumerate(reader.parts)
                if part.length
            }
            return RoutingCutter(reader, parts, label)
        return RowCutter(reader, index)

    def _of_name(
        self, reader: ColumnReader, name: str, size: Size, frames: int
    ) -> ColumnCutter | None:
        column, _, _, member, per_segment = reader.located[name]
        if (key := (column, size)) not in self._made:
            access = None if member else column.box_access()
            segments = reader.edges if per_segment else None
            self._made[key] = access and ColumnCutter(column, access, size, frames, segments)
        return self._made[key]


class RoutingCutter(Cutter):
    def __init__(self, view: ReaderView, parts: dict[int, Cutter], label: str) -> None:
        super().__init__(*parts.values())
        self._view, self._by_number, self._label = view, parts, label

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        routes = self._view.route(rows)
        tables = [self._by_number[number].shapes(own) for number, _, own in routes]
        places = np.concatenate([np.arange(len(rows))[places] for _, places, _ in routes])
        return np.asarray(shapes_with_equal_axes(tables, self._label)[np.argsort(places)])

    def cut(self, boxes: Boxes, out: np.ndarray, context: ReadContext) -> None:
        for part, own in self._routed(boxes):
            part.cut_as(own, out, context, self._label)

    def stored_under(self, boxes: Boxes, seed: EpochSeed) -> StoredRows:
        for part, own in self._routed(boxes):
            yield from part.stored_under(own, seed)

    def stored_in(self, rows: np.ndarray) -> StoredRows:
        for number, _, own in self._view.route(rows):
            yield from self._by_number[number].stored_in(own)

    def _routed(self, boxes: Boxes) -> Iterator[tuple[Cutter, Boxes]]:
        for number, places, own in self._view.route(boxes.rows):
            yield self._by_number[number], boxes.take(places).in_rows(own)


class StackCutter(Cutter):
    """The last axis counts the layers."""

    def __init__(self, layers: list[ColumnCutter], label: str) -> None:
        super().__init__(*layers)
        self._label = label

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*(part.dtype for part in self.parts))

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        return np.column_stack([self.parts[0].shapes(rows), np.full(len(rows), len(self.parts))])

    def cut(self, boxes: Boxes, out: np.ndarray, context: ReadContext) -> None:
        for part, own, place in self._layers(boxes):
            part.cut_as(own, out[..., place], context, self._label)

    def stored_under(self, boxes: Boxes, seed: EpochSeed) -> StoredRows:
        for part, own, _ in self._layers(boxes):
            yield from part.stored_under(own, seed)

    def stored_in(self, rows: np.ndarray) -> StoredRows:
        for part in self.parts:
            yield from part.stored_in(rows)

    def tiles(self) -> list[Tiles]:
        return [Tiles(column, (*chunk, 1)) for column, chunk in super().tiles()]

    def _layers(self, boxes: Boxes) -> Iterator[tuple[Cutter, Boxes, int]]:
        firsts, flat = boxes.starts[:, -1], Boxes(*(part[:, :-1] for part in boxes))
        for first in np.unique(firsts).tolist():
            for place in range(boxes.sizes[0, -1]):
                yield self.parts[first + place], flat.take(firsts == first), place


class ClipCutter(Cutter):
    """A box of a clip is a box of each of some frames."""

    def __init__(self, clips: ClipReader, index: int, frames: Cutter) -> None:
        super().__init__(frames)
        self._clips, self._offsets = clips, clips.offsets[index]
        self._index = index

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        kind, step = self._clips.types[self._index], clips_at_once(self._offsets)
        if kind and not kind.ragged:
            shapes = self.parts[0].shapes(self._clips.anchors(rows, EpochSeed()))
        else:
            tables = [self._frame_shapes(rows[at : at + step]) for at in range(0, len(rows), step)]
            shapes = shapes_with_equal_axes(tables, self._clips.labels[self._index])
        time = np.array(np.shape(self._offsets), np.int64)
        return np.column_stack([np.tile(time, (len(rows), 1)), shapes])

    def _frame_shapes(self, clips: np.ndarray) -> np.ndarray:
        """The one shape of each clip's frames."""
        frames = self._frames(clips, EpochSeed())
        distinct, places = np.unique(frames, return_inverse=True)
        shapes = self.parts[0].shapes(distinct)[places.reshape(frames.shape)]
        differs = (shapes != shapes[:, :1]).any(axis=2)
        if differs.any():
            clip, frame = np.argwhere(differs)[0]
            first, other = map(tuple, shapes[clip, [0, frame]].tolist())
            row = int(frames[clip, frame])
            place = self._clips.parts[0].stored_at(self._index, row) or f"row {row:,}"
            raise DataError(
                f"Patches cannot cut clip {clips[clip]:,} of {self._clips.labels[self._index]}: "
                f"its frames have the shapes {first} and {other}, the latter at {place}. Keep each "
                "clip to rows of one shape, or give all rows one with region=."
            )
        return np.asarray(shapes[:, 0])

    def cut(self, boxes: Boxes, out: np.ndarray, context: ReadContext) -> None:
        by_frame = out.reshape(-1, *out.shape[1 + np.ndim(self._offsets) :])
        self.parts[0].cut(self._of_frames(boxes, context.seed), by_frame, context)

    def stored_under(self, boxes: Boxes, seed: EpochSeed) -> StoredRows:
        return self.parts[0].stored_under(self._of_frames(boxes, seed), seed)

    def stored_in(self, rows: np.ndarray) -> StoredRows:
        for anchors in self._clips.possible_anchors(rows, None):
            for frames in self._clips.distinct_frames(anchors, self._offsets):
                yield from self.parts[0].stored_in(frames)

    def _frames(self, clips: np.ndarray, seed: EpochSeed) -> np.ndarray:
        anchors = self._clips.anchors(clips, seed)
        return self._clips.frames(anchors, self._offsets).reshape(len(clips), -1)

    def _of_frames(self, boxes: Boxes, seed: EpochSeed) -> Boxes:
        frames = self._frames(boxes.rows, seed)
        if not np.ndim(self._offsets):
            return boxes.in_rows(frames[:, 0])
        length = boxes.sizes[0, 1]
        times = np.arange(length)
        each = Boxes(*(part[:, 1:].repeat(length, axis=0) for part in boxes))
        each.starts[:, 0] = np.take_along_axis(frames, boxes.starts[:, 1:2] + times, 1).ravel()
        each.sizes[:, 0], each.targets[:, 0] = 1, (boxes.targets[:, :1] * length + times).ravel()
        return each
