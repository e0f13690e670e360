"""Values and parameters that a narrower type would change."""

import datetime
import functools
import sqlite3

import numpy as np
import pytest

from dali_adapt import DataError, LoaderWarning, SQLSource
from dali_adapt.sources.sql.drivers.sqlite import SQLiteDatabase

from ...helpers import assert_same, ids, load, require
from .conftest import Database
from .ways import WAYS, reach

BIG = 10**18
SERVERS = [("postgres", "url"), ("postgres", "psycopg"), ("postgres", "psycopg2")]
TYPED = [*SERVERS, ("duckdb", "function"), ("mariadb", "pymysql"), ("mariadb", "connector")]


def sources(address, field, **options):
    """With a key, without one, and in an order."""
    queries = {"t": "n", "SELECT * FROM t": None, "SELECT * FROM t ORDER BY n": None}
    return [SQLSource(address, query, field, key=key, **options) for query, key in queries.items()]


def table(database, columns, rows):
    database.run(f"CREATE TABLE t (n INT PRIMARY KEY, {columns})")
    database.run(f"INSERT INTO t VALUES {', '.join(f'({n}, {r})' for n, r in enumerate(rows))}")


@pytest.mark.parametrize(("name", "way"), TYPED)
def test_decimal_ids_keep_every_digit(name, way, request):
    database = request.getfixturevalue(name)
    late = [1] * 1100 + [BIG + 1, BIG + 2]
    rows = [f"{n}, {n % 5}, {10**30 + n}, {BIG}.{n % 2 + 1}" for n in late]
    table(
        database, "id DECIMAL(20), small DECIMAL(20), huge DECIMAL(35), part DECIMAL(25, 2)", rows
    )
    address = reach(database, way)
    for source in sources(address, ["id", "small"]):
        assert_same(source.column("id").numpy(), np.int64(late))
        assert_same(source.column("small").numpy(), np.float64([n % 5 for n in late]))
    for key in ("n", None):
        query = "SELECT * FROM t ORDER BY n"
        for series, sizes in (("huge", [1100, 1, 1]), ("part", [1101, 1])):
            source = SQLSource(address, query, ["n", "part"], key=key, segment_by=series)
            assert list(map(len, source.segments)) == sizes
    with pytest.warns(LoaderWarning, match="'huge'.*rounded to float64.*cast it to text"):
        SQLSource(address, "t", "huge")
    text = "CHAR" if name == "mariadb" else "TEXT"
    assert SQLSource(address, f"SELECT CAST(huge AS {text}) x FROM t", "x")[0] == str(10**30 + 1)


@pytest.mark.parametrize(("name", "way"), TYPED[:4])
def test_arrays_of_decimal_ids(name, way, request):
    database = request.getfixturevalue(name)
    table(database, "x DECIMAL(20)[]", [f"ARRAY[1, {BIG + 1}]"])
    for source in sources(reach(database, way), "x"):
        assert source[0].tolist() == [1, BIG + 1]


def test_equal_numerics_are_one_segment_and_a_later_fraction_is_an_error(postgres):
    table(postgres, "x numeric", ["10", "10.0", "10.00", "100", f"{BIG + 1}.0"])
    for key in ("n", None):
        source = postgres.source("SELECT * FROM t ORDER BY n", "x", key=key, segment_by="x")
        assert list(map(len, source.segments)) == [3, 1, 1] and source[4] == BIG + 1
    source = postgres.source("t", "x")
    postgres.run("UPDATE t SET x = 0.5")
    with pytest.raises(DataError, match=r"0\.5"):
        source[0]


@pytest.mark.parametrize(("name", "kind"), [("duckdb", "UBIGINT"), ("mariadb", "BIGINT UNSIGNED")])
def test_unsigned_integers(name, kind, request):
    database, values = request.getfixturevalue(name), [1] * 1100 + [2**64 - 1]
    table(database, f"x {kind}, y {kind}", [f"{value}, 5" for value in values])
    for source in sources(database.address, ["x", "y"]):
        ((x, y),) = load(source, 2000)
        assert_same(x.numpy(), np.uint64(values))
        assert y.numpy().dtype == np.int64


@pytest.mark.parametrize(("name", "way"), TYPED[:4])
def test_times_are_the_same_through_every_driver(name, way, request):
    database, day = request.getfixturevalue(name), 86_400_000_000
    rows = [
        "'9999-12-31', '1970-01-01 02:00:00.000001+02', '24:00:00'",
        "'infinity', '-infinity', NULL",
    ]
    table(database, "d DATE, z TIMESTAMPTZ, t TIME", rows)
    address = reach(database, way)
    assert [int(one) for one in SQLSource(address, "t", list("dzt"))[0]] == [2932896 * day, 1, day]
    for field in "dz":
        with pytest.raises(DataError, match=r"row 1.*infinite.*NULLIF"):
            SQLSource(address, "t", field)[:]
        with pytest.raises(DataError, match=r"row 1.*infinite"):
            SQLSource(address, "SELECT * FROM t ORDER BY n", field)
    cured = "SELECT NULLIF(d, 'infinity') AS d FROM t ORDER BY n"
    assert SQLSource(address, cured, "d", fill={"d": -1})[1] == -1
    with pytest.raises(DataError, match="infinit"):
        SQLSource(address, "SELECT ARRAY[d] AS x FROM t", "x")[:]


@pytest.mark.parametrize("way", ["pymysql", "connector"])
def test_mariadbs_timestamps_count_from_utc_and_are_keys_when_summer_time_ends(mariadb, way):
    start, zone = 1698537600, len(way)  # 2023-10-29 00:00 UTC
    mariadb.run(f"INSERT INTO mysql.time_zone VALUES ({zone}, 'N')")
    mariadb.run(f"INSERT INTO mysql.time_zone_name VALUES ('Z{zone}', {zone})")
    kinds = f"({zone}, 0, 3600, 0, 'W'), ({zone}, 1, 7200, 1, 'S')"
    mariadb.run(f"INSERT INTO mysql.time_zone_transition_type VALUES {kinds}")
    changes = f"({zone}, {start - 10**7}, 1), ({zone}, {start + 3600}, 0)"
    mariadb.run(f"INSERT INTO mysql.time_zone_transition VALUES {changes}")
    mariadb.run("SET time_zone = '+00:00'")
    seconds = [start + 1800 * n for n in range(6)]
    table(mariadb, "at TIMESTAMP UNIQUE", [f"FROM_UNIXTIME({second})" for second in seconds])
    connect = functools.partial(reach(mariadb, way), init_command=f"SET time_zone = 'Z{zone}'")
    for source in (*sources(connect, "at"), SQLSource(connect, "t", "at", key="at")):
        assert source[:].tolist() == [second * 10**6 for second in seconds]
        assert source[[3, 1]].tolist() == [seconds[3] * 10**6, seconds[1] * 10**6]


def test_times_as_parameters(database):
    pandas = require("pandas")
    kind = "TEXT" if database.name == "sqlite" else "TIMESTAMP"
    table(database, f"x {kind}", [f"'2020-01-01 00:00:0{n}'" for n in range(3)])
    query, start = f"SELECT n FROM t WHERE x >= {database.mark}", "2020-01-01T00:00:01"
    for value in (np.datetime64(start, "ns"), np.array(start, "M8[ns]"), pandas.Timestamp(start)):
        assert database.source(query, "n", params=[value])[:].tolist() == [1, 2]
    if database.name == "duckdb":
        database.run("ALTER TABLE t ALTER x TYPE TIMESTAMP_NS")
    for value in (np.datetime64(f"{start}.000000001"), pandas.Timestamp(f"{start}.000000001")):
        if database.name == "postgres":
            with pytest.raises(ValueError, match=r"whole microseconds.*M8\[us\]"):
                database.source(query, "n", params=[value])
        else:
            assert database.source(query, "n", params=[value])[:].tolist() == [2]


def test_nanoseconds_are_not_rounded_to_suit_a_column(duckdb):
    table(duckdb, "x TIMESTAMP", ["'2020-01-01'"])
    later = np.datetime64("2020-01-01T00:00:00.000000001")
    assert len(duckdb.source("SELECT n FROM t WHERE x >= ?", "n", params=[later])) == 0


def test_a_span_of_nanoseconds_as_a_parameter(postgres):
    source = postgres.source("SELECT %s AS x", "x", params=[np.timedelta64(5000, "ns")])
    assert source[0] == datetime.timedelta(microseconds=5).microseconds


@pytest.mark.parametrize("way", WAYS["postgres"])
def test_text_in_a_database_that_does_not_check_it(postgres, way):
    name = f"{postgres.address.rpartition('/')[2]}_old"
    postgres.run(f"CREATE DATABASE {name} ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    with require("psycopg").connect(
        url := f"{postgres.address}_old", autocommit=True
    ) as connection:
        database = Database("postgres", url, connection)
        stored = ["E'a'", "E'caf\\303\\251'", "E'caf\\351'"]
        table(database, "x text UNIQUE, y char(6)", [f"{text}, {text}" for text in stored])
    if way == "engine with a listener":  # or SQLAlchemy cannot read the server's version
        database.address += "?client_encoding=utf8"
    address = reach(database, way)
    for source in (*sources(address, ["x", "y"]), SQLSource(address, "t", ["x", "y"], key="x")):
        assert source[:] == [["a", "café", "café"], ["a     ", "café ", "café  "]]
        assert source[2] == ["café", "café  "] and type(source[2][0]) is str


def test_values_that_total_over_a_gigabyte(postgres):
    postgres.run("CREATE TABLE t AS SELECT generate_series(0, 1199) n; CREATE INDEX ON t (n)")
    query = (
        "SELECT n, CASE WHEN n >= 100 THEN convert_to(repeat('x', 1000000), 'UTF8') END b FROM t"
    )
    values = postgres.source(query, "b", key="n").column("b")
    assert [len(value or "") for value in values] == [0] * 100 + [10**6] * 1100


@pytest.mark.skipif(not hasattr(sqlite3.Connection, "setlimit"), reason="needs Python 3.11")
def test_values_that_total_more_than_a_string_of_sqlites_holds(sqlite, monkeypatch):
    perform = SQLiteDatabase._perform

    def limited(self, work, connection):
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 100_000)
        return perform(self, work, connection)

    values = [None] * 100 + [bytes([n]) * 5000 for n in range(200)]
    sqlite.table("n INTEGER PRIMARY KEY, b", enumerate(values))
    monkeypatch.setattr(SQLiteDatabase, "_perform", limited)
    assert sqlite.source("t", "b").column("b") == values
    assert ids(load(sqlite.source("t", "n"), 300)) == list(range(300))


@pytest.mark.parametrize("way", ["path", "sqlite3"])
def test_long_integers_among_sqlites_floats(sqlite, way):
    table(sqlite, "x", [BIG + 1, 2.0])
    for query in ("t", "SELECT * FROM t"):
        with pytest.warns(LoaderWarning, match="float64 rounds.*cast it to an integer"):
            SQLSource(reach(sqlite, way), query, "x")
    cured = SQLSource(reach(sqlite, way), "SELECT CAST(x AS INTEGER) AS x FROM t", "x")
    assert cured[:].tolist() == [2, BIG + 1]


@pytest.mark.parametrize("way", ["pymysql", "connector"])
def test_a_mysql_float_keeps_all_its_digits(mariadb, way):
    values = [0.1, 1.2345678, 16777215.0]
    mariadb.table("n INT PRIMARY KEY, x FLOAT", list(enumerate([*values, None])))
    for query in ("t", "SELECT * FROM t"):
        read = SQLSource(reach(mariadb, way), query, "x")[:]
        assert read[:3].tolist() == values and read[3].isnan()


def test_an_oid_is_a_key(postgres):
    postgres.run("CREATE TABLE t (o oid PRIMARY KEY, n INT); INSERT INTO t VALUES (6, 1), (5, 2)")
    assert postgres.source("t", "n")[:].tolist() == [2, 1]
