"""Passes over many rows of a reader, piece by piece so that memory stays bounded."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ..order import Blocks, Draw
from ..rows import RowSet
from .column import Column
from .reader import BlockHeights, ReadContext, Reader

_PIECE_BYTES = 16 << 20
_MOST_BLOCK_BYTES = 256 << 20
_ROWS_AT_ONCE = 1 << 15


def _pieces(rows: np.ndarray | range) -> Iterator[np.ndarray]:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        piece = rows[start : start + _ROWS_AT_ONCE]
        yield (
            np.arange(piece.start, piece.stop)
            if isinstance(piece, range)
            else piece.astype(np.int64)
        )


def rows_in_use(
    reader: Reader, rows: np.ndarray | range, draw: Draw | None, columns: Collection[Column]
) -> dict[Column, RowSet]:
    """Which stored rows of ``columns`` these rows of the reader are made of."""
    used: dict[Column, tuple[np.ndarray, int, int]] = {}
    for piece in _pieces(rows):
        for column, at in reader.stored_rows(piece, reader.slots, draw):
            if column in columns and len(at):
                marks, low, high = used.get(column) or (np.zeros(column.length, bool), at[0], at[0])
                marks[at] = True
                used[column] = marks, min(low, at.min()), max(high, at.max())
    return {c: RowSet(marks[low : high + 1], int(low)) for c, (marks, low, high) in used.items()}


def find_blocks(reader: Reader, heights: BlockHeights) -> Blocks:
    keys = np.empty(reader.length, np.int32 if reader.key_limit < 2**31 else np.int64)
    for rows in _pieces(range(reader.length)):
        keys[rows] = reader.block_keys(rows, heights)
    return Blocks.from_keys(keys)


def sweep(reader: Reader, slots: Sequence[int]) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """Yield rows and their values, piece by piece, without cutting through a chunk."""
    if reader.length == 0:
        return
    everything = _pieces(range(reader.length))
    used = {column for rows in everything for column, _ in reader.stored_rows(rows, slots, None)}
    row_bytes = sum(p.row_bytes for p in reader.fetch(np.zeros(1, np.int64), slots, ReadContext()))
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
            rows = members[start : start + step]
            yield rows, [picked.gather() for picked in reader.fetch(rows, slots, ReadContext())]
        first = last
