"""Noticing that a file is no longer the one that a source was made from."""

from __future__ import annotations

import os
import platform

from ..errors import DataError


class WatchedFile:
    """A file's identity when it was opened. A ``live`` file has a writer, so it may grow."""

    def __init__(self, path: str, status: os.stat_result | None = None, *, live: bool = False):
        self.path = path
        self.live = live
        status = status or os.stat(path)
        self.size = status.st_size
        self._identity = (status.st_dev, status.st_ino)
        self._written_at = status.st_mtime_ns

    def check(self, label: str, descriptor: int | None = None) -> None:
        """Raise unless the path, or an open descriptor of it, is still that file."""
        if change := self._change(descriptor):
            self.release()
            raise DataError(
                f"Cannot read {label}: the file {self.path!r} {change} since it was opened, so its "
                "rows cannot be trusted. Make the source again, or call an HDF5Source's refresh()."
            )

    def stamp(self) -> WatchedFile:
        """The identity alone, which pickles. It means nothing on another machine."""
        stamp = _Stamp.__new__(_Stamp)
        for name in ("path", "live", "size", "_identity", "_written_at"):
            setattr(stamp, name, getattr(self, name))
        stamp.machine = platform.node()
        return stamp

    def release(self) -> None:
        """Let go of what holds the file open. It is opened again when needed."""

    def _change(self, descriptor: int | None) -> str | None:
        try:
            status = os.stat(self.path if descriptor is None else descriptor)
        except FileNotFoundError:
            return "has been removed"
        except OSError as error:
            return f"has become unreachable ({error.strerror})"
        if (status.st_dev, status.st_ino) != self._identity:
            return "has been replaced"
        if status.st_size < self.size:
            return f"has shrunk from {self.size:,} to {status.st_size:,} bytes"
        if not self.live and (status.st_mtime_ns, status.st_size) != (self._written_at, self.size):
            return "has been written to"
        return None


class _Stamp(WatchedFile):
    machine: str

    def _change(self, descriptor: int | None) -> str | None:
        return super()._change(descriptor) if self.machine == platform.node() else None


class RelativeFile(WatchedFile):
    """A file that a library looks up in the working folder each time that it reads."""

    def __init__(self, name: str) -> None:
        super().__init__(os.path.abspath(name), live=True)
        self._name = name

    def _change(self, descriptor: int | None) -> str | None:
        if os.path.abspath(self._name) != self.path:
            return "is looked up in the working folder, which has changed"
        return super()._change(descriptor)
