"""Rows that lie in the file just as they will in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...kernels.boxes import copy_boxes, copy_boxes_from_bytes
from ...rows.dense import DenseRows
from ...rows.ranges import edges_of, range_of, storage_order
from ...storage.readahead import Sweep, storage_is_cold
from ..boxes import Boxes, strides_of
from .dataset import DatasetInfo, Route, StoredRows
from .via_h5py import H5pyRows

PAGE_BYTES = 4096
_TRANSPOSED_BYTES_AT_ONCE = 8 << 20


class MappedRows(StoredRows):
    """Runs of rows: the run that starts at row ``starts[r]`` lies at byte ``offsets[r]``.

    A contiguous dataset is one run, and an unfiltered chunk of whole rows is one too.
    """

    route = Route.MAPPED
    why = "the rows lie in the file as they will in memory"

    def __init__(self, info: DatasetInfo, starts: np.ndarray, offsets: np.ndarray) -> None:
        super().__init__(info)
        self._row_bytes = info.row_bytes
        self._sweep = Sweep()
        self._starts, self._offsets = starts, offsets
        if len(starts) > 1:
            follows = np.diff(offsets) == np.diff(starts) * self._row_bytes
            begins_run = np.concatenate([[True], ~follows])
            self._starts, self._offsets = starts[begins_run], offsets[begins_run]

    @classmethod
    def contiguous(cls, info: DatasetInfo, offset: int) -> MappedRows:
        return cls(info, np.zeros(1, np.int64), np.array([offset]))

    @classmethod
    def join(cls, parts: Sequence[MappedRows], lengths: Sequence[int]) -> MappedRows:
        """The first ``lengths`` rows of datasets of one file, type and packing, as one."""
        edges = edges_of(lengths)
        starts, offsets = [], []
        for part, length, edge in zip(parts, lengths, edges, strict=False):
            used = part._starts < length
            starts.append(part._starts[used] + edge)
            offsets.append(part._offsets[used])
        first = parts[0].info
        shape = (int(edges[-1]), *first.row_shape)
        info = DatasetInfo(first.file, first.name, first.dtype, shape, 0, first.packing)
        return cls(info, np.concatenate(starts), np.concatenate(offsets))

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.pick(rows).gather_into(out)

    def pick(self, rows: np.ndarray, dtype: np.dtype[Any] | None = None) -> DenseRows:
        """``dtype`` is another name for the stored one."""
        info, dtype = self.info, self.info.dtype if dtype is None else dtype
        if (mapping := info.file.mapped(self._label)) is None:
            return self._without_a_mapping(rows, dtype)
        if len(rows) and storage_is_cold():
            addresses = np.sort(self.addresses(rows))
            stops = addresses + self._row_bytes
            info.file.bytes.will_need(addresses, stops, info.label, self._sweep)
        if len(self._starts) == 1:
            return DenseRows(np.ndarray(self._shape, dtype, mapping, self._offsets[0]), rows, True)
        # A view in which a row starts at every byte, so that one gather serves all runs.
        row = np.ndarray((1, *info.row_shape), info.dtype, mapping)
        shape = (len(mapping) - self._row_bytes + 1, *info.row_shape)
        anywhere = np.ndarray(shape, dtype, mapping, strides=(1, *row.strides[1:]))
        return DenseRows(anywhere, self.addresses(rows), True)

    def read_boxes(self, boxes: Boxes, out: np.ndarray) -> None:
        info, shape = self.info, self._shape
        strides = strides_of(shape, info.dtype.itemsize)
        if len(self._starts) > 1 and boxes.sizes[:, 0].max() > 1:
            boxes, _ = boxes.split([1, *shape[1:]])
        if (stored := info.file.mapped(self._label)) is None:
            boxes, offsets, starts, stops = self._ranges_under(boxes, strides)
            edges, owners = edges_of(stops - starts), range_of(starts, offsets)
            joined = bytearray().join(info.file.bytes.read_ranges(starts, stops, info.label))
            stored = np.frombuffer(joined.ljust(edges[-1]), np.uint8)  # checked later
            offsets = offsets - starts[owners] + edges[owners]
        else:
            if storage_is_cold():
                _, _, starts, stops = self._ranges_under(boxes, strides)
                info.file.bytes.will_need(starts, stops, info.label, None)
            offsets = self._offsets_of(boxes, strides)
        copy_boxes_from_bytes(stored, offsets, strides, boxes.sizes, boxes.targets, out)

    def _offsets_of(self, boxes: Boxes, strides: list[int]) -> np.ndarray:
        within = boxes.starts[:, 1:] @ np.array(strides[1:], np.int64)
        return np.asarray(self.addresses(boxes.starts[:, 0]) + within)

    def _ranges_under(
        self, boxes: Boxes, strides: list[int]
    ) -> tuple[Boxes, np.ndarray, np.ndarray, np.ndarray]:
        """The boxes in pieces that have no gap of a page, and each piece's first byte. Then the
        starts and stops of distinct, ascending ranges that hold the pieces."""
        piece, extent = list(self._shape), self.info.dtype.itemsize
        for axis, size in reversed(list(enumerate(boxes.sizes.min(axis=0).tolist()))):
            if strides[axis] - extent >= PAGE_BYTES:
                piece[: axis + 1] = [1] * (axis + 1)
                break
            extent += (size - 1) * strides[axis]
        pieces, _ = boxes.split(piece)
        offsets = self._offsets_of(pieces, strides)
        order = np.argsort(offsets)
        ends = offsets + (pieces.sizes - 1) @ strides + self.info.dtype.itemsize
        starts, stops = offsets[order], np.maximum.accumulate(ends[order])
        gaps = np.flatnonzero(starts[1:] > stops[:-1])
        return pieces, offsets, starts[np.append(0, gaps + 1)], stops[np.append(gaps, -1)]

    @cached_property
    def _label(self) -> str:
        return self.info.label

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        return (self.info.length, *self.info.row_shape)

    def _without_a_mapping(self, rows: np.ndarray, dtype: np.dtype[Any]) -> DenseRows:
        info = self.info
        starts, restore = storage_order(self.addresses(rows))
        stored = info.file.bytes.read_ranges(starts, starts + self._row_bytes, info.label)
        values = bytearray().join(stored).ljust(len(starts) * self._row_bytes)  # checked later
        return DenseRows(np.ndarray((len(starts), *info.row_shape), dtype, values), restore, True)

    @property
    def run_starts(self) -> np.ndarray:
        return self._starts

    def addresses(self, rows: np.ndarray) -> np.ndarray:
        run = range_of(self._starts, rows)
        return np.asarray(self._offsets[run] + (rows - self._starts[run]) * self._row_bytes)


class TransposedRows(StoredRows):
    """A contiguous dataset whose sample axis is not its first: each row is spread all over it."""

    route = Route.TRANSPOSED
    why = "the sample axis is not the first, so each row is spread over the dataset"
    worth_caching = True

    def __init__(self, info: DatasetInfo, axis: int, offset: int) -> None:
        super().__init__(info)
        self._offset = offset
        self._pieces = math.prod(info.shape[:axis])
        self._piece = np.dtype((np.void, info.row_bytes // self._pieces))
        self._rows_at_once = max(1, _TRANSPOSED_BYTES_AT_ONCE // info.row_bytes)
        self.rows_per_chunk = max(1, min(PAGE_BYTES // self._piece.itemsize, self._rows_at_once))
        self.scratch_bytes = self._rows_at_once * info.row_bytes

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        info = self.info
        if (mapping := info.file.mapped(info.label)) is None:
            return H5pyRows(info, "the file cannot be mapped").read(rows, out)
        stored = np.ndarray((self._pieces, info.length), self._piece, mapping, self._offset)
        for start in range(0, len(rows), self._rows_at_once):
            taken = np.take(stored, rows[start : start + self._rows_at_once], axis=1)
            by_row = taken.view(info.dtype).reshape(*taken.shape, -1).swapaxes(0, 1)
            out[start : start + len(by_row)].reshape(by_row.shape)[...] = by_row

    def read_boxes(self, boxes: Boxes, out: np.ndarray) -> None:
        info = self.info
        if (mapping := info.file.mapped(info.label)) is not None:
            stored = np.ndarray(info.shape, info.dtype, mapping, self._offset)
            return copy_boxes(info.by_row(stored), *boxes, out)
        order = np.argsort(info.rows_first(range(len(info.shape)), 0))
        as_stored = MappedRows.contiguous(replace(info, axis=0), self._offset)
        as_stored.read_boxes(Boxes(*(part[:, order] for part in boxes)), out.transpose(order))
