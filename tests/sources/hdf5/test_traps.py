"""Ways in which a reader that bypasses libhdf5 returns wrong data."""

import ctypes
import os
import subprocess
import sys
import time
import zlib

import h5py
import numpy as np
import pytest

from dali_adapt import DataError, HDF5Source, LoaderWarning

from ...helpers import assert_same, ids, joined, load, run_python, write
from ...internals import routes
from .oracle import DIRECT, H5PY, MAPPED, route_if_equal

X = np.arange(1, 71, dtype="i4").reshape(10, 7)
GZIP = {"chunks": (4, 3), "compression": "gzip"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def create(path, shape, stored_type, configure=None, values=None):
    """A dataset that h5py's high-level API cannot make."""
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    if configure:
        configure(creation)
    with h5py.File(path, "w", libver="latest") as file:
        space = h5py.h5s.create_simple(shape)
        dataset = h5py.h5d.create(file.id, b"x", stored_type, space, creation)
        if values is not None:
            h5py.Dataset(dataset)[...] = values
    return path


def test_wrong_chunk_coordinates_with_an_unlimited_second_axis(path):
    options = {"chunks": (2, 2), "maxshape": (4, None)}
    write(path, x=X[:4, :4], options=options, file_options={"libver": "latest"})
    assert route_if_equal(path) == H5PY


@pytest.mark.parametrize(("options", "route"), [({}, MAPPED), (GZIP, DIRECT)])
def test_a_user_block(path, options, route):
    write(path, x=X, options=options, file_options={"userblock_size": 512})
    assert route_if_equal(path) == route


def test_unwritten_and_compact_data_have_no_true_offset(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("x", (5, 2), "i4", fillvalue=7)
    assert route_if_equal(path) == H5PY
    create(path, X.shape, h5py.h5t.STD_I32LE, lambda c: c.set_layout(h5py.h5d.COMPACT), X)
    assert route_if_equal(path) == H5PY


@pytest.mark.parametrize(("fill_time", "filled"), [("ifset", 7), ("never", 0)])
@pytest.mark.parametrize("chunks", [(2, 7), (2, 3)])
def test_unallocated_chunks(path, fill_time, filled, chunks):
    with h5py.File(path, "w") as file:
        options = {"chunks": chunks, "fillvalue": 7, "fill_time": fill_time}
        file.create_dataset("x", X.shape, "i4", **options)[6:8] = X[6:8]
    assert route_if_equal(path) == DIRECT
    assert HDF5Source(path, "x")[0][0] == filled


def test_a_filter_that_was_skipped_for_one_chunk(path):
    noise = np.random.default_rng(0).integers(0, 2**31, (8, 64), "i4")
    noise[4:] = 0
    write(path, x=noise, options={"chunks": (4, 64), "compression": "lzf", "shuffle": True})
    with h5py.File(path) as file:
        assert [file["x"].id.get_chunk_info(n).filter_mask for n in (0, 1)] == [2, 0]
    assert route_if_equal(path) == DIRECT


@pytest.mark.parametrize("compressed", [False, True])
def test_edge_chunks_stored_raw_without_a_mask(path, compressed):
    set_options = ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts

    def configure(creation):
        creation.set_chunk((4, 3))
        creation.set_shuffle()
        if compressed:
            creation.set_deflate(4)
        assert set_options(ctypes.c_int64(creation.id), 2) == 0

    assert route_if_equal(create(path, X.shape, h5py.h5t.STD_I32LE, configure, X)) == DIRECT


def test_filters_in_an_unusual_order_leave_bytes_unshuffled(path):
    def configure(creation):
        creation.set_chunk((3, 7))
        creation.set_fletcher32()
        creation.set_shuffle()
        creation.set_deflate(1)

    assert route_if_equal(create(path, X.shape, h5py.h5t.IEEE_F64LE, configure, X)) == DIRECT


def test_a_filter_that_compression_does_not_show(path):
    assert (
        route_if_equal(write(path, x=X, options={"scaleoffset": 0}), because="(filters scaleoffset")
        == H5PY
    )


def test_shuffle_takes_a_compounds_whole_padded_record(path):
    table = np.zeros(9, np.dtype([("a", "u1"), ("b", ">f8"), ("c", "i2", 3)], align=True))
    table["b"], table["c"] = np.arange(9), X[:9, :3]
    write(path, t=table, options={"shuffle": True, "chunks": (4,)})
    source = HDF5Source(path, ["t/b", "t/c"])
    assert routes(source) == [DIRECT]
    assert_same(source.column("t/b").numpy(), table["b"])
    assert_same(source.column("t/c").numpy(), table["c"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"fletcher32": True}, "checksum"), ({"compression": "gzip"}, "damaged"),
     ({"fletcher32": True, "maxshape": (10, None)}, "damaged")],
)  # fmt: skip
def test_a_damaged_chunk_fails_only_its_own_batches(path, options, cause):
    write(path, x=X, options={"chunks": (2, 7), **options})
    with h5py.File(path) as file:
        address = file["x"].id.get_chunk_info(2).byte_offset
    data = bytearray(path.read_bytes())
    data[address + 9] ^= 0x55
    path.write_bytes(data)
    batches = iter(load(HDF5Source(path, "x"), 2))
    assert_same(joined([next(batches), next(batches)]), X[:4])
    with pytest.raises(DataError, match=f"rows 4 to 5 of dataset '/x' of .*data.h5.*{cause}"):
        next(batches)
    assert_same(joined(batches), X[6:])


@pytest.mark.parametrize("size", [12, 10_000])
def test_a_chunk_that_inflates_to_another_size(path, size):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", (4, 3), "i4", **GZIP)
        dataset.id.write_direct_chunk((0, 0), zlib.compress(bytes(size)))
    with pytest.raises(DataError, match="damaged"):
        HDF5Source(path, "x")[0]


def test_external_storage_and_its_short_file(path, tmp_path):
    write(path, x=X, options={"external": [(tmp_path / "raw", 0, X.nbytes)]})
    assert route_if_equal(path, because="(external storage)") == H5PY
    made_before = HDF5Source(path, "x")
    os.truncate(tmp_path / "raw", 100)
    with pytest.raises(DataError, match=r"raw.*cut short"):
        HDF5Source(path, "x")
    with pytest.raises(DataError, match=r"raw.*shrunk"):
        made_before[9]


def test_an_external_link_is_read_from_its_own_file(path, tmp_path):
    write(tmp_path / "other.h5", x=X)
    with h5py.File(path, "w") as file:
        file["decoy"], file["x"] = -X, h5py.ExternalLink("other.h5", "x")
    assert route_if_equal(path) == MAPPED
    (tmp_path / "other.h5").unlink()
    with pytest.raises(DataError, match=r"links to 'x' in 'other\.h5'"):
        HDF5Source(path, "x")


def test_a_virtual_dataset_never_fills_in_for_a_missing_source(path, tmp_path):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    for part in (0, 1):
        write(tmp_path / f"{part}.h5", x=X[5 * part : 5 * part + 5], options=GZIP)
        layout[5 * part : 5 * part + 5] = h5py.VirtualSource(f"{part}.h5", "x", (5, 7))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    assert route_if_equal(path, because="(virtual dataset)") == H5PY
    made_before = HDF5Source(path, "x")
    (tmp_path / "1.h5").unlink()
    with pytest.raises(DataError, match=r"'/x' of .*'1.h5', which is missing"):
        HDF5Source(path, "x")
    with pytest.raises(DataError, match=r"1.h5' has been removed"):
        list(load(made_before, 5))


def test_other_drivers(path):
    with h5py.File(write(path, x=X)) as file, pytest.raises(TypeError, match="filename"):
        HDF5Source(file, "x")
    code = """
        import sys
        from dali_adapt import DaliLoader, HDF5Source
        source = HDF5Source(sys.argv[1], "x")
        print(source[9].tolist(), DaliLoader(source).explain())
    """
    printed = run_python(code, path, HDF5_DRIVER="stdio")
    assert str(X[9].tolist()) in printed and "another file driver" in printed


def twelve_bits():
    stored = h5py.h5t.STD_I16LE.copy()
    stored.set_precision(12)
    return stored, np.array([-1, 5, -2048], "i2")


def bit_offset():
    stored = h5py.h5t.STD_U16LE.copy()
    stored.set_precision(8)
    stored.set_offset(4)
    return stored, np.array([1, 2, 255], "u2")


def bfloat16():
    stored = h5py.h5t.IEEE_F32LE.copy()
    stored.set_fields(15, 7, 8, 0, 7)
    stored.set_precision(16)
    stored.set_size(2)
    return stored, np.array([1.5, -2, 0], "f4")


def wide_bool():
    stored = h5py.h5t.enum_create(h5py.h5t.STD_I32LE)
    stored.enum_insert(b"FALSE", 0)
    stored.enum_insert(b"TRUE", 1)
    return stored, np.array([True, False, True])


def space_padded():
    stored = h5py.h5t.FORTRAN_S1.copy()
    stored.set_size(5)
    return stored, np.array([b"ab", b"", b"abcde"])


@pytest.mark.parametrize("make", [twelve_bits, bit_offset, bfloat16, wide_bool, space_padded])
def test_a_stored_type_that_is_not_the_dtype(path, make):
    stored, values = make()
    assert (
        route_if_equal(create(path, (3,), stored, None, values), because="needs converting") == H5PY
    )


@pytest.mark.parametrize("dtype", [">i4", "f2", "?", "c16", "f8", ("i2", (3,))])
def test_unaligned_and_unusual_types_that_are_safe(path, dtype):
    with h5py.File(path, "w") as file:
        file["odd"] = np.zeros(6, "u1")
        dataset = file.create_dataset("x", (10,), np.dtype(dtype))
        dataset[...] = (X[:, :3] if dataset.dtype.shape else X[:, 0] % 3).astype(dataset.dtype.base)
        assert dataset.id.get_offset() % 8 == 6
    assert route_if_equal(path) == MAPPED


def test_a_writer_in_this_process(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=X, **GZIP)
        source = HDF5Source(path, "x")
        file["x"][3] = 0
        assert_same(joined(load(source, 4)), file["x"][...])


WRITER = """
import sys, h5py, numpy as np
with h5py.File(sys.argv[1], "w", libver="latest") as file:
    options = {"shape": (0,), "dtype": "i8", "maxshape": (None,), "chunks": (8,)}
    file.create_dataset("plain", **options)
    file.create_dataset("packed", compression="gzip", **options)
    file.swmr_mode = True
    for line in sys.stdin:
        for name in line.split():
            dataset = file[name]
            dataset.resize((len(dataset) + 5,))
            dataset[-5:] = np.arange(len(dataset))[-5:]
            dataset.flush()
        print(flush=True)
"""


def test_a_swmr_writer_in_another_process(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WRITER, path], **pipes) as writer:

        def append(names="plain packed"):
            print(names, file=writer.stdin, flush=True)
            assert writer.stdout.readline()

        def rows():
            plain, packed = map(ids, zip(*loader, strict=True))
            assert plain == packed
            return sorted(plain)

        append()
        source = HDF5Source(path, ["plain", "packed"])
        loader = load(source, 2, shuffle=True)
        append()
        assert rows() == list(range(5))
        under_way = iter(loader)
        next(under_way)
        source.refresh()
        assert (len(loader), len(list(under_way)), rows()) == (5, 2, list(range(10)))
        append("plain")
        with pytest.warns(LoaderWarning, match="first 10 rows"):
            source.refresh()
        append("packed")
        source.refresh()
    assert rows() == list(range(15))


def replace(path):
    os.replace(write(path.with_suffix(".new"), x=np.zeros((400, 50))), path)


CHANGES = {
    "has been replaced": replace,
    "has shrunk": lambda path: os.truncate(path, 3000),
    "has been removed": os.unlink,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("options", [{}, GZIP, {"scaleoffset": 0}], ids=["mapped", "gzip", "h5py"])
def test_a_file_that_changes_in_mid_epoch(path, change, options):
    x = np.arange(1, 20_001).reshape(400, 50)
    loader = load(HDF5Source(write(path, x=x, options=options), "x"), 4, memory_limit=20_000)
    batches = iter(loader)
    got = [next(batches)]
    time.sleep(0.2)  # a read that is under way when a mapped file shrinks cannot be saved
    CHANGES[change](path)
    with pytest.raises(DataError, match=f"'/x' of .*data.h5.*{change}"):
        got.extend(batches)
    assert_same(joined(got), x[: 4 * len(got)])


def test_a_file_rewritten_in_place_is_refused_until_refresh(path):
    source = HDF5Source(write(path, x=X), "x")
    os.utime(write(path, x=-X), ns=(0, 0))
    with pytest.raises(DataError, match=r"written to.*refresh\(\)"):
        source[0]
    source.refresh()
    assert_same(source.column("x").numpy(), -X)


def test_the_file_is_left_unlocked_and_unchanged(path):
    before = write(path, x=X, text=[b"a"] * 10).read_bytes()
    with h5py.File(path, "r", locking=False), load(HDF5Source(path, ["x", "text"]), 4) as loader:
        for x, _ in loader:
            x.zero_()
    assert path.read_bytes() == before
    with h5py.File(path, "r+") as file:
        assert_same(file["x"][...], X)


def test_direct_reads_do_not_wait_for_h5pys_lock(path):
    write(path, x=X, options=GZIP)
    loader = load(HDF5Source(write(path, "a", y=X), ["x", "y"]), 4, timeout=20)
    with h5py._objects.phil:
        assert_same(joined(x for x, _ in loader), X)


def test_the_users_own_handle_may_close_first(path):
    table = np.array([(1, b"a"), (2, b"b")], [("n", "i4"), ("name", h5py.string_dtype())])
    file = h5py.File(write(path, t=table, options={"chunks": (1,)}))
    held = file["t"]
    source = HDF5Source(path, "t/name")
    assert source[0] == "a" and len(held) == 2
    file.close()
    assert source[1] == "b"
