"""Single-cell counts: a sparse matrix in an h5ad file, delivered as dense batches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from dali_adapt import DaliLoader, HDF5Source

from .workload import (
    WORKER_COUNTS,
    Contender,
    Workload,
    is_installed,
    on_backends,
    worker_options,
    written_whole,
)

GENES, NON_ZEROS, BATCH_SIZE = 20_000, 1000, 256
_ROWS_WRITTEN_AT_ONCE = 5000
# scDataset's block size and fetch factor: a uniform shuffle as ours, and what its authors advise.
_SCDATASET_SETTINGS = ((1, 16), (16, 16), (16, 256))


def _backed_matrix(file: h5py.File) -> Any:
    """anndata, pandas and SciPy are imported late, or they would weigh on every workload."""
    from anndata._core import sparse_dataset

    # anndata 0.12.6, the last to allow pandas 3, checks indices with a method that SciPy 1.17 has
    # lost. SciPy checks them again when it indexes, so the peers only gain from going without.
    sparse_dataset.validate_indices = lambda matrix, indices: indices
    return sparse_dataset.sparse_dataset(file["X"])


def _csr(values: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> Any:
    from scipy.sparse import csr_matrix

    return csr_matrix((values, indices, indptr), (len(indptr) - 1, GENES))


def _counts(random: np.random.Generator, rows: int) -> Any:
    """Each row has one gene from every stretch of so many, so its indices ascend."""
    step = GENES // NON_ZEROS
    genes = np.arange(0, GENES, step, np.int32) + random.integers(0, step, (rows, NON_ZEROS), "i4")
    values = random.geometric(0.5, genes.size).astype(np.float32)
    indptr = np.arange(0, genes.size + 1, NON_ZEROS, np.int32)
    return _csr(values, genes.ravel(), indptr)


def _write(path: Path, rows: int, compression: str | None) -> None:
    """The matrix is appended piece by piece, so that it need not fit in memory."""
    import anndata
    import pandas as pd

    random = np.random.default_rng(0)
    cells = pd.DataFrame({"y": np.arange(rows)}, pd.Index(map(str, range(rows)), object))
    genes = pd.DataFrame(index=pd.Index([f"g{gene}" for gene in range(GENES)], object))
    with written_whole(path) as partial_path:
        anndata.AnnData(obs=cells, var=genes).write_h5ad(partial_path)
        with h5py.File(partial_path, "a") as file:
            first = _counts(random, min(rows, 6 * _ROWS_WRITTEN_AT_ONCE))
            anndata.io.write_elem(file, "X", first, dataset_kwargs={"compression": compression})
            matrix = _backed_matrix(file)
            for start in range(first.shape[0], rows, _ROWS_WRITTEN_AT_ONCE):
                matrix.append(_counts(random, min(_ROWS_WRITTEN_AT_ONCE, rows - start)))


class _Backed(Dataset[Any]):
    """anndata's backed matrix, opened in each worker. Its index is the rows of a batch."""

    def __init__(self, path: Path, rows: int, as_dense: bool) -> None:
        self._path, self._rows, self._as_dense = path, rows, as_dense

    @cached_property
    def _opened(self) -> tuple[Any, np.ndarray]:
        file = h5py.File(self._path, "r")
        return _backed_matrix(file), file["obs/y"][:]

    def __len__(self) -> int:
        return self._rows

    def fetch(self, rows: np.ndarray) -> tuple[Any, np.ndarray]:
        matrix, labels = self._opened
        return matrix[rows], labels[rows]

    def batch(self, fetched: tuple[Any, np.ndarray], places: Any = None) -> tuple[Any, ...]:
        """Dense, or as the three arrays of the matrix, which leave a worker far sooner."""
        x, y = fetched if places is None else (part[places] for part in fetched)
        parts = [x.toarray()] if self._as_dense else [x.indptr, x.indices, x.data]
        return tuple(map(torch.from_numpy, (*parts, y)))

    def __getitem__(self, rows: list[int]) -> tuple[Any, ...]:
        return self.batch(self.fetch(np.sort(rows)))


class _Dense:
    """A DataLoader's batches on the device, where sparse ones are made dense."""

    def __init__(self, loader: DataLoader[Any], device: str) -> None:
        self.loader, self._device = loader, device

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for batch in self.loader:
            *x, y = (part.to(self._device, non_blocking=True) for part in batch)
            yield [x[0] if len(x) == 1 else self._densified(*x), y]

    def _densified(self, indptr: Any, indices: Any, values: Any) -> torch.Tensor:
        shape = (len(indptr) - 1, GENES)
        if self._device != "cpu":
            return torch.sparse_csr_tensor(indptr, indices, values, shape).to_dense()
        return torch.from_numpy(_csr(values.numpy(), indices.numpy(), indptr.numpy()).toarray())


@dataclass
class Cells(Workload):
    name: str = "cells"
    rows: int = 30_000
    compression: str | None = None
    memory_limit: str = "2GiB"

    def make(self, folder: Path) -> None:
        self.path = folder / f"{self.name}.h5ad"
        if not self.path.exists():
            _write(self.path, self.rows, self.compression)

    def contenders(self) -> list[Contender]:
        ways = {f"{n} workers, dense in them": (n, True) for n in WORKER_COUNTS}
        ways |= {f"{n} workers, dense in the loop": (n, False) for n in WORKER_COUNTS if n}
        theirs = [Contender("Tuned", way, partial(self._backed, *ways[way])) for way in ways]
        for block, factor in _SCDATASET_SETTINGS if is_installed("scdataset") else ():
            for way, options in ways.items():
                build = partial(self._scdataset, block, factor, *options)
                variant = f"blocks of {block}, fetch factor {factor}, {way}"
                theirs.append(Contender("scDataset", variant, build))
        return theirs + on_backends(self.ours, target=8)

    def check(self, contender: Contender, batch: Any) -> None:
        x, y = (field.cpu().numpy() for field in batch)
        with h5py.File(self.path, "r") as file:
            expected = _backed_matrix(file)[y].toarray()
        if x.dtype != expected.dtype or not np.array_equal(x, expected):
            raise AssertionError(f"A batch differs from anndata's rows of {self.path}")

    def ours(self, backend: Any, device: str) -> DaliLoader:
        options = {"device": device, "backend": backend, "memory_limit": self.memory_limit}
        return DaliLoader(HDF5Source(self.path, ["X", "obs/y"]), BATCH_SIZE, True, **options)

    def _backed(self, workers: int, as_dense: bool, device: str) -> _Dense:
        cells = _Backed(self.path, self.rows, as_dense)
        sampler = BatchSampler(RandomSampler(cells), BATCH_SIZE, drop_last=False)
        options = {"pin_memory": device != "cpu", **worker_options(workers)}
        return _Dense(DataLoader(cells, None, sampler=sampler, **options), device)

    def _scdataset(
        self, block: int, factor: int, workers: int, as_dense: bool, device: str
    ) -> _Dense:
        from scdataset import BlockShuffling, scDataset

        cells = _Backed(self.path, self.rows, as_dense)
        callbacks = {"fetch_callback": _Backed.fetch, "batch_callback": cells.batch}
        stream = scDataset(cells, BlockShuffling(block), BATCH_SIZE, factor, **callbacks)
        options = {"pin_memory": device != "cpu", **worker_options(workers)}
        if workers and not as_dense:  # so that its next fetch is read while this one is used
            options["prefetch_factor"] = factor + 1
        return _Dense(DataLoader(stream, None, **options), device)


class GrownCells(Cells):
    """At its own size and at ten times that, on the default backend. Removed after use."""

    @contextlib.contextmanager
    def prepared(self, folder: Path) -> Iterator[None]:
        try:
            self.make(folder)
            yield
        finally:
            self.path.unlink(missing_ok=True)

    def contenders(self) -> list[Contender]:
        return [Contender("DaliLoader", "", partial(self.ours, "auto"))]


WORKLOADS: list[Workload] = [
    Cells(),
    *(GrownCells(f"cells-{times}x", 30_000 * times) for times in (1, 10)),
    *(GrownCells(f"cells-gzip-{times}x", 30_000 * times, "gzip", "200MB") for times in (1, 10)),
]
