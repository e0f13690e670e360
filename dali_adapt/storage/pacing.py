"""The sizes that suit requests, for those who plan reads. Orders depend on the blocks' sizes."""

from __future__ import annotations

from collections.abc import Iterable

from .base import Watched
from .remote import RemoteStamp

FETCHED_AT_ONCE_BYTES = 2 << 20  # by one thread that fills a window
LARGE_ROW_BYTES = 4 << 20  # one such row makes several requests, and needs no block
_MOST_FETCHING_THREADS = 32
# Blocks of half this size cost half as much again in processor time.
_LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 1 << 20, 8 << 20
_BLOCKS_FOR_A_FULL_MIX = 1024


def any_remote(files: Iterable[Watched]) -> bool:
    return any(isinstance(file.stamp, RemoteStamp) for file in files)


def blocks_in_a_window(window_bytes: int, fewest: int) -> int:
    """So few that each is worth a request, as long as the window still mixes the ``fewest``."""
    wanted = min(max(window_bytes // _BLOCKS_FOR_A_FULL_MIX, _LEAST_BLOCK_BYTES), _MOST_BLOCK_BYTES)
    return max(window_bytes // wanted, fewest)


def fetching_threads(memory_limit: int, scratch_bytes: int) -> int:
    """They mostly wait, so only the memory that each may hold limits their number."""
    each = FETCHED_AT_ONCE_BYTES + scratch_bytes
    return max(1, min(_MOST_FETCHING_THREADS, memory_limit // 4 // each))
