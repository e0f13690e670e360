"""A sparse matrix in CSR form as a column. Its rows are dense only once they are a batch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import cast

import numpy as np

from ...errors import DataError
from ...kernels.sparse import entry_type, joined_entries, spread_stored
from ...rows.dense import DenseRows
from ...rows.dtypes import RowType
from ...rows.ragged import RaggedRows
from ...rows.ranges import consecutive, edges_of, range_of, runs_of, storage_order
from ...rows.slab import Rows
from ...rows.sparse import SparseRows
from ...runtime.allowance import reserve
from ...runtime.buffers import Allocate
from ...runtime.meter import BYTES_READ, count
from ...storage.base import Watched
from ...storage.readahead import storage_is_cold
from ..chunks import Chunking
from ..column import ROWS_SAMPLED_FOR_SIZE, Column, evenly_spaced
from ..column_parts import and_more, by_part, parts_holding, row_in_words
from ..readers.base import Reader
from ..regions import Region
from .matrix import Matrix, Piece, first_with_rows

_BYTES_FOR_A_ROW = 16  # where its entries start, and how many there are


class SparseColumn(Column):
    """The rows of these matrices of one type, one after another."""

    is_sparse = True

    def __init__(
        self,
        matrices: Sequence[Matrix],
        lengths: Sequence[int] | None = None,
        region: Region | None = None,
    ) -> None:
        lengths = [matrix.length for matrix in matrices] if lengths is None else lengths
        first = first_with_rows(matrices)
        shape = (first.width,) if region is None else region.shape
        label = and_more(matrices[0].label, len(matrices))
        super().__init__(label, RowType(first.dtype, shape), sum(lengths))
        self._matrices, self._width = matrices, first.width
        self._entry_type = entry_type(first.dtype)
        self._chosen = None if region is None else _Chosen(np.asarray(region.picks[0]), first.width)
        self.chunking = Chunking.of_parts(lengths, [matrix.rows_per_chunk for matrix in matrices])
        self.worth_caching = any(matrix.worth_caching for matrix in matrices)
        self.scratch_bytes = max(matrix.scratch_bytes for matrix in matrices)

    def described(self) -> list[str]:
        late = "; made dense where its batch will be"
        return list(dict.fromkeys(matrix.described + late for matrix in self._matrices))

    def stored_at(self, row: int) -> str:
        return row_in_words(self.chunking.edges, row, lambda number: self._matrices[number].label)

    def files(self, rows: np.ndarray | None = None) -> Iterable[Watched]:
        matrices = self._matrices
        if rows is not None and len(matrices) > 1:
            matrices = parts_holding(matrices, self.chunking.edges, rows)
        return dict.fromkeys(file for matrix in matrices for file in matrix.files)

    @cached_property
    def row_bytes(self) -> int:
        """Of an average row's entries. A region's share of them is judged from a sample."""
        lengths = zip(self._matrices, np.diff(self.chunking.edges), strict=True)
        entries = float(sum(int(matrix.indptr[length]) for matrix, length in lengths))
        if self._chosen is not None and entries:
            stored = kept = 1
            for row in evenly_spaced(self.length, ROWS_SAMPLED_FOR_SIZE):
                with suppress(DataError):  # reported with the batch that holds the row
                    kept += int(self.entries_of(row[None], np.empty).shapes.sum())
                    stored += next(self._pieces(row[None])).size
            entries *= kept / stored
        return (
            _BYTES_FOR_A_ROW + math.ceil(entries / max(1, self.length)) * self._entry_type.itemsize
        )

    def pick(self, rows: np.ndarray, allocate: Allocate) -> Rows:
        if self.worth_caching:
            return super().pick(rows, allocate)
        return _UnreadRows(self, rows, allocate)

    def spread(self, rows: np.ndarray, out: np.ndarray) -> bool:
        """Any rows straight to the lines of ``out``. False where their entries must be read."""
        chosen, edges = self._chosen, self.chunking.edges
        # Where storage is cold, reading the entries has many requests in flight at once.
        if (chosen and chosen.has_repeats) or (self._matrices[0].files and storage_is_cold()):
            return False
        owners = range_of(edges, rows)
        used, among_used = np.unique(owners, return_inverse=True)
        matrices = [found for at in used.tolist() if (found := self._matrices[at].in_memory())]
        if len(matrices) < len(used):
            return False
        places = None if chosen is None else chosen.places
        size = spread_stored(matrices, among_used, rows - edges[owners], self._width, places, out)
        count(BYTES_READ, (size or 0) * self._entry_type.itemsize)
        return size is not None

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._read_rows(rows, np.empty).gather_into(out)

    def entries_of(self, rows: np.ndarray, allocate: Allocate) -> RaggedRows:
        """Of distinct, ascending rows."""
        return cast(SparseRows, self.read_checked(rows, allocate)).entries

    def _pieces(self, rows: np.ndarray) -> Iterator[Piece]:
        """Small ones, since a region may keep very little of what is read."""
        for matrix, own, _, _ in by_part(self._matrices, self.chunking.edges, rows):
            starts, stops = (matrix.indptr[at].astype(np.int64) for at in (own, own + 1))
            sizes = stops - starts
            matrix.check_runs(starts, stops)
            for first, after in runs_of(edges_of(sizes)[:-1] // matrix.entries_at_once):
                yield Piece(matrix, own[first:after], starts[first:after], sizes[first:after])

    def _read_rows(self, rows: np.ndarray, allocate: Allocate) -> SparseRows:
        pieces, chosen = list(self._pieces(rows)), self._chosen
        counts, kept = [np.empty(0, np.int64)], [np.empty(0, self._entry_type)]
        if chosen is None:
            room, used = sum(piece.size for piece in pieces), 0
            reserve(room * self._entry_type.itemsize)
            entries = allocate((room,), self._entry_type)
            for piece in pieces:
                counts.append(piece.collect(None, entries[used:], allocate))
                used += int(counts[-1].sum())
        else:
            for piece in pieces:
                out = allocate((piece.size,), self._entry_type)
                counts.append(piece.collect(chosen.places, out, allocate))
                kept.append(out[: counts[-1].sum()].view(np.uint8).copy().view(out.dtype))
                reserve(kept[-1].nbytes)
            entries = joined_entries(kept)
        read = RaggedRows.end_to_end(entries, np.concatenate(counts)[:, None])
        return SparseRows(read if chosen is None else chosen.repeated(read), self.row_type.shape)


class _UnreadRows(SparseRows):
    """For a batch on the host, they go from a mapped file to their dense form in one pass."""

    _column: SparseColumn
    _rows: np.ndarray
    _allocate: Allocate

    def __new__(cls, column: SparseColumn, rows: np.ndarray, allocate: Allocate) -> _UnreadRows:
        unread = DenseRows.__new__(cls, None, None, True)
        unread._column, unread._rows, unread._allocate = column, rows, allocate
        unread.shape = column.row_type.shape
        return unread

    @cached_property
    def entries(self) -> RaggedRows:  # type: ignore[override]
        distinct, restore = storage_order(self._rows)
        return self._column.entries_of(distinct, self._allocate).take(restore)

    @property
    def length(self) -> int:
        return len(self._rows)

    @property
    def row_type(self) -> RowType:
        return self._column.row_type

    def take(self, places: slice | np.ndarray | None) -> SparseRows:
        if places is None:
            return self
        return _UnreadRows(self._column, self._rows[places], self._allocate)

    def gather_into(self, out: np.ndarray) -> None:
        is_plain = out.size and out.flags.c_contiguous
        if not (is_plain and self._column.spread(self._rows, out.reshape(len(out), -1))):
            super().gather_into(out)


def is_sparse_field(reader: Reader, index: int) -> bool:
    is_stacked = not isinstance(reader.fields.entries[index], str)
    return not is_stacked and any(one and one.is_sparse for _, one in reader.describe(index))


class _Chosen:
    """The columns of a region. One that is listed several times is read into its first place."""

    def __init__(self, columns: np.ndarray, width: int) -> None:
        distinct, firsts, counts = np.unique(columns, return_index=True, return_counts=True)
        self.places = np.full(width, -1, np.int32)
        self.places[distinct] = firsts
        self._by_column = np.argsort(columns, kind="stable")
        self.has_repeats = len(distinct) < len(columns)
        # For a first place: where the column's places start in ``_by_column``, and how many it has.
        self._repeats = np.zeros((2, len(columns)), np.int64)
        self._repeats[:, firsts] = edges_of(counts)[:-1], counts

    def repeated(self, rows: RaggedRows) -> RaggedRows:
        if not self.has_repeats:
            return rows
        starts, counts = self._repeats[:, rows.values["column"]]
        entries = rows.values.repeat(counts)
        entries["column"] = self._by_column[consecutive(starts, counts)]
        edges = edges_of(counts)[edges_of(rows.shapes[:, 0])]
        return RaggedRows.end_to_end(entries, np.diff(edges)[:, None])
