"""The ``cache_key`` argument: a cache on disk that lasts, and that processes share.

    KEY.dali-cache/
        lock           held by whoever fills it
        filling-*/     becomes ``rows`` by one rename, once all of it is on the disk
        rows/          manifest.json, and a file of plain bytes for each array that it lists

``rows`` never changes, so it is read without the lock.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import stat
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..errors import DataError
from ..runtime.buffers import flat_bytes
from ..runtime.formatting import progress_bar
from ..runtime.process import on_fork
from ..storage.files import Stamp
from ..storage.mapping import FileMapping
from .columns import CachedColumn, CachedDense, CachedPickles, CachedRagged, Filled
from .fingerprint import DIFFERENCES, Fingerprint
from .media import Disk
from .sparse import CachedSparse

VERSION = 1
SUFFIX = ".dali-cache"

_KINDS: dict[str, type[CachedDense] | type[CachedRagged]] = {
    "dense": CachedDense,
    "ragged": CachedRagged,
    "pickles": CachedPickles,
    "sparse": CachedSparse,
}
_MOST_KEY_BYTES = 200
_POLL_SECONDS, _SECONDS_BETWEEN_NEWS = 0.02, 5


def checked_key(key: Any, cache: str | None) -> str | None:
    if key is None:
        return None
    if not isinstance(key, str):
        raise TypeError(f"cache_key must be a string, not a {type(key).__name__}")
    if cache != "disk":
        raise ValueError(f'cache_key is for cache="disk", but cache is {cache!r}')
    if "/" in key or "\\" in key:  # it is not shown, since it may be a URL with a password
        raise ValueError(
            'cache_key is a name such as "train-v2", and this one holds a path separator. Pass '
            "the folder as cache_dir."
        )
    if not (key.isprintable() and 0 < len(key.encode()) <= _MOST_KEY_BYTES):
        raise ValueError(f"cache_key must be printable text of 1 to {_MOST_KEY_BYTES} bytes")
    if os.name != "posix":
        raise ValueError("cache_key needs the file locks of Linux or macOS. Leave it out.")
    return str(key)


def entry_path(folder: str | None, key: str) -> Path:
    return Path(folder or tempfile.gettempdir(), key + SUFFIX)


class Entry(Disk):
    ways_out = (
        f"Free some space, such as that of old *{SUFFIX} folders there, or give cache_dir a "
        "folder on a larger disk."
    )

    def __init__(self, folder: str | None, key: str) -> None:
        super().__init__(folder)
        self._path = entry_path(folder, key)
        self._rows = self._path / "rows"
        self._filling: Path | None = None

    def require_room(self, size: float) -> None:
        if self._filling or not self._path.exists():  # else it may have taken its room already
            super().require_room(size)

    def new_file(self) -> IO[bytes]:
        assert self._filling is not None
        return tempfile.NamedTemporaryFile(
            buffering=0, prefix="", suffix=".bin", dir=self._filling, delete=False
        )

    def kept(self, fill: Callable[[], Filled], identify: Callable[[], Fingerprint]) -> Filled:
        fingerprint = identify()
        with self.writing():
            self._path.mkdir(0o700, exist_ok=True)
            self._require_own()
        if not self._rows.exists():
            with self._turn():
                if not self._rows.exists():
                    self._fill(fill, fingerprint)
        try:
            return self._open(fingerprint)
        except DataError:
            raise
        except (FileNotFoundError, NotADirectoryError, KeyError, TypeError, ValueError) as error:
            raise self._refused(f"is damaged ({type(error).__name__}: {error})") from None

    def _require_own(self) -> None:
        """Where anybody can make one, a stranger's could hold wrong rows, or pickled code."""
        is_public = os.stat(self.folder).st_mode & stat.S_IWOTH
        owners = {self._path.lstat().st_uid, self._path.stat().st_uid}
        if (is_public and owners != {os.geteuid()}) or not os.access(self._path, os.X_OK):
            raise DataError(
                f"The cache {str(self._path)!r} belongs to another user. Choose another cache_key "
                "or cache_dir."
            )

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """The kernel frees the lock of a process that dies, however it dies."""
        import fcntl

        with self.writing():
            lock = open(self._path / "lock", "ab", buffering=0)  # noqa: SIM115

        def is_taken() -> bool:
            with self.writing():
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return False
            return True

        _locks.add(lock)
        words = "Waiting for another process to fill the cache: {elapsed}"
        options = {"delay": _SECONDS_BETWEEN_NEWS, "mininterval": _SECONDS_BETWEEN_NEWS}
        with lock:
            with progress_bar(bar_format=words, miniters=0, **options) as bar:
                while not (self._rows.exists() or is_taken()):
                    time.sleep(_POLL_SECONDS)
                    bar.update(0)
            yield

    def _fill(self, fill: Callable[[], Filled], fingerprint: Fingerprint) -> None:
        with self.writing():
            for abandoned in self._path.glob("filling-*"):
                shutil.rmtree(abandoned)
            self.measure_room()
            self._filling = folder = Path(tempfile.mkdtemp(prefix="filling-", dir=self._path))
        try:
            filled = fill()
            with self.writing():
                self._save(filled, fingerprint, folder)
                folder.rename(self._rows)
                _flush(self._path)
        finally:
            self._filling = None
            self.discard()
            shutil.rmtree(folder, ignore_errors=True)

    def _save(self, filled: Filled, fingerprint: Fingerprint, folder: Path) -> None:
        used = {folder / "manifest.json"}

        def saved(array: np.ndarray, file: Any = None) -> dict[str, Any]:
            """``file`` holds the array already."""
            if file is None:
                with self.new_file() as new, open(file := new.name, "wb") as buffered:
                    buffered.write(flat_bytes(array).data)
            used.add(path := Path(file))
            dtype = np.lib.format.dtype_to_descr(array.dtype)
            return {"file": path.name, "dtype": dtype, "shape": array.shape}

        def listed(column: CachedColumn) -> dict[str, Any]:
            assert isinstance(column, (CachedDense, CachedRagged))
            kind = next(name for name, kind in _KINDS.items() if type(column) is kind)
            values, *tables = column.arrays()
            return {"kind": kind, "arrays": [saved(values, column.file), *map(saved, tables)]}

        manifest = {
            "version": VERSION,
            "fingerprint": fingerprint,
            "columns": list(map(listed, filled.columns)),
            "places": None if filled.places is None else saved(filled.places),
            "bytes": filled.nbytes,
        }
        (folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n", "ascii")
        for path in list(folder.iterdir()):
            if path not in used:  # of a column that was stored again in another form
                path.unlink()
        for path in (*used, folder):
            _flush(path)

    def _open(self, fingerprint: Fingerprint) -> Filled:
        manifest = json.loads((self._rows / "manifest.json").read_bytes())
        if (version := manifest["version"]) != VERSION:
            raise self._refused(
                f"has format version {version!r}, which needs a newer dali_adapt than this one"
            )
        for part, difference in DIFFERENCES.items():
            if manifest["fingerprint"].get(part) != fingerprint.get(part):
                raise self._refused(f"is of other data: it was filled {difference}")
        files: list[_MappedFile] = []

        def mapped(listed: dict[str, Any]) -> np.ndarray:
            files.append(file := _MappedFile(self._rows / Path(listed["file"]).name, self._refused))
            return file.array(np.lib.format.descr_to_dtype(listed["dtype"]), listed["shape"])

        columns: list[CachedColumn] = []
        for listed in manifest["columns"]:
            column, first = _KINDS[listed["kind"]](self, ""), len(files)
            column.restore(*map(mapped, listed["arrays"]))
            column.descriptor = files[first].descriptor
            columns.append(column)
        places = manifest["places"] and mapped(manifest["places"])
        return Filled(columns, places, manifest["bytes"], files)

    def _refused(self, problem: str) -> DataError:
        return DataError(
            f"The cache {str(self._path)!r} {problem}. Remove that folder to have it filled again, "
            "or choose another cache_key."
        )


class _MappedFile:
    """It stays open, so removing the entry does not disturb those who are reading it."""

    def __init__(self, path: Path, refused: Callable[[str], DataError]) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.stamp = Stamp.of(str(path), os.fstat(self.descriptor))
        self._mapping, self._refused = FileMapping(), refused

    def array(self, dtype: np.dtype[Any], shape: list[int]) -> np.ndarray:
        if (size := math.prod(shape) * dtype.itemsize) != self.stamp.size:
            raise ValueError(f"a file has {self.stamp.size:,} bytes in place of {size:,}")
        if not size:
            return np.empty(shape, dtype)
        self.before_reading()
        return self._mapping.make(self.descriptor, size).view(dtype).reshape(shape)

    def before_reading(self) -> None:
        """A file that has shrunk then reads as zeros, which ``check`` finds, and kills nobody."""
        self._mapping.of_at_least(0)

    def check(self, label: str) -> None:
        status = os.fstat(self.descriptor)
        is_same = (status.st_size, status.st_mtime_ns) == (self.stamp.size, self.stamp.written_at)
        if self._mapping.health.has_faulted or not is_same:
            raise self._refused("has been written to or has become unreadable while it was in use")

    def release(self) -> None:
        pass


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _close_locks() -> None:
    for lock in list(_locks):
        lock.close()


# A worker that inherited one would hold it on after its parent was killed.
_locks: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()
on_fork(after_in_child=_close_locks)
