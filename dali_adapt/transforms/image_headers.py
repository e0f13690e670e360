"""What a JPEG or PNG file says of itself. Crops are drawn from that, before anything is decoded.

Pillow takes ten times as long to tell, and holds the GIL meanwhile.
"""

from __future__ import annotations

import struct
import zlib
from typing import NamedTuple

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
_PNG_PALETTE = 3
_PNG_CHUNKS_READ_IN_SEVERAL_WAYS = (b"tRNS", b"eXIf", b"acTL")
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_COMMON_FRAMES = (0xC0, 0xC1, 0xC2)
_JPEG_SCAN = 0xDA


class Header(NamedTuple):
    height: int
    width: int
    channels: int
    bits: int
    palette: bool
    plain: bool  # whole, and of a kind that all decoders agree on


def is_image_file(start: bytes) -> bool:
    return start.startswith((b"\xff\xd8\xff", _PNG_START))


def read_header(data: memoryview) -> Header:
    """Raises ValueError with a clause that says what is wrong."""
    try:
        if bytes(data[:2]) == b"\xff\xd8":
            header = _jpeg(data)
        elif bytes(data[:16]) == _PNG_START:
            header = _png(data)
        else:
            start = f"starts with {bytes(data[:12])!r}" if len(data) else "is empty"
            raise ValueError(f"it is neither JPEG nor PNG, and {start}")
    except (IndexError, KeyError, struct.error):
        raise ValueError("it is damaged or cut short") from None
    if not header.height * header.width * header.channels:
        raise ValueError("its header says that it has no pixels")
    return header


def _jpeg(data: memoryview) -> Header:
    at, frames, tidy = 2, [], True
    while True:
        while data[at] != 0xFF or data[at + 1] in (0, 0xFF):  # stray bytes, which libjpeg skips
            at, tidy = at + 1, False
        marker = data[at + 1]
        if marker == _JPEG_SCAN:
            break
        if marker in _JPEG_FRAMES:
            frames.append((marker, *struct.unpack_from(">BHHB", data, at + 4)))
        at += 2 if 0xD0 <= marker <= 0xD9 else 2 + (data[at + 2] << 8 | data[at + 3])
    if len(frames) != 1:
        raise ValueError(f"its header describes {len(frames)} pictures")
    marker, bits, height, width, channels = frames[0]
    common = marker in _JPEG_COMMON_FRAMES and bits == 8 and channels in (1, 3)
    plain = tidy and common and bytes(data[-2:]) == b"\xff\xd9"
    return Header(height, width, min(channels, 3), bits, False, plain)


def _png(data: memoryview) -> Header:
    width, height, bits, colour = struct.unpack_from(">IIBB", data, 16)
    plain = bits == 8 and colour in (0, 2)
    at, kind = 8, b""
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IHDR" and at > 8:
            raise ValueError("its header describes 2 pictures")
        (checksum,) = struct.unpack_from(">I", data, at + 8 + length)
        # Pillow passes over these, and makes wrong pixels of damaged ones.
        if kind == b"IDAT" and zlib.crc32(data[at + 4 : at + 8 + length]) != checksum:
            raise ValueError("its pixels do not match their checksum")
        plain = plain and kind not in _PNG_CHUNKS_READ_IN_SEVERAL_WAYS
        at += length + 12
    return Header(height, width, _PNG_CHANNELS[colour], bits, colour == _PNG_PALETTE, plain)
