"""Cutting boxes from one field, through whatever views lie between a reader and its columns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...errors import DataError
from ...kernels.boxes import copy_boxes
from ...order.shuffle import EpochSeed
from ...rows.conversion import cast_exactly
from ...rows.dense import DenseRows
from ...rows.ragged import RaggedRows
from ...rows.ranges import range_of
from ...runtime.meter import BYTES_READ, READ, count, timed
from ..boxes import BoxAccess, Boxes
from ..column import Column
from ..readers.base import ReadContext, Reader
from ..readers.joining import common_number_type
from .grid import Size
from .tiles import TileColumn, tile_columns

StoredRows = Iterator[tuple[Column, np.ndarray]]

_WHOLE_ROW_BYTES_AT_ONCE = 16 << 20


class Tiles(NamedTuple):
    column: TileColumn
    chunk: tuple[int, ...]  # its last entries are for the last axes of the field


class Cutter(ABC):
    """Its boxes are of one shape. Each lies within a row, and fills a row of the output."""

    def __init__(self, *parts: Cutter) -> None:
        self.parts = parts

    @property
    def dtype(self) -> np.dtype[Any]:
        """It is final once ``shapes`` has seen all rows."""
        return common_number_type({part.dtype for part in self.parts})

    @abstractmethod
    def shapes(self, rows: np.ndarray) -> np.ndarray:
        """A line for each whole row."""

    @abstractmethod
    def cut(self, boxes: Boxes, out: np.ndarray, context: ReadContext) -> None:
        """``out`` has its ``dtype``."""

    @abstractmethod
    def stored_under(self, boxes: Boxes, seed: EpochSeed) -> StoredRows:
        """The rows of columns that ``cut`` would take from a window."""

    @abstractmethod
    def stored_in(self, rows: np.ndarray) -> StoredRows:
        """The same for any box of these rows."""

    def tiles(self) -> list[Tiles]:
        return [tiles for part in self.parts for tiles in part.tiles()]

    def leaves(self) -> Iterator[Cutter]:
        if not self.parts:
            yield self
        for part in self.parts:
            yield from part.leaves()

    def cut_as(self, boxes: Boxes, out: np.ndarray, context: ReadContext, label: str) -> None:
        """For an ``out`` that may have a wider type, or gaps."""
        if out.dtype == self.dtype and out.flags.c_contiguous:
            return self.cut(boxes, out, context)
        own = np.empty((len(boxes.starts), *out.shape[1:]), self.dtype)
        self.cut(Boxes.stacked(boxes.rows, boxes.starts[:, 1:], own.shape[1:]), own, context)
        out[boxes.targets[:, 0]] = cast_exactly(own, out.dtype, label)


class ColumnCutter(Cutter):
    """Reads only what lies under the boxes. With ``segments``, the column has a row for each."""

    def __init__(
        self,
        column: Column,
        access: BoxAccess,
        size: Size,
        frames: int,
        segments: np.ndarray | None,
    ) -> None:
        super().__init__()
        self.column, self._access, self._segments = column, access, segments
        self._tiles, self._owners = tile_columns(column, access, size, frames)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._access.dtype

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._access.shapes[range_of(self._access.edges, self._stored(rows))])

    def cut(self, boxes: Boxes, out: np.ndarray, context: ReadContext) -> None:
        require_within(boxes, self.shapes(boxes.rows), self.column.label)
        for tiles, own in self._by_tiles(boxes):
            if tiles is not None and tiles.is_kept(context):
                tiles.cut(own, out, context)
                continue
            try:
                with timed(READ):
                    self._access.read(own, out)
            finally:
                self.column.check_files(own.rows)
            if tiles is None:
                count(BYTES_READ, len(own.starts) * out[0].nbytes)
            else:
                count(BYTES_READ, len(np.unique(tiles.under(own)[1])) * tiles.row_bytes)

    def stored_under(self, boxes: Boxes, seed: EpochSeed) -> StoredRows:
        return ((tiles, tiles.under(own)[1]) for tiles, own in self._by_tiles(boxes) if tiles)

    def stored_in(self, rows: np.ndarray) -> StoredRows:
        boxes = Boxes.stacked(rows, np.empty((len(rows), 0)), ())
        return ((tiles, tiles.in_rows(own.rows)) for tiles, own in self._by_tiles(boxes) if tiles)

    def tiles(self) -> list[Tiles]:
        return [Tiles(one, one.row_type.shape) for one in self._tiles]

    def _stored(self, rows: np.ndarray) -> np.ndarray:
        return rows if self._segments is None else range_of(self._segments, rows)

    def _by_tiles(self, boxes: Boxes) -> Iterator[tuple[TileColumn | None, Boxes]]:
        boxes = boxes if self._segments is None else boxes.in_rows(self._stored(boxes.rows))
        if not self._tiles:
            yield None, boxes
            return
        for owner, own in boxes.by(self._owners[range_of(self._access.edges, boxes.rows)]):
            yield None if owner < 0 else self._tiles[owner], own


class RowCutter(Cutter):
    """For a field that can only be read in whole rows."""

    def __init__(self, reader: Reader, index: int, dtype: np.dtype[Any] | None = None) -> None:
        super().__init__()
        self._reader, self._index, self._label = reader, index, reader.labels[index]
        kind = reader.types[index]
        self._kind = kind if kind and not kind.ragged else None
        self._dtypes = set() if dtype is None else {dtype}
        self._dtypes |= {self._kind.dtype} if self._kind else set()
        self._most_row_bytes = self._kind.nbytes if self._kind else 0

    @property
    def dtype(self) -> np.dtype[Any]:
        if not self._dtypes and self._reader.length:
            self.shapes(np.zeros(1, np.int64))
        return common_number_type(self._dtypes or {np.dtype(bool)})

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        """Where the type does not tell them, the rows are read."""
        if self._kind:
            return np.tile(np.array(self._kind.shape, np.int64), (len(rows), 1))
        shapes: list[tuple[int, ...]] = []
        while len(shapes) < len(rows):
            some = rows[len(shapes) :][: min(1 + 4 * len(shapes), self._rows_at_once)]
            (read,) = self._reader.read(some, [self._index])
            values = _arrays_in(read, self._label)
            shapes += [row.shape for row in values]
            self._dtypes |= {row.dtype for row in values if row.size}
            self._most_row_bytes = max(self._most_row_bytes, *(row.nbytes for row in values))
        return shapes_with_equal_axes([np.array([shape]) for shape in shapes], self._label)

    def cut(self, boxes: Boxes, out: np.ndarray, context: ReadContext) -> None:
        rows, places = np.unique(boxes.rows, return_inverse=True)
        step = self._rows_at_once
        for first in range(0, len(rows), step):
            (read,) = self._reader.fetch(rows[first : first + step], [self._index], context)
            own = boxes.in_rows(places - first).take(places // step == first // step)
            if not isinstance(read, RaggedRows):
                read = read if type(read) is DenseRows else DenseRows(read.gather())
                at = own.rows if read.indices is None else read.indices[own.rows]
                self._copy(read.base, own.in_rows(at), out)
                continue
            values = _arrays_in(read, self._label)
            for row, alike in own.by(own.rows):
                self._copy(values[row][None], alike.in_rows(0), out)

    def stored_under(self, boxes: Boxes, seed: EpochSeed) -> StoredRows:
        return self._reader.stored_rows(np.unique(boxes.rows), [self._index], seed)

    def stored_in(self, rows: np.ndarray) -> StoredRows:
        return self._reader.stored_rows(rows, [self._index], None)

    @property
    def _rows_at_once(self) -> int:
        """Rows of unknown size are those of a cache, which are not copied."""
        return max(1, _WHOLE_ROW_BYTES_AT_ONCE // max(1, self._most_row_bytes))

    def _copy(self, values: np.ndarray, boxes: Boxes, out: np.ndarray) -> None:
        require_within(boxes, np.array([values.shape[1:]]), self._label)
        if not np.can_cast(values.dtype, out.dtype):
            raise DataError(
                f"The rows of {self._label} were {out.dtype} when the Patches were made, and one "
                f"is {values.dtype} now. Give all rows one type."
            )
        copy_boxes(values, *boxes, out)


def _arrays_in(read: Any, label: str) -> list[np.ndarray]:
    values = read.gather()
    if not isinstance(read, RaggedRows) or values.ndim == 1:
        return [
            row if isinstance(row, np.ndarray) else np.array(row, values.dtype) for row in values
        ]
    return [read.take(slice(n, n + 1)).stacked(label)[0] for n in range(len(values))]


def shapes_with_equal_axes(tables: list[np.ndarray], label: str) -> np.ndarray:
    if len(counts := sorted({table.shape[1] for table in tables})) > 1:
        raise DataError(
            f"Patches cannot cut {label}: some of its rows have {counts[0]} axes, and others "
            f"{counts[-1]}. Give them all the same number of axes."
        )
    return np.concatenate(tables).astype(np.int64)


def require_within(boxes: Boxes, shapes: np.ndarray, label: str) -> None:
    ends = (boxes.starts + boxes.sizes)[:, 1:]
    if ends.shape[1] != shapes.shape[1] or (ends > shapes).any():
        raise DataError(
            f"A patch of shape {tuple(boxes.sizes[0, 1:].tolist())} reaches beyond its row of "
            f"{label}, whose shape has changed, or differs within a clip. Make the Patches again, "
            "from rows that keep their shape."
        )
