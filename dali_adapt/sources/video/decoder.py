"""Decoding chosen frames of one video, and the decoders that are kept open."""

from __future__ import annotations

import itertools
import zlib
from collections import deque
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType

from ...runtime.process import on_fork
from .colours import Converter
from .container import ENCODE_AGAIN, NEW_COPY, Unreadable, open_video
from .index import MOST_DELAY, NO_ROW, FrameIndex, packets_of, size_change

MOST_IDLE_DECODERS = 32
_MOST_IDLE_BYTES = 128 << 20
_BYTES_PER_PIXEL, _LEAST_BYTES = 16, 1 << 20  # reference frames and tables, roughly
_UNREFERENCED_SLICE = 0x01  # the header of an H.264 slice that no other frame depends on
_HIDDEN = NO_ROW - 1


class FalseStart(Unreadable):
    """A keyframe gives no whole picture. Decoding from the file's start may still give one."""


def decoder_bytes(index: FrameIndex) -> int:
    return _LEAST_BYTES + _BYTES_PER_PIXEL * index.height * index.width


class Decoder:
    """For one thread at a time. After an exception it is only good for closing.

    Seeking is trusted for nothing. Each packet is recognized by its checksum and sent under its
    row's number, which its frame then bears. A frame is handed over only once every packet that it
    may depend on has come back undamaged.
    """

    def __init__(self, file: Hashable, path: str, index: FrameIndex) -> None:
        self.file, self.nbytes = file, decoder_bytes(index)
        self._path, self._index = path, index
        self._converter = Converter(index.orientation)
        self._decoded: deque[Any] = deque()
        self._next_row = 0  # after the last that was asked for
        self._open()

    def close(self) -> None:
        self._container.close()

    def read(self, chunk: int, rows: list[int], out: Sequence[np.ndarray]) -> None:
        """Write ascending rows of one chunk, decoding from the keyframe of it or an earlier one."""
        index, wanted = self._index, dict(zip(rows, out, strict=True))
        keyframe, last = int(index.keyframes[chunk, 0]), index.last_packet(rows[0], rows[-1])
        if not (self._is_running and keyframe < self._packet and self._next_row <= rows[0]):
            self._start_at(chunk)
        # Whoever reads frame after frame will ask for the next one too.
        stays_running = rows[0] == self._next_row != index.starts[chunk]
        self._next_row = rows[-1] + 1
        while self._packet <= last:
            self._send(wanted, stays_running)
            self._hand_over(wanted)

        def owed() -> list[int]:
            return [row for row, number in self._under_way.items() if number <= last]

        end = min(len(index.rows), last + MOST_DELAY) if stays_running else 0
        while self._packet < end and owed():
            self._send(wanted, stays_running)
        if owed():
            self._is_running &= self._packet == len(index.rows)  # it then holds all that is left
            self._receive(self._codec.decode(None))
        self._hand_over(wanted)
        if missing := [*wanted, *owed()]:
            raise self._damaged(min(missing), "does not decode")

    def _open(self) -> None:
        self._container, self._stream = open_video(self._path)
        self._codec = self._stream.codec_context
        self._packets = packets_of(self._container, self._stream)
        self._packet = 0  # the number of the next
        self._is_running = False
        header = self._codec.extradata or b""
        # Each unit of a packet then starts with four bytes of length, and its header.
        self._can_skip = self._codec.name == "h264" and header[:1] + header[4:5] == b"\x01\xff"

    def _start_at(self, chunk: int) -> None:
        number, position, stamp = self._index.keyframes[chunk].tolist()
        if (number or self._packet) and not self._seek(number, position, stamp):
            self.close()
            self._open()
            self._packets = itertools.islice(self._packets, number, None)
        self._packet, self._is_running = number, True
        self._first_row = self._lowest_row = int(self._index.starts[chunk])
        self._first_stamp = stamp
        self._under_way: dict[int, int] = {}  # rows that have not come back, and their packets
        self._decoded.clear()

    def _seek(self, number: int, position: int, stamp: int) -> bool:
        is_timed, checksum = self._index.is_timed, self._index.checksums[number]
        for target, by_byte in ((stamp, False), (position, True)):
            try:
                self._container.seek(target, stream=self._stream, unsupported_byte_offset=by_byte)
            except av.FFmpegError:
                continue
            for packet in (packets := packets_of(self._container, self._stream)):
                if (packet.pos or 0) > position:
                    break
                is_there = packet.pos == position and (packet.pts == stamp or not is_timed)
                if is_there and zlib.crc32(packet) == checksum:
                    self._packets = itertools.chain([packet], packets)
                    return True
        return False

    def _send(self, wanted: Collection[int], stays_running: bool) -> None:
        index, number = self._index, self._packet
        packet, row = next(self._packets, None), int(index.rows[number])
        if packet is None or zlib.crc32(packet) != index.checksums[number]:
            raise Unreadable(
                f"does not hold the data that it held when it was opened, near frame {number:,}. "
                "Make the source again."
            )
        self._packet += 1
        may_skip = self._can_skip and row not in wanted and packet.size > 4
        if may_skip and memoryview(packet)[4] == _UNREFERENCED_SLICE:
            if row < self._next_row:
                return
            if not stays_running:
                self._is_running = False
                return
        if packet.is_discard and packet.pts >= self._first_stamp:
            packet, row = _unhidden(packet), _HIDDEN
        packet.pts = row
        if row >= self._first_row:  # earlier ones lean on the GOP before, and are not wanted
            self._under_way[row] = number
        try:
            self._receive(self._codec.decode(packet))
        except av.FFmpegError as error:
            raise self._damaged(row, f"does not decode (FFmpeg: {error.strerror})") from None

    def _receive(self, frames: list[Any]) -> None:
        index = self._index
        for frame in frames:
            if (row := frame.pts) == _HIDDEN and frame.is_corrupt:
                raise self._damaged(row, "decodes with errors")
            if row not in self._under_way:
                continue
            if (frame.height, frame.width) != (index.height, index.width):
                raise size_change(row, frame, index.height, index.width)
            if frame.is_corrupt:
                raise self._damaged(row, "decodes with errors")
            if row < self._lowest_row:
                raise Unreadable(
                    f"has time stamps that disagree with the order of its frames, at frame "
                    f"{row:,}. Convert it: {ENCODE_AGAIN}"
                )
            if row == self._first_row > 0 and frame.pict_type != PictureType.I:
                raise self._damaged(row, "is marked as a keyframe and is none")
            del self._under_way[row]
            self._lowest_row = row + 1
            self._decoded.append(frame)

    def _hand_over(self, wanted: dict[int, np.ndarray]) -> None:
        while self._decoded and self._decoded[0].pts < self._next_row:
            frame = self._decoded.popleft()
            if frame.pts in wanted:
                self._converter.write(frame, wanted.pop(frame.pts))

    def _damaged(self, row: int, how: str) -> Unreadable:
        frame = "a hidden frame" if row < 0 else f"frame {row:,}"
        kind = FalseStart if row == self._first_row > 0 else Unreadable
        return kind(f"is damaged or cut short: {frame} {how}. {NEW_COPY}")


def _unhidden(packet: Any) -> Any:
    """FFmpeg drops a frame that an edit list hides, and with it the news of its damage."""
    shown = av.Packet(packet.size)
    shown.update(packet)
    for data in packet.iter_sidedata():
        shown.set_sidedata(data)
    return shown


# Of all sources, the longest unused first. Whoever pops one owns it, so there is no lock that a
# fork or the garbage collector could find held.
_idle: dict[Decoder, bool] = {}


def take_idle(file: Hashable) -> Decoder | None:
    own = (decoder for decoder in reversed(list(_idle)) if decoder.file == file)
    return next((decoder for decoder in own if _idle.pop(decoder, False)), None)


def keep_idle(decoder: Decoder) -> None:
    _idle[decoder] = True
    kept = list(_idle)[::-1]
    totals = itertools.accumulate(one.nbytes for one in kept)
    fitting = min(MOST_IDLE_DECODERS, sum(total <= _MOST_IDLE_BYTES for total in totals))
    _close(kept[max(1, fitting) :])


def close_idle(files: Collection[Hashable]) -> None:
    _close([decoder for decoder in list(_idle) if decoder.file in files])


def _close(decoders: list[Decoder]) -> None:
    for decoder in decoders:
        if _idle.pop(decoder, False):
            decoder.close()


# A child would share their places in the files with its parent.
on_fork(after_in_child=lambda: _close(list(_idle)))
