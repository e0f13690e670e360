"""Host memory for slabs. Fresh pages cost more than reading does, so buffers are reused."""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], np.ndarray]

_SMALLEST_POOLED_BYTES = 128 << 10  # malloc recycles anything smaller by itself
_HUGE_PAGE_BYTES = 2 << 20
_LEASES_UNTIL_STALE = 256


def fresh_pages(size: int) -> np.ndarray:
    """Bytes that take no memory until written, and go back to the system when dropped."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return np.empty(size, np.uint8)
    # Private, so that a forked child cannot write into its parent's batches.
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def allocate_unpooled(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_POOLED_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    return fresh_pages(size).view(dtype).reshape(shape)


@dataclass(eq=False)
class _Block:
    memory: np.ndarray
    returned_at: int = 0


class BufferPool:
    """Leases arrays, and takes one back when the last view or tensor of it has gone.

    A lease can end inside the garbage collector, on any thread and in a forked child. So there
    is no lock: each step is one atomic operation on a list or a dict.
    """

    def __init__(
        self,
        idle_limit: int,
        make: Callable[[int], np.ndarray] = fresh_pages,
        smallest: int = _SMALLEST_POOLED_BYTES,
    ) -> None:
        self._idle_limit = idle_limit
        self._make = make
        self._smallest = smallest
        self._idle: list[_Block] = []
        self._leases: dict[int, weakref.ref[np.ndarray]] = {}
        self._lease_count = 0

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < self._smallest or dtype.hasobject:
            return np.empty(shape, dtype)
        self._lease_count += 1
        block = self._reuse(size) or _Block(self._make(_rounded_up(size)))
        # NumPy points every view at this array, not past it, because its base is no array.
        lease = np.frombuffer(block.memory.data, np.uint8, size)
        pool = weakref.ref(self)

        def end_lease(_: object) -> None:
            if (owner := pool()) is not None:
                owner._take_back(block)

        self._leases[id(block)] = weakref.ref(lease, end_lease)
        return lease.view(dtype).reshape(shape)

    def close(self) -> None:
        """Free idle buffers now, and leased ones as they come back."""
        self._idle_limit = 0
        self._idle.clear()

    def _reuse(self, size: int) -> _Block | None:
        # Newest first: it is the likeliest to be in the processor's cache.
        fitting = [b for b in self._idle[::-1] if size <= b.memory.size <= 4 * size]
        for block in sorted(fitting, key=lambda b: b.memory.size):
            if self._remove(block):
                return block
        return None

    def _take_back(self, block: _Block) -> None:
        self._leases.pop(id(block), None)
        block.returned_at = self._lease_count
        self._idle.append(block)
        kept = 0
        for idle in self._idle[::-1]:
            kept += idle.memory.size
            stale = self._lease_count - idle.returned_at > _LEASES_UNTIL_STALE
            if stale or kept > self._idle_limit:
                self._remove(idle)

    def _remove(self, block: _Block) -> bool:
        try:
            self._idle.remove(block)
        except ValueError:  # another thread was first
            return False
        return True


def _rounded_up(size: int) -> int:
    step = 1 << max(size.bit_length() - 4, 0)
    return -(-size // step) * step
