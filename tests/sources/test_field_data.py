"""Data that people have reported trouble with, each rebuilt in its smallest form."""

import h5py
import numpy as np
import pytest
import torch

from dali_adapt import Clips, HDF5Source, LoaderWarning, Patches

from ..helpers import epoch, load, write


def test_one_temperature_in_files_that_are_packed_differently(tmp_path):
    for month, (scale, offset) in enumerate([(0.001, 270.0), (0.002, 290.0)]):
        with h5py.File(tmp_path / f"{month}.nc", "w") as file:
            file["t2m"] = np.int16([[round((280 - offset) / scale), -32767]])
            file["t2m"].attrs.update(scale_factor=[scale], add_offset=[offset], _FillValue=-32767)
    with pytest.warns(LoaderWarning, match=r"scale_factor.*decode=True"):
        assert HDF5Source(tmp_path / "*.nc", "t2m")[:][:, 0].tolist() == [10000, -5000]
    (kelvin,) = load(HDF5Source(tmp_path / "*.nc", "t2m", decode=True), 2)
    np.testing.assert_allclose(kelvin, [[280, np.nan]] * 2)


def test_complex_mri_slices_that_differ_in_coils_and_width(tmp_path):
    shapes = [(3, 4, 16, 12), (2, 4, 16, 10), (2, 6, 16, 12)]
    for number, shape in enumerate(shapes):
        with h5py.File(tmp_path / f"scan{number}.h5", "w") as file:
            file["kspace"], file.attrs["max"] = np.full(shape, number + 1j, "c8"), number
    batches = list(load(HDF5Source(tmp_path / "scan*.h5", ["kspace", "@max"]), 1, True))
    assert sorted(number.item() for _, number in batches) == [0, 0, 0, 1, 1, 2, 2]
    for kspace, number in batches:
        assert kspace.shape[1:] == shapes[number.item()][1:] and (kspace == number + 1j).all()


def test_predictions_find_their_rows_across_ranks_that_pad(tmp_path):
    source = HDF5Source(write(tmp_path / "a.h5", x=np.arange(11.0) * 3), ["x", "#row"])
    predictions = torch.full((11,), torch.nan, dtype=torch.float64)
    for rank in range(2):
        for x, rows in load(source, 4, True, shard=(rank, 2)):
            predictions[rows] = x / 3
    assert predictions.tolist() == list(range(11))


def test_listed_demos_give_a_window_at_every_step_that_knows_its_demo(tmp_path):
    actions = {f"data/demo_{n}/actions": 100 * n + np.arange(n + 1) for n in range(4)}
    path = write(tmp_path / "a.h5", **actions, **{"mask/train": [b"demo_3", b"demo_0"]})
    with h5py.File(path) as file:
        groups = [f"data/{name}" for name in file["mask/train"].asstr()]
    steps = HDF5Source(path, ["actions", "#segment"], group=groups)
    windows, demos = epoch(load(Clips(steps, {0: [-1, 0, 1], 1: 0}, edges="repeat"), 2))
    assert [steps.segment_names[demo][1] for demo in demos] == [
        *["/data/demo_3"] * 4,
        "/data/demo_0",
    ]
    expected = [[300, 300, 301], [300, 301, 302], [301, 302, 303], [302, 303, 303], [0, 0, 0]]
    assert windows.tolist() == expected


def test_windows_of_traces_that_differ_in_length_keep_their_attribute(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, length in enumerate([8, 4, 12]):
            file[f"data/t{number}"] = np.tile(100 * number + np.arange(length), (3, 1))
            file[f"data/t{number}"].attrs["p"] = number
    traces = HDF5Source(tmp_path / "a.h5", [".", "@p"], group="data/*", axis=None)
    waves, picks = epoch(load(Patches(traces, (4,)), 4))
    assert waves.shape == (6, 3, 4) and picks.tolist() == [0, 0, 1, 2, 2, 2]
    assert waves[:, 2, 0].tolist() == [0, 4, 100, 200, 204, 208]


def test_windows_of_time_within_each_trajectory(tmp_path):
    field = np.arange(2 * 5 * 6.0).reshape(2, 5, 6)
    source = HDF5Source(write(tmp_path / "a.h5", tensor=field), "tensor")
    (windows,) = load(Patches(source, (3, None), step=(1, None)), 6)
    assert windows.tolist() == [run[at : at + 3].tolist() for run in field for at in range(3)]
