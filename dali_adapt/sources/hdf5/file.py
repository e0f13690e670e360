"""One HDF5 file, and the two ways into it: h5py, and its plain bytes."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import h5py
import numpy as np

from ...errors import DataError, StorageError, missing_file
from ...runtime.process import on_fork
from ...storage.base import ByteSource, format_of
from ...storage.files import LocalFile
from ...storage.readahead import storage_is_cold
from ...storage.remote import RemoteFile
from ..paths import HOW_TO_READ, Pattern, StorageOptions, locate, reopened
from .remote_metadata import Mishaps, open_remote

Ranges = Callable[[], tuple[np.ndarray, np.ndarray]]  # starts and stops, in any order

LINKS_OF_REMOTE_FILES = (
    "External links of a remote file are not followed. Name the linked file as path=, or download "
    "both."
)
_MOST_OPEN_HANDLES = 32
_OTHER_DATA = ("a NumPy file", "a SQLite database", "a classic netCDF file")

_handle_holders: OrderedDict[int, weakref.ref[HDF5File]] = OrderedDict()


class HDF5File:
    """Holds no descriptor between reads, except a few recently used h5py handles."""

    def __init__(self, origin: str | RemoteFile) -> None:
        self.path = origin if isinstance(origin, str) else origin.name
        self.remote = None if isinstance(origin, str) else origin
        self.mishaps = Mishaps()
        handle = self._open()
        # A writer in this process shares its unflushed changes with h5py, but not with the disk.
        self.written_here = handle.mode != "r"
        self.swmr = bool(handle.swmr_mode)
        on_disk, live = handle.driver == "sec2", self.written_here or self.swmr
        self.plain = on_disk or self.remote is not None
        status = os.fstat(handle.id.get_vfd_handle()) if on_disk and os.name == "posix" else None
        self.bytes: ByteSource = self.remote or LocalFile(self.path, status, live=live)
        self._handle: h5py.File | None = None
        self._hold(handle)

    def handle(self) -> h5py.File:
        handle = self._handle
        if handle is None:
            handle = self._open()
            self.check("it")
            self._hold(handle)
        return handle

    @property
    def stamp(self) -> Any:
        return self.bytes.stamp

    def check(self, label: str) -> None:
        try:
            self.bytes.check(label)
        except DataError:
            self.release()
            raise

    def mapped(self, label: str) -> np.ndarray | None:
        """None where the file cannot be mapped, which may change as others are."""
        try:
            return self.bytes.map(label)
        except OSError:
            return None

    def mapped_at(self, ranges: Ranges, label: str) -> np.ndarray | None:
        """As ``mapped``, for a read of these ranges. Of a remote file, only they are there."""
        if self.remote is not None:
            with contextlib.suppress(OSError):  # no room for so many addresses
                return self.remote.sparse_copy(*ranges(), label)
        elif (mapping := self.mapped(label)) is not None:
            if storage_is_cold():
                starts, stops = ranges()
                order = np.argsort(starts)
                self.bytes.will_need(starts[order], stops[order], label, None)
            return mapping
        return None

    def drop_handle(self) -> None:
        """Unlock the file. h5py closes it once the reads under way have ended."""
        self._handle = None
        _handle_holders.pop(id(self), None)

    def release(self) -> None:
        self.drop_handle()
        self.bytes.release()

    def _open(self) -> h5py.File:
        if (remote := self.remote) is None:
            return _open(self.path)
        try:
            return open_remote(remote, self.mishaps)
        except OSError as error:
            cause = _cause(error, bytes(remote.read(0, 16)))
            raise DataError(f"Cannot open {self.path!r}: {cause} ({error})") from error

    def _hold(self, handle: h5py.File) -> None:
        self._handle = handle
        _handle_holders[id(self)] = weakref.ref(self)
        _drop_handles(keep=_MOST_OPEN_HANDLES)


def _drop_handles(keep: int = 0) -> None:
    with contextlib.suppress(KeyError):  # another thread has emptied it
        while len(_handle_holders) > keep:
            if (holder := _handle_holders.popitem(last=False)[1]()) is not None:
                holder.drop_handle()


# After h5py's own hook, which frees its lock. An inherited handle would keep the file locked.
on_fork(after_in_child=_drop_handles)


def _open(path: str) -> h5py.File:
    if not os.path.exists(path):
        raise missing_file(path)
    if os.path.isdir(path):
        pattern = os.path.join(path, "*.h5")
        raise DataError(f"{path!r} is a folder. Name a file, or a pattern such as {pattern!r}.")
    options: dict[str, Any] = {}
    lockings = [False, True]
    while True:
        try:
            return h5py.File(path, "r", **options)
        except PermissionError:
            raise
        except OSError as error:
            # Only on these words: under SWMR, HDF5 would open a file that is cut short.
            if "swmr" not in options and ("SWMR" in str(error) or "for write" in str(error)):
                options["swmr"] = True
            elif lockings and "flag values don't match" in str(error):
                options["locking"] = lockings.pop(0)  # as another handle in this process has it
            else:
                cause = _cause(error, _start_of(path))
                raise DataError(f"Cannot open {path!r}: {cause} ({error})") from error


def _start_of(path: str) -> bytes:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(16)
    return b""


def _cause(error: OSError, start: bytes) -> str:
    if "signature not found" in str(error) and (kind := format_of(start) or "") in _OTHER_DATA:
        return f"it is {kind}, not an HDF5 file. {HOW_TO_READ[kind]}"
    for sign, cause in (
        ("signature not found", "it is not an HDF5 file. Check the path, and that it is whole."),
        ("truncated file", "it is cut short. Copy or write it again."),
        ("unable to lock", "another program is writing it. Let it finish, or have it use SWMR."),
        ("for write", "it is open for writing, or its writer crashed. Close it, or run h5clear."),
    ):
        if sign in str(error):
            return cause
    return "HDF5 cannot read it, so it may be damaged. Try a fresh copy."


class OpenFiles:
    """The files met while one source is made, each opened once. Use it in a ``with`` block."""

    def __init__(
        self, storage_options: StorageOptions = None, saved: Iterable[tuple[Any, ...]] = ()
    ) -> None:
        """``saved`` are the remote files of an earlier one."""
        self._options = storage_options
        remote = (reopened(one, storage_options) for one in saved)
        self._remote = {file.name: file for file in remote}
        self._files: dict[str, HDF5File] = {}
        self.names_by_address: dict[HDF5File, dict[Any, bytes]] = defaultdict(dict)

    def __getitem__(self, path: str) -> HDF5File:
        path = path if path in self._remote else os.path.abspath(path)
        if path not in self._files:
            self._files[path] = HDF5File(self._remote.get(path, path))
        return self._files[path]

    def find(self, patterns: Iterable[Pattern]) -> list[str]:
        """The name that each file goes by here. That of a remote file holds no secret."""
        found = locate(patterns, self._options)
        self._remote.update({one.name: one for one in found if isinstance(one, RemoteFile)})
        return [one.name if isinstance(one, RemoteFile) else one for one in found]

    def saved(self) -> list[tuple[Any, ...]]:
        return [file.saved() for file in self._remote.values()]

    def __enter__(self) -> OpenFiles:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """A failed request counts, even where h5py has taken it for something that is missing."""
        self.drop_handles()
        mishaps = [file.mishaps for file in self._files.values()]
        failure = next((one.failure for one in mishaps if one.failure), None)
        if error or failure:
            for remote in self._remote.values():
                remote.release()
        if failure and isinstance(error, Exception | None) and not isinstance(error, StorageError):
            raise failure from None
        if type(error) is DataError and any(one.met_a_link for one in mishaps):
            raise DataError(f"{LINKS_OF_REMOTE_FILES} {error}") from None

    def drop_handles(self) -> None:
        for file in self._files.values():
            file.drop_handle()
