import errno
import os
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import ConcatDataset, Subset

from dali_adapt import ArraySource, Clips, DaliLoader, DataError, HDF5Source, Source
from dali_adapt import transforms as T
from dali_adapt.cache import media
from dali_adapt.engines.assemble import Assembler

from ..helpers import Numbers, eventually, ids, load, reader_threads, write

WORDS = ["".join("aé€😀"[n * k % 4] for k in range(n * 7 % 11)) for n in range(50)]
RAGGED = [np.arange(n * 3 % 7, dtype="u2") for n in range(50)]
KINDS = [("cat", "dog", None)[n % 3] for n in range(50)]


@pytest.fixture(params=["host", "disk", "device"])
def cache(request, on_device):
    return request.param


def assert_equal_batches(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert ours.is_contiguous() and ours.untyped_storage().nbytes() == ours.nbytes
        torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=0)
    elif isinstance(theirs, (list, tuple)):
        assert type(ours) is type(theirs)
        for one, other in zip(ours, theirs, strict=True):
            assert_equal_batches(one, other)
    else:
        assert ours == theirs


TRANSFORMS = {
    "text": (WORDS, None),
    "codes": (WORDS, [T.CodePoints(), T.Pad(value=-1, return_lengths=True)]),
    "codes of one width": (WORDS, [T.CodePoints(), T.Pad(12), T.Cast(torch.int32)]),
    "steps before Pad": (WORDS, [T.CodePoints(), T.Cast(torch.float32), T.Pad(value=0.5)]),
    "equal lengths": (["ab", "cd"] * 25, T.CodePoints()),
    "labels": (KINDS, [T.Labels(["dog", None, "cat"]), T.OneHot(3)]),
    "ragged": (RAGGED, T.Pad(value=9)),
    "dense": (np.ones((50, 2, 3)), T.Pad(4, return_lengths=True)),
    "bytes": ([b"\0" * (n % 3) for n in range(50)], lambda batch: batch[::-1]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: Subset(s, [9, 2, 40, 2, 17, 30])])
def test_text_and_ragged_rows_are_as_without_a_cache(cache, name, wrap):
    values, transform = TRANSFORMS[name]
    source = wrap(ArraySource([values, np.arange(50)]))
    options = {"shuffle": True, "seed": 0, "transform": transform}
    plain, cached = load(source, 4, **options), load(source, 4, cache=cache, **options)
    for _ in range(2):
        assert_equal_batches(list(cached), list(plain))


def test_clips_stay_fresh_and_their_frames_are_kept_once(cache):
    series = [ArraySource([np.arange(50) + 100 * n, WORDS]) for n in range(2)]
    clips = ConcatDataset([Clips(one, {0: range(3), 1: [0, 2]}, per_segment=4) for one in series])
    transform = {1: [T.CodePoints(), T.Pad(return_lengths=True)]}
    options = {"shuffle": True, "seed": 0, "transform": transform}
    plain, cached = (load(Subset(clips, [6, 0, 5]), 2, cache=c, **options) for c in (None, cache))
    for _ in range(3):
        assert_equal_batches(list(cached), list(plain))


def test_rows_are_read_once_in_storage_order(cache):
    source = Numbers(1000)
    loader = load(source, 16, shuffle=True, cache=cache, num_workers=1)
    assert sorted(ids(loader)) == sorted(ids(loader)) == list(range(1000))
    assert [row for read in source.reads for row in read] == list(range(1000))


def test_a_cache_makes_the_shuffle_uniform_and_frees_the_file(cache, tmp_path):
    x = np.arange(4000)
    path = write(tmp_path / "a.h5", x=x, options={"chunks": (1000,), "compression": 1})
    loader = load(HDF5Source(path, "x"), 50, True, seed=1, memory_limit=5000, cache=cache)
    uniform = load(ArraySource(x), 50, True, seed=1)
    assert ids(loader) == ids(uniform)
    path.unlink()
    assert ids(loader) == ids(uniform)


def test_large_batches_come_from_threads_and_small_ones_need_none():
    for width, threaded in ((4, False), (4000, True)):
        before = set(reader_threads())
        with load(
            ArraySource(np.arange(64).repeat(width).reshape(64, -1)), 8, cache="host"
        ) as loader:
            assert ids(x[:, -1] for x in loader) == list(range(64))
            assert bool(set(reader_threads()) - before) == threaded


def test_an_empty_source(cache):
    assert list(load(ArraySource(np.ones((0, 3))), 4, cache=cache)) == []


def test_an_epoch_on_the_device_takes_no_copy_from_the_host(monkeypatch):
    uploads = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            from_host = any(isinstance(a, torch.Tensor) and a.is_cpu and a.ndim for a in args)
            if from_host and getattr(result, "is_meta", False):
                uploads.append(operator)
            return result

    def watched(*arguments, assemble=Assembler.assemble):
        with Watch():
            return assemble(*arguments)

    monkeypatch.setattr(Assembler, "assemble", watched)
    source = Subset(ArraySource([WORDS, np.ones((50, 3))]), range(49, 0, -1))
    options = {"transform": [T.CodePoints(), T.Pad()], "device": "meta", "shuffle": True}
    assert all(
        field.is_meta for batch in load(source, 8, cache="device", **options) for field in batch
    )
    assert not uploads
    list(load(source, 8, cache="host", **options))
    assert uploads


@pytest.mark.gpu
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_cache_on_a_gpu(name):
    values, transform = TRANSFORMS[name]
    source = ArraySource([values, np.arange(50)])
    options = {"shuffle": True, "seed": 0, "transform": transform}
    cached = DaliLoader(source, 4, cache="device", device="cuda", **options)
    assert_equal_batches(list(cached), list(load(source, 4, **options)))


@pytest.mark.parametrize("cache", ["host", "disk"])
def test_what_will_not_fit_is_refused_beforehand(cache):
    huge = ArraySource(np.broadcast_to(np.float32(0), (2**30, 2**18)))
    with pytest.raises(DataError, match=r"needs about 1024 TiB.* has .*iB to spare"):
        load(huge, cache=cache)


@pytest.mark.parametrize("row", [np.zeros(10**6, np.uint8), "x" * 10**6], ids=["array", "text"])
def test_a_size_that_only_reading_tells_is_refused_after_a_few_rows(row, monkeypatch):
    class Large(Source):
        rows_read = 0

        def __len__(self):
            return 100_000

        def read(self, rows, names):
            self.rows_read += len(rows)
            return {"x": [row] * len(rows)}

    monkeypatch.setattr(media, "free_memory", lambda: 10**8)
    source = Large("x")
    with pytest.raises(DataError, match="will not fit"):
        next(iter(load(source, cache="host")))
    assert source.rows_read < 100


def files_open_in(folder):
    targets = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return [target for target in targets if target.startswith(str(folder))]


def test_a_scratch_file_has_no_name_and_goes_with_close(tmp_path):
    loader = load(Numbers(100), 10, cache="disk", cache_dir=tmp_path)
    batches = iter(loader)
    next(batches)
    assert files_open_in(tmp_path) and not list(tmp_path.iterdir())
    loader.close()
    del batches
    assert eventually(lambda: not files_open_in(tmp_path))


def test_a_full_disk_leaves_nothing_behind(tmp_path):
    loader = load(ArraySource(np.arange(100_000)), 1000, cache="disk", cache_dir=tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(DataError, match=r"Cannot write the cache.*cache_dir") as caught:
            list(loader)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.__cause__.errno == errno.EFBIG
    assert not files_open_in(tmp_path) and not list(tmp_path.iterdir())
    assert ids(loader) == list(range(100_000))


def test_an_interrupted_fill_leaves_nothing_behind_and_starts_again(tmp_path):
    interrupts = [KeyboardInterrupt]

    def interrupt(rows):
        if 50 in rows and interrupts:
            raise interrupts.pop()

    threads = set(reader_threads())
    loader = load(Numbers(100, interrupt), 10, cache="disk", cache_dir=tmp_path)
    with pytest.raises(KeyboardInterrupt) as held:
        list(loader)
    assert held and not files_open_in(tmp_path) and set(reader_threads()) <= threads
    assert ids(loader) == list(range(100)) and loader.state_dict()["epoch"] == 1


def test_a_slow_fill_shows_its_progress(capsys, monkeypatch):
    monkeypatch.setattr("dali_adapt.cache.filling._SECONDS_WITHOUT_A_BAR", 0)
    list(load(Numbers(100), 10, cache="host"))
    assert "Filling the cache: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"cache": True}, ValueError, "'device', 'host', 'disk'"),
        ({"cache_dir": "."}, ValueError, 'for cache="disk"'),
        ({"cache": "disk", "cache_dir": "nowhere"}, FileNotFoundError, "nowhere"),
        ({"cache": "device", "collate_fn": list}, ValueError, 'cache="host"'),
    ],
)
def test_wrong_arguments(options, error, words):
    with pytest.raises(error, match=words):
        load(Numbers(3), **options)
