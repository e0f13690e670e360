"""``decode=`` on files that xarray wrote, against xarray; and the kernel that unpacks them."""

import pickle

import h5py
import numpy as np
import pytest
import torch

from dali_adapt import Clips, DataError, HDF5Source, LoaderWarning
from dali_adapt import transforms as T
from dali_adapt.kernels.library import Library, _Loading

from ...helpers import joined, load, require
from .oracle import netcdf4

STORAGE = [{}, {"chunksizes": (2, 2, 9, 40)}, {"zlib": True, "chunksizes": (3, 1, 5, 16)}]


def months(folder, dtype="int16", **storage):
    """Three files, each packed for its own range, and what xarray reads from them."""
    xarray, _ = require("xarray"), netcdf4()
    rng, read = np.random.default_rng(0), []
    for month in range(3):
        kelvin = 270 + 10 * month + rng.uniform(-9, 9, (5, 2, 9, 40))
        kelvin[rng.random(kelvin.shape) < 0.1] = np.nan
        scale = (month + 20) / 2 ** (8 * np.dtype(dtype).itemsize)
        packing = {"scale_factor": scale, "add_offset": 270.0 + 10 * month, "dtype": dtype}
        packing["_FillValue"] = np.iinfo(dtype).min + month
        variables = {"t": (("time", "level", "lat", "lon"), kelvin)}
        data = xarray.Dataset(variables, {"time": np.arange(5) + 5 * month})
        data.to_netcdf(path := folder / f"{month}.nc", encoding={"t": packing | storage})
        read.append(xarray.load_dataset(path)["t"].values)
    return HDF5Source(folder / "*.nc", ["t", "time"], decode=True), np.concatenate(read)


@pytest.mark.parametrize("storage", STORAGE, ids=str)
@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
def test_the_values_are_xarrays(tmp_path, dtype, storage):
    source, expected = months(tmp_path, dtype, **storage)
    ((t, time),) = load(source, 15, True)
    np.testing.assert_array_equal(t, expected[time].astype("f8" if dtype == "int32" else "f4"))


@pytest.mark.parametrize("cache", [None, "host"])
def test_clips_across_files_are_normalized_on_every_backend(tmp_path, way, cache):
    source, expected = months(tmp_path)
    clips = Clips(source, 4, across_segments=True)
    batches = list(load(clips, 5, True, transform=T.Normalize(280, 8), backend=way, cache=cache))
    assert sorted(joined(time for _, time in batches)[:, 0]) == list(range(12))
    for t, time in batches:
        np.testing.assert_allclose(t, (expected[time] - 280) / 8, atol=1e-5)


@pytest.fixture
def warm(monkeypatch):
    monkeypatch.setattr("dali_adapt.storage.readahead._QUIET_CHECKS", 0)


def chains():
    by_level = T.Normalize(np.reshape([275, 285], (2, 1, 1)), np.reshape([3, 5], (2, 1, 1)))
    return {
        "none": None,
        "by level": by_level,
        "cast": T.Cast(torch.float64),
        "crop": [T.RandomCrop((7, 33)), T.RandomHorizontalFlip(), by_level],
        "padded crop": [T.RandomCrop(9, padding=3, fill=1), by_level],
    }


@pytest.mark.parametrize("region", [None, {"t": np.s_[:, 1:, 2:38]}], ids=["whole", "region"])
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("name", [*chains(), "permute", "by position"])
def test_one_pass_gives_the_bits_of_numpy(tmp_path, monkeypatch, warm, name, clips, region):
    months(tmp_path)
    source = HDF5Source(tmp_path / "*.nc", ["t", "time"], decode=True, region=region)
    source = Clips(source, 3, across_segments=True) if clips else source
    shape = source[0][0].shape
    transform = {
        **chains(),
        "permute": [T.Permute(*reversed(range(len(shape)))), T.Normalize(280, 7)],
        "by position": T.Normalize(np.random.default_rng(0).uniform(270, 290, shape), 7),
    }[name]

    def bits():
        with load(source, 16, True, seed=1, transform=transform) as loader:
            return joined(t for t, _ in loader).tobytes()

    passes, run = [], Library.run

    def noting(library, name, size, *arguments):
        if name == "gather_rows" and size > 4000:
            passes.append(isinstance(arguments[-4], np.ndarray))
        run(library, name, size, *arguments)

    monkeypatch.setattr(Library, "run", noting)
    compiled = bits()
    fuses = name != "padded crop" and (name, clips) != ("permute", True)
    assert set(passes) == ({True} if fuses else {True, False})
    monkeypatch.setattr(_Loading, "library", None)
    assert bits() == compiled


@pytest.mark.parametrize("width", [3, 70])
@pytest.mark.parametrize("dtype", ["u1", "i1", ">u2", "<i2", ">i4", "u4", "f4", ">f8", "f2", "i8"])
def test_every_stored_type_has_the_bits_of_numpy(tmp_path, monkeypatch, dtype, width):
    rng = np.random.default_rng(0)
    stored = rng.integers(-100, 100, (4, width)).astype(dtype)
    stored[:, :3] = [7, 8, -0.0]
    packings = [
        {"scale_factor": 0.1, "add_offset": 1e4, "_FillValue": 7, "missing_value": 8},
        {"_FillValue": 7},
        {"scale_factor": np.float32(-3e-3), "_Unsigned": "true"},
        {"missing_value": [7, 8, 9]},
    ]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, packing in enumerate(packings):
            file.create_dataset(f"g{number}/x", data=stored).attrs.update(packing)
    groups = [*(f"g{number}" for number in range(4)), "g[01]", "g*"]
    sources = [HDF5Source(tmp_path / "a.h5", "x", group=one, decode=True) for one in groups]
    compiled = [source[::-1].numpy().tobytes() for source in sources]
    monkeypatch.setattr(_Loading, "library", None)
    assert [source[::-1].numpy().tobytes() for source in sources] == compiled


def test_stacked_variables_and_a_collate_fn(tmp_path):
    _, expected = months(tmp_path)
    source = HDF5Source(tmp_path / "*.nc", [["t", "t"], "t"], decode=True)
    ((stack, alone), *_), *_ = load(source, 2, collate_fn=list)
    np.testing.assert_array_equal(stack[..., 1], expected[0].astype("f4"))
    np.testing.assert_array_equal(alone, expected[0].astype("f4"))


@pytest.mark.parametrize("value", ["n/a", ["1", "x"], 1j], ids=str)
@pytest.mark.parametrize("name", ["scale_factor", "add_offset", "_FillValue", "missing_value"])
def test_packing_attributes_that_are_not_numbers(tmp_path, name, value):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("t", data=np.int16([1, 2])).attrs[name] = value
    with pytest.raises(DataError, match=rf"'/t' of .*a\.nc.*its {name} is .*decode=False"):
        HDF5Source(tmp_path / "a.nc", "t", decode=True)
    assert HDF5Source(tmp_path / "a.nc", "t", decode=False)[:].tolist() == [1, 2]


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "u4"])
def test_the_default_fill_value_is_kept_as_by_xarray_and_called_out(tmp_path, dtype):
    with netcdf4().Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 3)
        file.createDimension("place", 2)
        file.createVariable("t", dtype, ["time", "place"])[:2] = 5
        file.createVariable("whole", dtype, ["time", "place"])[:] = 5
    with pytest.warns(LoaderWarning, match=r"'/t' of .*a\.nc.*nothing was written") as caught:
        t, _ = HDF5Source(path, ["t", "whole"], decode=True)[:]
    assert len(caught) == 1
    np.testing.assert_array_equal(t, require("xarray").load_dataset(path)["t"])
    HDF5Source(path, "t", decode=False)
    with netcdf4().Dataset(path, "a") as file:
        file["t"].missing_value = np.array(
            str(caught[0].message).split("holds ")[1].split(",")[0], dtype
        )
    assert HDF5Source(path, "t", decode=True)[:].isnan().tolist() == [[False] * 2] * 2 + [
        [True] * 2
    ]


def test_times_that_count_from_different_dates_are_called_out(tmp_path):
    xarray, _ = require("xarray"), netcdf4()
    for name, encoding in {"own": {}, "one": {"units": "days since 2000-01-01"}}.items():
        for month in (1, 2):
            days = np.datetime64(f"2000-0{month}-01", "ns") + np.arange(2) * np.timedelta64(1, "D")
            data = xarray.Dataset(coords={"time": days})
            data.to_netcdf(tmp_path / f"{name}{month}.nc", encoding={"time": encoding})
    with pytest.warns(LoaderWarning, match=r"own1\.nc.*2000-01-01.*own2\.nc.*2000-02-01"):
        HDF5Source(tmp_path / "own*.nc", "time")
    assert HDF5Source(tmp_path / "own*.nc", "time", decode=False)[:].tolist() == [0, 1, 0, 1]
    assert HDF5Source(tmp_path / "one*.nc", "time")[:].tolist() == [0, 1, 31, 32]


REGIONS = [
    np.s_[1, 1:8],
    np.s_[:, 2:7, 8:33],
    np.s_[1, ::2],
    np.s_[[1, 0], 3:, -7:],
    np.s_[..., [39, 0, 17]],
]


@pytest.mark.parametrize("storage", STORAGE, ids=str)
@pytest.mark.parametrize("region", REGIONS, ids=str)
def test_clips_of_a_region_are_xarrays(tmp_path, storage, region, warm):
    _, whole = months(tmp_path, **storage)
    source = HDF5Source(tmp_path / "*.nc", ["t", "time"], decode=True, region={"t": region})
    expected = np.array([row[region] for row in whole], "f4")
    clips = pickle.loads(pickle.dumps(Clips(source, 3, across_segments=True)))
    ((t, time),) = load(clips, 13, True)
    np.testing.assert_array_equal(t, expected[time])
    ((t, time),) = load(clips, 13, True, transform=T.Normalize(280, 8))
    np.testing.assert_allclose(t, (expected[time] - 280) / 8, atol=1e-5)


def test_one_region_of_grids_that_differ(tmp_path, warm):
    grids = [np.arange(2 * 12 * width, dtype="i2").reshape(2, 12, width) for width in (20, 31)]
    for number, grid in enumerate(grids):
        with h5py.File(tmp_path / f"{number}.nc", "w") as file:
            file.create_dataset("t", data=grid).attrs["scale_factor"] = 2
    source = HDF5Source(tmp_path / "*.nc", "t", decode=True, region={"t": np.s_[2:, 5:15]})
    (batch,) = load(source, 4, transform=T.Normalize(0, 2))
    np.testing.assert_array_equal(batch, np.concatenate([grid[:, 2:, 5:15] for grid in grids]))
