"""A Parquet table that does not fit in ``memory_limit``, and the same at ten times the rows."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from dali_adapt import DaliLoader, TableSource
from dali_adapt import transforms as T

from .baselines import OnDevice
from .workload import Contender, Workload, is_installed, on_backends, written_whole

_COLUMNS = [f"c{place}" for place in range(20)]
_GROUP_ROWS, _BATCH_SIZE = 20_000, 4096
_MEAN, _STD = 0.5, 2.0
_LOOP, _STREAMING = "pyarrow loop", "Streaming datasets"


def _values(group: int) -> np.ndarray:
    """A line for each column."""
    return np.random.default_rng(group).random((len(_COLUMNS), _GROUP_ROWS), np.float32)


def _normalized(table: Any, order: Any = slice(None)) -> tuple[torch.Tensor, torch.Tensor]:
    x = np.stack([table[name].to_numpy() for name in _COLUMNS], axis=1)[order]
    x -= _MEAN
    x /= _STD
    return torch.from_numpy(x), torch.tensor(table["y"].to_numpy()[order])


@dataclass
class _ArrowLoop:
    """Takes the row groups in a random order, and shuffles the rows within each."""

    path: Path
    use_threads: bool

    def __iter__(self) -> Iterator[Any]:
        file, random = pq.ParquetFile(self.path), np.random.default_rng()
        for group in random.permutation(file.num_row_groups).tolist():
            table = file.read_row_group(group, use_threads=self.use_threads)
            x, y = _normalized(table, random.permutation(len(table)))
            yield from zip(x.split(_BATCH_SIZE), y.split(_BATCH_SIZE), strict=True)


class _Streaming:
    """Hugging Face's IterableDataset on local files, with its usual shuffle buffer."""

    def __init__(self, path: Path, form: str) -> None:
        os.environ["HF_HUB_OFFLINE"] = "1"
        import datasets

        rows = datasets.IterableDataset.from_parquet(str(path))
        self._rows, self._form = rows.shuffle(seed=0).with_format(form), form

    def __iter__(self) -> Iterator[Any]:
        for batch in self._rows.iter(_BATCH_SIZE):
            yield _normalized(batch if self._form == "arrow" else pa.table(batch))


@dataclass
class Parquet(Workload):
    name: str = "parquet"
    groups: int = 160
    memory_limit: str = "250MB"

    def make(self, folder: Path) -> None:
        self.path = folder / f"table-{self.groups}.parquet"
        if self.path.exists():
            return
        schema = pa.schema({**dict.fromkeys(_COLUMNS, pa.float32()), "y": pa.int64()})
        with written_whole(self.path) as path, pq.ParquetWriter(path, schema) as writer:
            for group in range(self.groups):
                labels = np.arange(_GROUP_ROWS) + group * _GROUP_ROWS
                writer.write_table(pa.table([*_values(group), labels], schema=schema))

    def contenders(self) -> list[Contender]:
        found = [
            Contender(_LOOP, variant, partial(self._theirs, _ArrowLoop, threads), _LOOP)
            for variant, threads in (("one thread", False), ("pyarrow's threads", True))
        ]
        found += on_backends(self.ours, _LOOP, 1)
        if is_installed("datasets"):
            found += [
                Contender(_STREAMING, form, partial(self._theirs, _Streaming, form), _STREAMING)
                for form in ("arrow", "numpy")
            ]
            ours = partial(self.ours, "auto")
            found.append(Contender("DaliLoader, beside datasets", "", ours, _STREAMING, 10))
        return found

    def check(self, contender: Contender, batch: Any) -> None:
        x, y = (field.cpu().numpy() for field in batch)
        groups, rows = np.divmod(y, _GROUP_ROWS)
        for group in np.unique(groups).tolist():
            expected = (_values(group).T[rows[groups == group]] - _MEAN) / _STD
            np.testing.assert_allclose(x[groups == group], expected, atol=1e-5)
        if contender.name.startswith("DaliLoader") and len(np.unique(groups)) < self.groups // 4:
            raise AssertionError(f"A batch mixes only {len(np.unique(groups))} row groups")

    def _theirs(self, kind: Any, variant: Any, device: str) -> OnDevice:
        return OnDevice(kind(self.path, variant), device)

    def ours(self, backend: Any, device: str, copies: int = 1) -> DaliLoader:
        source = TableSource([self.path] * copies, [_COLUMNS, "y"], stream=True)
        options = {"device": device, "backend": backend, "memory_limit": self.memory_limit}
        return DaliLoader(source, _BATCH_SIZE, True, transform=T.Normalize(_MEAN, _STD), **options)


@dataclass
class Grown(Parquet):
    """For peak memory. To fit the disk, the table names one file several times."""

    copies: int = 1
    whole_epochs = True

    def contenders(self) -> list[Contender]:
        return [Contender("DaliLoader", "", partial(self.ours, "auto", copies=self.copies))]


WORKLOADS: list[Workload] = [Parquet(), Grown("parquet-1x"), Grown("parquet-10x", copies=10)]
