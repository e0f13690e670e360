"""Whether a packet of an H.264 video may be one field, which is half a frame."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

_PROGRESSIVE_ORDERS = (0, 1)
_SEQUENCE_HEADER = re.compile(rb"\0\0\x01[\x07\x27\x47\x67]")
_PROFILES_WITH_CHROMA_FORMAT = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 144, 244)


def may_hold_fields(codec: Any, is_any_frame_interlaced: bool = True) -> bool:
    """PyAV 17 has no ``field_order``. There the stream's header and its frames have to tell."""
    if codec.codec.canonical_name != "h264":
        return False
    if hasattr(codec, "field_order"):
        return codec.field_order not in _PROGRESSIVE_ORDERS
    return is_any_frame_interlaced and not promises_whole_frames(codec.extradata or b"")


def promises_whole_frames(extradata: bytes) -> bool:
    """Whether there are sequence parameter sets, and all of them rule out fields."""
    if extradata[:1] == b"\x01":  # as in MP4: their count, and then each after its length
        headers, place = [], 6
        for _ in range(int.from_bytes(extradata[5:6], "big") & 0x1F):
            end = place + 2 + int.from_bytes(extradata[place : place + 2], "big")
            headers.append(extradata[place + 3 : end])
            place = end
    else:
        headers = _SEQUENCE_HEADER.split(extradata)[1:]
    try:
        flags = [_frame_mbs_only_flag(header) for header in headers]
    except (IndexError, StopIteration):  # cut short
        return False
    return bool(flags) and all(flags)


def _frame_mbs_only_flag(header: bytes) -> int:
    """Step over what precedes it in a sequence parameter set (H.264, section 7.3.2.1.1)."""
    header = header.replace(b"\0\0\x03", b"\0\0")
    bits = (byte >> shift & 1 for byte in header[3:] for shift in range(7, -1, -1))
    _number(bits)  # the set's own number
    if header[0] in _PROFILES_WITH_CHROMA_FORMAT:
        is_full_chroma = _number(bits) == 3
        if is_full_chroma:
            next(bits)
        _skip_numbers(bits, 2)  # bit depths
        next(bits)
        if next(bits):
            for size in [16] * 6 + [64] * (6 if is_full_chroma else 2):
                if next(bits):
                    _skip_scaling_list(bits, size)
    _number(bits)  # the width of frame numbers
    picture_order = _number(bits)
    if picture_order == 0:
        _number(bits)
    elif picture_order == 1:
        next(bits)
        _skip_numbers(bits, 2)
        _skip_numbers(bits, _number(bits))
    _number(bits)  # the count of reference frames
    next(bits)
    _skip_numbers(bits, 2)  # width and height
    return next(bits)


def _number(bits: Iterator[int]) -> int:
    """An Exp-Golomb code: some zeros, a one, and as many digits as there were zeros."""
    zeros, value = 0, 1
    while not next(bits):
        zeros += 1
    for _ in range(zeros):
        value = value << 1 | next(bits)
    return value - 1


def _skip_numbers(bits: Iterator[int], count: int) -> None:
    for _ in range(count):
        _number(bits)


def _skip_scaling_list(bits: Iterator[int], size: int) -> None:
    scale = 8
    for _ in range(size):
        code = _number(bits)
        scale += (code + 1) // 2 if code % 2 else -code // 2
        if scale % 256 == 0:  # the rest is implied
            return
