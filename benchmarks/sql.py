"""A PostgreSQL join and a SQLite table, each also at ten times the rows."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from dali_adapt import DaliLoader, SQLSource

from .baselines import OnDevice
from .cluster import throwaway_cluster
from .workload import (
    BACKENDS,
    WORKER_COUNTS,
    Contender,
    Workload,
    is_installed,
    worker_options,
    written_whole,
)

JOIN = "SELECT id, bases, label FROM reads JOIN labels USING (id) WHERE cardinality(bases) = 89"
# A read starts with its id, for the check. One in eleven is a base short, and the join drops it.
_MAKE_READS = """
    CREATE TABLE reads AS
    WITH genome AS MATERIALIZED
        (SELECT array_agg((random() * 3)::int) g FROM generate_series(1, 400))
    SELECT id, id || g[id % 300 + 1 : id % 300 + 88 - (id % 11 = 10)::int] AS bases
    FROM genome, generate_series(0, {last}) id;
    CREATE TABLE labels AS SELECT id, id % 7 AS label FROM reads;
    ALTER TABLE reads ADD PRIMARY KEY (id);
    ALTER TABLE labels ADD PRIMARY KEY (id)"""
FEATURES = [f"x{number}" for number in range(8)]


class RunsOfRows(Dataset[Any]):
    """The Genomics story's code: a run of 500 consecutive rows a query, and a tensor a row."""

    def __init__(self, url: str, rows: int) -> None:
        self.url, self.rows = url, rows

    @cached_property
    def cursor(self) -> Any:
        import psycopg2

        return psycopg2.connect(self.url).cursor()

    def __len__(self) -> int:
        return self.rows // 500

    def __getitem__(self, run: int) -> list[torch.Tensor]:
        self.cursor.execute(f"{JOIN} AND id BETWEEN %s AND %s", (550 * run, 550 * run + 549))
        rows = self.cursor.fetchall()
        bases = torch.stack([torch.tensor(row[1]) for row in rows])
        return [bases, torch.tensor([row[2] for row in rows])]


@dataclass
class Genomics(Workload):
    name: str
    rows: int
    has_targets: bool = True

    @contextlib.contextmanager
    def prepared(self, folder: Path) -> Iterator[None]:
        import psycopg

        with throwaway_cluster() as cluster:
            self.url = cluster.url
            with psycopg.connect(self.url, autocommit=True) as connection:
                connection.execute(_MAKE_READS.format(last=self.rows * 11 // 10 - 1))
                connection.execute("VACUUM ANALYZE")
                connection.execute("CHECKPOINT")
            yield

    def contenders(self) -> list[Contender]:
        story = "The story's code"
        found = [
            Contender(story, f"{n} workers", partial(self._story, n), story) for n in WORKER_COUNTS
        ]
        caches = {None: 3, "host": 100} if self.has_targets else {None: None}
        for cache, target in caches.items():
            for backend in BACKENDS:
                name = f"DaliLoader{', host cache' * bool(cache)}, {backend}"
                found.append(
                    Contender(name, "", partial(self._ours, backend, cache), story, target)
                )
        return found

    def check(self, contender: Contender, batch: Any) -> None:
        import psycopg

        with psycopg.connect(self.url) as connection:
            rows = connection.execute(f"{JOIN} AND id = ANY(%s)", [batch[0][:, 0].tolist()])
            expected = sorted((bases, label) for _, bases, label in rows)
        assert sorted(zip(*(field.tolist() for field in batch), strict=True)) == expected
        assert len(expected) == 500

    def _story(self, workers: int, device: str) -> OnDevice:
        runs = RunsOfRows(self.url, self.rows)
        return OnDevice(
            DataLoader(runs, None, True, pin_memory=device != "cpu", **worker_options(workers)),
            device,
        )

    def _ours(self, backend: Any, cache: Any, device: str) -> DaliLoader:
        source = SQLSource(self.url, JOIN, ["bases", "label"], key="id")
        return DaliLoader(source, 500, True, cache=cache, backend=backend, device=device)


class WholeJoin:
    """ConnectorX reads the whole join into Arrow, for each epoch anew."""

    def __init__(self, url: str, rows: int, partitions: int, device: str) -> None:
        split = {"partition_on": "id", "partition_range": (0, rows * 11 // 10)}
        self._options = {**split, "partition_num": partitions} if partitions > 1 else {}
        self._url, self._device = url, device

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        import connectorx

        table = connectorx.read_sql(self._url, JOIN, return_type="arrow", **self._options)
        bases = table["bases"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
        fields = (
            torch.tensor(field, device=self._device) for field in (bases, table["label"].to_numpy())
        )
        return map(list, zip(*(field.split(500) for field in fields), strict=True))


class GenomicsInOrder(Genomics):
    """A full read of the join, with no shuffle."""

    whole_epochs = True

    def contenders(self) -> list[Contender]:
        peers = [
            Contender(
                "ConnectorX",
                f"{n} partition(s)",
                partial(WholeJoin, self.url, self.rows, n),
                "ConnectorX",
            )
            for n in (1, 2) * is_installed("connectorx")
        ]
        return [*peers, Contender("DaliLoader", "", self._in_order, "ConnectorX", 1)]

    def _in_order(self, device: str) -> DaliLoader:
        source = SQLSource(self.url, JOIN, ["bases", "label"], key="id")
        return DaliLoader(source, 500, device=device)


class QueryPerRow(Dataset[Any]):
    def __init__(self, path: Path, rows: int) -> None:
        self.path, self.rows = path, rows
        self.query = f"SELECT {', '.join(FEATURES)}, label FROM t WHERE id = ?"

    @cached_property
    def connection(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path)
        connection.execute(f"PRAGMA mmap_size = {1 << 31}")
        return connection

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        *features, label = self.connection.execute(self.query, (row,)).fetchone()
        return torch.tensor(features, dtype=torch.float64), label


@dataclass
class SQLiteTable(Workload):
    """Eight REAL columns, and a label that is the row's number, for the check."""

    name: str
    rows: int
    target: float | None = None

    def make(self, folder: Path) -> None:
        self.path = folder / f"{self.name}.db"
        if self.path.exists():
            return
        values = np.random.default_rng(0).standard_normal((self.rows, len(FEATURES)))
        columns = ", ".join(f"{name} REAL" for name in FEATURES)
        rows = ((number, *row.tolist(), number) for number, row in enumerate(values))
        with (
            written_whole(self.path) as partial,
            contextlib.closing(sqlite3.connect(partial)) as out,
        ):
            out.execute(f"CREATE TABLE t (id INTEGER PRIMARY KEY, {columns}, label INTEGER)")
            out.executemany(f"INSERT INTO t VALUES (?, ?{', ?' * len(FEATURES)})", rows)
            out.commit()

    def contenders(self) -> list[Contender]:
        base = "A query a row"
        return [
            *(Contender(base, f"{n} workers", partial(self._base, n), base) for n in WORKER_COUNTS),
            *(
                Contender(f"DaliLoader, {b}", "", partial(self._ours, b), base, self.target)
                for b in BACKENDS
            ),
        ]

    def check(self, contender: Contender, batch: Any) -> None:
        plain = QueryPerRow(self.path, self.rows)
        assert torch.equal(
            batch[0].cpu(), torch.stack([plain[row][0] for row in batch[1].tolist()])
        )
        plain.connection.close()

    def _base(self, workers: int, device: str) -> OnDevice:
        rows = QueryPerRow(self.path, self.rows)
        return OnDevice(
            DataLoader(rows, 256, True, pin_memory=device != "cpu", **worker_options(workers)),
            device,
        )

    def _ours(self, backend: Any, device: str) -> DaliLoader:
        source = SQLSource(self.path, "t", [FEATURES, "label"])
        return DaliLoader(source, 256, True, backend=backend, device=device)


WORKLOADS = [
    Genomics("genomics", 200_000),
    GenomicsInOrder("genomics-in-order", 200_000),
    Genomics("genomics-10x", 2_000_000, has_targets=False),
    SQLiteTable("sqlite", 200_000, 10),
    SQLiteTable("sqlite-10x", 2_000_000),
]
