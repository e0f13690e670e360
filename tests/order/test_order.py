import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dali_adapt import ArraySource
from dali_adapt.order.permutation import MOST_SORTED, Permutation, spread_permutation
from dali_adapt.order.shuffle import Blocks, EpochOrder, EpochSeed, Order, uniform_per_sample

from ..helpers import ids, load


def windows_of(order, draw):
    stretches = EpochOrder(order, draw).stretches([range(order.length)])
    return [stretch.rows(0, stretch.length) for stretch in stretches]


def uniform(length, draw):
    return [row for window in windows_of(Order(length, True), draw) for row in window.tolist()]


def shuffled(length=10, **options):
    return ids(load(ArraySource(np.arange(length)), 4, shuffle=True, **options))


@given(st.integers(0, 5000), st.integers(0, 2**64 - 1), st.integers(0, 10**6))
def test_an_order_is_a_permutation(length, seed, epoch):
    assert sorted(uniform(length, EpochSeed(seed, epoch))) == list(range(length))


def test_every_permutation_is_equally_likely():
    counts = Counter(tuple(uniform(4, EpochSeed(3, epoch))) for epoch in range(4800))
    assert len(counts) == 24
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 49.7  # chi-square, 0.1%


def test_neighbouring_seeds_and_epochs_share_no_order():
    draws = [EpochSeed(seed, epoch) for seed in range(10) for epoch in range(10)]
    assert len({tuple(uniform(30, draw)) for draw in draws}) == 100


def test_the_seed_comes_from_the_generator_or_from_torch():
    orders = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        orders.append((shuffled(), shuffled(generator=torch.Generator().manual_seed(seed))))
    assert orders[0] == orders[1]
    assert orders[0][0] != orders[2][0] and orders[0][1] != orders[2][1]
    assert shuffled() != shuffled()


@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=200), st.integers(1, 9), st.integers(0, 99)
)
def test_a_block_lies_within_one_window(keys, window_count, epoch):
    keys = np.array(keys)
    order = Order(len(keys), True, Blocks.from_keys(keys), window_count)
    windows = windows_of(order, EpochSeed(0, epoch))
    assert sorted(np.concatenate(windows)) == list(range(len(keys)))
    assert sum(len(set(keys[window])) for window in windows) == len(set(keys))


def test_every_stretch_of_dealt_blocks_covers_the_data_evenly():
    deals = np.array([spread_permutation(1000, EpochSeed(0, epoch).key()) for epoch in range(400)])
    assert (np.sort(deals) == np.arange(1000)).all()
    counts = np.array([np.bincount(deal[300:500] // 100) for deal in deals])
    assert counts.std() < 1.5  # blocks drawn independently would give 3.8
    first_half = np.argsort(deals) < 500
    assert abs(first_half.mean(0) - 0.5).max() < 0.11
    assert 0.4 < (first_half[:, 3] == first_half[:, 700]).mean() < 0.6


def test_a_samples_draw_does_not_depend_on_its_company():
    together = uniform_per_sample(EpochSeed(1, 2), 0, np.arange(10_000))
    assert uniform_per_sample(EpochSeed(1, 2), 0, np.array([77, 3])).tolist() == [
        *together[[77, 3]]
    ]
    assert np.histogram(together, 10, (0, 1))[0].min() > 900


@pytest.mark.parametrize("count", [0, 1, 1000, MOST_SORTED, MOST_SORTED + 1, 3 * MOST_SORTED - 7])
def test_numpy_and_torch_compute_the_same_permutation(count):
    ours = Permutation(count, 2**63 + 5).between(0, count)
    np.testing.assert_array_equal(np.sort(ours), np.arange(count))
    theirs = Permutation(count, 2**63 + 5, torch.device("cpu")).between(count // 3, count)
    np.testing.assert_array_equal(theirs, ours[count // 3 :])


@pytest.mark.parametrize("epoch", range(3))
def test_a_large_permutation_has_the_statistics_of_a_uniform_one(epoch):
    count = MOST_SORTED + 12_345
    rows = Permutation(count, EpochSeed(0, epoch).key()).between(0, count)
    positions = np.arange(count)
    views = [lambda n: n * 64 // count, lambda n: n % 64]
    # Neighbours, and positions that share half of their bits, are what a weak network gives away.
    pairs = [(positions, rows), *((rows[lag:], rows[:-lag]) for lag in (1, 2, 512, 513))]
    for (one, other), first, second in itertools.product(pairs, views, views):
        cells = np.bincount(first(one) * 64 + second(other), minlength=4096)
        chi_square = ((cells - cells.mean()) ** 2 / cells.mean()).sum()
        assert abs(chi_square - 63**2) < 5 * 89
    assert abs((np.diff(rows) > 0).mean() - 0.5) < 0.003
