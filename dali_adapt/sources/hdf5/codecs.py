"""Undoing HDF5's filters. The decoders release the GIL, and none needs h5py's lock."""

from __future__ import annotations

import importlib.util
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import deflate
import numpy as np

Bytes = Any  # any contiguous buffer of single bytes

GZIP, SHUFFLE, FLETCHER32 = 1, 2, 3
LZF, BLOSC, LZ4, ZSTD = 32000, 32001, 32004, 32015
_IMAGECODECS_NAMES = {LZF: "lzf", BLOSC: "blosc", LZ4: "lz4", ZSTD: "zstd"}
_CHECKSUM_BYTES = 4
_CHECKSUM_STRIDE = 256


class Filter(NamedTuple):
    number: int
    values: tuple[int, ...]
    name: str


class Decoder:
    """Undoes one pipeline of filters, for chunks of ``chunk_bytes``."""

    def __init__(self, filters: Sequence[Filter], chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        most = chunk_bytes + _CHECKSUM_BYTES * len(filters)
        self._steps = [(1 << place, _undo(one, most)) for place, one in enumerate(filters)][::-1]

    def decode(self, data: Bytes, skipped: int) -> Bytes:
        """``skipped`` has a bit for each filter that the writer left out for this chunk."""
        for bit, undo in self._steps:
            if not skipped & bit:
                data = undo(data)
        if len(data) != self._chunk_bytes:
            raise ValueError(f"it holds {len(data):,} bytes in place of {self._chunk_bytes:,}")
        return data


def can_decode(filters: Sequence[Filter]) -> bool:
    compressors = [one.number for one in filters if one.number not in (SHUFFLE, FLETCHER32)]
    if len(compressors) > 1 or len(filters) > 8:
        return False  # the size between two compressors is unknown, and masks are kept in a byte
    if any(one.number == SHUFFLE and not (one.values and one.values[0]) for one in filters):
        return False
    return all(number == GZIP or _imagecodec(number) is not None for number in compressors)


def _undo(one: Filter, most: int) -> Callable[[Bytes], Bytes]:
    if one.number == GZIP:
        return lambda data: deflate.zlib_decompress(data, most)
    if one.number == SHUFFLE:
        return partial(unshuffle, size=one.values[0])
    if one.number == FLETCHER32:
        return verify_checksum
    decode = _imagecodec(one.number)
    if one.number == LZ4:
        return partial(_unframe_lz4, decode=decode, most=most)
    options = {"numthreads": 1} if one.number == BLOSC else {}
    return lambda data: decode(data, out=np.empty(most, np.uint8), **options)


@cache
def _imagecodec(number: int) -> Any:
    if number not in _IMAGECODECS_NAMES or importlib.util.find_spec("imagecodecs") is None:
        return None
    import imagecodecs

    name = _IMAGECODECS_NAMES[number]
    if not getattr(getattr(imagecodecs, name.upper(), None), "available", False):
        return None
    return getattr(imagecodecs, f"{name}_decode")


def _unframe_lz4(data: Bytes, decode: Any, most: int) -> np.ndarray:
    """imagecodecs reads this framing too, but fails on a short last block that was stored as is."""
    size, block_size = struct.unpack_from(">QI", data)
    if size > most or not block_size:
        raise ValueError(f"it claims to hold {size:,} bytes in blocks of {block_size:,}")
    out, at = np.empty(size, np.uint8), 12
    for start in range(0, size, block_size):
        block = out[start : start + block_size]
        (stored_size,) = struct.unpack_from(">I", data, at)
        stored = np.frombuffer(data, np.uint8, stored_size, at + 4)
        at += 4 + stored_size
        if stored_size == len(block):
            block[...] = stored
        elif len(decode(stored, out=block)) != len(block):
            raise ValueError("one of its blocks is too short")
    return out


def unshuffle(data: Bytes, size: int) -> np.ndarray:
    shuffled = np.frombuffer(data, np.uint8)
    count = len(shuffled) // size
    if size == 1 or count <= 1:
        return shuffled
    out = np.empty_like(shuffled)
    planes = shuffled[: count * size].reshape(size, count)
    elements = out[: count * size].reshape(count, size)
    if size in (2, 4, 8):
        # Widening and shifting are vectorized, and a strided copy of single bytes is not.
        words = elements.view(f"<u{size}")[:, 0]
        words[...] = planes[-1]
        for plane in planes[-2::-1]:
            words <<= 8
            words |= plane
    else:
        elements[...] = planes.T
    out[count * size :] = shuffled[count * size :]
    return out


def verify_checksum(data: Bytes) -> np.ndarray:
    """The data without its trailing Fletcher-32, which must match."""
    whole = np.frombuffer(data, np.uint8)
    body, stored = whole[:-_CHECKSUM_BYTES], whole[-_CHECKSUM_BYTES:]
    computed = _fletcher_sums(body)
    # HDF5 also accepts the byte order that its versions before 1.6.3 wrote.
    if all(computed != [int(half) % 65535 for half in stored.view(o)] for o in ("<u2", ">u2")):
        raise ValueError("its Fletcher-32 checksum does not match")
    return body


def _fletcher_sums(body: np.ndarray) -> list[int]:
    """The sum of the big-endian words and the sum of their running sums, both modulo 65535."""
    count = (len(body) + 1) // 2
    words = np.zeros(-(-count // _CHECKSUM_STRIDE) * _CHECKSUM_STRIDE, np.uint32)
    words[: len(body) // 2] = body[: len(body) // 2 * 2].view(">u2")
    if len(body) % 2:
        words[count - 1] = int(body[-1]) << 8
    grid = words.reshape(-1, _CHECKSUM_STRIDE)
    by_line = grid.sum(axis=1, dtype=np.uint32).astype(np.int64) % 65535
    by_place = grid.sum(axis=0, dtype=np.int64) % 65535
    total = int(by_line.sum())
    # Word i counts (count - i) times, and i is line * stride + place.
    lines = int(by_line @ (np.arange(len(by_line)) % 65535))
    places = int(by_place @ np.arange(_CHECKSUM_STRIDE))
    return [total % 65535, (count * total - lines * _CHECKSUM_STRIDE - places) % 65535]
