import contextlib
import hashlib
import shutil
import sqlite3
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dali_adapt import DataError, SQLSource
from dali_adapt.sources.sql.drivers.dbapi import CursorQuery

from ...helpers import assert_same, corpus_files, epoch, ids, joined, load

INTEGERS = st.integers(-(2**63), 2**63 - 1) | st.sampled_from([2**63 - n for n in (1, 2, 3, 4)])
FLOATS = (
    st.floats(allow_nan=False) | st.floats(-9, 9) | st.floats(-1e-3, 1e-3) | st.integers(-99, 99)
)
TEXTS = st.text(st.characters(codec="utf-8"), max_size=5)


@given(
    st.lists(
        st.tuples(INTEGERS, *(st.none() | s for s in (FLOATS, TEXTS, st.binary(max_size=5)))),
        min_size=9,
        max_size=40,
    )
)
def test_every_value_is_exactly_sqlite3s(sqlite, rows):
    sqlite.run("DROP TABLE IF EXISTS t")
    sqlite.table("n, x, word TEXT, data BLOB", [(0, 0.5, "", b""), *rows])
    source = sqlite.source("t", ["n", "x", "word", "data"])
    n, x, word, data = zip(*sqlite.run("SELECT * FROM t ORDER BY rowid"), strict=True)
    for wanted in (range(len(n)), [0, *range(2, len(n))] * 2):
        got = source[wanted]
        assert_same(got[0].numpy(), np.int64(n)[wanted])
        assert_same(got[1].numpy(), np.array(x, float)[wanted])
        assert got[2:] == [[column[row] for row in wanted] for column in (word, data)]


@pytest.mark.parametrize("scale", [1e-30, 1, 1e9, 1e200])
def test_floats_of_any_size_soon_come_as_strings(sqlite, scale, monkeypatch):
    x = np.random.default_rng(0).standard_normal(3000) * scale
    sqlite.table("x REAL", x[:, None].tolist())
    source = sqlite.source("t", "x")
    assert_same(source.column("x").numpy(), x)
    apart, by_keys = [], CursorQuery.by_keys

    def counted(self, connection, keys, columns):
        apart.extend(keys[0])
        return by_keys(self, connection, keys, columns)

    monkeypatch.setattr(CursorQuery, "by_keys", counted)
    assert_same(source[range(0, 3000, 2)].numpy(), x[::2])
    assert len(apart) < 15


@pytest.mark.parametrize("query", ["t", "SELECT * FROM t"])
def test_a_type_that_changes_far_down(sqlite, query):
    sqlite.table("id, x, late, bad", [(n, n, None, n) for n in range(5000)])
    sqlite.run("INSERT INTO t VALUES (5000, 0.5, 'word', 'n/a')")
    x, late = epoch(load(sqlite.source(query, ["x", "late"]), 500))
    assert_same(x, np.append(np.arange(5000), 0.5))
    assert late == [None] * 5000 + ["word"]
    with pytest.raises(DataError, match=r"'bad'.*(key 5001|row 5000).*'n/a' among integer.*CAST"):
        sqlite.source(query, "bad")


@pytest.mark.parametrize(("stored", "later"), [(1, 1.5), (1, "1"), (1.5, "1.5x"), ("a", 1)])
def test_a_type_that_changes_after_the_source_is_made(sqlite, stored, later):
    sqlite.table("x", [(stored,)] * 20)
    source = sqlite.source("t", "x")
    sqlite.run("UPDATE t SET x = ? WHERE rowid = 13", later)
    with pytest.raises(DataError, match=r"row 12 \(rowid = 13\)"):
        source.column("x")


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16le"])
def test_keys_that_json_cannot_hold_in_either_encoding(sqlite, encoding):
    sqlite.run(f"PRAGMA encoding = '{encoding}'")
    for name, make in (("a", lambda n: bytes([n])), ("b", lambda n: n / 3), ("c", "\0é{}".format)):
        sqlite.table("k PRIMARY KEY, word", [(make(n), f"é{n}") for n in range(20)], name)
        expected = [word for (word,) in sqlite.run(f"SELECT word FROM {name} ORDER BY k")]
        assert joined(load(sqlite.source(name, "word"), 20)) == expected


def test_tables_without_rowid_views_and_text_that_is_not_utf8(sqlite):
    sqlite.run("CREATE TABLE t (a, b, PRIMARY KEY (b, a)) WITHOUT ROWID")
    sqlite.run("INSERT INTO t VALUES (1, 2), (2, 1)")
    sqlite.run("CREATE VIEW v AS SELECT a, CAST(x'e9' AS TEXT) AS word FROM t")
    assert ids(load(SQLSource(f"sqlite:///{sqlite.address}", "T", "a"))) == [2, 1]
    assert sqlite.source("v", "word").column("word") == ["é", "é"]


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_two_loaders_beside_a_brief_writer(sqlite, journal):
    sqlite.run(f"PRAGMA journal_mode = {journal}")
    sqlite.table("n", [(n,) for n in range(500)])
    loaders = [load(sqlite.source("t", "n"), 10, shuffle=True) for _ in range(2)]
    writer = sqlite3.connect(sqlite.address, check_same_thread=False)
    writer.execute("BEGIN EXCLUSIVE")
    threading.Timer(0.2, writer.close).start()
    for batches in zip(*zip(*loaders, strict=True), strict=True):
        assert sorted(ids(batches)) == list(range(500))


def test_rowids_that_vacuum_has_changed_are_noticed(sqlite):
    sqlite.table("[a;b]", [(n,) for n in range(10)])
    sqlite.run("DELETE FROM t WHERE rowid = 4")
    source = sqlite.source("t", "a;b")
    sqlite.run("CREATE TABLE other (x)")
    assert source[3] == sqlite.source("SELECT [a;b] FROM t", "a;b")[3] == 4
    sqlite.run("VACUUM")
    sqlite.run("INSERT INTO t VALUES (99)")
    with pytest.raises(DataError, match="VACUUM"):
        source[3]


def test_bad_files(sqlite, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"typo.db"):
        SQLSource(tmp_path / "typo.db", "t", "x")
    assert not (tmp_path / "typo.db").exists()
    (tmp_path / "b.db").write_text("x\n1\n" * 100)
    with pytest.raises(DataError, match=r"b.db.*not a database"):
        SQLSource(tmp_path / "b.db", "t", "x")
    with pytest.raises(TypeError, match="open connection"):
        SQLSource(sqlite.connection, "t", "x")
    sqlite.table("x", [(1,)])
    source = sqlite.source("t", "x")
    shutil.copy(sqlite.address, tmp_path / "c.db").replace(sqlite.address)
    with pytest.raises(DataError, match="has been replaced"):
        source[0]


@pytest.mark.corpus
@pytest.mark.parametrize("path", corpus_files("sqlite"), ids=lambda path: path.name)
def test_the_corpus_equals_sqlite3s_reading(path):
    before = hashlib.sha256(path.read_bytes()).digest()
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as plain:
        tables = [
            n for (n,) in plain.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        ]
        assert tables
        for table in tables:
            cursor = plain.execute(f'SELECT * FROM "{table}" ORDER BY rowid')
            names, rows = [column[0] for column in cursor.description], cursor.fetchall()
            columns = dict(zip(names, zip(*rows, strict=True), strict=True)) if rows else {}
            gappy = [n for n, c in columns.items() if set(map(type, c)) == {int, type(None)}]
            loader = load(
                SQLSource(path, table, names, fill=dict.fromkeys(gappy, np.nan)), 50, True
            )
            order = list(loader.sampler)
            for got, column in zip(epoch(loader), columns.values(), strict=True):
                expected = [column[row] for row in order]
                if isinstance(got, list):
                    assert got == expected
                else:
                    whole = set(map(type, column)) == {int}
                    assert_same(got, np.array(expected, np.int64 if whole else float))
    assert hashlib.sha256(path.read_bytes()).digest() == before
