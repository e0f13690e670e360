import functools
import gc
import multiprocessing
import os
import pickle
import random
import signal
import threading
import time
import traceback

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset

from dali_adapt import ArraySource, Clips, DataError, HDF5Source, compare
from dali_adapt import transforms as T

from ..helpers import (
    assert_same,
    epoch,
    eventually,
    joined,
    load,
    reader_threads,
    require,
    run_python,
    write,
)

IMAGES = np.random.default_rng(0).integers(0, 256, (40, 3, 12, 10), np.uint8)
NUMBERS = np.arange(40)
WHERE = pytest.mark.parametrize("processes", [0, 2])


class Plain(Dataset):
    def __init__(self, *columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, row):
        return tuple(column[row] for column in self.columns)


ROADS = {
    "source": lambda *columns: (ArraySource(list(columns)), {}),
    "cache": lambda *columns: (ArraySource(list(columns)), {"cache": "host"}),
    "dataset": lambda *columns: (Plain(*columns), {}),
    "workers": lambda *columns: (Plain(*columns), {"num_workers": 1}),
    "cached dataset": lambda *columns: (Plain(*columns), {"cache": "host"}),
}


@pytest.fixture(params=ROADS)
def through(request):
    def make(columns, *args, **options):
        dataset, more = ROADS[request.param](*columns)
        return load(dataset, *args, **more, **options)

    return make


def children():
    return [p for p in multiprocessing.active_children() if p.name.startswith("dali_adapt")]


def shared_files():
    folder = "/proc/self/fd"
    names = (os.path.realpath(f"{folder}/{number}") for number in os.listdir(folder))
    return [name for name in names if "dali_adapt-samples" in name]


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    gc.collect()
    assert eventually(lambda: not children() and not shared_files(), 3)


def outcomes(loader):
    """Each batch, or the exception that took its place."""
    batches, found = iter(loader), []
    for _ in range(len(loader)):
        try:
            found.append(next(batches))
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            found.append(error.with_traceback(None))
    assert next(batches, None) is None
    return found


def said(error):
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


def invert_in_place(image):
    np.subtract(255, image, out=image)
    return image[:, ::-1]


@WHERE
def test_each_sample_is_transformed_and_the_data_stays(through, processes):
    images, step = IMAGES.copy(), T.PerSample(invert_in_place, processes=processes)
    with through([images, NUMBERS], 6, shuffle=True, transform=step) as loader:
        for _ in range(2):
            got, rows = epoch(loader)
            assert sorted(rows) == list(NUMBERS)
            assert_same(got, 255 - IMAGES[rows][:, :, ::-1])
    assert_same(images, IMAGES)


@pytest.mark.parametrize("cache", [None, "device"])
def test_our_transforms_stand_before_between_and_after(way, cache, tmp_path):
    gaussian_filter = require("scipy.ndimage").gaussian_filter
    source = HDF5Source(write(tmp_path / "a.h5", x=IMAGES, y=NUMBERS), ["x", "y"])
    steps = [T.CenterCrop(8), T.Cast(torch.float32), T.PerSample(lambda x: gaussian_filter(x, 1))]
    steps += [T.Normalize(100, 50), T.PerSample(np.abs), T.CenterCrop(4), T.Permute(1, 2, 0)]
    steps += [torch.neg]
    got, rows = epoch(load(source, 6, True, transform=steps, backend=way, cache=cache))
    blurred = np.stack([gaussian_filter(x[:, 2:10, 1:9].astype("f4"), 1) for x in IMAGES[rows]])
    expected = -np.abs((blurred - 100) / 50)[:, :, 2:6, 2:6].transpose(0, 2, 3, 1)
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_dataset_reaches_the_gpu_through_a_function(on_gpu):
    steps = [T.Cast(torch.int16), T.PerSample(np.negative), T.Normalize(0, 2)]
    got, _ = epoch(load(Plain(IMAGES, NUMBERS), 6, transform=steps))
    assert_same(got, IMAGES.astype("f4") / -2)


def test_a_dali_graph_may_come_first():
    fn = require("nvidia.dali").fn
    steps = [T.Dali(lambda x: fn.reinterpret(x, shape=[-1])), T.PerSample(np.sort)]
    (got,) = epoch(load(ArraySource([IMAGES]), 6, transform=steps, backend="dali"))
    assert_same(got, np.sort(IMAGES.reshape(40, -1)))


@WHERE
def test_a_tuple_key_gives_one_call_all_its_fields(through, processes):
    def swap(number, image):
        return image.sum(dtype=np.int64), torch.from_numpy(np.full(2, number))

    transform = {
        0: T.CenterCrop(4),
        (1, 0): T.PerSample(swap, processes=processes),
        1: T.PerSample(lambda total: float(total) / 2),
    }
    repeated, halves = epoch(through([IMAGES, NUMBERS], 7, transform=transform))
    assert_same(repeated, np.stack([NUMBERS] * 2, 1))
    assert_same(halves, IMAGES[:, :, 4:8, 3:7].sum((1, 2, 3)) / 2)


def test_a_name_of_two_fields_gives_each_its_own_call(tmp_path):
    source = HDF5Source(write(tmp_path / "a.h5", n=NUMBERS), ["n", "n"])
    for field in epoch(load(source, 8, transform={"n": T.PerSample(np.negative)})):
        assert_same(field, -NUMBERS)


@WHERE
def test_text_goes_in_and_tokens_or_text_come_out(through, processes):
    texts = ["a bb", "", "ccc a dddd", "", "", "bb"]
    transform = {
        0: [T.PerSample(lambda t: [*map(len, t.split())], processes=processes), T.Pad(3)],
        1: [T.PerSample(str.upper), T.CodePoints(), T.PerSample(lambda codes: codes.sum())],
        2: T.PerSample(str.title, processes=processes),
    }
    tokens, sums, titles = epoch(through([texts] * 3, 2, transform=transform))
    assert_same(tokens, [[1, 2, 0], [0] * 3, [3, 1, 4], [0] * 3, [0] * 3, [2, 0, 0]])
    assert sums.tolist() == [sum(map(ord, text.upper())) for text in texts]
    assert titles == [text.title() for text in texts]


@WHERE
def test_rows_of_differing_length_are_the_functions_own(through, processes):
    def doubled(row):
        row *= 2
        return row[1:]

    rows = [np.arange(n % 5 + 2, dtype=np.int16) for n in range(20)]
    steps = [T.PerSample(doubled, processes=processes), T.Pad(5, value=-1)]
    loader = through([rows], 4, transform=steps)
    expected = [[*range(2, 2 * len(row), 2), *[-1] * (6 - len(row))] for row in rows]
    assert [epoch(loader)[0].tolist() for _ in range(2)] == [expected] * 2


def test_a_datasets_lists_are_samples():
    rows = [[n, n + 1, n + 2] for n in range(6)]  # as many positions as samples in a batch
    got, _ = epoch(load(Plain(rows, range(6)), 3, transform=T.PerSample(np.cumsum)))
    assert_same(got, np.cumsum(rows, 1))


@WHERE
def test_decoded_images_may_differ_in_size(through, processes, tmp_path):
    image_of, files = require("PIL.Image").fromarray, []
    for number, image in enumerate(IMAGES[:8]):
        image_of(image[:, : 5 + number].transpose(1, 2, 0)).save(tmp_path / "a.png")
        files.append((tmp_path / "a.png").read_bytes())
    corner = T.PerSample(lambda image: image[:4, :4], processes=processes)
    (got,) = epoch(through([files], 3, transform=[T.DecodeImage(), T.Permute(1, 2, 0), corner]))
    assert_same(got, IMAGES[:8, :, :4, :4].transpose(0, 2, 3, 1))


def test_views_samplers_and_a_collate_fn():
    source, step = ArraySource([NUMBERS]), T.PerSample(np.sum)
    (got,) = epoch(load(ConcatDataset([Subset(source, [7, 3]), source]), 8, transform=step))
    assert got.tolist() == [7, 3, *NUMBERS]
    (got,) = epoch(load(Clips(source, 2), 8, transform=step))
    assert got.tolist() == [int(source[n][0] + source[n + 1][0]) for n in range(len(got))]
    batches = load(source, batch_sampler=[[4, 4], [], [1]], transform=step)
    assert [batch.tolist() for (batch,) in batches] == [[4, 4], [], [1]]
    batches = load(source, 4, collate_fn=lambda rows: np.ones((2, len(rows))), transform=step)
    assert joined(batches).tolist() == [4] * 20


def test_a_tuple_key_spans_the_sources_of_a_stack_dataset(tmp_path):
    images = HDF5Source(write(tmp_path / "a.h5", x=IMAGES), "x")
    stack = StackDataset(x=images, n=ArraySource(NUMBERS))
    step = T.PerSample(lambda x, n: (x.ravel()[n], n), processes=1)
    for batch in load(stack, 16, True, transform={("x", "n"): step}):
        assert_same(batch["x"].numpy(), IMAGES.reshape(40, -1)[batch["n"], batch["n"]])


def test_a_buffer_that_the_function_uses_again_is_copied():
    buffer = np.zeros(9, np.int64)

    def filled(number):
        buffer[:] = number
        return buffer[: 2 + (number > 20)]

    steps = [T.PerSample(filled), T.Pad(3)]
    (got,) = epoch(load(ArraySource([NUMBERS]), 8, num_workers=1, transform=steps))
    assert got.tolist() == [[n, n, n * (n > 20)] for n in NUMBERS]


def test_large_samples_cross_to_processes_and_back():
    rows = np.random.default_rng(0).integers(0, 256, (5, 3 << 20), np.uint8)
    step = T.PerSample(lambda row: np.repeat(row, 2), processes=1)
    assert_same(epoch(load(ArraySource([rows]), 3, transform=step))[0], rows.repeat(2, 1))


def draw(_, rng):
    return rng.random(2)


def draw_globally(_):
    return [random.random(), np.random.random(), torch.rand(()).item()]


def draws(function, processes, dataset=None, **options):
    step = T.PerSample(function, processes=processes)
    dataset = dataset or ArraySource([NUMBERS])
    return load(dataset, 6, True, **{"seed": 1, "transform": step, **options})


@pytest.mark.parametrize(("function", "processes"), [(draw, 0), (draw_globally, 1)])
def test_random_numbers_follow_the_seed_the_epoch_and_the_place(function, processes):
    loader = draws(function, processes, num_workers=1)
    first, second = epoch(loader)[0], epoch(loader)[0]
    other = epoch(draws(function, processes, seed=2))[0]
    ranks = [epoch(draws(function, processes, shard=(rank, 2)))[0] for rank in (0, 1)]
    assert len(np.unique([first, second, other])) == 3 * first.size
    assert len(np.unique(ranks)) == first.size
    for same in (
        draws(function, processes, num_workers=3),
        draws(function, 3),
        draws(function, 2, cache="host"),
        draws(function, processes, Plain(NUMBERS)),
    ):
        assert_same(epoch(same)[0], first)
        assert_same(epoch(same)[0], second)
    loader.set_epoch(1)
    batches = iter(loader)
    next(batches), next(batches)
    resumed = draws(function, 2, seed=5)
    resumed.load_state_dict(loader.state_dict())
    assert_same(epoch(resumed)[0], second[12:])


def test_two_functions_draw_apart_and_threads_leave_the_global_generators():
    step = T.PerSample(draw)
    loader = load(ArraySource([NUMBERS, NUMBERS]), 8, transform={0: step, 1: step})
    before = random.getstate(), np.random.get_state()[1].tolist()
    assert len(np.unique(epoch(loader))) == 160
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


def test_albumentations_in_threads_and_processes():
    A, local = require("albumentations"), threading.local()

    def augment(image, mask, rng):
        if not hasattr(local, "pipeline"):
            local.pipeline = A.Compose([A.RandomCrop(8, 8), A.HorizontalFlip(), A.RandomRotate90()])
        local.pipeline.set_random_seed(int(rng.integers(2**32)))
        made = local.pipeline(image=image, mask=mask)
        return made["image"], made["mask"]

    source = ArraySource([IMAGES.transpose(0, 2, 3, 1), IMAGES[:, 0]])
    (images, masks), (again, _) = (
        epoch(load(source, 8, seed=0, transform={(0, 1): T.PerSample(augment, processes=n)}))
        for n in (0, 2)
    )
    assert_same(images[..., 0], masks)
    assert_same(again, images)
    assert images.shape == (40, 8, 8, 3) and (masks != IMAGES[:, 0, :8, :8]).any((1, 2)).sum() > 30


def test_a_process_uses_one_thread_after_its_parent_has_used_many():
    cv2, threadpool_info = require("cv2"), require("threadpoolctl").threadpool_info

    def work(_):
        cv2.resize(np.zeros((900, 900, 3), np.uint8), (1200, 1200))
        np.ones((300, 300)) @ np.ones((300, 300)), torch.ones(1 << 20).exp()
        pools = [pool["num_threads"] for pool in threadpool_info()]
        return max(cv2.getNumThreads(), torch.get_num_threads(), *pools)

    before = work(0)
    loader = load(ArraySource([NUMBERS[:2]]), 2, transform=T.PerSample(work, processes=1))
    assert epoch(loader)[0].tolist() == [1, 1] and work(0) == before


class Refusal(Exception):
    def __init__(self, code, *, why):
        super().__init__(f"{code}: {why}")
        self.code = code


class Locked(KeyError):
    def __init__(self):
        super().__init__(threading.Lock())


def faulty(fault, number):
    return fault() if number == 21 else number


def raising(error):
    def fault():
        raise error()

    return fault


def assert_only_row_21_fails(loader, kind, words):
    found = outcomes(loader)
    error = found.pop(10)
    assert type(error) is kind and words in said(error) and "Row 21 of " in said(error)
    assert [int(n) for (batch,) in found for n in batch] == [*range(20), *range(22, 40)]
    return error


@WHERE
def test_an_exception_keeps_its_type_and_comes_at_its_batch(through, processes):
    function = functools.partial(faulty, raising(lambda: Refusal(7, why="no")))
    loader = through([NUMBERS], 2, transform=T.PerSample(function, processes=processes))
    error = assert_only_row_21_fails(loader, Refusal, "7: no")
    assert error.code == 7 and (not processes or "in faulty" in str(error.__cause__))


@WHERE
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (raising(Locked), Locked, "lock"),
        (lambda: open("/no/such/file"), FileNotFoundError, "/no/such/file"),  # noqa: SIM115
        (lambda: int("x"), ValueError, "invalid literal"),
        (
            lambda: np.zeros(2, np.int64),
            DataError,
            "shape (2,) for it, but torch.int64 of shape ()",
        ),
        (lambda: 0.5, DataError, "torch.float64 of shape () for it, but torch.int64"),
        (lambda: "text", DataError, "returned text for it"),
        (lambda: (1, 2), DataError, "returned 2 value(s), but is applied to 1 field(s)"),
        (lambda: None, DataError, "returned None"),
        (lambda: {"image": 1}, DataError, "a dict with the keys ['image']"),
        (lambda: [[1], [2, 3]], DataError, "makes no array"),
        (lambda: np.ma.masked_equal(1, 1), DataError, "masked"),
    ],
)
def test_a_fault_names_its_row(fault, kind, words, processes):
    step = T.PerSample(functools.partial(faulty, fault), processes=processes)
    assert_only_row_21_fails(load(ArraySource([NUMBERS]), 2, transform=step), kind, words)


@WHERE
@pytest.mark.parametrize(
    ("fault", "kind"),
    [(lambda: 1 / 0, ZeroDivisionError), (lambda: None, DataError), (NUMBERS.copy, DataError)],
    ids=["raised", "no array", "another shape"],
)
def test_a_fault_that_would_not_come_back_is_raised_all_the_same(fault, kind, processes, tmp_path):
    def once():
        try:
            (tmp_path / "failed").touch(exist_ok=False)
        except FileExistsError:
            return np.int64(21)
        return fault()

    step = T.PerSample(functools.partial(faulty, once), processes=processes)
    assert_only_row_21_fails(load(ArraySource([NUMBERS]), 2, transform=step), kind, "")


@WHERE
def test_stop_iteration_does_not_end_the_epoch_in_silence(processes):
    step = T.PerSample(functools.partial(faulty, raising(StopIteration)), processes=processes)
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(load(ArraySource([NUMBERS]), 2, transform=step))


def test_too_few_values_for_a_tuple_key():
    loader = load(ArraySource([IMAGES[:, :2], NUMBERS]), 2, transform={(0, 1): T.PerSample(np.add)})
    with pytest.raises(DataError, match=r"Row 0 .* one ndarray, but is applied to 2 field"):
        list(loader)


def test_only_the_samples_of_one_batch_have_to_agree():
    step = T.PerSample(lambda n: np.full(n // 2 % 3, n, "i2" if n // 2 % 5 else "f4"))
    for number, (batch,) in enumerate(load(ArraySource([NUMBERS]), 2, transform=step)):
        assert batch.tolist() == [[2 * number + n] * (number % 3) for n in (0, 1)]
        assert batch.dtype == (torch.int16 if number % 5 else torch.float32)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda: os._exit(3), "ended with exit code 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9"),
    ],
)
@pytest.mark.parametrize("make", [lambda: ArraySource([NUMBERS]), lambda: Plain(NUMBERS)])
def test_a_process_that_dies_costs_one_batch(make, fault, words):
    step = T.PerSample(functools.partial(faulty, fault), processes=2)
    assert_only_row_21_fails(load(make(), 2, transform=step), RuntimeError, words)


@pytest.mark.parametrize("dataset", [ArraySource([NUMBERS]), Plain(NUMBERS)], ids=["ours", "plain"])
def test_a_function_that_hangs_times_out_and_is_ended_by_close(dataset):
    step, threads = T.PerSample(lambda _: time.sleep(600), processes=2), set(reader_threads())
    loader = load(dataset, 4, transform=step, timeout=0.5, num_workers=1)
    with pytest.raises(RuntimeError, match="timed out"):
        next(iter(loader))
    loader.close()
    assert not children() and not shared_files() and set(reader_threads()) <= threads


def test_processes_last_through_epochs_and_start_again_after_close():
    step = T.PerSample(lambda _: os.getpid(), processes=2)
    loader = load(ArraySource([NUMBERS]), 8, transform=step)
    assert not children()
    first = {*epoch(loader)[0], *epoch(loader)[0]}
    assert first == {child.pid for child in children()} and len(shared_files()) == 2
    loader.close()
    assert not any(map(psutil.pid_exists, map(int, first)))
    assert first.isdisjoint(epoch(loader)[0])


def test_spawned_or_forked_processes_and_the_death_of_their_parent():
    code = """
        import multiprocessing, os, numpy as np
        from dali_adapt import ArraySource, DaliLoader, transforms as T
        def lost(row): return row
        def loader(function, context):
            step = T.PerSample(function, processes=1)
            source = ArraySource([np.arange(4)])
            return DaliLoader(source, 4, transform=step, multiprocessing_context=context)
        multiprocessing.set_forkserver_preload(["dali_adapt.loader"])
        kept = [loader(np.negative, "forkserver"), loader(lost, "fork"), loader(lost, "forkserver")]
        for one in kept:
            try:
                print(next(iter(one))[0].tolist())
            except RuntimeError as error:
                print(str(error).splitlines()[0])  # before Python 3.11, a note follows
        print(*[child.pid for child in multiprocessing.active_children()], flush=True)
        os._exit(0)
    """
    negated, same, error, pids = run_python(code).splitlines()
    assert (negated, same) == ("[0, -1, -2, -3]", "[0, 1, 2, 3]")
    assert "cannot find the function" in error and len(pids.split()) == 3

    def is_running(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert eventually(lambda: not any(map(is_running, pids.split())))


@pytest.mark.parametrize("dataset", [ArraySource([NUMBERS]), Plain(NUMBERS)], ids=["ours", "plain"])
def test_a_function_that_cannot_be_pickled_is_refused_at_once(dataset):
    with pytest.raises(TypeError, match=r"cannot be pickled.*top level"):
        load(
            dataset,
            transform=T.PerSample(lambda n: n, processes=1),
            multiprocessing_context="spawn",
        )
    load(dataset, transform=T.PerSample(np.abs, processes=1), multiprocessing_context="spawn")


@pytest.mark.parametrize(
    ("steps", "kind", "words"),
    [
        (lambda: T.PerSample(3), TypeError, "a function"),
        (lambda: T.PerSample(T.Cast(torch.int8)), TypeError, "without PerSample"),
        (lambda: T.PerSample(abs, processes=-1), ValueError, "at least 0"),
        (lambda: [torch.neg, T.PerSample(abs)], ValueError, "runs on the loop's thread"),
        (lambda: [T.Pad(return_mask=True), T.PerSample(abs)], ValueError, "Put Pad after"),
        (lambda: [T.Permute(0), T.PerSample(abs)], ValueError, "names 1 axes"),
    ],
)
def test_wrong_arguments(steps, kind, words):
    with pytest.raises(kind, match=words):
        load(ArraySource([IMAGES]), 2, transform=steps())


def test_a_field_that_holds_no_samples():
    loader = load(Plain([{"a": 1}] * 4), 2, transform=T.PerSample(abs))
    with pytest.raises(DataError, match="takes arrays, tensors or text"):
        list(loader)


def test_it_is_pickled_and_explained():
    steps = [T.CenterCrop(4), T.PerSample(invert_in_place, processes=2), T.Normalize(0, 2)]
    loader = load(ArraySource([IMAGES]), 8, transform=steps)
    assert_same(epoch(loader)[0], epoch(pickle.loads(pickle.dumps(loader)))[0])
    for one in (loader, load(Plain(IMAGES), 8, transform=steps)):
        assert "invert_in_place, processes=2): sample by sample, in 2 processes" in one.explain()


def test_a_slow_function_gets_its_own_advice():
    loader = load(
        ArraySource([NUMBERS]), 2, transform=T.PerSample(lambda n: time.sleep(0.004) or n)
    )
    epoch(loader)
    assert "PerSample" in loader.stats().advice and "processes=" in loader.stats().advice


def test_compare_gives_the_baseline_the_same_work():
    seen = []
    transform = {(0, 1): T.PerSample(lambda x, n: (n, x[0, 0, 0])), 0: T.Cast(torch.float32)}
    loader = load(
        ArraySource([IMAGES, NUMBERS]), 40, transform=transform, batch_transform=lambda b: b[::-1]
    )
    compare(loader, seconds=0.05, step=seen.append)
    for pixels, numbers in seen:
        assert_same(pixels.numpy(), IMAGES[:, 0, 0, 0])
        assert_same(numbers.numpy(), NUMBERS.astype("f4"))
    assert len(seen) > 4
