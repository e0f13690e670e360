"""Train from HDF5 and from a database through a DALI pipeline of your own, with DALI's iterator."""

from __future__ import annotations

import argparse
import contextlib
import sqlite3
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from common import run
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator
from torch.nn.functional import cross_entropy

from dali_adapt import ExternalSource, HDF5Source, Source, SQLSource

BATCH_SIZE, CLASSES, SENSORS = 128, 4, [f"sensor{number}" for number in range(16)]
MEAN, STD = 1000.0, 70.0
ON_GPU = torch.cuda.is_available()


def write_data(folder: Path, count: int) -> None:
    """The same readings in a compressed HDF5 file and in a table."""
    random = np.random.default_rng(0)
    labels = random.integers(0, CLASSES, count)
    centres = random.normal(MEAN, 50, (CLASSES, len(SENSORS)))
    readings = random.normal(centres[labels], 50).astype(np.int16)
    with h5py.File(folder / "readings.h5", "w") as file:
        chunks = (min(256, count), len(SENSORS))
        file.create_dataset("readings", data=readings, chunks=chunks, compression="gzip")
        file["label"] = labels
    with contextlib.closing(sqlite3.connect(folder / "readings.db")) as database, database:
        database.execute(f"CREATE TABLE readings (label, {', '.join(SENSORS)})")
        rows = np.column_stack([labels, readings]).tolist()
        database.executemany(f"INSERT INTO readings VALUES (?{', ?' * len(SENSORS)})", rows)


@pipeline_def(batch_size=BATCH_SIZE, num_threads=2, device_id=0 if ON_GPU else None)
def normalized(rows: ExternalSource) -> Any:
    x, y = fn.external_source(rows, num_outputs=rows.num_outputs, batch=True, batch_info=True)
    if ON_GPU:
        x, y = x.gpu(), y.gpu()
    x = fn.cast(x, dtype=types.FLOAT)  # fn.normalize does not take SQLite's 64-bit integers
    return fn.normalize(x, mean=MEAN, stddev=STD), y


def train(source: Source) -> None:
    rows = ExternalSource(source, BATCH_SIZE, shuffle=True)
    batches = DALIGenericIterator(normalized(rows), ["x", "y"], auto_reset=True)
    model = torch.nn.Linear(len(SENSORS), CLASSES, device="cuda" if ON_GPU else "cpu")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    print(f"{type(source).__name__}: {rows.steps} batches an epoch")
    for epoch in range(3):
        losses = []
        for (batch,) in batches:
            loss = cross_entropy(model(batch["x"]), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        print(f"  epoch {epoch}: loss {torch.stack(losses).mean():.4f} in {len(losses)} batches")


def main(folder: Path, options: argparse.Namespace) -> None:
    write_data(folder, options.rows)
    train(HDF5Source(folder / "readings.h5", ["readings", "label"]))
    train(SQLSource(folder / "readings.db", "readings", [SENSORS, "label"]))


if __name__ == "__main__":
    run(main, rows=20_000)
