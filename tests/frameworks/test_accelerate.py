"""Prepared loaders in one process, which passes for each rank in turn where it must."""

import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, Subset

import dali_adapt
from dali_adapt import LoaderWarning
from dali_adapt import transforms as T

from ..engines.dataset.samples import ByBatch, Made, Stream
from ..engines.dataset.test_streams import Placed, hugging_face, rows
from ..helpers import Numbers, ids, load, require

PLUS_100 = T.Normalize(-100, 1)
LOADERS = {
    "source": lambda: load(Subset(Numbers(20), range(14)), 3, True, seed=1, transform=PLUS_100),
    "by batch": lambda: load(ByBatch(14), 3, True, seed=1, transform=PLUS_100, num_workers=1),
    "batch_sampler": lambda: load(
        Made(14), batch_sampler=BatchSampler(range(14), 3, False), transform=PLUS_100
    ),
    "lists": lambda: load(Numbers(9), batch_sampler=[[n] for n in range(5)], transform=PLUS_100),
    "stream": lambda: load(Stream(14), 3, transform=PLUS_100),
    "stream with a state": lambda: load(Placed(), 3, transform=PLUS_100),
}


def prepare(accelerator, loader):
    return dali_adapt.integrations.accelerate.prepare(accelerator, loader)


@pytest.mark.parametrize("restored", [False, True])
@pytest.mark.parametrize("skipped", [0, 2, 5])
@pytest.mark.parametrize("name", LOADERS)
def test_skipping_and_loading_go_on_with_the_same_batches(
    accelerate, tmp_path, name, skipped, restored
):
    accelerator, plain = accelerate.Accelerator(cpu=True), LOADERS[name]()
    first, second = list(plain), ids(plain)
    loader = prepare(accelerator, LOADERS[name]())
    if restored and skipped < 5:
        list(itertools.islice(loader, skipped))
        accelerator.save_state(tmp_path)
        accelerator = accelerate.Accelerator(cpu=True)
        loader = prepare(accelerator, LOADERS[name]())
        accelerator.load_state(tmp_path)
        assert ids(pickle.loads(pickle.dumps(loader))) == ids(first[skipped:])
    rest = accelerate.skip_first_batches(loader, skipped)
    assert "stream" in name or len(rest) == 5 - skipped
    assert ids(iter(rest)) == ids(first[skipped:])
    assert not accelerator.gradient_state.in_dataloader and ids(loader) == second


@pytest.mark.parametrize("name", LOADERS)
def test_accumulate_steps_at_the_end_of_each_epoch(accelerate, name):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    loader, stepped = prepare(accelerator, LOADERS[name]()), []
    for batches in (loader, loader, accelerator.skip_first_batches(loader, 3)):
        for _ in batches:
            with accelerator.accumulate():
                stepped.append(int(accelerator.sync_gradients))
    assert stepped == [0, 0, 1, 0, 1] * 2 + [0, 1]


@given(
    st.integers(1, 40),
    st.integers(2, 5),
    st.integers(1, 5),
    st.sampled_from(["shuffled", "sampler", "stream"]),
    st.integers(0, 2),
)
def test_repeated_rows_are_the_last_of_the_last_step(count, world_size, size, kind, skipped):
    """That is what gather_for_metrics needs, on any number of ranks."""
    require("accelerate")
    from dali_adapt.integrations.prepared import PreparedLoader

    dataset = Stream(count) if kind == "stream" else Numbers(count)
    order = {"shuffled": {"shuffle": True}, "sampler": {"sampler": range(count)}}.get(kind, {})
    ranks = []
    for rank in range(world_size):
        loader = load(dataset, size, shard=(rank, world_size), **order)._copy_with(0, gathered=True)
        loader = PreparedLoader(loader)
        ranks.append([(batch, loader.end_of_dataloader, loader.remainder) for batch in loader])
        loader.set_epoch(0)
        again = [(batch, loader.remainder) for batch in loader._batches_from(skipped)]
        assert str(again) == str([(batch, real) for batch, _, real in ranks[-1][skipped:]])
    gathered = []
    for number, step in enumerate(zip(*ranks, strict=True), 1):
        ((_, is_last, real),) = {(len(batch), *flags) for batch, *flags in step}
        assert is_last == (number == -(-count // (size * world_size)))
        gathered += ids(batch for batch, *_ in step)[: real or None]
    assert (sorted(gathered) if kind == "shuffled" else gathered) == list(range(count))


def test_a_hugging_face_stream_is_told_each_epoch_as_accelerate_would(accelerate):
    accelerator = accelerate.Accelerator(cpu=True)
    ours = prepare(accelerator, load(hugging_face(shuffled=True), 5))
    stream = hugging_face(shuffled=True)
    for epoch in range(2):
        stream.set_epoch(epoch)
        assert rows(ours) == [row["n"] for row in stream]


def test_a_prepared_loader_keeps_its_members_and_leaves_the_original_alone(accelerate):
    accelerator, loader = accelerate.Accelerator(cpu=True), load(source := Numbers(9), 2)
    prepared = prepare(accelerator, loader)
    assert accelerator.prepare(prepared) is prepare(accelerator, prepared) is prepared
    assert prepared.dataset is source and (len(prepared), prepared.total_batch_size) == (5, 2)
    assert ids(prepared) == list(range(9)) and prepared.stats().batches == 5
    assert loader.state_dict()["epoch"] == 0
    with pytest.raises(TypeError, match=r"accelerator\.prepare"):
        prepare(accelerator, DataLoader(source))


def test_a_checkpoint_without_the_loader_is_called_out(accelerate, tmp_path):
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.save_state(tmp_path)
    _loader = prepare(accelerator, load(Numbers(4)))
    with pytest.warns(LoaderWarning, match="position is not restored"):
        accelerator.load_state(tmp_path)


@pytest.mark.parametrize("name", LOADERS)
def test_accelerate_may_not_rebuild_a_loader_and_is_told_what_to_use(accelerate, name):
    rebuild = accelerate.data_loader.prepare_data_loader
    accelerator = accelerate.Accelerator(cpu=True)
    for call in (rebuild, accelerate.skip_first_batches):
        with pytest.raises(TypeError, match=r"loses its transform.*accelerate\.prepare"):
            call(LOADERS[name]())
    with pytest.raises(TypeError, match="without preparing it again"):
        list(rebuild(prepare(accelerator, LOADERS[name]()), num_processes=2, process_index=0))
    with pytest.raises(TypeError, match="state_dict"):
        list(accelerate.skip_first_batches(load(Numbers(4))))


def test_whatever_else_rebuilds_a_loader_is_warned():
    loader = load(Numbers(4), shard=(0, 2), transform=torch.neg)
    with pytest.warns(LoaderWarning, match="loses its transform and shard"):
        DataLoader(loader.dataset, collate_fn=loader.collate_fn)
    assert load(Numbers(4)).collate_fn is torch.utils.data.default_collate
    # Ray, for one, shuffles a loader that has any other kind of sampler.
    in_order = [load(Numbers(4), shuffle=shuffle).sampler for shuffle in (False, True)]
    assert [isinstance(one, torch.utils.data.SequentialSampler) for one in in_order] == [1, 0]
