"""A join with no index is read with work in proportion to its rows."""

import contextlib
import itertools
import json
import re
import types

import pytest

from dali_adapt import DataError, LoaderWarning, SQLSource
from dali_adapt.sources.sql import keyed
from dali_adapt.sources.sql.drivers import dbapi
from dali_adapt.sources.sql.drivers import postgres as postgres_driver
from dali_adapt.sources.sql.drivers.link import Link

from ...helpers import ids, load
from .ways import reach

ROWS = 4000
JOIN = "SELECT n, word, shop, x FROM a JOIN b ON n = m"
KEYS = ["n", "word", ("shop", "word")]


def fill(database):
    numbers = {
        "postgres": f"generate_series(0, {ROWS - 1}) s(seq)",
        "duckdb": f"range({ROWS}) s(seq)",
        "sqlite": f"(SELECT key AS seq FROM json_each('{[0] * ROWS}'))",
        "mariadb": f"seq_0_to_{ROWS - 1}",
    }[database.name]
    database.run("CREATE TABLE a (n INT, word VARCHAR(9), shop INT)")
    word = "'w' || (10000 + seq)" if database.name == "sqlite" else "concat('w', 10000 + seq)"
    database.run(f"INSERT INTO a SELECT seq, {word}, 1 FROM {numbers}")
    database.run("CREATE TABLE b AS SELECT n AS m, -n AS x FROM a")
    if database.name == "postgres":
        database.run("ANALYZE")


def half(source):
    assert source[::2].tolist() == [-n for n in range(0, ROWS, 2)]


def spy(monkeypatch, owner, name, note):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: note(*given) or original(*given))


def nodes(plan, inner):
    yield plan
    for child in plan.get(inner, ()):
        yield from nodes(child, inner)


def rows_touched(plan):
    return sum(
        node["Actual Loops"]
        * sum(count for name, count in node.items() if name.startswith(("Actual Rows", "Rows Rem")))
        for node in nodes(plan[0]["Plan"], "Plans")
    )


@pytest.mark.parametrize("way", ["url", "psycopg2"])
def test_postgres(postgres, monkeypatch, way):
    fill(postgres)
    plans, explain = [], "EXPLAIN (ANALYZE, TIMING OFF, FORMAT JSON) "
    for key in KEYS:
        with pytest.warns(LoaderWarning) if way == "url" else contextlib.nullcontext():
            source = SQLSource(reach(postgres, way), JOIN, "x", key=key)
        with monkeypatch.context() as patch:
            if way == "url":
                spy(
                    patch,
                    postgres_driver,
                    "_one",
                    lambda own, sql, values: plans.append(
                        own.execute(explain + sql, values).fetchone()[0]
                    ),
                )
            else:
                spy(
                    patch,
                    Link,
                    "rows",
                    lambda link, sql, bound: (
                        sql.startswith("SELECT")
                        and plans.append(
                            postgres.connection.execute(
                                explain + sql, bound.values or None
                            ).fetchone()[0]
                        )
                    ),
                )
            half(source)
    assert len(plans) == 2 * len(KEYS) and max(map(rows_touched, plans)) < 10 * ROWS


def test_duckdb(duckdb, monkeypatch):
    fill(duckdb)
    sources, plans = [duckdb.source(JOIN, "x", key=key) for key in KEYS], []

    def note(link, sql, bound):
        ((_, plan),) = link.driver.execute(f"EXPLAIN (FORMAT JSON) {sql}", bound.values).fetchall()
        plans.append(json.dumps(json.loads(plan)))

    spy(monkeypatch, Link, "rows", note)
    for source in sources:
        half(source)
    assert len(plans) == 2 * len(KEYS)
    for plan in plans:
        assert "HASH_JOIN" in plan and not re.search(
            r"NESTED_LOOP|NL_JOIN|CROSS_PRODUCT| OR ", plan
        )


def test_mariadb(mariadb, monkeypatch):
    fill(mariadb)
    sources, plans = [SQLSource(reach(mariadb, "pymysql"), JOIN, "x", key=key) for key in KEYS], []

    def note(link, sql, bound):
        if "SELECT" in sql:
            with link.cursor(sql.replace("*/ SELECT", "*/ EXPLAIN SELECT"), bound) as cursor:
                plans.append([step[3] for step in cursor.fetchall() if step[0] == 1])

    spy(monkeypatch, Link, "rows", note)
    for source in sources:
        half(source)
    assert len(plans) == 2 * len(KEYS)
    for _, *joined in plans:  # only the first table may be scanned for want of something better
        assert joined and set(joined) <= {"hash_ALL", "eq_ref", "ref"}
    mariadb.run("ALTER TABLE a ADD PRIMARY KEY (n)")
    mariadb.run("ALTER TABLE b ADD PRIMARY KEY (m)")
    sources[0][[1, 50, 900]]
    assert plans[-1] == ["range", "eq_ref"]


def test_slabs_do_not_shrink_when_each_query_costs_a_scan(sqlite, monkeypatch):
    sqlite.table("n INTEGER PRIMARY KEY", [(n,) for n in range(50)])
    source, ticks = sqlite.source("t", "n"), itertools.count(step=2.0)
    monkeypatch.setattr(keyed, "time", types.SimpleNamespace(perf_counter=ticks.__next__))
    source[0]
    assert source._reader().most_read_seconds > 2.0


@pytest.fixture
def queries(monkeypatch):
    """The number of keys in each lookup, with 100 in place of 16,384 as the most."""
    counts = []
    for module in (keyed, dbapi):
        monkeypatch.setattr(module, "ROWS_AT_ONCE", 100)
    spy(monkeypatch, keyed.KeyedReader, "_find", lambda _, rows, *rest: counts.append(len(rows)))
    return counts


@pytest.mark.parametrize("key", ["n", ("shop", "word")])
@pytest.mark.parametrize(
    ("name", "way"),
    [
        *(("postgres", "url"), ("postgres", "psycopg2"), ("sqlite", "path")),
        *(("sqlite", "sqlite3"), ("duckdb", "function"), ("mariadb", "url")),
    ],
)
def test_an_epoch_takes_one_scan(name, way, key, request, queries):
    fill(database := request.getfixturevalue(name))
    database.run("CREATE TABLE c (n INT PRIMARY KEY, x INT)")
    database.run("INSERT INTO c SELECT m, x FROM b")
    SQLSource(reach(database, way), "c", "x")  # an index brings no warning
    with pytest.warns(LoaderWarning, match="no index"):
        source = SQLSource(reach(database, way), JOIN, ["x", "word"], key=key)
    with load(source, 50, shuffle=True) as loader:
        rows = [row for x, word in loader for row in zip(x.tolist(), word, strict=True)]
    assert sorted(rows) == sorted(database.run(f"SELECT x, word FROM ({JOIN}) r"))
    assert queries in ([ROWS], [ROWS, ROWS])  # the loader reads ahead


@pytest.mark.filterwarnings("ignore:Lookups by the key")
def test_scanned_rows_follow_changes_and_their_limit(sqlite, queries, monkeypatch):
    fill(sqlite)
    source = sqlite.source(JOIN, "x", key="n")
    with load(source, 50) as loader:
        for batch in loader:
            batch += 1  # which must not reach the rows that are held
        assert ids(loader) == source[:].tolist() == [-n for n in range(ROWS)]
        sqlite.run("UPDATE b SET x = m")
        assert source[7] == 7
        ids(loader), ids(loader)  # these may have been read ahead
        assert ids(loader) == list(range(ROWS))
    queries.clear()
    assert ids(load(source, 50, cache="host")) == list(range(ROWS)) and len(queries) <= 2
    with monkeypatch.context() as patch:
        patch.setattr(keyed, "MOST_SCANNED_BYTES", 8 * ROWS - 1)
        queries.clear()
        with load(source, 50, shuffle=True) as loader:
            assert sorted(ids(loader)) == list(range(ROWS)) and queries[0] == 50
    sqlite.run("DELETE FROM a WHERE n = 60")
    batches = iter(load(source, 50))
    assert next(batches).tolist() == list(range(50))
    with pytest.raises(DataError, match=r"n = 60.*vanished"):
        next(batches)
