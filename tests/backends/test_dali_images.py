"""What DALI is given to run, on a GPU too, and a user's own graph."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from dali_adapt import ArraySource, HDF5Source
from dali_adapt import transforms as T

from ..helpers import epoch, joined, load, require, write
from ..internals import gpu_operators
from ..transforms.images.pictures import Listed, encoded, noise

X = noise(12, 3, 20, 24)
DECODE, NORMALIZE = "decode", T.Normalize([1, 2, 3], [4, 5, 6])
FLIP = T.RandomHorizontalFlip()
GRAPHS = {
    "Image": [DECODE],
    "ImageSlice": [DECODE, T.CenterCrop(8)],
    "ImageSlice Resize CropMirrorNormalize": [DECODE, T.RandomResizedCrop(8), FLIP, NORMALIZE],
    "Image Resize CropMirrorNormalize": [DECODE, T.Resize(9), T.CenterCrop(8), NORMALIZE],
    "CropMirrorNormalize": [T.RandomCrop(8), FLIP, NORMALIZE, T.Permute(1, 2, 0)],
    "Slice CropMirrorNormalize": [T.RandomCrop(20, padding=4), FLIP, NORMALIZE],
    "Slice Resize": [T.RandomResizedCrop(8)],
    "Resize": [T.Resize((5, 6))],
    "Flip Flip": [FLIP, T.RandomVerticalFlip()],
}


@pytest.fixture
def fn():
    require("PIL")
    return require("nvidia.dali.fn")


@pytest.mark.parametrize("operators", GRAPHS)
def test_one_fused_gpu_graph_does_all_the_work(fn, operators, monkeypatch, card):
    from dataclasses import replace

    from dali_adapt.backends.dali import dense, executor, images

    specs, build = set(), images.build_image_graph
    monkeypatch.setattr(images, "build_image_graph", lambda s, d: specs.add(s) or build(s, d))
    monkeypatch.setattr(executor, "check_serves", lambda _: None)
    monkeypatch.setattr(dense, "build_graph", None)
    monkeypatch.setattr(images, "gpu_decodes_regions", lambda: True)
    steps = [T.DecodeImage() if step is DECODE else step for step in GRAPHS[operators]]
    files = Listed(x=[encoded(x, "JPEG") for x in X])
    list(
        load(
            files if DECODE in GRAPHS[operators] else ArraySource(X),
            5,
            transform=steps,
            backend="dali",
            device="cuda",
        )
    )
    (spec,) = specs
    found = gpu_operators(build(spec, None).pipeline)
    assert [name.split("__")[-1] for name in found] == operators.split()
    whole = replace(spec, decodes_regions=False)
    assert not any("ImageSlice" in name for name in gpu_operators(build(whole, None).pipeline))


@pytest.mark.parametrize("fed_from", ["bytes", "cpu", "gpu"])
def test_a_users_gpu_graph_serializes(fn, fed_from):
    from dali_adapt.backends.dali.custom import CustomSpec, build_custom_graph

    def graph(node):
        return fn.flip(fn.decoders.image(node, device="mixed") if fed_from == "bytes" else node)

    spec = CustomSpec(T.Dali(graph), ("uint8", 3), fed_from, 8, on_gpu=True)
    assert gpu_operators(build_custom_graph(spec, None).pipeline)[-1] == "Flip"


@pytest.mark.parametrize("cache", [None, "device"])
@pytest.mark.parametrize("dataset", [ArraySource(X), list(X)], ids=["source", "ordinary"])
def test_a_users_graph_gets_a_row_as_a_sample(fn, dataset, cache, on_device):
    graph = T.Dali(lambda image: fn.reductions.max(image, axes=[0]) + 1)
    steps = [T.CenterCrop(18), T.Cast(torch.int32), graph, T.RandomVerticalFlip(1), torch.neg]
    loader = load(dataset, 5, transform=steps, backend="auto", cache=cache)
    assert_array_equal(joined(loader), -(X[:, :, 18:0:-1, 3:21].max(axis=1).astype("i4") + 1))


def test_it_takes_bytes_and_scalars_and_may_give_differing_sizes(fn):
    images = [noise(3, 8, 10), noise(3, 12, 8)]
    decode = T.Dali(lambda file: fn.decoders.image(file))
    steps = {0: [decode, T.Permute(2, 0, 1), T.CenterCrop(8)], 1: T.Dali(lambda n: n * 2)}
    source = Listed(x=list(map(encoded, images)), y=[3, 4])
    x, y = epoch(load(source, 2, transform=steps, backend="dali"))
    assert_array_equal(x, [images[0][:, :, 1:9], images[1][:, 2:10]])
    assert y.tolist() == [6, 8]


def test_its_random_operators_follow_the_seed_and_are_shared_in_a_tuple(fn):
    jitter = T.Dali(lambda x: x + fn.random.uniform(range=(0, 1)))
    source = ArraySource([np.zeros(24, "f4")] * 3)

    def loader(seed, threads):
        steps = {(0, 1): jitter, 2: jitter}
        return load(source, 4, transform=steps, backend="dali", seed=seed, num_workers=threads)

    first = loader(1, 1)
    a, b, c = epoch(first)
    assert_array_equal([a, b, c], epoch(loader(1, 3)))
    assert_array_equal(a, b)
    assert len({*a, *c, *epoch(first)[0], *epoch(loader(2, 1))[0]}) == 96


def test_a_graph_that_cannot_run_is_refused_with_its_cause(fn):
    def run(steps, backend="dali"):
        return list(load(ArraySource(X), 4, transform=steps, backend=backend))

    with pytest.raises(ValueError, match="only on the DALI backend"):
        run(T.Dali(fn.flip), "torch")
    with pytest.raises(ValueError, match="before any callable"):
        run([torch.clone, T.Dali(fn.flip)])
    with pytest.raises(TypeError, match="one DALI node"):
        run(T.Dali(lambda x: (x, x)))
    with pytest.raises(ValueError, match="Leave seed= out"):
        run(T.Dali(lambda x: x + fn.random.uniform(seed=1)))


def test_an_operators_error_takes_only_its_batch(fn):
    rows = [np.arange(n) for n in (5, 5, 2, 5, 5, 5)]
    batches = iter(load(Listed(x=rows), 2, transform=T.Dali(lambda x: x[4]), backend="dali"))
    assert next(batches).tolist() == [4, 4]
    with pytest.raises(RuntimeError, match="out of range"):
        next(batches)
    assert next(batches).tolist() == [4, 4]


def test_it_gets_the_bytes_of_a_string_as_stored_and_may_call_python(fn, tmp_path):
    file = encoded(X[0], "JPEG")
    source = HDF5Source(write(tmp_path / "a.h5", x=np.array([file])), "x")
    step = T.Dali(lambda node: fn.python_function(node, function=np.copy))
    assert joined(load(source, transform=step, backend="dali")).tobytes() == file
    with pytest.raises(ValueError, match="from the node that it gets"):
        list(load(source, transform=T.Dali(lambda _: fn.zeros(shape=[1])), backend="dali"))
