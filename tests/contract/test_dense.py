"""The promises that hold for every source on both backends."""

import gc
import json
import pickle

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from dali_adapt import DataError
from dali_adapt import transforms as T

from ..helpers import assert_same, epoch, eventually, load, reader_threads
from .cases import ROWS, SOURCES, X, Y, make_source


@pytest.fixture(params=SOURCES)
def source(request):
    return make_source(request.param, request)


def stored(rows, dtype):
    """SQLite has no float32."""
    return X[rows].astype(np.float64) if dtype == np.float64 else X[rows]


def order(loader):
    x, y = epoch(loader)
    assert_same(x, stored(y, x.dtype))
    return y.tolist()


def test_unshuffled_batches_equal_a_dataloaders(source, backend):
    loader = load(source, 8, backend=backend)
    plain = list(DataLoader(source, 8))
    assert len(loader) == len(plain) == 7
    for ours, theirs in zip(loader, plain, strict=True):
        assert type(ours) is type(theirs)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert order(loader) == Y.tolist()


def test_each_shuffled_epoch_holds_every_row_once_in_a_new_order(source, backend):
    loader = load(source, 8, shuffle=True, backend=backend)
    orders = [order(loader) for _ in range(3)]
    assert all(sorted(one) == Y.tolist() for one in orders)
    assert len({tuple(one) for one in [*orders, Y]}) == 4


def test_the_order_depends_on_seed_and_epoch_alone(source, backend):
    reference = load(torch.utils.data.TensorDataset(*map(torch.tensor, (X, Y))), 8, True, seed=5)
    expected = [order(reference), order(reference)]
    for options in ({"num_workers": 1, "prefetch_factor": 1}, {"num_workers": 5}):
        loader = load(source, 8, shuffle=True, seed=5, backend=backend, **options)
        assert [order(loader), order(loader)] == expected


def test_drop_last_drops_only_the_short_batch(source, backend):
    loader = load(source, 8, shuffle=True, drop_last=True, backend=backend)
    assert [len(y) for _, y in loader] == [8] * len(loader) == [8] * 6
    assert len(set(order(loader))) == 48


def test_samplers_are_followed_exactly(source, backend):
    wanted = [3, 1, 3, 0, 52, 52, 17]
    assert order(load(source, 3, sampler=wanted, backend=backend)) == wanted
    batches = [[9, 2], [40], [5, 5, 5, 1]]
    loader = load(source, batch_sampler=batches, backend=backend)
    assert [y.tolist() for _, y in loader] == batches


def test_a_bad_index_costs_only_its_own_batch(source, backend):
    batches = iter(load(source, 2, sampler=[0, 1, 2, ROWS, 4, 5], backend=backend))
    assert next(batches)[1].tolist() == [0, 1]
    with pytest.raises(DataError, match=f"row {ROWS}.* has {ROWS} rows"):
        next(batches)
    assert [y.tolist() for _, y in batches] == [[4, 5]]


def test_normalized_values_equal_numpys(source, backend):
    mean, std = np.linspace(-1, 1, 600), np.linspace(0.5, 3, 600)
    loader = load(source, 8, shuffle=True, transform=T.Normalize(mean, std), backend=backend)
    x, y = epoch(loader)
    assert x.dtype == np.float32
    np.testing.assert_allclose(x, (X[y] - mean) / std, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("transform", [None, T.Normalize(0, 1)], ids=["raw", "normalized"])
def test_a_batch_is_the_callers(source, backend, transform):
    loader = load(source, 4, shuffle=True, transform=transform, backend=backend)
    kept = [(x[1:], y[1:]) for x, y in loader]
    batches = list(loader)
    for count, batch in enumerate(batches):
        for field in batch:
            assert field.is_contiguous() and field._version == 0
            assert field.untyped_storage().nbytes() == field.nbytes
        assert_same(batch[0].numpy(), stored(batch[1].numpy(), batch[0].numpy().dtype))
        for field in batch:
            field.fill_(-count)
    assert sorted(order(loader)) == Y.tolist()
    loader.close()
    assert all(np.array_equal(x, X[y.numpy()]) for x, y in kept)


def test_two_iterators_do_not_disturb_each_other(source, backend):
    alone = load(source, 8, shuffle=True, seed=1)
    loader = load(source, 8, shuffle=True, seed=1, backend=backend)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert [order(first), order(second)] == [order(alone), order(alone)]


def test_a_pickled_loader_goes_on_with_the_same_epoch(source, backend):
    loader = load(source, 8, shuffle=True, transform=T.Normalize(0, 1), backend=backend)
    assert order(pickle.loads(pickle.dumps(loader))) == order(loader)
    next(iter(loader))
    assert order(pickle.loads(pickle.dumps(loader))) == order(loader)


def test_a_tiny_memory_limit_still_gives_every_row(source, backend, recwarn):
    loader = load(source, 8, shuffle=True, memory_limit=1, backend=backend)
    assert sorted(order(loader)) == Y.tolist()


@pytest.mark.parametrize("ending", ["close", "collect"])
def test_threads_and_descriptors_are_returned(source, backend, ending):
    gc.collect()
    threads, descriptors = set(reader_threads()), psutil.Process().num_fds()
    loader = load(source, 8, shuffle=True, backend=backend)
    batches = iter(loader)
    next(batches)
    assert set(reader_threads()) - threads
    if ending == "close":
        loader.close()
        assert eventually(lambda: psutil.Process().num_fds() <= descriptors)
    else:
        del loader, batches
    assert eventually(lambda: set(reader_threads()) <= threads)


@pytest.mark.parametrize("cache", ["host", "disk", "device"])
def test_a_cache_gives_the_same_batches_and_is_never_written_to(source, backend, cache, on_device):
    options = {"shuffle": True, "seed": 3, "transform": T.Normalize(0, 1), "backend": backend}
    plain, cached = load(source, 8, **options), load(source, 8, cache=cache, **options)
    for _ in range(2):
        for ours, theirs in zip(cached, plain, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
            for field in ours:
                assert field.untyped_storage().nbytes() == field.nbytes
                field.fill_(-1)
    assert order(load(source, 3, sampler=[5, 0, 5, 52], cache=cache)) == [5, 0, 5, 52]


def test_resuming_at_every_step_gives_the_same_remainder(source, backend):
    loader = load(source, 8, shuffle=True, backend=backend)
    loader.set_epoch(2)
    states, batches = [loader.state_dict()], []
    for batch in loader:
        batches.append(batch)
        states.append(json.loads(json.dumps(loader.state_dict())))
    following = order(loader)
    copy = pickle.loads(pickle.dumps(source))
    for step, state in enumerate(states):
        resumed = load(copy, 8, shuffle=True, backend=backend)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state and len(resumed) == 7
        if step < 7:
            assert order(resumed) == order(batches[step:])
        assert order(resumed) == following


def test_ranks_share_an_epoch(source):
    ranks = [load(source, 4, True, shard=(rank, 3), remainder="keep") for rank in range(3)]
    assert sorted(row for loader in ranks for row in order(loader)) == Y.tolist()


def test_a_collate_fn_gets_samples(source):
    options = {"batch_size": 8, "collate_fn": lambda samples: {"got": samples}}
    torch.testing.assert_close(
        list(load(source, **options))[-1]["got"], list(DataLoader(source, **options))[-1]["got"]
    )


def test_fit_equals_numpy(source):
    fitted = T.Normalize.fit(source, 0)
    np.testing.assert_allclose(fitted.mean, X.mean(0, np.float64), atol=1e-12)
    np.testing.assert_allclose(fitted.std, X.std(0, np.float64), rtol=1e-12)
