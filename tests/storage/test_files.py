import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dali_adapt import DataError, HDF5Source
from dali_adapt.storage.files import LocalFile

from ..helpers import assert_same, joined, load, write

DATA = np.random.default_rng(0).bytes(2 << 20)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("files") / "a.bin").write_bytes(DATA)
    return str(path)


@given(st.lists(st.integers(0, len(DATA) + 99)))
def test_ranges_are_the_files_bytes(path, edges):
    starts, stops = np.array(sorted(edges)[: len(edges) // 2 * 2], int).reshape(-1, 2).T
    got = list(map(bytes, LocalFile(path).read_ranges(starts, stops, "it")))
    assert got == [DATA[start:stop] for start, stop in zip(starts, stops, strict=True)]


def test_a_replaced_file_is_neither_read_nor_mapped(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(b"12345")
    file = LocalFile(str(tmp_path / "a"))
    (tmp_path / "b").replace(tmp_path / "a")
    with pytest.raises(DataError, match=r"Cannot read x.*has been replaced"):
        list(file.read_ranges(np.array([0]), np.array([2]), "x"))
    with pytest.raises(DataError, match="has been replaced"):
        file.map("x")


def test_hdf5_chunks_need_nothing_but_byte_ranges(tmp_path, monkeypatch):
    asked = []

    class Ranges(LocalFile):
        def map(self, label):
            raise OSError("no mapping")

        def read_ranges(self, starts, stops, label):
            asked.extend(starts.tolist())
            return super().read_ranges(starts, stops, label)

    monkeypatch.setattr("dali_adapt.sources.hdf5.file.LocalFile", Ranges)
    x = np.arange(60).reshape(20, 3)
    source = HDF5Source(write(tmp_path / "a.h5", x=x, options={"chunks": (4, 3)}), "x")
    assert_same(joined(load(source, 6)), x)
    with h5py.File(tmp_path / "a.h5") as file:
        assert set(asked) == {file["x"].id.get_chunk_info(n).byte_offset for n in range(5)}
