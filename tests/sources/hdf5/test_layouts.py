"""The direct paths against h5py."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dali_adapt import HDF5Source

from ...helpers import assert_same, joined, load, require, write
from ...internals import routes, without_kernels
from .oracle import DIRECT, H5PY, MAPPED, route_if_equal

TYPES = ["?", "u1", "i2", ">u2", "f2", "f4", ">f4", "i8", ">f8", "c8"]


@settings(max_examples=400)
@given(data=st.data())
def test_any_shape_chunking_filter_type_and_selection(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 11), min_size=1, max_size=4).map(tuple))
    axis = data.draw(st.integers(0, len(shape) - 1))
    options = {"dtype": data.draw(st.sampled_from(TYPES))}
    options["fillvalue"] = np.ones((), options["dtype"])
    if data.draw(st.integers(0, 4)):
        options |= {
            "chunks": tuple(data.draw(st.integers(1, size)) for size in shape),
            "compression": data.draw(st.sampled_from([None, "gzip", "lzf"])),
            "shuffle": data.draw(st.booleans()),
            "fletcher32": data.draw(st.booleans()),
        }
    values = np.random.default_rng(0).integers(0, data.draw(st.sampled_from([2, 2000])), shape)
    written = slice(data.draw(st.integers(0, shape[0] - 1)), None)
    path = tmp_path_factory.mktemp("layout") / "a.h5"
    libver, block = data.draw(st.sampled_from([("earliest", 0), ("latest", 0), ("latest", 512)]))
    with h5py.File(path, "w", libver=libver, userblock_size=block) as file:
        dataset = file.create_dataset("x", shape, **options)
        dataset[written] = values[written].astype(dataset.dtype)
        stored = np.moveaxis(dataset[...], axis, 0)
    rows = data.draw(st.lists(st.integers(0, shape[axis] - 1), min_size=1, max_size=20))
    source = HDF5Source(path, "x", axis=axis)
    assert routes(source)[0] != H5PY
    assert_same(source[rows].numpy(), stored[rows])
    with without_kernels():
        assert_same(source[rows].numpy(), stored[rows])
    limit = data.draw(st.sampled_from([1, 3 * stored.nbytes // 4 + 1, "1GB"]))
    assert_same(joined(load(source, 4, sampler=rows, memory_limit=limit)), stored[rows])


VALUES = np.random.default_rng(0).integers(0, 50, (37, 20, 30)).astype("i2")


@pytest.mark.parametrize(
    ("options", "route"),
    [
        ({}, MAPPED),
        ({"chunks": (5, 20, 30)}, MAPPED),
        ({"chunks": (5, 7, 30)}, DIRECT),
        ({"compression": "gzip", "shuffle": True, "fletcher32": True}, DIRECT),
        ({"compression": "lzf"}, DIRECT),
        ({"scaleoffset": 0}, H5PY),
    ],
)
def test_built_in_filters(tmp_path, options, route):
    assert route_if_equal(write(tmp_path / "a.h5", x=VALUES, options=options)) == route


@pytest.mark.parametrize(
    ("plugin", "direct"),
    [
        ("LZ4", True),
        ("Zstd", True),
        ("Blosc", True),
        ("Bitshuffle", True),
        ("Blosc2", False),
        ("BZip2", False),
    ],
)
def test_plugin_filters(tmp_path, plugin, direct):
    options = {"chunks": (5, 20, 16), **getattr(require("hdf5plugin"), plugin)()}
    route = route_if_equal(write(tmp_path / "a.h5", x=VALUES, options=options))
    assert (route == DIRECT) == direct


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8", "c16"])
@pytest.mark.parametrize(
    ("plugin", "settings"),
    [
        *((None, {"compression": one, "shuffle": True, "fletcher32": True}) for one in (1, "lzf")),
        *((name, {}) for name in ("LZ4", "Zstd", "Blosc")),
        *(
            ("Bitshuffle", {"cname": c, "nelems": n})
            for c in ("none", "lz4", "zstd")
            for n in (0, 64)
        ),
    ],
)
def test_the_kernel_decodes_every_chunk_by_itself(tmp_path, monkeypatch, plugin, settings, dtype):
    options = getattr(require("hdf5plugin"), plugin)(**settings) if plugin else settings
    path = write(
        tmp_path / "a.h5", x=VALUES.astype(dtype), options={"chunks": (5, 7, 29), **options}
    )
    assert route_if_equal(path) == DIRECT
    if settings.get("cname") != "none":  # whose chunks at the edges look as if they had no filter
        monkeypatch.delattr("dali_adapt.sources.hdf5.codecs.Decoder.decode")
        assert_same(HDF5Source(path, "x")[:].numpy(), VALUES.astype(dtype))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("options", [{}, {"chunks": (5, 20, 30)}, {"compression": 1}])
def test_a_file_that_can_no_longer_be_mapped_is_still_read(tmp_path, monkeypatch, options, axis):
    source = HDF5Source(write(tmp_path / "a.h5", x=VALUES, options=options), "x", axis=axis)
    load(source).close()
    monkeypatch.setattr("dali_adapt.storage.mapping._MOST_MAPPINGS", 0)
    assert_same(source[[9, 2, 9]].numpy(), np.moveaxis(VALUES, axis, 0)[[9, 2, 9]])


def test_lz4_blocks_that_are_stored_as_they_are(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (3, 250), np.uint8)
    x[:, :100] = 0
    options = {"chunks": (1, 250), **require("hdf5plugin").LZ4(nbytes=100)}
    assert route_if_equal(write(tmp_path / "a.h5", x=x, options=options)) == DIRECT


def test_a_members_name_may_hold_a_slash(tmp_path):
    table = np.array([(1, 2)], [("km", "i4"), ("km/h", "i4")])
    assert HDF5Source(write(tmp_path / "a.h5", t=table), ["t/km/h", "t/km"])[0] == [2, 1]


def test_a_large_checksummed_chunk_of_extreme_bytes(tmp_path):
    options = {"chunks": (1, 3_000_001), "fletcher32": True}
    x = np.array([[255], [0]], "u1").repeat(3_000_001, axis=1)
    assert route_if_equal(write(tmp_path / "a.h5", x=x, options=options)) == DIRECT


@pytest.mark.parametrize("dtype", ["S9", h5py.string_dtype()])
def test_text_is_utf8_or_else_latin1(tmp_path, dtype):
    texts = np.array(["größe".encode(), b"", b" a b ", b"caf\xe9"], dtype)
    source = HDF5Source(write(tmp_path / "a.h5", x=texts), "x")
    assert joined(load(source, 3, sampler=[3, 0, 1, 2])) == ["café", "größe", "", " a b "]


def test_a_cold_file_is_hinted_from_the_order_and_a_small_one_is_swept(tmp_path, monkeypatch):
    from dali_adapt.storage import readahead

    x = np.arange(200 * 20_000, dtype="i4").reshape(200, -1)
    path = write(tmp_path / "a.h5", x=x)
    with h5py.File(path) as file:
        offset = file["x"].id.get_offset()
    hints, reads = [], []
    monkeypatch.setattr(readahead, "_storage_activity", iter(range(10**9)).__next__)
    monkeypatch.setattr("os.posix_fadvise", lambda fd, at, size, _: hints.append((at, size)))
    monkeypatch.setattr("os.preadv", lambda fd, into, at: reads.append(at))
    source = HDF5Source(path, "x")
    assert_same(source[[90, 4, 3]].numpy(), x[[90, 4, 3]])
    assert (hints, reads) == ([(offset + 240_000, 160_000), (offset + 7_200_000, 80_000)], [])
    source[[199, 0]], source[[198, 1]]
    assert reads == list(range(offset, offset + x.nbytes, 1 << 20))
