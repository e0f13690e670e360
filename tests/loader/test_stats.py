"""``stats()``. Staged causes sleep, so that a busy machine cannot outweigh them."""

import itertools
import pickle
import time

import numpy as np
import pytest
import torch

from dali_adapt import ArraySource, HDF5Source
from dali_adapt import transforms as T
from dali_adapt.backends import fused
from dali_adapt.rows.dense import DenseRows
from dali_adapt.runtime import meter
from dali_adapt.sources.hdf5.chunked import ChunkedRows

from ..helpers import Numbers, load, write
from ..internals import watch_decoding

X = np.arange(120 * 50, dtype="f4").reshape(120, 50)
CAUSES = {
    "model": "The model is the limit",
    "storage": "mostly for reading from storage",
    "decoding": "mostly for decoding",
    "callable": "mostly for your callables",
    "transform": "mostly for the transforms",
    "dataset": "mostly for the Dataset",
    "sampler": "mostly for the sampler",
    "page faults": "mostly for reading from storage",
}


def slowed(function, seconds=0.01):
    def slow(*arguments, **options):
        time.sleep(seconds)
        return function(*arguments, **options)

    return slow


class SlowDataset(list):
    __getitem__ = slowed(list.__getitem__, 0.002)


class SlowSampler:
    def __iter__(self):
        return map(slowed(int, 0.002), range(120))


@pytest.mark.parametrize("cause", CAUSES)
def test_the_advice_names_the_right_cause(cause, tmp_path, monkeypatch):
    chunks = {"chunks": (1, 50), "compression": "gzip"} if cause in ("storage", "decoding") else {}
    dataset, options = HDF5Source(write(tmp_path / "a.h5", options=chunks, x=X), "x"), {}
    options["transform"] = [T.Normalize(1, 2)]
    faults = itertools.count(step=cause in ("storage", "page faults"))
    monkeypatch.setattr(meter, "major_faults", lambda: next(faults))
    if cause == "storage":
        monkeypatch.setattr(ChunkedRows, "_read_compiled", slowed(ChunkedRows._read_compiled, 0.03))
    elif cause == "decoding":
        watch_decoding(monkeypatch, slowed(lambda *_: None))
    elif cause == "callable":
        options["transform"].append(slowed(torch.neg))
    elif cause in ("transform", "page faults"):
        monkeypatch.setattr(fused, "gather_compiled", slowed(fused.gather_compiled, 0.1))
    elif cause == "dataset":
        dataset = SlowDataset(X)
    elif cause == "sampler":
        options["sampler"] = SlowSampler()
    with load(dataset, 4, memory_limit=20_000, **options) as loader:
        for _ in loader:
            time.sleep(0.05 * (cause == "model"))
        advice = loader.stats().advice
    assert [words for words in set(CAUSES.values()) if words in advice] == [CAUSES[cause]]


def advice_for(*arguments, **options):
    with load(*arguments, 4, memory_limit=20_000, **options) as loader:
        list(loader)
        return loader.stats().advice


WORDS = ["cat", "zebra"] * 60


@pytest.mark.parametrize(
    ("owner", "method", "steps", "words"),
    [
        (T.Labels, "_encode", [T.Labels(WORDS[:2])], "Labels of array 'y'. Store class numbers"),
        (T.CodePoints, "_encode", [T.CodePoints(), T.Pad()], "CodePoints of array 'y'. Store code"),
        (T.Pad, "_filler", [T.CodePoints(), T.Pad()], "Pad of array 'y'. Store a narrower"),
        (T.OneHot, "_apply", [T.Labels(WORDS[:2]), T.OneHot(2)], "Leave OneHot out"),
    ],
)
def test_the_advice_fits_the_slow_transform(monkeypatch, owner, method, steps, words):
    monkeypatch.setattr(owner, method, slowed(getattr(owner, method), 0.05))
    source = ArraySource({"x": X, "y": WORDS})
    advice = advice_for(source, transform={"x": T.Normalize(1, 2), "y": steps})
    assert words in advice and "GPU" not in advice and "crop" not in advice


def test_a_cache_looks_each_text_up_once_as_the_advice_says(monkeypatch):
    counts, encode = [], T.Labels._encode
    monkeypatch.setattr(T.Labels, "_encode", lambda s, v: counts.append(len(v)) or encode(s, v))
    with load(ArraySource([WORDS]), 4, transform=T.Labels(WORDS[:2]), cache="host") as loader:
        assert len(list(loader)) == len(list(loader)) and sum(counts) == len(WORDS)


def test_the_users_own_code_is_named():
    assert "your collate_fn" in advice_for(ArraySource(X), collate_fn=slowed(len))
    assert "your Source's read()" in advice_for(Numbers(120, slowed(len, 0.05)))


def test_workers_that_start_anew_are_named_for_a_stall():
    loader = load(list(X), 20, num_workers=1, worker_init_fn=slowed(int, 0.5))
    for _ in range(3):
        list(loader)
    assert loader.stats().epoch_start_seconds > 0.5
    assert "start of each epoch. Pass persistent_workers=True" in loader.stats().advice


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"name": "a", "x": row} for row in X)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (ArraySource(X), {}),
        (ArraySource(X), {"cache": "host"}),
        (ArraySource(X), {"collate_fn": len}),
        (list(X), {"transform": T.Normalize(1, 2)}),
        (list(X), {"num_workers": 2, "persistent_workers": True, "collate_fn": len}),
        (Stream(), {}),
    ],
)
def test_it_counts_what_was_delivered(dataset, options):
    loader = load(dataset, 7, **options)
    assert (loader.stats().batches, loader.stats().elapsed_seconds) == (0, 0)
    assert "Iterate over the loader first" in str(loader.stats())
    list(loader)
    loader.close()
    list(itertools.islice(loader, 3))
    stats = loader.stats()
    assert (stats.batches, stats.rows) == (18 + 3, 120 + 21)
    assert 0 < stats.wait_seconds <= stats.elapsed_seconds
    assert pickle.loads(pickle.dumps(loader)).stats().batches == 0


def test_waiting_and_the_step_add_up_to_the_loop_and_the_time_between_epochs_is_left_out():
    loader, waited, looped = load(Numbers(20, slowed(len)), 2, transform=slowed(torch.neg)), 0, 0
    for _ in range(2):
        began = asked = time.perf_counter()
        for _ in loader:
            waited += time.perf_counter() - asked
            time.sleep(0.02)
            asked = time.perf_counter()
        looped += time.perf_counter() - began
        time.sleep(0.5)
    stats = loader.stats()
    assert 0.2 <= stats.stage_seconds["callables"] <= stats.wait_seconds < waited + 0.1
    assert stats.wait_seconds + 0.38 <= stats.elapsed_seconds <= looped


def test_bytes_read_against_bytes_used(tmp_path):
    options = {"chunks": (10, 50), "compression": "gzip"}
    source = HDF5Source(write(tmp_path / "a.h5", options=options, x=X), "x")
    loader = load(source, 4, sampler=range(0, 120, 10), memory_limit=10_000)
    list(loader)
    stats = loader.stats()
    assert (stats.bytes_read, stats.bytes_used) == (X.nbytes, X.nbytes // 10)
    assert "23.44 KiB read and 2.344 KiB used" in " ".join(str(stats).split())
    assert "<td" in stats._repr_html_() and repr(stats) == str(stats)


def test_stages_show_in_torchs_profiler(tmp_path):
    source = HDF5Source(write(tmp_path / "a.h5", options={"compression": "gzip"}, x=X), "x")
    loader = load(source, 4, transform=[T.Normalize(1, 2), torch.neg])
    expected, options = {"waiting", "planning", "callables"}, {}
    if torch.__version__ >= "2.6":
        expected |= {"reading", "decoding", "transforms"}
        every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)
        options["experimental_config"] = every_thread
    with torch.profiler.profile(**options) as profile, loader:
        list(loader)
    assert {f"dali_adapt.{name}" for name in expected} <= {e.name for e in profile.events()}


def test_stages_are_nvtx_ranges_once_cuda_is_up(monkeypatch):
    pushed, popped = [], []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", pushed.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: popped.append(None))
    with load(ArraySource(X), 4, transform=[T.Normalize(1, 2), torch.neg]) as loader:
        list(loader)
    names = {"waiting", "planning", "gathering", "transforms", "callables"}
    assert set(pushed) == {f"dali_adapt.{name}" for name in names} and len(popped) == len(pushed)


def test_no_advice_leads_to_a_refusal_or_to_a_disk_that_is_not_read(monkeypatch):
    class Slow(Stream):
        def __iter__(self):
            return map(slowed(float, 0.001), range(60))

    monkeypatch.setattr(DenseRows, "gather_into", slowed(DenseRows.gather_into, 0.05))
    for dataset, words in ((Slow(), "get_worker_info"), (ArraySource(X), "in memory already")):
        loader = load(dataset, 4, memory_limit=5000)
        list(loader)
        assert words in loader.stats().advice and '"disk"' not in loader.stats().advice


def test_the_step_before_a_break_counts():
    loader = load(ArraySource(X), 4)
    for _ in loader:
        time.sleep(0.1)
        break
    assert loader.stats().elapsed_seconds - loader.stats().wait_seconds >= 0.1
