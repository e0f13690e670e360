import contextlib
import pickle

import numpy as np
import pytest
import torch

from dali_adapt import ArraySource, Clips, DataError
from dali_adapt import transforms as T

from ..helpers import load
from ..internals import without_kernels

LENGTHS = np.random.default_rng(0).integers(0, 9, 50)
ROWS = [np.arange(1, n + 1, dtype=np.int16) + 10 * row for row, n in enumerate(LENGTHS)]
WIDE = [np.stack([row, -row], 1) for row in ROWS]
OPTIONS = pytest.mark.parametrize(
    "options",
    [
        {"side": "left"},
        {"max_length": 3},
        {"side": "left", "max_length": 5, "length": 6},
        {"length": 9},
    ],
    ids=str,
)


def padded_by_numpy(rows, side="right", max_length=None, length=None):
    rows = [row[:max_length] for row in rows]
    width = length or max(map(len, rows))

    def pad(row, value):
        ends = (width - len(row), 0) if side == "left" else (0, width - len(row))
        return np.pad(row, [ends, *[(0, 0)] * (row.ndim - 1)], constant_values=value).tolist()

    return [pad(row, -1) for row in rows], [pad(np.ones(len(row), bool), False) for row in rows]


def check(loader, rows, options):
    for start, ((padded, mask),) in zip(range(0, len(rows), 5), loader, strict=True):
        assert mask.dtype == torch.bool and padded.is_contiguous() and mask.is_contiguous()
        expected = padded_by_numpy(rows[start : start + 5], **options)
        assert (padded.tolist(), mask.tolist()) == expected


@OPTIONS
@pytest.mark.parametrize("rows", [ROWS, WIDE], ids=["flat", "wide"])
@pytest.mark.parametrize("cache", [None, "device"])
def test_cutting_sides_and_masks(way, cache, rows, options):
    steps = [T.Pad(value=-1, return_mask=True, **options), T.Cast(torch.float32)]
    check(load(ArraySource([rows]), 5, transform=steps, backend=way, cache=cache), rows, options)


@OPTIONS
@pytest.mark.parametrize("kernels", [contextlib.nullcontext, without_kernels])
def test_with_a_widening_cast_and_for_a_dataset(kernels, options):
    steps = [T.Cast(torch.int64), T.Pad(value=-1, return_mask=True, **options), torch.clone]
    with kernels():
        check(load(ArraySource([WIDE]), 5, transform=steps), WIDE, options)
        check(load([(row,) for row in ROWS], 5, transform=steps), ROWS, options)


@OPTIONS
def test_called_on_lists_and_tensors(options):
    pad = T.Pad(value=-1, return_mask=True, **options)
    for rows in ([row.tolist() for row in ROWS], torch.ones(2, 7, 2), torch.ones(2, 2)):
        expected = padded_by_numpy([np.asarray(row) for row in rows], **options)
        assert tuple(part.tolist() for part in pad(rows)) == expected


def test_each_frame_of_a_clip_is_padded():
    steps = T.Pad(value=-1, side="left", max_length=4, return_mask=True)
    ((padded, mask),) = next(iter(load(Clips(ArraySource([ROWS]), 5), 1, transform=steps)))
    assert (padded[0].tolist(), mask[0].tolist()) == padded_by_numpy(ROWS[:5], "left", 4)


def test_lengths_are_those_after_cutting():
    pad = T.Pad(max_length=3, side="left", return_lengths=True)
    (((_, lengths),),) = load(ArraySource([ROWS]), 50, transform=pad)
    assert lengths.tolist() == np.minimum(LENGTHS, 3).tolist()


@pytest.mark.parametrize("cache", [None, "device"])
@pytest.mark.parametrize("kind", ["numbers", "wide", "code points", "text"])
def test_a_callable_before_pad_gets_the_rows(way, cache, kind):
    texts = ["".join(map(chr, row)) for row in ROWS]
    stored, first, rows = {
        "numbers": (ROWS, [T.Cast(torch.float32)], ROWS),
        "wide": (WIDE, [], WIDE),
        "code points": (texts, [T.CodePoints()], ROWS),
        "text": (texts, [], ROWS),
    }[kind]
    devices = set()

    def last_three(batch):
        if kind == "text":
            return [list(map(ord, text[-3:])) for text in batch]
        devices.update(row.device for row in batch)
        return [row[-3:] for row in batch]

    def noting(batch):
        devices.update(part.device for part in batch[0])
        return batch

    steps = [*first, last_three, T.Pad(value=-1, side="left", return_mask=True)]
    options = {"backend": way, "cache": cache, "batch_transform": noting}
    loader = load(ArraySource([stored]), 5, transform=steps, **options)
    check(loader, [row[-3:] for row in rows], {"side": "left"})
    assert devices == {loader.device}


def test_rows_that_agree_reach_a_callable_before_pad_as_one_tensor():
    batches = load(ArraySource([ROWS]), 1, transform=[torch.neg, T.Pad()])
    assert [batch[0].tolist() for (batch,) in batches] == [(-row).tolist() for row in ROWS]


def test_a_callable_before_pad_gets_images_that_differ(way):
    clips = [np.full((n, 4 + n, 5), n, np.uint8) for n in (1, 2)]
    steps = [T.CenterCrop(2), lambda batch: [clip[:, 0, 0] for clip in batch], T.Pad()]
    ((batch,),) = load(ArraySource([clips]), 2, transform=steps, backend=way)
    assert batch.tolist() == [[1, 0], [2, 2]]


def test_mistakes():
    for options in ({"side": "top"}, {"max_length": 0}, {"return_mask": 1, "return_lengths": 1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            T.Pad(**options)
    with pytest.raises(DataError, match="pass max_length"):
        list(load(ArraySource([ROWS]), 50, transform=T.Pad(2)))
    with pytest.raises(TypeError, match="return one of those entries"):
        T.Pad()({"input_ids": [[1]]})


def test_new_options_are_pickled_and_shown():
    pad = pickle.loads(pickle.dumps(T.Pad(max_length=2, side="left", return_mask=True)))
    assert repr(pad).endswith("max_length=2, side='left', return_mask=True)")
