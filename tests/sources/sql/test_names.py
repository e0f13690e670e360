"""Tables, their primary keys, privileges, and what the messages about them advise."""

import functools
import sqlite3
import uuid

import pytest

from dali_adapt import DataError, LoaderWarning, SQLSource

from ...helpers import require
from .conftest import Database
from .ways import engine_of, every_way, reach

ROWS = "VALUES (1, 30, 200), (2, 10, 300), (3, 20, 100)"


def as_account(database, *grants):
    """The database, as an account that has only these privileges."""
    name = f"u{uuid.uuid4().hex[:12]}"
    if database.name == "postgres":
        database.run(f"CREATE USER {name} PASSWORD 'x'")
        other = Database("postgres", database.address.replace("postgres@", f"{name}:x@"), None)
    else:
        database.run(f"CREATE USER {name}@'127.0.0.1'")
        other = Database("mariadb", database.address.replace("root@", f"{name}@"), None)
        other.options, name = {**database.options, "user": name}, f"{name}@'127.0.0.1'"
    other.grant = lambda what: database.run(f"GRANT {what} TO {name}")
    for grant in grants:
        other.grant(grant)
    return other


@pytest.mark.parametrize(("name", "way"), every_way("postgres", "duckdb", "mariadb"))
def test_a_primary_key_is_the_tables_own_and_not_a_namesakes(name, way, request):
    database, schema = request.getfixturevalue(name), f"s{uuid.uuid4().hex}"
    database.run(f"CREATE SCHEMA {schema}")
    tables = {
        "t": (", PRIMARY KEY (b)", [2, 3, 1]),
        f"{schema}.t": (", PRIMARY KEY (c, b)", [3, 1, 2]),
        "u": ("", [1, 2, 3]),
        f"{schema}.u": (", PRIMARY KEY (b, c)", [2, 3, 1]),
    }
    for table, (key, _) in tables.items():
        database.run(f"CREATE TABLE {table} (a INT, b INT, c INT{key})")
        database.run(f"INSERT INTO {table} {ROWS}")
    if name != "duckdb":
        database = as_account(database, *(f"SELECT ON {table}" for table in tables))
    if name == "postgres":
        database.grant(f"USAGE ON SCHEMA {schema}")
    address = reach(database, way)
    for table, (_, order) in tables.items():
        assert SQLSource(address, table, "a")[:].tolist() == order
    assert SQLSource(address, f'"{schema}"."t";', "a")[:].tolist() == [3, 1, 2]


@pytest.mark.parametrize("driver", ["sqlite3", "duckdb"])
def test_attached_and_temporary_namesakes(driver):
    connection = require(driver).connect(":memory:")
    connection.execute("ATTACH ':memory:' AS other")
    for table, key in (("TABLE t", "a"), ("TABLE other.t", "b, c"), ("TEMP TABLE t", "c, b")):
        connection.execute(f"CREATE {table} (a INT, b INT, c INT, PRIMARY KEY ({key}))")
        connection.execute(f"INSERT INTO {table.split()[-1]} {ROWS}")
    assert SQLSource(lambda: connection, "t", "a")[:].tolist() == [3, 1, 2]
    assert SQLSource(lambda: connection, "other.t", "a")[:].tolist() == [2, 3, 1]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_search_path_that_the_function_has_not_committed(postgres, driver):
    postgres.run("CREATE SCHEMA s; CREATE TABLE t AS SELECT 1 a; CREATE TABLE s.t AS SELECT 2 a")

    def connect():
        connection = require(driver).connect(postgres.address)
        connection.cursor().execute("SET search_path = s")
        return connection

    source = SQLSource(connect, "t", "a", key="a")
    assert [source[0], source[0]] == [2, 2]


@pytest.mark.parametrize(("name", "way"), every_way("postgres", "mariadb"))
def test_an_account_with_just_some_columns(name, way, request):
    database = request.getfixturevalue(name)
    database.run("CREATE TABLE t (a INT, b INT PRIMARY KEY, c INT)")
    database.run(f"INSERT INTO t {ROWS}")
    account = as_account(database, "SELECT (a) ON t")
    source = functools.partial(SQLSource, reach(account, way), "t")
    assert source("a")[:].tolist() == [1, 2, 3]
    with pytest.raises(DataError, match=r"'b'.*permission to read only 'a'.*granted"):
        source("b")
    account.grant("SELECT (b) ON t")
    assert [field.tolist() for field in source(["a", "b"])[:]] == [[2, 3, 1], [10, 20, 30]]


@pytest.mark.parametrize("way", ["url", "psycopg2"])
def test_each_cure_for_a_table_out_of_reach_works(postgres, way):
    postgres.run("CREATE SCHEMA s; CREATE TABLE s.t AS SELECT 7 a")
    account = as_account(postgres)
    source = functools.partial(SQLSource, reach(account, way), fields="a")
    with pytest.raises(DataError, match=r"(?s)permission denied for schema s.*granted"):
        source("s.t")
    with pytest.raises(DataError, match=r"no permission to use\. Have USAGE on it granted"):
        source("t")
    account.grant("USAGE ON SCHEMA s")
    with pytest.raises(DataError, match=r"not on the search path. Name it as 's.t'"):
        source("t")
    with pytest.raises(DataError, match=r"(?s)permission denied for table t.*granted"):
        source("s.t")
    account.grant("SELECT ON s.t")
    assert source("s.t")[0] == 7
    with pytest.raises(DataError, match=r"no table 's.tt'.*It has 's.t'"):
        source("s.tt")


@pytest.mark.parametrize(("name", "way"), every_way())
def test_odd_names_and_params_with_a_table(name, way, request):
    database, mark = request.getfixturevalue(name), "`" if name == "mariadb" else '"'
    database.run(
        'CREATE TABLE "My 5%s {}" ("True" INT, "k {} %s?" VARCHAR(5) PRIMARY KEY)'.replace(
            '"', mark
        )
    )
    database.run(f"INSERT INTO {mark}My 5%s {{}}{mark} VALUES (1, 'b'), (2, 'a')")
    source = functools.partial(SQLSource, reach(database, way))
    assert source("My 5%s {}", "True")[:].tolist() == [2, 1]
    query = f"SELECT * FROM {mark}My 5%s {{}}{mark}"
    assert source(query, "True", key="k {} %s?")[:].tolist() == [2, 1]
    with pytest.raises(ValueError, match="params are given, but query is the name of the table"):
        source("My 5%s {}", "True", params=[1])


def test_a_libpq_string(postgres, cluster):
    postgres.run("CREATE TABLE t AS SELECT 7 a")
    user, name = f"u{uuid.uuid4().hex}", postgres.address.rpartition("/")[2]
    postgres.run(f"CREATE USER {user} PASSWORD 'hun ter2' IN ROLE pg_read_all_data")
    text = f"port={cluster.port} host = 127.0.0.1 dbname={name} user={user} password="
    with pytest.raises(ValueError, match="single quotes") as caught:
        SQLSource(f"{text}hun ter2", "t", "a")
    source = SQLSource(f"{text}'hun ter2'", "t", "a")
    assert source[0] == 7 and name in repr(source)
    assert "ter2" not in f"{source!r} {caught.value}"


@pytest.fixture
def pets(sqlite):
    rows = [(1, 1.5, "cat", "2024-01-02", "x"), (2, 2.5, "kind1", "2023-01-02", "kinds")]
    sqlite.table("id INTEGER PRIMARY KEY, price REAL, kind TEXT, day DATE, text TEXT", rows)
    return sqlite


@pytest.mark.parametrize(
    "query",
    [
        'SELECT "x" FROM t',
        'SELECT "x" AS x FROM t',
        'SELECT "prise" AS x FROM t',
        'SELECT CAST("weight" AS REAL) x FROM t',
        'SELECT id x FROM t ORDER BY id, "weight" DESC',
        'SELECT id x FROM t WHERE "weight" != 1',
        'SELECT id x FROM t WHERE 1 != "weight"',
        'SELECT id x FROM t WHERE price > "weight"',
        'SELECT id x FROM t WHERE id = 1 AND NOT "sold"',
        'SELECT id x FROM t WHERE "weight (kg)" IS NOT NULL',
        "SELECT id x FROM t WHERE \"colour\" = 'red'",
        'SELECT id x FROM t WHERE "colour" = "red"',
        'SELECT id x FROM t WHERE "colour" IN (1, 2)',
        'SELECT id x FROM t WHERE kind = "texts"',
        'SELECT id x FROM t ORDER BY "weight"',
        'SELECT count(*) x FROM t GROUP BY "colour"',
        'SELECT avg("weight") x FROM t',
        'SELECT price * "weight" x FROM t',
        'SELECT coalesce("weight", 0) x FROM t',
        'SELECT coalesce(price, "weight") x FROM t',
        'SELECT CASE WHEN "sold" THEN 1 ELSE 0 END x FROM t',
        'SELECT CASE WHEN id THEN "weight" ELSE 0 END x FROM t',
        'SELECT "colour" || kind x FROM t',
        'SELECT a.id x FROM t a JOIN t b ON a.id = "parent"',
        'WITH a AS (SELECT id FROM t) SELECT id x FROM a WHERE "price" > 2',
    ],
)
def test_an_unknown_quoted_column_is_refused(pets, query):
    for address in (pets.address, reach(pets, "sqlite3")):
        with pytest.raises(DataError, match=r"no such column.*single quotes"):
            SQLSource(address, query, "x")


@pytest.mark.parametrize(
    "query",
    [
        'SELECT "id" AS "x" FROM "t" WHERE "t"."price" > 2 ORDER BY "x"',
        'SELECT id x FROM t WHERE kind = "cat"',
        'SELECT id x FROM t WHERE "cat" = kind',
        'SELECT id x FROM t WHERE "kind" <> "kind1" AND kind != ""',
        'SELECT id x FROM t WHERE kind NOT IN ("dog", "kind1")',
        'SELECT id x FROM t WHERE lower(kind) LIKE "c%" OR kind = "test"',
        'SELECT id x FROM t WHERE day BETWEEN "2024-01-01" AND "2024-12-31"',
        'SELECT id x FROM t WHERE strftime("%Y", day) = "2024" AND day < date("now", "+99 years")',
        'SELECT id x FROM t WHERE id = "1" AND price != "NA" AND nullif(price, "n/a")',
        'SELECT id x FROM t WHERE text = "kinds"',
        'SELECT CASE kind WHEN "cat" THEN "pet" ELSE "other" END x FROM t ORDER BY id',
        'SELECT "a: " || kind || " " || coalesce(text, "none") x FROM t ORDER BY id',
        'SELECT "count(""id"")" x FROM (SELECT count("id") FROM t)',
    ],
)
def test_text_in_double_quotes_keeps_working(pets, query):
    expected = [x for (x,) in pets.run(query)]
    for address in (pets.address, reach(pets, "sqlite3")):
        assert expected and list(SQLSource(address, query, "x")[:]) == expected


def test_text_in_single_quotes_is_the_cure(pets):
    for query in ('SELECT "train" AS x', 'SELECT id, "train" x FROM t LIMIT 1'):
        with pytest.warns(LoaderWarning, match="write 'train' in single quotes"):
            assert pets.source(query, "x")[:] == ["train"]
    assert pets.source("SELECT 'train' AS x", "x")[:] == ["train"]


def test_a_connection_of_dicts_is_refused_with_the_cause(mariadb, sqlite):
    pymysql = require("pymysql")
    mariadb.run("CREATE TABLE t AS SELECT 1 a")
    dicts = functools.partial(pymysql.connect, cursorclass=pymysql.cursors.DictCursor)
    for query in ("t", "SELECT a FROM t"):
        with pytest.raises(TypeError, match="dicts"):
            SQLSource(functools.partial(dicts, **mariadb.options), query, "a")
    sqlite.table("a", [(1,)])
    connection = sqlite3.connect(sqlite.address)
    connection.row_factory = sqlite3.Row
    assert SQLSource(lambda: connection, "t", "a", key="a")[0] == 1
    assert connection.text_factory is str and SQLSource(engine_of(sqlite), "t", "a")[0] == 1


def test_duckdb_reads_a_file_by_its_name(duckdb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    duckdb.run("COPY (SELECT 7 AS a) TO 'rows.parquet'")
    assert duckdb.source("rows.parquet", "a")[0] == 7


@pytest.mark.parametrize("way", ["psycopg", "psycopg2"])
def test_the_cure_for_a_percent_sign_beside_placeholders(postgres, way):
    source = functools.partial(SQLSource, reach(postgres, way), fields="n", params=[7])
    with pytest.raises(DataError, match="write %% for a percent sign"):
        source("SELECT %s % 4 AS n")
    assert source("SELECT %s %% 4 AS n")[0] == 3


def test_the_cures_for_a_timeout_and_for_twin_columns(postgres, mariadb):
    slow = "SELECT 1 AS n FROM pg_sleep(0.4)"
    with pytest.raises(DataError, match="Raise that timeout"):
        SQLSource(f"{postgres.address}?options=-cstatement_timeout%3D200", slow, "n")
    assert SQLSource(f"{postgres.address}?options=-cstatement_timeout%3D0", slow, "n")[0] == 1
    with pytest.raises(DataError, match="names of their own, with AS"):
        mariadb.source("SELECT 1 AS n, 2 AS n", "n")
    assert mariadb.source("SELECT 1 AS n, 2 AS m", "n")[0] == 1
