"""Where the values of HDF5's global heap lie. ``loops/heap.py`` explains the format and the table.

The Python form does the same, and not h5py, whose own walk never ends in some damaged heaps.
"""

from __future__ import annotations

import struct

import numpy as np

from .library import compiled
from .loops.codes import DONE

REFERENCE = np.dtype([("length", "<u4"), ("collection", "<i8"), ("index", "<u4")])
SMALLEST_COLLECTION_BYTES = 4096

_COLLECTION, _OBJECT = struct.Struct("<5s3xq"), struct.Struct("<H6xq")
_HEADER_BYTES = 16


def locate_objects(
    heap: np.ndarray,
    references: np.ndarray,
    slots: np.ndarray,
    item_bytes: int,
    known: np.ndarray,
    starts: np.ndarray,
) -> int:
    """Fills ``starts``. Returns DONE, or the place of the first reference that leads nowhere."""
    if (library := compiled()) is not None:
        given = (heap, len(heap), references, slots, len(slots), item_bytes, known, len(known))
        work = len(slots) * SMALLEST_COLLECTION_BYTES
        return library.attempt("locate_objects", work, *given, starts)
    data, table = heap.data, known.data
    each = zip(references.ravel().tolist(), slots.tolist(), strict=True)
    for place, ((length, collection, index), slot) in enumerate(each):
        starts[place] = 0
        if not length:
            continue
        header, end = abs(table[slot]), _end_of(data, collection)
        inside = collection < header <= end - _HEADER_BYTES
        if not (inside and _OBJECT.unpack_from(data, header)[0] == index):
            header = _walk(data, collection, end, index, slot, table)
        size = length * item_bytes
        if (
            not 0 < header <= end - _HEADER_BYTES - size
            or _OBJECT.unpack_from(data, header)[1] != size
        ):
            return place
        table[slot], starts[place] = header, header + _HEADER_BYTES
    return DONE


def _end_of(data: memoryview, collection: int) -> int:
    if not 0 < collection <= len(data) - _HEADER_BYTES:
        return 0
    sign, size = _COLLECTION.unpack_from(data, collection)
    return (
        int(collection + size) if sign == b"GCOL\x01" and 0 < size <= len(data) - collection else 0
    )


def _walk(
    data: memoryview, collection: int, end: int, wanted: int, slot: int, table: memoryview
) -> int:
    header, found = collection + _HEADER_BYTES, 0
    while end and header <= end - _HEADER_BYTES:
        index, size = _OBJECT.unpack_from(data, header)
        if index == 0 or not 0 <= size <= end - header - _HEADER_BYTES:
            break
        found = header if index == wanted else found
        if 0 <= (neighbour := slot + index - wanted) < len(table) and table[neighbour] <= 0:
            table[neighbour] = -header
        header += _HEADER_BYTES + (size + 7) // 8 * 8
    return found
