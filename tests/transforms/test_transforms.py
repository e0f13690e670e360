import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from dali_adapt import ArraySource, DataError, LoaderWarning
from dali_adapt import transforms as T
from dali_adapt.kernels import normalize

from ..helpers import assert_same, epoch, joined, load
from ..internals import without_kernels

REAL_TYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", ">i2", ">f4"]


def through(x, transform, backend, batch_size=3):
    """Shuffled, then put back in order."""
    source = ArraySource([x, np.arange(len(x))])
    loader = load(source, batch_size, shuffle=True, transform=transform, backend=backend)
    values, rows = map(torch.cat, zip(*loader, strict=True))
    return values[rows.argsort()]


def assert_normalized(got, expected):
    assert got.dtype == torch.float32 and got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


@given(
    shape=arrays.array_shapes(min_dims=0, max_dims=4, max_side=9),
    dtype=st.sampled_from(REAL_TYPES),
    data=st.data(),
)
def test_normalize_equals_numpy(backend, shape, dtype, data):
    random = np.random.default_rng(0)
    x = (random.random((7, *shape)) * 100).astype(dtype)
    varying = [size if data.draw(st.booleans()) else 1 for size in shape]
    mean, std = random.random(varying) * 100, random.random(varying) * 50 + 0.01
    normalize = T.Normalize(mean, std)
    assert_normalized(through(x, normalize, backend), (x - mean) / std)
    assert_normalized(normalize(torch.from_numpy(x.astype(dtype.lstrip(">")))), (x - mean) / std)


@pytest.mark.parametrize(
    ("shape", "axis", "laid_out"),
    [
        ((3,), "auto", (3,)),
        ((3, 3), "auto", (1, 3)),
        ((3, 3, 3), "auto", (3, 1, 1)),
        ((3, 3, 3, 3), "auto", (1, 3, 1, 1)),
        ((3, 200, 200), "auto", (3, 1, 1)),
        ((200, 200, 3), -1, (1, 1, 3)),
        ((3, 3), 0, (3, 1)),
    ],
)
def test_a_vector_lies_along_the_axis(backend, shape, axis, laid_out):
    x = np.random.default_rng(0).integers(0, 256, (5, *shape), np.uint8)
    mean = np.array([10.0, 100, 200])
    got = through(x, T.Normalize(mean.tolist(), [50], axis=axis), backend)
    assert_normalized(got, (x - mean.reshape(laid_out)) / 50)


@pytest.mark.parametrize("dtype", ["f8", "i8"])
def test_64_bit_input_is_centred_before_it_is_narrowed(backend, dtype):
    x = (np.arange(8) + 10**15).astype(dtype)
    assert_normalized(through(x, T.Normalize(10**15, 2), backend), np.arange(8) / 2)


def test_nan_and_infinity_pass_through_normalize(backend):
    x = np.array([[np.nan, np.inf], [1, -np.inf]], "f4")
    assert_normalized(through(x, T.Normalize([1, 1], [2, -2]), backend), (x - 1) / [2, -2])


@pytest.mark.parametrize(
    ("mean", "std", "words"),
    [
        (0, 0, "zero"),
        ([0, 0], [1, 0], r"zero at index \[1\]"),
        (0, np.nan, "finite"),
        (np.inf, 1, "finite"),
        ([0, 0], [1, 1, 1], "2 values but its std has 3"),
    ],
)
def test_unusable_statistics_are_refused(mean, std, words):
    with pytest.raises(ValueError, match=words):
        T.Normalize(mean, std)


def test_channels_last_is_pointed_to_its_axis():
    with pytest.raises(ValueError, match="Pass axis=2"):
        load(ArraySource(np.zeros((2, 8, 8, 3))), transform=T.Normalize([0, 0, 0], 1))


@pytest.mark.parametrize(("axis", "over"), [("auto", (0, 2, 3)), (-1, (0, 1, 2)), (None, None)])
def test_fit_ignores_nan_and_a_large_offset(axis, over):
    x = np.random.default_rng(0).standard_normal((300, 3, 40, 50)) + 1e8
    x[::7, 1, ::2] = np.nan
    fitted = T.Normalize.fit(ArraySource({"x": x}), "x", axis=axis)
    np.testing.assert_allclose(fitted.mean, np.nanmean(x - 1e8, over) + 1e8, rtol=1e-13)
    np.testing.assert_allclose(fitted.std, np.nanstd(x - 1e8, over), rtol=1e-6)


def test_fit_gives_a_constant_feature_std_1():
    fitted = T.Normalize.fit(ArraySource(np.array([[0.1, 1, np.nan], [0.1, 5, np.nan]] * 3)), 0)
    assert (fitted.mean.tolist(), fitted.std.tolist()) == ([0.1, 3, 0], [1, 2, 1])


@pytest.mark.parametrize(
    ("values", "words"),
    [(np.zeros(0), "no rows"), (np.array([1, np.inf]), "Row 1 .*infinite"), (["a"], "text")],
)
def test_fit_refuses_what_has_no_mean(values, words):
    with pytest.raises(DataError, match=words):
        T.Normalize.fit(ArraySource([values]), 0)


@pytest.mark.parametrize("stored", ["u1", "i8", "f4", "f8"])
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int8, torch.int64, torch.half, torch.bfloat16, torch.float64]
)
def test_cast_equals_tensor_to(backend, stored, dtype):
    x = (np.random.default_rng(0).random((9, 700)) * 120).astype(stored)
    got = through(x, T.Cast(dtype), backend)
    torch.testing.assert_close(got, torch.from_numpy(x).to(dtype), rtol=0, atol=0)


def test_steps_run_in_their_order(backend):
    x = np.random.default_rng(0).integers(0, 256, (7, 5, 4, 3), np.uint8)
    mean = np.array([1.0, 2, 3])
    steps = [T.Permute(2, 0, 1), T.Normalize(mean, 2), T.Cast(torch.bfloat16), torch.neg]
    expected = -torch.from_numpy((x - mean) / 2).permute(0, 3, 1, 2).bfloat16()
    assert torch.equal(through(x, steps, backend), expected)
    assert torch.equal(through(x, [*steps, T.Permute(1, 2, 0)], backend), expected.movedim(1, 3))


def test_fields_are_named_by_position_key_name_or_together():
    source = ArraySource({"a": np.ones(2), "b": np.ones(2), "text": ["p", "q"]})
    transform = {0: lambda x: x + 1, ("a", "b"): lambda x: x * 10, "text": "".join}
    batch = next(iter(load(source, 2, transform=transform)))
    assert (batch["a"].tolist(), batch["b"].tolist(), batch["text"]) == ([20, 20], [10, 10], "pq")


def test_a_callable_gets_each_batch_on_the_callers_thread():
    calls = []
    list(load(ArraySource(np.ones(5)), 2, transform=lambda x: calls.append(threading.get_ident())))
    assert calls == [threading.get_ident()] * 3


def test_a_random_torchvision_transform_gets_a_warning():
    flip = type("RandomFlip", (torch.nn.Identity,), {"__module__": "torchvision.transforms"})
    with pytest.warns(LoaderWarning, match="RandomFlip"):
        load(ArraySource(np.ones(5)), transform=torch.nn.Sequential(flip()))


RAGGED = [np.arange(length) + 1 for length in (2, 0, 3, 1, 1)]


def test_pad_equals_pad_sequence(backend):
    pad = T.Pad(value=-1, return_lengths=True)
    for start, (padded, lengths) in enumerate(
        x for (x,) in load(ArraySource([RAGGED]), 3, transform=pad, backend=backend)
    ):
        rows = list(map(torch.from_numpy, RAGGED[3 * start : 3 * start + 3]))
        assert torch.equal(padded, torch.nn.utils.rnn.pad_sequence(rows, True, -1))
        assert lengths.tolist() == list(map(len, rows))


def test_normalizing_before_pad_leaves_the_padding_alone(backend):
    loader = load(
        ArraySource([RAGGED]), 2, transform=[T.Normalize(1, 2), T.Pad(3)], backend=backend
    )
    assert_same(epoch(loader)[0][:3], np.array([[0, 0.5, 0], [0, 0, 0], [0, 0.5, 1]], "f4"))


def test_ragged_rows_need_pad_unless_they_agree():
    assert joined(x for (x,) in load(ArraySource([RAGGED]), 2, sampler=[3, 4])).tolist() == [
        [1],
        [1],
    ]
    with pytest.raises(DataError, match=r"T\.Pad"):
        list(load(ArraySource([RAGGED]), 2))
    with pytest.raises(DataError, match="length 3"):
        list(load(ArraySource([RAGGED]), 5, transform=T.Pad(2)))


@pytest.mark.parametrize("dtype", ["u1", "f4", ">f4", "i8"])
@pytest.mark.parametrize("width", [7, 1 << 17])
def test_normalizing_goes_on_in_larger_pieces_when_the_gil_is_scarce(monkeypatch, dtype, width):
    monkeypatch.setattr(normalize, "TILE_BYTES", 1)
    monkeypatch.setattr(normalize, "_CROWDED_OUT_SECONDS", -1)
    x, rows = np.arange(5 * width).reshape(5, -1).astype(dtype) % 99, [4, 0, 2, 2, 1]
    with without_kernels():
        (got,) = load(ArraySource(x.astype(dtype)), 5, sampler=rows, transform=T.Normalize(1, 2))
    np.testing.assert_array_equal(got, (x[rows].astype("f4") - 1) / 2)
