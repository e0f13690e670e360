"""Undoing HDF5's filters. The decoders release the GIL, and none needs h5py's lock."""

from __future__ import annotations

import ctypes
import importlib.util
import struct
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import deflate
import numpy as np

from ...kernels.loops import codes
from ...kernels.loops.codes import BITSHUFFLE, BLOSC, FLETCHER32, GZIP, LZ4, LZF, SHUFFLE, ZSTD

Bytes = Any  # any contiguous buffer of single bytes

_IMAGECODECS_NAMES = {
    LZF: "lzf",
    BLOSC: "blosc",
    LZ4: "lz4",
    ZSTD: "zstd",
    BITSHUFFLE: "bitshuffle",
}
_WITHIN_BITSHUFFLE = {
    codes.BITSHUFFLE_ALONE: None,
    codes.BITSHUFFLE_LZ4: LZ4,
    codes.BITSHUFFLE_ZSTD: ZSTD,
}
# What kernels call: the extension that brings it, and the column of a filter's line that it fills.
_C_FUNCTIONS = {
    GZIP: (
        "deflate._deflate" if hasattr(deflate, "_deflate") else "deflate",  # 0.7 is no package
        {
            codes.DECODE: "libdeflate_zlib_decompress",
            codes.PREPARE: "libdeflate_alloc_decompressor",
            codes.FINISH: "libdeflate_free_decompressor",
        },
    ),
    LZF: ("imagecodecs._lzf", {codes.DECODE: "lzf_decompress"}),
    LZ4: ("imagecodecs._lz4", {codes.DECODE: "LZ4_decompress_safe"}),
    ZSTD: ("imagecodecs._zstd", {codes.DECODE: "ZSTD_decompress"}),
    BLOSC: (
        "imagecodecs._blosc",
        {codes.DECODE: "blosc_decompress_ctx", codes.PREPARE: "blosc_cbuffer_validate"},
    ),
    BITSHUFFLE: ("imagecodecs._bitshuffle", {codes.FINISH: "bshuf_bitunshuffle"}),
}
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
        self.most_bytes = max(8, chunk_bytes + _CHECKSUM_BYTES * len(filters))  # between two steps
        self._filters = [(1 << place, one) for place, one in enumerate(filters)][::-1]
        self._steps = [(bit, _undo(one, self.most_bytes)) for bit, one in self._filters]

    def decode(self, data: Bytes, skipped: int) -> Bytes:
        """``skipped`` has a bit for each filter that the writer left out for this chunk."""
        for bit, undo in self._steps:
            if not skipped & bit:
                data = undo(data)
        if len(data) != self._chunk_bytes:
            raise ValueError(f"it holds {len(data):,} bytes in place of {self._chunk_bytes:,}")
        return data

    @cached_property
    def for_kernel(self) -> np.ndarray | None:
        """A line for each step. None where a library does not export its C functions."""
        lines = np.zeros((len(self._filters), codes.FILTER_COLUMNS), np.int64)
        for line, (bit, one) in zip(lines, self._filters, strict=True):
            line[codes.NUMBER], line[codes.MASK_BIT] = one.number, bit
            if one.number == SHUFFLE:
                line[codes.ITEM_BYTES] = one.values[0]
            if one.number == BITSHUFFLE:
                line[codes.ITEM_BYTES : codes.COMPRESSOR + 1] = _bitshuffle_settings(one)
            for number in _codecs_of(one):
                if (functions := _c_functions(number)) is None:
                    return None
                line[list(functions)] = list(functions.values())
        return lines


def can_decode(filters: Sequence[Filter]) -> bool:
    compressors = [one for one in filters if one.number not in (SHUFFLE, FLETCHER32)]
    if len(compressors) > 1 or len(filters) > 8:
        return False  # the size between two compressors is unknown, and masks are kept in a byte
    if any(one.number == SHUFFLE and not (one.values and one.values[0]) for one in filters):
        return False
    for one in (one for one in filters if one.number == BITSHUFFLE):
        item_bytes, _, compressor = _bitshuffle_settings(one)
        if not 0 < item_bytes < 1 << 20 or compressor not in _WITHIN_BITSHUFFLE:
            return False
    codecs = [number for one in compressors for number in _codecs_of(one)]
    return all(number == GZIP or _imagecodec(number) is not None for number in codecs)


def _codecs_of(one: Filter) -> list[int]:
    if one.number in (SHUFFLE, FLETCHER32):
        return []
    inner = _WITHIN_BITSHUFFLE[_bitshuffle_settings(one)[2]] if one.number == BITSHUFFLE else None
    return [one.number] if inner is None else [one.number, inner]


def _bitshuffle_settings(one: Filter) -> tuple[int, ...]:
    """The bytes of an item, the items of a block or 0 for the default, and the compressor."""
    return (*one.values, 0, 0, 0, 0, 0)[2:5]


def _undo(one: Filter, most: int) -> Callable[[Bytes], Bytes]:
    if one.number == GZIP:
        return lambda data: deflate.zlib_decompress(data, most)
    if one.number == SHUFFLE:
        return partial(unshuffle, size=one.values[0])
    if one.number == FLETCHER32:
        return verify_checksum
    if one.number == BITSHUFFLE:
        return partial(_unbitshuffle, one=one, most=most)
    decode = _imagecodec(one.number)
    if one.number == LZ4:
        return partial(_unframe, decode=decode, most=most)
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


@cache
def _c_functions(number: int) -> dict[int, Any] | None:
    module, names = _C_FUNCTIONS[number]
    try:
        library = ctypes.CDLL(importlib.import_module(module).__file__)
        return {at: ctypes.cast(library[name], ctypes.c_void_p).value for at, name in names.items()}
    except (ImportError, OSError, AttributeError):
        return None


def _unbitshuffle(data: Bytes, one: Filter, most: int) -> Bytes:
    item_bytes, block_items, compressor = _bitshuffle_settings(one)
    if (inner := _WITHIN_BITSHUFFLE[compressor]) is not None:
        block_items = struct.unpack_from(">I", data, 8)[0] // item_bytes
        data = _unframe(data, _imagecodec(inner), most, item_bytes)
    # As an array, since imagecodecs 2025.3 takes no ``itemsize`` but 1, 2, 4 and 8.
    items = np.frombuffer(data, f"V{item_bytes}")
    return _imagecodec(BITSHUFFLE)(items, blocksize=block_items).view(np.uint8).data


def _unframe(data: Bytes, decode: Any, most: int, item_bytes: int = 0) -> np.ndarray:
    """The blocks of LZ4's filter or, given ``item_bytes``, those of bitshuffle.

    LZ4's filter stores a block that does not shrink as it is, on which imagecodecs can fail.
    Bitshuffle's blocks hold multiples of eight items, and it stores the few after them as they are.
    """
    (size, block_size), unit = struct.unpack_from(">QI", data), max(1, 8 * item_bytes)
    if size > most or not block_size or block_size % unit:
        raise ValueError(f"it claims to hold {size:,} bytes in blocks of {block_size:,}")
    out, at, in_blocks = np.empty(size, np.uint8), 12, size - size % unit
    for start in range(0, in_blocks, block_size):
        block = out[start : min(start + block_size, in_blocks)]
        (stored_size,) = struct.unpack_from(">I", data, at)
        stored = np.frombuffer(data, np.uint8, stored_size, at + 4)
        at += 4 + stored_size
        if stored_size == len(block) and not item_bytes:
            block[...] = stored
        elif len(decode(stored, out=block)) != len(block):
            raise ValueError("one of its blocks is too short")
    out[in_blocks:] = np.frombuffer(data, np.uint8, size - in_blocks, at)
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
