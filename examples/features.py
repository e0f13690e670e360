"""Train an autoencoder on 6,144 features, from a file that another process is still writing."""

from __future__ import annotations

import argparse
import multiprocessing
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from common import race, run, train, worker_choices
from torch import nn
from torch.nn.functional import mse_loss

from dali_adapt import DaliLoader, HDF5Source
from dali_adapt import transforms as T

WIDTH = 6144
FIELDS = ["train_all_arrays", "train_labels", "train_img_paths"]


def extract_features(path: Path, orders: Connection) -> None:
    """A SWMR writer, which appends as many rows as it is told to."""
    random = np.random.default_rng(0)
    centres = 3 * random.standard_normal((10, WIDTH), np.float32)
    with h5py.File(path, "w", libver="latest") as file:
        for name, shape, dtype in zip(FIELDS, [(WIDTH,), (), ()], ["f4", "i8", "S32"], strict=True):
            layout = {"maxshape": (None, *shape), "chunks": (64, *shape)}
            file.create_dataset(name, (0, *shape), dtype, **layout)
        file.swmr_mode = True
        while count := orders.recv():
            first = len(file[FIELDS[0]])
            labels = random.integers(0, 10, count)
            features = centres[labels] + random.standard_normal((count, WIDTH), np.float32)
            paths = [b"images/%07d.jpg" % row for row in range(first, first + count)]
            for name, values in zip(FIELDS, (features, labels, paths), strict=True):
                dataset = file[name]
                dataset.resize(first + count, axis=0)
                dataset[first:] = values
                dataset.flush()
            orders.send("flushed")


class FeatureDataset(torch.utils.data.Dataset[Any]):
    """The code that DaliLoader replaces."""

    def __init__(self, path: Path, rows: int, normalize: T.Normalize) -> None:
        self.path, self.rows = path, rows
        self.mean, self.std = normalize.mean.astype("f4"), normalize.std.astype("f4")

    @cached_property
    def datasets(self) -> list[h5py.Dataset]:
        file = h5py.File(self.path, swmr=True)
        return [file[name] for name in FIELDS]

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> tuple[np.ndarray, int, str]:
        features, label, path = (dataset[row] for dataset in self.datasets)
        return (features - self.mean) / self.std, label, path.decode()


def main(folder: Path, options: argparse.Namespace) -> None:
    path = folder / "features.h5"
    orders, writers_end = multiprocessing.Pipe()
    writer = multiprocessing.Process(target=extract_features, args=(path, writers_end), daemon=True)
    writer.start()
    writers_end.close()

    def wait_for_rows(count: int) -> None:
        orders.send(count)
        orders.recv()

    wait_for_rows(options.rows // 2)
    source = HDF5Source(path, FIELDS)
    normalize = T.Normalize.fit(source, "train_all_arrays")
    model = nn.DataParallel(nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), nn.Linear(16, WIDTH)))
    with DaliLoader(source, 128, shuffle=True, transform=normalize) as loader:
        wait_for_rows(options.rows // 2)
        print(f"{len(source):,} rows at first,", end=" ")
        source.refresh()
        print(f"and {len(source):,} after refresh(); the last is {source[-1][2]}")
        step = train(model, loader, lambda batch: mse_loss(model(batch[0]), batch[0]), epochs=3)
        before = FeatureDataset(path, len(source), normalize)
        race(loader, worker_choices(before, batch_size=128, shuffle=True), step, options.seconds)
    orders.send(0)
    writer.join()


if __name__ == "__main__":
    run(main, rows=12_800)
