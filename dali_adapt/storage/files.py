"""Local files: reading them, and noticing that one is no longer the file that was opened."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from ..runtime.meter import READ, reassign, timed
from .base import change_in_words
from .mapping import FileMapping
from .readahead import Sweep, neighbours, storage_is_cold, will_need

_READ_BYTES = 512 << 10


class Stamp(NamedTuple):
    """A file's identity at one time. A ``live`` file has a writer, so it may grow."""

    path: str
    live: bool
    size: int
    identity: tuple[int, int]
    written_at: int
    machine: str  # it means nothing on another

    @classmethod
    def of(cls, path: str, status: os.stat_result | None = None, live: bool = False) -> Stamp:
        status = status or os.stat(path)
        identity = (status.st_dev, status.st_ino)
        return cls(path, live, status.st_size, identity, status.st_mtime_ns, platform.node())

    def check(self, label: str, descriptor: int | None = None) -> None:
        """Raise unless the path, or an open descriptor of it, is still that file."""
        if self.machine == platform.node() and (change := self._change(descriptor)):
            raise _changed_error(label, self.path, change)

    def _change(self, descriptor: int | None) -> str | None:
        try:
            status = os.stat(self.path if descriptor is None else descriptor)
        except FileNotFoundError:
            return "has been removed"
        except OSError as error:
            return f"has become unreachable ({error.strerror})"
        if (status.st_dev, status.st_ino) != self.identity:
            return "has been replaced"
        if status.st_size < self.size:
            return f"has shrunk from {self.size:,} to {status.st_size:,} bytes"
        if not self.live and (status.st_mtime_ns, status.st_size) != (self.written_at, self.size):
            return "has been written to"
        return None


class LocalFile:
    """A ByteSource that holds no descriptor between reads."""

    def __init__(self, path: str, status: os.stat_result | None = None, *, live: bool = False):
        self.stamp = Stamp.of(path, status, live)
        self._mapping = FileMapping()

    def check(self, label: str) -> None:
        self.stamp.check(label)
        if self._mapping.health.has_faulted:
            raise _changed_error(label, self.stamp.path, "has been cut short or unreadable")

    def release(self) -> None:
        self._mapping.release()

    def holds(self, size: int) -> bool:
        stamp = self.stamp
        if stamp.live and size > stamp.size:
            self.stamp = stamp._replace(size=max(stamp.size, os.path.getsize(stamp.path)))
        return size <= self.stamp.size

    def read_ranges(
        self, starts: np.ndarray, stops: np.ndarray, label: str
    ) -> Iterator[memoryview]:
        """Neighbours share one read."""
        ranges = list(zip(starts.tolist(), stops.tolist(), strict=True))
        with self._descriptor(label) as descriptor:
            if storage_is_cold():
                will_need(descriptor, starts, stops)
            for first, after in neighbours(starts, stops, _READ_BYTES):
                base, asked = ranges[first][0], perf_counter()
                data = memoryview(read_at(descriptor, base, ranges[after - 1][1] - base))
                reassign(READ, perf_counter() - asked)
                for start, stop in ranges[first:after]:
                    yield data[start - base : stop - base]

    def map(self, label: str) -> np.ndarray:
        if (mapped := self._mapping.of_at_least(self.stamp.size)) is not None:
            return mapped
        with self._descriptor(label) as descriptor:
            return self._mapping.make(descriptor, self.stamp.size)

    def will_need(
        self, starts: np.ndarray, stops: np.ndarray, label: str, sweep: Sweep | None
    ) -> None:
        with timed(READ), self._descriptor(label) as descriptor:
            (sweep.will_need if sweep else will_need)(descriptor, starts, stops)

    @contextmanager
    def _descriptor(self, label: str) -> Iterator[int]:
        try:
            descriptor = os.open(self.stamp.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        except FileNotFoundError:
            self.check(label)
            raise
        try:
            self.stamp.check(label, descriptor)
            yield descriptor
        finally:
            os.close(descriptor)


class RelativeFile(LocalFile):
    """A file that a library looks up in the working folder each time that it reads."""

    def __init__(self, name: str) -> None:
        super().__init__(os.path.abspath(name), live=True)
        self._name = name

    def check(self, label: str) -> None:
        if os.path.abspath(self._name) != self.stamp.path:
            change = "is looked up in the working folder, which has changed"
            raise _changed_error(label, self.stamp.path, change)
        super().check(label)


def read_at(descriptor: int, address: int, size: int) -> bytes:
    """May return less than ``size``. The descriptor must be the calling thread's own."""
    if hasattr(os, "pread"):
        return os.pread(descriptor, size, address)
    os.lseek(descriptor, address, os.SEEK_SET)
    return os.read(descriptor, size)


def _changed_error(label: str, path: str, change: str) -> DataError:
    return DataError(change_in_words(label, f"the file {path!r}", change))
