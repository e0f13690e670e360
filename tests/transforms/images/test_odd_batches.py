"""Batches with no images, and clips whose frames differ."""

import pytest

from dali_adapt import Clips, DataError
from dali_adapt import transforms as T

from ...helpers import load
from .pictures import Listed, noise


def test_an_empty_batch_is_not_taken_for_text(way):
    source, steps = Listed(x=[noise(3, 4, 5), noise(3, 5, 4)]), [[], [1], [], [0]]
    loader = load(source, batch_sampler=steps, transform=T.CenterCrop(2), backend=way)
    assert [batch.shape for batch in loader] == [(0,), (1, 3, 2, 2)] * 2


def test_a_clip_whose_frames_differ_in_size_is_named(way):
    frames = [noise(3, 4, 4)] * 4 + [noise(3, 5, 4)]
    loader = load(Clips(Listed(x=frames), 2), 4, transform=T.CenterCrop(2), backend=way)
    with pytest.raises(DataError, match=r"Row 3 of .*\(3, 4, 4\) and \(3, 5, 4\).*at one size"):
        list(loader)
    frames[4] = frames[0]
    assert [batch.shape for batch in loader] == [(4, 2, 3, 2, 2)]
