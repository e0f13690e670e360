"""Read-only mappings of files."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from functools import cache
from typing import Any

import numpy as np

_MOST_MAPPINGS = 30_000  # Linux allows a process 65,530, and malloc needs its share
_mappings: weakref.WeakSet[_Mapping] = weakref.WeakSet()


def map_file(descriptor: int, size: int) -> np.ndarray:
    """The first ``size`` bytes of a file. The descriptor may be closed afterwards."""
    if os.name != "posix":
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    if len(_mappings) >= _MOST_MAPPINGS:
        raise OSError("too many files are mapped")
    return np.asarray(_Mapping(descriptor, size))


class _Mapping:
    """Python's own mmap holds a descriptor for each file, and thousands would exhaust them."""

    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, True),
        }
        # Not at exit, when a reader thread may still be gathering.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False
        _mappings.add(self)


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_int64]
    libc.mmap.restype = pointer
    libc.munmap.argtypes = [pointer, size]
    return libc
