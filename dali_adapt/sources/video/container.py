"""Opening a video file, and telling whether all of it is there.

FFmpeg plays what it can. It takes a file that is cut short for a shorter video, and skips a damaged
stretch of a Matroska file, which would renumber every later frame.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO

import av

from ...errors import DataError

NEW_COPY = "Get a whole copy, or leave the file out."
ENCODE_AGAIN = "ffmpeg -i old -fps_mode passthrough new.mp4"

_TEXT_AS_PICTURES = ("tty", "bin")
_SEGMENT, _CLUSTER, _BLOCK_GROUP, _BLOCKS = 0x18538067, 0x1F43B675, 0xA0, (0xA1, 0xA3)
_TRACKS, _TRACK, _TRACK_NUMBER = 0x1654AE6B, 0xAE, 0xD7
_TS_SYNC, _TS_PACKET_BYTES = b"G", 188
_TS_PACKETS_AT_ONCE = 4096
_TS_PREFIX_BYTES = (0, 4)  # camcorders and Blu-ray (.mts, .m2ts) put a time before each packet
_FLV_TAGS = (8, 9, 18)  # sound, picture and metadata


class Unreadable(Exception):
    """Its message goes on from "the file"."""

    def as_error(self, what: str, path: str) -> DataError:
        return DataError(f"Cannot read {what}: the file {path!r} {self}")


def damaged(error: Any) -> Unreadable:
    """For an error of FFmpeg's."""
    return Unreadable(f"is damaged (FFmpeg: {error.strerror}). {NEW_COPY}")


def open_video(path: str) -> tuple[Any, Any]:
    """The container, and its first video stream."""
    try:
        # A playlist must not lead to the network.
        options = {"protocol_whitelist": "file"}
        container = av.open(path, container_options=options, metadata_errors="replace")
    except av.FFmpegError as error:
        if isinstance(error, (PermissionError, FileNotFoundError)):
            raise
        with open(path, "rb") as file:
            if file.read(8)[4:] == b"ftyp":
                check_whole(path, "mov", 0)
        raise Unreadable(
            f"is not a video, or is cut short or damaged (FFmpeg: {error.strerror}). {NEW_COPY}"
        ) from None
    cover = av.stream.Disposition.attached_pic
    videos = [one for one in container.streams.video if not one.disposition & cover]
    problem = None
    if not videos or container.format.name in _TEXT_AS_PICTURES:
        others = sorted({one.type for one in container.streams} - {"video"})
        only = f", only {' and '.join(others)}" if others else ""
        problem = f"has no video stream{only}. Leave it out."
    elif videos[0].codec_context is None:
        problem = f"has a codec that this PyAV cannot decode. Convert it: {ENCODE_AGAIN}"
    if problem:
        container.close()
        raise Unreadable(problem)
    stream, codec = videos[0], videos[0].codec_context
    for other in container.streams:
        if other is not stream:
            other.discard = av.stream.Discard.all
    codec.thread_count = 1  # the reader threads fill the cores, and these would not survive a fork
    if codec.name != "h264":  # which marks damaged frames, and with this fails on sound open GOPs
        codec.options = {"err_detect": "explode"}
    return container, stream


def check_whole(path: str, format_name: str, packets: int, listed: int = 0) -> None:
    """Hold the file to the sizes that it declares, and the packets found to those that it lists."""
    with open(path, "rb") as file:
        size, kind = os.fstat(file.fileno()).st_size, format_name.split(",")[0]
        if kind in ("mov", "avi"):
            _require_bytes(_end_of_boxes(file, size, is_riff=kind == "avi"), size)
        elif kind == "mpegts":
            _check_transport_packets(file, size)
        elif kind == "flv":
            _check_tags(file, size)
        by_track = Counter(_blocks(file, size)).values() if kind == "matroska" else [packets]
    if packets < listed or packets not in (0, *by_track):
        raise Unreadable(f"is damaged: some of its frames cannot be found. {NEW_COPY}")


def _damaged_at(place: int) -> Unreadable:
    return Unreadable(f"is damaged or cut short at byte {place:,}. {NEW_COPY}")


def _check_transport_packets(file: BinaryIO, size: int) -> None:
    head = file.read(3 * _TS_PACKET_BYTES)
    for prefix in _TS_PREFIX_BYTES:
        length = prefix + _TS_PACKET_BYTES
        if not head[prefix::length].lstrip(_TS_SYNC):
            break
    else:
        return  # it starts within a packet, or its packets are of another size
    _require_bytes(size + -size % length, size)
    step = length * _TS_PACKETS_AT_ONCE
    file.seek(0)
    for place in range(0, size, step):
        if rest := file.read(step)[prefix::length].lstrip(_TS_SYNC):
            raise _damaged_at(min(place + step, size) - len(rest) * length)


def _check_tags(file: BinaryIO, size: int) -> None:
    """Of an FLV file, which follow its header."""
    place = int.from_bytes(file.read(9)[5:], "big") + 4
    while place < size:
        file.seek(place)
        head = file.read(4)
        if head[0] not in _FLV_TAGS:
            raise _damaged_at(place)
        place += 11 + int.from_bytes(head[1:], "big") + 4
    _require_bytes(place - 4, size)  # some writers leave out the size after the last


def _require_bytes(declared: int, size: int) -> None:
    if declared > size:
        raise Unreadable(
            f"is cut short: it has {size:,} bytes, and declares at least {declared:,}. {NEW_COPY}"
        )


def _end_of_boxes(file: BinaryIO, size: int, is_riff: bool) -> int:
    """Where the last box that holds frames or their tables ends. Cameras append other data."""
    place = end = 0
    has_fragments = False
    while place + 8 <= size:
        file.seek(place)
        head = file.read(16)
        if is_riff:
            name, length = head[:4], int.from_bytes(head[4:8], "little") + 8
        else:
            name, length = head[4:8], int.from_bytes(head[:4], "big")
            length = int.from_bytes(head[8:], "big") if length == 1 else length
        if has_fragments and (not name.isalnum() or (length < 8 and name != b"mdat")):
            raise _damaged_at(place)  # no table lists the fragments after it
        if length < 8 or length == 0xFFFFFFFF + 8:  # written to a pipe, with no size
            break
        has_fragments |= name == b"moof"
        place += length
        end = place if name in (b"RIFF", b"mdat", b"moov", b"moof") else end
    return end


def _blocks(file: BinaryIO, size: int) -> Iterator[int]:
    """The track of each block of a Matroska file."""
    place, end, tracks = 0, size, set[int]()
    while place < end:
        file.seek(place)
        name, name_bytes = _variable_integer(file)
        length, length_bytes = _variable_integer(file)
        if not (name_bytes and length_bytes):
            raise _damaged_at(place)
        place, marker = place + name_bytes + length_bytes, 1 << 7 * length_bytes
        length -= marker
        if length == marker - 1:  # written live, with no size
            continue
        if place + length > end:
            if end == size:
                _require_bytes(place + length, size)
            raise _damaged_at(place)
        if name in _BLOCKS:
            track, track_bytes = _variable_integer(file)
            if tracks and track - (1 << 7 * track_bytes) not in tracks:
                raise _damaged_at(place)
            yield track
        elif name == _TRACK_NUMBER:
            tracks.add(int.from_bytes(file.read(length), "big"))
        elif name == _SEGMENT:
            end = place + length
        if name not in (_SEGMENT, _TRACKS, _TRACK, _CLUSTER, _BLOCK_GROUP):
            place += length


def _variable_integer(file: BinaryIO) -> tuple[int, int]:
    """Its bits, and how many bytes they take: 0 where there is no such integer."""
    first = file.read(1)
    if first in (b"", b"\0"):
        return 0, 0
    count = 9 - first[0].bit_length()
    return int.from_bytes((first + file.read(count - 1)).ljust(count, b"\0"), "big"), count
