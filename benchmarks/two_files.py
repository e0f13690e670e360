"""Images in HDF5 and their labels in a CSV file, against both in the one HDF5 file."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import StackDataset

from dali_adapt import DaliLoader, HDF5Source, TableSource
from dali_adapt import transforms as T

from . import datasets
from .hdf5 import HDF5Workload
from .workload import Contender, written_whole

_ONE_FILE = "DaliLoader, one file"


class TwoFiles(HDF5Workload):
    def make(self, folder: Path) -> None:
        super().make(folder)
        self.labels = folder / f"{self.data.name}-labels.csv"
        if not self.labels.exists():
            with written_whole(self.labels) as path:
                path.write_text("\n".join(["y", *map(str, range(self.data.rows))]))

    def contenders(self) -> list[Contender]:
        return [
            Contender(_ONE_FILE, "", partial(self.ours, "auto"), _ONE_FILE),
            Contender("DaliLoader, two files", "", self.stacked, _ONE_FILE, self.target),
        ]

    def stacked(self, device: Any) -> DaliLoader:
        return DaliLoader(
            StackDataset(HDF5Source(self.path, "x"), TableSource(self.labels, "y")),
            self.batch_size,
            shuffle=True,
            transform={"x": T.Normalize(*self.data.statistics())},
            device=device,
            memory_limit=self.memory_limit,
        )


WORKLOADS = [
    TwoFiles("two-files", datasets.THUMBNAILS, 256, 0.9),
    TwoFiles("two-files-gzip", datasets.SMALL_CHUNKS, 256, 0.9, "50MB"),
]
