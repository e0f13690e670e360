"""Folders, patterns and lists: which files make a table, and in what order."""

import ast
import gzip
import io
import re
from pathlib import Path

import pytest

from dali_adapt import DataError, LoaderWarning, TableSource

from ...helpers import require
from ..hdf5.oracle import netcdf4

pa, parquet, ipc = require("pyarrow"), require("pyarrow.parquet"), require("pyarrow.ipc")
pytestmark = pytest.mark.filterwarnings("error::dali_adapt.LoaderWarning")


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(columns), path)
    return path


def named(folder, *names):
    """Each file holds its own name."""
    return [write(folder / name, x=[name]) for name in names]


def read(table, field="x", **options):
    got = TableSource(table, field, **options)[:]
    return got if isinstance(got, list) else got.tolist()


def suggested(message):
    return ast.literal_eval(re.search(r"(?:pass|pattern such as) ('[^']*')", str(message))[1])


def test_the_folders_above_a_table_name_no_columns(tmp_path):
    folder = tmp_path / "split=a" / "year=2020" / "data"
    path = write(folder / "kind=7" / "0.parquet", split=["b"])
    for table in (path, [path], folder, folder / "*" / "*.parquet"):
        assert read(table, "split") == ["b"]
        with pytest.raises(DataError, match="no such column"):
            read(table, "year")
    assert read(folder, "kind") == read(folder / "*" / "*.parquet", "kind") == [7]
    with pytest.raises(DataError, match="no such column"):
        read(path, "kind")


def test_a_files_own_column_comes_before_its_folders_name(tmp_path):
    write(tmp_path / "k=1" / "0.parquet", k=pa.array([5], pa.int16()))
    write(tmp_path / "k=2" / "0.parquet", x=[0])
    assert read(tmp_path, "k") == [5, 2]


def test_the_partitions_that_polars_writes(tmp_path):
    columns = {"year": [2020, 2021], "city": ["a/b c", None], "code": ["007", "12"], "x": [1, 2]}
    require("polars").DataFrame(columns).write_parquet(tmp_path, partition_by=list(columns)[:3])
    assert {name: read(tmp_path, name) for name in columns} == columns


def test_a_folder_has_the_order_of_pyarrow_and_a_pattern_the_natural_one(tmp_path):
    names = ["B", "a-1/1", "a.b/1", "a/1", "a/10", "a/2", "a/b/c", "a0", "é"]
    paths = named(tmp_path, *names, "_temporary/1", "a/.hidden")
    assert (
        read(tmp_path)
        == names
        == require("pyarrow.dataset").dataset(tmp_path).to_table()["x"].to_pylist()
    )
    assert read(tmp_path / "a" / "[0-9]*") == ["a/1", "a/2", "a/10"]
    assert read([paths[2], str(paths[0]), tmp_path / "a" / "1*"]) == ["a.b/1", "B", "a/1", "a/10"]
    assert sorted(read(tmp_path / "**")) == names
    assert read(f"{tmp_path}/a/**/") == ["a/1", "a/2", "a/10", "a/b/c"]


def test_an_existing_path_is_no_pattern(tmp_path, monkeypatch):
    named(tmp_path, "a[1].parquet", "a1.parquet", "run[1]/b.parquet", "run1/b.parquet")
    assert read(tmp_path / "a[1].parquet") == ["a[1].parquet"]
    assert read(tmp_path / "run[1]" / "*.parquet") == ["run[1]/b.parquet"]
    monkeypatch.chdir(tmp_path / "run[1]")
    assert read("*.parquet") == ["run[1]/b.parquet"]
    with pytest.raises(FileNotFoundError, match="No file matches"):
        read("c*.parquet")


@pytest.mark.parametrize(
    "names",
    [
        ["train-00000-of-00002.parquet", "train-00001-of-00002.parquet", "test-00000.parquet"],
        ["train/0.parquet", "train/1.parquet", "test/0.parquet"],
        ["de/train/0.parquet", "en/train/0.parquet", "en/validation/0.parquet"],
        ["split=train/k=1/0.parquet", "split=train/k=2/0.parquet", "split=val/k=1/0.parquet"],
        ["v1_Training_0.parquet", "v1_Training_1.parquet", "v1_Testing_0.parquet"],
    ],
)
@pytest.mark.parametrize("pattern", ["", "**/*.parquet"])
def test_splits_are_not_joined_in_silence(tmp_path, names, pattern):
    paths = named(folder := tmp_path / "data[1]", *names)
    with pytest.warns(LoaderWarning, match="several splits") as caught:
        assert sorted(read(folder / pattern)) == sorted(names)
    assert read(suggested(caught[0].message)) == names[:2]
    assert read(paths) == names


def test_what_only_looks_like_splits(tmp_path):
    named(tmp_path / "a", "vehicle=train/0.parquet", "vehicle=bus/0.parquet")
    named(tmp_path / "b", "latest.parquet", "contest.parquet", "train.parquet")
    named(tmp_path / "c", "split=train/0.parquet", "split=test/0.parquet")
    assert (len(read(tmp_path / "a")), len(read(tmp_path / "b"))) == (2, 3)
    assert read(tmp_path / "c", "split") == ["test", "train"]


@pytest.mark.parametrize("pattern", ["", "*"])
def test_side_files_are_left_out(tmp_path, pattern):
    named(tmp_path, "part-0.parquet", "part-1.parquet")
    for name in ("README.md", "LICENSE", "_SUCCESS", "info.json", "part-0.json", ".part-0.crc"):
        (tmp_path / name).write_text("words")
    parquet.write_metadata(pa.schema({"x": pa.string()}), tmp_path / "_common_metadata")
    assert read(tmp_path / pattern) == ["part-0.parquet", "part-1.parquet"]


@pytest.mark.parametrize("name", ["other.parquet", "part-1", "part-1.csv"])
@pytest.mark.parametrize("content", [b"", b"x\n1\n", b"PAR1\0cut"])
def test_a_damaged_part_is_no_side_file(tmp_path, name, content):
    named(tmp_path, "part-0.parquet")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}.*damaged"):
        read(tmp_path)


def test_a_table_with_a_log_of_its_files(tmp_path):
    named(tmp_path, "part-0.parquet", "_delta_log/0.checkpoint.parquet")
    with pytest.warns(LoaderWarning, match="Delta Lake"):
        assert read(tmp_path) == ["part-0.parquet"]


def write_arrow(path, writer, values, **options):
    table = pa.table({"other": range(len(values)), "x": values, "y": values})
    with writer(path, table.schema, options=ipc.IpcWriteOptions(**options)) as file:
        file.write_table(table, max_chunksize=2)


@pytest.mark.parametrize("writer", [ipc.new_file, ipc.new_stream])
def test_arrow_files(tmp_path, writer):
    path = tmp_path / "a.data"
    write_arrow(path, writer, pa.array(list("abbca")).dictionary_encode(), compression="zstd")
    other, y = TableSource(path, ["y", "other"])[:][::-1]
    assert (other.tolist(), y) == ([0, 1, 2, 3, 4], list("abbca"))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match=r"a\.data.*cut short"):
        read(path)


def test_a_folder_that_hugging_face_saved(tmp_path):
    write_arrow(tmp_path / "data-00000-of-00002.arrow", ipc.new_stream, [1, 2])
    write_arrow(tmp_path / "data-00001-of-00002.arrow", ipc.new_stream, [3])
    write_arrow(tmp_path / "cache-0a1b2c3d4e5f6071.arrow", ipc.new_stream, [9])
    (tmp_path / "state.json").write_text("{}")
    assert read(tmp_path) == [1, 2, 3]
    write(tmp_path / "export.parquet", x=[1, 2, 3])
    with pytest.raises(DataError, match="two formats") as caught:
        read(tmp_path)
    assert read(suggested(caught.value)) == [1, 2, 3]


def test_csv_files_are_one_table(tmp_path):
    (tmp_path / "2.csv").write_text("x,code\n1,12\n")
    (tmp_path / "10.csv").write_text("Title\nCode,X\n007,2.5\n8,oops\n")
    with pytest.raises(DataError, match="is a folder") as caught:
        read(tmp_path)
    pattern = suggested(caught.value)
    assert read(pattern, "code") == read(pattern, 1, header=True) == ["12", "007", "8"]
    with pytest.raises(DataError, match=r"line 4 of '.*10\.csv': 'oops'"):
        read(pattern)
    (tmp_path / "11.csv").write_text("x,y\n1,2\n")
    with pytest.raises(DataError, match=r"11\.csv' has no such column"):
        read(pattern, "code")
    with pytest.raises(DataError, match=r"a\.parquet' is Parquet, but .*2\.csv' is not"):
        read([tmp_path / "2.csv", write(tmp_path / "a.parquet", x=[1])])


def test_one_files_decimal_mark_is_not_anothers(tmp_path):
    (tmp_path / "a.csv").write_text("x;y\n-1,5;1\n")
    (tmp_path / "b.csv").write_text("x,y\n1.234,2\n")
    assert read(tmp_path / "*.csv", "y") == [1, 2]
    with pytest.raises(DataError, match=r"line 2 of .*b\.csv.*decimal mark.*ConcatDataset"):
        read(tmp_path / "*.csv")


@pytest.mark.parametrize("form", [str, Path, lambda url: [url]])
def test_a_url_that_no_client_knows(form):
    with pytest.raises(ValueError, match=r"nothing:/") as caught:
        read(form("nothing://user:secret@folder/a.parquet?key=secret"))
    assert "secret" not in str(caught.value)


def test_what_is_no_path(tmp_path):
    with pytest.raises(TypeError, match="open as text"):
        read(io.StringIO("x\n1\n"))
    with pytest.raises(TypeError, match="a list that holds a dict"):
        read([{"x": 1}])
    with pytest.raises(ValueError, match="empty list"):
        read([])
    path = write(tmp_path / "a.parquet", x=[1])
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(DataError, match="Parquet data within an archive"):
        read(path)
    path.write_text("version https://git-lfs.invalid/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(DataError, match="git lfs pull"):
        read(path)


def test_the_cure_for_a_column_that_a_folder_above_names(tmp_path):
    path = write(tmp_path / "year=2020" / "0.parquet", x=[1])
    write(tmp_path / "year=2021" / "0.parquet", x=[2])
    for table in (path, path.parent, path.with_name("*.parquet")):
        with pytest.raises(DataError, match=r"Write it as '\[y\]ear=2020'"):
            read(table, "year")
        assert read(str(table).replace("year=", "[y]ear="), "year") == [2020]


@pytest.mark.parametrize("name", ["0.parquet.bak", "0.parquet~"])
def test_a_backup_does_not_repeat_rows_in_silence(tmp_path, name):
    paths = named(tmp_path, "0.parquet", name, "1.parquet.gzip")
    with pytest.warns(LoaderWarning, match=f"{name}' is named like a copy"):
        assert read(tmp_path) == read(paths)
    paths[1].unlink()
    assert len(read(tmp_path)) == 2


def test_classic_netcdf_is_not_blamed_on_its_encoding(tmp_path):
    netcdf4().Dataset(tmp_path / "a.nc", "w", format="NETCDF3_CLASSIC").close()
    with pytest.raises(DataError, match=r"classic netCDF file.*ArraySource"):
        read(tmp_path / "a.nc")


def test_a_hugging_face_dataset_is_told_how_to_become_a_table():
    dataset = require("datasets").Dataset.from_dict({"x": range(6)}).select([4, 1])
    with pytest.raises(TypeError, match="Hugging Face Dataset") as caught:
        TableSource(dataset, "x")
    table = eval(str(caught.value).rpartition(": ")[2], {"dataset": dataset})
    assert TableSource(table, "x").column("x").tolist() == [4, 1]
