"""Telling the kernel which bytes come next, so that many reads are in flight at once."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

_GAP_BYTES = 32 << 10  # reading this much in vain is cheaper than another call
_HINT_BYTES = 1 << 20  # Linux cuts a longer hint short
_QUIET_CHECKS = 8
_MOST_SWEPT_BYTES = 512 << 20
_STRETCH_BYTES = 32 << 20


class _Storage:
    """A hint costs a system call, so hints are given only while the process reads from storage."""

    activity = -1
    quiet_checks = 0


def storage_is_cold() -> bool:
    if not hasattr(os, "posix_fadvise"):
        return False
    activity = _storage_activity()
    _Storage.quiet_checks = _Storage.quiet_checks + 1 if activity == _Storage.activity else 0
    _Storage.activity = activity
    return _Storage.quiet_checks < _QUIET_CHECKS


def _storage_activity() -> int:
    import resource  # wherever posix_fadvise is

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt


def neighbours(starts: np.ndarray, stops: np.ndarray, most_bytes: int) -> Iterator[tuple[int, int]]:
    """Group ascending byte ranges that are worth one read. Yields each group's bounds."""
    apart = (starts[1:] - stops[:-1] > _GAP_BYTES) | (np.diff(starts // most_bytes) > 0)
    return pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(starts)] if len(starts) else [])


def will_need(descriptor: int, starts: np.ndarray, stops: np.ndarray) -> None:
    """Start reading these ascending byte ranges into the page cache, without waiting."""
    for first, after in neighbours(starts, stops, _HINT_BYTES):
        _hint(descriptor, int(starts[first]), int(stops[after - 1]))


class Sweep:
    """Reads a small, cold dataset from front to back once a shuffle starts on it.

    An epoch needs every byte anyway, and long reads are several times cheaper than scattered ones.
    The first batch does not wait for it, and a large dataset would keep the second one too long.
    """

    def __init__(self) -> None:
        self._was_cold = False
        self._stretches: Iterator[int] | None = None

    def will_need(self, descriptor: int, starts: np.ndarray, stops: np.ndarray) -> None:
        low, high = int(starts[0]), int(stops[-1])
        if self._was_cold and high - low <= _MOST_SWEPT_BYTES:
            # Shared, so that all threads help. Hints would get smaller pages, at half the speed.
            self._stretches = self._stretches or iter(range(low, high, _STRETCH_BYTES))
            for stretch in self._stretches:
                scratch = bytearray(_HINT_BYTES)
                for at in range(stretch, min(stretch + _STRETCH_BYTES, high), len(scratch)):
                    os.preadv(descriptor, [scratch], at)
        before = _storage_activity()
        will_need(descriptor, starts, stops)
        self._was_cold = _storage_activity() > before


def _hint(descriptor: int, start: int, stop: int) -> None:
    for at in range(start, stop, _HINT_BYTES):
        os.posix_fadvise(descriptor, at, min(_HINT_BYTES, stop - at), os.POSIX_FADV_WILLNEED)
