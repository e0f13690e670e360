"""What an ordinary Dataset gains: upload, transforms, a cache, reading ahead, clearer faults."""

import collections
import contextlib
import functools
import gc
import itertools
import traceback
import types

import h5py
import numpy as np
import psutil
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, default_collate

from dali_adapt import ArraySource, DaliLoader, DataError
from dali_adapt import transforms as T
from dali_adapt.errors import TimedOut
from dali_adapt.rows.nested import leaves_of

from ...helpers import eventually, ids, load, run_python, write
from ..test_faults import outcomes
from .samples import SHAPES, Custom, Fussy, Logged, Made, Stream, dies, fussy, waiting_for
from .test_like_dataloader import assert_alike


def in_objects(samples):
    x = default_collate(samples)
    loop = types.SimpleNamespace(scalar=x.sum(), sparse=x.to_sparse())
    loop.itself = loop
    return Custom(x, [loop, pack_sequence(list(x))])


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_tensor_reaches_the_device_and_the_structure_stays(shape, device):
    batches = list(DaliLoader(Made(5, shape), 2, device=device))
    for ours, theirs in zip(batches, DataLoader(Made(5, shape), 2), strict=True):
        assert type(ours) is type(theirs) and leaves_of(ours).keys() == leaves_of(theirs).keys()
        for one, other in zip(leaves_of(ours).values(), leaves_of(theirs).values(), strict=True):
            if isinstance(other, torch.Tensor):
                assert (one.device.type, one.shape, one.dtype) == (device, other.shape, other.dtype)
                assert device == "meta" or torch.equal(one.cpu(), other)
            else:
                assert one == other


def test_tensors_in_slots_deques_and_callable_objects_move():
    class Slotted:
        __slots__ = ("unset", "x")

        def __call__(self):
            return self.x

    def collate(samples):
        (holder := Slotted()).x = collections.deque(samples)
        return holder

    (batch,) = load(Made(1, "tensor"), collate_fn=collate, device="meta")
    assert batch()[0].is_meta and type(batch()) is collections.deque


def test_a_cache_refuses_samples_that_come_collated():
    class Collated(Made):
        def __getitems__(self, rows):
            return torch.tensor(rows), torch.tensor(rows)

    with pytest.raises(DataError, match="__getitems__"):
        list(load(Collated(2), collate_fn=tuple, cache="host"))


@pytest.mark.parametrize("cache", ["host", "disk", "device"])
def test_a_cache_takes_numbers_whose_type_widens(cache, on_device):
    values = [0, 1, 0.5, 0.25, 1, 0]
    assert ids(load(values, 2, cache=cache)) == values


def test_custom_objects_move_too():
    (batch,) = load(Made(2, "tensor"), 2, collate_fn=in_objects, device="meta")
    loop, packed = batch.more
    assert batch.x.is_meta and loop.scalar.is_meta and loop.sparse.is_meta and batch.note == "kept"
    assert packed.data.is_meta and packed.batch_sizes.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("shape", "field", "pick"),
    [
        ("tensor", 0, lambda batch: batch),
        ("tuple", 0, lambda batch: batch[0]),
        ("dict", "x", lambda batch: batch["x"]),
        ("named", "x", lambda batch: batch.x),
        ("nested", -2, lambda batch: batch[0]),
    ],
)
@pytest.mark.parametrize("cache", [None, "host"])
@pytest.mark.parametrize("kind", [Made, Stream])
def test_transforms(kind, shape, field, pick, backend, cache):
    dataset, steps = kind(5, shape), [T.Normalize(1, 2), torch.neg]
    cache = cache if kind is Made else None
    loader = load(dataset, 2, transform={field: steps}, backend=backend, cache=cache)
    for ours, theirs in zip(loader, DataLoader(dataset, 2), strict=True):
        assert type(ours) is type(theirs)
        torch.testing.assert_close(pick(ours), (1 - pick(theirs)) / 2)


def test_dali_does_the_work_and_workers_fork_beside_it(backend):
    code = """
        import sys, torch
        from dali_adapt import ArraySource, DaliLoader, transforms as T
        options = {"transform": T.Normalize(0, 2), "device": "cpu", "backend": sys.argv[1]}
        busy = iter(DaliLoader(ArraySource(torch.ones(10**5, 64)), 8, True, **options))
        rows = [torch.full((4,), 2.0 * n) for n in range(9)]
        loader = DaliLoader(rows, 2, num_workers=2, **options)
        for _ in range(8):
            assert all((next(busy) == 0.5).all() for _ in range(200))
            assert torch.cat(list(loader))[:, 0].tolist() == list(range(9))
        pipelines = getattr(sys.modules.get("dali_adapt.backends.dali.pipelines"), "_pipelines", ())
        del busy
        print(len(pipelines))
    """
    assert int(run_python(code, backend)) == (backend == "dali")


@pytest.mark.parametrize("cache", [None, "host", "disk", "device"])
def test_pad_and_text_need_no_collate_fn(cache, on_device):
    dataset = Made(5, lambda n: {"x": torch.ones(n), "word": "a" * n, "kind": "ab"[n % 2]})
    steps = {"x": T.Pad(return_lengths=True), "word": [T.CodePoints(), T.Pad()]}
    loader = load(dataset, 3, transform={**steps, "kind": T.Labels(["b", "a"])}, cache=cache)
    batch = list(loader)[1]
    assert batch["x"][0].tolist() == [[1, 1, 1, 0], [1] * 4] and batch["x"][1].tolist() == [3, 4]
    assert batch["word"].tolist() == [[97, 97, 97, 0], [97] * 4] and batch["kind"].tolist() == [
        0,
        1,
    ]


def test_a_collate_fn_on_a_source_comes_before_its_transforms(backend):
    source = ArraySource({"x": [np.ones(n) for n in (1, 3)]})

    def joined(samples):
        return {"x": torch.cat([sample["x"] for sample in samples])}

    (batch,) = load(
        source, 2, collate_fn=joined, transform={"x": T.Normalize(0, 2)}, backend=backend
    )
    assert batch["x"].tolist() == [0.5] * 4


def test_a_transform_for_a_field_that_the_batch_lacks():
    with pytest.raises(ValueError, match=r"'xx', which is not in the batch. It has 'x', 'about'"):
        next(iter(load(Made(2, "dict"), transform={"xx": torch.neg})))


@pytest.mark.parametrize("cache", ["host", "disk", "device"])
@pytest.mark.parametrize("shape", ["tensor", "dict", "named", "nested"])
def test_a_cache_takes_each_sample_once(shape, cache, tmp_path, on_device):
    dataset = Logged(7, tmp_path / "log", shape)
    loader = load(dataset, 3, True, seed=0, cache=cache, num_workers=(shape == "dict" and 2) or 0)
    plain = load(Made(7, shape), 3, True, seed=0)
    for _ in range(2):
        for ours, theirs in zip(loader, plain, strict=True):
            assert type(ours) is type(theirs)
            texts_as_lists = [{p: list(v) for p, v in leaves_of(b).items()} for b in (ours, theirs)]
            assert_alike(*texts_as_lists)
    assert sorted(dataset.rows_read) == list(range(7))


@pytest.mark.parametrize("cache", ["host", "disk"])
def test_a_collate_fn_cannot_spoil_the_cache(cache, tmp_path):
    dataset = Logged(5, tmp_path / "log", lambda n: Custom(torch.arange(n), [n]))

    def spoiling(samples):
        return [(sample.x.add_(1).sum().item(), sample.more.pop()) for sample in samples]

    loader = load(dataset, 2, collate_fn=spoiling, cache=cache)
    assert list(loader) == list(loader) == [[(0, 0), (1, 1)], [(3, 2), (6, 3)], [(10, 4)]]
    assert dataset.rows_read == list(range(5))


def test_samples_with_other_fields_are_not_cached():
    with pytest.raises(DataError, match="from 2 on have other fields"):
        list(load([{"a": 1}, {"a": 1}, {"b": 1}], 2, cache="host"))


def test_a_stream_has_no_cache():
    with pytest.raises(ValueError, match="IterableDataset"):
        load(Stream(3), cache="host")


@pytest.mark.parametrize("persistent", [False, True])
def test_only_persistent_workers_read_into_the_next_epoch(persistent, tmp_path):
    dataset = Logged(8, tmp_path / "log")
    with load(dataset, 2, True, num_workers=1, persistent_workers=persistent) as loader:
        list(itertools.islice(loader, 4))
        coming = list(loader.sampler)
        assert eventually(lambda: dataset.rows_read[8:] == coming[: 4 * persistent])
        loader.set_epoch(1)
        assert ids(loader) == coming == dataset.rows_read[8:16]


def test_an_iterator_that_has_lost_its_persistent_workers_says_so():
    loader = load(Made(8), num_workers=1, persistent_workers=True)
    older = iter(loader)
    next(older)
    assert ids(loader) == list(range(8))
    with pytest.raises(RuntimeError, match="newer iterator"):
        next(older)


@pytest.mark.parametrize("ending", ["close", "collect"])
def test_workers_are_returned(ending):
    gc.collect()
    before = set(psutil.Process().children())
    loader = load(Made(80), num_workers=2, persistent_workers=True, transform=torch.neg)
    batches = iter(loader)
    next(batches)
    assert len(set(psutil.Process().children()) - before) == 2
    if ending == "close":
        loader.close()
        with pytest.raises(RuntimeError, match="closed"):
            next(batches)
    else:
        del loader, batches
    assert eventually(lambda: set(psutil.Process().children()) <= before)


@pytest.mark.parametrize("transform", [None, torch.abs])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_keeps_its_type_and_takes_only_its_own_batch(workers, transform):
    options = {"num_workers": workers, "persistent_workers": workers > 0, "transform": transform}
    loader = load(Made(6, fussy), 2, **options)
    assert outcomes(loader) == outcomes(loader) == [[0, 1], Fussy, [4, 5]]
    stops = load(Made(6, lambda row: next(iter([row] * (row != 2)))), 2, **options)
    assert outcomes(stops) == [[0, 1], RuntimeError, [4, 5]]
    by_a_sampler = load(Made(6), 1, sampler=map(fussy, range(6)), **options)
    assert outcomes(by_a_sampler) == [[0], [1], Fussy]


def test_an_error_while_a_cache_fills_stops_the_workers():
    before = set(psutil.Process().children())
    with pytest.raises(Fussy) as _held:
        list(load(Made(60, fussy), 2, num_workers=2, cache="host"))
    assert set(psutil.Process().children()) <= before


def test_a_worker_that_dies():
    loader = load(Made(8, dies), num_workers=1, persistent_workers=True)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(loader)
    assert loader.state_dict()["epoch"] == 0
    loader.dataset.make = "number"
    assert ids(loader) == list(range(8))


def test_a_worker_that_dies_while_its_batch_is_fetched(monkeypatch):
    def reset(_):
        raise ConnectionResetError

    monkeypatch.setattr("dali_adapt.engines.dataset.workers._Run.next_batch", reset)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(load(Made(8), num_workers=1))


@pytest.mark.parametrize("transform", [None, torch.abs])
def test_a_worker_that_hangs_times_out_and_loses_nothing(tmp_path, transform):
    dataset = Made(4, functools.partial(waiting_for, tmp_path / "go", 2))
    batches = iter(load(dataset, num_workers=1, timeout=1, transform=transform))

    def take(count):
        """A slow machine may time out before a worker has started, which loses nothing either."""
        taken = []
        while len(taken) < count:
            with contextlib.suppress(TimedOut):
                taken.append(next(batches))
        return ids(taken)

    assert take(2) == [0, 1]
    with pytest.raises(RuntimeError, match="timed out after 1"):
        next(batches)
    (tmp_path / "go").touch()
    assert take(2) == [2, 3] and list(batches) == []


def report_of(dataset, **options):
    with pytest.raises((RuntimeError, OSError, TypeError, ValueError, IndexError)) as caught:
        list(load(dataset, num_workers=1, **options))
    return "".join(traceback.format_exception(caught.value))


def test_a_note_on_cuda_in_a_worker(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)  # as after the model's .cuda()
    report = report_of(Made(1, lambda row: torch.cuda._lazy_init()))
    assert "Cannot re-initialize CUDA" in report and "Return CPU tensors" in report


def test_a_note_on_a_handle_from_before_the_fork(tmp_path):
    path = write(tmp_path / "a.h5", x=np.arange(9), options={"compression": "gzip"})
    with h5py.File(path) as file:
        dataset = Made(1, file["x"].__getitem__)
        dataset.files = [file]
        chunk = file["x"].id.get_chunk_info(0)
        with open(path, "r+b") as raw:  # what a shared file position looks like to a reader
            raw.seek(chunk.byte_offset)
            raw.write(bytes(chunk.size))
        for context in ("fork", "spawn"):
            assert "open file or connection in dataset.files[0]" in report_of(
                dataset, multiprocessing_context=context
            )
        dataset.make = [].pop
        assert "open file" not in report_of(dataset)


def test_persistent_workers_serve_a_users_own_exit_hook():
    code = """
        import atexit
        from dali_adapt import DaliLoader
        loader = DaliLoader(range(20), 4, num_workers=1, persistent_workers=True, device="cpu")
        atexit.register(lambda: print(sum(map(len, loader))))
        list(loader)
    """
    assert run_python(code) == "20\n"
