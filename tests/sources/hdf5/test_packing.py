"""``decode=``, on files that netCDF4 wrote and against what it reads from them."""

import contextlib
import pickle

import h5py
import numpy as np
import pytest

from dali_adapt import ArraySource, Clips, DataError, HDF5Source, LoaderWarning

from ...helpers import joined, load, write
from .oracle import netcdf4

VARIABLES = {
    "packed": ("i2", {"scale_factor": 0.01, "add_offset": 280.0, "_FillValue": 7}),
    "narrow scale": ("u1", {"scale_factor": np.float32(0.1)}),
    "offset": (">i2", {"add_offset": 1e4}),
    "wide": ("i4", {"scale_factor": 0.5, "_FillValue": -1}),
    "unsigned": ("i1", {"_Unsigned": "true", "scale_factor": 2.0, "_FillValue": -3}),
    "only unsigned": ("i2", {"_Unsigned": "true"}),
    "only filled": ("i2", {"_FillValue": 3}),
    "several missing": ("i2", {"missing_value": np.int16([1, 2]), "_FillValue": 3}),
    "scaled floats": ("f8", {"scale_factor": 3.0, "missing_value": 4.0}),
}


def written(path, dtype, attributes, **storage):
    attributes = dict(attributes)
    with netcdf4().Dataset(path, "w") as file:
        file.createDimension("time", 6)
        file.createDimension("place", 4)
        storage |= {"fill_value": attributes.pop("_FillValue", False)}
        storage |= {"endian": "big" if ">" in dtype else "native"}
        variable = file.createVariable("x", dtype, ["time", "place"], **storage)
        variable.set_auto_maskandscale(False)
        variable[:] = np.arange(-4, 20).reshape(6, 4).astype(dtype)
        variable.setncatts(attributes)
        file.createVariable("label", "i8", ["time"])[:] = np.arange(6)
    return path


def by_netcdf4(*paths):
    with contextlib.ExitStack() as stack:
        each = [stack.enter_context(netcdf4().Dataset(path))["x"][:] for path in paths]
    return np.ma.concatenate(each).astype(float).filled(np.nan)


@pytest.mark.parametrize("storage", [{}, {"zlib": True, "chunksizes": (4, 3)}], ids=str)
@pytest.mark.parametrize("name", VARIABLES)
def test_decoding_gives_what_netcdf4_does(tmp_path, name, storage):
    path = written(tmp_path / "a.nc", *VARIABLES[name], **storage)
    expected, source = by_netcdf4(path), HDF5Source(path, ["x", "label"], decode=True)
    for one in (source, pickle.loads(pickle.dumps(source))):
        ((x, label),) = load(one, 6, shuffle=True)
        np.testing.assert_allclose(x, expected[label], rtol=2e-7)
        assert x.numpy().dtype == ("f8" if name in ("wide", "scaled floats") else "f4")
    np.testing.assert_allclose(HDF5Source(path, "x", axis=1, decode=True)[:], expected.T, 2e-7)
    np.testing.assert_allclose(HDF5Source(path, "x", axis=None, decode=True)[0], expected, 2e-7)


@pytest.mark.parametrize("name", VARIABLES)
def test_unset_warns_once_and_false_is_quiet(tmp_path, name):
    path = written(tmp_path / "a.nc", *VARIABLES[name])
    with pytest.warns(LoaderWarning, match=r"'/x' of .*a\.nc.*decode=True.*decode=False") as caught:
        source = HDF5Source([path, path], "x")
    with h5py.File(path) as file:
        stored = file["x"][:].tolist()
    assert len(caught) == 1 and pickle.loads(pickle.dumps(source))[:6].tolist() == stored
    assert HDF5Source(path, "x", decode=False)[:].tolist() == stored


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("f4", {"_FillValue": np.nan}),
        ("i2", {"scale_factor": 1.0, "add_offset": 0.0, "units": "K"}),
    ],
)
def test_ordinary_variables_get_no_warning(tmp_path, dtype, attributes):
    assert HDF5Source(written(tmp_path / "a.nc", dtype, attributes), "x")[1][1] == 1


def test_each_file_has_its_own_packing(tmp_path):
    kinds = [("i2", {}), ("i2", {"scale_factor": 0.5}), VARIABLES["packed"], ("f4", {}), ("i2", {})]
    paths = [written(tmp_path / f"{n}.nc", *kind) for n, kind in enumerate(kinds)]
    source = HDF5Source(paths, "x", decode=True)
    np.testing.assert_allclose(joined(load(source, 4, cache="host")), by_netcdf4(*paths), 2e-7)
    np.testing.assert_allclose(Clips(source, 6)[:].flatten(0, 1), by_netcdf4(*paths), 2e-7)
    with pytest.warns(LoaderWarning, match=r"1\.nc"):
        HDF5Source(paths[:3], "x")


def test_each_group_has_its_own_packing(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for n in range(1, 5):
            file[f"g{n}/x"] = np.ones((n, 1), "i2")
            file[f"g{n}/x"].attrs["scale_factor"] = n // 2 + 1
    source = HDF5Source(tmp_path / "a.h5", "x", group="*", decode=True)
    assert source[:].ravel().tolist() == [1] + [2] * 5 + [3] * 4
    whole = HDF5Source(tmp_path / "a.h5", "x", group="*", axis=None, decode=True)
    assert whole[3].tolist() == [[3]] * 4 and whole[3].numpy().dtype == "f4"


@pytest.mark.parametrize(
    ("stored", "attributes"),
    [
        (np.float32([1e20, 1]), {"missing_value": 1e20}),
        (np.int8([-1, 1]), {"_Unsigned": "True", "_FillValue": 255}),
        (np.int16([-999, 1]), {"missing_value": "-999"}),
        (np.int8([-128, 1]), {"_FillValue": -128.0, "missing_value": [257, 1e20]}),
        (np.int64([2**60 + 1, 1]), {"_FillValue": 2**60 + 1}),
    ],
)
def test_fill_values_of_another_type(tmp_path, stored, attributes):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=stored).attrs.update(attributes)
    np.testing.assert_array_equal(HDF5Source(tmp_path / "a.h5", "x", decode=True)[:], [np.nan, 1])


def test_a_state_tells_decoded_from_stored_values(tmp_path):
    path = written(tmp_path / "a.nc", *VARIABLES["packed"])
    loaders = [load(HDF5Source(path, "x", decode=one), 2, True) for one in (True, True, False)]
    next(batches := iter(loaders[0]))
    loaders[1].load_state_dict(state := loaders[0].state_dict())
    np.testing.assert_array_equal(joined(loaders[1]), joined(batches))
    with pytest.raises(ValueError, match="data"):
        loaders[2].load_state_dict(state)


@pytest.mark.parametrize("name", ["narrow scale", "offset", "only unsigned"])
def test_a_variable_of_netcdf4_in_an_array_source_is_not_cut_to_its_stored_type(tmp_path, name):
    path = written(tmp_path / "a.nc", *VARIABLES[name])
    expected = by_netcdf4(path)
    with netcdf4().Dataset(path) as file:
        np.testing.assert_array_equal(ArraySource(file["x"])[:], expected)


def test_slices_that_do_not_fit_their_arrays_dtype_are_refused():
    class Halves:
        shape, dtype = (4,), np.dtype("i2")

        def __getitem__(self, rows):
            return np.arange(4)[rows] / 2

    assert ArraySource(Halves())[2] == 1
    with pytest.raises(DataError, match="came back as float64"):
        ArraySource(Halves())[1]
    Halves.dtype = np.dtype("f8")
    assert ArraySource(Halves())[1] == 0.5


def test_bad_arguments_and_attributes(tmp_path):
    with h5py.File(path := write(tmp_path / "a.h5", x=[1, 2]), "a") as file:
        file["x"].attrs["scale_factor"] = [1.0, 2.0]
    with pytest.raises(DataError, match=r"scale_factor is .*decode=False"):
        HDF5Source(path, "x", decode=True)
    assert HDF5Source(path, "x", decode=False)[:].tolist() == [1, 2]
    with pytest.raises(TypeError, match="decode must be"):
        HDF5Source(path, "x", decode="yes")


@pytest.mark.parametrize("value", [2**60, 2**60 + 1])
def test_long_integers_with_a_fill_value_are_not_rounded(tmp_path, value):
    with netcdf4().Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 2)
        file.createVariable("id", "i8", ["n"], fill_value=2 - 2**63)[0] = value
    if value == float(value):
        np.testing.assert_equal(HDF5Source(path, "id", decode=True)[:].numpy(), [value, np.nan])
    else:
        with pytest.raises(DataError, match=f"holds {value}.*decode=False"):
            HDF5Source(path, "id", decode=True)[:]
    assert HDF5Source(path, "id", decode=False)[0].item() == value


def test_a_dimension_does_not_pass_for_the_variable_of_its_name(tmp_path):
    with netcdf4().Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 3)
        file.createDimension("time", 2)
        file.createVariable("n", "i4", ["time"])[:] = [7, 8]
    with pytest.warns(LoaderWarning, match="'n' .* dimension with no values.*_nc4_non_coord_"):
        HDF5Source(path, "n")
    assert HDF5Source(path, "_nc4_non_coord_n")[:].tolist() == [7, 8]
