"""Train straight from a SQL join, with a class-balanced sampler.

It makes a SQLite file, or given --url two tables in that PostgreSQL database, which it drops again.
"""

from __future__ import annotations

import argparse
import contextlib
import sqlite3
import uuid
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import race, run, train, worker_choices
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import WeightedRandomSampler

from dali_adapt import DaliLoader, SQLSource
from dali_adapt import transforms as T

LENGTH, BASES = 89, 4


def connect(database: str) -> Any:
    if "://" not in database:
        return sqlite3.connect(database)
    import psycopg

    return psycopg.connect(database)


@contextlib.contextmanager
def tables(database: str, rows: int) -> Iterator[str]:
    """One row in ten starts with a motif. SQLite has no arrays, so it gets a blob of bases."""
    random, name = np.random.default_rng(0), f"example_{uuid.uuid4().hex[:8]}"
    labels = (random.random(rows) < 0.1).astype(int)
    bases = random.integers(0, BASES, (rows, LENGTH), np.uint8)
    bases[labels == 1, :6] = [2, 0, 3, 3, 0, 1]
    mark, kind, store = (
        ("%s", "int[]", np.ndarray.tolist) if "://" in database else ("?", "BLOB", bytes)
    )
    with contextlib.closing(connect(database)) as connection:
        cursor = connection.cursor()
        for table, column, values in (
            ("reads", f"bases {kind}", map(store, bases)),
            ("labels", "label int", labels.tolist()),
        ):
            cursor.execute(f"CREATE TABLE {name}_{table} (id INTEGER PRIMARY KEY, {column})")
            cursor.executemany(
                f"INSERT INTO {name}_{table} VALUES ({mark}, {mark})", enumerate(values)
            )
        connection.commit()
        try:
            yield f"SELECT id, bases, label FROM {name}_reads JOIN {name}_labels USING (id)"
        finally:
            for table in ("reads", "labels"):
                cursor.execute(f"DROP TABLE {name}_{table}")
            connection.commit()


class QueryPerRow(torch.utils.data.Dataset[Any]):
    """The code that DaliLoader replaces."""

    def __init__(self, database: str, query: str) -> None:
        self.database = database
        self.query = f"{query} WHERE id = {'%s' if '://' in database else '?'}"

    @cached_property
    def connection(self) -> Any:
        return connect(self.database)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        _, bases, label = self.connection.execute(self.query, [row]).fetchone()
        self.connection.rollback()
        return nn.functional.one_hot(torch.tensor(list(bases)), BASES).float(), label


def main(folder: Path, options: argparse.Namespace) -> None:
    database = options.url or str(folder / "genomics.db")
    with tables(database, options.rows) as query:
        source = SQLSource(database, query, ["bases", "label"], key="id")
        labels = source.column("label")
        sampler = WeightedRandomSampler(1 / labels.bincount()[labels], len(source))
        steps = [T.OneHot(BASES)] if options.url else [T.CodePoints(), T.OneHot(BASES)]
        model = nn.Sequential(nn.Flatten(), nn.Linear(LENGTH * BASES, 2))
        with DaliLoader(source, 500, sampler=sampler, transform=steps) as loader:
            drawn = torch.cat([label for _, label in loader]).float().mean()
            print(f"Rare class: {labels.float().mean():.0%} of the rows, {drawn:.0%} of an epoch")
            step = train(
                model, loader, lambda batch: cross_entropy(model(batch[0]), batch[1]), epochs=3
            )
            # Workers first: they must not inherit the connection that the other opens here.
            before = worker_choices(QueryPerRow(database, query), batch_size=500, sampler=sampler)
            race(loader, dict(reversed(before.items())), step, options.seconds)


if __name__ == "__main__":
    run(main, rows=20_000, url="a PostgreSQL database in which tables may be made")
