"""Every type of key through every driver, against the database's own answer."""

import pickle
import random
import uuid

import pytest

from dali_adapt import SQLSource

from .ways import WAYS, reach

RANDOM = random.Random(13)


def drawn(make, *edges):
    return [*edges, *dict.fromkeys(make() for _ in range(12))]


def texts(*values):
    return [f"'{value}'" for value in values]


def hexes(form):
    return [
        form.format(h) for h in drawn(lambda: RANDOM.randbytes(5).hex(), "", "00", "ff27", "5c25")
    ]


INTEGERS = drawn(lambda: RANDOM.randrange(-(2**62), 2**62), 0, 1, 2**63 - 1, 1 - 2**63)
UNSIGNED = drawn(lambda: RANDOM.randrange(2**64), 0, 2**63, 2**64 - 2, 2**64 - 1)
DECIMALS = [f"{10**20 + n // 2}.{n % 2 * 25}" for n in range(12)] + ["-0.5"]
FLOATS = drawn(lambda: f"{RANDOM.uniform(-9, 9)!r}e0", "0.1e0", "16777215e0", "16777216e0", "1e-30")
WORDS = texts(
    "", "a''b", 'a"b', "100%", "%s", "%%", "?", ":a", "é", "😀", "{a,b}", "NULL", "7", "07"
)
UUIDS = texts(*drawn(lambda: uuid.UUID(int=RANDOM.getrandbits(128), version=4)))
DAYS = texts("1969-12-31", "2024-02-29", "9999-12-31", "1000-01-01")
MOMENTS = texts(*drawn(lambda: f"2024-05-06 07:08:09.{RANDOM.randrange(10**6):06}", "1960-01-01"))
TIMES = texts("00:00:00", "12:00:00.000001", "23:59:59", "24:00:00")
ENDLESS = texts("infinity", "-infinity", "2024-01-01", "9999-12-31")
# Clocks in Berlin showed 02:00 to 03:00 twice.
AUTUMN = [f"2023-10-29 {hour:02}:{minute}:00" for hour in range(3) for minute in ("00", "30")]
ZONED = texts(*(f"{moment}+00" for moment in AUTUMN))
LATIN = ["'a'", "'café'", *(f"CAST(x'{h}' AS TEXT)" for h in ("636166e9", "e9", "ff00fe"))]
KEYS = {
    "sqlite": [
        *(("INT", INTEGERS), ("REAL", [*FLOATS, "9e999"]), ("TEXT", WORDS), ("TEXT", LATIN)),
        *(("BLOB", hexes("x'{}'")), ("", [1, 2.5, "'1'", "x'31'"]), ("TEXT COLLATE NOCASE", WORDS)),
    ],
    "postgres": [
        *(("int8", INTEGERS), ("numeric(20)", UNSIGNED), ("numeric", [*DECIMALS, "'NaN'"])),
        *(("real", FLOATS), ("float8", [*FLOATS, "'NaN'", "'-Infinity'"]), ("text", WORDS)),
        *(("char(6)", WORDS), ("bytea", hexes("'\\x{}'")), ("uuid", UUIDS), ("date", DAYS)),
        *(("timestamp", MOMENTS), ("timestamptz", ZONED), ("timestamptz", ENDLESS)),
        *(("date", ENDLESS), ("time", TIMES), ("time", TIMES[:3]), ("bool", ["true", "false"])),
        *(("interval", texts("1 year", "364 days", "-1 second")), ("mood", texts("sad", "ok"))),
        *(("interval", texts("1 month", "-1.5 seconds")), ("inet", texts("10.0.0.1", "::1"))),
        *(("int[]", texts("{1,2}", "{}", "{1}")), ("jsonb", texts('{"a": 1}', "[1]", '"a"'))),
    ],
    "duckdb": [
        *(("BIGINT", INTEGERS), ("UBIGINT", UNSIGNED), ("HUGEINT", [*UNSIGNED, -(2**100)])),
        *(("DECIMAL(30, 2)", DECIMALS), ("FLOAT", FLOATS), ("DOUBLE", [*FLOATS, "'NaN'"])),
        *(("TEXT", WORDS), ("BLOB", hexes("unhex('{}')")), ("UUID", UUIDS), ("DATE", DAYS)),
        *(("TIMESTAMP", MOMENTS), ("TIMESTAMP", ENDLESS), ("DATE", ENDLESS), ("TIME", TIMES)),
        ("TIMESTAMP_NS", texts(*(f"2024-01-01 00:00:00.00000000{n}" for n in range(9)))),
        *(("TIMESTAMP_NS", MOMENTS), ("TIMESTAMP_S", DAYS), ("TIMESTAMPTZ", ZONED)),
        *(("ENUM('sad', 'o%k')", texts("o%k", "sad")), ("BOOLEAN", ["true", "false"])),
        *(("INTERVAL", texts("1 year", "364 days", "-1 second")), ("INT[]", ["[1, 2]", "[1]"])),
        ("INTERVAL", texts("1 day -1 second", "-1 day -1 second", "-36 hours", "36 hours")),
        ("INTERVAL", texts("1 year", "364 days", "36 hours")),
    ],
    "mariadb": [
        *(("BIGINT", INTEGERS), ("BIGINT UNSIGNED", UNSIGNED), ("DECIMAL(30, 2)", DECIMALS)),
        *(("FLOAT", FLOATS), ("DOUBLE", FLOATS), ("VARCHAR(9)", WORDS), ("UUID", UUIDS)),
        *(("VARCHAR(9) CHARSET latin1", texts("é", "b")), ("VARBINARY(9)", hexes("x'{}'"))),
        *(("DATE", DAYS), ("DATETIME(6)", MOMENTS), ("TIMESTAMP", texts(*AUTUMN))),
        ("TIME(6)", [*TIMES, *texts("-00:00:01.5", "-100:00:00", "838:59:59")]),
        *(
            ("ENUM('sad', 'ok')", texts("ok", "sad")),
            ("BIT(9)", [0, 49, 300]),
            ("YEAR", [2024, 1999]),
        ),
    ],
}


@pytest.mark.filterwarnings("ignore:Lookups by the key")
@pytest.mark.parametrize(
    ("name", "as_if_many"), [*((name, False) for name in WAYS), ("mariadb", True)]
)
def test_every_key_through_every_driver(name, as_if_many, request):
    database, shuffler = request.getfixturevalue(name), random.Random(0)
    if name == "postgres":
        database.run("CREATE TYPE mood AS ENUM ('sad', 'ok')")
        own = database.address.rpartition("/")[2]
        database.run(f"ALTER DATABASE {own} SET timezone = 'Europe/Berlin'")
    if name == "duckdb":
        database.run("SET GLOBAL TimeZone = 'Europe/Berlin'")
    if as_if_many:  # MariaDB makes a table of a long list, and compares by other rules
        database.run("SET GLOBAL in_predicate_conversion_threshold = 1")
        restore = "SET GLOBAL in_predicate_conversion_threshold = DEFAULT"
        request.addfinalizer(lambda: database.run(restore))
    addresses = {way: reach(database, way) for way in WAYS[name]}
    wrong, step = [], 2 if name in ("postgres", "mariadb") else 1  # their ways take turns
    for number, (kind, literals) in enumerate(KEYS[name]):
        keys = [(literal, part) for literal in literals for part in range(2)]
        shuffler.shuffle(keys)
        rows = ", ".join(f"({key}, {part}, {n})" for n, (key, part) in enumerate(keys))
        database.run(f"CREATE TABLE t{number} (k {kind}, part INT, n INT)")
        database.run(f"INSERT INTO t{number} VALUES {rows}")
        for key, where in ((["k"], "WHERE part = 0"), (["k", "part"], "")):
            query = f"SELECT * FROM t{number} {where}"
            expected = [n for *_, n in database.run(f"SELECT n FROM ({query}) q ORDER BY k, part")]
            some = shuffler.sample(range(len(expected)), len(expected) // 2)
            for way, address in list(addresses.items())[(number + len(key)) % step :: step]:
                try:
                    source = SQLSource(address, query, "n", key=key, segment_by="k")
                    if way != "pool":
                        source = pickle.loads(pickle.dumps(source, protocol=2))
                    assert source[:].tolist() == expected
                    assert source[some].tolist() == [expected[row] for row in some]
                    assert set(map(len, source.segments)) == {len(key)}
                    source._reader().release()
                except (AssertionError, ValueError) as error:
                    wrong.append(f"{kind} {key} through {way}: {error}")
    assert not wrong, "\n".join(wrong)
