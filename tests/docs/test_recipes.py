"""Each recipe runs alone, and its result is compared with what another library reads."""

import contextlib
import io
import os
import re
import sqlite3
import wave
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import dali_adapt

from ..helpers import ROOT, require
from ..sources.sql.conftest import mariadb, mariadb_port, postgres  # noqa: F401
from .recipes import (
    FRAMEWORKS_PAGE,
    RECIPES,
    inputs_of_linear_layers,
    recipe,  # noqa: F401
    rows_among,
    run_with_a_stop,
    unchecked,
)

# ruff: noqa: F811


def batches(loader):
    """One epoch, as a list of arrays per batch. The loader must be reading by the batch."""
    assert "read by the batch" in (plan := loader.explain()) and "path: h5py" not in plan
    with loader:
        return [[one.cpu().numpy() for one in fields_of(batch)] for batch in loader]


def fields_of(batch):
    if isinstance(batch, torch.Tensor):
        return [batch]
    parts = batch.values() if isinstance(batch, dict) else batch
    return [field for part in parts for field in fields_of(part)]


def epoch(loader, shape=None, dtype="float32"):
    """One epoch, as an array per field. The shape and type are those of a batch's first field."""
    found = batches(loader)
    assert shape is None or (found[0][0].shape, found[0][0].dtype) == (shape, dtype)
    return [np.concatenate(field) for field in zip(*found, strict=True)]


def assert_shuffled(found, stored, tolerance=1e-5):
    rows = rows_among(found, stored, tolerance).tolist()
    assert rows != sorted(rows) == list(range(len(stored[0])))


def read(paths, *names):
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(h5py.File(path)) for path in paths]
        return [np.concatenate([file[name] for file in files]) for name in names]


def normalized(pixels):
    return (np.asarray(pixels, float) - 128) / 64


def test_every_recipe_has_a_check():
    assert unchecked([one for one in RECIPES if one.page != FRAMEWORKS_PAGE], globals()) == []


def test_the_index_lists_every_recipe():
    index = (ROOT / "docs/recipes.md").read_text("utf-8").split("\n## ")[0]
    links = re.findall(r"\[([^]]*)\]\((recipes[^#)]*)?#([^)]*)\)", index)
    listed = [(heading, page or "recipes.md", anchor) for heading, page, anchor in links]
    assert sorted(listed) == sorted((one.heading, one.page, one.anchor) for one in RECIPES)


def test_many_hdf5_files(recipe):
    found = epoch(recipe.run().loader, (64, 3, 32, 32))
    images, labels = read(os.listdir(), "images", "labels")
    assert_shuffled(found, [normalized(images), labels])


def test_netcdf(recipe):
    xarray = require("xarray")
    found = epoch(recipe.run().loader, (8, 3, 45, 90))
    steps = np.concatenate([xarray.load_dataset(path).t2m for path in sorted(os.listdir())])
    assert_shuffled(found, [[steps[n : n + 3] for n in range(len(steps) - 3)], steps[3:]])


def test_h5ad_and_anndata(recipe):
    anndata = require("anndata")
    made, cells = recipe.run(), anndata.read_h5ad("cells.h5ad")
    labels = [list(made.cell_types.classes).index(name) for name in cells.obs["cell_type"]]
    assert_shuffled(epoch(made.loader, (128, 2000)), [np.log1p(cells.X.toarray()), labels])


def test_zarr(recipe):
    zarr = require("zarr")
    found = epoch(recipe.run().loader, (32, 4, 32, 32))
    assert_shuffled(found, [zarr.load(f"tiles.zarr/{name}") for name in ("images", "labels")])


def test_3d_patches(recipe):
    loader, boxes = recipe.run().loader, []
    assert "only what lies under a box is read" in loader.explain()
    scans = [read(["scans.h5"], f"scan{n}/image", f"scan{n}/mask") for n in range(3)]
    for _ in range(2):
        for image, mask in zip(*epoch(loader, (4, 1, 32, 32, 32)), strict=True):
            ((scan, z, y, x),) = (
                (number, *corner)
                for number, (whole, _) in enumerate(scans)
                for corner in np.argwhere(whole[0] == image.flat[0]).tolist()
                if np.array_equal(whole[0, corner[0], corner[1], corner[2] :][:32], image[0, 0, 0])
            )
            box = np.s_[..., z : z + 32, y : y + 32, x : x + 32]
            assert np.array_equal(image, scans[scan][0][box])
            assert np.array_equal(mask, scans[scan][1][box]) and mask.dtype == np.int64
            boxes.append((scan, z, y, x))
    assert np.bincount([box[0] for box in boxes]).tolist() == [16, 16, 16]
    assert set(boxes[:24]) != set(boxes[24:])


def test_robot_episodes(recipe):
    found, joints, actions = epoch(recipe.run().loader, (32, 2, 9)), [], []
    with h5py.File("demos.h5") as file:
        for demo in file["data"].values():
            now = np.arange(len(demo["actions"]))[:, None]
            joints += list(demo["obs/joints"][:].take(now + np.arange(-1, 1), 0, mode="clip"))
            actions += list(demo["actions"][:].take(now + np.arange(8), 0, mode="clip"))
    assert_shuffled(found, [joints, actions])


def test_jpeg_bytes(recipe):
    image = require("PIL.Image")
    images, labels = epoch(recipe.run().loader, (16, 3, 224, 224))
    files = read(["photos.h5"], "jpeg")[0]
    colours = np.array([image.open(io.BytesIO(one)).getpixel((0, 0)) for one in files])
    expected = (colours - [123.7, 116.3, 103.5]) / [58.4, 57.1, 57.4]  # each has one colour
    assert sorted(labels) == list(range(32))
    assert np.abs(images - expected[labels, :, None, None]).max() < 3 / 57


def test_video_clips(recipe):
    av = require("av")
    made, paths, colours = recipe.run(), sorted(Path("videos").glob("*/*.mp4")), []
    for path in paths:
        with av.open(str(path)) as file:  # each frame has one colour
            colours.append([one.to_ndarray(format="rgb24")[60, 80] for one in file.decode(video=0)])
    videos, files = epoch(made.loader, (4, 8, 3, 112, 112))
    for video, number in zip(videos, files, strict=True):
        clips = [normalized(colours[number][start : start + 16 : 2]) for start in range(10)]
        rows_among([video[None, :, :, 56, 56]], [clips], tolerance=3 / 64)
    assert np.bincount(files).tolist() == [2, 2, 2, 2]
    labels = [made.classes[label] for label in made.label_of_file]
    assert labels == [path.parent.name for path in paths]


def test_audio_and_spectrograms(recipe):
    require("nvidia.dali")
    found = batches(recipe.run().loader)
    files = require("pandas").read_parquet("sounds.parquet")["audio"]
    # The middles of 80 bands on Slaney's mel scale, which is linear up to 1 kHz, or 15 mels.
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 82)[1:-1]
    middles = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    for spectrograms, lengths, labels in found:
        assert spectrograms.shape == (8, lengths.max(), 80) and spectrograms.dtype == np.float32
        for spectrogram, length, label in zip(spectrograms, lengths, labels, strict=True):
            with wave.open(io.BytesIO(files[label])) as file:
                sound = np.frombuffer(file.readframes(file.getnframes()), "<i2")
                seconds = len(sound) / file.getframerate()
            pitch = np.abs(np.fft.rfft(sound)).argmax() / seconds
            assert abs(length - 100 * seconds) < 1.5 and (spectrogram[length:] == -80).all()
            assert abs(spectrogram[length // 2].argmax() - np.abs(middles - pitch).argmin()) <= 1
    assert sorted(np.concatenate([labels for *_, labels in found])) == list(range(16))


def test_csv(recipe):
    pandas = require("pandas")
    found, table = epoch(recipe.run().loader, (64, 3)), pandas.read_csv("customers.csv")
    x = table[["age", "income", "visits"]].to_numpy()
    labels = pandas.Categorical(table["plan"]).codes
    assert_shuffled(found, [(x - x.mean(0)) / x.std(0), labels])


def test_large_parquet_files(recipe):
    pandas = require("pandas")
    loader = recipe.run().loader
    table = pandas.read_parquet(".").query("year >= 2020")
    assert "streamed" in loader.explain()
    assert_shuffled(epoch(loader, (1024, 16)), [np.stack(table["embedding"]), table["clicked"]])


def test_hugging_face_datasets(recipe):
    if require("datasets").__version__.startswith("2.14."):  # pip's choice for the oldest versions
        pytest.skip("load_from_disk of datasets 2.14 takes a local folder for a URL")
    made = recipe.run()
    images = [np.transpose(row["image"].resize((64, 64)), (2, 0, 1)) for row in made.dataset]
    assert list(made.batch) == ["pixel_values", "labels"]
    stored = [normalized(images), list(made.dataset["label"])]
    assert_shuffled(epoch(made.loader, (16, 3, 64, 64)), stored, tolerance=1 / 60)

    chosen = made.dataset.select([5, 3])  # as the page warns
    assert chosen.with_format("arrow")[:]["label"].to_pylist() == [5, 3] and len(chosen.data) == 64


def test_s3(recipe, s3, monkeypatch):
    for name, value in {**s3.environment, "S3_BUCKET": "bucket"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(require("s3fs").S3FileSystem, "cachable", False)  # it reads them only once
    loader = recipe.run().loader
    stored = read(["0.h5", "1.h5"], "images", "labels")
    assert_shuffled(epoch(loader, (64, 3, 32, 32), "uint8"), stored)


def test_sqlite(recipe):
    found = epoch(recipe.run().loader, (64, 2))
    with contextlib.closing(sqlite3.connect("shop.db")) as database:
        rows = np.array(
            database.execute("SELECT price, size, ifnull(sold, 0) FROM sales").fetchall()
        )
    assert_shuffled(found, [rows[:, :2], rows[:, 2]])


def test_postgresql(recipe, postgres, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", postgres.address)
    found = epoch(recipe.run().loader, (64, 3))
    embeddings = dict(postgres.run("SELECT id, embedding FROM products"))
    reviews = postgres.run("SELECT product, stars, year FROM reviews")
    stored = [(*embeddings[product], stars) for product, stars, year in reviews if year >= 2020]
    assert sorted(map(tuple, np.column_stack(found).tolist())) == sorted(stored)


def test_mysql_and_mariadb(recipe, mariadb, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", mariadb.address)
    found = epoch(recipe.run().loader, (64, 2))
    rows = np.array(mariadb.run("SELECT price, size, sold FROM sales"), float)
    assert_shuffled(found, [rows[:, :2], rows[:, 2]])


def test_two_files_as_one_dataset(recipe):
    found = epoch(recipe.run().loader, (32, 1, 28, 28))
    labels = np.loadtxt("labels.csv", skiprows=1)
    assert_shuffled(found, [normalized(read(["images.h5"], "pixels")[0]), labels])


def test_train_and_validation_split(recipe):
    made = recipe.run()
    images, labels = read(["data.h5"], "images", "labels")
    train, axes = images[made.train.indices], {"axis": (0, 2, 3), "keepdims": True}
    images = (images - train.mean(**axes)) / train.std(**axes)
    held_out = rows_among(epoch(made.validation_loader, (32, 3, 32, 32)), [images, labels])
    with_flips = [np.concatenate([images, images[..., ::-1]]), np.tile(labels, 2)]
    flipped, trained = np.divmod(rows_among(epoch(made.train_loader), with_flips), 200)
    assert len(held_out) == 40 and sorted([*trained, *held_out]) == list(range(200))
    assert 0.3 < flipped.mean() < 0.7


def test_k_fold_cross_validation(recipe, monkeypatch):
    loaders, make = [], dali_adapt.DaliLoader

    def note(*arguments, **options):
        loaders.append(make(*arguments, **options))
        return loaders[-1]

    monkeypatch.setattr(dali_adapt, "DaliLoader", note)
    recipe.run()
    stored = read(["data.h5"], "features", "labels")
    rows = [rows_among(epoch(loader, (32, 16)), stored) for loader in loaders]
    assert len(rows) == 10 and sorted(np.concatenate(rows[1::2])) == list(range(203))
    for trained, held_out in zip(rows[::2], rows[1::2], strict=True):
        assert sorted([*trained, *held_out]) == list(range(203))
        assert np.abs(np.bincount(stored[1][held_out]) - np.bincount(stored[1]) / 5).max() < 1


def test_class_balance(recipe):
    found = epoch(recipe.run().loader, (100, 16))
    assert len(rows_among(found, read(["data.h5"], "features", "labels"))) == 3000
    assert np.abs(np.bincount(found[1]) - 1000).max() < 100
    assert np.array_equal(epoch(recipe.run_code(seed=1).loader)[0], found[0])


def test_mixing_datasets_by_weight(recipe):
    found = epoch(recipe.run().loader, (100, 16))
    rows = rows_among(found, read(["real.h5", "simulated.h5"], "features", "labels"))
    assert len(rows) == 3000 and (rows < 300).mean() == pytest.approx(0.7, abs=0.03)


def stored_texts(longest=None):
    table = require("pandas").read_parquet("texts.parquet")
    return sorted((row.tokens[:longest].tolist(), row.label) for row in table.itertuples())


def test_length_buckets(recipe):
    loader = recipe.run().loader
    found = batches(loader)
    texts = [
        (row[row > 0].tolist(), label) for one in found for row, label in zip(*one, strict=True)
    ]
    assert sorted(texts) == stored_texts() and len(found) == len(loader)
    assert np.concatenate([tokens.ravel() == 0 for tokens, _ in found]).mean() < 0.05
    widths = [[tokens.shape[1] for tokens, _ in one] for one in (found, batches(loader))]
    assert sorted(widths[0][:50]) != widths[0][:50] != widths[1][:50]


def test_padding_and_attention_masks(recipe):
    made, texts = recipe.run(), []
    assert list(made.batch) == ["input_ids", "attention_mask", "labels"]
    for tokens, mask, labels in batches(made.loader):
        assert mask.dtype == bool and np.array_equal(mask, tokens != 0)
        texts += [(r[m].tolist(), label) for r, m, label in zip(tokens, mask, labels, strict=True)]
    assert sorted(texts) == stored_texts(128)


def test_mixup(recipe):
    found = batches(recipe.run().loader)
    images, labels = read(["data.h5"], "images", "labels")
    originals = normalized(images).reshape(128, -1)
    mixed, targets = (np.concatenate(field) for field in zip(*found, strict=True))
    shares = np.linalg.solve(originals @ originals.T, originals @ mixed.reshape(128, -1).T).T
    np.testing.assert_allclose(shares @ np.eye(10)[labels], targets, atol=1e-4)
    np.testing.assert_allclose([shares.sum(0), shares.sum(1)], 1, atol=1e-4)
    assert (shares > 1e-4).sum(1).max() == 2


def test_albumentations(recipe, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    require("albumentations")
    images, masks = epoch(recipe.run().loader, (16, 3, 64, 64))
    assert masks.dtype == np.int64 and np.array_equal((images[:, 0] * 64 + 128) // 64, masks)
    assert len(np.unique(images, axis=0)) == 32
    assert np.array_equal(epoch(recipe.run_code(seed=1).loader)[0], images)


def test_predictions_matched_to_rows(recipe):
    pandas = require("pandas")
    model = recipe.run().model.cpu()
    table = pandas.read_parquet("houses.parquet").merge(pandas.read_csv("predictions.csv"), on="id")
    expected = model(torch.tensor(table[["area", "age"]].to_numpy("f4"))).detach()[:, 0]
    assert len(table) == 150
    np.testing.assert_allclose(table["prediction"], expected, atol=1e-5)


def test_resuming_mid_epoch(recipe):
    with inputs_of_linear_layers() as whole:
        expected = recipe.run().model.state_dict()
    os.remove("checkpoint.pt")
    with inputs_of_linear_layers() as stopped:
        resumed = run_with_a_stop(recipe, saves=3).model.state_dict()
    # An epoch has 25 steps. The last checkpoint is of step 35, and the stop comes at step 45.
    assert np.array_equal(stopped[True], whole[True][:45] + whole[True][35:])
    torch.testing.assert_close(resumed, expected)
