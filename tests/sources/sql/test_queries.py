"""What holds on every database, with the database itself as the oracle."""

import functools
import pickle
import sqlite3

import numpy as np
import pytest

from dali_adapt import Clips, DataError, LoaderWarning, SQLSource
from dali_adapt import transforms as T
from dali_adapt.sources.sql import query as result
from dali_adapt.sources.sql.key_columns import Keys

from ...helpers import assert_same, epoch, ids, load, require

NASTY = ["", "a'b", 'a"b', "100%", "%s", "?", "x; DROP TABLE t; --", "é\\", "{a,b}", "NULL", " "]


def rows_of(source, **options):
    """In the source's order, after checking that a shuffled epoch holds the same."""
    in_order = list(zip(*(list(f) for f in epoch(load(source, 7, **options))), strict=True))
    loader = load(source, 9, shuffle=True, **options)
    expected = [in_order[row] for row in loader.sampler]
    assert list(zip(*(list(f) for f in epoch(loader)), strict=True)) == expected
    return in_order


@pytest.fixture
def numbers(database):
    rows = [(n * 7 % 100 * 3, n / 7, f"word {n}", n % 4) for n in range(100)]
    database.table("id INTEGER PRIMARY KEY, x DOUBLE PRECISION, word TEXT, kind INTEGER", rows)
    return database


def test_a_table_is_numbered_by_its_primary_key(numbers):
    source = numbers.source("t", ["id", "x", "word"])
    assert rows_of(source) == numbers.run("SELECT id, x, word FROM t ORDER BY id")
    assert source[5][0] == 15 and source[[2, 1, 2]][0].tolist() == [6, 3, 6]
    assert_same(source.column("id").numpy(), np.arange(100) * 3)
    assert source[[]][0].shape == (0,)


def test_a_join_with_parameters_comments_and_a_semicolon(numbers):
    numbers.table("kind INTEGER PRIMARY KEY, name TEXT", enumerate(NASTY), "kinds")
    query = """-- a comment; with a semicolon
        SELECT t.id, k.name AS "the; ""name"" 5%" FROM t JOIN kinds k ON k.kind = t.kind
        WHERE t.id % 2 = {0} AND k.name <> {0} AND t.word LIKE 'w%' AND ';' <> '--'; -- the end"""
    fields, params = ["id", 'the; "name" 5%'], (np.int64(1), "100%")
    source = numbers.source(query.format(numbers.mark), fields, key="id", params=params)
    assert rows_of(source) == sorted(numbers.run(query.format("?"), 1, "100%"))
    assert len(source) == 25


@pytest.mark.parametrize("key", ["word", ("word", "n"), ("n", "word")])
def test_keys_of_text_and_of_several_columns(database, key, monkeypatch):
    for module in ("dbapi", "postgres"):
        monkeypatch.setattr(f"dali_adapt.sources.sql.drivers.{module}.ROWS_AT_ONCE", 5)
    rows = [(word, n, 10 * place + n) for place, word in enumerate(NASTY) for n in range(3)]
    listed = key if isinstance(key, str) else ", ".join(key)
    database.table(
        f"word TEXT, n INTEGER, x INTEGER, UNIQUE ({listed})", rows[:: 3 if key == "word" else 1]
    )
    source = database.source("t", ["word", "x"], key=key, segment_by="word")
    expected = database.run(f"SELECT word, x FROM t ORDER BY {listed}")
    assert rows_of(source) == rows_of(pickle.loads(pickle.dumps(source))) == expected
    assert list(map(len, source.segments)) == (
        [3] * 11 if key == ("word", "n") else [1] * len(source)
    )


def test_without_a_key_the_order_is_the_querys_or_a_canonical_one(numbers):
    query = "SELECT kind, word, rank() OVER (ORDER BY x) AS place FROM t"
    assert rows_of(numbers.source(query, ["word"])) == [
        (w,) for _, w, _ in sorted(numbers.run(query))
    ]
    ordered = numbers.source(f"{query} ORDER BY x DESC;", ["word"])
    expected = numbers.run("SELECT word FROM t ORDER BY x DESC")
    numbers.run("DELETE FROM t")
    assert rows_of(ordered) == expected


def test_a_large_result_without_a_key_is_refused(numbers, monkeypatch):
    monkeypatch.setattr(result, "MOST_KEYLESS_BYTES", 1000)
    with pytest.raises(DataError, match="key="):
        numbers.source("SELECT * FROM t", ["word", "x"])


@pytest.mark.parametrize("key", ["id", None])
@pytest.mark.filterwarnings("ignore:Clips leave out")
def test_segments_and_clips(numbers, key):
    query = "SELECT id, CASE WHEN id < 9 THEN 'a' WHEN id < 294 THEN NULL ELSE 'a' END AS s FROM t"
    source = numbers.source(f"{query} ORDER BY id", "id", key=key, segment_by="s")
    assert source.segments == [range(3), range(3, 98), range(98, 100)]
    assert ids(load(Clips(source, 3, step=90), 4)) == [[0, 3, 6], [9, 12, 15], [279, 282, 285]]


@pytest.mark.parametrize("key", ["id", None])
def test_missing_values(database, key):
    rows = [(n, *[None if n == 13 else v for v in (n, n / 2, str(n))]) for n in range(20)]
    database.table("id INTEGER PRIMARY KEY, n INTEGER, x DOUBLE PRECISION, word TEXT", rows)
    source = functools.partial(database.source, "SELECT * FROM t", key=key)
    x, word = epoch(load(source(["x", "word"]), 20))
    assert np.flatnonzero(np.isnan(x)).tolist() == [13] and word[12:15] == ["12", None, "14"]
    with pytest.raises(DataError, match=r"column 'n' .*NULL.*fill=\{'n': 0\}"):
        list(load(source("n"), 20))
    filled = source(["n", "x", "word"], fill={"n": -1, "x": 7, "word": "?"})
    assert rows_of(filled)[13] == (-1, 7.0, "?") and filled[0][0].numpy().dtype == np.int64
    assert source("n", fill={"n": np.nan})[13].isnan()
    with pytest.raises(TypeError, match=r"fill\['n'\]"):
        source("n", fill={"n": "none"})


@pytest.mark.parametrize("key", ["id", None])
def test_an_empty_result(numbers, key):
    assert list(load(numbers.source("SELECT * FROM t WHERE id < 0", ["x", "word"], key=key))) == []


@pytest.mark.parametrize("shuffle", [False, True])
def test_rows_that_come_change_and_go(numbers, shuffle):
    source = numbers.source("t", ["id", "kind"])
    numbers.run("INSERT INTO t VALUES (4, 0, '', NULL)")
    numbers.run("UPDATE t SET kind = 9 WHERE id = 30")
    got, kind = epoch(load(source, 10, shuffle))
    assert sorted(got) == list(range(0, 300, 3)) and kind[got == 30] == [9]
    numbers.run("DELETE FROM t WHERE id = 33")
    with pytest.raises(DataError, match=r"row 11 \(id = 33\) has vanished from table 't'"):
        list(load(source, 10, shuffle))


def test_a_key_that_is_not_unique_or_is_null(numbers, recwarn):
    with pytest.raises(DataError, match=r"not unique.*kind = 0"):
        numbers.source("t", "x", key="kind")
    source = numbers.source("t", "x", key="word")
    numbers.run("INSERT INTO t VALUES (1, 0, 'word 5', 0)")
    with pytest.raises(DataError, match=r"not unique.*'word 5'"):
        list(load(source, 10))
    numbers.run("UPDATE t SET word = NULL WHERE id = 1")
    with pytest.raises(DataError, match=r"key 'word'.* is NULL"):
        numbers.source("t", "x", key="word")


def test_a_repeated_key_between_two_pieces_of_the_scan():
    with pytest.raises(DataError, match="k = 2"):
        Keys(["k"], [], "t").take_in([[(1,), (2,)], [(2,), (3,)]], segmented=False)


@pytest.mark.parametrize("name", ["postgres", "sqlite"])
def test_a_lookup_with_no_index_brings_a_warning_and_still_works(name, request):
    database = request.getfixturevalue(name)
    database.table("k INTEGER, x INTEGER", [(n, -n) for n in range(50)])
    with pytest.warns(LoaderWarning, match="key 'k'.*no index"):
        source = database.source("t", ["x"], key="k")
    assert rows_of(source) == [(-n,) for n in range(50)]
    database.run("CREATE INDEX by_k ON t (k)")
    assert len(database.source("t", "x", key="k")) == 50


@pytest.mark.parametrize(
    ("query", "options", "words"),
    [
        ("SELECT nope FROM t", {}, "nope"),
        ("SELEC x FROM t", {}, "(?i)syntax error"),
        ("tt", {}, "tt"),
        ("DELETE FROM t RETURNING x", {}, "read-only"),
        ("SELECT x FROM t; DELETE FROM t", {}, "several statements"),
        (
            "WITH gone AS (DELETE FROM t RETURNING x) SELECT x FROM gone",
            {},
            "(?i)modifying|syntax|CTE",
        ),
        ("SELECT id, x AS xx FROM t", {}, "'x'.*no such column. It has 'xx'"),
        ("t", {"key": "idd"}, "key names 'idd'"),
        ("t", {"segment_by": "kinds"}, "segment_by names 'kinds'"),
        ("t", {"fill": {"y": 0}}, "fill names 'y'"),
        ("SELECT * FROM t", {"segment_by": "kind"}, "ORDER BY"),
    ],
)
def test_a_bad_query_is_refused_at_once_and_changes_nothing(numbers, query, options, words):
    with pytest.raises(ValueError, match=words):
        numbers.source(query, "x", **options)
    assert numbers.run("SELECT count(*) FROM t") == [(100,)]


@pytest.mark.parametrize("name", ["postgres", "sqlite"])
def test_odd_table_names_and_repeated_column_names(name, request):
    database = request.getfixturevalue(name)
    database.table("id INTEGER PRIMARY KEY", [(5,)], '"Drop; ""it"" 5%"')
    assert ids(load(database.source('Drop; "it" 5%', "ID"))) == [5]
    with pytest.raises(DataError, match="2 columns of that name"):
        database.source("SELECT 1 AS id, 2 AS id", "id")


def test_a_state_knows_its_keys(numbers):
    state = load(numbers.source("SELECT * FROM t WHERE kind = 1", "x", key="id")).state_dict()
    with pytest.raises(DataError, match="other data"):
        load(numbers.source("SELECT * FROM t WHERE kind = 2", "x", key="id")).load_state_dict(state)


def test_duckdbs_types_through_one_shared_connection():
    connection = require("duckdb").connect()
    connection.execute(
        """CREATE TEMP TABLE t AS SELECT n, n % 2 = 0 AS even, (n / 4)::DECIMAL(9, 2) AS d,
           range(n) AS list, DATE '1970-01-02' AS day, md5(n::TEXT)::UUID AS u, 'a'::BLOB AS b
           FROM range(4) r(n)"""
    )
    source = SQLSource(lambda: connection, "t", ["list", "even", "d", "day", "u", "b"], key="u")
    order, uuids = zip(
        *connection.execute("SELECT n, u::TEXT FROM t ORDER BY u").fetchall(), strict=True
    )
    with load(source, 4, transform=T.Pad(value=-1)) as loader:
        ((lists, even, d, day, u, b),) = loader
    assert lists.tolist() == [[*range(n), *[-1] * (3 - n)] for n in order]
    assert (even.tolist(), d.tolist()) == ([n % 2 == 0 for n in order], [n / 4 for n in order])
    assert (day.tolist(), u, b) == ([86_400_000_000] * 4, list(uuids), [b"a"] * 4)
    assert connection.execute("SELECT 1").fetchall() == [(1,)]


def test_other_drivers_through_a_function(postgres, sqlite):
    psycopg2 = require("psycopg2")
    makers = {postgres: psycopg2.connect, sqlite: sqlite3.connect}
    for database, connect in makers.items():
        database.table('word TEXT PRIMARY KEY, "5%" INTEGER', [(w, len(w)) for w in NASTY])
        source = SQLSource(functools.partial(connect, database.address), "t", ["word", "5%"])
        assert rows_of(source) == database.run("SELECT * FROM t ORDER BY word")
        database.run("DELETE FROM t")
        with pytest.raises(DataError, match="vanished"):
            source[0]
