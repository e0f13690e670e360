"""Variable-length rows in HDF5, and stacked columns of a table."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from dali_adapt import ArraySource, DaliLoader, HDF5Source, TableSource
from dali_adapt import transforms as T

from . import datasets
from .baselines import LazyFile, OnDevice
from .workload import WORKER_COUNTS, Contender, Workload, on_backends, worker_options, written_whole

_ROWS_WRITTEN_AT_ONCE = 1000


def _write_ragged(path: Path, lengths: np.ndarray) -> None:
    random = np.random.default_rng(0)
    with written_whole(path) as partial_path, h5py.File(partial_path, "w") as file:
        file["y"] = np.arange(len(lengths))
        x = file.create_dataset("x", len(lengths), h5py.vlen_dtype(np.int32))
        for start in range(0, len(lengths), _ROWS_WRITTEN_AT_ONCE):
            some = lengths[start : start + _ROWS_WRITTEN_AT_ONCE]
            rows = (random.integers(1, 50_000, length, np.int32) for length in some)
            x.write_direct(np.fromiter(rows, x.dtype), None, np.s_[start : start + len(some)])


def _check_padded(path: Path, batch: Any) -> None:
    x, y = (field.cpu() for field in batch)
    with h5py.File(path, "r") as file:
        expected = pad_sequence([torch.from_numpy(file["x"][row]) for row in y.tolist()], True)
    if not torch.equal(x, expected):
        raise AssertionError(f"A batch differs from h5py's rows of {path}")


class _Rows(LazyFile, Dataset[Any]):
    """One row, or the rows of a sorted batch."""

    def __getitem__(self, index: Any) -> Any:
        x, y = self.datasets
        if isinstance(index, int):
            return x[index], y[index]
        return _padded(list(zip(x[(rows := np.sort(index))], y[rows], strict=True)))


def _padded(samples: list[tuple[np.ndarray, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    rows, labels = zip(*samples, strict=True)
    return pad_sequence(list(map(torch.from_numpy, rows)), True), torch.tensor(labels)


class Tokens(Workload):
    name, rows, batch_size = "tokens", 200_000, 64

    def make(self, folder: Path) -> None:
        self.path = folder / "tokens.h5"
        if not self.path.exists():
            _write_ragged(self.path, np.random.default_rng(0).integers(16, 513, self.rows))

    def contenders(self) -> list[Contender]:
        theirs = [
            Contender("Tuned", f"by {way}, {n} workers", partial(self._theirs, way, n))
            for n in WORKER_COUNTS
            for way in ("row", "batch")
        ]
        return theirs + on_backends(self.ours, target=50)

    def check(self, contender: Contender, batch: Any) -> None:
        _check_padded(self.path, batch)

    def _theirs(self, way: str, workers: int, device: str) -> OnDevice:
        rows = _Rows(self.path, replace(datasets.TABULAR, rows=self.rows))
        options = {"pin_memory": device != "cpu", **worker_options(workers)}
        if way == "row":
            loader = DataLoader(rows, self.batch_size, True, collate_fn=_padded, **options)
        else:
            sampler = BatchSampler(RandomSampler(rows), self.batch_size, drop_last=False)
            loader = DataLoader(rows, None, sampler=sampler, **options)
        return OnDevice(loader, device)

    def ours(self, backend: Any, device: str, threads: int = 0) -> DaliLoader:
        options = {"device": device, "backend": backend, "memory_limit": "50MB"}
        source = HDF5Source(self.path, ["x", "y"])
        return DaliLoader(
            source, self.batch_size, True, num_workers=threads, transform=T.Pad(), **options
        )


@dataclass
class LongTail(Workload):
    """For peak memory. Most rows are short, so that a sample of them says little."""

    name: str
    rows: int
    whole_epochs = True

    @contextlib.contextmanager
    def prepared(self, folder: Path) -> Iterator[None]:
        self.path = folder / f"{self.name}.h5"
        lengths = np.random.default_rng(0).lognormal(4, 2.5, self.rows).astype(int).clip(1, 50_000)
        lengths[: self.rows // 2] = 10  # slabs grow on these, and then meet the long ones
        try:
            _write_ragged(self.path, lengths)
            yield
        finally:
            self.path.unlink(missing_ok=True)

    def contenders(self) -> list[Contender]:
        orders = {"shuffled": True, "in order": False}
        return [Contender(f"DaliLoader, {o}", "", partial(self._ours, orders[o])) for o in orders]

    def check(self, contender: Contender, batch: Any) -> None:
        _check_padded(self.path, batch)

    def _ours(self, shuffle: bool, device: str) -> DaliLoader:
        options = {"transform": T.Pad(), "device": device, "memory_limit": "30MB"}
        return DaliLoader(HDF5Source(self.path, ["x", "y"]), 16, shuffle, **options)


class Columns(Workload):
    name, rows, columns, batch_size = "columns", 1_000_000, 20, 4096

    def contenders(self) -> list[Contender]:
        array = Contender("One array", "", partial(self._loader, False, "auto"), "One array")
        return [array, *on_backends(partial(self._loader, True), "One array", 0.8)]

    def check(self, contender: Contender, batch: Any) -> None:
        x, y = (field.cpu().numpy() for field in batch)
        np.testing.assert_allclose(x, (self._values()[y] - 0.5) / 2, atol=1e-5)

    def _values(self) -> np.ndarray:
        return np.random.default_rng(0).random((self.rows, self.columns), np.float32)

    def _loader(self, as_table: bool, backend: Any, device: str) -> DaliLoader:
        values, labels = self._values(), np.arange(self.rows)
        source: Any = ArraySource([values, labels])
        if as_table:
            columns = {f"c{place}": column.copy() for place, column in enumerate(values.T)}
            source = TableSource(pa.table({**columns, "y": labels}), [list(columns), "y"])
        options = {"transform": T.Normalize(0.5, 2), "device": device, "backend": backend}
        return DaliLoader(source, self.batch_size, True, **options)


WORKLOADS = [
    Tokens(),
    Columns(),
    LongTail("long-tail-1x", 40_000),
    LongTail("long-tail-10x", 400_000),
]
