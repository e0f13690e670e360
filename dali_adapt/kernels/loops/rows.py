"""From stored rows to those of batches, in one pass over main memory.

A row is arranged in a scratch buffer that stays in the cache. From there it is converted a piece at
a time, and streamed to the output. Each of the three is left out where it has nothing to do.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .codes import DONE, KEEP, VALUES_IN_A_PIECE
from .converting import convert, unpack
from .copying import copy, copy_box, fill, first_outside, prefetch_run, stream, swap_bytes
from .memory import export, fence, helper, pointer

_SHORT_ROW_BYTES, _SHORT_ROWS_AHEAD = 512, 16
_BYTES_AHEAD, _PIECE_BYTES = 2048, 1024


@export
def gather_rows(
    base: int,
    base_rows: int,
    row_stride: int,
    rows: int,  # 0 for all, in their order
    count: int,
    axes: int,  # as copy_box takes them; none where a row is contiguous
    axis_count: int,
    item_bytes: int,
    swap: int,  # the bytes of a number, where their order is to be reversed
    windows: int,  # 0, or a line for each row, as _copy_window takes it
    height: int,
    width: int,
    filler: int,
    kind: int,
    how: int,
    means: int,
    scales: int,
    period: int,
    run: int,
    scratch: int,  # 0 where rows need no arranging, or are arranged in their final place
    tile_rows: int,  # how many it holds
    staging: int,  # 0, or room for a piece and a cache line; the output is streamed from there
    row_items: int,
    out_item_bytes: int,
    out: int,
    out_stride: int,
    packings: int,  # 0, or a line for each row, as unpack takes it; a tile is then one row
    unpacked_kind: int,
    unpacked: int,  # room for a piece
    frames: int,  # how many packed rows make one sample of the statistics
) -> int:
    refused = first_outside(rows, count if rows else 0, base_rows)
    if refused != DONE:
        return refused
    numbers, row_bytes = pointer(rows, np.int64), row_items * item_bytes
    ahead = _SHORT_ROWS_AHEAD if row_bytes <= _SHORT_ROW_BYTES else 2
    staging += -staging % 64
    piece_values = max(1, min(VALUES_IN_A_PIECE, _PIECE_BYTES // max(item_bytes, 1)))
    in_pieces = how != KEEP or staging != 0
    follows_rows = in_pieces and not scratch and row_bytes >= _BYTES_AHEAD
    for first in range(0, count, tile_rows):
        taken, tile, following = min(tile_rows, count - first), scratch, 0
        for place in range(first, first + taken):
            later = min(place + (1 if follows_rows else ahead), count - 1)
            following = base + (numbers[later] if rows else later) * row_stride
            if not follows_rows:
                prefetch_run(following, row_bytes)
            source = base + (numbers[place] if rows else place) * row_stride
            target = scratch + (place - first) * row_bytes if scratch else out + place * out_stride
            if in_pieces and not scratch:
                tile = source
            elif windows:
                image = (source, height, width, item_bytes)
                _copy_window(target, image, axes, axis_count, windows + 32 * place, filler)
            elif axis_count:
                copy_box(target, source, axes, axis_count, item_bytes)
            else:
                copy(target, source, row_bytes)
            if swap:
                swap_bytes(target, row_bytes, swap)
        for done in range(0, taken * row_items if in_pieces else 0, piece_values):
            values, piece = (
                min(piece_values, taken * row_items - done),
                tile + done * item_bytes,
            )
            target = out + first * out_stride + done * out_item_bytes
            if follows_rows:
                # The processor's own prefetching stops at each page, and starts slowly.
                start, size = done * item_bytes + _BYTES_AHEAD, values * item_bytes
                own = max(0, min(size, row_bytes - start))
                prefetch_run(tile + start, own)
                prefetch_run(following + start + own - row_bytes, size - own)
            own_kind, at = kind, done
            if packings:
                unpack(kind, piece, values, packings + 32 * first, unpacked_kind, unpacked)
                own_kind, piece, at = unpacked_kind, unpacked, first % frames * row_items + done
            if how != KEEP:
                statistics = (means, scales, period, run, at)
                convert(own_kind, how, piece, values, staging if staging else target, statistics)
                piece = staging
            if staging:
                stream(target, piece, values * out_item_bytes)
    fence()
    return DONE


@helper
def _copy_window(
    target: int, image: Any, axes: int, axis_count: int, window: int, filler: int
) -> None:
    """A crop of the last two axes, which may be flipped and may reach past the image.

    ``window`` has, for each of the two, the pixel that comes first and a step of 1 or -1. The table
    of axes is changed on the way, and put back.
    """
    source, height, width, item_bytes = image
    table, down, across = pointer(axes, np.int64), 3 * axis_count - 6, 3 * axis_count - 3
    kept = (table[down], table[down + 1], table[across], table[across + 1])
    size, to, whole = table[0] * table[2], target, True
    for at, limit, own in ((down, height, window), (across, width, window + 16)):
        first, step = pointer(own, np.int64)[0], 1 if pointer(own, np.int64)[1] > 0 else -1
        before = max(0, -first if step > 0 else first - (limit - 1))
        inside = max(0, min(table[at], limit - first if step > 0 else first + 1) - before)
        whole = whole and inside == table[at]
        source += (first + step * before) * table[at + 1]
        to += before * table[at + 2]
        table[at], table[at + 1] = inside, step * table[at + 1]
    if not whole:
        fill(target, size, filler, item_bytes)
    copy_box(to, source, axes, axis_count, item_bytes)
    table[down], table[down + 1], table[across], table[across + 1] = kept


@export
def pad_rows(
    values: int,
    value_count: int,
    item_bytes: int,
    starts: int,
    sizes: int,
    widths: int,  # like starts and sizes, in values, and one for each row
    count: int,
    kind: int,
    how: int,
    filler: int,
    out_item_bytes: int,
    out: int,
    room: int,
) -> int:
    start, size = pointer(starts, np.int64), pointer(sizes, np.int64)
    width, unused = pointer(widths, np.int64), np.int64(0)
    for place in range(count):
        fits = 0 <= size[place] <= width[place] <= room
        if not (fits and 0 <= start[place] <= value_count - size[place]):
            return place
        room -= width[place]
    for place in range(count):
        if place + 4 < count:
            prefetch_run(values + start[place + 4] * item_bytes, size[place + 4] * item_bytes)
        source, used = values + start[place] * item_bytes, size[place] * out_item_bytes
        if how == KEEP:
            copy(out, source, used)
        else:
            convert(kind, how, source, size[place], out, (unused, unused, unused, unused, unused))
        fill(out + used, width[place] * out_item_bytes - used, filler, out_item_bytes)
        out += width[place] * out_item_bytes
    return DONE
