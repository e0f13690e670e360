"""A ByteSource as the file object that pyarrow, gzip and the like want."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...storage.base import ByteSource
from ...storage.seekable import SeekableFile

_MOST_BYTES_IN_A_RANGE = 1 << 30  # the system's read() stops short of 2 GiB


class ByteFile(SeekableFile):
    def __init__(self, source: ByteSource, label: str) -> None:
        super().__init__(source.stamp.size)
        self._source, self._label = source, label
        self.fetch([])

    def fetch(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Read these ascending ranges at once, and keep them in the place of any others."""
        self._starts = [start for start, _ in ranges]
        self._fetched = self.ranges(ranges)

    def ranges(self, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
        if not ranges:
            return []
        starts, stops = np.array(ranges, np.int64).T
        return list(self._source.read_ranges(starts, stops, self._label))

    def read_buffer(self, size: int) -> Any:
        """pyarrow takes this with no copy."""
        return pa.py_buffer(self._next(size))

    def read(self, size: int = -1) -> bytes:
        return bytes(self._next(self._size if size < 0 else size))

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, out: Any) -> int:
        data = self._next(len(out))
        out[: len(data)] = data
        return len(data)

    def _next(self, size: int) -> memoryview | bytes:
        start = self._position
        self._position = stop = max(start, min(start + size, self._size))
        if (place := bisect.bisect_right(self._starts, start) - 1) >= 0:
            base, fetched = self._starts[place], self._fetched[place]
            if stop - base <= len(fetched):
                return fetched[start - base : stop - base]
        cuts = range(start, stop, _MOST_BYTES_IN_A_RANGE)
        pieces = [self.ranges([(at, min(stop, at + cuts.step))])[0] for at in cuts]
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)
