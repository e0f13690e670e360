"""An IterableDataset over several ranks, and resumed from its own state."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from dali_adapt import LoaderWarning

from ...helpers import ids, load, require
from ...order.test_sharding import REMAINDERS, assert_shared, ranks_of
from ..test_faults import outcomes
from .samples import Fussy, Stream, fussy

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def own_rows(count):
    """Workers get unequal parts, so that one ends before the other."""
    info = get_worker_info()
    return [range(count // 3), range(count // 3, count)][info.id] if info else range(count)


class Placed(IterableDataset):
    """Its state is its place. Only the pass after a load starts from there."""

    def __init__(self, count=14):
        self.count, self.place, self.start = count, 0, 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        for row in own_rows(self.count)[self.place :]:
            self.place += 1
            yield row

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = self.place = state["place"]


class Rewinding(Placed):
    """It goes on from its place, and goes back to 0 at its end."""

    def __iter__(self):
        for row in own_rows(self.count)[self.place :]:
            self.place += 1
            yield row
        self.place = 0


class Counting(Placed):
    """Its state counts its passes, and says nothing of its place."""

    def __iter__(self):
        self.place += 1
        yield from np.roll(own_rows(self.count), self.place).tolist()


class Shuffling(IterableDataset):
    def __iter__(self):
        rows = np.random.permutation(own_rows(30)).tolist()
        while rows:
            random.shuffle(rows)
            yield rows.pop(int(torch.randint(len(rows), ())))


def require_hugging_face_states():
    if not hasattr(require("datasets").IterableDataset, "state_dict"):
        pytest.skip("the streams of this version of datasets have no state_dict")


def hugging_face(shuffled=False):
    table = require("datasets").Dataset.from_dict({"n": list(range(20))})
    stream = table.to_iterable_dataset(num_shards=4).map(lambda row: {"n": row["n"] + 0})
    return stream.shuffle(seed=0, buffer_size=6) if shuffled else stream


def rows(batches):
    return ids(batch["n"] if isinstance(batch, dict) else batch for batch in batches)


@given(st.integers(0, 30), st.integers(1, 5), st.integers(1, 4), REMAINDERS)
def test_ranks_share_a_stream_and_take_equal_steps(count, world_size, size, remainder):
    ranks = ranks_of(Stream(count), world_size, size, remainder=remainder)
    assert_shared(list(map(ids, ranks)), range(count), remainder)
    dropping = ranks_of(Stream(count), world_size, size, drop_last=True, remainder=remainder)
    for loaders in (ranks, dropping):
        assert remainder == "keep" or len({len(list(loader)) for loader in loaders}) == 1


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_ranks_agree_on_a_stream_that_shuffles_whatever_their_generators_say(workers):
    def noisy(samples):
        return torch.tensor(samples), torch.rand(1 + samples[0] % 3)[0]

    got = []
    for rank in range(2):
        torch.manual_seed(rank), np.random.seed(rank), random.seed(rank)
        with load(Shuffling(), 4, shard=(rank, 2), collate_fn=noisy, **workers) as loader:
            if rank:
                next(iter(loader))
            got.append([list(loader), list(loader)])
    for first, second in zip(*got, strict=True):
        assert len(first) == len(second) and first[0][1] != second[0][1]
        assert sorted(ids(batch for batch, _ in first + second)) == list(range(30))
    assert got[0][0][0][0].tolist() != got[0][1][0][0].tolist()


@pytest.mark.parametrize("options", [{}, {"shard": (0, 1)}, {"shard": (0, 2)}])
def test_a_stream_that_is_its_own_iterator_is_started_once(options):
    class Itself(Placed):
        def __iter__(self):
            self.place = 0
            return self

        def __next__(self):
            self.place += 1
            return next(iter(range(self.place - 1, self.count)))

    step = options.get("shard", (0, 1))[1]
    assert ids(itertools.islice(load(Itself(), 3, **options), 9)) == list(range(0, 14, step))
    assert ids(load(range(14), 3, sampler=Itself(), **options)) == list(range(0, 14, step))


def test_ranks_agree_on_a_stream_that_shuffles_by_its_workers_seed():
    class BySeed(IterableDataset):
        def __iter__(self):
            return iter(random.Random(get_worker_info().seed).sample(range(20), 20))

    assert_shared(list(map(ids, ranks_of(BySeed(), 2, 4, num_workers=1))), range(20), "keep")


@pytest.mark.parametrize("workers", WORKERS[::2], ids=str)
@pytest.mark.parametrize("kind", [Placed, Rewinding, Counting])
def test_a_peek_at_a_stream_is_undone(kind, workers):
    peeking, other = (load(kind(), 2, shard=(0, 2), **workers) for _ in range(2))
    with peeking, other:
        for _ in range(2):
            next(iter(peeking))
            assert ids(peeking) == ids(other)


@pytest.mark.parametrize("kind", [Placed, Counting])
def test_what_workers_have_left_over_makes_the_last_steps_and_resumes(kind):
    def make(rank):
        return load(kind(17), 3, shard=(rank, 2), num_workers=2)

    loader = make(0)
    steps = [(batch, loader.state_dict()) for batch in loader]
    assert [len(batch) for batch, _ in steps] == [3, 3, 3]
    assert_shared([ids(batch for batch, _ in steps), ids(make(1))], range(17), "pad")
    for done, (_, state) in enumerate(steps, 1):
        (resumed := make(0)).load_state_dict(state)
        assert ids(resumed) == ids(batch for batch, _ in steps[done:])


def test_a_large_state_is_taken_seldom_and_resumes_at_every_step():
    class Large(Placed):
        taken = 0

        def state_dict(self):
            self.taken += 1
            return {**super().state_dict(), "files": "x" * 100_000}

    assert ids(load(stream := Large(200), 2)) == list(range(200)) and stream.taken < 25
    loader = load(Large(40), 2)
    for done, state in enumerate([loader.state_dict() for _ in loader], 1):
        (resumed := load(Large(40), 2)).load_state_dict(state)
        assert ids(resumed) == list(range(2 * done, 40))


def test_a_stream_that_ignores_its_loaded_state_is_called_out():
    class Deaf(Placed):
        def load_state_dict(self, state):
            pass

    loader, resumed = load(Deaf(), 3), load(Deaf(), 3)
    next(_ := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(LoaderWarning, match="gave its first samples again"):
        list(resumed)


def test_a_workers_dataset_is_the_users_own():
    def shorten(_):
        get_worker_info().dataset.count = 3

    assert sorted(ids(load(Placed(), num_workers=2, worker_init_fn=shorten))) == [0, 1, 2]


def test_an_error_in_a_sharded_stream_takes_only_its_own_batch():
    def collate(samples):
        return torch.tensor(list(map(fussy, samples)))

    assert outcomes(load(Stream(6), shard=(0, 2), collate_fn=collate)) == [[0], Fussy, [4]]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("kind", ["placed", "rewinding", "counting", "hf", "hf shuffled"])
def test_a_stream_resumes_at_every_step(kind, workers):
    if kind.startswith("hf"):
        require_hugging_face_states()

    def make():
        own = {"placed": Placed, "rewinding": Rewinding, "counting": Counting}.get(kind)
        stream = own() if own else hugging_face(shuffled=kind != "hf")
        return load(stream, 3, transform={0 if own else "n": torch.abs}, **workers)

    loader = make()
    list(loader)
    steps = [(batch, loader.state_dict()) for batch in loader]
    ending, following = loader.state_dict(), [rows(loader), rows(loader)]
    assert sorted(following[1]) == list(range(len(following[0])))
    for done, (_, state) in enumerate([*steps, (None, ending)], 1):
        with make() as resumed:
            resumed.load_state_dict(json.loads(json.dumps(state)))
            assert resumed.state_dict() == state
            if state is not ending:
                assert rows(resumed) == rows(batch for batch, _ in steps[done:]), done
            assert rows(resumed) == following[0], done
    loader.close()


@pytest.mark.parametrize("size", [1, None])
@pytest.mark.parametrize("kind", [Placed, Counting])
def test_a_stream_resumes_sample_by_sample_and_again_after_that(kind, size):
    expected, got, state = list(map(int, load(kind(6), size))), [], {}
    for _ in range(3):
        loader = load(kind(6), size)
        loader.load_state_dict(state)
        batches = iter(loader)
        got += map(int, itertools.islice(batches, 2))
        state = loader.state_dict()
    assert got == expected


def test_a_stream_with_a_place_is_not_read_again():
    read = []

    class Watched(Placed):
        def __iter__(self):
            return (read.append(row) or row for row in super().__iter__())

    loader, resumed = load(Placed(), 4), load(Watched(), 4)
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert ids(resumed) == read == ids(batches)


def test_a_sharded_stream_resumes_on_other_ranks_from_any_ranks_state():
    ranks, delivered = [load(Placed(26), 2, shard=(rank, 2)) for rank in range(2)], []
    for loader in ranks:
        batches = iter(loader)
        delivered += ids(itertools.islice(batches, 2))
    state = ranks[1].state_dict()
    assert ranks[0].state_dict() == state
    for loader in ranks_of(Placed(26), 3, 4):
        loader.load_state_dict(state)
        delivered += ids(loader)
    assert sorted(delivered) == list(range(26))


def test_a_stream_that_splits_itself_notices_another_ranks_state(as_rank):
    require_hugging_face_states()
    split = require("datasets.distributed").split_dataset_by_node
    states, rests = [], []
    for rank in range(2):
        as_rank(rank, 2)
        loader = load(split(hugging_face(), rank, 2), 2)
        next(batches := iter(loader))
        states.append(loader.state_dict())
        rests.append(rows(batches))
    loader.load_state_dict(states[1])
    assert rows(loader) == rests[1]
    with pytest.warns(LoaderWarning, match="another rank"):
        loader.load_state_dict(states[0])
    assert rows(loader) == rests[1]


def test_what_cannot_be_resumed_is_said():
    loader = load(Placed(), 3)
    list(itertools.islice(batches := iter(loader), 2))
    state, whole = loader.state_dict(), list(range(14))
    with pytest.warns(LoaderWarning, match="starts again.*num_workers"):
        (other := load(Placed(), 3, num_workers=2)).load_state_dict(state)
    assert sorted(ids(other)) == whole
    (later := load(Placed(), 3)).load_state_dict(state)
    later.set_epoch(1)
    with pytest.warns(LoaderWarning, match="place within an earlier epoch"):
        assert ids(later) == whole
    list(batches)
    with pytest.warns(LoaderWarning, match="saved with num_workers=0"):
        other.load_state_dict(loader.state_dict())
    assert sorted(ids(other)) == sorted(ids(other)) == whole


def test_a_replay_of_a_stream_that_draws_at_random_is_called_out():
    class Random(Shuffling, Placed):
        pass

    loader = load(Random(), 3)
    next(_ := iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(LoaderWarning, match="may repeat or miss rows"):
        list(loader)


@pytest.mark.parametrize("method", [lambda _, samples: {}, lambda _: 1 / 0, lambda _: lambda: 0])
def test_a_state_dict_that_cannot_be_used_stops_nothing(method):
    loader = load(type("Odd", (Placed,), {"state_dict": method})(), 7)
    first = next(batches := iter(loader))
    assert "own" not in loader.state_dict() and ids([first, *batches]) == list(range(14))


def test_streams_that_split_themselves_are_not_split_again():
    split = require("datasets.distributed").split_dataset_by_node
    with pytest.raises(ValueError, match="split it again"):
        load(split(hugging_face(), 0, 2), shard=True)
    with pytest.raises(ValueError, match="sharding_filter"):
        load(IterableWrapper(range(4)), shard=True)


def test_persistent_workers_start_a_pass_only_when_it_is_asked_for():
    class Versioned(IterableDataset):
        epoch, passes = torch.zeros(2, 1).share_memory_()

        def __iter__(self):
            self.passes += 1
            yield self.epoch.clone()

    with load(stream := Versioned(), None, num_workers=1, persistent_workers=True) as loader:
        for epoch in range(3):
            stream.epoch.fill_(epoch)
            assert ids(loader) == [epoch]
    assert stream.passes == 3


@pytest.mark.parametrize("size", [1, 4])
def test_a_stream_that_every_worker_repeats_outruns_its_length_aloud(size):
    class Sized(Stream):
        def __len__(self):
            return 10

    class Repeated(Sized):
        def __iter__(self):
            return iter(range(10))

    assert sorted(ids(list(load(Sized(10), size, num_workers=2)))) == list(range(10))
    with pytest.warns(LoaderWarning, match="Length of IterableDataset.*get_worker_info"):
        got = ids(list(load(Repeated(10), size, num_workers=2)))
    assert got == ids(iter(DataLoader(Repeated(10), size, num_workers=2)))
