"""Arrow tables, Parquet files and DataFrames."""

import datetime
import decimal

import numpy as np
import pytest

from dali_adapt import Clips, DataError, TableSource
from dali_adapt import transforms as T

from ...helpers import assert_same, ids, load, require


@pytest.fixture(params=["arrow", "parquet", "pandas"])
def source_of(request, pyarrow, tmp_path):
    def source_of(values, kind=None, **options):
        table = pyarrow.table({"other": range(len(values)), "x": pyarrow.array(values, kind)})
        if request.param == "parquet":
            require("pyarrow.parquet").write_table(table, tmp_path / "a.data", row_group_size=2)
            table = tmp_path / "a.data"
        elif request.param == "pandas":
            table = table.to_pandas(types_mapper=require("pandas").ArrowDtype)
        return TableSource(table, "x", **options)

    return source_of


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        *(
            (np.arange(3).astype(t), np.arange(3).astype(t))
            for t in ("u1", "i2", "u8", "f2", "f4", "?")
        ),
        ([0.5, None], [0.5, np.nan]),
        ([decimal.Decimal("0.1"), None], [0.1, np.nan]),
        ([datetime.date(1970, 1, 2)], [86_400_000_000]),
        (np.array([-1500], "M8[ns]"), [-2]),
        (np.array([2], "m8[s]"), [2_000_000]),
        ([[1, 2], [3, 4], [5, 6]], [[1, 2], [3, 4], [5, 6]]),
        ([[[1.0], [None]]], [[[1], [np.nan]]]),
    ],
)
def test_numbers_keep_their_type(source_of, values, expected):
    assert_same(source_of(values).column("x").numpy(), expected)


@pytest.mark.parametrize("values", [["1", None, "", "NA"], [b"\0", None, b""]])
def test_text_stays_as_it_is(source_of, values):
    assert source_of(values).column("x") == values


def test_missing_integers_need_fill(source_of):
    with pytest.raises(DataError, match=r"column 'x' .* in row 1.*fill=\{'x': 0\}"):
        source_of([2**60 + 1, None])
    assert source_of([2**60 + 1, None], fill={"x": 0}).column("x").tolist() == [2**60 + 1, 0]


def test_ragged_lists(source_of):
    source = source_of([[1], None, [2, 3], []], fill={"x": [9]})
    assert ids(load(source, 4, transform=T.Pad())) == [[1, 0], [9, 0], [2, 3], [0, 0]]
    with pytest.raises(DataError, match="row 1: its inner lists differ"):
        source_of([[[1]], [[1], [2, 3]]])


def test_dtypes(source_of):
    assert_same(source_of([0.1], dtypes={"x": np.float32}).column("x").numpy(), np.float32([0.1]))
    assert source_of(["1", "NA"], dtypes={"x": int}, fill={"x": 0}).column("x").tolist() == [1, 0]
    assert source_of([12], dtypes={"x": str}).column("x") == ["12"]
    assert source_of([19700102], dtypes={"x": "%Y%m%d"})[0] == 86_400_000_000
    with pytest.raises(DataError, match="asks for dates"):
        source_of([1.5], dtypes={"x": "M8[s]"})
    with pytest.raises(DataError, match="row 0: uint8 cannot hold -1"):
        source_of([-1], dtypes={"x": np.uint8})
    with pytest.raises(DataError, match="no tensor for its type, struct"):
        source_of([{"a": 1}])


def test_a_dataframe_with_an_index_categories_images_and_series(pyarrow):
    pandas = require("pandas")
    images = np.arange(16, dtype="u1").reshape(4, 2, 2)
    columns = {
        "kind": pandas.Categorical(list("bbaa")),
        7: [1.0, np.nan, 3, 4],
        "image": list(images),
    }
    frame = pandas.DataFrame({**columns, "mixed": [1, "a", None, ()]}, index=[9, 3, 5, 1])
    source = TableSource(frame, ["kind", 7, "image"], segment_by="kind", fill={7: 0})
    kind, seven, image = Clips(source, 2)[1]
    assert (kind, seven.tolist(), source.column(7)[1]) == (["a", "a"], [3, 4], 0)
    assert_same(image.numpy(), images[2:])
    assert source.segments == [range(2), range(2, 4)]
    with pytest.raises(DataError, match=r"column 'mixed' of the DataFrame.*one type"):
        TableSource(frame, "mixed")


def test_a_folder_that_is_split_by_a_column(pyarrow, tmp_path):
    table = pyarrow.table({"x": [1, 2], "zip": ["007", "123"], "kind": [5, 6]})
    require("pyarrow.parquet").write_to_dataset(table, tmp_path, ["zip", "kind"])
    source = TableSource(tmp_path, ["x", "zip", "kind"])
    assert (source.column("zip"), source.column("kind").tolist()) == (["007", "123"], [5, 6])


def test_values_that_arrow_would_merge_are_refused(pyarrow):
    days = [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 12)]
    for values in (["a", b"b"], days):
        with pytest.raises(DataError, match="mixes"):
            TableSource(require("pandas").DataFrame({"x": values}), "x")


def test_what_is_no_table(pyarrow, tmp_path):
    with pytest.raises(TypeError, match="not a dict"):
        TableSource({"x": [1]}, "x")
    with pytest.raises(FileNotFoundError):
        TableSource(tmp_path / "a.csv", "x")
    path = tmp_path / "a.parquet"
    require("pyarrow.parquet").write_table(pyarrow.table({"x": range(99)}), path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match=r"a.parquet.*cut short"):
        TableSource(path, "x")
