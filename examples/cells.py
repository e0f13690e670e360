"""Train a classifier of cell types on sparse counts, from h5ad files whose categories differ."""

from __future__ import annotations

import argparse
from functools import cached_property
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse
import torch
from common import race, run, train, worker_choices
from torch import nn
from torch.nn.functional import cross_entropy

from dali_adapt import DaliLoader, HDF5Source
from dali_adapt import transforms as T

GENES, READS = 8000, 500
TYPES = ["B", "dendritic", "monocyte", "NK", "platelet", "T"]
VARIABLE_GENES = np.arange(0, GENES, 4)


def write_plate(path: Path, number: int, cells: int) -> None:
    """Each plate lacks one type, so the same code means another type in each file."""
    random = np.random.default_rng(number)
    types = random.choice(np.delete(np.arange(len(TYPES)), number), cells)
    genes = random.integers(0, GENES, (cells, READS))
    genes[:, :20] = 100 * types[:, None] + random.integers(0, 100, (cells, 20))  # its markers
    reads = np.ones(genes.size, np.float32), (np.arange(cells).repeat(READS), genes.ravel())
    with pd.option_context("future.infer_string", False):  # anndata 0.12 needs it with pandas 3
        obs = {"cell_type": pd.Categorical(np.array(TYPES)[types])}
        anndata.AnnData(scipy.sparse.csr_matrix(reads, (cells, GENES)), obs).write_h5ad(path)


class PlateDataset(torch.utils.data.Dataset[Any]):
    """The code that DaliLoader replaces."""

    def __init__(self, path: Path, classes: list[str]) -> None:
        self.path = path
        with h5py.File(path) as file:
            self.indptr = file["X/indptr"][:]
            self.labels = list(map(classes.index, anndata.io.read_elem(file["obs/cell_type"])))

    @cached_property
    def datasets(self) -> tuple[h5py.Dataset, h5py.Dataset]:
        file = h5py.File(self.path)
        return file["X/indices"], file["X/data"]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        genes, counts = (one[self.indptr[row] : self.indptr[row + 1]] for one in self.datasets)
        dense = np.zeros(GENES, np.float32)
        dense[genes] = counts
        return dense[VARIABLE_GENES], self.labels[row]


def main(folder: Path, options: argparse.Namespace) -> None:
    paths = [folder / f"plate{number}.h5ad" for number in range(3)]
    for number, path in enumerate(paths):
        write_plate(path, number, options.rows // len(paths))
    source = HDF5Source(paths, ["X", "obs/cell_type"], region={"X": VARIABLE_GENES})
    labels = T.Labels.fit(source, "obs/cell_type")
    print(f"{len(source):,} cells of the types {', '.join(labels.classes)}")
    model = nn.Sequential(nn.Linear(len(VARIABLE_GENES), 32), nn.ReLU(), nn.Linear(32, len(TYPES)))
    with DaliLoader(source, 256, shuffle=True, transform={"obs/cell_type": labels}) as loader:
        step = train(model, loader, lambda batch: cross_entropy(model(batch[0].log1p()), batch[1]))
        plates = [PlateDataset(path, list(labels.classes)) for path in paths]
        before = torch.utils.data.ConcatDataset[Any](plates)
        race(loader, worker_choices(before, batch_size=256, shuffle=True), step, options.seconds)


if __name__ == "__main__":
    run(main, rows=12_000)
