"""Values pass through no narrower type, also where the files of a table differ."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pytest

from dali_adapt import DataError, LoaderWarning, TableSource

from ...helpers import assert_same, require

pa, parquet = require("pyarrow"), require("pyarrow.parquet")
pytestmark = pytest.mark.filterwarnings("error::dali_adapt.LoaderWarning")
LARGE = 2**60 + 1


@pytest.fixture
def parts(tmp_path):
    def parts(*columns, **options):
        for number, column in enumerate(columns):
            parquet.write_table(pa.table({"x": column}), tmp_path / f"{number}.parquet")
        return TableSource(tmp_path, "x", **options)

    return parts


def listed(values):
    return [row.tolist() if hasattr(row, "tolist") else row for row in values]


def decimals(*values, scale=0):
    return pa.array([v and Decimal(v) for v in values], pa.decimal128(38, scale))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([True], [7], np.int64([1, 7])),
        ([1], [1.5], [1, 1.5]),
        ([1], [None, 2.0], [1, np.nan, 2]),
        ([None], np.float32([1.5]), np.float32([np.nan, 1.5])),
        (np.float32([0.5]), [0.1], [0.5, 0.1]),
        (np.float32([0.5]), [2**24 + 1], [0.5, 2**24 + 1]),
        (np.uint8([200]), np.int8([-1]), np.int16([200, -1])),
        (np.uint64([LARGE]), [-1], [LARGE, -1]),
        ([1], np.uint64([2**63]), np.uint64([1, 2**63])),
        ([2.0], [LARGE], [2, LARGE]),
        (decimals("1.5", scale=1), decimals("0.125", scale=3), [1.5, 0.125]),
        (decimals(1), decimals(LARGE), [1, LARGE]),
        (np.array([1], "M8[ms]"), np.array([1500], "M8[ns]"), [1000, 1]),
        ([datetime.date(1970, 1, 1)], pa.array([5], pa.timestamp("us", "Asia/Tokyo")), [0, 5]),
        ([[1, 2]], [[0.5, 1]], [[1, 2], [0.5, 1]]),
        (pa.array([], pa.string()), [1], [1]),
        # The first file's type stands where it holds every value.
        (np.int32([1]), [2], np.int32([1, 2])),
        ([1], [2.0], [1, 2]),
        ([1], ["2"], [1, 2]),
    ],
)
def test_parts_get_a_type_that_holds_them_all(parts, first, second, expected):
    assert_same(parts(first, second)[:].numpy(), expected)


def test_parts_of_text_and_lists(parts):
    def coded(values, index):
        return pa.array(values).dictionary_encode().cast(pa.dictionary(index, pa.string()))

    many = list(map(str, range(300)))
    assert parts(coded(["a"], pa.int8()), coded(many, pa.int16()), [None], ["b"])[:] == [
        *("a", *many, None, "b")
    ]
    source = parts([None], [[]], [[[1, 2]]], [[[0.5, 1]], None], fill={"x": []})
    assert listed(source[row] for row in range(5)) == [[], [], [[1, 2]], [[0.5, 1]], []]


@pytest.mark.parametrize(
    ("first", "second", "cure", "expected"),
    [
        ([1], ["007"], str, ["1", "007"]),
        ([LARGE], [0.5], float, [float(LARGE), 0.5]),
        ([datetime.date(1970, 1, 2)], [5], str, ["1970-01-02", "5"]),
        ([datetime.time(1)], [datetime.timedelta(1)], str, None),
        ([1], [[1]], None, None),
        ([[1]], [[[1]]], None, None),
        ([b"a"], [1], None, None),
    ],
)
def test_parts_that_no_type_holds(parts, first, second, cure, expected):
    words = r"column 'x' .* in '.*0\.parquet', but .* in '.*1\.parquet'"
    with pytest.raises(DataError, match=words) as caught:
        parts(first, second)
    assert ("dtypes=" in str(caught.value)) == (cure is not None)
    if cure is not None:
        assert f"dtypes={{'x': {cure.__name__}}}" in str(caught.value)
        got = listed(parts(first, second, dtypes={"x": cure})[:])
        assert got == expected if expected else len(got) == 2


def test_columns_in_another_order_or_case_and_columns_that_a_part_lacks(tmp_path):
    parquet.write_table(pa.table({"a": [1], "b": [2]}), tmp_path / "0.parquet")
    parquet.write_table(pa.table({"c": [0.5], "B": [4], "a": [3]}), tmp_path / "1.parquet")
    parquet.write_table(pa.table({"a": [5], "c": [1.5]}), tmp_path / "2.parquet")
    assert listed(TableSource(tmp_path, [0, "b", "c"], fill={"b": -1, "c": 0})[:]) == [
        [1, 3, 5],
        [2, 4, -1],
        [0, 0.5, 1.5],
    ]
    with pytest.raises(DataError, match=r"2\.parquet' has none.*fill="):
        TableSource(tmp_path, "b")
    with pytest.warns(LoaderWarning, match=r"1\.parquet' has a column 'c', but .*0\.parquet"):
        assert_same(TableSource(tmp_path, "c")[:].numpy(), [np.nan, 0.5, 1.5])


@pytest.mark.parametrize("scale", [0, 9])
def test_decimal_ids(parts, scale):
    ids = decimals(LARGE, LARGE, LARGE + 1, scale=scale)
    for dtypes in (None, {"x": "int64"}, {"x": "uint64"}):
        assert parts(ids, dtypes=dtypes)[:].tolist() == [LARGE, LARGE, LARGE + 1]
    assert parts(decimals(LARGE, None), fill={"x": -1})[:].tolist() == [LARGE, -1]
    longer = decimals(10**25 + 1, 10**25 + 2, scale=scale)
    with pytest.raises(DataError, match="row 0: neither int64 nor float64"):
        parts(longer)
    assert parts(longer, dtypes={"x": float}, segment_by="x").segments == [range(1), range(1, 2)]
    assert Decimal(parts(longer, dtypes={"x": str})[0]) == 10**25 + 1
    with pytest.raises(DataError, match=r"row 1: int64 cannot hold .*\.5"):
        parts(decimals(1, f"{LARGE}.5", scale=1), dtypes={"x": int})
    source = parts(ids, decimals(LARGE + 1, 5, scale=2), segment_by="x")
    assert source.segments == [range(2), range(2, 4), range(4, 5)]


def test_a_dataframes_integers_beyond_int64():
    pandas = require("pandas")
    frame = pandas.DataFrame({"a": [2**63 + 1, None], "b": [2**70 + 1, 1]}, dtype=object)
    assert TableSource(frame, "a", fill={"a": 0})[:].tolist() == [2**63 + 1, 0]
    assert TableSource(frame, "b", dtypes={"b": str})[:] == [str(2**70 + 1), "1"]


def test_a_stack_rounds_large_integers_only_where_it_is_told_to():
    table = pa.table({"id": [LARGE], "n": [1], "x": [0.5]})
    assert TableSource(table, [["id", "n"], ["n", "x"]])[0][0].tolist() == [LARGE, 1]
    with pytest.warns(LoaderWarning, match=r"dtypes=\{'id': float\}"):
        TableSource(table, [["id", "x"]])
    assert TableSource(table, [["id", "x"]], dtypes={"id": float})[0][0][0] == float(LARGE)


def test_keys_of_nanoseconds(parts):
    assert parts(np.array([1, 1, 2], "M8[ns]"), segment_by="x").segments == [range(2), range(2, 3)]


@pytest.mark.parametrize("fill", [0.5, np.nan])
def test_a_fill_does_not_round_large_integers(parts, fill):
    assert_same(parts([1, None], fill={"x": fill})[:].numpy(), [1, fill])
    with pytest.raises(DataError, match=f"row 1: its fill makes it float64.*{LARGE}"):
        parts([None, LARGE], fill={"x": fill})


def test_the_times_that_spark_writes(tmp_path):
    moments = np.array(["9999-12-31T01:02:03.456789", "0001-01-01"], "M8[us]")
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    parquet.write_table(pa.table({"x": moments}), tmp_path / "a.parquet", **options)
    assert_same(TableSource(tmp_path, "x")[:].numpy(), moments.view(np.int64))


def test_the_types_that_duckdb_writes(tmp_path, duck):
    one, path = uuid.UUID(int=7), tmp_path / "a.parquet"
    columns = f"'{one}'::uuid u, interval 25 hour i, interval 1 month m, 'infinity'::date d"
    duck.execute(f"COPY (SELECT {columns}) TO '{path}'")
    assert (TableSource(path, "u")[0], TableSource(path, "i")[0]) == (str(one), 25 * 3600 * 10**6)
    with pytest.raises(DataError, match=r"no tensor for its type, .*interval"):
        TableSource(path, "m")
    with pytest.raises(DataError, match="row 0: it is infinite"):
        TableSource(path, "d")
    assert TableSource(require("pandas").DataFrame({"u": [one, None]}), "u")[:] == [str(one), None]


def test_the_types_that_polars_exports(tmp_path):
    polars = require("polars")
    frame = polars.DataFrame(
        {
            "kind": polars.Series(["2", None, "1"], dtype=polars.Categorical),
            "level": polars.Series(["2", None, "1"], dtype=polars.Enum(["1", "2"])),
            "text": ["2", None, "1"],
            "bytes": [b"2", None, b"1"],
            "grid": polars.Series([[[1, 2]], None, [[3, 4]]], dtype=polars.Array(int, (1, 2))),
        }
    )
    frame.write_ipc(tmp_path / "a.arrow")
    for table in (frame, tmp_path / "a.arrow"):
        for name in ("kind", "level", "text"):
            assert TableSource(table, name, segment_by=name)[:] == ["2", None, "1"]
            assert listed(TableSource(table, name, dtypes={name: int}, fill={name: 0})[:]) == [
                2,
                0,
                1,
            ]
        assert TableSource(table, "bytes")[:] == [b"2", None, b"1"]
        assert listed(TableSource(table, "grid", fill={"grid": 0})[:])[1:] == [[[0, 0]], [[3, 4]]]


@pytest.mark.parametrize(
    ("permutation", "axes"), [(None, "nabc"), ([1, 0, 2], "nbac"), ([2, 0, 1], "ncab")]
)
def test_a_tensor_column_with_a_missing_row(permutation, axes):
    stored = np.arange(48).reshape(2, 2, 3, 4)
    values = np.einsum(f"nabc->{axes}", stored)
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=permutation)
    column = kind.wrap_array(
        pa.array([stored[0].ravel(), None, stored[1].ravel()], kind.storage_type)
    )
    with pytest.raises(DataError, match=r"row 1.*fill=\{'x': 0\}"):
        TableSource(pa.table({"x": column}), "x")
    got = TableSource(pa.table({"x": column}), "x", fill={"x": 0})[:].numpy()
    assert_same(got, np.stack([values[0], 0 * values[0], values[1]]))


def test_bytes_are_never_joined_into_one_array_which_would_end_at_2_gib():
    from dali_adapt.sources.table.arrow_cells import plain

    for values in ([b"a"], ["a"]):
        assert plain(pa.chunked_array([values] * 3)).num_chunks == 3


@pytest.mark.parametrize(
    ("values", "options", "words"),
    [
        ([{"a": 1}], {"segment_by": "x"}, "segment_by needs single values"),
        ([[1]], {"segment_by": "x"}, "segment_by needs single values"),
        ([b"a"], {"dtypes": {"x": int}}, "holds bytes"),
        ([[1]], {"dtypes": {"x": str}}, "cannot be read as text"),
        ([[[1]], None], {"fill": {"x": [1]}}, "have 2 axes, but its fill has 1"),
    ],
)
def test_what_cannot_be_read_raises_a_public_error(values, options, words):
    table = pa.table({"x": values, "y": range(len(values))})
    with pytest.raises(DataError, match=f"column 'x' .*{words}"):
        TableSource(table, "y" if "segment_by" in options else "x", **options)


def test_a_struct_is_read_by_its_members():
    table = pa.table({"image": [{"bytes": b"a"}]})
    with pytest.raises(DataError, match="one of its members"):
        TableSource(table, "image")
    for form in (table, table.flatten()):
        assert TableSource(form, "image.bytes")[:] == [b"a"]


def test_big_endian_and_sparse_columns_of_a_data_frame():
    pandas = require("pandas")
    columns = {"x": np.array([1, 2], ">i4"), "y": pandas.arrays.SparseArray([0, 1.5], fill_value=0)}
    assert listed(TableSource(pandas.DataFrame(columns), ["x", "y"])[:]) == [[1, 2], [0, 1.5]]
