import copy
import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, RandomSampler, Subset

from dali_adapt import ArraySource, Clips, DataError, HDF5Source, LoaderWarning

from ..engines.dataset.samples import Logged, Made, Stream
from ..helpers import ROOT, Numbers, ids, load, write
from .test_sharding import REMAINDERS, assert_shared, ranks_of

SAVED = json.loads((ROOT / "tests/released/version_1.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:The shuffle mixes only")


@pytest.fixture(scope="module")
def chunked(tmp_path_factory):
    """With a memory_limit of 900 it gets a block shuffle."""
    path = tmp_path_factory.mktemp("state") / "a.h5"
    return HDF5Source(
        write(path, x=np.arange(200), options={"chunks": (7,), "compression": 1}), "x"
    )


def taken(loader, steps):
    """The rows of some steps, and the state while the iterator lives."""
    batches = iter(loader)
    return ids(itertools.islice(batches, steps)), loader.state_dict()


@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 6), st.integers(0, 3)), max_size=3),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    REMAINDERS,
    st.booleans(),
    st.sampled_from(["uniform", "blocks", "ordinary"]),
)
def test_after_any_resizes_the_rest_is_what_was_not_delivered(
    chunked, stages, last, remainder, shuffle, kind
):
    dataset = {"uniform": Numbers(200), "blocks": chunked, "ordinary": Made(200)}[kind]
    options = {"shuffle": shuffle, "memory_limit": 900, "remainder": remainder}
    state, delivered = load(dataset, seed=5, **options).state_dict(), []
    stages = stages[:2] if sum(map(np.prod, stages)) > 150 else stages
    for world_size, size, steps in [*stages, (*last, None)]:
        ranks = ranks_of(dataset, world_size, size, **options)
        for loader in ranks:
            loader.load_state_dict(state)
        rows, states = zip(*(taken(loader, steps) for loader in ranks), strict=True)
        assert all(one == states[0] for one in states)
        if steps is None:
            assert len(delivered) == len(set(delivered))
            assert_shared(rows, sorted(set(range(200)) - set(delivered)), remainder)
        state, delivered = states[0], delivered + [row for own in rows for row in own]
    assert (state["epoch"], state["deals"], state["seed"]) == (1, [], 5)


@pytest.mark.parametrize("shard", [None, (0, 3), (2, 3)])
@pytest.mark.parametrize("kind", ["blocks", "clips", "workers", "sampler", "batches", "one by one"])
def test_resuming_at_every_step(chunked, kind, shard):
    def make():
        dataset, options = {
            "blocks": (chunked, {"batch_size": 16, "shuffle": True, "memory_limit": 900}),
            "clips": (Clips(chunked, 3, per_segment=20), {"batch_size": 3}),
            "workers": (
                Made(20),
                {
                    "batch_size": 3,
                    "shuffle": True,
                    "num_workers": 1,
                    "persistent_workers": True,
                    "transform": torch.neg,
                },
            ),
            "sampler": (
                Numbers(20),
                {"batch_size": 2, "sampler": [5, 5, *range(19, 0, -1)], "drop_last": True},
            ),
            "batches": (Made(20), {"batch_sampler": [[n] * (n % 3 + 1) for n in range(11)]}),
            "one by one": (
                Made(7, lambda n: torch.tensor([n])),
                {"batch_size": None, "shuffle": True},
            ),
        }[kind]
        return load(dataset, shard=shard, **options)

    loader = make()
    steps = [(batch, loader.state_dict()) for batch in loader]
    following = ids(loader)
    for done, (_, state) in enumerate(steps, 1):
        resumed = make()
        resumed.load_state_dict(state)
        resumed.set_epoch(0)
        assert ids(resumed) == ids(batch for batch, _ in steps[done:])
        assert ids(resumed) == following


def test_delivered_rows_are_not_read_again(tmp_path):
    for make in (lambda name: Numbers(40), lambda name: Logged(40, tmp_path / name)):
        delivered, state = taken(load(make("a"), 4, True), 6)
        dataset = make("b")
        resumed = load(dataset, 4, True, num_workers=1, prefetch_factor=1)
        resumed.load_state_dict(state)
        rest = ids(resumed)
        read = (
            [row for read in dataset.reads for row in read]
            if isinstance(dataset, Numbers)
            else dataset.rows_read
        )
        assert sorted(read[:16]) == sorted(rest) == sorted(set(range(40)) - set(delivered))


def test_another_epoch_drops_the_position_and_a_peek_keeps_it():
    _, state = taken(load(Numbers(20), 2, shard=(0, 2)), 2)
    loader = load(Numbers(20), 2, shard=(0, 2))
    loader.load_state_dict(state)
    loader.load_state_dict({})
    iter(loader)
    next(iter(loader))
    loader.sampler.set_epoch(0)
    assert loader.state_dict() == state and ids(loader) == [4, 5, 6, 7, 8, 9]
    loader.load_state_dict(state)
    loader.set_epoch(1)
    assert ids(loader) == list(range(10))


def test_a_samplers_epoch_is_restored_and_its_state_is_the_same_on_each_rank():
    def make(rank):
        return load(Numbers(20), 2, sampler=DistributedSampler(range(20), 2, rank), seed=0)

    ranks = [make(0), make(1)]
    for loader in ranks:
        loader.set_epoch(3)
    (_, state), (first, other) = (taken(loader, 2) for loader in ranks)
    resumed = make(1)
    resumed.load_state_dict(state)
    assert state == other and first + ids(resumed) == list(ranks[1].sampler)


def test_a_sampler_that_draws_anew_is_noticed_and_other_sizes_are_refused():
    _, state = taken(load(Numbers(99), 8, sampler=RandomSampler(range(99))), 2)
    loader = load(Numbers(99), 8, sampler=RandomSampler(range(99)))
    loader.load_state_dict(state)
    with pytest.warns(LoaderWarning, match="may repeat or miss rows"):
        assert len(list(loader)) == 11
    for options in ({"batch_size": 4}, {"batch_size": 8, "shard": (0, 2)}):
        with pytest.raises(ValueError, match="batch size and the number of ranks"):
            load(Numbers(99), sampler=range(99), **options).load_state_dict(state)


def test_a_distributed_sampler_that_is_told_its_epoch_directly():
    def make(ranks=2):
        return load(Numbers(24), 2, sampler=DistributedSampler(range(24), ranks, 0))

    loader, resumed = make(), make()
    loader.sampler.set_epoch(1)
    first, state = taken(loader, 2)
    resumed.load_state_dict(state)
    assert first + ids(resumed) == list(loader.sampler)
    resumed.load_state_dict(state)
    resumed.sampler.set_epoch(2)
    assert ids(resumed) == list(resumed.sampler)
    with pytest.raises(ValueError, match="number of ranks"):
        make(3).load_state_dict(state)


def test_lightnings_set_epoch_reaches_a_loader_with_a_plain_sampler():
    loader = load(Numbers(9), 2, sampler=[4, 3, 2, 1, 0])
    loader.load_state_dict(taken(loader, 2)[1])
    loader.batch_sampler.sampler.set_epoch(1)
    assert ids(loader) == list(loader.batch_sampler.sampler) == [4, 3, 2, 1, 0]


def test_a_finished_epoch_stays_finished_on_other_ranks():
    _, state = taken(load(Numbers(22), 4, drop_last=True, shard=(0, 2)), 2)
    loader = load(Numbers(22), 4, drop_last=True, shard=(0, 1))
    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert ids(loader) == [] and ids(loader) == list(range(20))


def test_a_position_is_never_applied_to_data_that_has_grown_since():
    source = Numbers(10)
    loader = load(source, 2, True)
    batches = iter(loader)
    next(batches)
    resumed = copy.copy(loader)
    resumed.load_state_dict(loader.state_dict())
    source.length = 12
    assert loader.state_dict()["rows"] == 10
    with pytest.raises(DataError, match="other data"):
        list(resumed)


def test_a_stream_keeps_only_its_epoch():
    loader = load(Stream(6), 2)
    list(loader)
    resumed = load(Stream(6), 2)
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(LoaderWarning, match="Epoch 1 starts again"):
        resumed.load_state_dict(taken(loader, 2)[1])
    assert ids(resumed) == list(range(6)) and resumed.state_dict()["epoch"] == 2


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (Numbers(5), Numbers(6)),
        (Made(5), Made(6)),
        (ArraySource(np.arange(5)), ArraySource(-np.arange(5))),
        (ArraySource([list("ab")]), ArraySource([list("ac")])),
        (Subset(Numbers(5), [0, 1]), Subset(Numbers(5), [0, 2])),
        (Subset(Made(5), [0, 1]), Subset(Made(5), [0, 2])),
        (Clips(Numbers(5), {"n": [0, 2]}), Clips(Numbers(5), 3)),
    ],
)
def test_a_state_from_other_data_is_refused(one, other):
    with pytest.raises(DataError, match=r"other data.*set_epoch"):
        load(other).load_state_dict(load(one).state_dict())


def test_a_copy_of_the_file_is_the_same_data_and_another_order_is_refused(chunked, tmp_path):
    rows, state = taken(load(chunked, 9, True, memory_limit=900), 3)
    copy = HDF5Source(
        write(tmp_path / "b.h5", x=np.arange(200), options={"chunks": (7,), "compression": 9}), "x"
    )
    loader = load(copy, 9, True, memory_limit=900)
    loader.load_state_dict(state)
    assert sorted(rows + ids(loader)) == list(range(200))
    for options in (
        {"shuffle": True},
        {"shuffle": True, "memory_limit": 600},
        {"memory_limit": 900},
    ):
        with pytest.raises(ValueError, match=r"order was '29 blocks.*memory_limit"):
            load(copy, 9, **options).load_state_dict(state)
        load(copy, 9, **options).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "version 2.*newer dali_adapt"),
        ({"version": None}, "'version'"),
        ({"epoch": -1}, "'epoch' is -1"),
        ({"seed": "1"}, "'seed'"),
        ({"deals": [[0, 1]]}, "'deals'"),
        ({"deals": [3]}, "'deals'"),
    ],
)
def test_a_newer_or_damaged_state_is_refused_and_changes_nothing(change, words):
    loader = load(Numbers(5), shuffle=True)
    before = loader.state_dict()
    with pytest.raises(ValueError, match=words):
        loader.load_state_dict({**before, "seed": 1, **change})
    assert loader.state_dict() == before


def pinned_loaders(chunked):
    text = ArraySource({"n": np.arange(30), "word": [f"é{n}" for n in range(30)]})
    return {
        "uniform": load(
            Subset(text, range(29, 4, -1)),
            4,
            True,
            collate_fn=lambda s: torch.stack([one["n"] for one in s]),
        ),
        "large": load(Made(10**9), 4, True, shard=(5, 1024)),
        "blocks, resized": load(chunked, 4, True, memory_limit=900, shard=(1, 2)),
        "clips": load(Clips(chunked, {"x": 1}, per_segment=20), 4, True),
        "sampler": load(Numbers(20), 4, sampler=range(19, -1, -1)),
    }


@pytest.mark.parametrize("name", SAVED)
def test_a_stored_state_of_version_1_goes_on_with_the_very_same_rows(chunked, name):
    """Never change the file: it stands for what users have saved, and pins the order."""
    loader = pinned_loaders(chunked)[name]
    loader.load_state_dict(SAVED[name]["state"])
    assert taken(loader, 3)[0] == SAVED[name]["next rows"]
