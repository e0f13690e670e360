"""Undoing HDF5's filters. Each returns the size of its result, or a negative number.

Whatever comes from the file is checked against the sizes of the buffers before it is used.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from . import codes
from .copying import copy
from .memory import byte_swapped, call, helper, pointer

REFUSED = -1
_FRAME_HEADER_BYTES = 12
_WORDS_BETWEEN_REDUCTIONS = 1 << 20
_BLOSC_HEADER_BYTES = 16


@helper
def undo(line: Any, data: int, size: int, out: int, room: int, spare: int, inflater: int) -> int:
    """``spare`` is another buffer of ``room`` bytes, and eight at least."""
    number, decode, word = line[codes.NUMBER], line[codes.DECODE], pointer(spare, np.int64)
    if number == codes.GZIP:
        failed = np.int32(call(decode, (inflater, data, size, out, room, spare)))
        return REFUSED if failed else word[0]
    if number == codes.SHUFFLE:
        return _unshuffle(data, size, out, line[codes.ITEM_BYTES]) if size <= room else REFUSED
    if number == codes.ZSTD:
        return call(decode, (out, room, data, size))
    if number == codes.LZF:
        return np.int32(call(decode, (data, size, out, room))) or REFUSED
    if number == codes.BLOSC:
        if size < _BLOSC_HEADER_BYTES or np.int32(call(line[codes.PREPARE], (data, size, spare))):
            return REFUSED
        return np.int32(call(decode, (data, out, room, 1)))
    if number == codes.LZ4:
        return _unframe(decode, data, size, out, room, 0, False)
    return _unbitshuffle(line, data, size, out, room, spare)


@helper
def verified(data: int, size: int) -> int:
    """The size without the Fletcher-32 at the end, where that matches."""
    if size < 4:
        return REFUSED
    size -= 4
    words, total, running = pointer(data, np.uint16), 0, 0
    for first in range(0, size // 2, _WORDS_BETWEEN_REDUCTIONS):
        stop = min(first + _WORDS_BETWEEN_REDUCTIONS, size // 2)
        running += total * (stop - first)
        for at in range(first, stop):
            word = np.int64(byte_swapped(words[at]))
            total += word
            running += word * (stop - at)
        total, running = total % 65535, running % 65535
    if size % 2:
        total = (total + (np.int64(pointer(data, np.uint8)[size - 1]) << 8)) % 65535
        running = (running + total) % 65535
    stored = pointer(data + size, np.uint16)
    matches = np.int64(stored[0]) % 65535 == total and np.int64(stored[1]) % 65535 == running
    return size if matches else REFUSED


@helper
def _unshuffle(data: int, size: int, out: int, item_bytes: int) -> int:
    count, planes = size // item_bytes, pointer(data, np.uint8)
    if item_bytes == 2:
        _interleave(planes, count, pointer(out, np.uint16), 2)
    elif item_bytes == 4:
        _interleave(planes, count, pointer(out, np.uint32), 4)
    elif item_bytes == 8:
        _interleave(planes, count, pointer(out, np.uint64), 8)
    elif item_bytes == 1:
        copy(out, data, size)
    else:
        for place in range(count):
            for plane in range(item_bytes):
                pointer(out, np.uint8)[place * item_bytes + plane] = planes[plane * count + place]
    copy(out + count * item_bytes, data + count * item_bytes, size % item_bytes)
    return size


@helper
def _interleave(planes: Any, count: int, words: Any, item_bytes: int) -> None:
    for place in range(count):
        word = 0
        for plane in range(item_bytes):
            word |= np.int64(planes[plane * count + place]) << (8 * plane)
        words[place] = word


@helper
def _unbitshuffle(line: Any, data: int, size: int, out: int, room: int, spare: int) -> int:
    item_bytes, block_items = line[codes.ITEM_BYTES], line[codes.BLOCK_ITEMS]
    if line[codes.COMPRESSOR] != codes.BITSHUFFLE_ALONE:
        is_zstd, framed = line[codes.COMPRESSOR] == codes.BITSHUFFLE_ZSTD, data
        data, size = (
            spare,
            _unframe(line[codes.DECODE], data, size, spare, room, item_bytes, is_zstd),
        )
        block_items = _big_endian(framed + 8) // item_bytes if size >= 0 else 0
    if not 0 <= size <= room or size % item_bytes or block_items % 8 or block_items > 1 << 31:
        return REFUSED
    return call(line[codes.FINISH], (data, out, size // item_bytes, item_bytes, block_items))


@helper
def _unframe(
    decode: int, data: int, size: int, out: int, room: int, item_bytes: int, is_zstd: bool
) -> int:
    """The blocks of LZ4's filter or, given ``item_bytes``, those of bitshuffle.

    LZ4's filter stores a block that does not shrink as it is. Bitshuffle's blocks hold multiples
    of eight items, and it stores the few after them as they are.
    """
    if size < _FRAME_HEADER_BYTES or _big_endian(data):
        return REFUSED
    total, block, unit = _big_endian(data + 4), _big_endian(data + 8), max(1, 8 * item_bytes)
    if total > room or block == 0 or block % unit:
        return REFUSED
    at, in_blocks = _FRAME_HEADER_BYTES, total - total % unit
    for start in range(0, in_blocks, block):
        stored = _big_endian(data + at) if at + 4 <= size else size
        at, wanted = at + 4, min(block, in_blocks - start)
        if stored > size - at:
            return REFUSED
        if stored == wanted and not item_bytes:
            copy(out + start, data + at, stored)
        elif is_zstd:
            if call(decode, (out + start, wanted, data + at, stored)) != wanted:
                return REFUSED
        elif np.int32(call(decode, (data + at, out + start, stored, wanted))) != wanted:
            return REFUSED
        at += stored
    if total - in_blocks > size - at:
        return REFUSED
    copy(out + in_blocks, data + at, total - in_blocks)
    return total


@helper
def _big_endian(address: int) -> int:
    return np.int64(byte_swapped(pointer(address, np.uint32)[0]))
