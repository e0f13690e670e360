"""Who waits for the GPU and how often, and what is built, counted on the stand-in."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from dali_adapt import ArraySource, DaliLoader, DataError, LoaderWarning
from dali_adapt import transforms as T
from dali_adapt.engines.assemble import Assembler

from ..helpers import epoch, load, require
from ..transforms.images.pictures import Listed, encoded, noise

ROWS = 32
NORMALIZE, FLIP = T.Normalize([1, 2, 3], [4, 5, 6]), T.RandomHorizontalFlip()
CLIPS = [np.arange(3 + row % 5, dtype=np.float32) for row in range(128)]


def photos(count=ROWS):
    require("PIL")
    return [encoded(noise(3, 20, 24), "JPEG")] * count


def segmentation():
    steps = {(0, 1): [T.RandomResizedCrop(16, masks=1), FLIP], 0: NORMALIZE}
    return ArraySource([noise(ROWS, 3, 20, 24), noise(ROWS, 20, 24)]), steps


CASES = {
    "images and masks": segmentation,
    "files": lambda: (ArraySource([photos()]), [T.DecodeImage(), T.RandomCrop(9), FLIP, NORMALIZE]),
    "text": lambda: (
        ArraySource([["abc" * (n % 7) for n in range(ROWS)]]),
        [T.CodePoints(), T.Pad()],
    ),
    "classes": lambda: (ArraySource(np.arange(ROWS) % 3), [T.Labels([2, 1, 0]), T.OneHot(3)]),
    "fractions": lambda: (ArraySource(np.zeros((ROWS, 600), "f4")), T.Normalize(0.5, 0.5)),
}


@pytest.mark.parametrize("cache", [None, "device"])
@pytest.mark.parametrize("name", CASES)
def test_the_loop_never_waits_and_a_slab_no_more_for_a_larger_batch(
    card, backend, name, cache, monkeypatch, record_property
):
    upload, waits = Assembler._upload, []

    def counted(*given):
        before = len(card.waits)
        done = upload(*given)
        waits.append(len(card.waits) - before)
        return done

    def waits_for_a_slab(batch_size):
        source, steps = CASES[name]()
        options = {"backend": backend, "cache": cache, "device_memory_limit": 1, "num_workers": 1}
        with DaliLoader(source, batch_size, True, transform=steps, **options) as loader:
            list(loader)  # which fills the cache, and uploads the statistics
            with loader._paused():
                assert not card.waits_that_stall_training()
                waits.clear(), card.waits.clear()
            list(loader), list(loader)
        assert not card.waits_that_stall_training() and not any(w.by_loop for w in card.waits)
        assert len(card.waits) == sum(waits)
        return max(waits)

    monkeypatch.setattr(Assembler, "_upload", counted)
    small, large = waits_for_a_slab(4), waits_for_a_slab(32)
    record_property("waits", (small, large))
    assert 1 <= small == large <= 3


def test_masks_are_resized_by_the_batch(card, backend):
    def operations(batch_size):
        source, step = ArraySource(noise(batch_size, 20, 24)), T.RandomResizedCrop(9, masks=0)
        options = {"sampler": range(batch_size), "transform": step, "seed": 0}
        card.counts.clear()
        (got,) = DaliLoader(source, batch_size, backend=backend, **options)
        counts = card.counts["operations"], card.counts["uploads"]
        assert got.cpu().equal(next(iter(load(source, batch_size, **options))))
        return counts

    assert operations(4) == operations(64)


def test_samples_that_differ_on_the_device_are_padded_there(card):
    require("nvidia.dali")
    steps = [T.Dali(lambda clip: clip * 2.0), T.Pad(value=-1, return_lengths=True)]
    with DaliLoader(Listed(x=CLIPS), 64, transform=steps) as loader:
        batches = list(loader)
    assert not card.counts["bytes downloaded"] and not card.waits_that_stall_training()
    for start, ((padded, lengths),) in zip((0, 64), map(fields_of, batches), strict=True):
        clips = [torch.tensor(clip * 2) for clip in CLIPS[start : start + 64]]
        assert padded.is_cuda and padded.cpu().equal(pad_sequence(clips, True, -1))
        assert lengths.is_cpu and lengths.tolist() == list(map(len, clips))


def fields_of(batch):
    return batch if type(batch) is list else [batch]


@pytest.mark.parametrize("dtype", [torch.uint16, torch.bfloat16, torch.bool, torch.complex64])
def test_pad_gives_on_the_device_what_it_gives_on_the_host(card, dtype):
    rows = [(torch.rand(length, 2, 3) * 2).to(dtype) for length in (2, 0, 5, 1)]
    there = [row.to("cuda") for row in rows]
    assert T.Pad(6, value=1)(there).cpu().equal(T.Pad(6, value=1)(rows))
    with pytest.raises(DataError, match="differ only along their first axis"):
        T.Pad()([there[0], there[2][:, :1]])


def test_steps_after_a_callable_do_not_wait_for_the_loops_stream(card):
    x, made = noise(32, 3, 20, 24), torch.empty(8, 3, 20, 24, dtype=torch.uint8)
    later = [T.RandomResizedCrop(9, masks=0), T.RandomCrop(7), FLIP, T.Pad(4)]
    numbers = iter(range(99))
    steps = {0: [torch.clone, *later], 1: lambda _: made.fill_(next(numbers))}
    with DaliLoader(ArraySource([x, x]), 8, transform=steps, backend="torch") as loader:
        batches = list(loader)
    assert not card.waits_that_stall_training()
    assert [filled.unique().tolist() for _, filled in batches] == [[0], [1], [2], [3]]


def test_a_dataset_in_this_process_costs_one_wait_a_batch_and_for_the_side_stream(card):
    samples = [{"a": torch.ones(3), "b": torch.ones(2, 2), "c": 1}] * 20
    assert len(list(DaliLoader(samples, 4, backend="torch"))) == 5
    assert [wait.stream for wait in card.waits] == ["side"] * 5


@pytest.mark.parametrize("padding", ["collate_fn", "T.Pad", "none is needed"])
def test_a_dynamically_padded_dataset_builds_no_pipeline(card, padding):
    require("nvidia.dali")
    samples = [torch.ones(600 + row * (padding != "none is needed")) for row in range(80)]
    options = {
        "collate_fn": {"collate_fn": lambda rows: pad_sequence(rows, True)},
        "T.Pad": {"transform": T.Pad()},
    }.get(padding, {})
    with DaliLoader(samples, 2, **options) as loader:
        assert loader.backend == "dali"
        card.counts.clear()  # of the probe that chose the backend
        assert sum(batch.sum().item() for batch in loader) == sum(map(len, samples))
    assert card.counts["uploads"] == 40 and card.counts["pipelines built"] == 0


def test_statistics_that_need_64_bits_are_left_to_torch(card):
    require("nvidia.dali")
    source = ArraySource([np.ones((4, 3), "i8"), np.ones((4, 3), "u1")])
    text = DaliLoader(source, transform={(0, 1): T.Normalize(0, 2)}).explain()
    assert [line.split()[-1] for line in text.splitlines() if "Normalize" in line] == [
        "torch",
        "DALI",
    ]


def test_all_loaders_share_one_stream(card):
    for _ in range(3):
        list(DaliLoader(ArraySource(np.arange(8)), 4, cache="device"))
    assert sum(stream.is_side for stream in card.streams) == 1


def test_a_decoder_that_cannot_be_built_falls_back_once(card, monkeypatch):
    images, attempts = require("dali_adapt.backends.dali.images"), []

    def broken(*_):
        attempts.append(1)
        raise RuntimeError("libnvjpeg.so.12: cannot open shared object file")

    monkeypatch.setattr(images, "build_image_graph", broken)
    source, steps = ArraySource([photos(24)]), [T.DecodeImage(), T.CenterCrop(9)]
    with pytest.warns(LoaderWarning, match="cannot be built, so Pillow.*libnvjpeg") as warned:
        got = epoch(DaliLoader(source, 2, transform=steps, num_workers=3))
    np.testing.assert_array_equal(got, epoch(load(source, 2, transform=steps)))
    assert len(warned) == len(attempts) == 1


def test_a_decoder_that_keeps_failing_is_given_up(card, monkeypatch):
    attempts = []

    def broken(*_):
        attempts.append(1)
        raise RuntimeError("nvImageCodec failure")

    monkeypatch.setattr(require("dali_adapt.backends.dali.images"), "run", broken)
    with pytest.warns(LoaderWarning) as warned:
        loader = DaliLoader(ArraySource([photos(24)]), 2, transform=T.DecodeImage(), num_workers=1)
        assert len(list(loader)) == 12
    assert len(attempts) == 3 and "keeps failing" in str(warned[-1].message)


def test_the_ranks_of_a_machine_share_its_cores_for_decoding(monkeypatch):
    pipelines = require("dali_adapt.backends.dali.pipelines")
    monkeypatch.setattr(pipelines, "usable_cores", lambda: 16)
    for ranks, threads in ((1, 8), (4, 2), (32, 1)):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        assert pipelines.decoder_threads() == threads


def test_a_rank_that_has_not_chosen_its_gpu_is_warned(card, monkeypatch):
    def run(**options):
        return list(DaliLoader([1, 2], backend="torch", **options))

    monkeypatch.setenv("LOCAL_RANK", "1")
    run()  # each rank sees a GPU of its own
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.warns(LoaderWarning, match=r"LOCAL_RANK=1.*set_device\(1\)"):
        run()
    run(device="cuda:0")


def test_no_stream_that_the_program_makes_is_the_loaders(card):
    with DaliLoader(ArraySource(np.arange(8)), 4, backend="torch") as loader:
        next(iter(loader))
        assert not any(torch.cuda.Stream().is_side for _ in range(100))
