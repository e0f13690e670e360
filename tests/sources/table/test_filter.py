"""``filter=`` keeps the rows that pyarrow's own filter keeps, in every kind of table."""

import datetime as dt

import numpy as np
import pytest

from dali_adapt import DataError, LoaderWarning, TableSource

from ...helpers import require

pa, parquet, pc = require("pyarrow"), require("pyarrow.parquet"), require("pyarrow.compute")
F = pc.field
TABLE = pa.table(
    {
        "n": range(12),
        "x": [0.5, 0.5, 0.5, np.nan, 1.5, 1.5, None, None, None, 2.5, 3.5, 4.5],
        "word": ["a", "a", "a", "b", None, "c", "c", "c", "d", "d", "e", "n"],
        "day": [dt.datetime(2024, 1, 1 + n) for n in range(12)],
    }
)
FILTERS = {
    "a range": (F("n") >= 4) & (F("n") < 9),
    "either": (F("n") == 0) | (F("word") == "e"),
    "a set": F("word").isin(["b", "d"]),
    "unequal": F("x") != 0.5,
    "negated": ~(F("x") <= 1.5),
    "a comparison compared": (F("x") < 1) == pc.scalar(False),
    "missing": F("x").is_null(),
    "not a number": F("x").is_nan(),
    "a function": pc.bit_wise_and(F("n"), 3) == 1,
    "two columns": F("n") > F("x") * 3,
    "a date": F("day") > dt.datetime(2024, 1, 10),
    "a value like a name": F("word") == "n",
    "nothing": F("n") > 99,
    "everything": pc.scalar(True),
}


def saved(form, folder, table=TABLE):
    """The arguments that give the table in this form."""
    path = folder / "a"
    if form in ("parquet", "streamed"):
        parquet.write_table(table, path, row_group_size=4)
    elif form == "feather":
        require("pyarrow.feather").write_feather(table, path, chunksize=4)
    elif form == "csv":
        require("pyarrow.csv").write_csv(table, path)
    held = {"arrow": lambda: table, "pandas": table.to_pandas}
    return {"table": held[form]() if form in held else path, "stream": form == "streamed"}


FORMS = ["parquet", "streamed", "feather", "arrow", "pandas", "csv"]


@pytest.mark.parametrize("form", FORMS)
def test_the_rows_that_pyarrow_keeps(tmp_path, form):
    options, table = saved(form, tmp_path), TABLE
    if form in ("pandas", "csv"):  # where NaN means missing
        table = pa.table(TABLE.to_pandas())
    for name, expression in FILTERS.items():
        n, row, word = TableSource(fields=["n", "#row", "word"], filter=expression, **options)[:]
        expected = table.filter(expression)
        assert (n.tolist(), word) == (expected["n"].to_pylist(), expected["word"].to_pylist()), name
        assert row.tolist() == list(range(len(n)))


@pytest.mark.parametrize("form", FORMS)
def test_a_filter_that_does_not_fit(tmp_path, form):
    options = {**saved(form, tmp_path), "fields": "n"}
    with pytest.raises(DataError, match=r"filter names 'Word'.*It has 'word'"):
        TableSource(filter=(F("n") > 99) & (F("Word") == "a"), **options)
    with pytest.raises(DataError, match=r"filter cannot be applied.*'n' is int64"):
        TableSource(filter=F("n") == "a", **options)
    with pytest.raises(DataError, match="true or false"):
        TableSource(filter=F("n") + 1, **options)
    with pytest.raises(TypeError, match="filters_to_expression"):
        TableSource(filter=[("n", ">", 1)], **options)


@pytest.mark.parametrize("form", ["parquet", "streamed", "feather", "arrow"])
def test_an_error_names_the_row_as_it_is_stored(tmp_path, form):
    options = saved(form, tmp_path, pa.table({"n": range(8), "y": [None, 1, 2, 3, 4, 5, None, 7]}))
    assert len(TableSource(fields="y", filter=F("y").is_valid(), **options)) == 6
    with pytest.raises(DataError, match="in row 6: a value is missing"):
        TableSource(fields="y", filter=F("n") > 4, **options)


@pytest.mark.parametrize("form", ["parquet", "streamed", "feather", "arrow"])
def test_members_and_encoded_columns(tmp_path, form):
    # pyarrow writes string views to Parquet from version 21 on.
    has_views = form in ("feather", "arrow") or pa.cpp_version_info.major >= 21
    columns = {
        "image": [{"bytes": b"%d" % n, "path": f"{n}.png"} for n in range(6)],
        "kind": pa.array(list("aabbcc")).dictionary_encode(),
        "view": pa.array(list("uvwxyz"), pa.string_view() if has_views else pa.string()),
    }
    options = {**saved(form, tmp_path, pa.table(columns)), "fields": ["image", "view"]}
    for path in (F("image", "path"), F("image.path")):
        chosen = (path != "4.png") & (F("kind") == "c") & (F("view") != "a")
        assert TableSource(filter=chosen, **options)[:] == [[b"5"], ["z"]]


@pytest.mark.parametrize("stream", [False, True])
def test_files_that_differ(tmp_path, stream):
    files = [{"k": [1, 2]}, {}, {"K": [1.0, 2.5]}]
    for number, own in enumerate(files):
        table = pa.table({**own, "n": [2 * number, 2 * number + 1]})
        parquet.write_table(table, tmp_path / f"{number}.parquet")
    for expression, expected in ((F("k") > 1, [1, 5]), (F("k").is_null(), [2, 3])):
        with pytest.warns(LoaderWarning, match=r"1\.parquet' has none, so filter sees missing"):
            source = TableSource(tmp_path, "n", filter=expression, stream=stream)
        assert source[:].tolist() == expected


def test_dtypes_says_how_the_filter_sees_text(tmp_path):
    (tmp_path / "a.csv").write_text("n,Code\n0,12\n1,13\n")
    for number, day in enumerate(["2024-01-01", "2024-01-02"]):
        (folder := tmp_path / "days" / f"day={day}").mkdir(parents=True)
        parquet.write_table(pa.table({"n": [number]}), folder / "0.parquet")
    for table, fields, options in (
        ("a.csv", ["n", "code"], {"filter": F("Code") == "13", "dtypes": {"code": str}}),
        ("a.csv", ["n"], {"filter": F("Code") == "13", "dtypes": {"Code": str}}),
        ("days", ["n"], {"filter": F("day") == "2024-01-02", "dtypes": {"day": str}}),
        ("days", ["n"], {"filter": F("day") > dt.date(2024, 1, 1)}),
    ):
        assert TableSource(tmp_path / table, fields, **options)[:][0].tolist() == [1]
