"""Rows of a sparse matrix. An entry is a column's number in 32 bits, and then its value."""

from __future__ import annotations

from typing import Any

import numpy as np

from .codes import DONE
from .copying import prefetch_run, stream
from .memory import export, fence, helper, memcpy, pointer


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
        later = min(row + 1, count - 1)
        prefetch_run(entries + start[later] * entry_bytes, size[later] * entry_bytes)
        target = scratch if scratch else out + row * row_bytes
        for at in range(row_bytes):
            pointer(target, np.uint8)[at] = 0
        entry = entries + start[row] * entry_bytes
        for _ in range(size[row]):
            column = np.int64(pointer(entry, np.uint32)[0])
            if column >= width:
                return row
            _copy_value(target + column * value_bytes, entry + 4, value_bytes)
            entry += entry_bytes
        if scratch:
            stream(out + row * row_bytes, scratch, row_bytes)
    fence()
    return DONE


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
