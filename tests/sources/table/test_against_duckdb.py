"""Folders whose parts four libraries wrote, each in types of its own, read as DuckDB reads them."""

import datetime
import random
from decimal import Decimal

import pytest

from dali_adapt import TableSource

from ...helpers import require

pa, parquet = require("pyarrow"), require("pyarrow.parquet")
EPOCH = datetime.datetime(1970, 1, 1)


def integers(chance, bits, signed=True):
    return chance.randrange(-(2 ** (bits - 1)) if signed else 0, 2 ** (bits - 1))


def moments(step, years):
    span = years * 365 * 86_400 * 10**6 // step
    return lambda chance: EPOCH + datetime.timedelta(microseconds=step * chance.randrange(span))


def words(chance):
    return chance.choice(["", "NA", "007", "é", "a b", "x" * 20])


def lists(value):
    return lambda chance: [value(chance) for _ in range(chance.randrange(4))]


# For each column: the types that a part may have with a maker of values, DuckDB's reading, a fill.
COLUMNS = {
    "whole": (
        [
            (pa.bool_(), lambda chance: chance.random() < 0.5),
            (pa.int8(), lambda chance: integers(chance, 8)),
            (pa.uint16(), lambda chance: integers(chance, 16, False)),
            (pa.int64(), lambda chance: integers(chance, 64)),
            (pa.uint64(), lambda chance: integers(chance, 64, False)),
            (pa.decimal128(38, 0), lambda chance: Decimal(integers(chance, 63))),
        ],
        "coalesce(whole::hugeint, 1)",
        1,
    ),
    "real": (
        [
            (pa.int32(), lambda chance: integers(chance, 32)),
            (pa.float32(), lambda chance: integers(chance, 16) / 8),
            (pa.float64(), lambda chance: chance.random()),
            (pa.decimal128(9, 1), lambda chance: Decimal(integers(chance, 16)) / 10),
            (pa.decimal128(12, 4), lambda chance: Decimal(integers(chance, 24)) / 10_000),
        ],
        "coalesce(real::double, 1)",
        1,
    ),
    "moment": (
        [
            (pa.date32(), lambda chance: moments(86_400 * 10**6, 8000)(chance).date()),
            (pa.timestamp("ms"), moments(1000, 8000)),
            (pa.timestamp("us", "UTC"), moments(1, 8000)),
            (pa.timestamp("ns"), moments(1, 200)),
        ],
        "coalesce(epoch_us(moment), 1)",
        1,
    ),
    "word": (
        [
            (pa.string(), words),
            (pa.large_string(), words),
            (pa.dictionary(pa.int8(), pa.string()), words),
            (pa.dictionary(pa.int32(), pa.string()), words),
        ],
        "coalesce(word::varchar, '?')",
        "?",
    ),
    "several": (
        [
            (pa.list_(pa.int16()), lists(lambda chance: integers(chance, 16))),
            (pa.large_list(pa.float64()), lists(lambda chance: chance.random())),
        ],
        "coalesce(several::double[], [])",
        [],
    ),
}


def random_part(chance, is_whole):
    rows, columns = chance.randrange(1 if is_whole else 0, 6), {}
    for name in chance.sample(list(COLUMNS), len(COLUMNS) - (not is_whole and chance.randrange(2))):
        kind, make = chance.choice(COLUMNS[name][0])
        gaps = 0 if is_whole else chance.choice([0, 0.3, 1])
        values = [None if chance.random() < gaps else make(chance) for _ in range(rows)]
        columns[name] = pa.array(values, pa.null() if gaps == 1 and chance.randrange(2) else kind)
    return pa.table(columns)


def write(table, path, writer, duck):
    if writer == "pyarrow":
        parquet.write_table(table, path, row_group_size=2)
    elif writer == "pandas":
        table.to_pandas(types_mapper=require("pandas").ArrowDtype).to_parquet(path)
    elif writer == "polars":
        require("polars").from_arrow(table).write_parquet(path)
    else:
        duck.register("part", table)
        duck.execute(f"COPY part TO '{path}'")


def plain(value):
    return value.tolist() if hasattr(value, "tolist") else value


@pytest.mark.parametrize("seed", range(30))
def test_a_folder_equals_duckdbs_reading_of_its_parts(tmp_path, duck, seed):
    chance, expected = random.Random(seed), []
    writers = chance.sample(["pyarrow", "pandas", "polars", "duckdb"], 4)
    whole = chance.randrange(len(writers))
    for number, writer in enumerate(writers):
        (folder := tmp_path / f"shard={number}").mkdir()
        write(table := random_part(chance, number == whole), folder / "0.parquet", writer, duck)
        # Part by part, since DuckDB's own common type may round or overflow.
        own = [name for name in table.column_names if table[name].type != pa.null()]
        nulls = {name: "NULL::timestamp" if name == "moment" else "NULL" for name in COLUMNS}
        columns = [name if name in own else f"{null} AS {name}" for name, null in nulls.items()]
        part = f"SELECT shard, {', '.join(columns)} FROM '{folder}/0.parquet'"
        readings = ", ".join(reading for _, reading, _ in COLUMNS.values())
        expected += duck.execute(f"SELECT shard, {readings} FROM ({part})").fetchall()
    fill = {name: fill for name, (_, _, fill) in COLUMNS.items()}
    for table in (tmp_path, tmp_path / "*" / "*.parquet"):
        rows = TableSource(table, ["shard", *COLUMNS], fill=fill)
        got = [tuple(map(plain, rows[row])) for row in range(len(rows))]
        assert got == expected
