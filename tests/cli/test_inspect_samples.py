"""The loader that ``inspect`` prints has what the field would call samples for its rows."""

import h5py
import numpy as np
import pytest

from dali_adapt import Clips, Segments, TableSource

from ..helpers import require, write
from ..sources.hdf5.oracle import netcdf4
from .command import inspected, run_its_code


def guessed(capsys, *arguments):
    """The source, its last batch by the fields' names, and the words that were printed."""
    ran = run_its_code(printed := inspected(capsys, *arguments))
    batch = dict(zip(ran["source"].fields, ran["batch"], strict=True))
    return ran["source"], batch, " ".join(printed.split())


def grids(folder, dimensions):
    xarray, _ = require("xarray"), netcdf4()
    sizes = {"time": 4, "level": 40, "lat": 4, "lon": 6}
    for number in range(3):
        values = np.full([sizes[name] for name in dimensions], 280.0 + number)
        variables = {"t2m": (dimensions, values), "land": (("lat", "lon"), np.ones((4, 6), "i1"))}
        data = xarray.Dataset(variables, {"lat": np.arange(4.0)})
        packing = {"dtype": "int16", "scale_factor": 0.5 + number / 2, "add_offset": 280 + number}
        data.to_netcdf(folder / f"{number}.nc", encoding={"t2m": packing | {"_FillValue": -99}})
    return folder / "*.nc"


@pytest.mark.parametrize("order", ["time lat lon", "lat lon time", "level time lat lon"])
def test_weather_comes_by_the_time_step(tmp_path, capsys, order):
    source, batch, said = guessed(capsys, grids(tmp_path, order.split()))
    assert list(batch) == ["t2m"] and batch["t2m"].shape[-2:] == (4, 6)
    assert sorted(batch["t2m"].flatten(1)[:, 0]) == [280] * 4 + [281] * 4 + [282] * 4
    assert "across_segments=True" in said and len(Clips(source, 4, across_segments=True)) == 9


def test_a_file_with_one_map_is_one_sample(tmp_path, capsys):
    _, batch, _ = guessed(capsys, grids(tmp_path, ["lat", "lon"]))
    assert {name: one.shape for name, one in batch.items()} == dict.fromkeys(
        ["t2m", "land"], (3, 4, 6)
    )


def test_episodes_in_groups_come_by_the_step_whatever_else_they_hold(tmp_path, capsys):
    stored = {"mask/train": np.array([b"demo_0"])}
    for number, steps in enumerate([5, 6, 7]):
        episode = {f"obs/camera{n}": np.ones((steps, 3, 4, 4), "u1") for n in range(2)}
        episode |= {f"obs/{name}": np.ones((steps, 3)) for name in "abcdefg"}
        episode |= {"actions": np.ones((steps, 2)), "done": np.ones(steps), "start": np.ones(9)}
        stored |= {f"data/demo_{number}/{name}": values for name, values in episode.items()}
    source, batch, said = guessed(capsys, write(tmp_path / "a.h5", **stored))
    assert batch["actions"].shape == (18, 2) and "obs/camera1" in batch
    assert 'Clips(source, 8, edges="repeat")' in said and len(Segments(source)) == 3


def test_episodes_in_files_join_observations_and_actions(tmp_path, capsys):
    for number, steps in enumerate([5, 6]):
        shapes = {"action": (2,), "observations/qpos": (3,), "observations/images/top": (8, 8, 3)}
        stored = {name: np.ones((steps, *shape), "u1") for name, shape in shapes.items()}
        write(tmp_path / f"episode_{number}.hdf5", **stored)
    _, batch, _ = guessed(capsys, tmp_path / "*.hdf5")
    assert {name: one.shape for name, one in batch.items()} == {
        name: (11, *shape) for name, shape in shapes.items()
    }


def test_an_event_is_a_sample_with_its_attributes_for_labels(tmp_path, capsys):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(1, 5):
            file[f"event_{number}/t"] = file[f"event_{number}/q"] = np.ones(number)
            file[f"event_{number}"].attrs.update(energy=number, detector="same")
    _, batch, _ = guessed(capsys, tmp_path / "a.h5")
    assert set(batch) == {"q", "t", "@energy"}
    assert batch["t"].sum(1).tolist() == batch["@energy"].tolist()


def test_a_table_of_hits_is_told_how_to_make_events(tmp_path, capsys):
    hits = np.array([(7, 0.5), (7, 1.5), (8, 2.5)], [("event_id", "i4"), ("q", "f4")])
    _, _, said = guessed(capsys, write(tmp_path / "a.h5", hits=hits))
    assert "Segments(TableSource(frame, fields, segment_by='event_id'))" in said
    frame = require("pandas").DataFrame(hits)
    assert Segments(TableSource(frame, "q", segment_by="event_id"))[0].tolist() == [0.5, 1.5]


@pytest.mark.parametrize("arguments", [[], ["--group", "data"], ["--group", "data/*"]], ids=str)
@pytest.mark.parametrize("lengths", [[20], [20, 21]], ids=str)
def test_a_dataset_for_each_trace(tmp_path, capsys, lengths, arguments):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(40):
            name = f"data/{'ABC'[number % 3]}.{chr(65 + number % 7)}_{number}_EV"
            file[name] = np.full((lengths[number % len(lengths)], 3), number, "f4")
            file[name].attrs["arrival"] = number
    _, batch, said = guessed(capsys, tmp_path / "a.h5", *arguments)
    assert sorted(batch["@arrival"]) == list(range(40)) and "/data/* (the first of 40)" in said
    assert batch["."][:, 0, 0].tolist() == batch["@arrival"].tolist()


def test_traces_of_two_kinds_are_all_loaded(tmp_path, capsys):
    stored = {f"t{n}_{'NO' if n % 4 else 'EV'}": np.ones((5, 3)) for n in range(40)}
    assert len(guessed(capsys, write(tmp_path / "a.h5", **stored))[0]) == 40


@pytest.mark.parametrize("tests", [40, 35])
def test_datasets_for_testing_stay_out(tmp_path, capsys, tests):
    stored = {f"train_{n}": np.ones((5, 3)) for n in range(40)}
    stored |= {f"test_{n}": np.zeros((5, 3)) for n in range(tests)}
    _, batch, _ = guessed(capsys, write(tmp_path / "a.h5", **stored))
    assert len(batch["."]) == 40 and batch["."].all()


@pytest.mark.parametrize("shape", [(5,), (5, 2)], ids=str)
def test_many_columns_of_one_length_stay_fields(tmp_path, capsys, shape):
    stored = {f"c{n}": np.ones(shape) for n in range(40)} | {"label": np.arange(5)}
    source, batch, _ = guessed(capsys, write(tmp_path / "a.h5", **stored))
    assert len(source) == 5 and "label" in batch


def test_slices_of_k_space_are_samples_though_they_differ(tmp_path, capsys):
    for coils in (2, 3):
        write(tmp_path / f"{coils}.h5", kspace=np.ones((4, coils, 6, 5), "c8"))
    source, batch, _ = guessed(capsys, tmp_path / "*.h5")
    assert len(source) == 8 and len(batch["kspace"]) == 1


def test_a_volume_is_not_told_to_flatten_its_chunks(tmp_path, capsys):
    options = {"chunks": (64, 64, 64), "compression": 1}
    path = write(tmp_path / "a.h5", raw=np.ones((64, 256, 256), "u1"), options=options)
    _, _, said = guessed(capsys, path)
    assert "Patches(source" in said and "gzip is slow" in said and "chunks=(" not in said


def unwritten(path, **shapes):
    with h5py.File(path, "w") as file:
        for name, shape in shapes.items():
            file.create_dataset(name, shape, "u1", chunks=True)
    return path


@pytest.mark.filterwarnings("ignore::dali_adapt.LoaderWarning")
@pytest.mark.parametrize(
    ("files", "shapes"),
    [
        ([{"raw": (2, 40, 200, 200), "label": (40, 200, 200)}], [(2, 40, 64, 64), (40, 64, 64)]),
        ([{"label": (99, 128, 128), "raw": (99, 128, 128)}], [(64,) * 3] * 2),
        ([{"raw": (99, 128, 128), "label": (3, 99, 128, 128)}], [(64,) * 3, (3, 64, 64, 64)]),
        ([{"volumes/raw": (99, 128, 128), "volumes/labels/ids": (99, 128, 128)}], [(64,) * 3] * 2),
        ([{"image": (33, 70, 70)}, {"image": (50, 80, 48)}], [(33, 64, 48)]),
        ([{f"ct{n}": (40 + n, 70, 70 + n) for n in range(3)}], [(40, 64, 64)]),
        ([{"x": (2, 128, 128, 128), "y": (2,)}], [(64, 64, 64), ()]),
    ],
    ids=[
        "one volume",
        "labels as large",
        "larger labels",
        "nested labels",
        "a file each",
        "a dataset each",
        "a row each",
    ],
)
def test_volumes_come_as_patches(tmp_path, capsys, files, shapes):
    for number, stored in enumerate(files):
        unwritten(tmp_path / f"{number}.h5", **stored)
    _, batch, said = guessed(capsys, tmp_path / "*.h5")
    assert "Patches(source" in said and [one.shape[1:] for one in batch.values()] == shapes


@pytest.mark.filterwarnings("ignore::dali_adapt.LoaderWarning")
@pytest.mark.parametrize(
    "stored",
    [{"images": (300, 64, 64)}, {"raw": (300, 64, 64), "y": (300,)}, {"clips": (3, 32, 200, 200)}],
    ids=["images", "labelled", "videos"],
)
def test_stacks_of_images_are_no_volumes(tmp_path, capsys, stored):
    source, _, said = guessed(capsys, unwritten(tmp_path / "a.h5", **stored))
    assert "Patches" not in said and len(source) == next(iter(stored.values()))[0]
