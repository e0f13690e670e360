"""Numbers whose type differs between segments, or whose byte order is not this machine's."""

import h5py
import numpy as np
import pytest

from dali_adapt import DataError, HDF5Source

from ...internals import Route, routes, without_kernels
from .test_heap import listed


def runs(path, values, as_attributes):
    with h5py.File(path, "w") as file:
        for number, value in enumerate(values):
            group = file.create_group(f"run{number}")
            group["x"] = np.zeros(1)
            (group.attrs if as_attributes else group)["gain"] = value
    name = "@gain" if as_attributes else "gain"
    return HDF5Source(path, ["x", name], group="run*", constants=[name]).read(range(2), [name])[
        name
    ]


@pytest.mark.parametrize("as_attributes", [True, False])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ((1, 1.5), "float64"),
        ((1.5, 1), "float64"),
        ((True, 7), "int64"),
        ((np.int32(2**24 + 1), np.float32(0.5)), "float64"),
        ((np.uint8(200), np.int8(-1)), "int16"),
        ((2**60 + 1, 2.0), "int64"),
        ((np.uint64(2**60 + 1), -1), "int64"),
        ((np.uint64(2**63 + 1), 1), "uint64"),
        (([1, 2], [0.5, 2]), "float64"),
        ((1, 2j), "complex128"),
    ],
    ids=str,
)
def test_values_of_several_types_get_one_that_holds_them(tmp_path, values, dtype, as_attributes):
    got = runs(tmp_path / "a.h5", values, as_attributes)
    assert got.dtype == dtype and got.tolist() == [np.asarray(one).tolist() for one in values]


@pytest.mark.parametrize("as_attributes", [True, False])
@pytest.mark.parametrize(
    "values", [(1.5, 2**60), (2**60 + 1, np.nan), (np.uint64(2**63), -1), (1, "one")], ids=str
)
def test_values_that_no_type_holds_are_refused(tmp_path, values, as_attributes):
    with pytest.raises(DataError, match=r"disagree.*run\d.*run\d"):
        runs(tmp_path / "a.h5", values, as_attributes)


@pytest.mark.parametrize("item", [">i2", ">u8", ">f2", ">f4", ">f8", ">c8"])
def test_big_endian_variable_length_rows_on_every_path(tmp_path, item):
    rows, path = [np.array(row, item) for row in ([1, 2], [3], [4, 5, 6])], tmp_path / "a.h5"
    dtype = h5py.vlen_dtype(np.dtype(item))
    with h5py.File(path, "w") as file:
        plain = file.create_dataset("plain", (3,), dtype)
        gappy = file.create_dataset("gappy", (5,), dtype, chunks=(1,))
        records = file.create_dataset("records", (3,), [("n", "i4"), ("row", dtype)])
        for number, row in enumerate(rows):
            plain[number], gappy[number], records[number] = row, row, (number, row)
        one = np.empty((), dtype)
        one[()] = rows[0]
        file.attrs.create("first", one, dtype=dtype)
    assert path.read_bytes().count(rows[2].tobytes()) >= 3
    for name in ("plain", "gappy", "records/row"):
        source = HDF5Source(path, name)
        assert routes(source) == [Route.HEAP if name == "plain" and item != ">c8" else Route.H5PY]
        assert listed(source.read([0, 1, 2], [name])[name]) == listed(rows)
        with without_kernels():
            assert listed(source.read([2, 0, 2], [name])[name]) == listed(rows[::-2] + rows[2:])
    assert HDF5Source(path, ["plain", "@first"])[0][1].tolist() == [1, 2]
