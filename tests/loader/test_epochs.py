import itertools
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

from dali_adapt import ArraySource
from dali_adapt import transforms as T

from ..helpers import Numbers, eventually, ids, load


def shuffling(source=None, **options):
    return load(source or ArraySource(np.arange(40)), 4, shuffle=True, seed=0, **options)


@pytest.fixture(scope="module")
def epochs():
    loader = shuffling()
    return [ids(loader) for _ in range(8)]


@pytest.mark.parametrize("taken", [1, 5, 10])
def test_an_abandoned_or_counted_out_epoch_is_followed_by_a_whole_one(epochs, taken, backend):
    loader = shuffling(backend=backend)
    assert ids(itertools.islice(loader, taken)) == epochs[0][: 4 * taken]
    assert ids(loader) == epochs[1]


def test_an_iterators_epoch_is_fixed_at_its_first_next(epochs):
    loader = shuffling()
    iter(loader)
    batches = iter(loader)
    loader.set_epoch(5)
    first = next(batches)
    loader.sampler.set_epoch(2)
    assert ids([first, *batches]) == epochs[5]
    assert list(loader.sampler) == ids(loader) == epochs[2]
    assert ids(loader) == epochs[3]


def test_an_exhausted_iterator_stays_exhausted():
    batches = iter(shuffling())
    assert len(batches) == len(list(batches)) == 10
    assert list(batches) == []


@pytest.mark.parametrize(
    ("rows", "drop_last", "sizes"),
    [(10, False, [4, 4, 2]), (10, True, [4, 4]), (3, False, [3]), (3, True, []), (0, False, [])],
)
def test_batch_sizes_are_the_same_in_every_epoch(rows, drop_last, sizes, backend):
    source = ArraySource(np.zeros((rows, 2)))
    options = {"drop_last": drop_last, "transform": T.Normalize(0, 1), "backend": backend}
    loader = load(source, 4, shuffle=True, **options)
    assert len(loader) == len(sizes)
    assert [[len(batch) for batch in loader] for _ in range(3)] == [sizes] * 3


def test_reading_runs_on_into_the_next_epoch_and_is_dropped_for_another(epochs):
    source = Numbers(40)
    loader = shuffling(source)
    assert ids(itertools.islice(loader, 10)) == epochs[0]
    assert eventually(lambda: source.rows_read >= 44)
    assert any(set(epochs[1][:4]) <= set(read) for read in source.reads[-8:])
    loader.set_epoch(7)
    assert ids(loader) == epochs[7]


def test_setting_the_coming_epoch_keeps_the_work_done_ahead():
    source = Numbers(40)
    loader = shuffling(source)
    for number in range(20):
        loader.set_epoch(number)
        list(loader)
    loader.close()
    assert source.rows_read <= 21 * 40


def test_changes_to_a_tensor_dataset_show_in_the_next_epoch():
    dataset = TensorDataset(torch.zeros(20))
    loader = load(dataset, 4)
    list(loader)
    time.sleep(0.05)
    dataset.tensors[0].add_(1)
    assert ids(x for (x,) in loader) == [1] * 20
    dataset.tensors = (torch.full((3,), 2.0),)
    assert ids(x for (x,) in loader) == [2] * 3


def test_a_sampler_runs_once_an_epoch_on_the_callers_thread_and_never_early():
    calls = []

    class Sampler:
        def __iter__(self):
            calls.append("start")
            for row in range(9):
                assert threading.current_thread() is threading.main_thread()
                yield row

    loader = load(Numbers(9), 2, sampler=Sampler())
    batches = iter(loader)
    assert calls == []
    assert ids(iter(batches.__next__, None)) == list(range(9))
    time.sleep(0.05)
    assert calls == ["start"]


def test_a_samplers_reads_are_parallel():
    both = threading.Barrier(2, timeout=20)
    source = Numbers(40, lambda rows: 4 <= rows[0] < 12 and not both.broken and both.wait())
    batches = iter(load(source, 4, sampler=range(40), num_workers=2, memory_limit=200))
    assert ids(batches) == list(range(40))
    assert not both.broken


@pytest.mark.parametrize("batched", [False, True])
def test_set_epoch_reaches_a_distributed_sampler(batched):
    source = ArraySource(np.arange(30))
    ours, theirs = (DistributedSampler(source, 2, 1) for _ in range(2))
    options = {"batch_sampler": BatchSampler(ours, 4, False)} if batched else {"sampler": ours}
    loader = load(source, **options)
    loader.set_epoch(3)
    theirs.set_epoch(3)
    assert ids(loader) == ids(DataLoader(source, 4, sampler=theirs))


def test_an_endless_sampler_is_not_run_to_its_end():
    loader = load(Numbers(5), 2, sampler=itertools.cycle(range(5)))
    assert ids(itertools.islice(loader, 4)) == [0, 1, 2, 3, 4, 0, 1, 2]
