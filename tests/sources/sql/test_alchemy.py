"""SQLAlchemy's engines and URLs."""

import functools
import pickle
import sqlite3
import traceback
import uuid

import numpy as np
import pytest

from dali_adapt import DataError, SQLSource

from ...helpers import eventually, ids, load, require, run_python
from .ways import WAYS, engine_of, every_way, on_connect, reach


@pytest.fixture
def sqlalchemy():
    return require("sqlalchemy")


def driver_of(source):
    return source._database[0]


def use_schema(connection, record):
    connection.cursor().execute("SET search_path = s")
    connection.commit()


def use_schema_for_now(connection):
    connection.exec_driver_sql("SET LOCAL search_path = s")


def rewrite(connection, cursor, statement, parameters, context, many):
    cursor.execute("SET LOCAL search_path = s")


def with_options(dialect, record, arguments, options):
    options["options"] = "-c search_path=s"


def test_an_engines_settings_are_kept_and_the_fast_path_where_it_may_be(postgres, sqlalchemy):
    postgres.run("CREATE SCHEMA s; CREATE TABLE t (a int); CREATE TABLE s.t (a int PRIMARY KEY)")
    postgres.run("INSERT INTO t VALUES (1); INSERT INTO s.t VALUES (2)")
    options = {"options": "-c search_path=s"}
    url = sqlalchemy.make_url(postgres.address).update_query_dict(options)
    connect = functools.partial(require("psycopg2").connect, postgres.address, **options)

    def listening(name, listener, driver="psycopg2"):
        sqlalchemy.event.listen(engine := engine_of(postgres, driver), name, listener)
        return engine

    fast = [
        *(url, url.set(drivername="postgresql+psycopg2").render_as_string()),
        *(engine_of(postgres, one, connect_args=options) for one in ("psycopg", "psycopg2")),
    ]
    others = [
        engine_of(postgres, creator=connect),
        engine_of(postgres, "psycopg", connect_args=options).raw_connection,
        engine_of(postgres).execution_options(schema_translate_map={None: "s"}),
        listening("connect", use_schema),
        listening("begin", use_schema_for_now, "psycopg"),
        listening("before_cursor_execute", rewrite),
        listening("do_connect", with_options).execution_options(isolation_level="AUTOCOMMIT"),
    ]
    for expected, addresses in (("postgres", fast), ("sqlalchemy", others)):
        for address in addresses:
            source = SQLSource(address, "t", "a")
            assert driver_of(source) == expected
            assert [source[0], source[0], pickle.loads(pickle.dumps(source))[0]] == [2, 2, 2]


def test_sqlite_engines_and_urls(sqlite, sqlalchemy, tmp_path):
    sqlite.table("word TEXT UNIQUE", [("b",), ("a",), ("c",)])
    plain, url = engine_of(sqlite), sqlalchemy.URL.create("sqlite", database=str(sqlite.address))
    made = sqlalchemy.create_engine("sqlite://", creator=lambda: sqlite3.connect(sqlite.address))
    as_uri = f"sqlite:///file:{tmp_path}/b.db?mode=ro&uri=true"
    sqlite.run("VACUUM INTO ?", f"{tmp_path}/b.db")
    for address in (plain, url, made, as_uri, reach(sqlite, "engine with a listener")):
        source = SQLSource(address, "t", "word")
        assert source[:] == ["b", "a", "c"]
        assert driver_of(source) == ("sqlite" if address in (plain, url) else "sqlalchemy")
        assert SQLSource(address, "t", "word", key="word")[:] == ["a", "b", "c"]
        matching = "SELECT word FROM t WHERE word REGEXP '[ab]'"
        assert SQLSource(address, matching, "word")[:] == ["a", "b"]
    missing = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/typo.db")
    sqlalchemy.event.listen(missing, "connect", on_connect)
    with pytest.raises(FileNotFoundError):
        SQLSource(missing, "t", "word")
    assert not (tmp_path / "typo.db").exists()


@pytest.mark.parametrize("kind", ["default", "static", "creator"])
def test_a_database_in_memory_is_read_once(sqlalchemy, kind):
    only = sqlite3.connect(":memory:")
    options = {"static": {"poolclass": sqlalchemy.StaticPool}, "creator": {"creator": lambda: only}}
    engine = sqlalchemy.create_engine("sqlite://", **options.get(kind, {}))
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE t (n, who, id INTEGER PRIMARY KEY)")
        connection.exec_driver_sql("INSERT INTO t VALUES (5, 'a', 3), (6, 'b', 1), (7, 'b', 2)")
    source = pickle.loads(pickle.dumps(SQLSource(engine, "t", "n", segment_by="who")))
    assert ids(load(source, 2, num_workers=2)) == [6, 7, 5]
    assert source.segments == [range(2), range(2, 3)]
    with engine.begin() as connection:
        assert connection.exec_driver_sql("DELETE FROM t").rowcount == 3


@pytest.mark.parametrize(
    ("name", "way"),
    [pair for pair in every_way() if pair[1] in ("url", "path") or "engine" in pair[1]],
)
def test_placeholders(name, way, request):
    database = request.getfixturevalue(name)
    database.table("word VARCHAR(9) PRIMARY KEY, n INT", [(f"{n}%", n) for n in range(20)])
    source = functools.partial(SQLSource, reach(database, way), fields="n", key="word")
    query = "SELECT * FROM t WHERE n % 2 = :odd AND n > :odd AND n IN :some AND word LIKE '_%'"
    assert source(query, params={"odd": 1, "some": [1, 2, 3, 5]})[:].tolist() == [3, 5]
    assert source(f"SELECT * FROM t WHERE n = {database.mark}", params=[4])[0] == 4
    with pytest.raises(ValueError, match=r"no value for the placeholder :odd"):
        source(query, params={"some": [1]})


def test_the_users_pool_is_neither_used_up_nor_changed(mariadb, sqlalchemy):
    mariadb.run("CREATE TABLE t (n INT PRIMARY KEY) SELECT seq n FROM seq_0_to_999")
    engine = sqlalchemy.create_engine(mariadb.address, pool_size=1, max_overflow=0, pool_timeout=1)
    count = "SELECT count(*) FROM information_schema.processlist WHERE db = database()"
    with (
        engine.begin() as own,
        load(SQLSource(engine, "t", "n"), 10, True, num_workers=3) as loader,
    ):
        own.exec_driver_sql("INSERT INTO t VALUES (-1)")
        assert sorted(ids(loader)) == list(range(1000))
    assert eventually(lambda: mariadb.run(count) == [(2,)])
    assert mariadb.run("SELECT min(n) FROM t") == [(-1,)]


def test_an_engine_forks_and_is_spawned(mariadb, tmp_path):
    mariadb.run("CREATE TABLE t (n INT PRIMARY KEY) SELECT seq n FROM seq_0_to_99")
    code = """
        import os, pickle, sys, sqlalchemy
        from dali_adapt import SQLSource
        url = sqlalchemy.make_url(sys.argv[1])
        apart = {"database": url.database}
        engine = sqlalchemy.create_engine(url.set(database=""), connect_args=apart)
        sources = [SQLSource(one, "t", "n") for one in (engine, lambda: engine.raw_connection())]
        whole = lambda: all(s[n] == n for s in sources for n in range(0, 100, 3))
        def session():
            with engine.connect() as connection:
                return connection.exec_driver_sql("SELECT connection_id()").scalar()
        before = whole(), session()
        for _ in range(2):
            if os.fork() == 0:
                sys.exit(not whole())
        print(whole(), os.wait()[1], os.wait()[1], before == (True, session()))
        open(sys.argv[2], "wb").write(pickle.dumps(sources[0]))
    """
    assert run_python(code, mariadb.address, tmp_path / "p").split() == ["True", "0", "0", "True"]
    assert pickle.loads((tmp_path / "p").read_bytes())[42] == 42


def test_a_password_works_and_is_never_shown(mariadb, sqlalchemy):
    mariadb.run("CREATE TABLE t (n INT PRIMARY KEY) SELECT 7 n")
    user = f"u{uuid.uuid4().hex[:9]}"
    mariadb.run(f"GRANT SELECT ON t TO {user}@'127.0.0.1' IDENTIFIED BY 'hun@ter2/'")
    url = sqlalchemy.make_url(mariadb.address).set(username=user, password="hun@ter2/")
    text, place = url.render_as_string(hide_password=False), mariadb.address.partition("@")[2]
    in_options = f"mysql+pymysql://{user}@{place}&password=hun%40ter2/"
    shown = []
    for address in (url, text, in_options, sqlalchemy.create_engine(url)):
        loader = pickle.loads(pickle.dumps(load(SQLSource(address, "t", "n"))))
        assert ids(loader) == [7]
        shown += [repr(loader), str(loader.state_dict()), str(loader.explain())]
    for wrong, query, words in [
        (url, "SELECT nope", "Unknown column"),
        (url.set(password="hunter2"), "t", "Access denied"),
        (f"mysql+pymysql://{user}:hun@ter2/@{place}", "t", "Write %40"),
        (f"mysql+pymysql://{user}:hunter2@127.0.0.1:port/db", "t", "not a URL of the form"),
        (f"mysql+nope://{user}:hunter2@{place}", "t", "no such database or driver"),
        (f"mysql+cymysql://{user}:hunter2@{place}", "t", r"as in mysql\+pymysql"),
    ]:
        with pytest.raises(ValueError, match=words) as caught:
            SQLSource(wrong, query, "n")
        shown += traceback.format_exception(caught.value)
    assert not [text for text in shown if "hun" in text or "ter2" in text]


def test_what_is_no_engine(sqlite, sqlalchemy):
    with engine_of(sqlite).connect() as connection, pytest.raises(TypeError, match="an engine"):
        SQLSource(connection, "t", "n")
    with pytest.raises(ValueError, match="in memory give its engine"):
        SQLSource("sqlite://", "t", "n")


def test_a_database_with_no_dialect_of_ours(postgres, monkeypatch):
    monkeypatch.setattr("dali_adapt.sources.sql.drivers.dialects.postgres._OLDEST_VERSION", 10**9)
    postgres.run("CREATE SCHEMA s; CREATE TABLE s.t (a int, b text, PRIMARY KEY (b, a))")
    postgres.run("INSERT INTO s.t VALUES (1, 'y'), (2, 'x'); CREATE TABLE t AS TABLE s.t")
    for way in ("psycopg2", "engine with a listener"):
        assert SQLSource(reach(postgres, way), "s.t", "a")[:].tolist() == [2, 1]
        assert SQLSource(reach(postgres, way), "t", "a")[:].tolist() == [1, 2]
        with pytest.raises(DataError, match="does not exist"):
            SQLSource(reach(postgres, way), "u", "a")


def test_sqlalchemy_is_imported_late_and_its_extra_is_named(sqlite, mariadb):
    sqlite.table("n", [(1,)])
    code = """
        import sys
        sys.modules["sqlalchemy"] = None
        from dali_adapt import SQLSource
        print(SQLSource(f"sqlite:///{sys.argv[1]}", "t", "n")[0].item())
        try:
            SQLSource(sys.argv[2], "t", "n")
        except ImportError as error:
            print(error)
    """
    printed = run_python(code, sqlite.address, mariadb.address)
    assert printed.startswith("1\n") and "dali-adapt[sql]" in printed


@pytest.mark.filterwarnings("ignore:Lookups by the key")
@pytest.mark.parametrize(
    ("name", "way"),
    [
        *((name, way) for name in ("sqlite", "postgres") for way in WAYS[name] if "engine" in way),
        *(("mariadb", "url"), ("mariadb", "connector engine")),
    ],
)
def test_colons_in_text_and_lists_of_every_kind(name, way, request):
    database = request.getfixturevalue(name)
    database.table("n INT PRIMARY KEY, word VARCHAR(9)", [(1, "a :n"), (2, "5%"), (3, "b :c")])
    address = reach(database, way)

    def found(condition, **params):
        query = f"SELECT n FROM t -- see :note\nWHERE {condition}"
        return SQLSource(address, query, "n", key="n", params=params)[:].tolist()

    assert found("word IN ('a :n', 'b :c') AND n IN :n", n=[1, 2, 3]) == [1, 3]
    assert found("word NOT IN :words", words=[]) == [1, 2, 3]
    assert found("n = 1 OR word IN :words", words=[]) == [1]
    assert found("n IN (:one) OR word IN (:some)", one=3, some=["5%"]) == [2, 3]
    for some in ({1, 2}, range(3), require("pandas").Series([1, 2]), np.array([1, 2])):
        assert found("n IN :some", some=some) == [1, 2]
    if name == "postgres":
        assert found("n > :n::int", n="2") == [3]


@pytest.mark.parametrize("name", ["sqlite", "postgres", "mariadb"])
def test_the_cure_for_a_statement(name, request):
    sqlalchemy, database = require("sqlalchemy"), request.getfixturevalue(name)
    database.table("word VARCHAR(9)", [("5%",), ("5%%",)])
    engine = (
        sqlalchemy.create_engine(database.address) if name == "mariadb" else engine_of(database)
    )
    table = sqlalchemy.table("t", sqlalchemy.column("word"))
    statement = sqlalchemy.select(table).where(table.c.word == "5%")
    with pytest.raises(TypeError, match=r"literal_binds.*params=\{\}"):
        SQLSource(engine, statement, "word")
    query = str(statement.compile(engine, compile_kwargs={"literal_binds": True}))
    assert SQLSource(engine, query, "word", params={})[:] == ["5%"]


def test_rows_that_only_one_connection_reaches_have_a_limit(sqlite, monkeypatch):
    sqlite.table("n INTEGER PRIMARY KEY, word TEXT", [(n, "x" * 900) for n in range(200)])
    engine = engine_of(sqlite, poolclass=require("sqlalchemy").StaticPool)
    monkeypatch.setattr("dali_adapt.sources.sql.query.MOST_KEYLESS_BYTES", 100_000)
    assert len(SQLSource(engine, "t", "n")) == 200
    with pytest.raises(DataError, match=r"Only one connection.*Give the URL"):
        SQLSource(engine, "t", "word")
    assert SQLSource(engine.url, "t", "word")[199] == "x" * 900


def test_a_uri_makes_no_file(tmp_path):
    path = tmp_path / "a.db"
    with pytest.raises(FileNotFoundError):
        SQLSource(f"sqlite:///file:{path}?uri=true", "t", "n")
    assert not path.exists()
    sqlite3.connect(path).executescript("CREATE TABLE t AS SELECT 7 n").connection.close()
    assert SQLSource(f"sqlite:///file:{path}?uri=true", "t", "n")[0] == 7
