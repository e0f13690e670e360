"""``region=`` against NumPy's indexing of what was written."""

import pickle

import h5py
import numpy as np
import pytest

from dali_adapt import DataError, HDF5Source

from ...helpers import assert_same, epoch, load, require, write
from ..volumes import LAYOUTS, damage_chunks_outside, kernels, stored_as  # noqa: F401

X = np.random.default_rng(0).integers(-999, 999, (13, 5, 21, 34)).astype(np.int16)
ROWS = [12, 0, 3, 4, 5, 3, 9]
REGIONS = [
    np.s_[1:4, 3:17, 8:30],
    np.s_[2],
    np.s_[..., 33],
    np.s_[-1, -3, -5],
    np.s_[:, [20, 0, 1, 1, -2], 4:9],
    np.s_[::2, 20:2:-3, 1::11],
    np.s_[..., np.arange(34) % 13 < 2],
    np.s_[...],
]


def indexed(values, region):
    """Each axis by itself, as in h5py."""
    region = list(region) if isinstance(region, tuple) else [region]
    if dots := [at for at, one in enumerate(region) if one is Ellipsis]:
        region[dots[0] : dots[0] + 1] = [slice(None)] * (values.ndim - len(region))
    for axis, index in reversed(list(enumerate(region, 1))):
        values = values[(*[slice(None)] * axis, index)]
    return values


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_region_equals_numpys(tmp_path, layout, kernels):  # noqa: F811
    path, options = stored_as(layout, tmp_path, X)
    for region in REGIONS:
        source = HDF5Source(path, "x", region={"x": region}, **options)
        assert_same(source[ROWS].numpy(), indexed(X, region)[ROWS])
        assert_same(source[:].numpy(), indexed(X, region))


@pytest.mark.parametrize("layout", ["gzip", "through h5py"])
def test_chunks_beside_the_region_are_not_read(tmp_path, layout):
    path, _ = stored_as(layout, tmp_path, X)
    wanted = np.zeros(X.shape, bool)
    wanted[:, 1, 8:12, [2, 33]] = True
    assert damage_chunks_outside(path, wanted) > 100
    source = HDF5Source(path, ["x", "#row"], region={"x": np.s_[1, 8:12, [33, 2]]})
    x, rows = epoch(load(pickle.loads(pickle.dumps(source)), 4, shuffle=True))
    assert_same(x, X[rows][:, 1, 8:12][..., [33, 2]])
    with pytest.raises(DataError, match="damaged"):
        HDF5Source(path, "x")[0]


@pytest.mark.parametrize("zlib", [False, True])
def test_a_region_is_decoded_as_xarray_does(tmp_path, zlib):
    xarray = require("xarray")
    values = np.random.default_rng(1).normal(280, 9, (2, 6, 12, 20))
    values[:, :, 5, 7] = np.nan
    for number, scale in enumerate([0.01, 0.02]):
        packing = {"dtype": "int16", "scale_factor": scale, "add_offset": 270, "_FillValue": -1}
        data = xarray.Dataset({"t2m": (("time", "y", "x"), values[number])})
        data.to_netcdf(tmp_path / f"{number}.nc", encoding={"t2m": {**packing, "zlib": zlib}})
    expected = [xarray.load_dataset(tmp_path / f"{n}.nc").t2m[:, 4:9, [7, 3]] for n in (0, 1)]
    region = {"air": np.s_[4:9, [7, 3]]}
    source = HDF5Source(tmp_path / "*.nc", {"air": "t2m"}, decode=True, region=region)
    assert_same(source[:]["air"].numpy(), np.concatenate(expected).astype(np.float32))


def test_members_attributes_constants_and_text(tmp_path):
    table = np.zeros((6, 4), [("a", "f4", (3,)), ("b", "i8")])
    table["a"], table["b"] = np.arange(72).reshape(6, 4, 3), np.arange(24).reshape(6, 4)
    words = np.array([[f"{row}{n}" for n in "abc"] for row in range(6)], object)
    path = write(tmp_path / "a.h5", t=table, grid=X[0], words=words)
    with h5py.File(path, "a") as file:
        file.attrs["levels"] = [5, 6, 7]
        file.create_dataset("typed", (6,), "(4,)i8")[...] = table["b"]
    region = {
        "t/a": np.s_[1:3, [2, 0]],
        "@levels": np.s_[1:],
        "grid": np.s_[0, :2],
        "words": 2,
        "typed": np.s_[1:3],
    }
    source = HDF5Source(path, ["t/b", *region], constants=["grid"], region=region)
    b, a, levels, grid, last_words, typed = source[[4, 1]]
    assert_same(a.numpy(), table["a"][[4, 1], 1:3][..., [2, 0]])
    assert_same(b.numpy(), table["b"][[4, 1]])
    assert_same(grid.numpy(), [X[0, 0, :2]] * 2)
    assert (levels.tolist(), last_words) == ([[6, 7]] * 2, ["4c", "1c"])
    assert typed.tolist() == [[17, 18], [5, 6]]


def test_a_region_makes_rows_of_differing_shapes_alike(tmp_path):
    write(tmp_path / "0.h5", x=X[:2])
    write(tmp_path / "1.h5", x=np.empty(0))
    write(tmp_path / "2.h5", x=X[2:5, :, :9])
    source = HDF5Source(tmp_path / "*.h5", "x", region={"x": np.s_[:, 2:9]})
    assert_same(source[:].numpy(), X[:5, :, 2:9])


@pytest.mark.parametrize(
    ("region", "error", "words"),
    [
        ({"x": np.s_[:, :22]}, DataError, r"'/x' of .*a.h5.*\(5, 21, 34\).*axis 1 .* to 22"),
        ({"x": np.s_[[1, 5]]}, DataError, "index 5"),
        ({"x": np.s_[0, 0, 0, 0]}, DataError, "4 axes"),
        ({"x": np.s_[3:3]}, DataError, "takes nothing"),
        ({"x": [True, False]}, DataError, "the mask has 2"),
        ({"#row": 0}, DataError, "'#row'"),
        ({"x": np.s_[[1], [2]]}, ValueError, "lists for several axes"),
        ({"x": np.s_[0.5:2]}, TypeError, "not names or coordinates"),
        ({"z": 0}, ValueError, "not among the fields"),
        (np.s_[1:2], TypeError, "must be a dict"),
    ],
)
def test_a_bad_region_is_refused(tmp_path, region, error, words):
    with pytest.raises(error, match=words):
        HDF5Source(write(tmp_path / "a.h5", x=X), ["x", "#row"], region=region)


def test_a_dataset_that_is_read_twice_has_one_region(tmp_path):
    with pytest.raises(ValueError, match=r"'x' is read twice.*StackDataset"):
        HDF5Source(write(tmp_path / "a.h5", x=X), {"part": "x", "all": "x"}, region={"part": 0})
