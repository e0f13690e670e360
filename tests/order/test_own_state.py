"""Samplers that have a state of their own, of each kind in common use."""

import copy
import itertools
import json
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, RandomSampler

from dali_adapt import LoaderWarning

from ..engines.dataset.samples import Made
from ..helpers import Numbers, ids, load

ROWS = 24


class Stateful:
    def __len__(self):
        return ROWS

    def state_dict(self):
        return vars(self)  # not a copy, as many are not

    def load_state_dict(self, state):
        vars(self).update(state)


def order(seed):
    return np.random.default_rng(seed).permutation(ROWS).tolist()


class CountsFirst(Stateful):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(order(self.passes))


class CountsLast(CountsFirst):
    def __iter__(self):
        yield from order(self.passes)
        self.passes += 1


class Placed(Stateful):
    """As torchdata's distributed sampler: the place stays as the last pass left it."""

    def __init__(self):
        self.place = self.start = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        for row in order(0)[self.place :]:
            self.place += 1
            yield row

    def load_state_dict(self, state):
        self.start = state["place"]


class HoldsItsOrder(Stateful):
    """Unseeded, so only its own state knows this epoch's order."""

    def __init__(self):
        self.left = []

    def __iter__(self):
        self.left = self.left or order(None)
        while self.left:
            yield self.left.pop()


KINDS = [CountsFirst, CountsLast, Placed, HoldsItsOrder]


@pytest.mark.parametrize("shard", [None, (1, 2)])
@pytest.mark.parametrize("dataset", [Numbers, Made])
@pytest.mark.parametrize("by_batches", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_sampler_resumes_at_every_step(kind, by_batches, dataset, shard):
    def make():
        if by_batches:
            return load(dataset(ROWS), batch_sampler=BatchSampler(kind(), 4, False), shard=shard)
        return load(dataset(ROWS), 4, sampler=kind(), shard=shard)

    loader = make()
    list(loader)
    steps = [(batch, loader.state_dict()) for batch in loader]
    ending, following = loader.state_dict(), ids(loader)
    for done, (_, state) in enumerate([*steps, (None, ending)], 1):
        resumed = make()
        resumed.load_state_dict(json.loads(json.dumps(state)))
        resumed = pickle.loads(pickle.dumps(resumed))
        if done < len(steps):
            assert ids(resumed) == ids(batch for batch, _ in steps[done:]), done
        got = ids(resumed)
        assert len(set(got)) == len(following) and (kind is HoldsItsOrder or got == following)


@pytest.mark.parametrize("kind", KINDS)
def test_another_epoch_is_whole_though_the_state_holds_a_place(kind):
    loader, resumed = (load(Made(ROWS), 4, sampler=kind()) for _ in range(2))
    list(itertools.islice(_ := iter(loader), 2))
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(1)
    got = ids(resumed)
    assert sorted(got) == list(range(ROWS)) and (kind is HoldsItsOrder or got == ids(loader))


@pytest.mark.parametrize("kind", [CountsFirst, CountsLast, Placed])
def test_a_peek_leaves_a_samplers_count_as_on_the_other_ranks(kind):
    peeking, other = (load(Made(ROWS), 4, sampler=kind(), shard=(0, 2)) for _ in range(2))
    for _ in range(3):
        next(iter(peeking))
        assert ids(peeking) == ids(other)


def test_a_peek_does_not_undo_what_the_program_has_set_since():
    loader = load(Made(ROWS), 4, sampler=CountsFirst(), shard=(0, 1))
    next(iter(loader))
    loader.sampler.passes = 7
    assert ids(loader) == order(8)


def test_a_copy_of_a_loader_in_mid_epoch_saves_no_state_that_it_does_not_know():
    loader = load(Made(ROWS), 4, sampler=Placed())
    next(batches := iter(loader))
    resumed = load(Made(ROWS), 4, sampler=Placed())
    resumed.load_state_dict(copy.deepcopy(loader).state_dict())
    assert ids(resumed) == ids(batches)


def test_arrays_and_tensors_in_a_state_pass_through_json_and_torch_load(tmp_path):
    sampler, other = CountsFirst(), CountsFirst()
    sampler.more = {
        1: np.random.RandomState(0).get_state(),
        "__kind__": {b"\xff", frozenset([None])},
        (2, 3): [torch.Generator().get_state(), np.float32(0.1), np.zeros((0, 2), "i2")],
    }
    torch.save(load(Made(ROWS), sampler=sampler).state_dict(), tmp_path / "state")
    state = json.loads(json.dumps(torch.load(tmp_path / "state", weights_only=True)))
    load(Made(ROWS), sampler=other).load_state_dict(state)
    assert other.more.pop("__kind__") == sampler.more.pop("__kind__")
    assert repr(other.more) == repr(sampler.more)


def test_a_state_that_does_not_give_the_order_is_called_out():
    class Forgetful(CountsFirst):
        def __iter__(self):
            return iter(order(None))

    loader = load(Made(ROWS), 8, sampler=Forgetful())
    next(_ := iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(LoaderWarning, match="may repeat or miss rows"):
        assert len(ids(loader)) == 16


def test_another_ranks_state_is_taken_aloud(as_rank):
    as_rank(0, 2)
    loader, resumed = (load(Made(ROWS), 4, sampler=CountsFirst(), shard=False) for _ in range(2))
    list(loader)
    next(batches := iter(loader))
    state = loader.state_dict()
    as_rank(1, 2)
    with pytest.warns(LoaderWarning, match="saved on another rank"):
        resumed.load_state_dict(state)
    assert ids(resumed) == ids(batches)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [Numbers, Made])
def test_a_random_sampler_resumes_where_the_program_restores_torchs_seed(dataset, workers):
    def started():
        torch.manual_seed(0)
        return load(dataset(32), 4, sampler=RandomSampler(range(32)), num_workers=workers)

    loader = started()
    next(batches := iter(loader))
    state, rest = loader.state_dict(), ids(batches)
    (resumed := started()).load_state_dict(state)
    assert ids(resumed) == rest
