"""By simulation: what one rank spends on listing every row of its epoch. Nothing is read."""

from __future__ import annotations

import time
import tracemalloc
from collections import deque

import numpy as np

from dali_adapt import ArraySource, DaliLoader

CASES = [(10**6, 1), (10**9, 1024), (10**9, 64)]
CHUNK_ROWS = 4096


class Stored:
    """Rows of 1 KiB that exist in name only."""

    dtype = np.dtype(np.uint8)

    def __init__(self, rows: int, chunk_rows: int) -> None:
        self.shape, self.chunks = (rows, 1024), (chunk_rows, 1024)

    def __getitem__(self, rows: slice) -> np.ndarray:
        raise AssertionError("planning must not read")


def plan(rows: int, ranks: int, chunk_rows: int) -> None:
    source = ArraySource(Stored(rows, chunk_rows))
    options = {"shard": (ranks // 2, ranks), "memory_limit": "900MB"}
    deque(DaliLoader(source, 1024, shuffle=True, **options).sampler, maxlen=0)


def main() -> None:
    print("| Shuffle | Rows | Ranks | Rows of one rank | Seconds | Peak MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for kind, chunk_rows in (("uniform", 1), ("blocks", CHUNK_ROWS)):
        for rows, ranks in CASES:
            started = time.perf_counter()
            plan(rows, ranks, chunk_rows)
            seconds = time.perf_counter() - started
            tracemalloc.start()
            plan(rows, ranks, chunk_rows)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            own = -(-rows // ranks)
            print(f"| {kind} | {rows:,} | {ranks:,} | {own:,} | {seconds:.2f} | {peak / 1e6:.1f} |")


if __name__ == "__main__":
    main()
