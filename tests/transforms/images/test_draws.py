"""Draws follow from the seed, the epoch and a sample's place in it."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from dali_adapt import ArraySource
from dali_adapt import transforms as T

from ...helpers import epoch, joined, load, require
from .pictures import grid

GRIDS = np.stack([grid(200, 200)] * 48)
CROP = T.RandomCrop(1)


def places(batches):
    return [tuple(place) for place in joined(batches).reshape(-1, 2).tolist()]


def crops(dataset=None, batch_size=4, **options):
    options = {"transform": CROP, "seed": 5, **options}
    return load(ArraySource(GRIDS) if dataset is None else dataset, batch_size, **options)


def test_the_draws_are_pinned():
    assert places(crops())[:3] == [(72, 187), (70, 37), (48, 187)]


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "dali"},
        {"batch_size": 7},
        {"num_workers": 3, "prefetch_factor": 1},
        {"cache": "host"},
        {"cache": "device"},
        {"transform": [torch.clone, CROP]},
        {"transform": [T.CenterCrop(200), CROP]},
        {"collate_fn": torch.stack},
        {"dataset": list(GRIDS)},
        {"dataset": list(GRIDS), "num_workers": 2, "persistent_workers": True},
        {"dataset": list(GRIDS), "cache": "host"},
        {"dataset": list(GRIDS), "transform": [torch.clone, CROP]},
    ],
    ids=lambda options: ", ".join(options),
)
def test_nothing_else_changes_them(options, on_device):
    if options.get("backend"):
        require("nvidia.dali")
    plain, other = crops(), pickle.loads(pickle.dumps(crops(**options)))
    for _ in range(2):
        assert places(other) == places(plain)


def test_samples_epochs_seeds_and_ranks_all_differ():
    loader = crops()
    ranks = [crops(sampler=[0] * 96, shard=(rank, 2), seed=7) for rank in range(2)]
    drawn = [place for one in (loader, loader, crops(seed=6), *ranks) for place in places(one)]
    assert len(set(drawn)) > 0.98 * len(drawn) == 0.98 * 240


def test_ranks_draw_what_one_loader_would():
    assert [p for rank in range(3) for p in places(crops(shard=(rank, 3)))] == places(crops())


@pytest.mark.parametrize("dataset", [None, list(GRIDS)], ids=["source", "ordinary"])
@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "shard": (1, 2)},
        {"sampler": [3] * 40},
        {"batch_size": 1, "batch_sampler": [[1], [2, 2, 2], [0, 5], [4, 4, 4, 4], [7]]},
    ],
    ids=lambda options: ", ".join(options),
)
def test_a_resumed_loader_goes_on_with_the_same_draws(dataset, options):
    first = crops(dataset, **options)
    list(first)
    batches = iter(first)
    done = places(itertools.islice(batches, 3))
    second = crops(dataset, **options, seed=99)
    second.load_state_dict(first.state_dict())
    rest = places(batches)
    assert places(second) == rest and len(set(done + rest)) == len(done + rest)
    assert places(second) == places(first)


def test_only_the_fields_of_one_key_share_draws(backend):
    source = ArraySource([GRIDS, GRIDS.astype("i8"), GRIDS])
    a, b, c = epoch(crops(source, transform={(0, 1): CROP, 2: CROP}, backend=backend))
    assert_array_equal(a, b)
    assert (a != c).mean() > 0.9


def test_a_failed_batch_does_not_shift_later_draws():
    good = [[0, 1], [2, 3], [4, 5]]
    batches = iter(crops(batch_size=1, batch_sampler=[good[0], [0, 999], good[2]]))
    next(batches)
    with pytest.raises(IndexError):
        next(batches)
    assert places(batches) == places(crops(batch_size=1, batch_sampler=good))[4:]
