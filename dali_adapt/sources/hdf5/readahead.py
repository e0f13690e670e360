"""Telling the kernel which bytes come next, so that many reads are in flight at once."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np

_GAP_BYTES = 32 << 10
_QUIET_CHECKS = 8


class _Storage:
    """A hint costs a system call, so hints are given only while the process reads from storage."""

    activity = -1
    quiet_checks = 0


def storage_is_cold() -> bool:
    if not hasattr(os, "posix_fadvise"):
        return False
    import resource  # wherever posix_fadvise is

    usage = resource.getrusage(resource.RUSAGE_SELF)
    activity = usage.ru_inblock + usage.ru_majflt
    _Storage.quiet_checks = _Storage.quiet_checks + 1 if activity == _Storage.activity else 0
    _Storage.activity = activity
    return _Storage.quiet_checks < _QUIET_CHECKS


def merged(starts: np.ndarray, stops: np.ndarray, most_bytes: int) -> Iterator[tuple[int, int]]:
    """Group ascending byte ranges that are neighbours. Yields each group's first and last index."""
    apart = (starts[1:] - stops[:-1] > _GAP_BYTES) | (np.diff(starts // most_bytes) > 0)
    lasts = np.flatnonzero(apart)
    return zip([0, *(lasts + 1).tolist()], [*lasts.tolist(), len(starts) - 1], strict=True)


def will_need(descriptor: int, starts: np.ndarray, stops: np.ndarray) -> None:
    """Start reading these ascending byte ranges into the page cache, without waiting."""
    for first, last in merged(starts, stops, 1 << 20):
        start = int(starts[first])
        os.posix_fadvise(descriptor, start, int(stops[last]) - start, os.POSIX_FADV_WILLNEED)
