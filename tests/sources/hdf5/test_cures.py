"""Each message names the true cause, and its cure is followed."""

import io
from pathlib import Path

import h5py
import numpy as np
import pytest

from dali_adapt import ArraySource, DataError, HDF5Source

from ...helpers import require, write
from .oracle import netcdf4

URL = "nothing://me:hunter2@folder/a.h5?signature=hunter2"


@pytest.mark.parametrize("path", [URL, Path(URL), [URL], f"cached::{URL}"], ids=type)
def test_a_url_that_cannot_be_read_keeps_its_secrets(path):
    with pytest.raises(ValueError, match=r"Protocol not known|second slash") as raised:
        HDF5Source(path, "x")
    assert "hunter2" not in str(raised.value)


def test_a_folder_may_be_named_like_a_scheme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run:").mkdir()
    assert len(HDF5Source(write("run:/a.h5", x=[1]), "x")) == 1


def test_each_kind_of_open_file_is_told_what_it_has(tmp_path):
    path = write(tmp_path / "a.h5", x=[1, 2])
    with h5py.File(path) as file:
        for given, cure in ((file, ".filename"), (file["x"], ".file.filename")):
            for argument in (given, [given]):
                with pytest.raises(TypeError, match=f"Pass its {cure}.$"):
                    HDF5Source(argument, "x")
            assert len(HDF5Source(eval(f"given{cure}"), "x")) == 2
    memory = io.BytesIO(path.read_bytes())
    with pytest.raises(TypeError, match="the file object that it was opened with"):
        HDF5Source(h5py.File(memory), "x")
    assert HDF5Source(memory, "x")[:].tolist() == [1, 2]


def test_files_of_other_formats_are_named(tmp_path):
    np.save(tmp_path / "a.npy", [1, 2])
    with pytest.raises(DataError, match=r"a NumPy file.*ArraySource"):
        HDF5Source(tmp_path / "a.npy", "x")
    netcdf = netcdf4()
    with netcdf.Dataset(tmp_path / "a.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("time", 2)
        file.createVariable("x", "f4", ["time"])[:] = [1, 2]
    with pytest.raises(DataError, match=r"classic netCDF.*ArraySource"):
        HDF5Source(tmp_path / "a.nc", "x")
    with netcdf.Dataset(tmp_path / "a.nc") as file:
        assert ArraySource(file["x"])[:].tolist() == [1, 2]


def test_a_sparse_matrix_is_not_told_to_name_its_parts(tmp_path):
    path = write(tmp_path / "a.h5", **{"X/data": [1], "X/indices": [0], "X/indptr": [0, 1]})
    with pytest.raises(DataError, match=r"sparse matrix.*'shape'") as raised:
        HDF5Source(path, "X")
    assert "X/data" not in str(raised.value)


def test_a_plain_dataset_has_no_members(tmp_path):
    with pytest.raises(DataError, match=r"'x' has no members.*Name it alone"):
        HDF5Source(write(tmp_path / "a.h5", x=[1]), "x/a")


def test_a_gene_that_pandas_did_not_find_is_not_taken_for_the_last(tmp_path):
    path = write(tmp_path / "a.h5", x=[[5, 6, 7]])
    genes = require("pandas").Index(["a", "b", "c"]).get_indexer(["c", "typo"])
    with pytest.raises(ValueError, match=r"-1 at place 1.*Leave that name out"):
        HDF5Source(path, "x", region={"x": genes})
    assert HDF5Source(path, "x", region={"x": genes[:1]})[0].tolist() == [7]


def test_volumes_of_differing_sizes_load_by_the_slice_or_whole(tmp_path):
    path = write(tmp_path / "a.h5", **{"a/x": np.ones((2, 3, 4)), "b/x": np.ones((2, 5, 4))})
    with pytest.raises(DataError, match="Index one row at a time"):
        HDF5Source(path, "x", group="*")[:]
    assert HDF5Source(path, "x", group="*")[2].shape == (5, 4)
    assert HDF5Source(path, "x", group="*", axis=None)[1].shape == (2, 5, 4)
