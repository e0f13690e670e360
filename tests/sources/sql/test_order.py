"""An ORDER BY numbers the rows, with a key or without."""

import pickle

import pytest
from torch.utils.data import Subset

from dali_adapt import Clips, DataError, LoaderWarning, SQLSource
from dali_adapt.sources.sql.syntax import MYSQL, SQLITE, STANDARD, order_of

from ...helpers import ids, load
from .ways import every_way, reach

pytestmark = pytest.mark.filterwarnings("ignore:Lookups by the key")


def fill(database):
    database.run("CREATE TABLE t (id INTEGER PRIMARY KEY, who INTEGER, x INTEGER)")
    rows = ", ".join(f"({n * 37 % 60}, {n % 3}, {n % 7})" for n in range(60))
    database.run(f"INSERT INTO t VALUES {rows}")
    return database


@pytest.mark.parametrize(("name", "way"), every_way())
def test_an_order_by_is_followed_and_the_key_breaks_its_ties(name, way, request):
    database = fill(request.getfixturevalue(name))
    address = reach(database, way)
    query = "SELECT who, id FROM t ORDER BY who DESC, x"
    source = SQLSource(address, f"{query}; -- it's the end", "id", key="id", segment_by="who")
    expected = [n for _, n in database.run(f"{query}, id")]
    assert ids(load(source, 7)) == expected and source[3:40].tolist() == expected[3:40]
    assert source.segments == [range(20), range(20, 40), range(40, 60)]
    cut = SQLSource(address, "SELECT id FROM t ORDER BY id DESC LIMIT 20", "id", key="id")
    assert cut[:].tolist() == list(range(59, 39, -1))
    with pytest.raises(DataError, match="not unique"):
        SQLSource(address, "SELECT * FROM t ORDER BY id", "id", key="who")


def test_a_state_does_not_resume_on_other_rows(sqlite):
    def loader(order):
        return load(fill_once.source(f"SELECT * FROM t {order}", "id", key="id"), 5)

    fill_once = fill(sqlite)
    state = loader("").state_dict()
    loader("ORDER BY id").load_state_dict(state)
    other = loader("WHERE id > 0 ORDER BY x")
    rows = ids(other)
    with pytest.raises(DataError, match="other data"):
        other.load_state_dict(state)
    with pytest.raises(DataError, match="other data"):
        loader("").load_state_dict(loader("ORDER BY x").state_dict())
    assert ids(other) == rows != sorted(rows)
    assert ids(pickle.loads(pickle.dumps(loader("ORDER BY id DESC")))) == list(range(60))[::-1]


def test_a_random_order_would_differ_between_ranks(database):
    with pytest.warns(LoaderWarning, match="another order each time.*shuffle=True"):
        source = fill(database).source("SELECT * FROM t ORDER BY random()", "id", key="id")
    assert source[:].tolist() == list(range(60))


@pytest.mark.parametrize(
    ("name", "query"),
    [
        ("postgres", "WITH a AS (SELECT id FROM t) (SELECT id FROM a ORDER BY id DESC)"),
        ("postgres", "((SELECT id FROM t /* a /* b */ ( */ ORDER BY id DESC)) LIMIT 99"),
        ("duckdb", "WITH a AS (FROM t) (SELECT id FROM a ORDER BY ALL DESC)"),
        ("mariadb", "SELECT id FROM t # it's (a comment;\nORDER BY id DESC # it's over"),
        ("mariadb", "SELECT id FROM t WHERE 'it\\'s (' <> '' AND id >= 0--0 ORDER BY id DESC"),
        ("mariadb", "WITH a AS (SELECT id FROM t) (SELECT id FROM a ORDER BY id DESC)"),
        ("postgres", "SELECT DISTINCT ON (t.id) t.id FROM t, t u ORDER BY t.id DESC"),
        ("sqlite", "SELECT id, 1 AS lock FROM t ORDER BY 2, lock, id DESC"),
        ("mariadb", "SELECT id FROM t ORDER BY id DESC LOCK IN SHARE MODE"),
        ("sqlite", "SELECT id, x AS [it's (] FROM t ORDER BY id DESC -- it's over"),
    ],
)
def test_an_order_by_is_found(name, query, request):
    database = fill(request.getfixturevalue(name))
    for key in (None, "id"):
        assert database.source(query, "id", key=key)[:].tolist() == list(range(60))[::-1]


@pytest.mark.parametrize(
    "query",
    [
        "WITH a AS (SELECT 1 ORDER BY 1) (SELECT * FROM a)",
        "WITH a AS (SELECT 1 ORDER BY 1) SELECT * FROM a",
        "(SELECT 1) UNION ALL (SELECT 2 ORDER BY 1)",
        "SELECT * FROM (SELECT 1 ORDER BY 1)",
        "SELECT t.order, rank() OVER (ORDER BY 1) FROM t /* ORDER BY */",
    ],
)
def test_the_order_of_a_part_is_none(query):
    assert [order_of(query, lexer) for lexer in (STANDARD, SQLITE, MYSQL)] == [None] * 3


@pytest.mark.parametrize("cache", [None, "host"])
@pytest.mark.parametrize(
    "view", [lambda s: s, lambda s: Subset(s, range(9, 50)), lambda s: Clips(s, 2)]
)
def test_a_state_that_counts_in_key_order_goes_on_with_its_own_rows(sqlite, view, cache):
    def loader(order):
        source = sqlite.source(
            f"SELECT *, id / 20 s FROM t {order}", "id", key="id", segment_by="s"
        )
        return load(view(source), 5, shuffle=True, cache=cache)

    fill(sqlite)
    released, resumed = loader(""), loader("ORDER BY s, x")
    batches = iter(released)
    next(batches), next(iter(resumed))
    resumed.load_state_dict(released.state_dict())
    assert ids(resumed) == ids(batches)
    assert ids(pickle.loads(pickle.dumps(resumed))) == ids(released)


@pytest.mark.parametrize(
    ("name", "way", "query", "then", "key"),
    [
        ("sqlite", "sqlite3", "main.s", "SELECT * FROM s", None),
        ("postgres", "psycopg2", "public.s", "SELECT * FROM s", None),
        ("postgres", "psycopg", "u", "u", "id"),  # the key of a namesake
        ("postgres", "url", "WITH a AS (TABLE s) (TABLE a ORDER BY id)", "TABLE s", None),
    ],
)
def test_a_state_of_the_first_release_goes_on_with_its_own_rows(
    name, way, query, then, key, request
):
    """``then`` and ``key`` spell out how that release numbered the rows of ``query``."""
    database = fill(request.getfixturevalue(name))
    database.run("CREATE TABLE s (x INT, id INT PRIMARY KEY)")
    database.run("INSERT INTO s SELECT x, id FROM t")
    database.run("CREATE TABLE u AS SELECT * FROM s")
    if name == "postgres":
        database.run("CREATE SCHEMA other; CREATE TABLE other.u (id INT PRIMARY KEY)")
    address = reach(database, way)
    released = load(SQLSource(address, then, "id", key=key), 5, shuffle=True)
    source = pickle.loads(pickle.dumps(SQLSource(address, query, "id")))
    resumed, today = load(source, 5, shuffle=True), source[:].tolist()
    with pytest.raises(DataError, match="other data"):
        resumed.load_state_dict(load(SQLSource(address, "t", "who"), 5, shuffle=True).state_dict())
    assert source[:].tolist() == today != released.dataset[:].tolist()
    next(batches := iter(released))
    resumed.load_state_dict(released.state_dict())
    assert ids(resumed) == ids(batches)
