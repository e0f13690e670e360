"""That DALI really does the work, and what can be checked of its GPU graphs without a driver."""

import numpy as np
import pytest
import torch

from dali_adapt import ArraySource
from dali_adapt import transforms as T
from dali_adapt.rows.dense import DenseRows
from dali_adapt.rows.dtypes import RowType

from ..helpers import load, require
from ..internals import gpu_operators

SHAPE = (3, 32, 40)
PROGRAMS = {
    "upload": (torch.uint8, []),
    "scalars": (torch.uint8, [T.Normalize(1, 2)]),
    "channels": (torch.float32, [T.Normalize([1, 2, 3], [4, 5, 6])]),
    "half": (torch.float16, [T.Normalize(1, 2)]),
    "wide": (torch.int64, [T.Normalize([1, 2, 3], 2)]),
    "permuted": (torch.uint8, [T.Permute(1, 2, 0), T.Normalize([1, 2, 3], 2, axis=-1)]),
}


@pytest.fixture
def dali():
    return require("nvidia.dali")


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_gpu_graph_serializes_and_its_operators_run_on_a_gpu(dali, name, shuffles):
    from dali_adapt.backends.dali.dense import GraphSpec, build_graph

    dtype, steps = PROGRAMS[name]
    spec = GraphSpec(
        RowType.of(torch.empty(1, *SHAPE, dtype=dtype)), tuple(steps), shuffles, on_gpu=True
    )
    assert shuffles == ("SequenceRearrange" in gpu_operators(build_graph(spec, None).pipeline))


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_graph_shuffles_and_transforms_in_cpu_mode(dali, name):
    from dali_adapt.backends.dali.executor import DaliExecutor

    dtype, steps = PROGRAMS[name]
    slab, rows = (torch.rand(6, *SHAPE) * 99).to(dtype), np.array([5, 0, 3, 3])
    got = DaliExecutor(torch.device("cpu"), np.empty).run_dense(
        DenseRows(slab.numpy(), rows), steps
    )
    expected = slab[rows]
    for step in steps:
        expected = step(expected)
    torch.testing.assert_close(torch.from_numpy(got.base), expected, rtol=1e-5, atol=1e-5)


def test_a_loader_builds_its_pipeline_once_and_runs_every_slab_through_it(dali, monkeypatch):
    ran = []
    run = dali.Pipeline.run

    def spy(pipeline, **inputs):
        ran.append(pipeline)
        return run(pipeline, **inputs)

    monkeypatch.setattr(dali.Pipeline, "run", spy)
    source = ArraySource(np.ones((20, 4)))
    with load(source, 4, num_workers=1, transform=T.Normalize(0, 2), backend="dali") as loader:
        assert all((batch == 0.5).all() for _ in range(5) for batch in loader)
    assert len(ran) >= 5 and len(set(ran)) == 1


@pytest.mark.parametrize("dtype", [">f4", "c8", "?", "u2", "f2"])
def test_types_that_dali_would_misread_arrive_intact(dali, dtype):
    x = (np.random.default_rng(0).random((6, 64, 64)) * 3 // 1).astype(dtype)
    loader = load(ArraySource(x), 6, sampler=[4, 1], transform=T.Permute(1, 0), backend="dali")
    np.testing.assert_array_equal(next(iter(loader)), x[[4, 1]].swapaxes(1, 2))
