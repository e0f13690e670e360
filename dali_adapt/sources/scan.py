"""Passes over many rows of a reader, piece by piece so that memory stays bounded."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np

from ..order.shuffle import Blocks, EpochSeed
from ..rows.ranges import RowSet, run_edges
from ..rows.slab import Rows
from ..runtime.threads import in_threads
from .chunks import Chunking, aligned
from .column import Column
from .readers.base import ChooseBlocks, Reader
from .readers.columns import ColumnReader
from .readers.views import columns_of

_PIECE_BYTES = 16 << 20
_MOST_BLOCK_BYTES = 256 << 20
_ROWS_AT_ONCE = 1 << 15
_MARKS_PER_LISTED_ROW = 16
_MOST_PIECES_OF_CLIPS = 16


def _pieces(rows: np.ndarray | range, size: int = _ROWS_AT_ONCE) -> Iterator[np.ndarray]:
    for start in range(0, len(rows), size):
        piece = rows[start : start + size]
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

    def add_all(self, other: _Used) -> None:
        for rows in other._listed:
            self.add(rows)
        if other._marks is not None:
            for rows in _pieces(range(other._length)):
                self.add(rows[other._marks[rows]])

    def rows(self) -> RowSet:
        if self._marks is None:
            rows = np.concatenate(self._listed)
            rows.sort()
            return RowSet(rows[run_edges(rows)[:-1]])
        return RowSet.marked(self._marks)


def rows_in_use(
    reader: Reader, rows: np.ndarray | range, seed: EpochSeed | None, columns: Collection[Column]
) -> dict[Column, RowSet]:
    """Which stored rows of ``columns`` these rows of the reader are made of."""
    if isinstance(reader, ColumnReader) and isinstance(rows, range) and len(rows) == reader.length:
        return {c: RowSet(range(c.length)) for c in reader.columns if c in columns and rows}
    # Clips that overlap are merged within a piece, and scattered ones only meet in a large one.
    size = max(_ROWS_AT_ONCE, len(rows) // _MOST_PIECES_OF_CLIPS * reader.has_clips)
    shared: dict[tuple[Column, ...], _Used] = {}  # fields of one source mostly have the same rows
    for piece in _pieces(rows, size):
        stored = reader.stored_rows(piece, reader.all_fields, seed)
        for _, alike in groupby(stored, lambda entry: id(entry[1])):
            sharing, (at, *_) = zip(*alike, strict=True)
            if len(at) and (key := tuple(column for column in sharing if column in columns)):
                shared.setdefault(key, _Used(max(column.length for column in key))).add(at)
    by_column: dict[Column, tuple[_Used, ...]] = defaultdict(tuple)
    for key, used in shared.items():
        for column in key:
            by_column[column] += (used,)
    found = {several: _union(several) for several in set(by_column.values())}
    return {column: found[several] for column, several in by_column.items()}


def _union(several: Sequence[_Used]) -> RowSet:
    if len(several) == 1:
        return several[0].rows()
    union = _Used(max(used._length for used in several))
    for used in several:
        union.add_all(used)
    return union.rows()


def columns_in_use(reader: Reader, wanted: Sequence[int]) -> list[Column]:
    """Those that any epoch may read, in the order in which the rows first come to them."""
    found: dict[Column, None] = {}
    for rows in _pieces(range(reader.length)):
        found.update(dict.fromkeys(columns_of(reader, rows, wanted)))
        if len(found) == len(reader.columns):
            break
    return list(found)


def find_blocks(reader: Reader, choose: ChooseBlocks) -> Blocks:
    if isinstance(reader, ColumnReader) and (chosen := choose(reader.row_columns(), 1)):
        return Blocks(chosen.chunk_edges())  # with no work for each row
    keys = np.empty(reader.length, np.int32 if reader.key_limit < 2**31 else np.int64)
    for rows in _pieces(range(reader.length)):
        keys[rows] = reader.block_keys(rows, choose)
    return Blocks.from_keys(keys)


def scan_rows(
    reader: Reader, wanted: Sequence[int], threads: int = 1, timeout: float = 0, batch_size: int = 1
) -> Iterator[tuple[np.ndarray, list[Rows]]]:
    """Yield rows and their gathered values, piece by piece, without cutting through a chunk.

    A ``timeout`` is meant for a batch. So pieces then start at that size, and grow while they take
    a small part of it.
    """
    most_rows = batch_size if timeout else reader.length

    def read(rows: np.ndarray) -> tuple[np.ndarray, list[Rows]]:
        nonlocal most_rows
        started = time.monotonic()
        values = reader.read(rows, wanted)
        if timeout:
            growth = min(4.0, timeout / 8 / max(1e-6, time.monotonic() - started))
            most_rows = max(batch_size, int(len(rows) * growth))
        return rows, values

    def cut(pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for rows in pieces:
            while len(rows):
                first, rows = np.split(rows, [most_rows])
                yield first

    def read_all(pieces: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, list[Rows]]]:
        if threads == 1 and not timeout:
            return map(read, pieces)
        return in_threads(read, cut(pieces), threads, timeout)

    if reader.length == 0:
        return
    kinds = [kind for index in wanted if (kind := reader.types[index])]
    if len(kinds) == len(wanted):
        pieces = _storage_pieces(reader, wanted, sum(kind.nbytes for kind in kinds))
    else:  # only reading a row tells how large one is
        (probe,) = read_all([np.zeros(1, np.int64)])
        yield probe
        row_bytes = sum(values.nbytes for values in probe[1])
        others = (rows[rows != 0] for rows in _storage_pieces(reader, wanted, row_bytes))
        pieces = filter(len, others)
    yield from read_all(pieces)


def _storage_pieces(reader: Reader, wanted: Sequence[int], row_bytes: int) -> Iterator[np.ndarray]:
    used = set(columns_in_use(reader, wanted))
    many = reader.rows_in_a_sample
    row_bytes = max([row_bytes, 64, *(column.row_bytes * many for column in used)])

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
