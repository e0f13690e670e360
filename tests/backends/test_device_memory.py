"""``device_memory_limit``, running out of GPU memory, and ``close()``, counted on the stand-in."""

import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from dali_adapt import ArraySource, DaliLoader, DataError, Source
from dali_adapt import transforms as T
from dali_adapt.runtime.threads import ThreadPool

from ..helpers import eventually, load, require
from ..internals import settle
from ..transforms.images.pictures import Listed, encoded, noise

KIB, MIB = 1 << 10, 1 << 20
NORMALIZE = T.Normalize([1, 2, 3], [4, 5, 6])


def most_ahead(card, loader, steps, beside=0):
    """The most bytes that were ever ahead of a slow loop, and the most that lay ready for it.

    The batch that the loop is being given counts as the loop's from when it asks.
    """
    peak = ready = 0
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for _ in range(steps):
        before, card.peak = card.live, card.live
        batch = next(batches)
        settle(loader)
        own = sum(field.nbytes for field in (batch if type(batch) is list else [batch]))
        peak, ready = max(peak, before, card.peak - own), max(ready, card.live - own)
        del batch
    return peak - beside, ready - beside


class Blank(Source):
    """Many images that take no memory until they are read."""

    def __init__(self, length, *shape):
        super().__init__("image")
        self.length, self.shape, self.rows_read = length, shape, []

    def __len__(self):
        return self.length

    def read(self, rows, names):
        self.rows_read += rows.tolist()
        return {"image": np.zeros((len(rows), *self.shape), np.uint8)}


def test_with_default_arguments_three_large_batches_are_the_most(card, backend, record_property):
    images = np.broadcast_to(np.uint8(7), (256 * 40, 3, 224, 224))
    with DaliLoader(ArraySource(images), 256, True, transform=NORMALIZE, backend=backend) as loader:
        assert "work done ahead takes at most 441 MiB. A batch takes 147 MiB" in loader.explain()
        peak, ready = most_ahead(card, loader, 3)
    record_property("MiB", (peak / MIB, ready / MIB))
    assert 147 * MIB <= ready <= peak <= 3 * 147 * MIB


@pytest.mark.parametrize(
    "step", [T.Resize((16, 16)), T.RandomCrop(8), T.RandomResizedCrop(16)], ids=str
)
def test_rows_that_are_gathered_from_the_cache_count(card, step, record_property):
    images, limit = noise(512, 3, 64, 64), 3 * MIB
    options = {"cache": "device", "device_memory_limit": limit, "num_workers": 4}
    with DaliLoader(ArraySource(images), 8, True, transform=step, **options) as loader:
        peak, ready = most_ahead(card, loader, 70, beside=images.nbytes)
    record_property("MiB", (peak / MIB, ready / MIB))
    assert 0 < ready <= peak <= limit


def photos():
    require("PIL")
    return Listed(x=[encoded(noise(3, 40 + row % 9, 50 - row % 7)) for row in range(96)])


def words():
    return ArraySource([["a" * (row * 37 % 400) for row in range(512)]])


def pixels():
    return ArraySource(noise(256, 3, 32, 32))


CASES = {
    "a plain upload": (pixels, None, None),
    "64-bit statistics": (pixels, [T.Normalize(1000, 1), T.Permute(1, 2, 0)], None),
    "a padded crop": (pixels, [T.RandomCrop(32, padding=8), T.RandomHorizontalFlip()], None),
    "an enlargement": (pixels, [T.Resize(48), T.Cast(torch.half)], None),
    "a mask": (pixels, T.RandomResizedCrop(40, masks=0), None),
    "files": (photos, [T.DecodeImage(), T.RandomResizedCrop(24), NORMALIZE], None),
    "one-hot classes": (lambda: ArraySource(np.arange(512) % 9), T.OneHot(900), None),
    "text": (words, [T.CodePoints(), T.Pad(), T.Cast(torch.float32)], None),
    "cached text": (words, [T.CodePoints(), T.Pad()], "device"),
}


@pytest.mark.parametrize("name", CASES)
def test_intermediates_count(card, backend, name):
    (make, steps, cache), limit = CASES[name], 800 * KIB
    options = {"backend": backend, "device_memory_limit": limit, "num_workers": 4, "cache": cache}
    with DaliLoader(make(), 8, True, transform=steps, **options) as loader:
        beside = 512 * 200 * 8 * 3 // 2 if cache else 0  # with its room to grow
        peak, ready = most_ahead(card, loader, 40, beside)
    assert ready <= peak <= limit and (cache or ready > limit / 20)


def test_what_a_users_graph_makes_is_learned_from_the_first_batch(card):
    fn = require("nvidia.dali.fn")
    enlarge, limit = T.Dali(lambda image: fn.resize(image, size=(64, 64))), MIB
    source = ArraySource(noise(256, 8, 8, 3))
    with DaliLoader(source, 8, transform=enlarge, device_memory_limit=limit) as loader:
        peak, ready = most_ahead(card, loader, 40)
    assert 0 < ready <= peak <= limit


def test_threads_read_on_into_pinned_memory_while_the_device_is_full(card):
    source, batch_bytes = Blank(4000, 3, 32, 32), 8 * 3 * 32 * 32
    with DaliLoader(source, 8, num_workers=4, device_memory_limit=1, backend="torch") as loader:
        _, ready = most_ahead(card, loader, 4)
        assert ready == 3 * batch_bytes
        assert len(source.rows_read) == (4 + 2 * 4) * 8
    assert card.counts["pinned bytes uploaded"] and not card.counts["pageable bytes uploaded"]


@pytest.mark.parametrize("limit", [1, "100kB", "1GiB"])
def test_it_changes_no_order_and_no_draw(card, backend, limit):
    source = ArraySource([noise(50, 3, 32, 32), np.arange(50)])
    options = {"seed": 1, "transform": T.RandomCrop(20), "num_workers": 3}
    expected = load(source, 4, True, **options)
    with DaliLoader(
        source, 4, True, device_memory_limit=limit, backend=backend, **options
    ) as loader:
        for _ in range(2):
            got = [[field.cpu() for field in batch] for batch in loader]
            torch.testing.assert_close(got, list(expected), rtol=0, atol=0)


def test_an_iterator_that_is_left_alone_holds_up_no_other(card):
    source = ArraySource(np.arange(60))
    with DaliLoader(source, 2, device_memory_limit=1, num_workers=1, backend="torch") as loader:
        next(first := iter(loader))
        assert torch.cat(list(loader)).tolist() == list(range(60))
        assert torch.cat(list(first)).tolist() == list(range(2, 60))


def test_a_thread_that_waits_for_its_batch_is_not_forgotten_for_another(card, monkeypatch):
    stalled, may_read, waits = (threading.Event() for _ in range(3))
    wait_for = ThreadPool.wait_for

    class Stalling(Blank):
        def read(self, rows, names):
            if 5 in rows and not stalled.is_set():
                stalled.set()
                assert may_read.wait(30)
            return super().read(rows, names)

    def announced(*arguments):
        waits.set()
        wait_for(*arguments)

    source, steps = Stalling(6, 1), [[0], [5]]
    with DaliLoader(source, batch_sampler=steps, num_workers=3, timeout=10) as loader:
        next(first := iter(loader))
        monkeypatch.setattr(ThreadPool, "wait_for", announced)
        with ThreadPoolExecutor(1) as other_thread:
            awaited = other_thread.submit(next, first)
            assert stalled.wait(30) and waits.wait(30)
            next(second := iter(loader))
            may_read.set()
            assert len(awaited.result()) == len(next(second)) == 1


@pytest.mark.parametrize("ordinary", [False, True])
def test_running_out_of_memory_costs_only_that_batch(card, backend, ordinary):
    x = noise(200, 3, 32, 32)
    steps = [[row] for row in range(12)]
    steps[6] = list(range(200))
    card.capacity = MIB
    dataset, options = list(x) if ordinary else ArraySource(x), {"backend": backend}
    with DaliLoader(dataset, batch_sampler=steps, transform=T.Normalize(0, 1), **options) as loader:
        batches = iter(loader)
        for number, rows in enumerate(steps):
            if number != 6:
                np.testing.assert_array_equal(next(batches).cpu(), x[rows])
                continue
            with pytest.raises(torch.cuda.OutOfMemoryError, match="Lower device_memory_limit") as e:
                next(batches)
    assert e.value and card.live < KIB  # the error keeps nothing there


@pytest.mark.filterwarnings("ignore:A read failed")
def test_lowering_the_limit_cures_running_out_of_memory(card):
    source, card.capacity = ArraySource(noise(400, 3, 32, 32)), 200 * KIB

    def epoch(limit):
        with DaliLoader(source, 8, backend="torch", device_memory_limit=limit) as loader:
            most_ahead(card, loader, 50)

    with pytest.raises(torch.cuda.OutOfMemoryError, match="device_memory_limit"):
        epoch("256MiB")
    gc.collect()
    epoch("128KiB")


def test_dalis_own_lack_of_memory_is_named_and_no_reason_to_use_pillow(card, monkeypatch):
    def full(*_):
        raise RuntimeError("Error in MIXED operator: Can't allocate 67108864 bytes on device 0.")

    monkeypatch.setattr(require("dali_adapt.backends.dali.images"), "run", full)
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"device_memory_limit.*67108864"):
        next(iter(DaliLoader(photos(), transform=T.DecodeImage())))


def test_a_value_that_is_refused_on_the_device_costs_only_its_batch(card):
    classes = np.zeros(400, np.int64)
    classes[301] = 5
    with DaliLoader(ArraySource(classes), 2, transform=T.OneHot(2)) as loader:
        batches = iter(loader)
        assert len(list(itertools.islice(batches, 150))) == 150
        with pytest.raises(DataError, match="Row 301"):
            next(batches)
        assert len(list(batches)) == 49


@pytest.mark.parametrize("kind", ["source", "cache", "workers"])
def test_close_returns_everything_though_an_iterator_lives_on(card, backend, kind):
    x = noise(64, 3, 32, 32)
    options = {"cache": {"cache": "device"}, "workers": {"num_workers": 1}}.get(kind, {})
    dataset = list(x) if kind == "workers" else ArraySource(x)
    loader = DaliLoader(dataset, 16, transform=T.Permute(1, 2, 0), backend=backend, **options)
    next(batches := iter(loader))
    assert eventually(lambda: card.live)
    loader.close()
    assert card.live == 0 and not card.pinned
    if backend == "dali" and kind != "cache":
        assert card.counts["DALI's outputs alive at the release of its pool"] == 0
        assert card.counts["releases of DALI's pool"] == 2  # the first follows the probe
    with pytest.raises(RuntimeError, match="closed while"):
        next(batches)


def test_close_also_returns_the_batches_that_an_iterator_has_ready(card):
    loader = DaliLoader(ArraySource(noise(4000, 4)), 2, backend="torch")
    batches = iter(loader)
    while not batches.holds_batches:
        next(batches)
    loader.close()
    assert card.live == 0
    with pytest.raises(RuntimeError, match="closed while"):
        next(batches)


def test_a_loader_that_is_dropped_returns_everything(card):
    next(iter(DaliLoader(ArraySource(noise(64, 3, 32, 32)), 4, backend="torch")))
    assert eventually(lambda: card.live == 0)


def test_explain_says_where_only_reading_tells_the_figure(card):
    assert "only reading tells their" in DaliLoader(words(), transform=T.CodePoints()).explain()
    assert "at most one batch" in DaliLoader([1, 2]).explain()
    assert "GPU memory" not in load(pixels()).explain()


def test_a_slab_whose_rows_turn_out_far_larger_is_cut(card):
    texts, limit = ["a"] * 600 + ["b" * 2000] * 200, 600 * KIB
    steps = [T.CodePoints(), T.Pad()]
    with DaliLoader(ArraySource([texts]), 4, transform=steps, device_memory_limit=limit) as loader:
        peak, ready = most_ahead(card, loader, 200)
    assert limit / 4 < ready <= peak <= limit


@pytest.mark.parametrize("dense", [False, True])
def test_a_source_may_reuse_its_arrays_while_their_rows_wait_for_room(card, backend, dense):
    buffers = noise(2, 3, 8, 9) if dense else [noise(3, 8, 9), noise(3, 9, 8)]

    class Reusing(Blank):
        def read(self, rows, names):
            for buffer, row in zip(buffers, rows, strict=True):
                buffer.fill(row)
            return {"image": buffers}

    options = {"transform": T.CenterCrop(8), "backend": backend, "num_workers": 1}
    with DaliLoader(Reusing(40), 2, device_memory_limit=1, prefetch_factor=8, **options) as loader:
        for step, batch in enumerate(loader):
            assert batch.cpu().flatten(1).unique(dim=1).tolist() == [[2 * step], [2 * step + 1]]
            settle(loader)
