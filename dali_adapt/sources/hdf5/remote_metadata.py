"""What h5py reads a remote file through."""

from __future__ import annotations

import weakref
from typing import Any

import h5py

from ...errors import StorageError
from ...runtime.process import first_at_exit
from ...storage.remote import RemoteFile

_handles: weakref.WeakValueDictionary[int, h5py.File] = weakref.WeakValueDictionary()


class Mishaps:
    """What HDF5 may hide, or word as a missing object."""

    failure: StorageError | None = None
    met_a_link = False


class _Metadata:
    """HDF5 opens the target of an external link through the linking file's own file object. It
    would then read this file in place of that one, so the signature shows only once."""

    superblock = -1  # where it is, once the file is open

    def __init__(self, remote: RemoteFile, mishaps: Mishaps) -> None:
        self._file, self._mishaps = remote.open(), mishaps
        self.read, self.seek, self.tell = self._file.read, self._file.seek, self._file.tell

    def readinto(self, buffer: Any) -> int:
        if self.tell() == self.superblock:
            self._mishaps.met_a_link = True
            (out := memoryview(buffer).cast("B"))[:] = bytes(len(buffer))
            return len(out)
        try:
            return self._file.readinto(buffer)
        except StorageError as error:
            self._mishaps.failure = type(error)(*error.args)  # its frames would keep the file open
            raise

    def __repr__(self) -> str:
        return repr(self._file)


def open_remote(remote: RemoteFile, mishaps: Mishaps) -> h5py.File:
    handle = h5py.File(metadata := _Metadata(remote, mishaps), "r")
    metadata.superblock = handle.userblock_size
    _handles[id(handle)] = handle
    first_at_exit(_close_all)
    return handle


def _close_all() -> None:
    """HDF5 would close them after Python has ended, and call into it."""
    for handle in list(_handles.values()):
        handle.close()
