"""The promises that hold for text and variable-length rows, from every source that has them."""

import json
import pickle

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from dali_adapt import Clips, DataError
from dali_adapt import transforms as T

from ..helpers import load
from .cases import RAGGED_SOURCES, ROWS, TOKENS, WORDS, Y, make_source

PAD = T.Pad(value=-1, return_lengths=True)


@pytest.fixture(params=RAGGED_SOURCES)
def source(request):
    return make_source(request.param, request)


def padded(rows, value=-1):
    return pad_sequence([torch.tensor(row) for row in rows], True, value)


def order(batches):
    """The rows of batches that ``PAD`` made, each checked against what was stored."""
    rows = []
    for (tokens, lengths), words, y in batches:
        own = y.tolist()
        torch.testing.assert_close(tokens, padded(TOKENS[row] for row in own), rtol=0, atol=0)
        assert lengths.tolist() == [len(TOKENS[row]) for row in own]
        assert words == [WORDS[row] for row in own]
        rows += own
    return rows


@pytest.mark.parametrize("cache", [None, "host", "disk", "device"])
def test_every_row_comes_once_in_the_one_order(source, backend, cache, on_device):
    loader = load(source, 8, True, seed=5, transform=PAD, backend=backend, cache=cache)
    reference = load(range(ROWS), 8, True, seed=5)
    for _ in range(2):
        assert order(loader) == torch.cat(list(reference)).tolist()


@pytest.mark.parametrize("limit", [1, 4000])
def test_a_small_memory_limit_still_gives_every_row(source, limit, recwarn):
    assert sorted(order(load(source, 8, True, transform=PAD, memory_limit=limit))) == Y.tolist()


def test_samplers_are_followed_exactly(source):
    wanted = [3, 14, 3, 0, 52, 52, 14, 14]  # row 14 is empty
    assert order(load(source, 3, sampler=wanted, transform=PAD)) == wanted


@pytest.mark.parametrize("cache", [None, "host", "device"])
def test_steps_before_and_after_padding(source, backend, cache, on_device):
    transform = {
        0: [T.Normalize(1, 2), T.Pad(7, value=0.5), T.Cast(torch.float64)],
        1: [T.CodePoints(), T.Pad(), T.Normalize(0, 4)],
    }
    for tokens, codes, y in load(
        source, 8, True, transform=transform, backend=backend, cache=cache
    ):
        expected = padded([np.zeros(7), *((TOKENS[row] - 1) / 2 for row in y)], 0.5)[1:]
        torch.testing.assert_close(tokens, expected)
        torch.testing.assert_close(codes, padded((list(map(ord, WORDS[r])) for r in y), 0) / 4)


@pytest.mark.parametrize("cache", [None, "host", "disk", "device"])
def test_without_padding_only_the_rows_of_one_batch_have_to_agree(source, cache, on_device):
    batches = iter(load(source, batch_sampler=[[0, 7], [8, 9], [10], [9, 16]], cache=cache))
    assert next(batches)[0].tolist() == [TOKENS[0].tolist(), TOKENS[7].tolist()]
    with pytest.raises(DataError, match=r"different shapes.*\(3,\) and \(5,\).*T\.Pad"):
        next(batches)
    assert [x.tolist() for x, _, _ in batches] == [[[10]], [[9, 10, 11], [16, 17, 18]]]


def test_a_row_that_is_too_long_costs_only_its_own_batch(source):
    batches = iter(load(source, 2, sampler=[0, 1, 2, 11, 4, 5], transform=T.Pad(5)))
    assert next(batches)[2].tolist() == [0, 1]
    with pytest.raises(DataError, match=r"Row 11 of .* a row of length 6"):
        next(batches)
    assert [y.tolist() for _, _, y in batches] == [[4, 5]]


@pytest.mark.parametrize("cache", [None, "host", "device"])
def test_a_batch_is_the_callers(source, cache, on_device):
    for size, transform in ((4, T.Pad()), (1, None)):
        loader = load(source, size, True, transform=transform, cache=cache)
        for tokens, _, _ in loader:
            assert tokens.is_contiguous() and tokens.untyped_storage().nbytes() == tokens.nbytes
            tokens.fill_(-7)
        assert all(tokens.equal(padded((TOKENS[r] for r in y), 0)) for tokens, _, y in loader)


def test_a_pickled_source_resumes_at_every_step(source):
    loader, states, batches = load(source, 8, True, transform=PAD), [], []
    for batch in loader:
        batches.append(batch)
        states.append(json.loads(json.dumps(loader.state_dict())))
    for step, state in enumerate(states[:-1], 1):
        resumed = load(pickle.loads(pickle.dumps(source)), 8, True, transform=PAD)
        resumed.load_state_dict(state)
        assert order(resumed) == order(batches[step:])


@pytest.mark.parametrize("cache", [None, "disk"])
def test_samples_come_one_by_one_and_to_a_collate_fn(source, cache):
    collated = [one for batch in load(source, 8, collate_fn=list, cache=cache) for one in batch]
    for samples in (collated, [source[row] for row in range(ROWS)]):
        assert [tokens.tolist() for tokens, _, _ in samples] == [row.tolist() for row in TOKENS]
        assert [word for _, word, _ in samples] == WORDS


@pytest.mark.parametrize("cache", [None, "host", "device"])
@pytest.mark.parametrize("name", ["ragged arrays", "ragged hdf5", "ragged parquet"])
def test_clips_are_padded_frame_by_frame(name, cache, on_device, request):
    clips = Clips(make_source(name, request), 3)
    for (tokens, lengths), words, y in load(clips, 5, True, transform=PAD, cache=cache):
        frames = (tokens.flatten(0, 1), lengths.flatten()), [w for c in words for w in c], y.ravel()
        assert tokens.shape[:2] == lengths.shape == y.shape and order([frames])


def test_fit_equals_numpy(source):
    fitted, values = T.Normalize.fit(source, 0, axis=None), np.concatenate(TOKENS)
    np.testing.assert_allclose([fitted.mean, fitted.std], [values.mean(), values.std()])
