"""``stream=True`` gives what the table in memory gives, and what the files' own libraries read."""

import copy
import datetime as dt
import decimal
import pickle
import uuid
import warnings

import numpy as np
import pytest
import torch

from dali_adapt import Clips, DataError, LoaderWarning, TableSource
from dali_adapt import transforms as T

from ...helpers import load, require

pa, parquet, pc = require("pyarrow"), require("pyarrow.parquet"), require("pyarrow.compute")
D = decimal.Decimal


def write(path, group_rows=2, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(columns), path, row_group_size=group_rows)
    return path


def shown(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), repr(value.tolist())
    return [shown(one) for one in value] if isinstance(value, list) else value


def outcome(table, fields, **options):
    """All that a user can see: every row, the segments, the warnings, or else the error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LoaderWarning)
        try:
            source = TableSource(table, fields, **options)
            source = pickle.loads(pickle.dumps(source))
            rows = [shown(source[row]) for row in range(len(source))]
            whole = [shown(source.column(at)) for at in range(len(source._fields()))]
        except (DataError, TypeError) as error:
            return type(error), str(error)
    names = repr(source.segment_names)
    return rows, whole, source.segments, names, [str(one.message) for one in caught]


def same_both_ways(table, fields, **options):
    streamed = outcome(table, fields, stream=True, **options)
    assert streamed == outcome(table, fields, **options)
    return streamed


def as_type(kind, *values):
    return pa.array(values, kind)


MOMENT = dt.datetime(2024, 2, 29, 12, 30)
TENSORS = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12.0).reshape(3, 2, 2))
# The column of each file, which None lacks, and the source's options for it.
COLUMNS = {
    "integers": ([as_type(pa.uint8(), 1, 2, 3)], {}),
    "booleans": ([[True, False, True]], {}),
    "missing floats": ([[0.5, 1.5, None, np.nan]], {}),
    "filled floats": ([[0.5, 1.5, np.nan]], {"fill": -1}),
    "filled integers": ([[1, 2, None]], {"fill": 0}),
    "a fill that widens": ([[1, 2, None]], {"fill": 0.5}),
    "narrowed": ([[1, 2, 3]], {"dtypes": np.int8}),
    "text": ([["a", "", None, "é" * 50]], {}),
    "filled text": ([["a", "b", None]], {"fill": "?"}),
    "categories": ([pa.array(["a", "b", None, "a"]).dictionary_encode()], {}),
    "bytes": ([[b"\0", b"", None]], {}),
    "numbers as text": ([[1, 2, 3]], {"dtypes": str}),
    "times": ([as_type(pa.timestamp("ns", "UTC"), MOMENT, MOMENT, MOMENT.replace(day=1))], {}),
    "dates of digits": ([[20240131, 20240201, 20240202]], {"dtypes": "%Y%m%d"}),
    "uuids": ([as_type(pa.uuid(), *(uuid.UUID(int=n).bytes for n in range(3)))], {}),
    "decimals": ([[D("1.25"), D("2.50"), None]], {}),
    "decimals with one large id": ([[D(1), D(2), D(2**60 + 1)]], {}),
    "large decimals with one fraction": ([[D(2**60 + 1), D(2), D("0.5")]], {}),
    "lists": ([[[1, 2], [3, 4], [], [5]]], {}),
    "lists of one length": ([[[1.0, 2], [3, 4], [5, 6]]], {}),
    "filled lists": ([[[1], [2], None]], {"fill": []}),
    "nested lists": ([[[[1, 2]], [[3, 4], [5, 6]], [[7]]]], {}),
    "fixed lists": ([as_type(pa.list_(pa.int16(), 2), [1, 2], [3, 4], [5, 6])], {}),
    "tensors": ([TENSORS], {}),
    "images": ([[{"bytes": b"a", "path": None}, None, {"bytes": b"b", "path": "b.png"}]], {}),
    "a day that only a later group shows": (
        [["01/02/2024"] * 2 + ["13/02/2024"]],
        {"dtypes": "M8"},
    ),
    "a mark that only a later group shows": ([["1,234", "2,345", "1,5"]], {"dtypes": float}),
    "a second file that fits": ([as_type(pa.int8(), 1, 2), [3.0, 4.0, 5.0]], {}),
    "a second file that widens": ([as_type(pa.int8(), 1, 2), [3.0, 4.0, 5.5]], {}),
    "a second file with a gap": ([[1, 2], [3.0, 4.0, None]], {}),
    "an empty first file": ([as_type(pa.int8()), [1, 2, 3]], {}),
    "a first file of nothing": ([[None, None], [1.5, 2.5, 3.5]], {}),
    "numbers and their text": ([[1, 2], ["3", "4", "5"]], {}),
    "text and numbers": ([["a", "b"], [3, 4, 5]], {}),
    "two kinds of text": ([["a"], as_type(pa.large_string(), "b", "c", "d")], {}),
    "two kinds of lists": ([as_type(pa.list_(pa.int8(), 1), [1]), [[2], [3], [400, 5]]], {}),
    "a file without floats, filled": ([[0.5], None], {"fill": np.nan}),
    "a first file without text, filled": ([None, ["a"]], {"fill": ""}),
    "a file without integers, filled": ([None, [1]], {"fill": -1}),
    "a file without lists, filled": ([[[1, 2]], None], {"fill": []}),
    "no rows": ([as_type(pa.float32())], {}),
}
FAULTS = {
    "a missing integer": ([[1, 2, 3, None]], {}, "row 3: a value is missing"),
    "a missing list": ([[[1], [2], None]], {}, "row 2: a value is missing"),
    "too narrow": ([[1, 2, 300]], {"dtypes": np.int8}, "row 2: int8 cannot hold 300"),
    "no number": ([["1", "2", "x"]], {"dtypes": int}, "row 2: 'x'"),
    "two orders of dates": ([["13/01/2024"] * 2 + ["01/13/2024"]], {"dtypes": "M8"}, "2024"),
    "a wrong fill": ([[1]], {"fill": "a"}, "holds integer values"),
    "a struct": ([[{"a": 1}]], {}, "one of its members"),
    "lists of text": ([[["a"]]], {}, "lists of text"),
    "uneven lists": ([[[[1]], [[2]], [[3], [4, 5]]]], {}, "row 2: its inner lists differ"),
    "a file without integers": ([[1], None], {}, "1.parquet' has none"),
    "a file without lists": ([[[1]], None], {}, "1.parquet' has none"),
    "dates and numbers": ([[MOMENT], [1]], {}, "files with one type"),
    "ids and fractions": ([[1, 2, 2**60 + 1], [0.5]], {}, "would round"),
}


def compared(folder, files, options):
    for number, column in enumerate(files):
        own = {} if column is None else {"x": column}
        write(
            folder / f"{number}.parquet", **own, n=np.arange(3 if column is None else len(column))
        )
    return same_both_ways(folder, ["x", "#row"], **{k: {"x": v} for k, v in options.items()})


@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_has_the_values_that_it_has_in_memory(tmp_path, name):
    files, options = COLUMNS[name]
    rows, *_ = compared(tmp_path, files, options)
    assert len(rows) == sum(3 if column is None else len(column) for column in files)


@pytest.mark.parametrize("name", FAULTS)
def test_a_column_has_the_errors_that_it_has_in_memory(tmp_path, name):
    files, options, words = FAULTS[name]
    assert words in compared(tmp_path, files, options)[1]


@pytest.mark.parametrize("values", [[0.5], ["a"], [1], [[1, 2]], [{"m": 0.5}]], ids=repr)
def test_a_part_with_other_columns_is_refused_at_once(tmp_path, values):
    write(tmp_path / "0.parquet", x=values)
    write(tmp_path / "1.parquet", other=values)
    name = "x.m" if isinstance(values[0], dict) else "x"
    with pytest.raises(DataError, match=rf"has a column '{name}', but .*1\.parquet' has none"):
        TableSource(tmp_path, name, stream=True)


@pytest.mark.parametrize("options", [{"filter": pc.field("x") > 0}, {"segment_by": "x"}], ids=min)
def test_a_part_without_the_column_of_an_argument_brings_a_warning(tmp_path, options):
    write(tmp_path / "0.parquet", x=[1], n=[0])
    write(tmp_path / "1.parquet", n=[1])
    (warning,) = same_both_ways(tmp_path, ["n"], **options)[-1]
    assert f"1.parquet' has none, so {next(iter(options))}" in warning


def test_positions_count_the_columns_of_the_first_file_and_of_folders(tmp_path):
    write(tmp_path / "k=7" / "0.parquet", x=[1], y=[2])
    write(tmp_path / "k=8" / "1.parquet", x=[3], y=[4], __index_level_0__=[5])
    for stream in (False, True):
        columns = TableSource(tmp_path, [2, -1, -2], stream=stream)[:]
        assert [column.tolist() for column in columns] == [[7, 8], [7, 8], [2, 4]]
    with pytest.raises(DataError, match="names column -4"):
        TableSource(tmp_path, -4)


def test_a_few_large_nested_lists_do_not_settle_the_shape(tmp_path, monkeypatch):
    monkeypatch.setattr("dali_adapt.sources.table.list_shapes._VALUES_LOOKED_AT", 4)
    images = [[[1, 2]], [[3, 4]], [[5], [6]]]
    source = TableSource(write(tmp_path / "a.parquet", x=images), "x", stream=True)
    assert [row.tolist() for row in source.column("x")] == images


def test_lists_of_one_length_are_plain_arrays(tmp_path):
    path = write(tmp_path / "a.parquet", x=[[[1.0, 2]], [[3, 4]], [[5, 6]]])
    source = TableSource(path, "x", stream=True)
    assert source._reader().types == TableSource(path, "x")._reader().types
    (padded,) = load(source, 3, transform=T.Pad())
    assert padded.tolist() == [[[1, 2]], [[3, 4]], [[5, 6]]]


def test_what_the_footers_show_is_reported_at_once(tmp_path):
    path = write(tmp_path / "a.parquet", x=[1, 2, 3, None], y=[2**60 + 1] * 4, z=[0.5] * 4)
    with pytest.raises(DataError, match="row 3: a value is missing"):
        TableSource(path, "x", stream=True)
    assert len(TableSource(path, "x", stream=True, filter=pc.field("x").is_valid())) == 3
    assert "round the large integers" in same_both_ways(path, [["y", "z"]])[-1][0]


def test_a_bad_value_fails_only_its_own_batch(tmp_path):
    path = write(tmp_path / "a.parquet", 8, x=[0, 1, 2, 3, 4, 300, 6, 7])
    batches = iter(load(TableSource(path, "x", dtypes={"x": np.int8}, stream=True), 2))
    assert [next(batches).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(DataError, match=r"'x' of .*a\.parquet' in row 5"):
        next(batches)
    assert next(batches).tolist() == [6, 7]


@pytest.mark.parametrize("count", [4, 40])
def test_rows_depend_on_their_own_files_alone(tmp_path, count):
    paths = [write(tmp_path / f"{n}.parquet", x=[2 * n, 2 * n + 1]) for n in range(count)]
    source = TableSource(paths, "x", stream=True)
    (column,) = source._reader().columns
    found = column.files(np.array([2 * count - 1, 1, 4, 0]))
    assert [file.stamp.path for file in found] == [str(paths[n]) for n in (0, 2, -1)]


def test_stacks_and_names(tmp_path):
    columns = {"A": [1, 2, 3], "b": np.float32([0.5, 1, 2]), "v": [[1, 2], [3, 4], [5, 6]]}
    path = write(tmp_path / "a.parquet", **columns, w=columns["v"][::-1], r=[[1], [2], [3, 4]])
    fields = [["a", "b", "#row"], "a", ["v", "w"], "v", 1, "a"]
    rows = same_both_ways(path, fields)[0]
    assert rows[2][0] == ("torch.float64", "[3.0, 2.0, 2.0]")
    assert rows[2][2] == ("torch.int64", "[[5, 1], [6, 2]]")
    source = copy.deepcopy(TableSource(path, fields, stream=True))
    assert source.column("b").tolist() == [0.5, 1, 2]
    assert source.read([2, 0], ["w"])["w"][0].tolist() == [1, 2]
    assert "cannot be stacked" in same_both_ways(path, [["a", "v"]])[1]
    assert "cannot be stacked" in same_both_ways(path, [["r", "r"]])[1]


def test_lists_that_turn_out_to_differ(tmp_path, monkeypatch):
    lists = [[1, 2], [3, 4], [5], [6, 7, 8]]  # as many values in each group
    path = write(tmp_path / "a.parquet", x=lists)
    assert len(same_both_ways(path, ["x"])[0]) == 4
    monkeypatch.setattr("dali_adapt.sources.table.list_shapes._VALUES_LOOKED_AT", 4)
    with pytest.raises(DataError, match=r"row 2: its shape is \(1,\).*fill=\{'x': \[\]\}"):
        TableSource(path, "x", stream=True)[:]
    cured = TableSource(path, "x", stream=True, fill={"x": []})
    assert [row.tolist() for row in cured.column("x")] == lists


@pytest.mark.parametrize(
    "keys",
    [
        [1, 1, 1, 2, 1, 1, 1],
        ["a", "a", None, None, None, "b", "b"],
        [0.5, np.nan, np.nan, None, 1, 1, 1],
        as_type(pa.timestamp("ns"), 1, 1, 1, 2, 2, 3, 3),
        [D(2**60), D(2**60), D(2**60), D(2**60 + 1), D(1), D(1), D(1)],
    ],
    ids=["integers", "text", "floats", "nanoseconds", "decimals"],
)
def test_segments_reach_across_groups_and_files(tmp_path, keys):
    write(tmp_path / "0.parquet", key=keys[:5], n=range(5))
    write(tmp_path / "1.parquet", key=keys[5:], n=range(5, 7))
    assert len(same_both_ways(tmp_path, ["n", "#segment"], segment_by="key")[2]) == 3
    assert (
        len(same_both_ways(tmp_path, ["#row"], segment_by="key", filter=pc.field("n") != 3)[0]) == 6
    )


def test_partitioned_folders(tmp_path):
    columns = {"year": [2020] * 3 + [2021] * 2, "code": ["12", "12", "007", "12", None]}
    parquet.write_to_dataset(pa.table({**columns, "n": range(5)}), tmp_path, list(columns))
    fields = [["year", "n"], "code"]
    rows, _, segments, names, _ = same_both_ways(tmp_path, fields, segment_by="year")
    assert sorted(rows, key=lambda row: row[0][1]) == [
        [("torch.int64", f"[{year}, {n}]"), code]
        for n, (year, code) in enumerate(zip(*columns.values(), strict=True))
    ]
    assert (segments, names) == ([range(3), range(3, 5)], "[2020, 2021]")
    kept = same_both_ways(tmp_path, ["code"], filter=pc.field("code") == "12")[0]
    assert kept == [["12"]] * 3  # still text, though all that are left look like numbers
    write(tmp_path / "year=1" / "own.parquet", year=[1999.5], n=[5])
    assert same_both_ways(tmp_path, ["year"])[0][0] == [("torch.float64", "1999.5")]


def written_by(writer, table, path, duck):
    if writer == "pyarrow":
        parquet.write_table(table, path, 50, compression="zstd", data_page_version="2.0")
    elif writer == "pandas":
        table.to_pandas().to_parquet(path, row_group_size=50)
    elif writer == "polars":
        require("polars").from_arrow(table).write_parquet(path, row_group_size=50)
    elif writer == "duckdb":
        duck.from_arrow(table).write_parquet(str(path))
    else:
        require("datasets").Dataset(table).to_parquet(path, batch_size=50)


@pytest.mark.parametrize("writer", ["pyarrow", "pandas", "polars", "duckdb", "datasets"])
def test_what_other_libraries_write_is_read_as_duckdb_reads_it(tmp_path, duck, writer):
    random, n = np.random.default_rng(0), np.arange(230)
    table = pa.table(
        {
            "n": n,
            "x": random.random(len(n), np.float32),
            "word": [None if row % 9 == 0 else "é" * (row % 4) for row in n],
            "tokens": [list(range(row % 5)) for row in n],
            "at": pa.array(n * 10**9, pa.timestamp("us")),
            "image": [{"bytes": random.bytes(row), "path": f"{row}.png"} for row in n],
            "box": [{"size": {"w": row, "h": row / 2}} for row in n.tolist()],
        }
    )
    written_by(writer, table, path := tmp_path / "a.parquet", duck)
    query = """SELECT n, x, word, tokens, epoch_us("at"), image.bytes, image.path, box.size.h
        FROM read_parquet(?) WHERE n >= 60 AND (word <> 'é' OR box.size.w = 63) ORDER BY n"""
    expected = duck.execute(query, [str(path)]).fetchall()
    chosen = (pc.field("n") >= 60) & (
        (pc.field("word") != "é") | (pc.field("box", "size", "w") == 63)
    )
    assert parquet.read_table(path, filters=chosen)["n"].to_pylist() == [row[0] for row in expected]
    fields = ["n", "x", "word", "tokens", "at", "image", "image.path", "box.size.h"]
    for stream in (False, True):
        source = TableSource(path, fields, filter=chosen, stream=stream)
        batches = load(source, 1, shuffle=True)
        got = [tuple(f[0] if isinstance(f, list) else f[0].tolist() for f in b) for b in batches]
        assert sorted(got) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_the_images_of_a_hugging_face_dataset(tmp_path, stream):
    datasets, image = require("datasets"), require("PIL.Image")
    pictures = [image.new("RGB", (4, 4), (level,) * 3) for level in range(6)]
    columns = {"image": pictures, "label": list(range(6)), "episode": [0, 0, 0, 1, 1, 1]}
    datasets.Dataset.from_dict(columns).to_parquet(tmp_path / "a.parquet", batch_size=2)
    source = TableSource(tmp_path, ["image", "label"], segment_by="episode", stream=stream)
    clips = Clips(source, {"image": 0, "label": range(2)})
    ((images, labels),) = load(clips, 8, shuffle=True, transform=T.DecodeImage())
    assert images[:, 0, 0, 0].tolist() == labels[:, 0].tolist()
    assert sorted(labels.tolist()) == [[0, 1], [1, 2], [3, 4], [4, 5]]


def test_members_by_any_spelling(tmp_path):
    columns = {"a": [{"b": {"c": 1}, "d.e": 2.5}, None], "a.b": [7, 8]}
    path = write(tmp_path / "a.parquet", **columns)
    for table in (path, pa.table(columns), pa.table(columns).to_pandas()):
        source = TableSource(table, ["a.b", "A.B.c", "a.d.e"], fill={"a.b.c": 0, "a.d.e": -1})
        assert [field.tolist() for field in source[:]] == [[7, 8], [1, 0], [2.5, -1]]
        with pytest.raises(DataError, match=r"no such member\. It has 'a\.d\.e', 'a\.b\.c'"):
            TableSource(table, "a.d")


def test_only_parquet_is_streamed(tmp_path):
    (tmp_path / "a.csv").write_text("x\n1\n")
    with pytest.raises(DataError, match=r"a\.csv' is not one"):
        TableSource(tmp_path / "a.csv", "x", stream=True)
    with pytest.raises(ValueError, match="is in memory"):
        TableSource(pa.table({"x": [1]}), "x", stream=True)
    with pytest.raises(TypeError, match="True or False"):
        TableSource(tmp_path / "a.csv", "x", stream="yes")


def test_a_bad_key_at_the_start_of_a_row_group_is_reported_with_its_row(tmp_path):
    days = pa.array([1, 1, 2**31 - 1, 2], pa.int32()).cast(pa.date32())
    path = write(tmp_path / "a.parquet", day=days, n=range(4))
    _, message = same_both_ways(path, ["n"], segment_by="day")
    assert "in row 2: it is infinite" in message
