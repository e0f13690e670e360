"""Passes over many rows of a reader, piece by piece so that memory stays bounded."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ..order.shuffle import Blocks, Draw
from ..rows.ranges import RowSet, consecutive, run_edges
from ..runtime.threads import in_threads
from .column import Column, object_bytes
from .readers.base import BlockHeights, ReadContext, Reader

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
    reader: Reader, rows: np.ndarray | range, draw: Draw | None, columns: Collection[Column]
) -> dict[Column, RowSet]:
    """Which stored rows of ``columns`` these rows of the reader are made of."""
    if reader.plain() and isinstance(rows, range) and len(rows) == reader.length:
        return {c: RowSet(range(c.length)) for c in reader.columns() if c in columns and rows}
    used: dict[Column, _Used] = {}
    for piece in _pieces(rows):
        for column, at in reader.stored_rows(piece, reader.slots, draw):
            if column in columns and len(at):
                used.setdefault(column, _Used(column.length)).add(at)
    return {column: found.rows() for column, found in used.items()}


def find_blocks(reader: Reader, heights: BlockHeights) -> Blocks:
    if (plain := reader.plain()) and (chosen := heights(plain.row_columns(), 1)) is not None:
        counts = -(-np.diff(plain.edges) // chosen)  # with no work for each row
        within = consecutive(np.zeros_like(counts), counts) * chosen.repeat(counts)
        return Blocks(np.append(plain.edges[:-1].repeat(counts) + within, plain.length))
    keys = np.empty(reader.length, np.int32 if reader.key_limit < 2**31 else np.int64)
    for rows in _pieces(range(reader.length)):
        keys[rows] = reader.block_keys(rows, heights)
    return Blocks.from_keys(keys)


def sweep(
    reader: Reader, slots: Sequence[int], threads: int = 1
) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """Yield rows and their values, piece by piece, without cutting through a chunk."""

    def read(rows: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        return rows, [picked.gather() for picked in reader.fetch(rows, slots, ReadContext())]

    if reader.length == 0:
        return
    kinds = [kind for slot in slots if (kind := reader.types[slot])]
    if len(kinds) == len(slots):
        row_bytes = sum(math.prod(kind.shape) * kind.dtype.itemsize for kind in kinds)
        pieces = _storage_pieces(reader, slots, row_bytes)
    else:  # only reading a row tells how large one is
        yield (probe := read(np.zeros(1, np.int64)))
        row_bytes = sum(values.nbytes + object_bytes(values) for values in probe[1])
        others = (rows[rows != 0] for rows in _storage_pieces(reader, slots, row_bytes))
        pieces = filter(len, others)
    yield from map(read, pieces) if threads == 1 else in_threads(read, pieces, threads)


def _storage_pieces(reader: Reader, slots: Sequence[int], row_bytes: int) -> Iterator[np.ndarray]:
    everything = _pieces(range(reader.length))
    used = {column for rows in everything for column, _ in reader.stored_rows(rows, slots, None)}
    row_bytes = max([row_bytes, 64, *(column.row_bytes for column in used)])

    def heights(columns: Sequence[Column], least: int) -> np.ndarray:
        tallest = np.max([c.heights for c in [c for c in columns if c in used] or columns], axis=0)
        height = tallest * np.maximum(1, _PIECE_BYTES // row_bytes // tallest)
        return np.asarray(np.minimum(height, max(1, _MOST_BLOCK_BYTES // row_bytes)))

    blocks = find_blocks(reader, heights)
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
