"""A SQLite file that is cut short or written over, and one that is merely in use."""

import contextlib
import os
import shutil
import sqlite3
import threading
from pathlib import Path

import numpy as np
import pytest

from dali_adapt import DataError, SQLSource
from dali_adapt.sources.sql.drivers import sqlite as driver

from ...helpers import ids, load

ROWS = 120


def blob(row, salt=1):
    return bytes([row + salt]) * 9000  # it overflows into pages that SQLite cannot check


def write(path, journal="delete", salt=1):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute(f"PRAGMA journal_mode = {journal}")
        connection.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, data BLOB)")
        connection.executemany(
            "INSERT INTO t VALUES (?, ?)", [(n, blob(n, salt)) for n in range(ROWS)]
        )
    return path


@pytest.fixture
def at_step(monkeypatch):
    """Does something after so many more steps of SQLite's machine, in the middle of a query."""
    plan, opened = {}, driver.SQLiteDatabase._perform

    def step():
        plan["left"] = plan.get("left", -1) - 1
        if plan["left"] == 0:
            plan["act"]()

    def perform(self, work, connection):
        connection.set_progress_handler(step, 1)
        return opened(self, work, connection)

    monkeypatch.setattr(driver.SQLiteDatabase, "_perform", perform)
    monkeypatch.setattr(driver, "_PAGE_CACHE_KIB", 64)
    monkeypatch.setattr(driver, "_MOST_CACHED_WHOLE_KIB", 0)
    return lambda steps, act: plan.update(left=steps, act=act)


@pytest.mark.parametrize("journal", ["delete", "wal"])
@pytest.mark.parametrize("harm", ["truncate", "overwrite"])
def test_harm_at_any_moment_is_an_error_and_no_row_is_wrong(tmp_path, at_step, journal, harm):
    other = write(tmp_path / "other.db", journal, salt=2)
    for seed in range(20):
        random, path = np.random.default_rng(seed), write(tmp_path / f"{seed}.db", journal)
        os.utime(path, (1, 1))  # the clock's ticks are coarse
        source, size = SQLSource(path, "t", "data"), path.stat().st_size
        source[0]
        left = int(random.choice([0, size - 1, size - 4096, random.integers(size)]))
        acts = {"truncate": (os.truncate, path, left), "overwrite": (shutil.copyfile, other, path)}
        at_step(random.integers(1, 5000), lambda act=acts[harm]: act[0](*act[1:]))
        with pytest.raises(DataError, match=f"{seed}.db"):
            for _ in range(200):
                rows = random.permutation(ROWS)[: random.integers(1, 60)].tolist()
                assert source[rows] == list(map(blob, rows))
        with pytest.raises(DataError, match=f"{seed}.db"):
            source[ROWS - 1]


@pytest.mark.parametrize("has_log", [False, True])
@pytest.mark.parametrize("lost", [1, 4096, 100_000])
def test_a_file_cut_short_while_no_connection_is_open(tmp_path, has_log, lost):
    path = write(tmp_path / "a.db", "wal" if has_log else "delete")
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("PRAGMA user_version = 1")
        source = SQLSource(path, "t", "data")
        os.truncate(path, path.stat().st_size - lost)
        with pytest.raises(DataError, match=r"a.db.*cut short"):
            source[ROWS - 1]


def test_a_loader_reports_a_truncation_and_maps_nothing(tmp_path):
    path = write(tmp_path / "a.db")
    with load(SQLSource(path, "t", "data"), 10, shuffle=True) as loader:
        list(loader)
        assert str(path) not in Path("/proc/self/maps").read_text()
        os.truncate(path, 5000)
        with pytest.raises(DataError, match=r"a.db"):
            for _ in range(1000):
                list(loader)


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_commits_checkpoints_and_vacuum_are_no_harm(tmp_path, journal):
    path, stop = write(tmp_path / "a.db", journal), threading.Event()
    source = SQLSource(path, "t", "id")

    def keep_writing():
        with contextlib.closing(sqlite3.connect(path, 30, isolation_level=None)) as writer:
            writer.execute("PRAGMA synchronous = OFF")
            for turn in range(10**6):
                writer.execute("UPDATE t SET data = zeroblob(?) WHERE id = ?", [turn, turn % ROWS])
                writer.execute(f"PRAGMA wal_checkpoint({('PASSIVE', 'TRUNCATE')[turn % 3 == 0]})")
                if stop.wait(0.001):
                    return writer.execute("VACUUM")

    writer = threading.Thread(target=keep_writing)
    writer.start()
    with load(source, 10, shuffle=True) as loader:
        try:
            for _ in range(150):
                assert sorted(ids(loader)) == list(range(ROWS))
        finally:
            stop.set()
            writer.join()
        assert source[:].tolist() == list(range(ROWS))


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_rollback_or_a_touch_is_no_harm_but_a_lookalike_copied_over_is(tmp_path, journal):
    path, other = write(tmp_path / "a.db", journal), write(tmp_path / "b.db", journal, salt=2)
    source = SQLSource(path, "t", "data")
    assert source[0] == blob(0)
    os.utime(path, (1, 1))
    assert source[1] == blob(1)
    with contextlib.closing(sqlite3.connect(path)) as writer:
        writer.execute("PRAGMA cache_size = 2")  # so that it writes before it commits
        writer.execute("INSERT INTO t SELECT NULL, data FROM t")
        writer.rollback()
        assert source[2] == blob(2)
        writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    os.utime(path, (3, 3))
    assert source[3] == blob(3)
    shutil.copyfile(other, path)
    os.utime(path, (2, 2))
    with pytest.raises(DataError, match=r"a\.db.*not by a commit"):
        source[4]
