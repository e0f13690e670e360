"""Moving values, whatever they mean."""

from __future__ import annotations

from typing import Any

import numpy as np

from .codes import DONE
from .memory import byte_swapped, export, helper, memcpy, pointer, prefetch, stream_line

_BYTES_WORTH_MEMCPY = 128
_MOST_PREFETCHED_BYTES = 4096
_CACHE_LINE_BYTES = 64
_LINES_AHEAD = 8


@helper
def copy(target: int, source: int, size: int) -> None:
    """Short runs go as two copies of a fixed size, which may overlap, and need no call."""
    if size > _BYTES_WORTH_MEMCPY:
        memcpy(target, source, size)
    elif size >= 64:
        _copy_ends(target, source, size, 64)
    elif size >= 32:
        _copy_ends(target, source, size, 32)
    elif size >= 16:
        _copy_ends(target, source, size, 16)
    elif size >= 8:
        _copy_ends(target, source, size, 8)
    elif size >= 4:
        _copy_ends(target, source, size, 4)
    elif size >= 2:
        _copy_ends(target, source, size, 2)
    elif size == 1:
        memcpy(target, source, 1)


@helper
def _copy_ends(target: int, source: int, size: int, part: int) -> None:
    memcpy(target, source, part)
    memcpy(target + size - part, source + size - part, part)


@helper
def stream(target: int, source: int, size: int) -> None:
    """A copy that neither reads the target first, nor pushes anything out of the cache."""
    head = min(size, -target % _CACHE_LINE_BYTES)
    lines = (size - head) // _CACHE_LINE_BYTES
    copy(target, source, head)
    target, source, size = target + head, source + head, size - head
    for _ in range(lines):
        stream_line(target, source)
        target, source = target + _CACHE_LINE_BYTES, source + _CACHE_LINE_BYTES
    copy(target, source, size % _CACHE_LINE_BYTES)


@helper
def prefetch_run(start: int, size: int) -> None:
    stop = start + min(size, _MOST_PREFETCHED_BYTES)
    start -= start % _CACHE_LINE_BYTES if size > 0 else 0
    while start < stop:
        prefetch(start)
        start += _CACHE_LINE_BYTES


@helper
def copy_box(target: int, source: int, axes: int, axis_count: int, item_bytes: int) -> None:
    """``axes`` has two or more lines of a size, the source's stride and the target's stride."""
    _copy_box(target, source, axes, axis_count, item_bytes, 0)


@helper
def _copy_box(
    target: int, source: int, axes: int, axis_count: int, item_bytes: int, ahead: int
) -> None:
    """With each line, it fetches the one that lies so many bytes ``ahead``."""
    table, last = pointer(axes, np.int64), 3 * (axis_count - 1)
    planes = 1
    for axis in range(axis_count - 2):
        planes *= table[3 * axis]
    lines, line_from, line_to = table[last - 3], table[last - 2], table[last - 1]
    count, step_from, step_to = table[last], table[last + 1], table[last + 2]
    for plane in range(planes):
        to, start, rest = target, source, plane
        for axis in range(axis_count - 3, -1, -1):
            rest, place = divmod(rest, table[3 * axis])
            start += place * table[3 * axis + 1]
            to += place * table[3 * axis + 2]
        for _ in range(lines):
            if ahead:
                prefetch_run(start + ahead, count * step_from)
            if step_from == item_bytes and step_to == item_bytes:
                copy(to, start, count * item_bytes)
            elif step_from == -1 and step_to == 1 and count >= 8:
                _copy_bytes_backwards(to, start, count)
            else:
                _copy_strided(to, start, count, step_to, step_from, item_bytes)
            to += line_to
            start += line_from


@export
def copy_boxes(
    source: int,
    source_bytes: int,
    lines: int,  # like axes, as in kernels.boxes.Copies
    count: int,
    axes: int,
    axis_count: int,
    item_bytes: int,
    out: int,
    out_bytes: int,
) -> int:
    copies = (lines, axes, axis_count, item_bytes)
    refused = first_box_outside(copies, count, source_bytes, out_bytes)
    if refused == DONE:
        copy_listed(out, source, copies, 0, count, True)
    return refused


@helper
def first_box_outside(copies: Any, count: int, source_bytes: int, out_bytes: int) -> int:
    lines, axes, axis_count, item_bytes = copies
    table = pointer(axes, np.int64)
    for place in range(count):
        line = pointer(lines + 8 * (2 + axis_count) * place, np.int64)
        source_end, out_end = line[0] + item_bytes, line[1] + item_bytes
        for axis in range(axis_count):
            if min(line[2 + axis] - 1, table[3 * axis + 1], table[3 * axis + 2]) < 0:
                return place
            source_end += (line[2 + axis] - 1) * table[3 * axis + 1]
            out_end += (line[2 + axis] - 1) * table[3 * axis + 2]
        if min(line[0], line[1]) < 0 or source_end > source_bytes or out_end > out_bytes:
            return place
    return DONE


@helper
def copy_listed(out: int, source: int, copies: Any, first: int, stop: int, is_far: bool) -> None:
    """A processor foresees no lines that lie apart, so those of a source that ``is_far`` from its
    cache are fetched a plane, or some lines, ahead."""
    lines, axes, axis_count, item_bytes = copies
    table, last, ahead = pointer(axes, np.int64), 3 * (axis_count - 1), 0
    if is_far and table[last + 1] <= _CACHE_LINE_BYTES:
        ahead = table[last - 5] if axis_count > 2 else _LINES_AHEAD * table[last - 2]
    for place in range(first, stop):
        line = pointer(lines + 8 * (2 + axis_count) * place, np.int64)
        for axis in range(axis_count):
            table[3 * axis] = line[2 + axis]
        _copy_box(out + line[1], source + line[0], axes, axis_count, item_bytes, ahead)


@helper
def _copy_bytes_backwards(target: int, source: int, count: int) -> None:
    for done in range(0, count, 8):
        at = min(done, count - 8)
        pointer(target + at, np.uint64)[0] = byte_swapped(pointer(source - at - 7, np.uint64)[0])


@helper
def _copy_strided(to: int, start: int, count: int, step_to: int, step_from: int, size: int) -> None:
    if size == 1:
        _copy_items(to, start, count, step_to, step_from, 1)
    elif size == 2:
        _copy_items(to, start, count, step_to, step_from, 2)
    elif size == 4:
        _copy_items(to, start, count, step_to, step_from, 4)
    elif size == 8:
        _copy_items(to, start, count, step_to, step_from, 8)
    else:
        _copy_items(to, start, count, step_to, step_from, size)


@helper
def _copy_items(to: int, start: int, count: int, step_to: int, step_from: int, size: int) -> None:
    for place in range(count):
        memcpy(to + place * step_to, start + place * step_from, size)


@helper
def swap_bytes(start: int, size: int, item_bytes: int) -> None:
    if item_bytes == 2:
        _swap_each(pointer(start, np.uint16), size // 2)
    elif item_bytes == 4:
        _swap_each(pointer(start, np.uint32), size // 4)
    elif item_bytes == 8:
        _swap_each(pointer(start, np.uint64), size // 8)


@helper
def _swap_each(values: Any, count: int) -> None:
    for place in range(count):
        values[place] = byte_swapped(values[place])


@helper
def fill(target: int, size: int, filler: int, item_bytes: int) -> None:
    """With the item at ``filler``, which has 1, 2, 4 or 8 bytes."""
    word = np.uint64(0)
    for at in range(8):
        word |= np.uint64(pointer(filler, np.uint8)[at & (item_bytes - 1)]) << np.uint64(8 * at)
    words = pointer(target, np.uint64)
    for place in range(size // 8):
        words[place] = word
    for at in range(size - size % 8, size):
        pointer(target, np.uint8)[at] = word >> np.uint64(8 * (at % 8))


@helper
def first_outside(numbers: int, count: int, limit: int) -> int:
    """The place of the first number that is not from 0 up to ``limit``."""
    each, highest = pointer(numbers, np.uint64), np.uint64(0)
    for place in range(count):
        highest = max(highest, each[place])
    for place in range(count if highest >= np.uint64(limit) else 0):
        if each[place] >= np.uint64(limit):
            return place
    return DONE


@export
def join_runs(
    source: int,
    source_bytes: int,
    starts: int,
    sizes: int,
    count: int,
    gap: int,
    out: int,
    room: int,
) -> int:
    """Runs of bytes, end to end, with ``gap`` bytes left as they are after each."""
    start, size = pointer(starts, np.int64), pointer(sizes, np.int64)
    for place in range(count):
        if not (0 <= size[place] <= room - gap and 0 <= start[place] <= source_bytes - size[place]):
            return place
        room -= size[place] + gap
    for place in range(count):
        if place + 4 < count:
            prefetch_run(source + start[place + 4], size[place + 4])
        copy(out, source + start[place], size[place])
        out += size[place] + gap
    return DONE
