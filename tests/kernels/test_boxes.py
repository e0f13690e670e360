"""Copies of boxes against NumPy's slices, from memory and from chunks as HDF5 wrote them."""

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dali_adapt import HDF5Source, Patches
from dali_adapt.kernels.boxes import copy_boxes

from ..helpers import assert_same, joined, load
from ..sources.test_patches import grid


@given(st.data())
def test_boxes_of_any_layout(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=2, max_size=4))
    dtype = data.draw(st.sampled_from(["u1", ">i2", "f4", "c16", "?"]))
    options = data.draw(
        st.sampled_from(
            [
                {},
                {"compression": "gzip", "shuffle": True},
                {"compression": "lzf"},
                {"fletcher32": True},
            ]
        )
    )
    chunks = data.draw(st.none() | st.tuples(*(st.integers(1, n) for n in shape)))
    axis = data.draw(st.none() | st.integers(0, len(shape) - 1))
    written = tuple(slice(data.draw(st.sampled_from([n, n, n // 2]))) for n in shape)
    path = tmp_path_factory.mktemp("boxes") / "a.h5"
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", shape, dtype, chunks=chunks, **options)
        x[written] = np.random.default_rng(0).integers(0, 99, shape).astype(dtype)[written]
        rows = x[()][None] if axis is None else np.moveaxis(x[()], axis, 0)
    region = tuple(slice(data.draw(st.integers(0, n // 2)), None) for n in rows.shape[1:])
    rows = rows[(slice(None), *region)]
    size = [data.draw(st.integers(-(-n // 3), n)) for n in rows.shape[1:]]
    patches = Patches(HDF5Source(path, "x", axis=axis, region={"x": region}), size)
    assert_same(patches[:].numpy(), grid(rows, size))
    with load(patches, 50) as loader:
        assert_same(joined(loader), grid(rows, size))


@pytest.mark.parametrize(
    ("start", "target"), [([3, 2], [0, 0]), ([-1, 0], [0, 0]), ([0, 0], [3, 2]), ([0, 0], [0, -1])]
)
def test_bounds_are_checked_before_anything_is_written(start, target):
    starts, targets = np.array([[0, 0], start]), np.array([[0, 0], target])
    with pytest.raises(IndexError, match="refused item 1"):
        copy_boxes(np.ones((4, 4)), starts, np.full((2, 2), 2), targets, out := np.zeros((4, 4)))
    assert not out.any()
