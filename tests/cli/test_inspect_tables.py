"""The loader that ``inspect`` prints for a table gives the table's rows and columns."""

import io

import numpy as np
import pytest

from dali_adapt import DataError

from ..helpers import require
from .command import inspected, run_its_code

pa, parquet = require("pyarrow"), require("pyarrow.parquet")
pytestmark = pytest.mark.filterwarnings("ignore::dali_adapt.LoaderWarning")
CLEAN = "x,label\n0.5,1\n0.25,0\n"


def loaded(printed):
    fields = run_its_code(printed)["source"][:]
    return [field if isinstance(field, list) else field.tolist() for field in fields]


def remarks(printed):
    return " ".join(printed.partition("Remarks")[2].partition("To load it")[0].split())


def saved_by_numpy():
    np.savetxt(text := io.StringIO(), [[0.5, 1], [0.25, 0]], ["%.2e", "%d"], header="x label")
    return text.getvalue()


SAVED = {
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "an empty column between": "x,,label\n0.5,,1\n0.25,,0\n",
    "two headers": f"Values,\n{CLEAN}",
    "two headers with a repeated group": f"Values,Values\n{CLEAN}",
    "the index of pandas": ",x,label\n0,0.5,1\n1,0.25,0\n",
    "the row names of R": '"x" "label"\n"1" 0.5 1\n"2" 0.25 0\n',
    "savetxt": saved_by_numpy(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_gets_the_loader_of_the_clean_one(tmp_path, capsys, name):
    (path := tmp_path / "a.csv").write_text(SAVED[name])
    printed = inspected(capsys, path)
    assert "['x', 'label']" in printed and loaded(printed) == [[0.5, 0.25], [1, 0]]


def test_trailing_delimiters_with_no_header(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("0.5,1,\n0.25,0,\n")
    assert loaded(inspected(capsys, path)) == [[0.5, 0.25], [1, 0]]


def test_a_table_of_text(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("text,label\na fine film,pos\ndull,neg\n")
    printed = inspected(capsys, path)
    assert loaded(printed) == [["a fine film", "dull"], ["pos", "neg"]]
    assert "header=False" in remarks(printed)
    path.write_text("a fine film,pos\ndull,neg\n")
    assert loaded(inspected(capsys, path)) == [["a fine film", "dull"], ["pos", "neg"]]


def test_a_folder_of_splits_and_a_pattern(tmp_path, capsys):
    for name, values in {"train-0": [1], "train-1": [2], "test-0": [9]}.items():
        parquet.write_table(pa.table({"x": values}), tmp_path / f"{name}.parquet")
    (tmp_path / "README.md").write_text("# Data")
    printed = inspected(capsys, tmp_path)
    assert "several splits" in remarks(printed) and printed.count("several") == 1
    printed = inspected(capsys, tmp_path / "train-*.parquet")
    assert loaded(printed) == [[1, 2]] and not remarks(printed)


def test_an_arrow_file_and_a_folder_of_them(tmp_path, capsys):
    table = pa.table({"x": [1, 2], "__index_level_0__": [7, 3]})
    with require("pyarrow.ipc").new_file(tmp_path / "a.arrow", table.schema) as file:
        file.write_table(table)
    for data in (tmp_path, tmp_path / "a.arrow"):
        printed = inspected(capsys, data)
        assert printed.startswith("Arrow table") and loaded(printed) == [[1, 2]]


def test_a_folder_of_csv_files_and_a_url(tmp_path, capsys):
    (tmp_path / "a.csv").write_text(CLEAN)
    with pytest.raises(DataError, match=r"is a folder.*\*\.csv"):
        inspected(capsys, tmp_path)
    assert loaded(inspected(capsys, tmp_path / "*.csv")) == [[0.5, 0.25], [1, 0]]
    with pytest.raises(ValueError, match="Protocol not known"):
        inspected(capsys, "nothing://folder/a.parquet")


def test_numbers_between_spaces_are_columns(tmp_path, capsys):
    np.savetxt(path := tmp_path / "a.txt", [[0.5, 1], [0.25, 0]], "%g")
    assert loaded(inspected(capsys, path)) == [[0.5, 0.25], [1, 0]]
    path.write_text("1 2 3\n4 5\n")
    assert loaded(inspected(capsys, path)) == [["1 2 3", "4 5"]]


def test_the_members_of_a_struct_are_listed(tmp_path, capsys):
    # With its type given, since older pyarrow sorts the members that it infers.
    box = pa.array([{"w": 1, "name": "a"}], pa.struct([("w", pa.int64()), ("name", pa.string())]))
    columns = {"box": box, "file": [{"bytes": b"b", "path": None}]}
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    printed = inspected(capsys, tmp_path / "a.parquet")
    assert "box.name" in printed and "stream" not in printed and not remarks(printed)
    assert loaded(printed) == [[b"b"], [1], ["a"]]


def test_a_large_table_is_streamed_and_hardly_read(tmp_path, capsys, http, monkeypatch):
    values = np.random.default_rng(0).random((3, 100_000))
    parquet.write_table(pa.table(list(values), list("abc")), path := tmp_path / "a.parquet", 1000)
    monkeypatch.setattr("dali_adapt.cli.inspect.table._BYTES_WORTH_STREAMING", 1 << 20)
    printed = inspected(capsys, f"{http.url}/a.parquet")
    assert http.bytes_sent < path.stat().st_size / 8
    assert "100,000" in printed and "so stream=True leaves it" in remarks(printed)
    stack, last = loaded(printed)
    assert "stream=True)" in printed.replace(",\n", "") and np.array_equal(stack, values[:2].T)
    assert last == values[2].tolist()


def test_a_folder_in_a_bucket(tmp_path, capsys, s3, monkeypatch):
    parquet.write_table(pa.table({"x": [0.5]}), tmp_path / "a")
    folder = s3.put("inspected/k=7/0.parquet", tmp_path / "a").removesuffix("/k=7/0.parquet")
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    assert loaded(inspected(capsys, folder)) == [[0.5], [7]]


def test_a_column_that_a_streamed_part_lacks_takes_no_others_along(tmp_path, capsys, monkeypatch):
    columns = {"a": [0.5], "b": [1.5], "y": [1]}
    parquet.write_table(pa.table({"c": [2.5], **columns}), tmp_path / "0.parquet")
    parquet.write_table(pa.table(columns), tmp_path / "1.parquet")
    monkeypatch.setattr("dali_adapt.cli.inspect.table._BYTES_WORTH_STREAMING", 0)
    printed = inspected(capsys, tmp_path)
    assert "has a column 'c', but" in remarks(printed)
    assert loaded(printed) == [[[0.5, 1.5]] * 2, [1, 1]]
