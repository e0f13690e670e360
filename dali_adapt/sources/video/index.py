"""Which packet of a video holds which frame, and where decoding can start."""

from __future__ import annotations

import itertools
import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.frame import PictureType

from ...rows.ranges import range_of
from .colours import UPRIGHT, Orientation, orientation_of
from .container import ENCODE_AGAIN, NEW_COPY, Unreadable, check_whole, damaged, open_video
from .interlacing import may_hold_fields

NO_ROW = -1
_NO_STAMP = np.iinfo(np.int64).min
# These give one frame for each packet. VP8, for one, has packets that are never shown.
_FRAME_A_PACKET = ("av1", "h264", "hevc", "mpeg1video", "mpeg2video", "mpeg4", "vp9")
_MPEG4_PLACEHOLDER_BYTES = 19  # a packet of up to this size may stand for no frame
# What starts a picture, and then the bits that make it a B-frame.
_MPEG_B_FRAME = re.compile(rb"\0+\0\x01\0.[\x18-\x1f\x58-\x5f\x98-\x9f\xd8-\xdf]", re.S)
_B_FRAMES = {
    "mpeg1video": _MPEG_B_FRAME,
    "mpeg2video": _MPEG_B_FRAME,
    "mpeg4": re.compile(rb"\0+\0\x01\xb6[\x80-\xbf]"),
}
MOST_DELAY = 64  # packets that a decoder may take before it gives a frame
_PACKET = np.dtype(
    [
        *((name, np.int64) for name in ("stamp", "decoded_at", "position", "size")),
        ("checksum", np.uint32),
        *((name, bool) for name in ("is_key", "is_hidden", "is_corrupt")),
    ]
)


class FrameIndex(NamedTuple):
    """Packets are numbered in the file's order, and rows in the order in which they are shown.

    Rows from ``starts[k]`` up to the next start are a chunk, decoded from ``keyframes[k]`` on. In
    an open GOP, the last of them lie behind the next keyframe.
    """

    codec: str
    height: int
    width: int
    times: np.ndarray  # of each row
    rows: np.ndarray  # of each packet; NO_ROW where an edit list hides it, or it holds no frame
    checksums: np.ndarray  # of each packet
    starts: np.ndarray
    keyframes: np.ndarray  # each one's packet, place in the file and time stamp
    is_timed: bool  # whether the container's time stamps tell the rows
    orientation: Orientation = UPRIGHT

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of a frame as it is shown. ``height`` and ``width`` are as it is stored."""
        return (3, self.width, self.height) if self.orientation[0] else (3, self.height, self.width)

    def chunk_of(self, rows: Any) -> Any:
        return range_of(self.starts, rows)

    def last_packet(self, first: int, last: int) -> int:
        """Of those that hold the rows from ``first`` to ``last``, which are in one chunk."""
        keyframes = self.keyframes[self.chunk_of(first) :, 0]
        rows = self.rows[keyframes[0] : keyframes[2] if len(keyframes) > 2 else None]
        return int(keyframes[0] + np.flatnonzero((first <= rows) & (rows <= last)).max(initial=0))


def packets_of(container: Any, stream: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(stream) if packet.size)


def size_change(row: int, frame: Any, height: int, width: int) -> Unreadable:
    return Unreadable(
        f"changes its size: frame {row:,} is {frame.width} x {frame.height}, and the first is "
        f"{width} x {height}. This scales all frames to the first: {ENCODE_AGAIN}"
    )


def index_of(path: str) -> FrameIndex:
    """Reads the whole file. It decodes two frames, or all where packets do not tell the rows."""
    try:
        return _index_of(path)
    except av.FFmpegError as error:
        if isinstance(error, (PermissionError, FileNotFoundError)):
            raise
        raise damaged(error) from None


def _index_of(path: str) -> FrameIndex:
    container, stream = open_video(path)
    with container:
        codec = stream.codec_context
        head: list[Any] = []
        key_packets: list[Any] = []

        def record(packet: Any) -> tuple[Any, ...]:
            if len(head) < MOST_DELAY:
                head.append(packet)
            if packet.is_keyframe and not packet.is_discard and len(key_packets) < 2:
                key_packets.append(packet)
            return _record(packet)

        is_avi = container.format.name == "avi"
        listed = sum(entry.size > 0 for entry in stream.index_entries) if is_avi else 0
        packets = np.fromiter(map(record, packets_of(container, stream)), _PACKET)
        check_whole(path, container.format.name, len(packets), listed)
        decoded = (frame for packet in head for frame in codec.decode(packet))
        first: Any = next(decoded, None) or next(iter(codec.decode(None)), None)
        name, tick = codec.codec.canonical_name, stream.time_base
        rate = float(stream.guessed_rate or stream.average_rate or 0)
        shown = _shown_by_stamps(packets, codec, first)
        if len(key_packets) == 2 and _refreshes_gradually(codec, key_packets[1]):
            packets["is_key"] = False
    is_timed = shown is not None
    if shown is None:
        shown, first = _shown_by_decoding(path, packets)
    if not len(shown):
        raise Unreadable(f"has a video stream with no frame that can be decoded. {NEW_COPY}")
    stamps = packets["stamp"][shown]
    if (stamps != _NO_STAMP).all() and (stamps[1:] > stamps[:-1]).all():
        times = stamps.astype(np.float64) * tick.numerator / tick.denominator
    else:
        times = np.arange(len(shown)) / (rate or np.nan)
    rows = np.full(len(packets), NO_ROW, np.int32)
    rows[shown] = np.arange(len(shown))
    keys = np.flatnonzero(packets["is_key"] & (rows > 0) & (packets["position"] >= 0))
    keys = np.append(0, keys[rows[keys] == np.maximum.accumulate(rows)[keys]])
    starts = np.append(0, rows[keys[1:]])
    keyframes = np.column_stack([keys, packets["position"][keys], packets["stamp"][keys]])
    checksums = packets["checksum"].copy()
    places = times, rows, checksums, starts, keyframes
    return FrameIndex(name, first.height, first.width, *places, is_timed, orientation_of(first))


def _record(packet: Any) -> tuple[Any, ...]:
    places = (_NO_STAMP if one is None else one for one in (packet.pts, packet.dts, packet.pos))
    flags = packet.is_keyframe, packet.is_discard, packet.is_corrupt
    return *places, packet.size, zlib.crc32(packet), *flags


def _refreshes_gradually(codec: Any, keyframe: Any) -> bool:
    """With intra refresh, the keyframes after the first are no whole pictures."""
    if codec.name not in ("h264", "hevc"):
        return False
    codec.flush_buffers()
    try:
        frames = [*codec.decode(keyframe), *codec.decode(None)]
    except av.FFmpegError:
        return False  # reported with the batch that needs it
    return not any(frame.pict_type == PictureType.I for frame in frames)


def _shown_by_stamps(packets: np.ndarray, codec: Any, first: Any) -> np.ndarray | None:
    """The packet of each row, or None where that is in any doubt."""
    name, stamps = codec.codec.canonical_name, packets["stamp"]
    if first is None or not (name in _FRAME_A_PACKET or codec.codec.intra_only):
        return None
    shown = np.flatnonzero(~packets["is_hidden"])
    shown = shown[np.argsort(stamps[shown], kind="stable")]
    decoded_at = packets["decoded_at"][packets["decoded_at"] != _NO_STAMP]
    doubts = (
        not len(shown) or first.pts != stamps[shown[0]],  # as where a file starts within a GOP
        not packets["is_key"][0] or packets["is_corrupt"].any() or first.is_corrupt,
        (stamps == _NO_STAMP).any() or not np.diff(stamps[shown]).all(),
        not packets["is_hidden"].any() and (np.diff(decoded_at) < 0).any(),  # joined recordings
        codec.has_b_frames and (np.diff(stamps) > 0).all(),  # AVI stamps in the order of decoding
        name == "mpeg4" and packets["size"].min() <= _MPEG4_PLACEHOLDER_BYTES,
        may_hold_fields(codec),
    )
    return None if any(doubts) else shown


def _shown_by_decoding(path: str, packets: np.ndarray) -> tuple[np.ndarray, Any]:
    """The packet of each row, and the first frame."""
    container, stream = open_video(path)
    shown: list[int] = []
    codec = stream.codec_context
    first: Any = None
    is_interlaced = False
    b_frame = _B_FRAMES.get(codec.codec.canonical_name)
    needs_no_earlier_gop = []  # of the first packets; known only of MPEG-1, 2 and 4
    with container:
        for number, packet in enumerate(itertools.chain(packets_of(container, stream), [None])):
            if packet is not None:
                packet.pts = number  # its frame will bear it
                is_early = len(shown) < 2 and packets["is_key"][: number + 1].any()
                if b_frame and is_early and not b_frame.match(bytes(packet)):
                    needs_no_earlier_gop.append(number)
            for frame in stream.decode(packet):
                first = first or frame
                is_interlaced |= bool(frame.interlaced_frame)
                if (frame.height, frame.width) != (first.height, first.width):
                    raise size_change(len(shown), frame, first.height, first.width)
                if frame.is_corrupt:
                    raise Unreadable(f"is damaged or cut short at frame {len(shown):,}. {NEW_COPY}")
                shown.append(NO_ROW if frame.pts is None else frame.pts)
        owed = _packets_owed(packets, codec, shown, needs_no_earlier_gop, is_interlaced)
    if packets["is_corrupt"].any():
        raise Unreadable(
            f"has lost data near frame {packets['is_corrupt'].argmax():,}, or is joined there from "
            f"two recordings. Get a whole copy, or keep what is there: {ENCODE_AGAIN}"
        )
    if NO_ROW in shown or len(set(shown)) < len(shown):
        raise Unreadable(
            f"packs several frames together, so they cannot be found one by one. Convert it: "
            f"{ENCODE_AGAIN}"
        )
    if len(lost := np.setdiff1d(owed, shown)):
        raise Unreadable(f"is damaged: a frame near frame {lost[0]:,} does not decode. {NEW_COPY}")
    return np.array(shown, np.int64), first


def _packets_owed(
    packets: np.ndarray,
    codec: Any,
    shown: list[int],
    needs_no_earlier_gop: list[int],
    is_interlaced: bool,
) -> np.ndarray:
    """Those that must give a frame. Decoders pass over some damage without a word."""
    name = codec.codec.canonical_name
    owed = ~packets["is_hidden"] & (name in _FRAME_A_PACKET or codec.codec.intra_only)
    if name == "mpeg4":
        owed &= packets["size"] > _MPEG4_PLACEHOLDER_BYTES
    if may_hold_fields(codec, is_interlaced):
        owed[:] = False
    # A file that was cut from another may start with frames that lean on what is gone.
    excused = np.arange(len(packets)) < max(sorted(shown)[:2], default=0)
    excused[needs_no_earlier_gop] = False
    return np.flatnonzero(owed & ~excused)
