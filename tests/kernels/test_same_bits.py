"""A kernel gives the bits that the NumPy path gives, and both agree with plain arithmetic."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from dali_adapt import ArraySource, HDF5Source
from dali_adapt import transforms as T
from dali_adapt.kernels import one_pass
from dali_adapt.kernels.gather import take_rows
from dali_adapt.kernels.runs import join_runs, pad_compiled
from dali_adapt.order.permutation import MOST_SORTED, Permutation

from ..helpers import assert_same, joined, load, require, write
from ..internals import kernel_calls, without_kernels

TYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]


def bits(batches):
    return [(b.dtype, b.shape, b.is_contiguous(), b.numpy().tobytes()) for b in batches]


def both_ways(source, kernel, *arguments, **options):
    """The batches, once they have come out alike with and without that kernel."""
    with kernel_calls() as calls, load(source, *arguments, seed=1, **options) as loader:
        batches = list(loader)
    with (
        pytest.MonkeyPatch.context() as patch,
        load(source, *arguments, seed=1, **options) as loader,
    ):
        patch.setattr(one_pass, "_BYTES_STREAMED", 0)  # as for a large slab
        assert bits(batches) == bits(loader)
    with without_kernels(), load(source, *arguments, seed=1, **options) as loader:
        assert bits(batches) == bits(loader)
    assert kernel in calls
    return batches


@st.composite
def stored_rows(draw, least_axes=0):
    """In any byte order and layout, and perhaps not aligned."""
    sides = st.sampled_from([5, 6, 9, 17, 33] if least_axes else [1, 2, 3, 5, 70])
    shape = (11, *draw(st.lists(sides, min_size=least_axes, max_size=3)))
    dtype = np.dtype(draw(st.sampled_from(TYPES))).newbyteorder(draw(st.sampled_from("<>")))
    values = np.random.default_rng(0).integers(-100, 100, shape).astype(dtype)
    layout = draw(st.sampled_from(["plain", "unaligned", "transposed", "backwards"]))
    if layout == "unaligned":
        return np.frombuffer(b"x" + values.tobytes(), dtype, offset=1).reshape(shape)
    return {"plain": values, "transposed": values.T.copy().T, "backwards": values[..., ::-1]}[
        layout
    ]


@settings(max_examples=300)
@given(x=stored_rows(), data=st.data())
def test_permute_cast_and_normalize(x, data):
    axes = data.draw(st.permutations(range(x.ndim - 1)))
    steps = [T.Permute(*axes)] if axes and data.draw(st.booleans()) else []
    expected = x.transpose(0, *(axis + 1 for axis in axes)) if steps else x
    if to := data.draw(st.sampled_from([None, None, "float32", "float64", "int64"])):
        steps.append(T.Cast(getattr(torch, to)))
        expected = expected.astype(to)
    else:
        shape = [data.draw(st.sampled_from([1, size])) for size in expected.shape[1:]]
        mean = np.random.default_rng(1).random(shape) + data.draw(st.sampled_from([0, 1000]))
        steps.append(T.Normalize(mean, mean % 1 + 1, axis=None))
        expected = ((expected - mean) / (mean % 1 + 1)).astype("f4")
    order = [3, 3, 10, 0, 1, 2, 7]
    got = joined(both_ways(ArraySource(x), "gather_rows", 3, sampler=order, transform=steps))
    assert got.dtype == expected.dtype
    np.testing.assert_allclose(got, expected[order], rtol=1e-5, atol=1e-5)


STEPS = [
    T.RandomHorizontalFlip(),
    T.RandomVerticalFlip(),
    T.RandomCrop(5),
    T.RandomCrop(5, padding=(1, 7), fill=1),
    T.CenterCrop(5),
]


@settings(max_examples=200)
@given(x=stored_rows(least_axes=2), steps=st.lists(st.sampled_from(STEPS), min_size=1, max_size=4))
@pytest.mark.parametrize("last", [[], [T.Cast(torch.float32), T.Normalize(3, 7)]])
def test_crops_and_flips(x, steps, last):
    both_ways(ArraySource(x), "gather_rows", 4, True, transform=[*steps, *last])


@given(x=stored_rows())
def test_a_gather_alone(x):
    order = [3, 3, 10, 0, 1, 2, 7]
    assert_same(joined(both_ways(ArraySource(x), "gather_rows", 3, sampler=order)), x[order])


def test_a_whole_augmentation_is_one_call_for_each_slab():
    x = np.zeros((8, 9, 9, 3), "u1")
    steps = [T.Permute(2, 0, 1), *STEPS[3::-3], T.Cast(torch.float32), T.Normalize([1, 2, 3], 4)]
    with kernel_calls() as calls, load(ArraySource(x), 8, sampler=range(8), transform=steps) as one:
        assert next(iter(one)).shape == (8, 3, 5, 5)
    assert calls == ["gather_rows"]


def test_every_float16_is_widened_as_numpy_does():
    x = np.arange(1 << 16).astype("u2").view("f2").reshape(4, -1)
    got = joined(both_ways(ArraySource(x), "gather_rows", 4, transform=T.Normalize(0, 1)))
    assert_same(got, x.astype("f4"))


@given(
    dtype=st.sampled_from(TYPES),
    lengths=st.lists(st.sampled_from([0, 1, 2, 7, 40, 300]), min_size=2, max_size=9).filter(any),
    trailing=st.sampled_from([(), (3,)]),
    casts=st.booleans(),
)
def test_padding(dtype, lengths, trailing, casts):
    random = np.random.default_rng(0)
    rows = [random.integers(0, 100, (n, *trailing)).astype(dtype) for n in [*lengths, 301]]
    steps = [T.Cast(torch.int64)] * casts + [T.Pad(value=1)]
    source = ArraySource(np.fromiter(rows, object))
    for start, batch in enumerate(both_ways(source, "pad_rows", 3, transform=steps)):
        own = [torch.from_numpy(row.astype("f8")) for row in rows[3 * start : 3 * start + 3]]
        assert torch.equal(batch.double(), pad_sequence(own, True, 1))
        assert batch.numpy().dtype == ("i8" if casts else dtype)


def test_stacked_columns_in_either_byte_order(tmp_path):
    a, b = np.random.default_rng(0).random((2, 20, 3)).astype("f4")
    source = HDF5Source(write(tmp_path / "a.h5", a=a, b=b.astype(">f4")), {"x": ["a", "b", "a"]})
    with kernel_calls() as calls:
        assert_same(source[[7, 2]]["x"].numpy(), np.stack([a, b, a], -1)[[7, 2]])
    assert "gather_rows" in calls


@pytest.mark.parametrize("count", [MOST_SORTED + 1, 1_000_003, 1 << 22, 10**12])
def test_the_order(count):
    order = Permutation(count, 12345)
    with kernel_calls() as calls:
        got = order.between(count - 5000, count)
    with without_kernels():
        assert_same(got, order.between(count - 5000, count))
    assert calls == ["permute_range"]


@pytest.mark.parametrize("bad", [-1, 4, 2**62])
def test_bounds_are_checked_before_anything_is_written(bad):
    values, out, two = np.arange(4), np.full(2, 9), np.array([1, 1])
    with pytest.raises(IndexError, match="item 1"):
        take_rows(values, np.array([0, bad]), out)
    with pytest.raises(IndexError, match="item 1"):
        pad_compiled(values, np.array([0, bad]), two, two, np.array(0), out)
    with pytest.raises(IndexError, match="item 1"):
        pad_compiled(values, two, two, np.array([1, bad]), np.array(0), out)
    with pytest.raises(IndexError, match="item 1"):
        join_runs(values.view("u1")[:4], np.array([0, bad]), two)
    assert out.tolist() == [9, 9]


@pytest.mark.parametrize(
    ("backend", "who"),
    [("auto", "a compiled kernel"), ("torch", "a compiled kernel"), ("dali", "DALI")],
)
def test_who_normalizes_on_the_cpu(backend, who, monkeypatch):
    dali = require("dali_adapt.backends.dali.dense")
    runs, run = [], dali.run
    monkeypatch.setattr(dali, "run", lambda *given: runs.append(1) or run(*given))
    source = ArraySource(np.ones((4, 3000), "u1"))
    with load(source, 2, True, transform=T.Normalize(0, 2), backend=backend) as loader:
        assert (joined(loader) == 0.5).all() and f"2.0): {who}\n" in loader.explain()
    assert bool(runs) == (who == "DALI")


def test_a_gpu_always_gives_dali_the_work(on_device):
    require("nvidia.dali")
    loader = load(
        ArraySource(np.ones((4, 3), "u1")), 2, transform=T.Normalize(0, 2), backend="auto"
    )
    assert "2.0): DALI\n" in loader.explain()
