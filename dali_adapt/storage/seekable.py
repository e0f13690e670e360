"""The base of the file objects that other libraries are given to read."""

from __future__ import annotations

import io


class SeekableFile(io.RawIOBase):
    """For one thread at a time. A subclass reads from ``_position``, and moves it."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("it points to before its own start")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position
