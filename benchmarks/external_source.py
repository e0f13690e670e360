"""The CPU time of ExternalSource against the loader's, shuffled, on gzip chunks of 256 rows."""

from __future__ import annotations

import argparse
import gc
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from nvidia.dali import fn, pipeline_def
from nvidia.dali.plugin.pytorch import DALIGenericIterator
from nvidia.dali.types import BatchInfo

from dali_adapt import DaliLoader, ExternalSource, HDF5Source

from .datasets import Data
from .measure import compile_kernels

BATCH_SIZE, EPOCHS, MOST_TIMES_THE_LOADER = 256, 3, 2
CASES = [
    Data("thumbnails-by-256", 51_200, (3, 32, 32), "uint8", (256, 3, 32, 32)),
    Data("tabular-by-256", 512_000, (28,), "float32", (256, 28)),
]


def by_loader(source: HDF5Source, **options: Any) -> Iterator[Iterable[Any]]:
    with DaliLoader(source, BATCH_SIZE, device="cpu", **options) as loader:
        yield from itertools.repeat(loader, EPOCHS)


def by_callback(source: HDF5Source, **options: Any) -> Iterator[Iterable[Any]]:
    rows = ExternalSource(source, BATCH_SIZE, **options)
    for epoch in range(EPOCHS):
        yield (rows(BatchInfo(step, epoch)) for step in range(rows.steps))


def by_pipeline(source: HDF5Source, **options: Any) -> Iterator[Iterable[Any]]:
    rows = ExternalSource(source, BATCH_SIZE, **options)

    @pipeline_def(batch_size=BATCH_SIZE, num_threads=1, device_id=None)
    def pipeline() -> Any:
        return tuple(fn.external_source(rows, rows.num_outputs, batch=True, batch_info=True))

    batches = DALIGenericIterator(pipeline(), ["x", "y"], auto_reset=True)
    for _ in range(EPOCHS):
        yield ((batch["x"], batch["y"]) for (batch,) in batches)


WAYS: dict[str, Callable[..., Iterator[Iterable[Any]]]] = {
    "DaliLoader": by_loader,
    "ExternalSource": by_callback,
    "ExternalSource, with DALI's pipeline and iterator": by_pipeline,
}


def cpu_seconds_a_row(way: str, path: Path, memory_limit: int) -> float:
    """Of all threads. Each epoch is checked, outside the time."""
    gc.collect()
    source, epochs = HDF5Source(path, ["x", "y"]), []
    started = time.process_time()
    for batches in WAYS[way](source, shuffle=True, seed=0, memory_limit=memory_limit):
        labels = []
        for batch in batches:
            labels.append(np.asarray(batch[1]).copy())
        epochs.append((np.concatenate(labels), np.asarray(batch[0]).copy()))
    seconds = time.process_time() - started
    with h5py.File(path, "r") as file:
        for rows, last in epochs:
            np.testing.assert_array_equal(np.sort(rows), file["y"])
            np.testing.assert_array_equal(last[-1], file["x"][rows[-1]])
    return seconds / EPOCHS / len(source)


def report(cases: Iterable[Data], folder: Path, rounds: int) -> None:
    print("| Data | Read by | CPU µs a row | Times the loader's | Target |")
    print("|---|---|--:|--:|--:|")
    for data in cases:
        path = data.write(folder)
        limit = data.rows * int(np.prod(data.shape)) * np.dtype(data.dtype).itemsize * 3 // 4
        runs = [[cpu_seconds_a_row(way, path, limit) for way in WAYS] for _ in range(rounds)]
        medians = list(map(statistics.median, zip(*runs, strict=True)))
        for way, seconds in zip(WAYS, medians, strict=True):
            target = f"at most {MOST_TIMES_THE_LOADER}" if way == "ExternalSource" else ""
            figures = f"{seconds * 1e6:.2f} | {seconds / medians[0]:.2f}"
            print(f"| {data.name} | {way} | {figures} | {target} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    arguments = parser.parse_args()
    arguments.data.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "The shuffle mixes only")
    compile_kernels()
    report(CASES, arguments.data, arguments.rounds)


if __name__ == "__main__":
    main()
