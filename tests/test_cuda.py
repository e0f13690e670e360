"""The CUDA paths: for real where there is a GPU, and their logic on the CPU everywhere."""

import contextlib

import numpy as np
import pytest
import torch

from dali_adapt import DaliLoader
from dali_adapt import transforms as T
from dali_adapt.backends import torch_cuda
from dali_adapt.rows import Picked

from .cases import SOURCES, X, Y, make_source


@pytest.mark.gpu
@pytest.mark.parametrize("name", SOURCES)
def test_batches_are_right_while_the_callers_stream_is_busy(name, backend, request):
    source = make_source(name, request)
    loader = DaliLoader(source, 4, True, transform=T.Normalize(1, 2), backend=backend)
    ballast, copies = torch.rand(2048, 2048, device="cuda"), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(5):
            for x, y in loader:
                assert x.is_cuda and y.is_cuda and x.is_contiguous()
                ballast.mm(ballast)
                copies.append((x.clone(), y.clone()))
    torch.cuda.synchronize()
    x, y = (torch.cat(field).cpu().numpy() for field in zip(*copies, strict=True))
    np.testing.assert_array_equal(np.sort(y), Y.repeat(5))
    np.testing.assert_allclose(x, (X[y] - 1) / 2, rtol=1e-5, atol=1e-5)


@pytest.fixture
def pretended(monkeypatch):
    """The CUDA backend over host memory, and the addresses that are free when it waits."""
    free_while_waiting = []

    class Event:
        def __init__(self, blocking):
            self.recorded = False

        def record(self, stream):
            self.recorded = True

        def synchronize(self):
            assert self.recorded
            free_while_waiting.append(len(backend._pool._idle))

    monkeypatch.setattr(torch.cuda, "Event", Event)
    for name in ("Stream", "stream", "device"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    monkeypatch.setattr(torch_cuda, "_pinned", lambda device, size: np.empty(size, np.uint8))
    backend = torch_cuda.CudaBackend(torch.device("cpu"), 1 << 30)
    return backend, free_while_waiting


@pytest.mark.parametrize("dtype", ["u2", "f4", ">f8", "?"])
@pytest.mark.parametrize("width", [3, 4096])
def test_staging_and_the_device_shuffle_give_the_planned_order(pretended, dtype, width):
    backend, free_while_waiting = pretended
    x = (np.random.default_rng(0).random((9, width)) * 3 // 1).astype(dtype)
    rows = np.array([7, 2, 7, 0, 5])
    batches = backend.batches(Picked(x, rows, borrowed=True), [T.Normalize(1, 2)], [3, 2])
    assert [batch.untyped_storage().nbytes() for batch in batches] == [12 * width, 8 * width]
    np.testing.assert_array_equal(torch.cat(batches), (x[rows].astype("f4") - 1) / 2)
    assert free_while_waiting == [0] and len(backend._pool._idle) == 1
