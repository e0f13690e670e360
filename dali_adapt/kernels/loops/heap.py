"""Finding variable-length values in HDF5's global heap.

A collection is "GCOL", a version, and its size, in 16 bytes. Each object in it has a header of 16
bytes, which starts with its index and ends with its size, and is padded to a multiple of eight.
"""

from __future__ import annotations

import numpy as np

from .codes import DONE
from .copying import first_outside
from .memory import export, helper, pointer, prefetch

_HEADER_BYTES = 16
_SIGNATURE_AND_VERSION = int.from_bytes(b"GCOL\x01", "little")


@export
def locate_objects(
    file: int,
    file_bytes: int,
    references: int,  # 16 bytes each: a length, a collection's address, and an index in it
    slots: int,  # the place of each in the dataset
    count: int,
    item_bytes: int,
    known: int,  # for each place: the header found for it, minus one that is a guess, or 0
    known_count: int,
    starts: int,
) -> int:
    """A walk through a collection is slow, so it leaves guesses for the neighbouring places.

    A guess is always a true header, so it is right if it has the collection and the index that
    are wanted. Threads may overwrite each other's entries, which costs only another walk.
    """
    refused = first_outside(slots, count, known_count)
    if refused != DONE:
        return refused
    slot, table = pointer(slots, np.int64), pointer(known, np.int64)
    for place in range(count):
        if place + 8 < count:
            prefetch(file + abs(table[slot[place + 8]]))
        reference = references + 16 * place
        size = np.int64(pointer(reference, np.uint32)[0]) * item_bytes
        collection = pointer(reference + 4, np.int64)[0]
        index = np.int64(pointer(reference + 12, np.uint32)[0])
        pointer(starts, np.int64)[place] = 0
        if size == 0:
            continue
        header = table[slot[place]]
        if header <= 0:
            end, header = _end_of(file, file_bytes, collection), -header
            inside = collection < header <= end - _HEADER_BYTES
            if not (inside and pointer(file + header, np.uint16)[0] == index):
                header = _walk(file, collection, end, index, slot[place], known, known_count)
            if not header or size > end - header - _HEADER_BYTES:
                return place
            table[slot[place]] = header
        if (
            header > file_bytes - _HEADER_BYTES - size
            or pointer(file + header, np.int64)[1] != size
        ):
            return place
        pointer(starts, np.int64)[place] = header + _HEADER_BYTES
    return DONE


@helper
def _end_of(file: int, file_bytes: int, collection: int) -> int:
    """0 where there is no such collection."""
    if not 0 < collection <= file_bytes - _HEADER_BYTES:
        return 0
    words = pointer(file + collection, np.int64)
    signed, size = words[0] & 0xFF_FFFF_FFFF == _SIGNATURE_AND_VERSION, words[1]
    return collection + size if signed and 0 < size <= file_bytes - collection else 0


@helper
def _walk(
    file: int, collection: int, end: int, wanted: int, slot: int, known: int, known_count: int
) -> int:
    """The header of the object with the wanted index, or 0."""
    table, found = pointer(known, np.int64), 0
    header = collection + _HEADER_BYTES if end else 0
    while header <= end - _HEADER_BYTES:
        index = np.int64(pointer(file + header, np.uint16)[0])
        size = pointer(file + header, np.int64)[1]
        if index == 0 or not 0 <= size <= end - header - _HEADER_BYTES:
            break  # free space, which comes last, or damage
        found = header if index == wanted else found
        neighbour = slot + index - wanted
        if 0 <= neighbour < known_count and table[neighbour] <= 0:
            table[neighbour] = -header
        header += _HEADER_BYTES + (size + 7) // 8 * 8
    return found
