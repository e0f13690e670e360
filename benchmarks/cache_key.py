"""Four ranks with one ``cache_key``, twice: what each run reads, holds, and waits for at its start.

Run it as ``python -m benchmarks.cache_key``. It needs Linux, whose /proc tells who shares a page.
"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import psutil

from dali_adapt import DaliLoader, HDF5Source
from dali_adapt.sources.column import Column

from .datasets import smooth_images
from .measure import compile_kernels

RANKS, BATCH_SIZE, SHAPE = 4, 64, (1, 440, 400)


class Rank(NamedTuple):
    first_batch_seconds: float  # from before the source is made; imports, DALI's too, are done
    rows_decoded: int
    mapped_bytes: int  # of the cache; a page that several ranks map is divided among them
    rows: list[int]


def _rank(path: Path, rank: int, barrier: Any) -> Rank:
    decoded, read = [], Column.read_checked

    def counted(column: Column, rows: np.ndarray, allocate: Any) -> Any:
        decoded.append(len(rows) * (column.row_type.shape == SHAPE))
        return read(column, rows, allocate)

    Column.read_checked = counted  # stats() leaves a cache's filling out
    barrier.wait()
    started = time.perf_counter()
    options = {"cache": "disk", "cache_dir": path.parent, "cache_key": "scans", "device": "cpu"}
    source = HDF5Source(path, ["x", "y"])
    with DaliLoader(source, BATCH_SIZE, True, shard=(rank, RANKS), **options) as loader:
        rows = next(batches := iter(loader))[1].tolist()
        seconds = time.perf_counter() - started
        rows += [row for _, y in batches for row in y.tolist()]
        barrier.wait()
        mapped = sum(one.pss for one in psutil.Process().memory_maps() if ".dali-cache" in one.path)
        barrier.wait()
    return Rank(seconds, sum(decoded), mapped, rows)


def _run(path: Path) -> list[Rank]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.measure", "dali_adapt.backends.dali.executor"])
    with context.Manager() as manager, ProcessPoolExecutor(RANKS, context) as pool:
        barrier = manager.Barrier(RANKS, timeout=600)
        return list(pool.map(_rank, [path] * RANKS, range(RANKS), [barrier] * RANKS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1536)
    parser.add_argument("--data", help="the folder to work in; default: the temporary folder")
    arguments = parser.parse_args()
    compile_kernels()
    with tempfile.TemporaryDirectory(dir=arguments.data) as folder:
        with h5py.File(path := Path(folder, "scans.h5"), "w") as file:
            images = smooth_images(np.random.default_rng(0), arguments.rows, SHAPE)
            file.create_dataset("x", data=images, chunks=(1, *SHAPE), compression="gzip")
            file["y"] = np.arange(arguments.rows)
        print("| run | first batch, slowest rank | rows decoded | copies on disk | in memory |")
        print("|---|--:|--:|--:|--:|")
        for name in ("first", "second"):
            ranks = _run(path)
            if {row for rank in ranks for row in rank.rows} != set(range(arguments.rows)):
                raise AssertionError("The ranks did not get all rows")
            on_disk = sum(one.stat().st_size for one in Path(folder).glob("*.dali-cache/*/*"))
            print(
                f"| {name} | {max(rank.first_batch_seconds for rank in ranks):.2f} s "
                f"| {sum(rank.rows_decoded for rank in ranks):,} of {arguments.rows:,} "
                f"| {on_disk / images.nbytes:.3f} "
                f"| {sum(rank.mapped_bytes for rank in ranks) / images.nbytes:.3f} |"
            )


if __name__ == "__main__":
    main()
