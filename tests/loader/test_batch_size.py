"""A batch that can never fit is refused when the loader is made."""

import numpy as np
import pytest
from torch.utils.data import BatchSampler, RandomSampler

from dali_adapt import ArraySource
from dali_adapt import transforms as T
from dali_adapt.loader import batch_size
from tests.helpers import load

IMAGES = ArraySource(np.zeros((200, 1, 100, 100), np.uint8))


@pytest.fixture(autouse=True)
def one_megabyte(monkeypatch):
    monkeypatch.setattr(batch_size, "container_memory", lambda: 10**6)


@pytest.mark.parametrize(
    ("source", "transform"),
    [
        (IMAGES, T.Normalize(0, 2)),
        (IMAGES, [T.Resize((200, 200)), abs]),
        (ArraySource(np.zeros(200, int)), T.OneHot(10_000)),
        (ArraySource([["a"] * 200]), [T.Labels(["a"]), T.OneHot(10_000)]),
        (ArraySource([[np.zeros(n) for n in range(200)]]), T.Pad(50_000)),
    ],
)
def test_transforms_count(source, transform):
    with pytest.raises(ValueError, match=r"50 rows .* once it is transformed.* container"):
        load(source, 50, transform=transform)
    load(source, 10, transform=transform)


def test_steps_that_shrink_a_batch_or_follow_a_callable_are_not_held_against_it():
    load(IMAGES, 50, transform=[T.CenterCrop(10), T.Normalize(0, 2)])
    load(IMAGES, 50, transform=[lambda batch: batch[..., :1], T.Normalize(0, 2)])


@pytest.mark.parametrize(
    "batches",
    [
        lambda size: BatchSampler(range(200), size, False),
        lambda size: BatchSampler(RandomSampler(IMAGES, True, size), 999, False),
        lambda size: [[0], [1] * size],
        lambda size: np.zeros((2, size), int),
    ],
)
def test_batch_samplers_count(batches):
    with pytest.raises(ValueError, match=r"150 rows .* batch_sampler"):
        load(IMAGES, batch_sampler=batches(150))
    load(IMAGES, batch_sampler=batches(90))


def test_a_batch_sampler_is_not_advanced():
    assert len(list(load(IMAGES, batch_sampler=iter([[0], [1]])))) == 2
