"""Values whose size only reading tells, wide tables, and keys with no index."""

import functools
import math
import pickle
import tracemalloc

import numpy as np
import pytest

from dali_adapt import DataError, LoaderWarning, SQLSource
from dali_adapt.runtime.allowance import OverAllowance, allowance, bytes_left
from dali_adapt.sources.sql import query as limits
from dali_adapt.sources.sql.drivers.sqlite import SQLiteDatabase

from ...helpers import require

SHORT, ROWS, LONG = 200, 600, 20_000


def length(row):
    return 3 if row < SHORT else LONG


@pytest.fixture(params=["sqlite", "postgres", "duckdb", "sqlite3", "psycopg2"])
def reached(request):
    """A database, and the address that a source gets."""
    name = {"sqlite3": "sqlite", "psycopg2": "postgres"}.get(request.param, request.param)
    database = request.getfixturevalue(name)
    if name == request.param:
        return database, database.address
    return database, functools.partial(require(request.param).connect, database.address)


def peak_of_refusal(source, rows):
    tracemalloc.start()
    try:
        with pytest.raises(OverAllowance), allowance(100_000):
            source[rows]
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["text", "blob"])
@pytest.mark.parametrize("rows", [range(ROWS), range(0, ROWS, 2)], ids=["range", "keys"])
def test_long_values_after_short_ones_stay_within_an_allowance(reached, kind, rows):
    database, address = reached
    values = [("x" if kind == "text" else b"x") * length(row) for row in range(ROWS)]
    kind = "bytea" if (kind, database.name) == ("blob", "postgres") else kind
    database.table(f"id INTEGER PRIMARY KEY, v {kind}", enumerate(values))
    source = SQLSource(address, "t", "v", key="id")
    with allowance(10_000):
        assert source[:SHORT] == values[:SHORT]
        assert bytes_left() == 10_000 - 3 * SHORT
    idle = source._reader()._database._idle
    (connection,) = (one for some in idle.values() for one in some)
    assert peak_of_refusal(source, rows) < 1_000_000  # of 4 MB or more
    with allowance(20_000_000):
        assert source[rows] == [values[row] for row in rows]
    with allowance(3 * LONG):  # one is far past its share
        assert source[[*range(50), SHORT]] == [*values[:50], values[SHORT]]
    assert [one for some in idle.values() for one in some] == [connection]


@pytest.mark.parametrize("through", ["psycopg", "psycopg2"])
def test_arrays_stay_within_an_allowance(postgres, through):
    postgres.run(
        "CREATE TABLE t AS SELECT i AS id, array_fill(i, ARRAY[CASE WHEN i < 100 THEN 1 ELSE 3000 "
        "END]) AS v FROM generate_series(0, 499) i; ALTER TABLE t ADD PRIMARY KEY (id)"
    )
    connect = functools.partial(require("psycopg2").connect, postgres.address)
    source = SQLSource(connect if through == "psycopg2" else postgres.address, "t", "v")
    with allowance(100_000):
        assert source[:100].ravel().tolist() == list(range(100))
    assert peak_of_refusal(source, range(500)) < 500_000


def test_numbers_need_no_allowance(database):
    database.table("id INTEGER PRIMARY KEY", [(n,) for n in range(50)])
    source = database.source("t", "id")
    with allowance(0):
        assert source[:].tolist() == list(range(50))


def test_sqlite_shares_an_allowance_by_the_sizes_of_columns(sqlite, steps):
    sqlite.table("a, b, c, d", [("x" * 1000, "y", "y", "y")] * 300)
    source, taken = sqlite.source("t", list("abcd")), []
    for most in (400_000, 400_000, math.inf):
        steps.clear()
        with allowance(most):
            assert source[:][0] == ["x" * 1000] * 300
        taken.append(sum(steps))
    assert taken[1] < taken[0] and taken[1] < 2 * taken[2]


@pytest.mark.parametrize("long_first", [False, True])
def test_a_keyless_result_is_judged_by_all_its_rows(reached, monkeypatch, long_first):
    database, address = reached
    database.table("id INTEGER, v TEXT", [(n, "x" * (3 if n < 900 else 1000)) for n in range(1000)])
    query = f"SELECT * FROM t ORDER BY id {'DESC' if long_first else ''}"
    monkeypatch.setattr(limits, "MOST_KEYLESS_BYTES", 130_000)
    assert len(SQLSource(address, query, ["id", "v"])) == 1000
    monkeypatch.setattr(limits, "MOST_KEYLESS_BYTES", 100_000)
    with pytest.raises(DataError, match="key="):
        SQLSource(address, query, ["id", "v"])


def test_a_keyless_stack_is_gathered_from_one_array(sqlite):
    sqlite.table("a, b", [(n, n / 2) for n in range(9)])
    source = sqlite.source("SELECT * FROM t", [["a", "b"]])
    for one in (source, pickle.loads(pickle.dumps(source))):
        assert one[[4, 1]][0].tolist() == [[4, 2], [1, 0.5]]
        assert one.column("a").numpy().dtype == np.int64
        assert one._reader()._stacks


@pytest.fixture
def steps(monkeypatch):
    """Of SQLite's machine, in hundreds."""
    taken, perform = [], SQLiteDatabase._perform

    def counted(self, work, connection):
        connection.set_progress_handler(lambda: taken.append(1), 100)
        return perform(self, work, connection)

    monkeypatch.setattr(SQLiteDatabase, "_perform", counted)
    return taken


@pytest.mark.parametrize("key", ["n", "word", ("shop", "word")])
def test_keys_with_no_index_share_one_scan(sqlite, steps, key):
    sqlite.table(
        "n INT, word TEXT, shop INT, x", [(n, f"é{n:04}", n // 300, n / 3) for n in range(3000)]
    )
    sqlite.table("number INT, town TEXT", [(n, f"town {n}") for n in range(10)], "shops")
    query = "SELECT * FROM t JOIN shops ON shop = number WHERE typeof(x) = 'real'"
    with pytest.warns(LoaderWarning, match="no index"):
        source = sqlite.source(query, ["x", "town"], key=key)
    steps.clear()
    x, towns = pickle.loads(pickle.dumps(source))[::3]
    assert x.tolist() == [n / 3 for n in range(0, 3000, 3)]
    assert towns == [f"town {n // 300}" for n in range(0, 3000, 3)]
    assert 100 * sum(steps) < 200 * 3000
    sqlite.run("INSERT INTO t SELECT * FROM t WHERE n = 30")
    with pytest.raises(DataError, match="not unique"):
        source[::3]
    sqlite.run("DELETE FROM t WHERE n = 30")
    with pytest.raises(DataError, match="vanished"):
        source[::3]


@pytest.mark.parametrize("first", ["c0", "c0 INTEGER PRIMARY KEY"])
def test_a_table_as_wide_as_sqlite_allows(sqlite, first):
    names, values = [f"c{n}" for n in range(2000)], np.arange(24_000).reshape(12, 2000)
    sqlite.table(", ".join([first, *names[1:]]), values.tolist())
    assert sqlite.source("t", "c7")[:].tolist() == values[:, 7].tolist()
    source = sqlite.source("t", [names])
    for rows in (list(range(12)), [11, 0, 5]):
        assert source[rows][0].tolist() == values[rows].tolist()
