import itertools
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

from dali_adapt import LoaderWarning
from dali_adapt.loader import build as engines

from ..engines.dataset.samples import Made, Stream
from ..helpers import Numbers, ids, load, reader_threads

REMAINDERS = st.sampled_from(["pad", "drop", "keep"])


def ranks_of(dataset, world_size, *args, **options):
    return [load(dataset, *args, shard=(rank, world_size), **options) for rank in range(world_size)]


def assert_shared(rows_by_rank, wanted, remainder):
    """Each wanted row once, but for the fewest that make the counts equal."""
    counts, world_size = Counter(row for rows in rows_by_rank for row in rows), len(rows_by_rank)
    expected = {
        "pad": [-(-len(wanted) // world_size)] * world_size,
        "drop": [len(wanted) // world_size] * world_size,
        "keep": [len(wanted[rank::world_size]) for rank in range(world_size)],
    }
    assert list(map(len, rows_by_rank)) == expected[remainder]
    assert set(counts) <= set(wanted)
    assert len(counts) == (counts.total() if remainder == "drop" else len(wanted))


@given(
    st.integers(0, 30),
    st.integers(1, 7),
    st.integers(1, 4),
    REMAINDERS,
    st.sampled_from(["in order", "shuffle", "sampler"]),
    st.sampled_from([Numbers, Made]),
)
def test_ranks_share_the_rows_and_take_equal_steps(rows, world_size, size, remainder, order, kind):
    options = {"shuffle": order == "shuffle", "remainder": remainder}
    options["sampler"] = range(rows)[::-1] if order == "sampler" else None
    ranks = ranks_of(kind(rows), world_size, size, **options)
    assert_shared(list(map(ids, ranks)), range(rows), remainder)
    for loaders in (ranks, ranks_of(kind(rows), world_size, size, drop_last=True, **options)):
        steps = [len(list(loader)) for loader in loaders]
        assert steps == list(map(len, loaders))
        assert remainder == "keep" or len(set(steps)) == 1


def test_ranks_are_dealt_anew_and_read_only_their_own_rows():
    source = Numbers(100)
    loader = load(source, 5, True, shard=(1, 4))
    epochs = [set(ids(loader)) for _ in range(3)]
    loader.close()
    assert epochs[0] != epochs[1] != epochs[2] and source.rows_read <= 4 * 25


def test_ranks_agree_whatever_their_global_generators_say():
    for options in ({"shuffle": True}, {"sampler": RandomSampler(range(40))}):
        got = []
        for rank in range(2):
            torch.manual_seed(rank)
            before = torch.get_rng_state()
            loader = load(Numbers(40), 4, shard=(rank, 2), **options)
            got.append([ids(loader), ids(loader)])
            assert torch.equal(before, torch.get_rng_state())
        for epoch in zip(*got, strict=True):
            assert_shared(epoch, range(40), "keep")
        assert got[0][0] != got[0][1]


def test_the_seed_is_the_generators_first_or_zero():
    generator = torch.Generator().manual_seed(9)
    torch.rand(3, generator=generator)
    seeds = [
        load(Numbers(3), shard=True, generator=g).state_dict()["seed"] for g in (generator, None)
    ]
    assert seeds == [9, 0]


def test_a_batch_samplers_batches_are_dealt_whole():
    ranks = ranks_of(Numbers(9), 2, batch_sampler=[[0, 1], [2], [3, 4, 5]])
    assert [[b.tolist() for b in loader] for loader in ranks] == [
        [[0, 1], [3, 4, 5]],
        [[2], [3, 4, 5]],
    ]


@pytest.mark.parametrize("kind", [Numbers, Made])
def test_a_peek_leaves_a_rank_in_step(kind):
    peeking, other = (load(kind(20), 2, True, shard=(0, 2)) for _ in range(2))
    for _ in range(2):
        before = peeking.state_dict()
        next(iter(peeking))
        assert peeking.state_dict() == before
        held = iter(peeking)
        next(held)
        assert ids(peeking) == ids(other)


def test_an_epoch_of_one_batch_is_no_peek():
    loader = load(Numbers(20), 10, True, shard=(0, 2))
    assert next(iter(loader)).tolist() != next(iter(loader)).tolist()


def test_the_group_is_looked_up_when_it_is_needed(monkeypatch):
    loader, unset, everything = (load(Numbers(8), 2, shard=s) for s in (True, None, False))
    assert len(loader) == 4
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(LoaderWarning, match="no process group"):
        list(load(Numbers(8), shard=True))
    for name, value in (("is_initialized", True), ("get_rank", 1), ("get_world_size", 2)):
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert len(loader) == 2 and ids(loader) == [4, 5, 6, 7]
    with pytest.warns(LoaderWarning, match="2 ranks.*shard=True"):
        list(unset)
    assert ids(unset) == ids(everything) == ids(load(Numbers(8), sampler=range(8), shard=False))


def test_threads_are_sized_to_a_ranks_share_of_the_cores(monkeypatch):
    monkeypatch.setattr(engines, "usable_cores", lambda: 12)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    before = set(reader_threads())
    with load(Numbers(8), shard=(0, 8)) as loader:
        list(loader)
        assert len(set(reader_threads()) - before) == 3


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"shard": (2, 2)}, ValueError, "rank 2 is outside the world"),
        ({"shard": (-1, 2)}, ValueError, "outside the world"),
        ({"shard": 2}, TypeError, "rank, world_size"),
        ({"shard": True, "remainder": "wrap"}, ValueError, "'pad', 'drop', 'keep'"),
        (
            {"shard": True, "sampler": DistributedSampler(range(4), 2, 0)},
            ValueError,
            "split it again",
        ),
        (
            {
                "shard": (0, 2),
                "batch_sampler": BatchSampler(DistributedSampler(range(4), 2, 0), 1, False),
            },
            ValueError,
            "split it again",
        ),
    ],
)
def test_wrong_arguments(options, error, words):
    with pytest.raises(error, match=words):
        load(Numbers(4), **options)


def test_one_rank_of_a_billion_rows_plans_only_its_own():
    tracemalloc.start()
    loader = load(Made(10**9), 1000, True, shard=(1000, 1024))
    first = ids([next(iter(loader))])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(loader) == 977 and len(set(first)) == 1000 and peak < 8e6
    assert np.histogram(first, 4, (0, 10**9))[0].min() > 200


@pytest.mark.parametrize("step", [0, 2])
def test_a_peek_within_the_loop_changes_neither_the_state_nor_later_epochs(step):
    peeking, other = (load(Numbers(16), 2, True, shard=(0, 2)) for _ in range(2))
    for _ in range(3):
        for number, (ours, theirs) in enumerate(zip(peeking, other, strict=True)):
            if number == step:
                next(iter(peeking))
            assert ours.tolist() == theirs.tolist() and peeking.state_dict() == other.state_dict()


def test_a_peek_at_the_last_step_that_is_left():
    loader = load(Numbers(16), 2, shard=(0, 2))
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    loader.load_state_dict(loader.state_dict())
    next(iter(loader))
    loader.set_epoch(0)
    assert ids(loader) == [6, 7]


def test_a_shorter_rank_that_counts_its_one_batch_moves_on():
    ranks = ranks_of(Numbers(9), 2, 4, True, remainder="keep")
    for _ in range(3):
        assert_shared([ids(itertools.islice(one, len(one))) for one in ranks], range(9), "keep")


class Unseeded:
    """Draws from the global generators as it goes, and reuses its list."""

    def __iter__(self):
        starts, batch = np.random.permutation(2500).tolist(), []
        random.shuffle(starts)
        for start in starts:
            for row in (4 * start + torch.randperm(4)).tolist():
                batch[:] = [row]
                yield batch


def test_ranks_agree_on_samplers_that_draw_late_or_have_been_peeked_at():
    got = []
    for rank in range(2):
        torch.manual_seed(rank)
        np.random.seed(rank)
        random.seed(rank)
        sampler = RandomSampler(range(16), generator=torch.Generator().manual_seed(0))
        seeded = load(Numbers(16), 2, sampler=sampler, shard=(rank, 2))
        if rank:
            next(iter(seeded))
        lazy = load(Numbers(10_000), batch_sampler=Unseeded(), shard=(rank, 2))
        got.append([ids(seeded), ids(seeded), ids(lazy)])
        assert np.random.rand() == np.random.RandomState(rank).rand()
    for rows, count in zip(zip(*got, strict=True), (16, 16, 10_000), strict=True):
        assert_shared(rows, range(count), "keep")


class RankAware(list):
    num_replicas = 2


@pytest.mark.parametrize(
    "options",
    [{"sampler": RandomSampler(range(8))}, {"batch_sampler": [[n] for n in range(8)]}, {}],
    ids=["sampler", "batch_sampler", "stream"],
)
def test_ranks_that_each_get_every_row_are_told_and_the_cure_works(as_rank, options):
    dataset, shares = Numbers(8) if options else Stream(8), []
    for rank in range(2):
        as_rank(rank, 2)
        with pytest.warns(LoaderWarning, match="2 ranks, and each gets every row.*shard=True"):
            assert len(ids(load(dataset, **options))) == 8
        assert len(ids(load(dataset, shard=False, **options))) == 8
        shares.append(ids(load(dataset, shard=True, **options)))
    assert_shared(shares, range(8), "keep")


def test_a_sampler_that_splits_itself_is_not_warned_unless_it_is_split_again(as_rank):
    as_rank(0, 2)
    for sampler in (DistributedSampler(range(8), 2, 0, shuffle=False), RankAware([0, 2, 4, 6])):
        assert ids(load(Numbers(8), sampler=sampler)) == [0, 2, 4, 6]
    with pytest.warns(LoaderWarning, match="rows are lost.*shard=False"):
        list(load(Numbers(8), sampler=sampler, shard=True))


def test_seed_everything_reaches_a_sharded_loader_even_one_made_before_it(monkeypatch):
    def made(**options):
        return load(Numbers(64), 8, True, shard=(0, 2), **options)

    early = made()
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    assert ids(early) == ids(made()) == ids(made(seed=7)) != ids(made(seed=0))
    assert early.state_dict()["seed"] == 7
