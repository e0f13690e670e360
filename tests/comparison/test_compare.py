"""``compare``. Its speeds are checked against loaders that sleep, whose speeds are known."""

import itertools
import multiprocessing
import random
import re
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, Subset

from dali_adapt import ArraySource, HDF5Source, compare
from dali_adapt import transforms as T
from dali_adapt.comparison import compare as contest
from dali_adapt.comparison.baselines import Baselines

from ..contract.cases import SOURCES, make_source
from ..helpers import Numbers, ids, load, reader_threads, require, write

X = np.arange(60 * 4, dtype="f4").reshape(60, 4)


class Sleepy:
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 1000

    def __getitems__(self, rows):
        time.sleep(self.seconds)
        return rows

    def __getitem__(self, row):
        raise NotImplementedError


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in sleeping, so that figures are exact on any machine."""
    now = [0.0]

    def sleep(seconds):
        now[0] += seconds

    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])


def test_the_figures_are_rows_over_seconds(clock):
    slow, quick = DataLoader(Sleepy(0.04), 10), DataLoader(Sleepy(0.01), 10)
    assert compare(slow, slow).speedup == pytest.approx(1)
    result = compare(quick, slow)
    figures = result.rows_per_second, result.baseline_rows_per_second, result.speedup
    assert figures == pytest.approx((1000, 250, 4))
    assert "4.00x" in str(result) and "4.00x</td>" in result._repr_html_()


@pytest.mark.parametrize(
    ("seconds", "verdict"),
    [(1, "model is the limit: .* no loader can help"), (0.1, "Now the model"), (0.01, "still")],
)
def test_with_a_step_it_says_what_the_limit_is(clock, seconds, verdict):
    slow, quick = DataLoader(Sleepy(0.04), 10), DataLoader(Sleepy(0.01), 10)
    result = compare(quick, slow, step=lambda _: time.sleep(seconds))
    assert result.speedup == pytest.approx((seconds + 0.04) / (seconds + 0.01))
    assert result.step_rows_per_second == pytest.approx(10 / seconds)
    assert re.search(verdict, " ".join(str(result).split()))


def test_the_default_baseline_is_the_fastest_that_works(monkeypatch):
    tried = []

    def trial(runner, seconds, step):
        tried.append(runner._processes)
        if runner._processes == 8:
            raise RuntimeError("out of shared memory")
        return {0: 10, 2: 30, 4: 20}[runner._processes]

    monkeypatch.setattr(contest, "usable_cores", lambda: 8)
    monkeypatch.setattr(contest.Runner, "trial", trial)
    result = compare(load(ArraySource(X), 4), seconds=0.01)
    assert sorted(tried) == [0, 2, 4, 8] and result.baseline_name.startswith(
        "DataLoader (2 workers"
    )


def assert_baselines_match(loader, every_variant=True):
    def flat(batches):
        return [torch.utils._pytree.tree_leaves(batch) for batch in batches]

    expected = flat(loader)
    baselines = Baselines(loader.dataset, loader._settings, torch.device("cpu"))
    for variant in baselines.variants(1):
        if variant.workers and not every_variant:
            continue
        for got, wanted in zip(flat(baselines.build(variant)), expected, strict=True):
            for one, other in zip(got, wanted, strict=True):
                if isinstance(other, torch.Tensor):
                    torch.testing.assert_close(one, other)
                else:
                    assert one == other


@pytest.mark.parametrize("name", SOURCES)
def test_the_baseline_gives_the_same_batches_for_every_source(name, request):
    loader = load(make_source(name, request), 8, transform=[T.Normalize(1, 2), torch.neg])
    assert_baselines_match(loader, every_variant=name in ("hdf5", "sqlite"))


def test_and_for_regions_matched_datasets_and_rows_that_differ_in_shape(tmp_path):
    path = write(tmp_path / "a.h5", x=X, **{"g/a": X, "g/b": -X, "h0/x": X, "h1/x": X[:, :3]})
    assert_baselines_match(load(HDF5Source(path, "x", region={"x": np.s_[::-1]}), 7), False)
    assert_baselines_match(load(HDF5Source(path, ".", group="g/*"), 7), False)
    assert_baselines_match(load(HDF5Source(path, "x", group="h*"), 7, transform=T.Pad()), False)


def test_and_for_text_images_subsets_samplers_and_ordinary_datasets(tmp_path):
    require("PIL")
    from ..transforms.images.pictures import encoded, in_hdf5, noise

    texts = ArraySource({"text": ["a", "bcd", "ef"] * 3, "kind": ["x", "y", "x"] * 3})
    pad = [T.CodePoints(), T.Pad(return_lengths=True), T.Cast(torch.int32)]
    assert_baselines_match(load(texts, 2, transform={"text": pad, "kind": T.Labels(["x", "y"])}))
    files = [encoded(noise(3, 8 + n, 9)) for n in range(5)]
    steps = [T.DecodeImage(), T.CenterCrop(6), T.Normalize(1, 2)]
    for dataset in (in_hdf5(tmp_path / "a.h5", files), [(file, 1) for file in files]):
        assert_baselines_match(load(dataset, 2, transform=steps))
    subset = Subset(HDF5Source(write(tmp_path / "b.h5", x=X), {"in": "x"}), range(10, 50))
    assert_baselines_match(load(subset, 3, sampler=[7, 2, 7, 1, 5, 9, 30], drop_last=True))
    assert_baselines_match(load(ArraySource(X), 7, collate_fn=torch.stack, transform=torch.neg))


@pytest.mark.parametrize("kind", ["shuffle", "sampler", "generator", "cache", "workers"])
def test_the_loaders_position_and_figures_are_as_they_were(kind, monkeypatch):
    def made():
        torch.manual_seed(0)
        dataset = list(range(40)) if kind == "workers" else Numbers(40)
        generator = torch.Generator().manual_seed(1) if kind == "generator" else None
        options = {
            "shuffle": {"shuffle": True},
            "cache": {"shuffle": True, "cache": "host"},
            "workers": {"shuffle": True, "num_workers": 1, "persistent_workers": True},
        }.get(kind, {"sampler": RandomSampler(dataset, generator=generator)})
        return load(dataset, 4, **options)

    def story(loader, interlude):
        batches = iter(loader)
        seen = ids(itertools.islice(batches, 3))
        interlude(loader)
        state = loader.state_dict()
        return seen + ids(batches) + ids(loader), state, loader.stats().rows, torch.rand(1).item()

    monkeypatch.setattr(contest, "usable_cores", lambda: 1)
    expected, before = story(made(), id), random.getstate()
    assert story(made(), lambda loader: compare(loader, seconds=0.05)) == expected
    assert story(made(), lambda loader: compare(loader, loader, seconds=0.05)) == expected
    assert random.getstate() == before


def test_a_filled_cache_is_not_filled_again_and_no_thread_is_left():
    source = Numbers(40)
    loader = load(source, 4, cache="host")
    list(loader)
    read, threads = source.rows_read, set(reader_threads())
    compare(loader, [torch.ones(4)], seconds=0.05)
    compare(load(ArraySource(X), 4), [torch.ones(4)], seconds=0.05)
    assert source.rows_read == read and set(reader_threads()) <= threads


def test_reader_threads_rest_during_the_baselines_turns():
    source, moved = Numbers(10**6, lambda _: time.sleep(0.01)), []

    class Watching:
        def __iter__(self):
            before = len(source.reads)
            time.sleep(0.03)
            moved.append(len(source.reads) - before)
            yield torch.ones(1)

    compare(load(source, 4, prefetch_factor=8), Watching(), seconds=0.2)
    assert len(moved) > 2 and not any(moved)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([DataLoader(X)], {}, "needs a baseline"),
        ([iter(X), X], {}, "iterated again and again"),
        ([[], X], {}, "yields no batch"),
        ([X, X], {"seconds": 0}, "above 0"),
        ([X, X], {"seconds": "5"}, "a number"),
        ([X, X], {"step": 5}, "takes a batch"),
        ([load(ArraySource(X), sampler=iter([1]))], {}, "would use up"),
    ],
)
def test_what_cannot_be_compared_is_refused(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(*arguments, **options)


class OnlyInThisProcess(list):
    def __getitem__(self, row):
        assert torch.utils.data.get_worker_info() is None
        return row


def test_a_failed_trial_leaves_no_worker():
    before = multiprocessing.active_children()
    assert "0 workers" in compare(load(OnlyInThisProcess(X), 4), seconds=0.02).baseline_name
    assert set(multiprocessing.active_children()) <= set(before)


@pytest.mark.parametrize("dtype", ["S3", object])
def test_the_baseline_gives_hdf5_text_as_text(tmp_path, dtype):
    source = HDF5Source(write(tmp_path / "a.h5", s=np.array([b"cat", b"\xe9"] * 4, dtype)), "s")
    assert_baselines_match(load(source, 3, transform=T.Labels(["cat", "é"])), False)


def test_what_samplers_and_datasets_keep_is_put_back():
    class Counting:
        epoch = 0

        def __init__(self):
            self.rows, self.generator = list(range(12)), np.random.default_rng(0)

        def __iter__(self):
            self.epoch += 1
            self.generator.shuffle(self.rows)
            return iter(self.rows[self.epoch % 3 :])

        def __getitem__(self, row):
            return row + int(self.generator.integers(100))

    timed, other = (load(Counting(), 4, sampler=Counting()) for _ in range(2))
    compare(timed, [torch.ones(4)], seconds=0.05)
    assert ids(timed) + ids(timed) == ids(other) + ids(other)


def test_a_stream_that_would_be_used_up_is_refused():
    class Once(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rows = iter(range(9))

        def __iter__(self):
            return self.rows

    with pytest.raises(ValueError, match="would use up"):
        compare(load(Once(), 2))


def test_a_time_first_batch_counts_as_its_batch_size(clock):
    loader = DataLoader(Sleepy(0.01), 4, collate_fn=lambda rows: torch.ones(100, len(rows)))
    assert compare(loader, loader).rows_per_second == pytest.approx(400)


def test_data_that_is_kept_is_pointed_out(tmp_path):
    source = HDF5Source(write(tmp_path / "a.h5", options={"compression": "gzip"}, x=X), "x")
    assert "fits in memory_limit" in compare(load(source, 4), [X], seconds=0.01).caveat
