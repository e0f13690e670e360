"""Ragged rows against plain lists of arrays."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from dali_adapt import ArraySource, DataError, TableSource
from dali_adapt import transforms as T
from dali_adapt.rows.dense import DenseRows
from dali_adapt.rows.dtypes import objects
from dali_adapt.rows.ragged import RaggedRows
from dali_adapt.rows.slab import concatenate

from ..helpers import load, require


def counting(shapes, dtype="i2"):
    return [
        (np.arange(np.prod(s)) + 9 * n + 1).astype(dtype).reshape(s) for n, s in enumerate(shapes)
    ]


def assert_rows(rows, expected):
    got = rows.gather().tolist()
    assert [(a.shape, a.tolist()) for a in got] == [(a.shape, a.tolist()) for a in expected]


SHAPES = st.lists(array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=9), min_size=1)


@given(SHAPES, SHAPES, st.randoms())
def test_rows_of_any_shapes_survive_packing_joining_and_taking(one, other, chance):
    first, second, dense = counting(one), counting(other), np.ones((2, 3), "i2")
    pieces = [RaggedRows.of(objects(rows)).packed() for rows in (first, second)]
    joined, expected = concatenate([*pieces, DenseRows(dense)]), [*first, *second, *dense]
    places = chance.choices(range(len(expected)), k=7)
    taken = joined.take(np.array(places))
    for rows in (taken, taken.compacted()):
        assert_rows(rows, [expected[place] for place in places])


@given(
    st.lists(st.integers(0, 6), min_size=1),
    st.sampled_from([(), (2,), (2, 3), (0,)]),
    st.sampled_from(["u1", "i8", "f2", "?", "u2", "c8"]),
    st.integers(0, 1),
    st.integers(0, 40),
    st.booleans(),
    st.randoms(),
)
def test_padding_equals_numpys(lengths, trailing, dtype, value, extra, on_device, chance):
    arrays = counting([(length, *trailing) for length in lengths], dtype)
    rows, width = RaggedRows.of(objects(arrays)).packed(), max(lengths) + extra
    if on_device:
        extents = np.stack([np.cumsum(lengths) - lengths, lengths], axis=1)
        rows = rows._replace(values=torch.from_numpy(rows.values), extents=torch.tensor(extents))
    places = chance.choices(range(len(arrays)), k=5)
    got = rows.take(np.array(places)).padded(width, np.array(value, dtype), trailing)
    expected = np.full((5, width, *trailing), value, dtype)
    for line, place in zip(expected, places, strict=True):
        line[: lengths[place]] = arrays[place]
    np.testing.assert_array_equal(np.asarray(got), expected, strict=True)


def test_an_empty_row_need_not_have_the_others_shape_but_any_other_must():
    assert RaggedRows.of(objects(counting([(2, 3), (0,)]))).packed().trailing_shape() == (3,)
    with pytest.raises(DataError, match=r"shapes \(1,\) to \(2, 3\)"):
        RaggedRows.of(objects(counting([(2, 3), (1,)]))).packed().trailing_shape()


@pytest.mark.parametrize("cache", [None, "host", "disk", "device"])
def test_no_object_is_made_for_a_row_from_a_table_to_a_batch(cache, on_device, monkeypatch):
    lists = [list(range(row % 5)) for row in range(40)]
    gather = RaggedRows.gather

    def gather_one(rows):
        assert rows.length == 1  # a few single rows tell the size of all
        return gather(rows)

    monkeypatch.setattr(RaggedRows, "gather", gather_one)
    monkeypatch.setattr(RaggedRows, "of", None)
    source = TableSource(require("pyarrow").table({"x": lists}), "x")
    for steps in ([T.Pad(4)], [T.Normalize(0, 1), T.Pad(4)]):
        got = torch.cat(list(load(source, 8, transform=steps, cache=cache)))
        assert got.tolist() == [[*row, *[0] * (4 - len(row))] for row in lists]


def test_a_batch_of_empty_rows_has_one_shape_whatever_shares_its_slab():
    rows = np.fromiter([np.ones(0), np.ones((2, 3))] * 50, object)
    shapes = {batch.shape for batch in load(ArraySource(rows), 1, transform=T.Pad())}
    assert shapes == {(1, 0), (1, 2, 3)}
