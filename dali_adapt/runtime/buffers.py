"""Host memory for slabs. Fresh pages cost more than reading does, so buffers are reused."""

from __future__ import annotations

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..errors import describe_bytes

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], np.ndarray]

_SMALLEST_POOLED_BYTES = 128 << 10  # malloc recycles anything smaller by itself
_HUGE_PAGE_BYTES = 2 << 20
_LEASES_UNTIL_STALE = 256


def fresh_pages(size: int) -> np.ndarray:
    """Bytes that take no memory until written, and go back to the system when dropped."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return np.empty(size, np.uint8)
    # Private, so that a forked child cannot write into its parent's batches.
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(
            f"The loader cannot get {describe_bytes(size)} of memory for its rows ({error}). Lower "
            "batch_size or memory_limit, leave cache out, or raise the process's limit."
        ) from error
    if size >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def allocate_unpooled(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_POOLED_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    return fresh_pages(size).view(dtype).reshape(shape)


def flat_bytes(values: np.ndarray | np.generic) -> np.ndarray:
    """In C order. It is a copy only where they do not lie so."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


class BufferPool:
    """Leases arrays, and takes one back when the last view or tensor of it has gone.

    It holds ``limit`` bytes at most. Beyond that it forgets its oldest buffers, and each of those
    goes with its lease. No Python runs when a lease ends: that is mostly on the loop's thread,
    where it would cost time and could swallow a Ctrl-C.
    """

    def __init__(
        self,
        limit: int,
        make: Callable[[int], np.ndarray] = fresh_pages,
        smallest: int | None = None,
    ) -> None:
        self._limit = limit
        self._make = make
        self._smallest = smallest or _SMALLEST_POOLED_BYTES
        self._blocks: list[_Block] = []  # the one that was leased last is last
        self._lease_count = 0
        self._lock = threading.Lock()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < self._smallest or dtype.hasobject:
            return np.empty(shape, dtype)
        with self._lock:
            memory = self._reuse(size)
        if memory is None:
            memory = self._make(_rounded_up(size))
        # NumPy points every view at this array, not past it, because its base is no array.
        lease = np.frombuffer(memory.data, np.uint8, size)
        with self._lock:
            self._lease_count += 1
            self._blocks.append(_Block(memory, weakref.ref(lease), self._lease_count))
            self._forget_surplus()
        return lease.view(dtype).reshape(shape)

    def close(self) -> None:
        """Free idle buffers now, and leased ones as they come back. The collector may call it."""
        self._limit, self._blocks = 0, []

    def _reuse(self, size: int) -> np.ndarray | None:
        blocks = self._blocks
        # The newest of the smallest: it is the likeliest to be in the processor's cache.
        fitting = [
            (block.memory.size, -place)
            for place, block in enumerate(blocks)
            if block.lease() is None and size <= block.memory.size <= 4 * size
        ]
        return blocks.pop(-min(fitting)[1]).memory if fitting else None

    def _forget_surplus(self) -> None:
        blocks = self._blocks
        held = sum(block.memory.size for block in blocks)
        while blocks and (
            held > self._limit or self._lease_count - blocks[0].leased_at > _LEASES_UNTIL_STALE
        ):
            held -= blocks.pop(0).memory.size


class _Block(NamedTuple):
    memory: np.ndarray
    lease: weakref.ref[np.ndarray]
    leased_at: int


def _rounded_up(size: int) -> int:
    step = 1 << max(size.bit_length() - 4, 0)
    return -(-size // step) * step


class AppendBuffer:
    """Bytes that are appended piece by piece. What ``contents`` has returned stays valid."""

    descriptor: int | None = None  # of the file that holds them, where one does

    def __init__(self, expected_bytes: int) -> None:
        self._memory = self._allocate(expected_bytes)
        self._used = 0

    def append(self, values: np.ndarray) -> None:
        data = flat_bytes(values)
        self._write(data)
        self._used += len(data)

    def contents(self, dtype: np.dtype[Any]) -> Any:
        """All that has been appended, as one flat array or tensor."""
        return self._memory[: self._used].view(dtype)

    def _allocate(self, size: int) -> Any:
        return fresh_pages(max(1, size))

    def _write(self, data: Any) -> None:
        end = self._used + len(data)
        if end > len(self._memory):
            larger = self._allocate(end * 3 // 2)
            larger[: self._used] = self._memory[: self._used]
            self._memory = larger
        self._memory[self._used : end] = data
