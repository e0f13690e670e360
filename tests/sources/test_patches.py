"""Patches against NumPy's slices of what was written."""

import itertools
import json
import pickle

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, StackDataset, Subset

from benchmarks.range_server import RangeServer
from dali_adapt import ArraySource, Clips, DataError, HDF5Source, LoaderWarning, Patches, Source
from dali_adapt import transforms as T
from dali_adapt.sources.hdf5.chunked import ChunkedRows
from dali_adapt.sources.hdf5.via_h5py import H5pyRows

from ..helpers import assert_same, epoch, load, require, traced_memory, write
from .volumes import LAYOUTS, damage_chunks_outside, kernels, stored_as  # noqa: F401

# Each value is its own place, so a patch tells where it came from.
X = np.arange(7 * 5 * 21 * 34, dtype=np.int16).reshape(7, 5, 21, 34)
SIZE = (3, 8, 9)
GZIP = {"compression": "gzip", "chunks": (1, 2, 8, 7)}


def grid(rows, size, step=None):
    """Every box of every row, as one would cut them by hand."""
    boxes = []
    for row in rows:
        starts = [
            [0] if n is None else sorted({*range(0, extent - n, by or n), extent - n})
            for n, by, extent in zip(size, step or size, row.shape[-len(size) :], strict=True)
        ]
        boxes += [box(row, corner, size) for corner in itertools.product(*starts)]
    return boxes


def box(row, corner, size):
    return row[(..., *(slice(at, n and at + n) for at, n in zip(corner, size, strict=True)))]


def places_of(patches, volumes=X):
    """The row and the corner of each, once it has been checked to be the box there."""
    places = np.column_stack(np.unravel_index(patches[:, 0, 0, 0], volumes.shape))
    expected = [box(volumes[row], corner, patches.shape[1:]) for row, *corner in places]
    assert_same(patches, expected)
    return places.tolist()


def drawn(loader):
    return places_of(torch.cat(list(loader)).numpy())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_grid_equals_numpys(tmp_path, layout, kernels):  # noqa: F811
    path, options = stored_as(layout, tmp_path, X)
    patches, expected = Patches(HDF5Source(path, "x", **options), SIZE), grid(X, SIZE)
    assert_same(patches[:].numpy(), expected)
    order = np.random.default_rng(0).integers(0, len(expected), 30)
    through_kept_chunks = load(patches, 16, sampler=order)
    assert_same(torch.cat(list(through_kept_chunks)).numpy(), np.array(expected)[order])


@given(st.data())
def test_a_grid_stitches_back_to_its_row(data):
    shape = data.draw(st.lists(st.integers(1, 7), min_size=1, max_size=4))
    last = shape[-data.draw(st.integers(1, len(shape))) :]
    size = [data.draw(st.none() | st.integers(1, extent)) for extent in last[:-1]]
    size.append(data.draw(st.integers(1, last[-1])))
    step = [n and data.draw(st.integers(1, n)) for n in size]
    values = np.arange(1, 1 + 2 * np.prod(shape)).reshape(2, *shape)[:, ::-1]
    patches = Patches(ArraySource([values, np.arange(2)]), size, step=step)
    boxes, rows = patches[:]
    assert_same(boxes.numpy(), grid(values, size, step))
    stitched = np.zeros_like(values)
    for one, row, corner in zip(boxes, rows, patches.corners(np.s_[:]).tolist(), strict=True):
        box(stitched[row], corner, size)[...] = one
    assert_same(stitched, values)


@pytest.mark.parametrize("layout", ["contiguous", "gzip", "through h5py"])
@pytest.mark.parametrize(
    "region", [np.s_[1:, 3:20, 5:31], np.s_[4, 9:, 6:16], np.s_[:, ::-2, [*range(30, 9, -1), 0]]]
)
def test_patches_of_a_region(tmp_path, layout, region):
    source = HDF5Source(stored_as(layout, tmp_path, X)[0], "x", region={"x": region})
    expected = grid([row[region] for row in X], (6, 9))
    assert_same(torch.cat(list(load(Patches(source, (6, 9)), 16))).numpy(), expected)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}], ids=["plain", "gzip"])
@pytest.mark.parametrize("cache", [None, "host"])
def test_volumes_that_differ_in_size(tmp_path, options, cache, backend):
    scans = [X[0, :, :12], X[1], X[2, :3, 5:, :9], X[3]]
    for number, scan in enumerate(scans):
        write(tmp_path / f"{number}.h5", x=scan[None], mask=scan % 3 == 0, options=options)
        with h5py.File(tmp_path / f"{number}.h5", "a") as file:
            file.attrs["name"], file["spacing"] = f"scan {number}", [number, 1, 1]
    source = HDF5Source(tmp_path / "*.h5", ["x", "mask", "spacing", "@name"], axis=None)
    patches = Patches(source, SIZE)
    transform = {"x": T.Normalize(0, 2)}
    x, mask, spacing, names = epoch(
        load(patches, 5, transform=transform, cache=cache, backend=backend)
    )
    expected = np.array(grid(scans, SIZE))
    assert_same(x, (expected[:, None] / 2).astype(np.float32))
    assert_same(mask, expected % 3 == 0)
    counts = [len(grid([scan], SIZE)) for scan in scans]
    assert spacing[:, 0].tolist() == np.repeat(range(4), counts).tolist()
    assert names == [f"scan {number}" for number in spacing[:, 0]]
    assert list(map(len, patches.segments)) == counts
    assert patches.segment_names == source.segment_names


def test_an_axis_that_stays_whole_may_differ(tmp_path):
    scans = [X[0] * 1j, X[1, :2] * 1j, X[2] * 1j]
    for number, scan in enumerate(scans):
        write(tmp_path / f"{number}.h5", x=scan)
    for source in HDF5Source(tmp_path / "*.h5", "x", axis=None), ArraySource([scans]):
        patches, expected = Patches(source, (None, 20, 30)), grid(scans, (20, 30))
        for got, wanted in zip(
            patches.read(range(12), source._fields().names()).popitem()[1], expected, strict=True
        ):
            assert_same(got, wanted)
        with pytest.raises(DataError, match="different shapes in one batch"):
            next(iter(load(patches, 8)))


@pytest.mark.parametrize("zlib", [False, True])
def test_packed_clips_of_stacked_fields(tmp_path, zlib):
    xarray = require("xarray")
    values = np.random.default_rng(0).normal(0, 9, (3, 9, 12, 20))
    values[0, :, 5, 7] = np.nan
    axes = ("time", "y", "x")
    data = xarray.Dataset(
        {"u": (axes, values[0]), "v": (axes, values[1]), "z": (axes[1:], values[2, 0])}
    )
    packing = {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -9999, "zlib": zlib}
    encoding = {**packing, "chunksizes": (4, 5, 6)} if zlib else packing
    data.to_netcdf(tmp_path / "a.nc", encoding={"u": encoding, "v": encoding})
    data = xarray.load_dataset(tmp_path / "a.nc")
    wind = np.stack([data.u, data.v], axis=-1).astype(np.float32)
    clips = [wind[start : start + 4] for start in range(6)]
    stacked = Clips(HDF5Source(tmp_path / "a.nc", [["u", "v"]], decode=True), 4)
    for size in (7, 8, None), (3, 12, 8, 1):
        assert_same(epoch(load(Patches(stacked, size), 7))[0], grid(clips, size))
    source = HDF5Source(tmp_path / "a.nc", ["u", "z"], constants=["z"], decode=True)
    u, z = epoch(load(Patches(Clips(source, 4), (7, 8)), 7))
    assert_same(u, grid([clip[..., 0] for clip in clips], (7, 8)))
    assert_same(z, grid([data.z.values] * 6, (7, 8)))


class Whole(Source):
    def __init__(self, rows):
        super().__init__({"x": "x", "n": "n"})
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def read(self, rows, names):
        return {"x": [self.rows[row] for row in rows], "n": rows}


@pytest.mark.parametrize("cache", [None, "disk", "device"])
def test_patches_compose(tmp_path, cache, on_device):
    stored = HDF5Source(write(tmp_path / "a.h5", x=X, options=GZIP), {"n": "#row", "x": "x"})
    in_memory = ArraySource({"x": X[:2], "n": np.arange(2)})
    wider = Whole([X[6].astype(np.int32), X[4].astype(np.int32)])
    joined = ConcatDataset([Subset(stored, [5, 2]), in_memory, wider])
    expected = grid(X[[5, 2, 0, 1, 6, 4]].astype(np.int32), SIZE)
    batches = list(load(Patches(joined, SIZE), 16, cache=cache))
    assert_same(torch.cat([batch["x"] for batch in batches]).numpy(), expected)
    assert torch.cat([batch["n"] for batch in batches])[::24].tolist() == [5, 2, 0, 1, 0, 1]

    outer = ConcatDataset([Patches(stored, SIZE), Patches(Whole([X[0, :, 3:], X[1]]), SIZE)])
    picked, expected = [170, 3, 215, 3], np.array(grid([*X, X[0, :, 3:], X[1]], SIZE))
    (batch,) = load(Subset(outer, picked), 4, cache=cache)
    assert_same(batch["x"].numpy(), expected[picked])

    pairs = StackDataset(HDF5Source(tmp_path / "a.h5", "x"), ArraySource(-X))
    x, negated = epoch(load(Patches(pairs, SIZE, per_row=3), 4, True, cache=cache))
    assert len(places_of(x)) == 21
    assert_same(negated, -x)


def test_fields_chooses_what_is_cut():
    source = ArraySource({"x": X, "small": X[:, :2, :2, :2], "name": list("abcdefg")})
    sample = Patches(source, SIZE, fields="x")[-1]
    assert_same(sample["x"].numpy(), X[-1, -3:, -8:, -9:])
    assert_same(sample["small"].numpy(), X[-1, :2, :2, :2])
    assert sample["name"] == "g"
    empty = Patches(Subset(source, []), SIZE)
    assert (len(empty), list(load(empty, 2)), empty.corners([]).shape) == (0, [], (0, 3))


def test_statistics_are_fitted_to_the_patches(tmp_path):
    patches = Patches(HDF5Source(write(tmp_path / "a.h5", x=X, options=GZIP), "x"), (8, 9))
    fitted, expected = T.Normalize.fit(patches, 0), np.array(grid(X, (8, 9)))
    np.testing.assert_allclose(np.ravel(fitted.mean), expected.mean(axis=(0, 2, 3)))


class TestDraws:
    @pytest.fixture
    def patches(self, tmp_path):
        source = HDF5Source(write(tmp_path / "a.h5", x=X, options=GZIP), "x")
        return Patches(source, SIZE, per_row=6)

    def test_they_follow_the_seed_and_the_epoch_alone(self, patches, backend):
        loader = load(patches, 4, True, seed=3, backend=backend)
        epochs = [drawn(loader), drawn(loader)]
        assert sorted(epochs[0]) != sorted(epochs[1])
        assert sorted(row for row, *_ in epochs[0]) == np.repeat(range(7), 6).tolist()
        assert sorted(drawn(load(patches, 4, True, seed=4))) != sorted(epochs[0])
        in_memory = Patches(ArraySource(X), SIZE, per_row=6)
        for other, options in [
            (patches, {"num_workers": 3}),
            (patches, {"cache": "host"}),
            (pickle.loads(pickle.dumps(patches)), {}),
            (in_memory, {}),
        ]:
            again = load(other, 5, True, seed=3, **options)
            assert [drawn(again), drawn(again)] == epochs

    def test_they_are_resumed_and_sharded(self, patches):
        loader = load(patches, 4, True, seed=1)
        loader.set_epoch(5)
        batches = iter(loader)
        first = drawn([next(batches), next(batches)])
        state = json.loads(json.dumps(loader.state_dict()))
        rest = drawn(batches)
        resumed = load(patches, 4, True)
        resumed.load_state_dict(state)
        assert drawn(resumed) == rest
        ranks = [load(patches, 4, True, seed=1, shard=(n, 3), remainder="keep") for n in range(3)]
        for rank in ranks:
            rank.set_epoch(5)
        assert sorted(place for rank in ranks for place in drawn(rank)) == sorted(first + rest)
        for other in (
            Patches(ArraySource(-X), SIZE, per_row=6),
            Patches(ArraySource(X), (3, 8, 8), per_row=6),
        ):
            with pytest.raises(ValueError, match="data"):
                load(other, 4, True).load_state_dict(state)

    def test_every_corner_is_equally_likely(self):
        places = np.array(drawn(load(Patches(ArraySource(X[:1]), (4, 19, 30), per_row=3000), 500)))
        corners, counts = np.unique(places, axis=0, return_counts=True)
        assert len(corners) == 2 * 3 * 5 and 60 < counts.min() <= counts.max() < 140
        stepped = Patches(ArraySource(X[:1]), SIZE, step=(1, 8, 100), per_row=200)
        corners = np.array(drawn(load(stepped, 50))).T.tolist()
        assert list(map(set, corners)) == [{0}, {0, 1, 2}, {0, 8, 13}, {0, 25}]


class TestWhatIsRead:
    VOLUMES = np.arange(4 * 64**3, dtype=np.int32).reshape(4, 64, 64, 64)

    @pytest.fixture
    def decoded(self, monkeypatch):
        """The address of each chunk, each time that it is read."""
        addresses, original = [], ChunkedRows._copy_compiled

        def noting(rows, touched, *others):
            addresses.extend(touched.addresses.tolist())
            return original(rows, touched, *others)

        monkeypatch.setattr(ChunkedRows, "_copy_compiled", noting)
        monkeypatch.delattr(ChunkedRows, "read")
        return addresses

    def source(self, folder, chunks, volumes=VOLUMES):
        options = {"chunks": chunks, "compression": 1}
        return HDF5Source(write(folder / "a.h5", x=volumes, options=options), "x")

    @pytest.mark.parametrize("limit", ["2GiB", "1MB"])
    def test_random_patches_read_the_chunks_that_they_touch(self, tmp_path, decoded, limit):
        patches = Patches(self.source(tmp_path, (1, 8, 8, 8)), (12, 12, 12), per_row=2)
        loader = load(patches, 2, sampler=range(8), memory_limit=limit)  # no reading ahead
        places = places_of(torch.cat(list(loader)).numpy(), self.VOLUMES)
        spans = [[[row], *(range(n // 8, (n + 11) // 8 + 1) for n in at)] for row, *at in places]
        touched = [chunk for span in spans for chunk in itertools.product(*span)]
        assert len(set(decoded)) == len(set(touched)) <= len(decoded) <= len(touched)
        assert len(decoded) * 8**3 * 4 == loader.stats().bytes_read

    def test_chunks_that_fit_are_decoded_once(self, tmp_path, decoded):
        patches = Patches(self.source(tmp_path, (1, 16, 16, 16)), (24, 24, 24), per_row=20)
        loader = load(patches, 8, True)
        for _ in range(3):
            places_of(torch.cat(list(loader)).numpy(), self.VOLUMES)
        assert len(decoded) == len(set(decoded))
        assert "only what lies under a box" in loader.explain() and "kept in" in loader.explain()

    @pytest.mark.parametrize("chunks", [(1, 16, 16, 16), (1, 1, 32, 16), (2, 8, 16, 16)])
    def test_a_grid_over_large_chunks_is_shuffled_in_blocks(self, tmp_path, decoded, chunks):
        patches = Patches(self.source(tmp_path, chunks), (8, 8, 8))
        loader = load(patches, 64, True, memory_limit="3MB")
        places = places_of(torch.cat(list(loader)).numpy(), self.VOLUMES)
        assert "block shuffle" in loader.explain()
        assert len(set(map(tuple, places))) == len(places) == 4 * 8**3
        assert len({row for row, *_ in places[:64]}) == 4
        loader.close()
        count = self.VOLUMES.size // np.prod(chunks)
        assert len(set(decoded)) == count and len(decoded) <= 2 * count  # the next epoch's start

    def test_draws_from_rows_that_are_one_chunk_stay_together(self, tmp_path, decoded):
        volumes = self.VOLUMES.reshape(256, 16, 16, 16)
        source = self.source(tmp_path, (1, 16, 16, 16), volumes)
        loader = load(Patches(source, (4, 4, 4), per_row=9), 64, True, memory_limit="3MB")
        assert len(places_of(torch.cat(list(loader)).numpy(), volumes)) == 256 * 9
        loader.close()
        assert len(decoded) <= 2 * 256

    def test_chunks_far_larger_than_a_patch_get_a_warning(self, tmp_path):
        patches = Patches(self.source(tmp_path, (1, 1, 64, 64)), (8, 8, 8), per_row=4)
        with pytest.warns(LoaderWarning, match=r"64 times its own bytes.*\(1, 1, 64, 64\).*5MiB"):
            places_of(
                torch.cat(list(load(patches, 4, True, memory_limit="1MB"))).numpy(), self.VOLUMES
            )
        assert "since it fits" in load(patches, 4, True, memory_limit="5MiB").explain()

    @pytest.mark.parametrize("layout", ["gzip", "through h5py"])
    def test_a_damaged_chunk_spoils_only_its_own_patches(self, tmp_path, layout):
        path, _ = stored_as(layout, tmp_path, X)
        wanted = np.zeros(X.shape, bool)
        wanted[0, :3, :8, :9] = wanted[6, -3:, -8:, -9:] = True
        damage_chunks_outside(path, wanted)
        loader = load(Patches(HDF5Source(path, "x"), SIZE), 1, sampler=[0, 80, 167])
        batches = iter(loader)
        assert drawn([next(batches)]) == [[0, 0, 0, 0]]
        with pytest.raises(DataError, match=r"'/x' of .*data.h5.*damaged"):
            next(batches)
        assert drawn(batches) == [[6, 2, 13, 25]]
        assert loader.state_dict()

    @pytest.mark.parametrize(
        "options", [{"fill_time": "never"}, {"chunks": (256, 256, 64), "compression": 1}]
    )
    def test_a_volume_of_32_gib_takes_little_memory(self, tmp_path, options):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("x", (4096, 4096, 2048), "u1", **options)[-3:, -8:, -9:] = 7
        source = HDF5Source(tmp_path / "a.h5", "x", axis=None)
        patches = Patches(source, (64, 64, 64))
        loader = load(patches, 2, sampler=[0, -1, 70_000, 5], memory_limit="40MB")
        with traced_memory(loader) as peak:
            assert [x.sum().item() for x in loader] == [7 * 3 * 8 * 9, 0]
            assert loader.state_dict() and peak() < 40e6
        with pytest.raises(DataError, match=r"32 GiB, and the limit is 16 GiB.*Patches"):
            source[0]

    def test_a_file_that_has_changed_is_refused(self, tmp_path):
        patches = Patches(HDF5Source(write(tmp_path / "a.h5", x=X), "x"), SIZE)
        with open(tmp_path / "a.h5", "r+b") as file:
            file.truncate(5000)
        with pytest.raises(DataError, match="has shrunk"):
            patches[-1]


def test_a_refreshed_source_has_new_patches(tmp_path):
    write(tmp_path / "0.h5", x=X[:2])
    patches = Patches(source := HDF5Source(tmp_path / "*.h5", "x"), SIZE)
    write(tmp_path / "1.h5", x=X[2:3, :, :8])
    source.refresh()
    assert_same(patches[:].numpy(), grid([X[0], X[1], X[2, :, :8]], SIZE))


def test_misfits_name_the_file_and_the_field(tmp_path):
    write(tmp_path / "0.h5", x=X[0], mask=X[0], y=3, name="a")
    write(tmp_path / "1.h5", x=X[1, :, :7], mask=X[1, :, :7, 1:], y=4, name="b")
    source = HDF5Source(tmp_path / "*.h5", ["x", "mask", "y", "name"], axis=None)
    for size, fields, words in [
        (SIZE, "x", r"larger than a row: field 'x'.*\(5, 7, 34\).*'/x' of .*1\.h5"),
        ((3, 4, 9), None, r"'x'.*\(5, 7, 34\).*'mask'.*\(5, 7, 33\).*'/mask' of .*1\.h5.*fields="),
        (SIZE, ["x", "y"], r"3 axes or more, but field 'y' .*0\.h5.* shape \(\)"),
        (2, "name", r"field 'name' .* is text"),
        ((1, 1, 1, 1), None, r"4 axes or more.*\(5, 21, 34\).*axis=None"),
    ]:
        with pytest.raises(DataError, match=words):
            Patches(source, size, fields=fields)
    assert len(Patches(source, (3, 4, None))) == 2 * 6 + 2 * 2
    with pytest.raises(DataError, match="some of its rows have 2 axes, and others 3"):
        Patches(ArraySource([[X[0], X[1, 0]]]), (2, 2))


@pytest.mark.parametrize(
    ("size", "options", "error", "words"),
    [
        (0, {}, ValueError, "size must be at least 1"),
        ((2, -1), {}, ValueError, "each size must be at least 1"),
        ((2.5, 2), {}, TypeError, "each size must be an integer"),
        (None, {}, TypeError, "size must be an integer"),
        ((None, None), {}, ValueError, "at least one axis"),
        ((), {}, ValueError, "at least one axis"),
        ((2, 2), {"step": (1, 1, 1)}, ValueError, "one for each of size"),
        ((2, 2), {"step": 0}, ValueError, "step must be at least 1"),
        (2, {"per_row": 0}, ValueError, "per_row must be at least 1"),
        (2, {"fields": "y"}, ValueError, "fields names 'y', which is not in the batch"),
        (2, {"fields": []}, ValueError, "fields is empty"),
    ],
)
def test_bad_arguments(size, options, error, words):
    with pytest.raises(error, match=words):
        Patches(ArraySource({"x": X}), size, **options)


def test_corners_are_for_a_grid():
    assert Patches(ArraySource(X), (None, 8, 9)).corners(-1).tolist() == [0, 13, 25]
    with pytest.raises(IndexError, match="out of range"):
        Patches(ArraySource(X), SIZE).corners([168])
    with pytest.raises(ValueError, match="without per_row"):
        Patches(ArraySource(X), SIZE, per_row=2).corners([0])
    with pytest.raises(TypeError, match="Patches takes a Source"):
        Patches(X, SIZE)


@pytest.mark.parametrize("layout", ["contiguous", "plain chunks", "gzip", "transposed"])
def test_patches_and_regions_of_a_remote_file(tmp_path, layout):
    path, options = stored_as(layout, tmp_path, X)
    with open(path, "rb") as file:
        source = HDF5Source(file, "x", region={"x": np.s_[1:, 2:]}, **options)
        assert_same(source[[4, 0]].numpy(), X[[4, 0], 1:, 2:])
        patches = torch.cat(list(load(Patches(source, SIZE), 16))).numpy()
    assert_same(patches, grid(X[:, 1:, 2:], SIZE))


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_a_patch_at_a_url_costs_a_few_requests_for_its_own_bytes(tmp_path, layout, monkeypatch):
    require("fsspec")
    require("aiohttp")
    monkeypatch.delattr(H5pyRows, "read_boxes")  # h5py asks for each run of bytes by itself
    monkeypatch.delattr(H5pyRows, "read")
    values = np.random.default_rng(0).integers(0, 900, (3, 40, 64, 64), np.int16)
    path, options = stored_as(layout, tmp_path, values)
    with RangeServer(tmp_path) as server:
        patches = Patches(HDF5Source(f"{server.url}/{path.name}", "x", **options), (4, 8, 64))
        server.reset_counts()
        assert_same(patches[[91, 3]].numpy(), np.array(grid(values, (4, 8, 64)))[[91, 3]])
        assert server.requests <= 8 and server.bytes_sent < values[0].nbytes


@pytest.mark.parametrize("cache", ["host", "disk"])
def test_a_cache_holds_the_volumes_of_patches_that_were_joined(tmp_path, cache):
    volumes = [X[:2], X[2:5, :4, :9], X[5:, :3, :8, :9]]
    parts = [ArraySource([one, np.arange(len(one))]) for one in volumes]
    joined = ConcatDataset([Patches(parts[0], SIZE), Patches(parts[1], SIZE), parts[2]])
    options = {"cache_dir": tmp_path} if cache == "disk" else {}
    for batch_size in (1, 50):
        patches, rows = epoch(load(joined, batch_size, cache=cache, **options))
        assert_same(patches, grid([row for one in volumes for row in one], SIZE))
        assert rows.tolist() == [0] * 24 + [1] * 24 + [0] * 16 + [1] * 16 + [2] * 16 + [0, 1]


@pytest.mark.parametrize("widths", [(20, 34), (34, 20)], ids=["growing", "shrinking"])
def test_the_frames_of_a_clip_must_be_alike(tmp_path, widths):
    for number, width in enumerate(widths):
        write(tmp_path / f"{number}.h5", x=X[:3, ..., :width])
    source = HDF5Source(tmp_path / "*.h5", "x")
    with pytest.raises(DataError, match=r"clip 2 of field 'x'.*\(5, 21, \d+\).*row 0 of .*1\.h5"):
        Patches(Clips(source, 2, across_segments=True), SIZE)
    clips = [X[first : first + 2, ..., :width] for width in widths for first in (0, 1)]
    assert_same(Patches(Clips(source, 2), SIZE)[:].numpy(), grid(clips, SIZE))
