"""The fields "#row" and "#segment", and a source's ``fields`` and ``segment_names``."""

import decimal
import pickle

import h5py
import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

from dali_adapt import ArraySource, Clips, DataError, HDF5Source, Source, TableSource

from ..helpers import assert_same, epoch, load, require, write

LENGTHS = [700, 0, 500, 848]
ROWS = np.arange(sum(LENGTHS))
SEGMENTS = np.repeat(np.arange(4), LENGTHS)
FIELDS = ["x", "#row", "#segment"]


@pytest.fixture
def path(tmp_path):
    """Row i holds i, 64 times."""
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(4):
            x = np.repeat(ROWS[number == SEGMENTS, None], 64, axis=1)
            options = {"chunks": (4, 64), "compression": "gzip"} if len(x) else {}
            file.create_dataset(f"g{number}/x", data=x, **options)
    return tmp_path / "a.h5"


@pytest.mark.parametrize(
    "options", [{}, {"cache": "host"}, {"cache": "disk"}, {"memory_limit": "512KiB"}]
)
def test_numbers_stay_with_their_rows(path, options):
    source = HDF5Source(path, FIELDS, group="g*")
    chosen = ROWS[::-1][:2000]
    for dataset, rows in [
        (source, ROWS),
        (Subset(source, chosen), chosen),
        (ConcatDataset([source, Subset(source, [5])]), [*ROWS, 5]),
    ]:
        x, row, segment = epoch(load(dataset, 50, shuffle=True, **options))
        assert_same(row, x[:, 0])
        assert_same(segment, SEGMENTS[row])
        assert sorted(row) == sorted(rows)


@pytest.mark.parametrize("cache", [None, "host"])
def test_clips_show_their_rows(path, cache):
    clips = Clips(HDF5Source(path, FIELDS, group="g*"), 3, step=2)
    x, row, segment = epoch(load(clips, 50, shuffle=True, cache=cache))
    assert_same(row, x[..., 0])
    assert_same(segment, SEGMENTS[row])
    once = Clips(HDF5Source(path, FIELDS, group="g*", constants="#segment"), 3)
    assert once[len(once) - 1][2].tolist() == 3


def test_fields_and_names_of_hdf5(path):
    source = HDF5Source(path, {"a": "x", "at": ["#segment", "#row"]}, group="g*")
    names = [(str(path), f"/g{number}") for number in range(4)]
    for one in (source, pickle.loads(pickle.dumps(source)), Clips(source, 2)):
        assert one.fields == {"a": "x", "at": ["#segment", "#row"]}
        assert one.segment_names == names
    assert source[700]["at"].tolist() == [2, 700]
    assert_same(source.column("#segment").numpy(), SEGMENTS)
    mixed = Clips(ConcatDataset([Subset(source, [700, 701, 0, 1]), source]), 2)
    assert mixed.segment_names == [names[2], names[0], *names]
    assert HDF5Source(path, "#row", group="g*", axis=None)[:].tolist() == [0, 1, 2, 3]
    assert ArraySource([ROWS]).segment_names == [None]


def test_a_subclass_keeps_attributes_of_these_names():
    class Mine(Source):
        def __init__(self):
            super().__init__("n")
            self.fields, self.segment_names = "mine", ["only"]

        def __len__(self):
            return 3

        def read(self, rows, names):
            return {"n": rows}

    assert Mine().fields == "mine"
    assert Clips(Mine(), 2).segment_names == ["only"]


def test_hdf5_that_stores_such_a_field(tmp_path):
    stored = write(tmp_path / "a.h5", **{"x": [1, 2], "#row": [7.0, 8.0]})
    plain = write(tmp_path / "b.h5", x=[3])
    assert HDF5Source(stored, ["#row", "#segment"])[1] == [8.0, 0]
    for paths in ([stored, plain], [plain, stored]):
        with pytest.raises(DataError, match=r"a\.h5' stores a field '#row', but .*b\.h5"):
            HDF5Source(paths, ["x", "#row"])
    with pytest.raises(ValueError, match="how many rows"):
        HDF5Source(plain, "#row")
    with pytest.raises(ValueError, match="differs from row to row"):
        HDF5Source(plain, ["x", "#row"], constants="#row")


@pytest.mark.parametrize("kind", ["csv", "parquet", "frame"])
@pytest.mark.parametrize("users", [[7, 7, 3, 7], ["b", "b", "007", "b"]])
def test_tables(tmp_path, kind, users):
    def saved(columns):
        frame = require("pandas").DataFrame(columns)
        if kind != "frame":
            getattr(frame, f"to_{kind}")(tmp_path / f"a.{kind}", index=False)
        return frame if kind == "frame" else tmp_path / f"a.{kind}"

    table = saved({"x": [0.5, 1.5, 2.5, 3.5], "user": users})
    source = TableSource(table, [["x", "#row"], "#segment"], segment_by="user")
    for one in (source, pickle.loads(pickle.dumps(source))):
        stack, segment = epoch(load(one, 3))
        assert stack.tolist() == [[0.5, 0], [1.5, 1], [2.5, 2], [3.5, 3]]
        assert_same(segment, [0, 0, 1, 2])
        assert one.segment_names == users[1:]
    assert TableSource(table, ["x", "#row"]).segment_names == [None]
    stored = saved({"#row": [9, 8], "x": [1, 2]})
    assert TableSource(stored, ["#row", "#segment", "x"])[1] == [8, 0, 2]


def test_names_of_times_and_decimals():
    pa = require("pyarrow")
    prices = [decimal.Decimal("1.10"), None]
    times = pa.array([2000, 5000], pa.timestamp("ns"))
    table = pa.table({"x": [1, 2], "price": prices, "time": times})
    assert TableSource(table, "x", segment_by="price").segment_names == prices
    assert TableSource(table, "x", segment_by="time").segment_names == [2, 5]
