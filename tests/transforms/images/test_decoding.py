"""JPEG and PNG files against Pillow, from wherever they are stored."""

import contextlib
import sqlite3
import struct
import zlib

import h5py
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.datasets import smooth_images
from dali_adapt import Clips, DataError, HDF5Source, SQLSource
from dali_adapt import transforms as T

from ...helpers import epoch, joined, load, require, write
from .pictures import Listed, encoded, grid, in_hdf5, noise, opened

PHOTO = smooth_images(np.random.default_rng(0), 1, (3, 45, 70))[0]
GREY = PHOTO[:1]
JPEG_BOUND = 2


def sideways():
    exif = require("PIL.Image").Exif()
    exif[0x0112] = 6
    return exif


KINDS = {
    "png": lambda: encoded(PHOTO),
    "grey png": lambda: encoded(GREY),
    "png with alpha": lambda: encoded(np.vstack([PHOTO, GREY])),
    "grey png with alpha": lambda: encoded(PHOTO[:2]),
    "png with a clear colour": lambda: encoded(PHOTO, transparency=tuple(PHOTO[:, 0, 0].tolist())),
    "palette png": lambda: encoded(PHOTO, convert="P"),
    "one-bit png": lambda: encoded(GREY, convert="1"),
    "turned png": lambda: encoded(PHOTO, exif=sideways()),
    "jpeg": lambda: encoded(PHOTO, "JPEG"),
    "jpeg 4:4:4": lambda: encoded(PHOTO, "JPEG", subsampling=0),
    "progressive jpeg": lambda: encoded(PHOTO, "JPEG", progressive=True),
    "grey jpeg": lambda: encoded(GREY, "JPEG"),
    "cmyk jpeg": lambda: encoded(PHOTO, "JPEG", "CMYK"),
    "turned jpeg": lambda: encoded(PHOTO, "JPEG", exif=sideways()),
    "jpeg with a tail": lambda: encoded(PHOTO, "JPEG") + b"tail",
}


def decoded(files, steps, way, batch_size=4, **options):
    return joined(load(Listed(x=files), batch_size, transform=steps, backend=way, **options))


@pytest.mark.parametrize(
    ("mode", "pillows"), [("RGB", "RGB"), ("GRAY", "L"), ("RGB_ALPHA", "RGBA")]
)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_file_agrees_with_pillow(way, kind, mode, pillows):
    file = KINDS[kind]()
    expected, bound = opened(file, pillows)[None], JPEG_BOUND * ("jpeg" in kind)
    whole = decoded([file], T.DecodeImage(mode), way)
    part = decoded([file], [T.DecodeImage(mode), T.CenterCrop((11, 24))], way)
    assert whole.dtype == part.dtype == "u1"
    assert_allclose(whole * 1.0, expected, atol=bound)
    assert_allclose(part * 1.0, expected[..., 17:28, 23:47], atol=bound)


def test_unchanged_keeps_a_palettes_indices_and_sixteen_bits(way):
    palette, deep = KINDS["palette png"](), GREY.astype("u2") * 201
    assert_array_equal(
        decoded([palette], T.DecodeImage("UNCHANGED"), way)[0], opened(palette, None)
    )
    assert_array_equal(decoded([encoded(deep)], T.DecodeImage("UNCHANGED"), way)[0], deep)
    assert_array_equal(decoded([encoded(deep)], T.DecodeImage("GRAY"), way)[0], deep >> 8)
    with pytest.raises(DataError, match=r"classes into colours.*UNCHANGED"):
        decoded([palette], [T.DecodeImage("GRAY"), T.Resize(4, masks=0)], way)


def as_opaque(path, files):
    width = max(map(len, files))
    return HDF5Source(write(path, image=np.array(files, f"S{width}").view(f"V{width}")), "image")


def as_padded_rows(path, files):
    return HDF5Source(write(path, image=np.array(files)[:, None].view("u1")), "image")


def as_groups(path, files):
    with h5py.File(path, "w") as file:
        for row, one in enumerate(files):
            file[f"{row}/image"] = np.frombuffer(one, "u1")
    return HDF5Source(path, "image", group="*", axis=None)


def as_blobs(path, files):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE t (image BLOB)")
        database.executemany("INSERT INTO t VALUES (?)", zip(files))
    return SQLSource(path, "t", "image")


STORES = {
    "variable-length": in_hdf5,
    "opaque": as_opaque,
    "fixed strings": lambda path, files: HDF5Source(write(path, image=np.array(files)), "image"),
    "padded rows": as_padded_rows,
    "groups": as_groups,
    "blobs": as_blobs,
    "a Dataset of bytes": lambda path, files: files,
    "a Dataset of views": lambda path, files: list(map(memoryview, files)),
    "a Dataset of tensors": lambda path, files: [torch.tensor(list(f)).byte() for f in files],
}
IMAGES = [noise(3, 8 + 2 * n, 20 - 2 * n, seed=n) for n in range(7)]
MIDDLES = np.stack([image[:, n : n + 8, 6 - n : 14 - n] for n, image in enumerate(IMAGES)])


def to_middles():
    return [T.DecodeImage(), T.CenterCrop(8)]


@pytest.mark.parametrize("cache", [None, "device", "disk"])
@pytest.mark.parametrize("store", STORES)
def test_files_are_decoded_however_they_are_stored(tmp_path, backend, on_device, store, cache):
    dataset = STORES[store](tmp_path / "data", list(map(encoded, IMAGES)))
    loader = load(dataset, 3, transform=to_middles(), backend=backend, cache=cache)
    assert_array_equal(joined(loader), MIDDLES)


def test_bytea(cluster, backend):
    with require("psycopg").connect(cluster.url) as database:
        database.execute(f"CREATE TABLE photos_{backend} (id int PRIMARY KEY, image bytea)")
        rows = list(enumerate(map(encoded, IMAGES)))
        database.cursor().executemany(f"INSERT INTO photos_{backend} VALUES (%s, %s)", rows)
    source = SQLSource(cluster.url, f"photos_{backend}", ["image", "id"])
    images, numbers = epoch(load(source, 3, True, transform=to_middles(), backend=backend))
    assert_array_equal(images, MIDDLES[numbers])


@pytest.mark.parametrize("workers", [0, 2])
def test_an_ordinary_dataset_needs_no_collate_fn_for_differing_sizes(backend, workers):
    samples = [
        {"file": encoded(x), "pixels": torch.tensor(x), "n": n} for n, x in enumerate(IMAGES)
    ]
    steps = {"file": T.DecodeImage(), ("file", "pixels"): T.CenterCrop(8)}
    for batch in load(samples, 3, True, num_workers=workers, transform=steps, backend=backend):
        assert_array_equal(batch["file"], MIDDLES[batch["n"].numpy()])
        assert_array_equal(batch["pixels"], MIDDLES[batch["n"].numpy()])


@pytest.mark.parametrize("store", [in_hdf5, as_padded_rows])
def test_the_frames_of_a_clip_share_one_draw(tmp_path, way, store):
    frames = [np.vstack([grid(30, 40), np.full((1, 30, 40), n)]).astype("u1") for n in range(12)]
    clips = Clips(store(tmp_path / "a.h5", list(map(encoded, frames))), 3)
    steps = [T.DecodeImage(), T.RandomCrop(1), T.Normalize(0, 1)]
    got = joined(load(clips, 4, transform=steps, backend=way, seed=0))[..., 0, 0]
    assert_array_equal(got[:, :, 2], np.arange(10)[:, None] + np.arange(3))
    assert (got[:, :, :2] == got[:, :1, :2]).all() and len(np.unique(got[:, 0, :2], axis=0)) > 7


def test_large_images_are_decoded_a_few_at_a_time_to_the_same_result(way, monkeypatch):
    files = list(map(encoded, IMAGES))
    steps = [T.DecodeImage(), T.RandomCrop(5), T.RandomHorizontalFlip(), T.Normalize(1, 2)]
    at_once = decoded(files, steps, way, 7, seed=0)
    monkeypatch.setattr("dali_adapt.backends.images._DECODED_BYTES_AT_ONCE", 1000)
    assert_array_equal(decoded(files, steps, way, 7, seed=0), at_once)


def claiming(side):
    file = encoded(PHOTO)
    chunk = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    return file[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + file[33:]


def scrambled(file):
    return file[:100] + bytes(len(file) - 150) + file[-50:]


BAD = {
    "no image": (lambda: b"<html>not found</html>", "neither JPEG nor PNG.*<html>"),
    "empty": (lambda: b"", "is empty"),
    "half a jpeg": (lambda: encoded(PHOTO, "JPEG")[:-60], "truncated"),
    "half a header": (lambda: encoded(PHOTO, "JPEG")[:100], "cut short"),
    "half a png": (lambda: encoded(PHOTO)[:-900], "cannot be decoded"),
    "a damaged png": (lambda: scrambled(encoded(PHOTO)), "cannot be decoded"),
    "a bomb": (lambda: claiming(60_000), "60,000 by 60,000 pixels.*limit is 80,000,000"),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_file_is_named_and_takes_only_its_batch(tmp_path, way, fault):
    make, message = BAD[fault]
    files = [encoded(PHOTO)] * 12
    files[6] = make()
    steps = [T.DecodeImage(), T.CenterCrop(4)]
    loader = load(in_hdf5(tmp_path / "a.h5", files), 4, transform=steps, backend=way)
    sizes = []
    for _ in range(6):
        batches = iter(loader)
        next(batches)
        with pytest.raises(DataError, match=rf"Row 6 of .*image.*a\.h5.*{message}"):
            next(batches)
        assert_array_equal(next(batches)[0], PHOTO[:, 20:24, 33:37])
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[1] < 50 << 20


def test_grey_and_colour_mix_only_when_they_are_decoded_alike(way):
    files = [encoded(PHOTO), encoded(GREY)]
    assert_array_equal(decoded(files, T.DecodeImage(), way), [PHOTO, GREY.repeat(3, 0)])
    with pytest.raises(DataError, match=r"Row 1 .*Grey and colour.*DecodeImage\('RGB'\)"):
        decoded(files, T.DecodeImage("UNCHANGED"), way)


def test_a_forgotten_or_needless_decoding_is_pointed_out(tmp_path):
    with pytest.raises(ValueError, match=r"put T.DecodeImage\(\) first"):
        load(as_blobs(tmp_path / "a.db", [encoded(PHOTO)]), transform=T.Resize(4))
    with pytest.raises(ValueError, match=r"takes a file's bytes"):
        decoded([PHOTO * 1.0], T.DecodeImage(), "torch")


@given(
    st.sampled_from(list(KINDS)), st.lists(st.tuples(st.integers(0, 700), st.binary(max_size=3)))
)
def test_any_damage_gives_an_image_or_a_data_error(kind, edits):
    file = bytearray(KINDS[kind]())
    for at, new in edits[:3]:
        file[at : at + 2] = new
    with contextlib.suppress(DataError):
        assert T.DecodeImage()([bytes(file)]).shape[:2] == (1, 3)


def test_a_cut_jpeg_is_noticed_before_any_length_of_padding(way):
    file = np.frombuffer(encoded(PHOTO, "JPEG"), "u1")
    with pytest.raises(DataError, match="truncated"):
        decoded([np.pad(file[:-200], (0, 9000))], T.DecodeImage(), way)


def test_a_mask_keeps_its_classes_or_is_refused(way):
    bits = encoded((GREY > 110) * np.uint8(255), convert="1")
    assert_array_equal(decoded([bits], T.DecodeImage("UNCHANGED"), way)[0], GREY > 110)
    with pytest.raises(DataError, match=r"16 bits.*UNCHANGED"):
        decoded([encoded(GREY.astype("u2"))], [T.DecodeImage(), T.Resize(4, masks=0)], way)


@pytest.mark.parametrize("as_files", [False, True])
def test_a_datasets_list_of_frames_is_a_clip(backend, as_files):
    frame = np.vstack([grid(30, 40), grid(30, 40)[:1]]).astype("u1")
    dataset = [([encoded(frame) if as_files else torch.tensor(frame)] * 5, 0)] * 4
    steps = [T.DecodeImage()] * as_files + [T.RandomCrop(2)]
    clips, _ = epoch(load(dataset, 4, transform=steps, backend=backend, seed=0))
    assert clips.shape == (4, 5, 3, 2, 2)
    assert (clips == clips[:, :1]).all() and len(np.unique(clips, axis=0)) == 4


def test_a_bad_file_is_named_wherever_it_lies(tmp_path):
    good = [encoded(PHOTO)] * 4
    bad = [*good[:2], b"oops", *good[:1]]
    parts = [in_hdf5(tmp_path / "1.h5", good), in_hdf5(tmp_path / "2.h5", bad)]
    for dataset, steps, message in (
        (HDF5Source(tmp_path / "*.h5", "image"), [], r"Row 6 .*which is row 2 of .*2\.h5"),
        (parts[0] + parts[1], [], r"Row 6 .*which is row 2 of .*2\.h5"),
        (torch.utils.data.Subset(parts[1], [3, 2]), [], r"Row 1 .*which is row 2 of the source"),
        (good + bad, [], "Row 6 of"),
        (Listed(x=good + bad), [list], "Row 6 of"),
        (["cat.jpg"], [], "If that is a path"),
    ):
        with pytest.raises(DataError, match=message):
            list(load(dataset, 3, True, transform=[*steps, T.DecodeImage()]))


def test_large_images_of_differing_sizes_are_refused_before_they_are_decoded(monkeypatch):
    monkeypatch.setattr("dali_adapt.backends.images._DECODED_BYTES_AT_ONCE", 1000)
    monkeypatch.setattr("dali_adapt.transforms.decode._pixels", None)
    with pytest.raises(DataError, match=r"Row 3 .*Add a crop"):
        decoded([encoded(PHOTO)] * 3 + [encoded(IMAGES[0])], T.DecodeImage(), "torch")


@pytest.mark.parametrize("store", [bytes, lambda file: np.frombuffer(file, np.uint8)])
def test_a_datasets_clips_of_files_may_differ_in_length(way, store):
    frames = noise(6, 3, 12, 14)
    clips = [[store(encoded(frame)) for frame in frames[a:b]] for a, b in ((0, 2), (2, 3), (3, 6))]
    steps = [T.DecodeImage(), T.CenterCrop(10), T.Pad(return_lengths=True)]
    samples = [{"x": clip} for clip in clips]
    padded, lengths = next(iter(load(samples, 3, transform=steps, backend=way)))["x"]
    assert lengths.tolist() == [2, 1, 3] and not padded[1, 1:].any()
    assert_array_equal(padded[np.arange(3) < lengths.numpy()[:, None]], frames[..., 1:11, 2:12])
    with pytest.raises(DataError, match=r"Row 1 .*End with T\.Pad"):
        list(load(samples, 3, transform=steps[:2], backend=way))
    clips[2][1] = store(b"no image")
    with pytest.raises(DataError, match=r"Row 2 .*neither JPEG nor PNG"):
        list(load(samples, 3, transform=steps, backend=way))
