"""Columns that stay in their Parquet files. A chunk is a row group."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
from pyarrow import types

from ...errors import DataError, StorageError
from ...rows.dense import OBJECT_OVERHEAD_BYTES, DenseRows, object_bytes
from ...rows.dtypes import OBJECT, RowType
from ...rows.ragged import RaggedRows, joined_shapes
from ...rows.ranges import range_of
from ...rows.slab import Rows, as_ragged
from ...runtime.allowance import reserve
from ...storage.base import Watched
from ..chunks import Chunking
from ..column import Column, value_bytes
from ..column_parts import parts_holding
from ..readers.numbers import NumberColumn
from ..tabular import CellError, Cells, ColumnRule, Kind
from .arrow import column_of
from .base import Wanted
from .joining import Piece
from .parquet import ParquetFile
from .parts import PartsTable
from .sizes import decoded_bytes
from .witnesses import Witness

RAGGED = RowType(OBJECT, (), ragged=True)
_ROWS_SAMPLED_FOR_SIZE = 64
_TILE_BYTES, _FEWEST_TILE_ROWS = 2 << 20, 1024  # of a stack, which stay in the processor's cache
_SCRATCH_BYTES = 16 << 20
_MOST_FILES_COMPARED = 32  # for more, looking each row up is quicker


class Converter:
    """Turns the pieces of one column into rows, as a table in memory would have them."""

    def __init__(
        self, table: PartsTable, name: str, wanted: Wanted, fill: Any, witnesses: list[Witness]
    ) -> None:
        self._table, self.name, self._wanted, self.fill = table, name, wanted, fill
        self.place, self.label = table.place(name, "fields"), table.column_label(name)
        self._witnesses = [piece for _, piece in witnesses]
        self._witness_rows = [row for row, piece in witnesses if len(piece.column)]
        self._by_part: Cells | None = None
        if table.is_in_folders(self.place):
            self.kind, self._by_part = table.folder_cells(self.place, wanted, fill)
        else:
            self.kind, _ = self._cells(list(self._witnesses), self._witness_rows)
        self.rule = ColumnRule(name, self.label, self.kind, fill)
        self.row_type = cast(RowType, self.rule.row_type if self.rule.has_one_shape else RAGGED)
        self._own_type = self._unchanged_type = None
        if len(witnesses) == 1:
            self._own_type = own = self._witnesses[0].column.type
            is_number = types.is_integer(own) or (types.is_floating(own) and fill is None)
            if is_number and self.rule.dtype == self.kind.dtype == own.to_pandas_dtype():
                self._unchanged_type = None if isinstance(wanted, str) else own

    def rows(self, piece: Piece, part: int, numbers: np.ndarray) -> Rows:
        """``numbers`` are the piece's rows in the table."""
        column = piece.column
        if column.type == self._unchanged_type and not column.null_count:
            return DenseRows(column.to_numpy())
        if self._by_part is not None:
            cells = self._by_part.take(np.full(len(numbers), part))
        elif column.type == self._own_type:
            cells = self._alike(*self._cells([piece], numbers), numbers)
        else:
            count = len(self._witness_rows)
            together = np.concatenate([self._witness_rows, numbers]).astype(np.int64)
            cells = self._alike(*self._cells([*self._witnesses, piece], together), numbers)
            cells = cells.take(np.arange(count, len(together))) if count else cells
        found = self.rule.deliver(cells, lambda place: self._table.where(int(numbers[place])))
        if self.row_type.ragged:
            return as_ragged(found)
        if found.row_type != self.row_type:
            raise self._uneven_error(found, numbers)
        return found

    def _uneven_error(self, found: Rows, numbers: np.ndarray) -> DataError:
        usual, shapes = self.row_type.shape, [row.shape for row in as_ragged(found).gather()]
        place = next(place for place, shape in enumerate(shapes) if shape != usual)
        return DataError(
            f"Cannot read {self.label} in {self._table.where(int(numbers[place]))}: its shape is "
            f"{shapes[place]}, but that of the first rows is {usual}. For lists that vary in "
            f"length, pass fill={{{self.name!r}: []}}, and keep the column out of any stack."
        )

    def identity(self) -> Iterator[bytes]:
        yield ascii((self._table.name_at(self.place), self.rule.dtype.str, self.fill)).encode()
        yield ascii(self._wanted if isinstance(self._wanted, str) else "").encode()
        if self._by_part is not None:
            yield from value_bytes(self._by_part.values)

    def _cells(self, pieces: list[Piece], numbers: Any) -> tuple[Kind, Cells]:
        try:
            return column_of(pieces, self._wanted, self.fill)
        except CellError as error:
            raise error.of_column(self.name).located(
                self.label, lambda place: self._table.where(int(numbers[place]))
            ) from None

    def _alike(self, kind: Kind, cells: Cells, numbers: np.ndarray) -> Cells:
        if kind.dtype != self.kind.dtype:
            raise DataError(
                f"Cannot read {self.label} from {self._table.where(int(numbers[0]))} on: it holds "
                f"{kind.dtype} there, and {self.kind.dtype} elsewhere. Give its type in dtypes."
            )
        return cells


class GroupChunking(Chunking):
    """Each run is one chunk, so groups are looked up among the rows, and not row by row."""

    def touched(self, rows: np.ndarray) -> list[tuple[int, int, int]]:
        """Each group that has some of these ascending rows, with their start and stop in them."""
        if not len(rows):
            return []
        first, last = range_of(self.edges, rows[[0, -1]]).tolist()
        cuts = np.searchsorted(rows, self.edges[first : last + 2])
        at = np.flatnonzero(cuts[1:] > cuts[:-1])
        return list(
            zip((first + at).tolist(), cuts[at].tolist(), cuts[at + 1].tolist(), strict=True)
        )

    def rows_decoded_for(self, rows: np.ndarray) -> int:
        return sum(int(self.rows_per_chunk[group]) for group, _, _ in self.touched(rows))


class GroupColumn(Column):
    """What one column and a stack of them have in common."""

    worth_caching = True
    scratch_bytes = _SCRATCH_BYTES

    def __init__(
        self, table: PartsTable, converters: Sequence[Converter], label: str, row_type: RowType
    ) -> None:
        super().__init__(label, row_type, int(table.edges[-1]))
        self._table, self._converters = table, converters
        self._places = [converter.place for converter in converters]
        self._groups = GroupChunking(table.edges, table.lengths)
        if self.length:
            self.chunking = self._groups

    def converted(self, rows: np.ndarray) -> Iterator[tuple[slice, list[Rows]]]:
        """Some of these ascending rows at a time: their places, and each column's values."""
        table = self._table
        for index, start, stop in self._groups.touched(rows):
            group = table.groups[index]
            is_whole = stop - start == self._groups.rows_per_chunk[index]
            within = None if is_whole else rows[start:stop] - table.edges[index]
            for pieces in table.batches(group, self._places, within):
                places = slice(start, start := start + len(pieces[0].column))
                pairs = zip(self._converters, pieces, strict=True)
                yield places, [one.rows(piece, group.part, rows[places]) for one, piece in pairs]

    def files(self, rows: np.ndarray | None = None) -> Iterable[Watched]:
        files = self._table.files
        if rows is None or len(files) == 1:
            return [file.part.file for file in files]
        if not len(rows):
            return []
        edges = self._part_edges
        first, last = range_of(edges, np.array([rows.min(), rows.max()])).tolist()
        if last - first >= _MOST_FILES_COMPARED:
            return [file.part.file for file in parts_holding(files, edges, rows)]
        below = [np.count_nonzero(rows < edge) for edge in edges[first + 1 : last + 1]]
        parts = first + np.flatnonzero(np.diff([0, *below, len(rows)]))
        return [files[part].part.file for part in parts.tolist()]

    @cached_property
    def _part_edges(self) -> np.ndarray:
        parts = [group.part for group in self._table.groups]
        return self._table.edges[np.searchsorted(parts, np.arange(len(self._table.files) + 1))]

    @property
    def chunks_in_words(self) -> str:
        return f"row groups of {self.chunking.tallest:,} rows"

    def described(self) -> list[str]:
        place = "remote " if self._table.is_remote else ""
        return [
            f"streamed from {len(self._table.groups):,} {place}Parquet row group(s) of up to "
            f"{self.chunking.tallest:,} rows, which pyarrow decodes"
        ]

    def stored_at(self, row: int) -> str:
        return self._table.where(row)

    def identity(self) -> Iterator[bytes]:
        """The footers hold the sizes and the extremes of every group, so none is decoded."""
        table = self._table
        for converter in self._converters:
            yield from converter.identity()
        for group in dict.fromkeys(table.groups[:1] + table.groups[-1:]):
            members = filter(None, (table.member(group.part, place) for place in self._places))
            file = cast(ParquetFile, table.files[group.part])
            yield from map(bytes, file.sampled_bytes(group.number, list(members)))


class StreamedColumn(GroupColumn):
    def __init__(self, table: PartsTable, converter: Converter) -> None:
        super().__init__(table, [converter], converter.label, converter.row_type)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        for places, (found,) in self.converted(rows):
            out[places] = values = found.gather()
            if values.dtype.hasobject:
                reserve(Cells(values).value_bytes() + len(values) * OBJECT_OVERHEAD_BYTES)

    def read_ragged(self, rows: np.ndarray) -> RaggedRows:
        pieces = []
        for _, (found,) in self.converted(rows):
            pieces.append(as_ragged(found).compacted())
            reserve(pieces[-1].nbytes)
        if not pieces:
            return RaggedRows.of(np.empty((0, 0), self._converters[0].rule.dtype))
        values = np.concatenate([piece.values for piece in pieces])
        return RaggedRows.end_to_end(values, joined_shapes([piece.shapes for piece in pieces]))

    @cached_property
    def row_bytes(self) -> int:
        """By the footers, or by the first rows if those are larger, as under a dictionary."""
        if not self.row_type.dtype.hasobject or not self.length:
            return self.row_type.nbytes
        size = decoded_bytes(self._table, self._places[0]) // self.length + OBJECT_OVERHEAD_BYTES
        rows = np.arange(min(_ROWS_SAMPLED_FOR_SIZE, self.chunking.rows_per_chunk[0]))
        try:
            found = [one.gather() for _, (one,) in self.converted(rows)]
        except StorageError:
            raise  # or the order would depend on the network
        except DataError:
            return size  # reported with the batch that holds the row
        sampled = sum(object_bytes(one) if one.dtype.hasobject else one.nbytes for one in found)
        return max(size, sampled // len(rows))


class StreamedStack(GroupColumn):
    """Columns that are decoded together, and kept stacked."""

    def __init__(
        self,
        table: PartsTable,
        layers: Sequence[Converter | NumberColumn],
        label: str,
        row_type: RowType,
    ) -> None:
        super().__init__(
            table, [one for one in layers if isinstance(one, Converter)], label, row_type
        )
        self._layers = layers

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        step = max(_FEWEST_TILE_ROWS, _TILE_BYTES // max(1, self.row_type.nbytes))
        for places, found in self.converted(rows):
            stored, stack = iter(found), out[places]
            arrays = [
                next(stored).gather()
                if isinstance(layer, Converter)
                else layer.numbers(rows[places])
                for layer in self._layers
            ]
            for start in range(0, len(stack), step):
                # Turning a tile round takes half as long as writing each column to its place.
                tile = np.concatenate(
                    [one[start : start + step] for one in arrays], dtype=out.dtype
                )
                turned = np.moveaxis(
                    tile.reshape(len(arrays), len(tile) // len(arrays), *out.shape[1:-1]), 0, -1
                )
                stack[start : start + step] = turned
