"""Rows of a sparse matrix. An entry is a column's number in 32 bits, and then its value."""

from __future__ import annotations

from typing import Any

import numpy as np

from .codes import DONE
from .copying import first_outside, prefetch_run, stream
from .memory import export, fence, helper, memcpy, pointer

_PIECE_BYTES, _FETCHED_BYTES = 2048, 256
_LINE_BYTES = 6 * 8


@export
def collect_entries(
    indices: int,
    index_bytes: int,  # 4 or 8
    values: int,
    value_bytes: int,
    stored_count: int,
    starts: int,
    sizes: int,
    count: int,
    width: int,
    places: int,  # 0, or for each column its place in a row, which is -1 if it is left out
    seen: int,  # a zero of 64 bits for each column
    out: int,
    room: int,
    kept: int,  # gets the number of each row's entries
) -> int:
    """Refuses a row that has an index out of range, or has one twice."""
    start, size = pointer(starts, np.int64), pointer(sizes, np.int64)
    for row in range(count):
        if not (0 <= size[row] <= room and 0 <= start[row] <= stored_count - size[row]):
            return row
        room -= size[row]
    for row in range(count):
        later = min(row + 1, count - 1)
        prefetch_run(indices + start[later] * index_bytes, size[later] * index_bytes)
        prefetch_run(values + start[later] * value_bytes, size[later] * value_bytes)
        first, own = indices + start[row] * index_bytes, values + start[row] * value_bytes
        rest = (own, value_bytes, size[row], width, places, seen, row + 1, out)
        if index_bytes == 4:
            written = _collect_row(pointer(first, np.uint32), *rest)
        else:
            written = _collect_row(pointer(first, np.uint64), *rest)
        if written < 0:
            return row
        pointer(kept, np.int64)[row] = written
        out += written * (4 + value_bytes)
    return DONE


@helper
def _collect_row(
    columns: Any,
    values: int,
    value_bytes: int,
    size: int,
    width: int,
    places: int,
    seen: int,
    mark: int,
    out: int,
) -> int:
    if not size:
        return 0
    falls = 0
    for at in range(size - 1):
        falls += columns[at] >= columns[at + 1]
    for at in range(0 if falls else size - 1, size):
        column = np.int64(columns[at])
        if not 0 <= column < width or pointer(seen, np.int64)[column] == mark:
            return -1
        pointer(seen, np.int64)[column] = mark
    if value_bytes == 4 and not places:
        both, bits = pointer(out, np.uint64), pointer(values, np.uint32)
        for at in range(size):
            both[at] = np.uint64(columns[at]) | np.uint64(bits[at]) << np.uint64(32)
        return size
    written = 0
    for at in range(size):
        place = np.int64(min(np.uint64(columns[at]), np.uint64(width - 1)))
        place = np.int64(pointer(places, np.int32)[place]) if places else place
        entry = out + written * (4 + value_bytes)
        pointer(entry, np.int32)[0] = place
        _copy_value(entry + 4, values + at * value_bytes, value_bytes)
        written += place >= 0
    return written


@export
def spread_entries(
    entries: int,
    entry_count: int,
    value_bytes: int,
    starts: int,
    sizes: int,
    count: int,
    width: int,
    scratch: int,  # 0, or a row of zeros, from which the output is streamed
    out: int,
) -> int:
    """Dense rows. No row may have a column twice."""
    start, size = pointer(starts, np.int64), pointer(sizes, np.int64)
    entry_bytes, row_bytes = 4 + value_bytes, width * value_bytes
    for row in range(count):
        if not (size[row] >= 0 and 0 <= start[row] <= entry_count - size[row]):
            return row
    for row in range(count):
        target = scratch if scratch else _zeroed(out + row * row_bytes, row_bytes)
        entry = entries + start[row] * entry_bytes
        for _ in range(size[row]):
            column = np.int64(pointer(entry, np.uint32)[0])
            if column >= width:
                return row
            _copy_value(target + column * value_bytes, entry + 4, value_bytes)
            entry += entry_bytes
        if scratch:
            later = min(row + 1, count - 1)
            first, half = entries + start[later] * entry_bytes, size[later] * entry_bytes // 2
            _flush(out + row * row_bytes, scratch, row_bytes, (first, half, first + half, half))
    fence()
    return DONE


@export
def spread_stored(
    matrices: int,  # for each, the lines that _locate takes of its indptr, indices and values
    matrix_count: int,
    owners: int,  # each row's matrix
    rows: int,  # and its number there
    count: int,
    width: int,
    places: int,  # as collect_entries takes them
    out_width: int,
    value_bytes: int,
    scratch: int,  # as spread_entries takes it
    out: int,
    total: int,  # gets the number of entries that were read
) -> int:
    """Dense rows, straight from the matrices. Refuses the rows that collect_entries does."""
    owner, number = pointer(owners, np.int64), pointer(rows, np.int64)
    row_bytes, refused = out_width * value_bytes, first_outside(owners, count, matrix_count)
    for row in range(count if refused == DONE else 0):
        indptr = matrices + owner[row] * 3 * _LINE_BYTES
        indices, values = indptr + _LINE_BYTES, indptr + 2 * _LINE_BYTES
        at, left = _extent(indptr, number[row])
        if left < 0 or pointer(values, np.int64)[0] != value_bytes:
            return row
        pointer(total, np.int64)[0] += left
        target = scratch if scratch else _zeroed(out + row * row_bytes, row_bytes)
        while left:
            first, taken = _locate(indices, at, left)
            own, taken = _locate(values, at, taken)
            rest = (own, value_bytes, taken, width, places, target)
            if pointer(indices, np.int64)[0] == 4:
                fits = _scatter(pointer(first, np.uint32), *rest)
            else:
                fits = _scatter(pointer(first, np.uint64), *rest)
            if not (taken and fits):
                return row
            at, left = at + taken, left - taken
        later = min(row + 1, count - 1)
        indptr = matrices + owner[later] * 3 * _LINE_BYTES
        at, left = _extent(indptr, number[later])
        first, taken = _locate(indptr + _LINE_BYTES, at, left)
        own, taken = _locate(indptr + 2 * _LINE_BYTES, at, taken)
        index_bytes = taken * pointer(indptr + _LINE_BYTES, np.int64)[0]
        if scratch:
            coming = (first, index_bytes, own, taken * value_bytes)
            _flush(out + row * row_bytes, scratch, row_bytes, coming)
        else:
            prefetch_run(first, index_bytes)
            prefetch_run(own, taken * value_bytes)
    fence()
    return refused


@helper
def _extent(indptr: int, row: int) -> tuple[int, int]:
    """A row's first entry, and how many it has. That is negative if the indptr is broken."""
    at, taken = _locate(indptr, row, 2)
    if taken < 2:
        return 0, -1
    if pointer(indptr, np.int64)[0] == 4:
        start, stop = np.int64(pointer(at, np.int32)[0]), np.int64(pointer(at, np.int32)[1])
    else:
        start, stop = pointer(at, np.int64)[0], pointer(at, np.int64)[1]
    return start, stop - start if 0 <= start <= stop else -1


@helper
def _locate(array: int, at: int, most: int) -> tuple[int, int]:
    """The address of an item, and how many lie there in a row. None do, if it is out of bounds.

    ``array`` has the bytes of an item, the address and size of the memory that holds them all, the
    number of runs there, and the addresses of each run's first item and of its offset.
    """
    line = pointer(array, np.int64)
    item_bytes, memory, memory_bytes, runs = line[0], line[1], line[2], line[3]
    firsts, offsets = pointer(line[4], np.int64), pointer(line[5], np.int64)
    low, high = 0, runs
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if firsts[middle] <= at else (low, middle)
    if not (0 <= at - firsts[low] <= memory_bytes and 0 <= most <= memory_bytes):
        return memory, 0
    offset = offsets[low] + (at - firsts[low]) * item_bytes
    most = min(most, firsts[high] - at) if high < runs else most
    return memory + offset, most if 0 <= offset <= memory_bytes - most * item_bytes else 0


@helper
def _scatter(
    columns: Any, values: int, value_bytes: int, size: int, width: int, places: int, target: int
) -> bool:
    if value_bytes == 4:
        return _scatter_as(
            columns, pointer(values, np.uint32), size, width, places, pointer(target, np.uint32)
        )
    if value_bytes == 8:
        return _scatter_as(
            columns, pointer(values, np.uint64), size, width, places, pointer(target, np.uint64)
        )
    if value_bytes == 2:
        return _scatter_as(
            columns, pointer(values, np.uint16), size, width, places, pointer(target, np.uint16)
        )
    return value_bytes == 1 and _scatter_as(
        columns, pointer(values, np.uint8), size, width, places, pointer(target, np.uint8)
    )


@helper
def _scatter_as(columns: Any, values: Any, size: int, width: int, places: int, row: Any) -> bool:
    for at in range(size):
        place = np.int64(columns[at])
        if not 0 <= place < width:
            return False
        place = np.int64(pointer(places, np.int32)[place]) if places else place
        if place >= 0:
            if row[place]:  # an earlier value, to which this one has to be added
                return False
            row[place] = values[at]
    return True


@helper
def _flush(target: int, scratch: int, size: int, coming: Any) -> None:
    """Streams a row out, and leaves zeros. The two runs that are ``coming`` are fetched meanwhile,
    since the stores leave time for that."""
    first, first_bytes, second, second_bytes = coming
    done = fetched = 0
    while done < size:
        piece = min(size - done, _PIECE_BYTES - (target + done) % _PIECE_BYTES)
        stream(target + done, scratch + done, piece)
        _zeroed(scratch + done, piece)
        prefetch_run(first + fetched, min(_FETCHED_BYTES, first_bytes - fetched))
        prefetch_run(second + fetched, min(_FETCHED_BYTES, second_bytes - fetched))
        done, fetched = done + piece, fetched + _FETCHED_BYTES


@helper
def _zeroed(target: int, size: int) -> int:
    for at in range(size):
        pointer(target, np.uint8)[at] = 0
    return target


@helper
def _copy_value(target: int, source: int, size: int) -> None:
    if size == 4:
        memcpy(target, source, 4)
    elif size == 8:
        memcpy(target, source, 8)
    elif size == 2:
        memcpy(target, source, 2)
    else:
        memcpy(target, source, size)
