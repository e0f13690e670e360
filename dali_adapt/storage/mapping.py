"""Read-only mappings of files."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from functools import cache
from typing import Any

import numpy as np

from .bus_errors import BusErrorGuard

_MOST_MAPPINGS = 30_000  # Linux allows a process 65,530, and malloc needs its share
_MAP_FIXED = 0x10
_mappings: dict[int, tuple[int, FileMapping.Health]] = {}  # by address, with their sizes


class FileMapping:
    """A file's mapping, made when it is needed. A read that has faulted has seen zeros."""

    class Health:
        has_faulted = False

    def __init__(self) -> None:
        self.health = self.Health()
        self._bytes: np.ndarray | None = None

    def of_at_least(self, size: int) -> np.ndarray | None:
        """For a read that starts now."""
        _guard.install()
        mapped = self._bytes
        return mapped if mapped is not None and len(mapped) >= size else None

    def make(self, descriptor: int, size: int) -> np.ndarray:
        """Of the first ``size`` bytes. The descriptor may be closed afterwards."""
        if os.name != "posix":
            mapped = np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
        elif len(_mappings) >= _MOST_MAPPINGS:
            raise OSError("too many files are mapped")
        else:
            mapped = np.asarray(_Pages(descriptor, size, self.health))
        self._bytes = mapped
        return mapped

    def release(self) -> None:
        self._bytes = None


class _Pages:
    """Python's own mmap holds a descriptor for each file, and thousands would exhaust them."""

    def __init__(self, descriptor: int, size: int, health: FileMapping.Health) -> None:
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, True),
        }
        _mappings[address] = size, health
        # Not at exit, when a reader thread may still be gathering.
        weakref.finalize(self, _unmap, address).atexit = False


def _unmap(address: int) -> None:
    _libc().munmap(address, _mappings.pop(address)[0])


def _replace_by_zeros(faulting: int) -> bool:
    for address, (size, health) in _mappings.copy().items():
        if address <= faulting < address + size:
            health.has_faulted = True
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            return bool(_libc().mmap(address, size, mmap.PROT_READ, flags, -1, 0) == address)
    return False


_guard = BusErrorGuard(_replace_by_zeros)


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_int64]
    libc.mmap.restype = pointer
    libc.munmap.argtypes = [pointer, size]
    return libc
