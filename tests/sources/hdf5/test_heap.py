"""Variable-length values from the global heap, against h5py."""

import contextlib

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dali_adapt import DataError, HDF5Source
from dali_adapt import transforms as T

from ...helpers import load, write
from ...internals import Route, kernel_calls, routes, without_kernels
from .oracle import H5PY, as_text, route_if_equal

ITEMS = ["u1", "i2", "i4", "u8", "f2", "f4", "f8", str]
LENGTHS = [0, 1, 3, 8, 100, 700, 5000]


@pytest.fixture(params=[contextlib.nullcontext, without_kernels])
def either_way(request):
    with request.param():
        yield


def some_value(random, item):
    length = random.choice(LENGTHS)
    if item is str:
        return "".join(random.choice(list("a é東"), length))
    return random.integers(0, 250, length).astype(item)


def listed(values):
    if isinstance(values, (bytes, str)):
        return as_text(values) if isinstance(values, bytes) else values
    is_flat = isinstance(values, np.ndarray) and values.dtype != object
    return (values.dtype.name, values.tolist()) if is_flat else list(map(listed, values))


@settings(max_examples=200)
@given(data=st.data())
def test_any_type_shape_chunking_and_order_of_writing(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=2).map(tuple))
    item, axis = data.draw(st.sampled_from(ITEMS)), data.draw(st.integers(0, len(shape) - 1))
    options = {}
    if data.draw(st.booleans()):
        options["chunks"] = tuple(data.draw(st.integers(1, size)) for size in shape)
        options["compression"] = data.draw(st.sampled_from([None, "gzip", "lzf"]))
    libver, block = data.draw(st.sampled_from([("earliest", 0), ("latest", 0), ("latest", 512)]))
    random, path = (
        np.random.default_rng(data.draw(st.integers(0, 99))),
        tmp_path_factory.mktemp("h"),
    )
    places = list(np.ndindex(shape))
    # Values that are written again leave holes, and those of another dataset lie between.
    written = places + data.draw(st.lists(st.sampled_from(places), max_size=9))
    with h5py.File(path / "a.h5", "w", libver=libver, userblock_size=block) as file:
        x, other = (file.create_dataset(n, shape, h5py.vlen_dtype(item), **options) for n in "xo")
        for place in random.permutation(written).tolist():
            for dataset in (x, other):
                one = np.empty((1,) * len(shape), x.dtype)
                one.flat[0] = some_value(random, item)
                dataset.write_direct(one, None, tuple(slice(n, n + 1) for n in place))
    with h5py.File(path / "a.h5") as file:
        stored = np.moveaxis(file["x"][...], axis, 0)
    source = HDF5Source(path / "a.h5", "x", axis=axis)
    if options.get("compression") is None:
        assert routes(source) == [Route.HEAP]
    for _ in range(3):
        rows = data.draw(st.lists(st.integers(0, shape[axis] - 1), min_size=1, max_size=9))
        with kernel_calls() as calls:
            assert listed(source.read(rows, ["x"])["x"]) == listed(stored[rows])
        assert ("locate_objects" in calls) == (routes(source) == [Route.HEAP])
    with without_kernels():
        assert listed(source.read(rows, ["x"])["x"]) == listed(stored[rows])


def tokens(path, count=300, **options):
    rows = [np.arange(n, n + 1 + n % 50, dtype="i4") for n in range(count)]
    with h5py.File(path, "w") as file:
        file.create_dataset("x", count, h5py.vlen_dtype("i4"), **options)[...] = np.array(rows, "O")
    return rows


@pytest.mark.parametrize("options", [{}, {"chunks": (64,)}, {"chunks": (64,), "compression": 1}])
@pytest.mark.parametrize("limit", ["60kB", "1GB"])
@pytest.mark.filterwarnings("ignore:The shuffle mixes")
def test_an_epoch_needs_no_h5py(tmp_path, monkeypatch, options, limit):
    rows = tokens(tmp_path / "a.h5", **options)
    source = HDF5Source(tmp_path / "a.h5", "x")
    monkeypatch.delattr(h5py.Dataset, "__getitem__")
    pad = T.Pad(return_lengths=True)
    with load(source, 7, True, transform=pad, memory_limit=limit) as loader:
        got = [row[:n].tolist() for x, lengths in loader for row, n in zip(x, lengths, strict=True)]
    assert sorted(got) == [row.tolist() for row in rows] and "the heap" in loader.explain()


def test_values_that_were_never_written_are_empty(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", 5, h5py.string_dtype())[2] = "two"
        file.create_dataset("y", 5, h5py.string_dtype(), chunks=(2,))[2] = "two"
    assert route_if_equal(tmp_path / "a.h5") == Route.HEAP
    assert route_if_equal(tmp_path / "a.h5", "y") == H5PY


def test_short_addresses_and_members_of_records_go_through_h5py(tmp_path):
    creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    creation.set_sizes(4, 4)
    with h5py.File(h5py.h5f.create(bytes(tmp_path / "a.h5"), fcpl=creation)) as file:
        file["x"] = ["one", "two"]
    assert route_if_equal(tmp_path / "a.h5") == H5PY
    records = np.array([("one", 1)], [("name", h5py.string_dtype()), ("n", "i4")])
    source = HDF5Source(write(tmp_path / "b.h5", t=records), "t/name")
    assert routes(source) == [H5PY] and source[0] == "one"


def test_text_with_a_zero_in_it_is_as_h5py_gives_it(tmp_path):
    path = write(tmp_path / "a.h5", x=["before", "cut here", "after"])
    path.write_bytes(path.read_bytes().replace(b"cut here", b"cut\0here"))
    assert route_if_equal(path) == Route.HEAP


@pytest.mark.parametrize(
    ("at", "damage"),
    [
        (0, b"\x07\0\0\0"),  # the length
        (0, b"\xff\xff\xff\xff"),
        (4, b"\x08" + bytes(7)),  # the collection
        (4, b"\xff" * 7 + b"\x7f"),
        (4, b"\xff" * 8),
        (12, b"\xff\xff\0\0"),  # the index
        (12, bytes(4)),
    ],
)
def test_a_damaged_reference_names_its_row_and_spares_the_others(either_way, tmp_path, at, damage):
    rows = tokens(path := tmp_path / "a.h5")
    with h5py.File(path) as file:
        start = file["x"].id.get_offset() + 16 * 123 + at
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(damage)
    batches = iter(load(HDF5Source(path, "x"), 1, sampler=[122, 123, 124]))
    assert next(batches).tolist() == [rows[122].tolist()]
    with pytest.raises(DataError, match=r"row 123 of dataset '/x' of .*a\.h5.*heap.*Subset"):
        next(batches)
    assert next(batches).tolist() == [rows[124].tolist()]


@pytest.mark.parametrize(
    ("at", "damage"), [(0, b"X"), (8, b"\xff" * 7), (8, bytes(8)), (24, b"\xff" * 8)]
)
def test_a_damaged_collection_is_refused(either_way, tmp_path, at, damage):
    tokens(path := tmp_path / "a.h5", 20)
    data = bytearray(path.read_bytes())
    start = data.index(b"GCOL") + at
    data[start : start + len(damage)] = damage
    path.write_bytes(data)
    with pytest.raises(DataError, match="row 3 of"):
        HDF5Source(path, "x")[3]
