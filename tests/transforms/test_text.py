"""CodePoints, Labels and OneHot, against plain Python and torch."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import one_hot
from torch.nn.utils.rnn import pad_sequence

from dali_adapt import ArraySource, DataError
from dali_adapt import transforms as T

from ..helpers import assert_same, epoch, joined, load


@given(st.lists(st.text(st.characters(), max_size=9), min_size=1, max_size=40), st.integers(1, 5))
def test_padded_code_points(texts, size):
    steps = [T.CodePoints(), T.Pad(value=-7, return_lengths=True)]
    for number, ((codes, lengths),) in enumerate(load(ArraySource([texts]), size, transform=steps)):
        some = texts[number * size :][:size]
        rows = [torch.tensor([ord(c) for c in text], dtype=torch.int64) for text in some]
        assert_same(codes.numpy(), pad_sequence(rows, batch_first=True, padding_value=-7))
        assert codes.is_contiguous() and lengths.tolist() == list(map(len, some))
        assert torch.equal(steps[1](steps[0](some))[0], codes)


def test_one_long_text_widens_only_its_own_batch():
    texts = ["ab"] * 300 + ["c" * 100_000] + ["ab"] * 99
    batches = load(ArraySource([texts]), 2, transform=[T.CodePoints(), T.Pad()])
    assert [x.shape[1] for (x,) in batches] == [2] * 150 + [100_000] + [2] * 49


def test_bytes_an_alphabet_and_vectors():
    steps = [T.CodePoints(), T.Labels(list(b"ACGT")), T.OneHot(4), T.Pad()]
    ((x,),) = load(ArraySource([[b"GA", b"", b"T"]]), 3, transform=steps)
    blank = [0] * 4
    assert x.tolist() == [[[0, 0, 1, 0], [1, 0, 0, 0]], [blank, blank], [[0, 0, 0, 1], blank]]


def test_texts_of_unequal_length_need_pad():
    source = ArraySource([["ab", "cd", "e", "fg"]])
    batches = iter(load(source, 2, transform=T.CodePoints()))
    assert next(batches)[0].tolist() == [[97, 98], [99, 100]]
    with pytest.raises(DataError, match=r"T\.Pad"):
        next(batches)


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        (["b", "a", None, "b"], ["b", None, "a"]),
        (np.array([7, -1, 2**62 + 1, 7]), np.array([2**62, 2**62 + 1, 7, -1])),
        (np.uint16([3, 9, 3]), range(10, 0, -1)),
        (np.float32([0.1, 2, 0.1]), [2, 0.1]),
        (np.array([True, False]), [True, False]),
    ],
)
def test_labels_are_positions_in_the_classes(values, classes, backend):
    labels = pickle.loads(pickle.dumps(T.Labels(classes)))
    stored = list(classes) if isinstance(values, list) else np.array(classes, values.dtype).tolist()
    expected = [stored.index(value) for value in values]
    (got,) = epoch(load(ArraySource([values]), 3, transform=labels, backend=backend))
    assert_same(got, np.int64(expected))
    (late,) = epoch(load(ArraySource([values]), 3, transform=[lambda batch: batch, labels]))
    assert_same(late, got)


@pytest.mark.parametrize("dtype", ["u1", "i8", "u4"])
def test_one_hot_equals_torchs(dtype, backend):
    classes = np.random.default_rng(0).integers(0, 5, (9, 2))
    got = joined(
        load(ArraySource(classes.astype(dtype)), 4, transform=T.OneHot(5), backend=backend)
    )
    assert_same(got, one_hot(torch.tensor(classes), 5).float())


@pytest.mark.parametrize("cache", [None, "host"])
@pytest.mark.parametrize(
    ("values", "steps", "words"),
    [
        (["a", "a", "a", "dgo"], T.Labels(["a", "dog"]), "'dgo'.*classes: 'dog', 'a'"),
        ([1, 1, 1, 5], T.Labels([1, 2]), "got 5"),
        ([1, 1, 1, 3], T.OneHot(3), "0 to 2, but got 3"),
        ([1, 1, 1, -1], T.OneHot(3), "got -1"),
        (["a", "a", "a", None], [T.CodePoints(), T.Pad()], "None.*fill="),
        (["a", "a", "a", "abc"], [T.CodePoints(), T.Pad(2)], "length 3"),
        (["a", "a", "aa", "ab"], [T.CodePoints(), T.Labels([97]), T.Pad()], "got 98"),
    ],
)
def test_a_value_that_does_not_fit_is_named_with_its_row(values, steps, words, cache):
    with pytest.raises(DataError, match=f"Row 3 of array 'x'.*{words}"):
        list(load(ArraySource({"x": values}), 2, transform=steps, cache=cache))


@pytest.mark.parametrize(
    ("values", "make", "error", "words"),
    [
        ([1], T.CodePoints, ValueError, "takes text"),
        ([1], lambda: T.Labels(["a"]), ValueError, "takes text"),
        (["a"], lambda: T.Labels([1]), ValueError, "is text"),
        ([1.0], lambda: T.OneHot(2), ValueError, "takes integers"),
        ([1], lambda: T.Labels({1, 2}), TypeError, "sorted"),
        ([1], lambda: T.Labels([1, 1]), ValueError, "more than once"),
        ([1], lambda: T.Labels([1, "a"]), ValueError, "some texts or some numbers"),
        ([1], lambda: T.OneHot(0), ValueError, "at least 1"),
    ],
)
def test_what_cannot_work_is_refused_at_once(values, make, error, words):
    with pytest.raises(error, match=words):
        load(ArraySource([values]), transform=make())


def test_labels_looks_up_each_repeated_object_once():
    lookups = []

    class Counted(str):
        def __hash__(self):
            lookups.append(self)
            return super().__hash__()

    classes = [Counted(n) for n in range(5)]
    labels, numbers = T.Labels(classes), np.random.default_rng(0).integers(5, size=5000)
    lookups.clear()
    assert labels([classes[n] for n in numbers]).tolist() == numbers.tolist()
    assert len(lookups) < 2500  # two may share a slot


def test_labels_of_more_objects_than_it_can_tell_apart_at_once():
    numbers = np.random.default_rng(0).integers(9000, size=30_000)
    classes = list(map(str, range(9000)))
    assert T.Labels(classes)([classes[n] for n in numbers]).tolist() == numbers.tolist()
    with pytest.raises(DataError, match="'other'"):
        T.Labels(classes)([*classes, "other"])
