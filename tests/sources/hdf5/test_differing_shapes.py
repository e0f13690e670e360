"""Rows whose shape differs between segments."""

import h5py
import numpy as np
import pytest
import torch

from dali_adapt import Clips, DataError, HDF5Source
from dali_adapt import transforms as T
from dali_adapt.sources.column import Column

from ...helpers import load, write

SHAPES = [(3, 2, 8, 12), (2, 2, 9, 10), (0, 1), (4, 2, 8, 12)]
STORAGE = [{}, {"dtype": ">f4"}, {"compression": "gzip"}, {"chunks": True, "scaleoffset": 0}]


def scans(folder, axis=0, **options):
    """A source of scans and their numbers, and each row as it was written."""
    rows, rng = [], np.random.default_rng(0)
    for number, shape in enumerate(SHAPES):
        scan = rng.integers(0, 999, shape).astype("f4")
        with h5py.File(folder / f"scan{number}.h5", "w") as file:
            stored = np.moveaxis(scan, 0, axis)
            file.create_dataset("x", data=stored, **(options if scan.size else {}))
            file["y"] = np.arange(len(scan)) + len(rows)
        rows += list(scan)
    return HDF5Source(folder / "scan*.h5", ["x", "y"], axis=axis), rows


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("options", STORAGE, ids=str)
def test_each_row_keeps_its_shape(tmp_path, options, axis):
    source, rows = scans(tmp_path, axis, **options)
    batches = list(load(source, 1, shuffle=True))
    assert sorted(y.item() for _, y in batches) == list(range(9))
    assert all(np.array_equal(x[0], rows[y]) for x, y in batches)
    assert np.array_equal(source[[8, 0, 8]][0], [rows[8], rows[0], rows[8]])


@pytest.mark.parametrize("cache", [None, "host", "disk", "device"])
def test_only_a_batch_has_to_be_alike(tmp_path, cache, on_device):
    source, rows = scans(tmp_path)
    batches = iter(load(source, batch_sampler=[[5, 0], [2, 3], [4, 3]], cache=cache))
    assert np.array_equal(next(batches)[0], [rows[5], rows[0]])
    with pytest.raises(DataError, match=r"'x'.*\(2, 8, 12\) and \(2, 9, 10\).*crop"):
        next(batches)
    assert np.array_equal(next(batches)[0], [rows[4], rows[3]])


@pytest.mark.parametrize("cache", [None, "host"])
def test_a_crop_makes_them_alike(tmp_path, way, cache):
    source, rows = scans(tmp_path)
    transform = [T.CenterCrop((7, 8)), T.Normalize(1, 2)]
    for x, y in load(source, 4, True, transform=transform, backend=way, cache=cache):
        crops = [rows[n][:, 1:8, 1:9] if n in (3, 4) else rows[n][:, :7, 2:10] for n in y]
        assert np.array_equal(x, (np.stack(crops) - 1) / 2)


def test_clips_have_the_shape_of_their_segment(tmp_path):
    source, rows = scans(tmp_path)
    batches = list(load(Clips(source, 2), 1, True))
    assert len(batches) == 6
    assert all(np.array_equal(x[0], [rows[n] for n in y[0]]) for x, y in batches)


def test_members_and_packed_numbers(tmp_path):
    for width in (2, 3):
        table = np.zeros((2, width), [("a", ">i2"), ("b", "f4", 2)])
        table["a"], table["b"] = width, -width
        with h5py.File(tmp_path / f"{width}.h5", "w") as file:
            file["t"], file["p"] = table, np.full((2, width), 10, "i2")
            file["p"].attrs["scale_factor"] = width
    source = HDF5Source(tmp_path / "*.h5", ["t/a", "t/b", "p"], decode=True)
    for row, width in ((1, 2), (2, 3)):
        expected = [[width] * width, [[-width] * 2] * width, [10 * width] * width]
        assert [field.tolist() for field in source[row]] == expected
        assert [field.dtype for field in source[row]] == [torch.int16, *[torch.float32] * 2]


def test_their_size_is_known_without_reading_them(tmp_path):
    path = write(tmp_path / "a.h5", **{f"g{n}/x": np.zeros(n * n % 23) for n in range(40)})
    (column,) = HDF5Source(path, "x", group="*", axis=None)._reader().columns
    assert column.row_bytes == Column.row_bytes.func(column)


def test_complex_slices_are_cropped_and_flipped(tmp_path, way):
    scans = [np.arange(2 * 6 * n).reshape(2, 1, 6, n) * (1 + 2j) for n in (8, 10)]
    paths = [write(tmp_path / f"{n}.h5", k=scan.astype("c8")) for n, scan in enumerate(scans)]
    transform = [T.CenterCrop(6), T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)]
    (batch,) = load(HDF5Source(paths, "k"), 4, transform=transform, backend=way)
    expected = np.concatenate([scans[0][..., 1:7], scans[1][..., 2:8]])[..., ::-1, ::-1]
    assert batch.dtype == torch.complex64 and np.array_equal(batch, expected)
