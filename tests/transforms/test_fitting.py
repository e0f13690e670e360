import io

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from dali_adapt import ArraySource, DataError, HDF5Source, TableSource
from dali_adapt import transforms as T

from ..helpers import epoch, load, require, write


@pytest.mark.parametrize("cache", [None, "device"])
def test_unknown_values_get_their_number(way, cache):
    source = ArraySource([["b", "zz", None, "a"], np.array([2.5, np.nan, 9, -1], np.float32)])
    transform = {0: T.Labels(["a", "b"], unknown=-100), 1: T.Labels([2.5, -1], unknown=0)}
    texts, numbers = epoch(load(source, 3, transform=transform, backend=way, cache=cache))
    assert (texts.tolist(), numbers.tolist()) == ([1, -100, -100, 0], [0, 0, 0, 1])


@pytest.mark.parametrize("count", [3, 6000])
def test_labels_fit_a_dictionary_encoded_column(count, tmp_path):
    pa, parquet = require("pyarrow"), require("pyarrow.parquet")
    names = np.array([f"user {n}" for n in np.random.default_rng(0).integers(0, count, 20_000)])
    parquet.write_table(
        pa.table({"user": pa.array(names).dictionary_encode()}), tmp_path / "a.parquet"
    )
    source = TableSource(tmp_path / "a.parquet", ["user"])
    labels, (classes, codes) = T.Labels.fit(source, "user"), np.unique(names, return_inverse=True)
    assert labels.classes == tuple(classes)
    assert (epoch(load(source, 4096, transform=labels))[0] == codes).all()


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        (np.array([7, -2, 7, 2**60 + 1]), (-2, 7, 2**60 + 1)),
        (np.array([True, False]), (False, True)),
        (torch.tensor([0.5, 3, 0.5], dtype=torch.bfloat16), (0.5, 3)),
        ([[5, 1], [], [1, 3, 3]], (1, 3, 5)),
        (["é", "B", "a", "B"], ("B", "a", "é")),
    ],
)
def test_labels_fit_takes_the_sorted_distinct_values(values, classes):
    assert T.Labels.fit(ArraySource([values]), 0).classes == classes


@pytest.mark.parametrize(
    "values", [["b", "a", None], np.array([2, 1, np.nan])], ids=["text", "NaN"]
)
def test_a_missing_value_is_no_class(values):
    source = ArraySource({"kind": values})
    with pytest.raises(DataError, match=r"Row 2 of array 'kind'.*unknown="):
        T.Labels.fit(source, "kind")
    (batch,) = load(source, 3, transform=T.Labels.fit(source, "kind", unknown=2))
    assert batch["kind"].tolist() == [1, 0, 2]


def test_mistakes_with_labels():
    source = ArraySource({"kind": ["a", "b"]})
    with pytest.raises(DataError, match=r"Row 1 .*'b'.*unknown="):
        list(load(source, 2, transform=T.Labels.fit(Subset(source, [0]), "kind")))
    with pytest.raises(DataError, match="no values"):
        T.Labels.fit(Subset(source, []), "kind")
    with pytest.raises(TypeError, match="unknown must be an integer"):
        T.Labels(["a"], unknown="other")


def png(pixels):
    require("PIL.Image").fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("stored", ["bytes", "rows of uint8", "padded rows"])
def test_normalize_fits_the_pixels_of_files(stored, tmp_path):
    random = np.random.default_rng(0)
    images = [random.integers(0, [50, 100, 256], (6 + n, 9, 3), np.uint8) for n in range(5)]
    files = list(map(png, images))
    if stored == "padded rows":
        rows = np.array([list(file.ljust(999, b"\0")) for file in files], np.uint8)
        source = HDF5Source(write(tmp_path / "a.h5", x=rows), ["x"])
    else:
        as_stored = bytes if stored == "bytes" else lambda file: np.frombuffer(file, np.uint8)
        source = ArraySource([list(map(as_stored, files))])
    pixels, fitted = np.concatenate(images).reshape(-1, 3), T.Normalize.fit(source, 0)
    np.testing.assert_allclose([fitted.mean, fitted.std], [pixels.mean(0), pixels.std(0)])
    (batch,) = next(iter(load(source, 1, transform=[T.DecodeImage(), fitted])))
    expected = (images[0] - pixels.mean(0)) / pixels.std(0)
    np.testing.assert_allclose(batch[0].permute(1, 2, 0), expected, atol=1e-5)


def test_normalize_fits_in_the_mode_that_it_is_given_and_names_a_bad_file():
    grey = np.arange(30, dtype=np.uint8).reshape(5, 6)
    fitted = T.Normalize.fit(ArraySource([[png(grey)]]), 0, decode=T.DecodeImage("GRAY"))
    np.testing.assert_allclose([fitted.mean, fitted.std], [[grey.mean()], [grey.std()]])
    with pytest.raises(DataError, match=r"Row 1 .*cannot be decoded"):
        T.Normalize.fit(ArraySource([[png(grey), b"junk"]]), 0)
    with pytest.raises(TypeError, match=r"T\.DecodeImage"):
        T.Normalize.fit(ArraySource([[png(grey)]]), 0, decode="RGB")
