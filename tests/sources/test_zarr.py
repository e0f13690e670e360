"""Zarr arrays and xarray's, through ArraySource."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch

from dali_adapt import ArraySource, Clips, Patches

from ..helpers import assert_same, epoch, load, require
from .test_patches import SIZE, X, grid, places_of

RELEASED_STATE = {
    "version": 1,
    "seed": 1,
    "epoch": 0,
    "deals": [[1, 4]],
    "finished": False,
    "rows": 300,
    "data": "8da2f815ccf5190e",
    "order": "shuffled",
    "sampler_epoch": None,
    "sampler_opening": None,
}
RELEASED_ROWS = [204, 189, 288, 238]


@pytest.fixture
def fetched(monkeypatch):
    """How often each chunk has been asked of its store."""
    storage, counts = require("zarr.storage"), Counter()
    store, name = (
        (storage.DirectoryStore, "__getitem__") if is_zarr_2() else (storage.LocalStore, "get")
    )
    original = getattr(store, name)

    def counting(self, key, *arguments, **options):
        if key[-1].isdigit():  # "x/c/0/1", or "x/0.1" in Zarr 2
            counts[key.removeprefix("x/").removeprefix("c/").replace(".", "/")] += 1
        return original(self, key, *arguments, **options)

    monkeypatch.setattr(store, name, counting)
    return counts


def is_zarr_2():
    """It is the last for Python 3.10."""
    return require("zarr").__version__.startswith("2.")


def as_zarr(folder, values, chunks, **options):
    zarr = require("zarr")
    create = zarr.array if is_zarr_2() else zarr.create_array
    create(store=str(folder / "x.zarr"), data=values, chunks=chunks, **options)
    return zarr.open_array(folder / "x.zarr", mode="r")


def as_xarray(folder, values, chunks):
    xarray = require("xarray")
    data = xarray.Dataset({"x": (list("tzyw")[: values.ndim], values)})
    data.to_zarr(folder / "all.zarr", encoding={"x": {"chunks": chunks}}, consolidated=False)
    return xarray.open_zarr(folder / "all.zarr", chunks=None, consolidated=False)["x"]


@pytest.mark.parametrize("opened", [as_zarr, as_xarray])
def test_the_block_shuffle_decodes_each_chunk_once(tmp_path, fetched, opened):
    values = np.arange(1200 * 256, dtype=np.float32).reshape(1200, 256)
    source = ArraySource([opened(tmp_path, values, (6, 256)), np.arange(1200)])
    fetched.clear()
    loader = load(source, 50, True, memory_limit="1MB", num_workers=1)
    assert "a block shuffle. 200 blocks" in loader.explain()
    x, rows = epoch(loader)
    loader.close()
    assert_same(x, values[rows])
    assert sorted(rows) == list(range(1200)) and len(set(rows[:50] // 6)) > 25
    assert len(fetched) == 200 and fetched.total() <= 200 + 70  # and the next epoch's first window


@pytest.mark.parametrize("opened", [as_zarr, as_xarray])
def test_a_grid_reads_each_chunk_once(tmp_path, fetched, opened):
    patches = Patches(ArraySource(opened(tmp_path, X[:3], (2, 2, 8, 20))), SIZE)
    fetched.clear()
    assert_same(torch.cat(list(load(patches, 16))).numpy(), grid(X[:3], SIZE))
    assert list(fetched.values()) == [1] * (2 * 3 * 3 * 2)
    assert_same(pickle.loads(pickle.dumps(patches))[5].numpy(), grid(X, SIZE)[5])


@pytest.mark.parametrize("opened", [as_zarr, as_xarray])
def test_a_patch_reads_only_the_chunks_under_it(tmp_path, fetched, opened):
    patches = Patches(ArraySource(opened(tmp_path, X[:2], (1, 2, 8, 9))), SIZE)
    for read in lambda: patches[[1]], lambda: next(iter(load(patches, 1, sampler=[1]))):
        fetched.clear()
        assert places_of(read().numpy()) == [[0, 0, 0, 9]]
        assert sorted(fetched.elements()) == ["0/0/0/1", "0/1/0/1"]


def test_a_sharded_array_that_is_one_volume(tmp_path, fetched):
    if is_zarr_2():
        pytest.skip("Shards need Zarr 3.")
    volume = X.reshape(1, 35, 21, 34)
    slices = ArraySource(as_zarr(tmp_path, volume[0], (8, 8, 17), shards=(16, 16, 34)))
    patches = Patches(Clips(slices, len(slices)), (12, 8, 9), per_row=20)
    places = places_of(torch.cat(list(load(patches, 5, True))).numpy(), volume)
    assert len({z for _, z, _, _ in places}) > 5


def test_xarray_decodes_netcdf_under_the_patches(tmp_path):
    xarray = require("xarray")
    values = np.where(X[:2] % 11, X[:2] / 7, np.nan)
    packing = {"dtype": "int16", "scale_factor": 0.1, "_FillValue": -1, "chunksizes": (1, 2, 9, 9)}
    data = xarray.Dataset({"x": (list("tzyw"), values)})
    data.to_netcdf(tmp_path / "a.nc", encoding={"x": {**packing, "zlib": True}})
    with xarray.open_dataset(tmp_path / "a.nc") as data:
        turned = data["x"].isel(y=slice(3, None)).transpose("t", "z", "w", "y")
        got = torch.cat(list(load(Patches(ArraySource(turned), SIZE), 16))).numpy()
        assert_same(got, grid(turned.values, SIZE))


def test_a_loaded_xarray_gets_a_uniform_shuffle(tmp_path):
    source = ArraySource(as_xarray(tmp_path, X, (2, 5, 21, 34)).load())
    assert "a uniform shuffle" in load(source, 2, True, memory_limit="10kB").explain()


@pytest.mark.filterwarnings("ignore:The shuffle mixes only")
def test_a_state_of_the_first_release_keeps_its_uniform_shuffle(tmp_path):
    """It did not see xarray's chunks. The state and the rows are those of that release."""
    values = np.arange(300 * 256, dtype=np.float32).reshape(300, 256)
    source = ArraySource(as_xarray(tmp_path, values, (2, 256)))
    loader = load(source, 4, True, memory_limit="290kB")
    loader.load_state_dict(RELEASED_STATE)
    assert (next(iter(loader))[:, 0] / 256).tolist() == RELEASED_ROWS
    again = load(
        ArraySource(as_xarray(tmp_path / "again", values, (2, 256))), 4, True, memory_limit="290kB"
    )
    assert "a block shuffle" in again.explain()
    again.load_state_dict(loader.state_dict())
    assert "a uniform shuffle" in again.explain()
