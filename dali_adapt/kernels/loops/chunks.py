"""Rows from chunks: read, decode, verify and scatter."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import codes
from .copying import copy_box, copy_listed, first_box_outside, first_outside, prefetch_run
from .filters import REFUSED, undo, verified
from .memory import call, export, helper, pointer


@export
def read_chunks(
    file: int,
    file_bytes: int,
    addresses: int,  # like sizes and masks, by row of chunks and then by tile
    sizes: int,
    masks: int,
    chunk_rows: int,
    tiles: int,
    rows_per_chunk: int,
    chunk_bytes: int,
    filters: int,  # a line for each, the one that was applied last first
    filter_count: int,
    grid: int,  # for each axis, rows first: its size, a chunk's size, and the strides in both
    axes: int,  # room for as many lines, as copy_box takes them
    axis_count: int,
    item_bytes: int,
    scratch: int,  # three buffers
    room: int,
    rows: int,
    count: int,
    out: int,
    left: int,  # marks the rows that this kernel has not written
) -> int:
    refused = first_outside(rows, count, chunk_rows * rows_per_chunk)
    if refused != codes.DONE:
        return refused
    row, table = pointer(rows, np.int64), pointer(grid, np.int64)
    address, size = pointer(addresses, np.int64), pointer(sizes, np.int32)
    inflater, free = _inflater(filters, filter_count)
    if free and not inflater:
        return 0
    first = 0
    while first < count:
        number, stop = row[first] // rows_per_chunk, first + 1
        while stop < count and row[stop] // rows_per_chunk == number:
            stop += 1
        if stop < count:
            following = row[stop] // rows_per_chunk * tiles
            prefetch_run(file + address[following], np.int64(size[following]))
        for chunk in range(number * tiles, (number + 1) * tiles):
            offset, whole = _lay_out_tile(chunk - number * tiles, grid, axes, axis_count)
            whole = whole and (number + 1) * rows_per_chunk <= table[0]
            # A writer may store the chunks at the edges unfiltered, and no mask says that it did.
            in_doubt = filter_count > 0 and size[chunk] == chunk_bytes and not whole
            values = 0
            if size[chunk] > 0 and 0 <= address[chunk] <= file_bytes - size[chunk] and not in_doubt:
                stored = (
                    file + address[chunk],
                    np.int64(size[chunk]),
                    pointer(masks, np.uint8)[chunk],
                )
                buffers = (scratch, room, inflater)
                values = _decoded(stored, filters, filter_count, chunk_bytes, buffers)
            if not values:
                for place in range(first, stop):
                    pointer(left, np.uint8)[place] = 1
                break
            start = first
            while start < stop:
                end = start + 1
                while end < stop and row[end] == row[end - 1] + 1:
                    end += 1
                pointer(axes, np.int64)[0] = end - start
                source = values + (row[start] - number * rows_per_chunk) * table[2]
                copy_box(out + start * table[3] + offset, source, axes, axis_count, item_bytes)
                start = end
        first = stop
    if inflater:
        call(free, (inflater,))
    return codes.DONE


@export
def read_boxes(
    file: int,
    file_bytes: int,
    chunks: int,  # a line for each: its address, its size, its mask, and the end of its copies
    chunk_count: int,
    chunk_bytes: int,
    filters: int,
    filter_count: int,
    scratch: int,
    room: int,
    left: int,  # marks the chunks that this kernel has not copied from
    lines: int,  # from here on as in copy_boxes, each copy's source being its chunk
    count: int,
    axes: int,
    axis_count: int,
    item_bytes: int,
    out: int,
    out_bytes: int,
) -> int:
    copies = (lines, axes, axis_count, item_bytes)
    refused = first_box_outside(copies, count, chunk_bytes, out_bytes)
    if refused != codes.DONE:
        return refused
    inflater, free = _inflater(filters, filter_count)
    if free and not inflater:
        return 0
    first = 0
    for number in range(chunk_count):
        chunk = pointer(chunks + 32 * number, np.int64)
        if number + 1 < chunk_count:
            prefetch_run(file + chunk[4], chunk[5])
        values, stop = 0, max(first, min(chunk[3], count))
        if chunk[1] > 0 and 0 <= chunk[0] <= file_bytes - chunk[1]:
            stored, buffers = (file + chunk[0], chunk[1], chunk[2]), (scratch, room, inflater)
            values = _decoded(stored, filters, filter_count, chunk_bytes, buffers)
        if values:
            copy_listed(out, values, copies, first, stop, filter_count == 0)
        else:
            pointer(left, np.uint8)[number] = 1
        first = stop
    if inflater:
        call(free, (inflater,))
    return codes.DONE


@helper
def _inflater(filters: int, filter_count: int) -> tuple[Any, Any]:
    """gzip's decoder and the function that frees it, or two zeros where there is no gzip."""
    for number in range(filter_count):
        line = pointer(filters + 8 * codes.FILTER_COLUMNS * number, np.int64)
        if line[codes.NUMBER] == codes.GZIP:
            return call(line[codes.PREPARE], (0,)), line[codes.FINISH]
    return np.int64(0), np.int64(0)


@helper
def _lay_out_tile(tile: int, grid: int, axes: int, axis_count: int) -> tuple[int, bool]:
    """Fills ``axes``. Returns where the tile starts in a row, and whether all of it is in use."""
    table, box, offset, whole = pointer(grid, np.int64), pointer(axes, np.int64), 0, True
    box[1], box[2] = table[2], table[3]
    for axis in range(axis_count - 1, 0, -1):
        size, step = table[4 * axis], table[4 * axis + 1]
        tile, place = divmod(tile, (size + step - 1) // step)
        box[3 * axis] = min(step, size - place * step)
        box[3 * axis + 1], box[3 * axis + 2] = table[4 * axis + 2], table[4 * axis + 3]
        offset += place * step * table[4 * axis + 3]
        whole = whole and box[3 * axis] == step
    return offset, whole


@helper
def _decoded(stored: Any, filters: int, filter_count: int, chunk_bytes: int, buffers: Any) -> int:
    """The address of the chunk's values, or 0."""
    (data, size, skipped), (scratch, room, inflater) = stored, buffers
    for number in range(filter_count):
        line = pointer(filters + 8 * codes.FILTER_COLUMNS * number, np.int64)
        if skipped & line[codes.MASK_BIT]:
            continue
        if line[codes.NUMBER] == codes.FLETCHER32:
            size = verified(data, size)
        else:
            out = scratch + room if data == scratch else scratch
            data, size = out, undo(line, data, size, out, room, scratch + 2 * room, inflater)
        if size <= REFUSED:
            return 0
    return data if size == chunk_bytes else 0
