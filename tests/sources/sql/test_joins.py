"""A join with no index is read with work in proportion to its rows."""

import contextlib
import itertools
import json
import re
import types

import pytest

from dali_adapt import LoaderWarning, SQLSource
from dali_adapt.sources.sql import keyed
from dali_adapt.sources.sql.drivers import postgres as postgres_driver
from dali_adapt.sources.sql.drivers.link import Link

from .ways import reach

ROWS = 4000
JOIN = "SELECT n, word, shop, x FROM a JOIN b ON n = m"
KEYS = ["n", "word", ("shop", "word")]


def fill(database):
    numbers = {
        "postgres": f"generate_series(0, {ROWS - 1}) s(seq)",
        "duckdb": f"range({ROWS}) s(seq)",
        "mariadb": f"seq_0_to_{ROWS - 1}",
    }[database.name]
    database.run("CREATE TABLE a (n INT, word VARCHAR(9), shop INT)")
    database.run(f"INSERT INTO a SELECT seq, concat('w', 10000 + seq), 1 FROM {numbers}")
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
