"""Past a limit, the refusal comes before the work. Other limits are tested with their source."""

import h5py
import pytest

from dali_adapt import DataError, HDF5Source, TableSource
from dali_adapt.sources.hdf5 import opening as scan

from ..helpers import load, require


def declared(path, shape):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", shape, "u1")
    return path


def test_a_row_and_a_batch_that_are_too_large(tmp_path):
    with pytest.raises(DataError, match=r"One row .* 17 GiB, and the limit is 16 GiB.*axis="):
        load(HDF5Source(declared(tmp_path / "a.h5", (2, 17 << 30)), "x"))
    source = HDF5Source(declared(tmp_path / "b.h5", (1 << 20, 1 << 30)), "x")
    with pytest.raises(ValueError, match=r"100,000 rows takes 97.66 TiB.*Lower batch_size"):
        load(source, 100_000)
    assert len(load(source, 100_000, sampler=[1])) == 1


def test_a_virtual_datasets_rows_count_and_not_its_sources(tmp_path):
    shape = (20_000, 1024, 1024)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        source = file.create_dataset("stored", shape, "u1", chunks=(1, 1024, 1024), fillvalue=7)
        layout = h5py.VirtualLayout((shape[0], 1, *shape[1:]), "u1")
        layout[:, 0] = h5py.VirtualSource(source)
        file.create_virtual_dataset("x", layout)
    assert (HDF5Source(tmp_path / "a.h5", "x")[5] == 7).all()


def test_too_many_segments_are_refused_before_they_are_scanned(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(4):
            file.create_group(str(number))
    monkeypatch.setattr(scan, "MOST_SEGMENTS", 3)
    with pytest.raises(DataError, match=r"4 matches, and a source takes 3. Narrow"):
        HDF5Source(tmp_path / "a.h5", "x", group="*")


def test_a_csv_file_that_is_too_large_is_not_read(tmp_path, monkeypatch):
    require("pyarrow")
    with open(tmp_path / "a.csv", "wb") as file:
        file.truncate(2_000_000_001)
    monkeypatch.setattr("dali_adapt.sources.table.opening._up_to_the_limit", None)
    with pytest.raises(DataError, match=r"more than 1.863 GiB of text. Split it"):
        TableSource(tmp_path / "a.csv", 0)
