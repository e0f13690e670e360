import pickle
import threading

import numpy as np
import pytest
import torch

from dali_adapt import ArraySource, LoaderWarning
from dali_adapt import transforms as T

from ..helpers import ids, load

SOURCE = ArraySource({"x": np.arange(10), "y": np.arange(10) * 100})
SAMPLES = [{"x": n, "y": n * 100} for n in range(10)]


def total(batch):
    return batch["x"] + batch["y"]


@pytest.mark.parametrize("dataset", [SOURCE, SAMPLES], ids=["source", "dataset"])
@pytest.mark.parametrize("cache", [None, "host"])
def test_it_runs_last_on_the_loops_thread_and_once_a_batch(way, dataset, cache):
    calls = []

    def noted(batch):
        calls.append((threading.current_thread(), batch["x"].device.type, batch["x"].dtype))
        return total(batch)

    options = {"transform": {"x": [T.Cast(torch.int32), torch.neg]}, "backend": way}
    loader = load(dataset, 4, batch_transform=noted, cache=cache, **options)
    assert ids(loader) == [99 * n for n in range(10)]
    assert calls == [(threading.current_thread(), loader.device.type, torch.int32)] * 3


def test_its_exception_costs_one_batch_and_the_position_counts_on():
    def refusing(batch):
        return {}["four"] if 4 in batch["x"] else batch["x"]

    loader = load(SOURCE, 4, batch_transform=refusing)
    batches = iter(loader)
    next(batches)
    with pytest.raises(KeyError, match="four"):
        next(batches)
    resumed = load(SOURCE, 4, batch_transform=refusing)
    resumed.load_state_dict(loader.state_dict())
    assert ids(batches) == ids(resumed) == [8, 9]


def test_it_is_pickled_counted_and_explained():
    loader = pickle.loads(pickle.dumps(load(SOURCE, 4, batch_transform=total)))
    assert ids(loader) == [101 * n for n in range(10)]
    assert loader._meter.callable_seconds > 0 and "batch_transform total" in loader.explain()
    with pytest.warns(LoaderWarning, match="loses its batch_transform"):
        assert loader.collate_fn


def test_mistakes():
    with pytest.raises(TypeError, match="one function of the whole batch"):
        load(SOURCE, batch_transform=[total])
    with pytest.raises(TypeError, match="Pass it in transform="):
        load(SOURCE, batch_transform=T.Normalize(0, 1))
    with pytest.raises(TypeError, match="returned None"):
        list(load(SOURCE, batch_transform=lambda batch: batch.update(z=1)))
