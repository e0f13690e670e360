import datetime
import pickle
import threading
import traceback
import uuid

import numpy as np
import pytest

from benchmarks.cluster import has_pgvector, server_folder
from dali_adapt import DataError, SQLSource
from dali_adapt import transforms as T
from dali_adapt.sources.sql import database as pool

from ...helpers import assert_same, eventually, ids, load, require, run_python, unavailable

DAY = 86_400_000_000
TYPES = {
    "int2": (["-32768", "7"], np.int64([-32768, 7])),
    "int8": ([str(-(2**63)), str(2**63 - 1)], np.int64([-(2**63), 2**63 - 1])),
    "real": (["0.1", "-Infinity", "NaN", None], np.float32([0.1, -np.inf, np.nan, np.nan])),
    "float8": (["0.1", "5e-324"], np.float64([0.1, 5e-324])),
    "numeric": (["0.1", "1e30", None], np.float64([0.1, 1e30, np.nan])),
    "boolean": (["t", "f"], np.array([True, False])),
    "text": (["", None, "é😀", "a\nb"], ["", None, "é😀", "a\nb"]),
    "char(3)": (["a"], ["a  "]),
    "json": (['{"a": 1}'], ['{"a": 1}']),
    "bytea": (["\\x00ff", "", None], [b"\0\xff", b"", None]),
    "uuid": ([str(uuid.UUID(int=5))], [str(uuid.UUID(int=5))]),
    "date": (["1969-12-31", "1970-01-03"], np.int64([-DAY, 2 * DAY])),
    "timestamp": (["1970-01-01 00:00:01.5"], np.int64([1_500_000])),
    "timestamptz": (["1970-01-02 02:00+02"], np.int64([DAY])),
    "time": (["12:00"], np.int64([DAY // 2])),
    "interval": (["1 day 0.000001 seconds"], np.int64([DAY + 1])),
    "int4[]": (["{1,2}", "[5:6]={3,-4}"], np.int64([[1, 2], [3, -4]])),
    "int2[][]": (["{{1,2,3},{4,5,6}}"] * 2, np.int64([[[1, 2, 3], [4, 5, 6]]] * 2)),
    "real[]": (["{1,NULL}", "{NULL,2}"], np.float32([[1, np.nan], [np.nan, 2]])),
    "numeric[]": (["{0.1}"], np.float64([[0.1]])),
    "boolean[]": (["{t,f}"], np.array([[True, False]])),
    "date[]": (["{1970-01-02}"], np.int64([[DAY]])),
    "int8[]": (["{}", "{}"], np.zeros((2, 0), np.int64)),
    "vector(2)": (["[1,0.1]", None], np.float32([[1, 0.1], [np.nan, np.nan]])),
    "halfvec": (["[1,2,3]"], np.float16([[1, 2, 3]])),
}


def column_of(postgres, kind, texts, **options):
    if "vec" in kind:
        if not has_pgvector(server_folder()):
            unavailable("pgvector is not installed")
        postgres.run("CREATE EXTENSION vector")
    postgres.table(f"id int PRIMARY KEY, x {kind}", enumerate(texts))
    return postgres.source("t", "x", **options)


@pytest.mark.parametrize("kind", TYPES)
def test_types(postgres, kind):
    texts, expected = TYPES[kind]
    keyed = column_of(postgres, kind, texts)
    backwards = list(range(len(texts)))[::-1]
    for got in (keyed[backwards], postgres.source("SELECT * FROM t", "x")[backwards]):
        if isinstance(expected, list):
            assert got == expected[::-1]
        else:
            assert_same(got.numpy(), expected[::-1])


@pytest.mark.parametrize("cache", [None, "host", "disk", "device"])
@pytest.mark.parametrize("kind", ["int[]", "vector"])
def test_ragged_arrays_need_pad(postgres, kind, cache, on_device):
    rows = [[1, 2], [3, 4], [5], [6, 7, 8]]
    texts = [
        str(row) if kind == "vector" else str(row).replace("[", "{").replace("]", "}")
        for row in rows
    ]
    source = column_of(postgres, kind, texts)
    padded = load(source, 2, transform=T.Pad(), cache=cache)
    assert ids(padded) == [[1, 2], [3, 4], [5, 0, 0], [6, 7, 8]]
    batches = iter(load(source, 2, cache=cache))
    assert next(batches).tolist() == rows[:2]
    with pytest.raises(DataError, match=r"column 'x' of table 't'.*T\.Pad"):
        next(batches)


def test_nulls_in_and_in_place_of_arrays(postgres):
    source = column_of(postgres, "int[]", ["{1,2}", "{3,NULL}", None])
    with pytest.raises(DataError, match=r"row 1 \(id = 1\).*fill=\{'x': 0\}"):
        source[[0, 1]]
    with pytest.raises(DataError, match=r"row 2 .*fill=\{'x': \[\]\}"):
        source[[0, 2]]
    assert postgres.source("t", "x", fill={"x": 9})[1].tolist() == [3, 9]
    assert postgres.source("t", "x", fill={"x": [0, 0]})[[2, 0]].tolist() == [[0, 0], [1, 2]]


@pytest.mark.parametrize(
    ("kind", "text", "words"),
    [
        ("point", "(1,2)", "type point.*Cast"),
        ("text[]", "{a}", "Cast"),
        ("date", "infinity", "row 0.*infinite"),
    ],
)
def test_what_has_no_tensor(postgres, kind, text, words):
    with pytest.raises(DataError, match=words):
        column_of(postgres, kind, [text])[0]


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("uuid", lambda n: uuid.uuid5(uuid.NAMESPACE_OID, str(n))),
        ("timestamptz", lambda n: datetime.datetime(2020, 1, 1, microsecond=n)),
        ("float8", lambda n: 1 / (n + 3)),
        ("bytea", lambda n: bytes([n, 0])),
        ("char(5)", str),
    ],
)
def test_keys_of_other_types(postgres, kind, make):
    postgres.table(f"k {kind} PRIMARY KEY, n int", [(make(n), n) for n in range(40)])
    assert ids(load(postgres.source("t", "n"), 7)) == [
        n for (n,) in postgres.run("SELECT n FROM t ORDER BY k")
    ]


@pytest.mark.parametrize("cache", [None, "host"])
def test_an_empty_array_among_tables_is_padded(postgres, cache):
    source = column_of(postgres, "int[]", ["{}", "{{1,2}}", "{}", "{{3,4},{5,6}}"])
    (x,) = load(source, 4, transform=T.Pad(), cache=cache)
    assert x[:, :, 0].tolist() == [[0, 0], [1, 0], [0, 0], [3, 5]] and x.shape == (4, 2, 2)


def test_columns_that_change_places_are_still_read_by_name(postgres):
    postgres.table("id int PRIMARY KEY, junk int, x int, y int", [(n, 0, n, -n) for n in range(5)])
    source = postgres.source("t", "x")
    postgres.run("ALTER TABLE t DROP COLUMN junk, ADD COLUMN z int")
    assert source[[4, 1]].tolist() == [4, 1] and ids(load(source, 5)) == [0, 1, 2, 3, 4]


def test_a_named_parameter_is_one_parameter(long):
    query = "SELECT n / %(size)s AS k, count(*) AS c FROM t GROUP BY n / %(size)s"
    assert long.source(query, "c", params={"size": 10_000}).column("c").tolist() == [10_000] * 2


def test_the_users_own_transaction_survives(long):
    with require("psycopg").connect(long.address) as own:
        own.execute("INSERT INTO t VALUES (-1)")
        assert SQLSource(lambda: own, "t", "n")[0] == -1
    assert long.run("SELECT min(n) FROM t") == [(-1,)]


def test_named_parameters_and_a_thousand_columns(postgres):
    listed = ", ".join(f"{n} + %(add)s::int AS c{n}" for n in range(1000))
    source = postgres.source(
        f"SELECT {listed}", [[f"c{n}" for n in range(1000)]], params={"add": 1}
    )
    assert source[0][0].tolist() == list(range(1, 1001))


@pytest.fixture
def long(postgres):
    postgres.run("CREATE TABLE t AS SELECT generate_series(0, 19999) AS n")
    postgres.run("ALTER TABLE t ADD PRIMARY KEY (n)")
    return postgres


def sessions(postgres, what="state"):
    return postgres.run(
        f"SELECT {what} FROM pg_stat_activity "
        "WHERE application_name = 'dali_adapt' AND datname = current_database()"
    )


def test_sessions_are_read_only_idle_and_returned(long):
    long.run("CREATE SEQUENCE counter")
    with pytest.raises(DataError, match="read-only transaction"):
        long.source("SELECT nextval('counter') AS n", "n")
    loader = load(long.source("t", "n"), 10, shuffle=True, num_workers=2)
    assert eventually(lambda: not sessions(long))
    batches = iter(loader)
    next(batches)
    assert eventually(lambda: set(sessions(long)) == {("idle",)})
    assert not any("OFFSET" in query or "random" in query for (query,) in sessions(long, "query"))
    del loader, batches
    assert eventually(lambda: not sessions(long))


@pytest.mark.parametrize("shuffle", [False, True])
def test_killed_connections_lose_and_repeat_nothing(long, shuffle):
    seen, killed = [], 0
    loader = load(long.source("t", "n"), 10, shuffle, memory_limit="40KB")  # it reads to the end
    for number, batch in enumerate(loader):
        seen += batch.tolist()
        if number % 150 == 0:
            killed += len(sessions(long, "pg_terminate_backend(pid)"))
    assert killed > 5 and sorted(seen) == list(range(20_000))


def test_a_restart_of_the_server_loses_and_repeats_nothing(long, cluster):
    batches = iter(load(long.source("t", "n"), 10, shuffle=True))
    first = next(batches)
    cluster.stop()
    starting = threading.Timer(0.5, cluster.start)
    starting.start()
    try:
        assert sorted(ids([first, *batches])) == list(range(20_000))
    finally:
        starting.join()


def test_a_server_that_stays_down(long, cluster, monkeypatch):
    monkeypatch.setattr(pool, "RETRY_SECONDS", 0.2)
    batches = iter(load(long.source("t", "n"), 5000))
    cluster.stop()
    try:
        with pytest.raises(DataError, match=r"Cannot connect to .*Connection refused"):
            long.source("t", "n")
        for _ in range(4):
            with pytest.raises(DataError, match="Connection refused"):
                next(batches)
    finally:
        cluster.start()


def test_a_query_that_always_ends_its_connection_is_given_up(long, monkeypatch):
    monkeypatch.setattr(pool, "_LONGEST_PAUSE", 0.01)
    long.run(
        "CREATE FUNCTION die() RETURNS bool STABLE "
        "AS 'SELECT pg_terminate_backend(pg_backend_pid())' LANGUAGE sql"
    )
    source = long.source("SELECT n, die() AS x FROM t", "x", key="n")
    with pytest.raises(DataError, match=r"terminating connection|closed the connection"):
        source[0]


def test_an_error_of_the_query_arrives_at_its_batch(long):
    source = long.source("SELECT n, 1 / (n - 5) AS x FROM t WHERE n < 9", "x", key="n")
    batches = iter(load(source, 3))
    next(batches)
    with pytest.raises(DataError, match="division by zero"):
        next(batches)
    assert ids(batches) == [1, 0, 0]


@pytest.mark.parametrize(
    "password", ["hunter2", "hun@ter2", "hun/ter2?a=b", "1/hun:ter2#", "123?a=hun", "p@hun?x=1"]
)
def test_a_password_works_and_is_never_shown(long, cluster, password):
    user = f"u{uuid.uuid4().hex}"
    long.run(f"CREATE USER {user} PASSWORD '{password}' IN ROLE pg_read_all_data")
    place = long.address.partition("@")[2]
    source = SQLSource(f"postgresql+psycopg2://{user}:{password}@{place}", "t", "n")
    loader = pickle.loads(pickle.dumps(load(source, 3)))
    assert next(iter(loader)).tolist() == [0, 1, 2]
    shown = [repr(loader), str(loader.state_dict())]
    psycopg = require("psycopg")
    for wrong, query in [
        (f"postgresql://{user}:{password}x@{place}", "t"),
        (f"postgresql://{user}:{password}@{place}", "SELECT nope"),
        (f"postgresql://{user}:{password}@{place}?nope=1", "t"),
        (f"postgresql://{user}@{place}?password={password}x", "t"),
        (f"postgresql://{user}:{password}@127.0.0.1:port/db", "t"),
        (f"postgresql:/{user}:{password}@{place}", "t"),
        (f"postgresql://{place}?user={user};password={password}x", "t"),
        (f"postgresql://{user}:{password}@{place}?application_name=a@127.0.0.1", "t"),
        (f"mysql://{user}:{password}@{place}", "t"),
        (f"host=127.0.0.1 port={cluster.port} user={user} password={password}x", "t"),
        (f"host=127.0.0.1 port={cluster.port} password=x {password}", "t"),
        (lambda: psycopg.connect(f"nope://{user}:{password}@{place}"), "t"),
    ]:
        with pytest.raises(ValueError) as caught:
            SQLSource(wrong, query, "n")
        shown += traceback.format_exception(caught.value)
    assert "password authentication failed" in "".join(shown)
    assert not [text for text in shown if "hun" in text or "ter2" in text]


def test_no_connection_crosses_a_fork(long, sqlite):
    sqlite.table("n INTEGER PRIMARY KEY", [(n,) for n in range(20_000)])
    code = """
        import os, sys
        from dali_adapt import DaliLoader, SQLSource
        source = SQLSource(sys.argv[1], "t", "n")
        loader = DaliLoader(source, 100, True, device="cpu", backend="torch")
        whole = lambda batches: sorted(n for b in batches for n in b.tolist()) == [*range(20_000)]
        started = iter(loader)
        first = next(started)
        for _ in range(2):
            if os.fork() == 0:
                sys.exit(not (source[7] == 7 and whole(loader)))
        print(os.wait()[1], os.wait()[1], whole([first, *started]))
    """
    for database in (long, sqlite):
        assert run_python(code, database.address).split() == ["0", "0", "True"]
    ended = "SELECT sessions_abandoned + sessions_fatal FROM pg_stat_database"
    assert long.run(f"{ended} WHERE datname = current_database()") == [(0,)]


def test_the_extra_is_named_where_a_library_is_missing():
    code = """
        import sys
        from dali_adapt import SQLSource, TableSource
        sys.modules["psycopg"] = sys.modules["pyarrow"] = None
        for make in (lambda: SQLSource("postgresql://", "t", "x"), lambda: TableSource("a", "x")):
            try:
                make()
            except ImportError as error:
                print(error)
    """
    printed = run_python(code)
    assert "dali-adapt[sql]" in printed and "dali-adapt[tables]" in printed
