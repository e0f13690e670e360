"""Passes over many rows of a reader, piece by piece so that memory stays bounded."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ..order.shuffle import Blocks, EpochSeed
from ..rows.ranges import RowSet, run_edges
from ..rows.slab import Rows
from ..runtime.threads import in_threads
from .chunks import Chunking, aligned
from .column import Column
from .readers.base import ChooseBlocks, Reader
from .readers.columns import ColumnReader

_PIECE_BYTES = 16 << 20
_MOST_BLOCK_BYTES = 256 << 20
_ROWS_AT_ONCE = 1 << 15
_MARKS_PER_LISTED_ROW = 16


def _pieces(rows: np.ndarray | range) -> Iterator[np.ndarray]:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        piece = rows[start : start + _ROWS_AT_ONCE]
        yield (
            np.arange(piece.start, piece.stop)
            if isinstance(piece, range)
            else piece.astype(np.int64)
        )


class _Used:
    """Rows of a column: listed while they are few, marked once that takes less memory."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._listed: list[np.ndarray] = []
        self._count = 0
        self._marks: np.ndarray | None = None

    def add(self, rows: np.ndarray) -> None:
        self._listed.append(rows)
        self._count += len(rows)
        if self._count * _MARKS_PER_LISTED_ROW > self._length:
            if self._marks is None:
                self._marks = np.zeros(self._length, bool)
            while self._listed:
                self._marks[self._listed.pop()] = True

    def rows(self) -> RowSet:
        if self._marks is None:
            rows = np.concatenate(self._listed)
            rows.sort()
            return RowSet(rows[run_edges(rows)[:-1]])
        return RowSet(range(self._length) if self._marks.all() else np.flatnonzero(self._marks))


def rows_in_use(
    reader: Reader, rows: np.ndarray | range, seed: EpochSeed | None, columns: Collection[Column]
) -> dict[Column, RowSet]:
    """Which stored rows of ``columns`` these rows of the reader are made of."""
    if isinstance(reader, ColumnReader) and isinstance(rows, range) and len(rows) == reader.length:
        return {c: RowSet(range(c.length)) for c in reader.columns if c in columns and rows}
    used: dict[Column, _Used] = {}
    for piece in _pieces(rows):
        for column, at in reader.stored_rows(piece, reader.all_fields, seed):
            if column in columns and len(at):
                used.setdefault(column, _Used(column.length)).add(at)
    return {column: found.rows() for column, found in used.items()}


def find_blocks(reader: Reader, choose: ChooseBlocks) -> Blocks:
    if isinstance(reader, ColumnReader) and (chosen := choose(reader.row_columns(), 1)):
        return Blocks(chosen.chunk_edges())  # with no work for each row
    keys = np.empty(reader.length, np.int32 if reader.key_limit < 2**31 else np.int64)
    for rows in _pieces(range(reader.length)):
        keys[rows] = reader.block_keys(rows, choose)
    return Blocks.from_keys(keys)


def scan_rows(
    reader: Reader, wanted: Sequence[int], threads: int = 1
) -> Iterator[tuple[np.ndarray, list[Rows]]]:
    """Yield rows and their gathered values, piece by piece, without cutting through a chunk."""

    def read(rows: np.ndarray) -> tuple[np.ndarray, list[Rows]]:
        return rows, reader.read(rows, wanted)

    if reader.length == 0:
        return
    kinds = [kind for index in wanted if (kind := reader.types[index])]
    if len(kinds) == len(wanted):
        pieces = _storage_pieces(reader, wanted, sum(kind.nbytes for kind in kinds))
    else:  # only reading a row tells how large one is
        yield (probe := read(np.zeros(1, np.int64)))
        row_bytes = sum(values.nbytes for values in probe[1])
        others = (rows[rows != 0] for rows in _storage_pieces(reader, wanted, row_bytes))
        pieces = filter(len, others)
    yield from map(read, pieces) if threads == 1 else in_threads(read, pieces, threads)


def _storage_pieces(reader: Reader, wanted: Sequence[int], row_bytes: int) -> Iterator[np.ndarray]:
    everything = _pieces(range(reader.length))
    used = {column for rows in everything for column, _ in reader.stored_rows(rows, wanted, None)}
    row_bytes = max([row_bytes, 64, *(column.row_bytes for column in used)])

    def choose(columns: Sequence[Column], least: int) -> Chunking | None:
        if not columns:
            return None
        edges, heights = aligned([c.chunking for c in [c for c in columns if c in used] or columns])
        tallest = heights.max(axis=0)
        height = tallest * np.maximum(1, _PIECE_BYTES // row_bytes // tallest)
        return Chunking(edges, np.minimum(height, max(1, _MOST_BLOCK_BYTES // row_bytes)))

    blocks = find_blocks(reader, choose)
    rows_at_once = max(1, _PIECE_BYTES // row_bytes)
    first = 0
    while first < len(blocks):
        fitting = (
            np.searchsorted(blocks.edges, blocks.edges[first] + rows_at_once, side="right") - 1
        )
        last = max(first + 1, int(fitting))
        members = blocks.rows_of(np.arange(first, last)).astype(np.int64)
        step = max(1, _MOST_BLOCK_BYTES // row_bytes)  # clips overlap, so a block can outgrow it
        for start in range(0, len(members), step):
            yield members[start : start + step]
        first = last
