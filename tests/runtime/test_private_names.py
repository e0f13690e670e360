"""The private names of other libraries that the package uses. These fail when one changes."""

import threading

import h5py
import pytest
import torch
from torch.utils.data import DataLoader

from dali_adapt.runtime import torch_private
from dali_adapt.sources.hdf5 import via_h5py

from ..helpers import require


def fail(_):
    raise KeyError("in a worker")


def test_a_dataloaders_batches_come_without_its_profiler_label():
    batches = iter(DataLoader(range(4)))
    assert not torch_private.is_profiling()
    with torch.profiler.profile() as profile:
        assert torch_private.is_profiling()
        assert torch_private.next_without_label(batches).tolist() == [0]
    assert not any("DataLoader" in event.name for event in profile.events())


def test_a_workers_error_is_recognized_and_its_process_can_be_ended():
    loader = DataLoader(range(4), num_workers=1, collate_fn=fail, persistent_workers=True)
    with pytest.raises(KeyError) as caught:
        next(batches := iter(loader))
    assert torch_private.from_a_worker(caught.value).exc_type is KeyError
    assert torch_private.take_persistent_iterator(loader) is batches
    torch_private.shut_down_workers(batches)
    assert not batches._workers[0].is_alive()


def test_h5pys_lock_is_the_one_that_its_calls_take(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        thread = threading.Thread(target=file.create_group, args=["g"])
        with via_h5py.h5py_lock:
            thread.start()
            thread.join(0.1)
            assert thread.is_alive()
        thread.join()


def test_dalis_operators_and_their_seeds_can_be_listed():
    fn = require("nvidia.dali.fn")
    from dali_adapt.backends.dali import pipelines

    with pipelines.new_pipeline(1, None) as pipeline:
        pipeline.set_outputs(fn.external_source(name="rows") + fn.random.uniform(seed=5))
    names, seeds = pipelines.names_and_seeds(pipeline)
    assert "rows" in names and seeds == [5]
    assert callable(pipeline._shutdown) and callable(type(pipeline)._pipes.discard)
