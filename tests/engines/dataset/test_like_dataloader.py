"""DataLoader is the oracle."""

import functools
import itertools
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    RandomSampler,
    Subset,
    TensorDataset,
    get_worker_info,
)

from dali_adapt import ArraySource, DaliLoader
from dali_adapt import transforms as T

from ...helpers import ids, load
from .samples import SHAPES, ByBatch, Made, Stream, noisy, waiting_for


def assert_alike(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(theirs, dict):
        assert_alike(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, (list, tuple)):
        for one, other in zip(ours, theirs, strict=True):
            assert_alike(one, other)
    else:
        assert repr(ours) == repr(theirs)


def outcome(make, dataset, options):
    """Two epochs, the length, and what the global generator gives next; or the error's type."""
    torch.manual_seed(0)
    try:
        loader = make(dataset, **options)
        length = None if isinstance(dataset, Stream) else len(loader)
        return [list(loader), list(loader), length, torch.rand(1)]
    except (TypeError, ValueError, AssertionError) as error:
        return type(error)


OPTIONS = {
    "batch_size": st.sampled_from([None, 1, 2, 3, 0]),
    "drop_last": st.booleans(),
    "sampler": st.sampled_from([[2, 0, 2], [], RandomSampler(range(3))]),
    "batch_sampler": st.sampled_from([[[1], [2, 0]], BatchSampler(range(3), 2, False)]),
    "collate_fn": st.sampled_from([repr, torch.utils.data.default_collate]),
    "prefetch_factor": st.sampled_from([None, 1]),
}


@settings(max_examples=300)
@given(
    st.sampled_from([Made, ByBatch, Stream]),
    st.integers(0, 9),
    st.sampled_from(list(SHAPES)),
    st.fixed_dictionaries({}, optional={**OPTIONS, "persistent_workers": st.booleans()}),
)
def test_any_arguments_in_one_process(kind, length, shape, options):
    dataset = kind(length, shape)
    assert_alike(outcome(load, dataset, options), outcome(DataLoader, dataset, options))


@settings(max_examples=30)
@given(
    st.sampled_from([Made, Stream]),
    st.integers(0, 9),
    st.sampled_from([*SHAPES, noisy]),
    st.fixed_dictionaries({"num_workers": st.integers(1, 2)}, optional=OPTIONS),
)
def test_any_arguments_with_workers(kind, length, shape, options):
    dataset = kind(length, shape)
    assert_alike(outcome(load, dataset, options), outcome(DataLoader, dataset, options))


@pytest.mark.parametrize("dataset", [Made(7, "tuple"), Stream(7, "dict"), Made(0)])
@pytest.mark.parametrize("identity", [None, {0: lambda field: field}])
def test_persistent_workers(dataset, identity):
    options = {"batch_size": 2, "num_workers": 2, "persistent_workers": True}
    theirs = list(DataLoader(dataset, **options))
    with load(dataset, transform=identity, **options) as loader:
        for taken in (None, 1, len(theirs), None, None):
            assert_alike(list(itertools.islice(loader, taken)), theirs[:taken])


def test_spawned_workers_and_a_pickled_loader():
    options = {"batch_size": 2, "num_workers": 1, "multiprocessing_context": "spawn"}
    loader = pickle.loads(pickle.dumps(load(Made(5, "named"), **options)))
    assert_alike(list(loader), list(DataLoader(Made(5, "named"), 2)))


def test_a_generator_seeds_workers_as_it_does_for_dataloader():
    ours, theirs = (
        list(make(Made(6, noisy), 2, num_workers=2, generator=torch.Generator().manual_seed(4)))
        for make in (load, DataLoader)
    )
    assert_alike(ours, theirs)


@pytest.mark.parametrize("dataset", [Made(4), TensorDataset(torch.arange(4))])
def test_workers_are_told_of_the_users_own_dataset(dataset, tmp_path):
    def started(number):
        assert get_worker_info().dataset is dataset
        (tmp_path / str(number)).touch()

    list(load(dataset, num_workers=2, worker_init_fn=started))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


def test_out_of_order_does_not_wait_for_a_slow_batch(tmp_path):
    dataset = Made(4, functools.partial(waiting_for, tmp_path / "go", 0))
    if torch.__version__ < "2.6":  # DataLoader has no such argument yet
        with pytest.raises(TypeError, match="in_order"):
            list(load(dataset, num_workers=2, in_order=False))
        return
    batches = iter(load(dataset, num_workers=2, in_order=False))
    assert next(batches).tolist() == [1]
    (tmp_path / "go").touch()
    assert sorted(ids(batches)) == [0, 2, 3]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffle_is_that_of_a_source(workers):
    source = load(ArraySource(torch.arange(30)), 4, True, seed=1)
    loader = load(Made(30), 4, True, seed=1, num_workers=workers, persistent_workers=workers > 0)
    for epoch in (None, None, 7, None):
        for one in (source, loader) if epoch else ():
            one.set_epoch(epoch)
        assert ids(loader) == ids(source)


def test_workers_are_seeded_by_seed_and_anew_each_epoch():
    one, other = (load(Made(4, noisy), 2, num_workers=2, seed=3) for _ in range(2))
    first = list(one)
    assert_alike(first, list(other))
    assert len({draw for _, draws, _ in [*first, *one] for draw in draws.tolist()}) == 8


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        ([(1, "a"), (2, "b")], {"batch_size": 2}),
        ({"k": 1, "l": 2}, {"sampler": ["l", "k"]}),
        (TensorDataset(torch.arange(3)), {"collate_fn": repr}),
        (TensorDataset(torch.arange(4)), {"sampler": BatchSampler(range(4), 2, False)}),
        (TensorDataset(torch.arange(4)), {"sampler": [slice(1, 3)]}),
        (
            ConcatDataset([TensorDataset(torch.ones(1)), TensorDataset(torch.arange(1))]),
            {"batch_size": 2},
        ),
        (Subset(ConcatDataset([ArraySource(torch.arange(2)), [torch.tensor(5)]]), [2, 0]), {}),
        (ArraySource([torch.arange(4)]), {"batch_size": None, "sampler": [[3, 1], [0]]}),
    ],
)
@pytest.mark.filterwarnings("ignore:A source .* is joined with a list")
def test_other_things_that_dataloader_takes(dataset, options):
    assert_alike(list(load(dataset, **options)), list(DataLoader(dataset, **options)))


def test_gradients_reach_a_tensor_dataset():
    codes = torch.ones(3, requires_grad=True)
    next(iter(load(TensorDataset(codes), 2)))[0].sum().backward()
    assert codes.grad.tolist() == [1, 1, 0]


def test_changes_between_epochs_show():
    dataset = Made(2)
    loader = load(dataset, 2, num_workers=1)
    assert ids(loader) == [0, 1]
    dataset.length = 3
    assert ids(loader) == [0, 1, 2] and len(loader) == 2


def test_with_no_workers_a_stream_is_not_asked_early():
    class Refilling(Stream):
        buffer, count = torch.zeros(1), 0

        def __iter__(self):
            while True:
                self.count += 1
                yield self.buffer.fill_(self.count)

    loader = load(Refilling(0), None, transform=T.Normalize(0, 1))
    assert [ids(itertools.islice(loader, 2)) for _ in range(2)] == [[1, 2], [3, 4]]


def test_attributes_that_dataloader_lets_a_program_set():
    loader = load(Made(2, noisy), 2, num_workers=1)
    assert loader.prefetch_factor == 2 and loader.pin_memory_device == ""
    list(loader)
    loader.num_workers, loader.collate_fn = 0, lambda samples: [s[2] for s in samples]
    assert list(loader) == [[-1, -1]]


def test_attributes():
    options = {"num_workers": 2, "timeout": 3, "prefetch_factor": 4, "batch_sampler": [[0]]}
    ours, theirs = DaliLoader[int](Made(3), **options), DataLoader(Made(3), **options)
    for name in (*options, "batch_size", "drop_last", "collate_fn", "pin_memory", "generator"):
        assert getattr(ours, name) == getattr(theirs, name)
    with pytest.raises(TypeError):
        len(load(Stream(3)))
