"""The fields "#row" and "#segment" of a database's rows, and the names of its segments."""

import pickle

import pytest

from dali_adapt.sources.sql.key_columns import Keys

from ...helpers import assert_same, epoch, load

USERS = ["b", "b", None, "a", "a", "b"]


@pytest.fixture
def visits(database):
    database.run("CREATE TABLE t (id INTEGER PRIMARY KEY, who TEXT, n INTEGER)")
    for place, who in enumerate(USERS):
        database.run("INSERT INTO t VALUES (?, ?, ?)", 10 * place, who, place // 4)
    return database


@pytest.mark.parametrize("query", ["t", "SELECT * FROM t ORDER BY id"])
def test_numbers_and_names(visits, query):
    source = visits.source(query, ["id", "#row", ["#segment", "id"]], segment_by="who")
    for one in (source, pickle.loads(pickle.dumps(source))):
        key, row, stack = epoch(load(one, 4, shuffle=True))
        assert_same(row, key // 10)
        assert stack[:, 0].tolist() == [[0, 0, 1, 2, 2, 3][at] for at in row]
        assert one.segment_names == ["b", None, "a", "b"]
    assert visits.source(query, "#segment", segment_by="n").segment_names == [0, 1]
    assert visits.source(query, "#row")[:].tolist() == list(range(6))


def test_a_stored_column_wins(visits):
    source = visits.source('SELECT id AS "#row" FROM t', ["#row", "#segment"], key="#row")
    assert source[2] == [20, 0]


def test_names_of_segments_that_meet_the_edge_of_a_piece():
    keys = Keys(["id"], [], "the query")
    edges = keys.take_in([[(0, "a"), (1, "b")], [(2, "b")], [(3, "c"), (4, "d")]], True)
    assert edges.tolist() == [0, 1, 3, 4, 5]
    assert keys.segment_names.tolist() == list("abcd")
