"""Surviving SIGBUS, which a read gets from a mapped file that has shrunk or become unreachable.

The handler puts zeros in place of the mapping and marks it. The read then finishes, and the check
that follows every read raises. It is written in Python so that it is there from the first read on,
with or without kernels. That is safe since our own faults interrupt only loops that copy or decode.
"""

from __future__ import annotations

import ctypes
import platform
import signal
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

# Where the structures below are those of the C library.
_IS_SUPPORTED = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64", "ppc64le")
_SA_SIGINFO = 4


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _SignalInfo(ctypes.Structure):
    _fields_ = (
        ("number", ctypes.c_int),
        ("errno", ctypes.c_int),
        ("code", ctypes.c_int),  # above zero for a fault, and not for a signal that was sent
        ("address", ctypes.c_size_t),
    )


class BusErrorGuard:
    """``mend`` gets the address of a fault, and says whether the read can now go on."""

    def __init__(self, mend: Callable[[int], bool]) -> None:
        self._mend = mend
        self._displaced: list[_Action] = []
        word = ctypes.c_size_t
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_int, word, word)(self._handle)
        self._action = _Action(ctypes.cast(self._callback, ctypes.c_void_p), flags=_SA_SIGINFO)

    def install(self) -> None:
        """Before each read, since faulthandler and DataLoader's workers install their own."""
        if _IS_SUPPORTED:
            _libc().sigaction(
                signal.SIGBUS, ctypes.byref(self._action), ctypes.byref(was := _Action())
            )
            if was.handler != self._action.handler:
                self._displaced.append(was)

    def _handle(self, number: int, info_address: int, context: int) -> None:
        info = _SignalInfo.from_address(info_address)
        if info.code > 0 and self._mend(info.address):
            return
        # Step aside. A fault happens again by itself, and a signal is sent again.
        before = self._displaced.pop() if self._displaced else _Action()
        _libc().sigaction(number, ctypes.byref(before), None)
        if info.code <= 0:
            _libc()["raise"](number)


@cache
def _libc() -> Any:
    return ctypes.PyDLL(None)  # keeps the GIL
