"""Warnings of transforms that run but are hardly meant, and errors whose cures are followed.

Any warning that is not expected fails its test.
"""

import random
import warnings

import h5py
import numpy as np
import pytest
import torch

from dali_adapt import ArraySource, DataError, HDF5Source, LoaderWarning
from dali_adapt import transforms as T

from ..helpers import joined, load, require
from .images.pictures import encoded, noise


@pytest.mark.parametrize(
    "shape", [(32, 32, 3), (20, 30, 1), (5, 20, 30, 4), (64, 60, 13), (8, 8, 99)]
)
def test_fitting_on_channel_last_samples(shape):
    source = ArraySource(x := noise(6, *shape) + np.arange(shape[-1]))
    with pytest.warns(LoaderWarning, match="pass axis=-1.*pass axis=-3"):
        warned = T.Normalize.fit(source, 0)
    np.testing.assert_array_equal(warned.mean, T.Normalize.fit(source, 0, axis=-3).mean)
    fitted = T.Normalize.fit(source, 0, axis=-1)
    np.testing.assert_allclose(fitted.mean, x.reshape(-1, shape[-1]).mean(0))


@pytest.mark.parametrize(
    "shape", [(3, 32, 32), (3, 3, 3), (1, 9, 2), (512, 7, 7), (13, 20, 30), (50, 3)]
)
def test_fitting_on_channel_first_samples_is_quiet(shape):
    assert T.Normalize.fit(ArraySource(noise(2, *shape)), 0).mean.size in (shape[0], shape[-1])


def test_a_fitted_normalize_after_a_permute_is_told_to_go_first():
    source, permute = ArraySource(noise(4, 8, 9, 3)), T.Permute(2, 0, 1)
    fitted = T.Normalize.fit(source, 0, axis=-1)
    with pytest.raises(ValueError, match="before any Permute"):
        load(source, 4, transform=[permute, fitted])
    assert abs(joined(load(source, 4, transform=[fitted, permute])).mean((0, 2, 3))).max() < 1e-5


@pytest.mark.parametrize("shape", [(), (7,), (6, 7), (2, 6, 7)])
def test_each_column_of_a_stack_gets_its_own_statistics(tmp_path, shape):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["wind"], file["pressure"] = noise(9, *shape), noise(9, *shape, seed=1) * 1000.0
    source = HDF5Source(tmp_path / "a.h5", [["wind", "pressure"]])
    ((batch,),) = load(source, 9, transform=T.Normalize.fit(source, 0))
    np.testing.assert_allclose(batch.reshape(-1, 2).mean(0), 0, atol=1e-5)
    np.testing.assert_allclose(batch.reshape(-1, 2).std(0, correction=0), 1, atol=1e-5)


PIXELS = noise(4, 3, 8, 8)
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
WAYS_TO_NORMALIZE = {
    "bytes": lambda: (ArraySource(PIXELS), [], {}),
    "floats": lambda: (ArraySource(PIXELS.astype("f4")), [], {}),
    "cast and cropped": lambda: (ArraySource(PIXELS), [T.Cast(torch.float32), T.CenterCrop(4)], {}),
    "uneven": lambda: (ArraySource([[PIXELS[0], noise(3, 9, 9)]]), [T.CenterCrop(4)], {}),
    "cached": lambda: (ArraySource(PIXELS), [], {"cache": "device"}),
    "a Dataset": lambda: (list(PIXELS), [], {}),
    "after a callable": lambda: (ArraySource(PIXELS), [torch.clone], {}),
    "files": lambda: (
        require("PIL") and ArraySource([[encoded(PIXELS[0])]]),
        [T.DecodeImage()],
        {},
    ),
}


@pytest.mark.parametrize("name", WAYS_TO_NORMALIZE)
def test_statistics_of_fractions_on_bytes(way, name):
    dataset, steps, options = WAYS_TO_NORMALIZE[name]()

    def run(scale):
        transform = [*steps, T.Normalize(MEAN * scale, STD * scale)]
        with load(dataset, 2, transform=transform, backend=way, **options) as loader:
            return list(loader)

    with pytest.warns(LoaderWarning, match="multiply mean and std by 255") as caught:
        run(1)
    run(255)
    with warnings.catch_warnings():
        exec(str(caught[0].message).partition("call ")[2].rstrip("."))
        run(1)


def test_fitted_statistics_are_quiet_on_the_largest_of_their_own_rows():
    source = ArraySource(np.float32([30, 30, *[0.1] * 5000]))
    fitted = T.Normalize.fit(source, 0)
    assert next(iter(load(source, 2, transform=fitted))).min() > 30


def test_statistics_of_fractions_on_fractions_are_quiet():
    one_hot = ArraySource(np.eye(4, dtype="u1"))
    for source, steps in (
        (one_hot, [T.Normalize.fit(one_hot, 0)]),
        (ArraySource(PIXELS / 255), [T.Normalize(MEAN, STD)]),
        (ArraySource(PIXELS), [lambda x: x / 255, T.Normalize(MEAN, STD)]),
        (ArraySource(PIXELS), [T.Normalize(0, 255), T.Normalize(MEAN, STD)]),
    ):
        assert abs(joined(load(source, 2, transform=steps))).max() < 3


PAIRS = {"x": np.zeros(8), "y": np.zeros(8)}
DRAWS = [lambda: torch.rand(()), np.random.rand, random.random]


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("dataset", [ArraySource(PAIRS), [{"x": 0.0, "y": 0.0}] * 8], ids=type)
def test_a_random_callable_under_a_tuple_key(draw, dataset):
    def shift(values):
        return values + draw()

    with pytest.warns(LoaderWarning, match=r"shift in transform\[\('x', 'y'\)\]") as caught:
        list(load(dataset, 2, transform={("x", "y"): shift}))
    assert len(caught) == 1
    for batch in load(dataset, 2, transform={"x": shift, "y": shift}):
        assert not batch["x"].equal(batch["y"])


def test_callables_under_a_tuple_key_that_keep_the_fields_together_are_quiet():
    def noisy(values):
        return values + torch.rand(()) if values.is_floating_point() else values

    source = ArraySource({"x": PIXELS.astype("f4"), "y": PIXELS})
    for batch in load(source, 2, transform={("x", "y"): [torch.clone, T.RandomCrop(4), noisy]}):
        assert batch["x"].floor().sub(batch["y"]).abs().max() <= 1


def test_pad_is_not_advised_where_it_cannot_help():
    source = ArraySource([[noise(3, 5, 5), noise(3, 6, 6)]])
    with pytest.raises(DataError, match="a crop or a Resize"):
        list(load(source, 2))
    assert next(iter(load(source, 2, transform=T.Resize((4, 4)))))[0].shape == (2, 3, 4, 4)
    with pytest.raises(DataError, match="Index one row at a time"):
        source[[0, 1]]
