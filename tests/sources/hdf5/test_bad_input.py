import os

import h5py
import numpy as np
import pytest

from dali_adapt import DataError, HDF5Source

from ...helpers import load, require, run_python, write


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["training/inputs"] = np.zeros((5, 2))
        file["training/labels"] = np.zeros(4)
        file["scalar"], file["empty"], file["null"] = 1, np.zeros((0, 3)), h5py.Empty("f4")
        file["long"] = np.zeros(2, np.longdouble)
        file["table"] = np.zeros(2, [("energy", "f4"), ("time", "i8")])
        file.create_dataset("references", (2,), h5py.ref_dtype)
        file["dangling"] = h5py.SoftLink("/nowhere")
    return tmp_path / "data.h5"


@pytest.mark.parametrize(
    ("fields", "options", "words"),
    [
        ("lables", {"group": "training"}, "no field 'lables'.* has 'labels', 'inputs'"),
        ("inputs", {"group": "trainig"}, "no group 'trainig'.* has 'training'"),
        ("inputs", {"group": "run*"}, "no group matching 'run\\*'"),
        (["inputs", "labels"], {"group": "training"}, "'inputs' has 5, 'labels' has 4"),
        ("training", {}, "is a group.*'training/inputs'"),
        ("scalar", {}, "'/scalar'.*is a scalar.*constants="),
        ("null", {}, "'/null'.*without even a shape"),
        ("long", {}, "'/long'.*float128.*no tensor"),
        ("references", {}, "'/references'.*no tensor"),
        ("table", {}, "compound.*'table/energy'"),
        ("table/enrgy", {}, "members there are 'energy'"),
        ("dangling", {}, "'/dangling'.*cannot be opened"),
        (["empty", "@units"], {}, "no attribute '@units'"),
        ("empty", {"axis": 2}, "no axis 2"),
    ],
)
def test_a_wrong_field_is_refused_when_the_source_is_made(path, fields, options, words):
    with pytest.raises(DataError, match=words) as caught:
        HDF5Source(path, fields, **options)
    assert "data.h5" in str(caught.value)


def test_an_empty_dataset_gives_no_batches(path, backend):
    loader = load(HDF5Source(path, "empty"), 4, shuffle=True, backend=backend)
    assert (len(loader), list(loader)) == (0, [])


@pytest.mark.parametrize(
    ("name", "words"), [("date.h5", "'data.h5'"), ("*.hdf", "No file matches")]
)
def test_a_missing_file(path, name, words):
    with pytest.raises(FileNotFoundError, match=words):
        HDF5Source(path.parent / name, "x")
    assert os.listdir(path.parent) == ["data.h5"]


def test_a_file_that_is_cut_short_or_not_hdf5_or_a_folder(path):
    os.truncate(path, path.stat().st_size - 10)
    with pytest.raises(DataError, match=r"data\.h5.*cut short"):
        HDF5Source(path, "empty")
    path.write_text("x,y\n1,2\n")
    with pytest.raises(DataError, match=r"data\.h5.*not an HDF5 file"):
        HDF5Source(path, "x")
    with pytest.raises(DataError, match="is a folder"):
        HDF5Source(path.parent, "x")


@pytest.mark.parametrize("other", [np.zeros((2, 3, 1)), np.zeros((2, 3), "f4"), [[b"a"] * 3]])
def test_files_that_disagree(tmp_path, other):
    paths = [write(tmp_path / "a.h5", x=np.zeros((2, 3))), write(tmp_path / "b.h5", x=other)]
    with pytest.raises(DataError, match=r"'/x' of .*a\.h5.*but dataset '/x' of .*b\.h5"):
        HDF5Source(paths, "x")


def test_a_chunk_over_the_limit(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2, 2**30), "u1", chunks=(2, 2**30), compression="gzip")
    with pytest.raises(DataError, match=r"'/x' of .*a\.h5.*2 GiB.*limit is 1 GiB"):
        HDF5Source(tmp_path / "a.h5", "x")


def test_a_missing_filter_plugin_names_the_extra(tmp_path):
    write(tmp_path / "a.h5", x=np.zeros(99), options={**require("hdf5plugin").Zstd()})
    code = """
        import sys
        sys.modules["hdf5plugin"] = sys.modules["imagecodecs"] = None
        from dali_adapt import DataError, HDF5Source
        try:
            HDF5Source("a.h5", "x")
        except DataError as error:
            print(error)
    """
    printed = run_python(code, cwd=tmp_path)
    assert all(words in printed for words in ("'/x'", "a.h5", "32015", "dali-adapt[plugins]"))
