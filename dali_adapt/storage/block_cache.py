"""A seekable file over remote bytes, for libraries that read metadata in small pieces."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from .seekable import SeekableFile

# HDF5's metadata lies in pieces of a few kilobytes among the data, which larger blocks would fetch.
BLOCK_BYTES = 8 << 10
_MOST_BLOCKS = 512
_MOST_BLOCKS_AHEAD = 128


class CachedFile(SeekableFile):
    """While misses follow each other, it reads ever further ahead."""

    def __init__(
        self, name: str, size: int, read: Callable[[int, int], memoryview], head: bytes
    ) -> None:
        super().__init__(size)
        self.name, self._read = name, read
        self._blocks: OrderedDict[int, bytes] = OrderedDict({0: head} if head else {})
        self._fetched_to, self._ahead = -1, 0

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        start, stop = self._position, min(self._position + len(out), self._size)
        if stop <= start:
            return 0
        if stop - start > _MOST_BLOCKS_AHEAD * BLOCK_BYTES:
            out[: stop - start] = self._read(start, stop)
        else:
            numbers = range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))
            out[: stop - start] = self._joined(numbers)[start % BLOCK_BYTES :][: stop - start]
        self._position = stop
        return stop - start

    def _joined(self, numbers: range) -> memoryview:
        if missing := [number for number in numbers if number not in self._blocks]:
            self._fetch(missing[0], missing[-1] + 1)
        for number in numbers:
            self._blocks.move_to_end(number)
        while len(self._blocks) > _MOST_BLOCKS:
            self._blocks.popitem(last=False)
        return memoryview(b"".join(self._blocks[number] for number in numbers))

    def _fetch(self, first: int, after: int) -> None:
        follows = 0 <= first - self._fetched_to <= 1
        longer = 2 * min(self._ahead + after - first, _MOST_BLOCKS_AHEAD // 2)
        self._ahead = longer if follows else 0
        self._fetched_to = after + self._ahead
        data = self._read(first * BLOCK_BYTES, self._fetched_to * BLOCK_BYTES)
        for number, at in enumerate(range(0, len(data), BLOCK_BYTES), first):
            self._blocks[number] = bytes(data[at : at + BLOCK_BYTES])

    def __repr__(self) -> str:
        return self.name  # h5py takes it for the file's name
