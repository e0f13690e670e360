"""HDF5 reads a source that it cannot open as fill values, without a word."""

import contextlib
import resource

import h5py
import numpy as np
import psutil
import pytest

from dali_adapt import DataError, HDF5Source

from ...helpers import assert_same, joined, load, write


def virtual(path, folder, count, axis=0):
    """Source n holds n + 1."""
    shape = (count, 1) if axis == 0 else (1, count)
    layout = h5py.VirtualLayout(shape, "i8")
    for number in range(count):
        write(folder / f"{number}.h5", x=[[number + 1]])
        place = (slice(None),) * axis + (slice(number, number + 1),)
        layout[place] = h5py.VirtualSource(f"{number}.h5", "x", (1, 1))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    return HDF5Source(path, "x"), np.arange(1, count + 1).reshape(shape)


@contextlib.contextmanager
def spare_descriptors(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_more_sources_than_descriptors(tmp_path):
    source, expected = virtual(tmp_path / "all.h5", tmp_path, 300)
    with spare_descriptors(80):
        assert_same(joined(load(source, 150)), expected)


def test_one_row_of_more_sources_than_descriptors_is_refused(tmp_path):
    source, _ = virtual(tmp_path / "all.h5", tmp_path, 300, axis=1)
    with spare_descriptors(80), pytest.raises(DataError, match="ulimit -n"):
        source[0]


def test_a_source_found_through_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "parts").mkdir()
    monkeypatch.chdir(tmp_path / "parts")
    source, expected = virtual(tmp_path / "all.h5", tmp_path / "parts", 2)
    assert_same(joined(load(source)), expected)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match="working folder, which has changed"):
        source[0]


def test_a_source_that_is_open_with_other_locking(tmp_path):
    source, _ = virtual(tmp_path / "all.h5", tmp_path, 2)
    with h5py.File(tmp_path / "0.h5", locking=False), pytest.raises(DataError, match="locking="):
        source[0]
