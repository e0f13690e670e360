"""HDF5 files in which not every dataset is data, and not every first axis counts samples."""

import re

import numpy as np
import pytest
from torch.utils.data import StackDataset

from dali_adapt import DataError, HDF5Source, TableSource
from dali_adapt import transforms as T

from ..helpers import load, require, write
from ..sources.hdf5.oracle import netcdf4
from .command import inspected, run_its_code


def words(printed):
    return " ".join(printed.split())


def sparse(name, rows=50):
    matrix = {"data": np.ones(4 * rows), "indices": np.tile([0, 3, 7, 20], rows)}
    matrix["indptr"] = np.arange(0, 4 * rows + 1, 4)
    return {f"{name}/{part}": values for part, values in matrix.items()}


ANNOTATIONS = {
    "obs/_index": np.zeros(50, "S9"),
    "obs/kind/codes": np.zeros(50, "i1"),
    "obs/kind/categories": np.zeros(2, "S9"),
    "var/_index": np.zeros(3000, "S9"),
}


@pytest.mark.parametrize(
    "stored",
    [
        {**sparse("matrix"), "matrix/barcodes": np.zeros(50, "S99"), "matrix/features/id": [1, 2]},
        {**sparse("X"), **ANNOTATIONS},
    ],
    ids=["10x", "AnnData"],
)
def test_a_sparse_matrix_without_a_shape_gets_no_loader(tmp_path, capsys, stored):
    with pytest.raises(DataError, match=r"sparse matrix.*'shape'"):
        inspected(capsys, write(tmp_path / "a.h5", **stored))
    assert "HDF5Source(" not in capsys.readouterr().out


def test_dense_data_beside_a_sparse_matrix_is_loaded(tmp_path, capsys):
    path = write(tmp_path / "a.h5", X=np.ones((50, 20)), **sparse("obsp/near"), **ANNOTATIONS)
    assert run_its_code(inspected(capsys, path))["batch"][0].shape == (50, 20)


@pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")
@pytest.mark.parametrize("form", ["fixed", "table"])
def test_a_pandas_store(tmp_path, capsys, form):
    pandas, _ = require("pandas"), require("tables")
    frame = pandas.DataFrame({"a": np.arange(8.0), "b": 1.5, "word": ["w" * 99] * 8})
    frame.to_hdf(path := tmp_path / "a.h5", key="df", format=form)
    source = run_its_code(printed := inspected(capsys, path))["source"]
    assert source.column(0 if form == "fixed" else "table/values_block_0").tolist() == [
        [n, 1.5] for n in range(8)
    ]
    assert form == "table" or source._fields().entries == ("block0_values",)
    assert "TableSource(pandas.read_hdf(path, '/df'), fields)" in words(printed)
    assert len(TableSource(pandas.read_hdf(path, "/df"), ["a", "word"])) == 8


def test_netcdf_dimensions_coordinates_and_packing(tmp_path, capsys):
    with netcdf4().Dataset(path := tmp_path / "a.nc", "w") as file:
        for name in ("sample", "lat"):
            file.createDimension(name, 3)
        file.createVariable("lat", "f8", ["lat"])[:] = [10, 20, 30]
        file.createVariable("label", "i1", ["sample"])[:] = [0, 1, 2]
        file.createDimension("unused", 3)
        file.createVariable("sample", "i2", ["sample"])[:] = [7, 8, 9]
        sst = file.createVariable("sst", "i4", ["sample", "lat"])
        sst.scale_factor, sst.add_offset = 0.5, 280.0
        sst[:] = np.full((3, 3), 281.5)
    ran = run_its_code(printed := inspected(capsys, path))
    assert ran["source"]._fields().entries == ("sst", "sample", "label")
    assert ran["batch"][0].unique().tolist() == [281.5]
    assert "(scale_factor, add_offset): '/sst'" in words(printed)


def volumes(count=8):
    return [np.full((8 + n % 3, 10 + n, 12), n, "i2") for n in range(count)]


@pytest.mark.parametrize("names", [[f"case{n}" for n in range(8)], list("abcdefgh")], ids=str)
@pytest.mark.parametrize("arguments", [[], ["--fields", "image"]], ids=str)
def test_volumes_of_differing_sizes_are_all_loaded(tmp_path, capsys, names, arguments):
    stored = {f"{name}/image": volume for name, volume in zip(names, volumes(), strict=True)}
    ran = run_its_code(inspected(capsys, write(tmp_path / "a.h5", **stored), *arguments))
    assert sorted(int(volume.max()) for (volume,) in ran["loader"]) == list(range(8))


def test_volumes_in_a_file_each(tmp_path, capsys):
    for number, volume in enumerate(volumes(3)):
        write(tmp_path / f"{number}.h5", image=volume, score=np.zeros(len(volume)))
    ran = run_its_code(inspected(capsys, tmp_path / "*.h5"))
    assert sorted(int(volume.max()) for volume, _ in ran["loader"]) == [0, 1, 2]
    size = [T.CenterCrop(9), T.Pad()]
    ((batch, _),) = load(ran["source"], 3, transform={0: size, 1: T.Pad()})
    assert batch.shape == (3, 10, 9, 9)


@pytest.mark.parametrize("stored", [volumes(), [np.full((5, 4, 4), n) for n in range(8)]])
def test_volumes_that_are_numbered_datasets_are_a_sample_each(tmp_path, capsys, stored):
    path = write(tmp_path / "a.h5", **{f"vol{n}": volume for n, volume in enumerate(stored)})
    source = run_its_code(inspected(capsys, path))["source"]
    assert [volume.tolist() for (volume,) in source] == [volume.tolist() for volume in stored]


def test_groups_that_cannot_be_joined_are_not_dropped_in_silence(tmp_path, capsys):
    path = write(
        tmp_path / "a.h5", **{"g0/x": np.ones((2, 3), "f4"), "g1/x": np.ones((2, 3), "i4")}
    )
    assert "Only the first of the 2 groups" in words(inspected(capsys, path))


def test_a_matrix_of_coordinates_gets_no_loader(tmp_path, capsys):
    stored = {f"m/{name}": np.arange(9) for name in ("data", "row", "col")}
    with pytest.raises(DataError, match="sparse matrix"):
        inspected(capsys, write(tmp_path / "a.h5", **stored, **{"m/shape": [9, 9]}))
    assert "HDF5Source(" in inspected(capsys, write(tmp_path / "b.h5", **stored))


def test_the_labels_of_numbered_datasets_get_no_loader_of_their_own(tmp_path, capsys):
    stored = {f"x{n}": np.ones((rows, 2)) for n, rows in enumerate([5, 5, 5, 3])}
    stored |= {f"y{n}": np.ones(rows) for n, rows in enumerate([5, 5, 5, 3])}
    with pytest.raises(DataError, match="go together") as caught:
        inspected(capsys, path := write(tmp_path / "a.h5", **stored))
    code = re.search(r"StackDataset\(.*\)\)", str(caught.value))[0]
    both = eval(code, {"StackDataset": StackDataset, "HDF5Source": HDF5Source, "path": path})
    assert len(both) == 18 and [field.shape for field in both[17]] == [(2,), ()]
