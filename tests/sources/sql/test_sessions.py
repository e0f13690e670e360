"""Poolers, read-only sessions, and waits for a lock."""

import contextlib
import functools
import sqlite3
import threading
import types

import pytest

from dali_adapt import DataError, SQLSource
from dali_adapt.runtime.allowance import OverAllowance, allowance
from dali_adapt.sources.sql.drivers import sqlite_lock

from ...helpers import eventually, load, reader_threads, require, run_python
from .conftest import Database
from .ways import WAYS, reach

STATE = """
    SELECT pg_backend_pid(), (SELECT count(*) FROM pg_prepared_statements),
      (SELECT count(*) FROM pg_cursors WHERE name <> ''), now() = statement_timestamp(),
      (SELECT array_agg(name || setting ORDER BY name) FROM pg_settings)"""


@pytest.mark.parametrize("way", [*WAYS["postgres"], "autocommit"])
def test_a_pooler_in_transaction_mode_is_left_as_it_was(postgres, cluster, pgbouncer_port, way):
    postgres.run(
        "CREATE TABLE t AS SELECT n, n / 7.0 k, 'w' || n word FROM generate_series(0, 999) n"
    )
    postgres.run("ALTER TABLE t ADD PRIMARY KEY (n), ADD UNIQUE (k); CREATE SEQUENCE counter")
    url = postgres.address.replace(f":{cluster.port}/", f":{pgbouncer_port}/")
    with require("psycopg").connect(url, autocommit=True, prepare_threshold=None) as connection:
        other = Database("postgres", url, connection)  # it shares the pooler's one session with us
        before = other.run(STATE)
        if way == "autocommit":
            address = functools.partial(require("psycopg").connect, url, autocommit=True)
        else:
            address = reach(other, way)
        for key in ("n", "k"):
            source = SQLSource(address, "t", ["n", "word"], key=key)
            assert [source[5][1] for _ in range(8)] == ["w5"] * 8  # psycopg prepares the sixth
            with load(source, 50, shuffle=True, num_workers=2) as loader:
                seen = []
                for n, _ in loader:
                    seen += n.tolist()
                    other.run("SELECT nextval('counter')")
                assert sorted(seen) == list(range(1000)) and other.run(STATE) == before
        assert len(SQLSource(address, "SELECT * FROM t", "n")) == 1000
        assert other.run(STATE) == before
        with pytest.raises(DataError, match=r"(?s)read-only transaction.*only reads"):
            SQLSource(address, "SELECT nextval('counter') AS n", "n")
        assert other.run(STATE) == before


@pytest.mark.parametrize("way", WAYS["mariadb"])
def test_mariadbs_sessions_are_read_only_and_come_back_when_killed(mariadb, way):
    mariadb.run("CREATE TABLE t (n INT PRIMARY KEY) SELECT seq n FROM seq_0_to_99")
    mariadb.run("CREATE FUNCTION wipe() RETURNS INT BEGIN DELETE FROM t; RETURN 1; END")
    address = reach(mariadb, way)
    with pytest.raises(DataError, match=r"(?s)READ ONLY transaction.*only reads"):
        SQLSource(address, "SELECT wipe() AS n", "n")
    source = SQLSource(address, "t", "n")
    assert source[7] == 7
    mariadb.run("SET lock_wait_timeout = 5")
    mariadb.run("ALTER TABLE t ADD x INT")  # an open transaction would hold it up
    others = "FROM information_schema.processlist WHERE db = database() AND id <> connection_id()"
    mariadb.run(f"KILL {mariadb.run(f'SELECT max(id) {others}')[0][0]}")
    assert source[:].tolist() == list(range(100))


@pytest.fixture
def clock(monkeypatch):
    """Time passes only by the pauses of a wait."""
    fake = types.SimpleNamespace(now=0.0, on_pause=lambda: None)

    def sleep(seconds):
        fake.now += 10 * seconds
        fake.on_pause()

    time = types.SimpleNamespace(sleep=sleep, monotonic=lambda: fake.now)
    monkeypatch.setattr(sqlite_lock, "time", time)
    return fake


@pytest.mark.parametrize("way", ["path", "sqlite3", "engine with a listener"])
def test_a_locked_file_is_waited_for_once(sqlite, clock, way):
    sqlite.table("n INTEGER PRIMARY KEY", [(n,) for n in range(3000)])
    source = SQLSource(reach(sqlite, way), "t", "n")
    sqlite.run("BEGIN EXCLUSIVE")
    with load(source, 10, shuffle=True, num_workers=2) as loader:
        batches = iter(loader)
        for _ in range(300):
            with pytest.raises(DataError, match=r"is locked.*journal_mode = WAL"):
                next(batches)
    assert 30 <= clock.now < 32
    sqlite.run("ROLLBACK")
    assert source[:].tolist() == list(range(3000))
    sqlite.run("BEGIN EXCLUSIVE")  # a new lock gets a new wait
    clock.on_pause = lambda: clock.now > 50 and sqlite.run("ROLLBACK")
    assert source[5] == 5
    sqlite.run("PRAGMA journal_mode = WAL")
    sqlite.run("BEGIN EXCLUSIVE")
    assert source[6] == 6


def test_close_ends_the_wait_for_a_lock(sqlite, monkeypatch):
    sqlite.table("n INTEGER PRIMARY KEY", [(n,) for n in range(3000)])
    monkeypatch.setattr(sqlite_lock, "BUSY_SECONDS", 1e6)
    others = set(reader_threads())
    loader, waiting = load(sqlite.source("t", "n"), 10, num_workers=2), threading.Event()
    monkeypatch.setattr(sqlite_lock.LockWait, "_waited", lambda self: waiting.set() or 0)
    sqlite.run("BEGIN EXCLUSIVE")
    closer = threading.Thread(target=lambda: waiting.wait(60) and loader.close())
    closer.start()
    with pytest.raises((RuntimeError, DataError)):
        list(loader)
    closer.join()
    assert eventually(lambda: set(reader_threads()) <= others)


def test_ctrl_c_ends_the_wait_for_a_lock(sqlite):
    sqlite.table("n", [(1,)])
    code = """
        import signal, sys
        from dali_adapt import SQLSource
        from dali_adapt.sources.sql.drivers import sqlite_lock
        sqlite_lock.BUSY_SECONDS = 1e6
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            SQLSource(sys.argv[1], "t", "n")
        except KeyboardInterrupt:
            print("interrupted")
    """
    with contextlib.closing(sqlite3.connect(sqlite.address)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        assert run_python(code, sqlite.address).strip() == "interrupted"


@pytest.mark.parametrize("way", ["connector", "connector engine"])
def test_mysqls_own_driver_goes_on_after_a_result_that_was_left_unread(mariadb, way):
    mariadb.run(
        "CREATE TABLE t (n INT PRIMARY KEY) SELECT seq n, repeat('x', 200) s FROM seq_0_to_99"
    )
    source = SQLSource(reach(mariadb, way), "t", "s")
    with pytest.raises(OverAllowance), allowance(1000):
        source[:]
    assert source[:] == ["x" * 200] * 100
