"""A binary file that the user has opened, read in place."""

from __future__ import annotations

import contextlib
import io
import os
import threading
from collections.abc import Sequence
from typing import Any

from ..errors import StorageError
from ..runtime.meter import BYTES_FETCHED, REQUESTS, count
from ..runtime.process import on_fork
from .files import read_at
from .remote import RemoteFile, RemoteStamp, Request
from .urls import public_name


class _Position:
    """One lock for all files, since several sources may share a file and so its position."""

    lock = threading.RLock()


on_fork(after_in_child=lambda: setattr(_Position, "lock", threading.RLock()))


class OpenFile(RemoteFile):
    """It stays the user's: it is never closed, and its position is put back after each read."""

    def __init__(self, file: Any, stamp: RemoteStamp | None = None) -> None:
        super().__init__(file, stamp or RemoteStamp(public_name(file), 0, ""))
        if stamp is None:
            self._require_open("it")
            if not (hasattr(file, "seek") and getattr(file, "seekable", lambda: True)()):
                raise TypeError(
                    f"The open file {self.name!r} cannot seek, so it cannot be read in place. "
                    "Pass its path or URL, or io.BytesIO(file.read())."
                )
            with _Position.lock:
                position = file.tell()
                file.seek(0, os.SEEK_END)
                self.stamp = self.stamp._replace(size=file.tell())
                file.seek(position)

    def release(self) -> None:
        return None

    def _fetch(self, requests: Sequence[Request], label: str) -> None:
        self._require_open(label)
        for start, buffer in requests:
            count(REQUESTS, 1)
            count(BYTES_FETCHED, len(buffer))
            done = 0
            while done < len(buffer) and (data := self._read(start + done, len(buffer) - done)):
                buffer[done : done + len(data)] = data
                done += len(data)
            if done < len(buffer):
                self._change = "has shrunk"
        self.check(label)

    def _read(self, start: int, size: int) -> bytes:
        file = self._origin
        if (descriptor := _descriptor_of(file)) is not None:  # forked children share its position
            return read_at(descriptor, start, size)
        with _Position.lock:
            position = file.tell()
            file.seek(start)
            data: bytes = file.read(size)
            file.seek(position)
        return data

    def _require_open(self, label: str) -> None:
        if getattr(self._origin, "closed", False):
            raise StorageError(
                f"Cannot read {label}: the file {self.name!r} has been closed. Keep it open while "
                "the source is in use, or pass its path or URL."
            )


def local_path_of(file: Any) -> str | None:
    """The path of a plain open file, if that still leads to it."""
    with contextlib.suppress(OSError, ValueError):
        descriptor = _descriptor_of(file)
        if descriptor is not None and isinstance(file.name, str):
            file.flush()
            if os.path.samestat(os.stat(file.name), os.fstat(descriptor)):
                return file.name if os.path.isfile(file.name) else None
    return None


def _descriptor_of(file: Any) -> int | None:
    """Not by ``fileno`` alone: that of a gzip file leads to other bytes than its ``read``."""
    return file.fileno() if isinstance(getattr(file, "raw", file), io.FileIO) else None
