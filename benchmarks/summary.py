"""Print the tables of docs/performance.md from results: python -m benchmarks.summary [FILE...]"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dali_adapt.runtime.formatting import three_figures

Line = dict[str, Any]
Results = dict[str, dict[str, Line]]  # by workload and contender

# The workloads that race a DataLoader.
TITLES = {
    "scans": "HDF5, 176 kB scans",
    "features": "HDF5, 6,144 floats per row",
    "thumbnails": "HDF5, 32 x 32 images",
    "tabular": "HDF5, 28 floats per row",
    "scans-gzip": "HDF5, gzip, one scan per chunk",
    "scans-auto": "HDF5, gzip, h5py's own chunks",
    "small-chunks": "HDF5, gzip, 3 kB chunks",
    "tokens": "HDF5, variable-length tokens",
    "cold": "HDF5, not in the page cache",
    "remote": "HDF5 over HTTP, 20 ms away",
    "cells": "h5ad, sparse counts",
    "patches": "3-D patches",
    "patches-gzip": "3-D patches, gzip",
    "augment": "32 x 32 images, augmented",
    "jpeg": "JPEG photos, augmented",
    "video-files": "clips of H.264 videos",
    "genomics": "a PostgreSQL join",
    "sqlite": "a SQLite table",
    "reber": "a small CSV file, cached",
    "per-sample": "a SciPy function per sample",
    "per-sample-python": "a Python function per sample",
}
_OURS = "DaliLoader, auto"
_THREADED = ("scans", "features", "thumbnails", "tabular", "scans-gzip", "small-chunks")
_THREADED_PEERS = ("Plain DALI", "NumPy by hand", "SPDL", "torchdata.nodes")
_OTHER_PEERS = [
    ("cells", "scDataset", _OURS),
    ("parquet", "pyarrow loop", _OURS),
    ("parquet", "Streaming datasets", _OURS),
    ("genomics-in-order", "ConnectorX", "DaliLoader"),
]
# What a feature costs or gains: a description, the workload and the contender.
_FEATURES = [
    ("The PostgreSQL join under a host cache", "genomics", "DaliLoader, host cache, auto"),
    ("Labels in a second file", "two-files", "DaliLoader, two files"),
    ("20 columns of a table, stacked", "columns", _OURS),
    ("Mixup as `batch_transform`", "mixup", _OURS),
    ("Epochs of five batches", "videos", "50 clips an epoch, auto"),
    ("An ordinary Dataset, no workers", "ordinary", "DaliLoader, 0 workers"),
    ("An ordinary Dataset, two workers", "ordinary", "DaliLoader, 2 workers"),
]


def read(paths: Sequence[str]) -> Results:
    results: Results = {}
    for path in paths or [Path(__file__).parent / "results/results.json"]:
        for line in json.loads(Path(path).read_text())["results"]:
            results.setdefault(line["workload"], {})[line["contender"]] = line
    return results


def _rate(line: Line) -> str:
    return three_figures(line["rows_per_second"])


def _gain(ours: Line, theirs: Line) -> str:
    return three_figures(ours["rows_per_second"] / theirs["rows_per_second"])


def _megabytes(line: Line) -> str:
    return f"{line['peak_bytes'] / 1e6:,.0f}"


def against_data_loader(results: Results) -> Iterator[list[str]]:
    yield [
        *("Workload", "Data", "DataLoader, rows/s", "DaliLoader, rows/s", "Gain"),
        *("Gain on `dali`", "Peak MB", "First batch, ms"),
    ]
    for name, title in TITLES.items():
        ours, dali = results[name][_OURS], results[name]["DaliLoader, dali"]
        both = theirs, _ = results[name][ours["baseline"]], ours
        yield [
            *(name, title, *map(_rate, both), _gain(ours, theirs), _gain(dali, theirs)),
            " / ".join(map(_megabytes, both)),
            " / ".join(f"{line['first_batch_seconds'] * 1e3:,.0f}" for line in both),
        ]


def against_threaded_peers(results: Results) -> Iterator[list[str]]:
    yield ["Workload", *_THREADED_PEERS, "DaliLoader", "Gain over the best"]
    for name in _THREADED:
        ours, peers = results[name][_OURS], [results[name][peer] for peer in _THREADED_PEERS]
        best = max([*peers, results[name]["Tuned"]], key=lambda line: line["rows_per_second"])
        yield [name, *map(_rate, peers), _rate(ours), _gain(ours, best)]


def against_other_peers(results: Results) -> Iterator[list[str]]:
    yield ["Workload", "Peer", "Peer, rows/s", "DaliLoader, rows/s", "Gain"]
    for name, peer, contender in _OTHER_PEERS:
        ours, theirs = results[name][contender], results[name][peer]
        yield [name, peer, _rate(theirs), _rate(ours), _gain(ours, theirs)]


def features(results: Results) -> Iterator[list[str]]:
    yield ["Workload", "Case", "Rows/s", "Ratio"]
    for title, name, contender in _FEATURES:
        line = results[name][contender]
        yield [name, title, _rate(line), three_figures(line["ratio"])]


def growth(results: Results) -> Iterator[list[str]]:
    yield ["Workload", "Rows/s", "At ten times", "Peak MB", "At ten times"]
    for name in (name.removesuffix("-10x") for name in results if name.endswith("-10x")):
        small, large = results.get(f"{name}-1x") or results[name], results[f"{name}-10x"]
        contender = next(contender for contender in large if contender.startswith("DaliLoader"))
        both = small[contender], large[contender]
        yield [name, *map(_rate, both), *map(_megabytes, both)]


def markdown(rows: Iterable[list[str]]) -> str:
    header, *body = rows
    rule = ["--:" if cell[0].isdigit() and not cell[-1].isalpha() else "---" for cell in body[0]]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, rule, *body))


TABLES = [against_data_loader, against_threaded_peers, against_other_peers, features, growth]

if __name__ == "__main__":
    measured = read(sys.argv[1:])
    print("\n".join(markdown(table(measured)) for table in TABLES))
