"""The CUDA paths: for real where there is a GPU, and their logic on the CPU everywhere."""

import contextlib
import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dali_adapt import DaliLoader
from dali_adapt import transforms as T
from dali_adapt.backends import cuda as torch_cuda
from dali_adapt.backends.placement import Placement
from dali_adapt.cli.doctor_checks import CHECKS, Setting
from dali_adapt.rows.dense import DenseRows

from ..contract.cases import SOURCES, X, Y, make_source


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


@pytest.mark.gpu
@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("check", CHECKS)
def test_the_doctors_check_passes_on_every_gpu(check, backend, busy):
    for gpu in range(torch.cuda.device_count()):
        setting = Setting(backend, f"cuda:{gpu}", busy)
        if reason := setting.why_not(check):
            pytest.skip(reason)
        CHECKS[check](setting)


class LateStream:
    """Stands in for CUDA over host memory. An upload happens only when its event is waited for,
    and from whatever its pinned buffer then holds."""

    def __init__(self):
        self.pending = threading.local()
        self.uploads = 0

    def upload(self, staged):
        address, size = staged.base.ctypes.data, staged.base.nbytes
        rows = slice(None) if staged.indices is None else staged.indices
        dtype, shape = staged.base.dtype, staged.base.shape  # but no reference, as with a DMA
        out = np.zeros_like(staged.base[rows])

        def copy():
            out[...] = np.frombuffer(ctypes.string_at(address, size), dtype).reshape(shape)[rows]

        self.pending.__dict__.setdefault("copies", []).append(copy)
        self.uploads += 1
        return torch.from_numpy(out)

    def event(self, blocking):
        recorded = []

        def synchronize():
            time.sleep(0.003)  # in which other threads lease and fill whatever is free
            for copy in recorded:
                copy()

        def record(stream):
            recorded.extend(self.pending.__dict__.pop("copies", []))

        return SimpleNamespace(record=record, synchronize=synchronize)


@pytest.fixture
def late(monkeypatch):
    stream, never_unmapped = LateStream(), []

    def pinned(device, size):
        never_unmapped.append(np.empty(size, np.uint8))
        return never_unmapped[-1]

    monkeypatch.setattr(torch.cuda, "Event", stream.event)
    for name in ("Stream", "stream", "device"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    monkeypatch.setattr(torch_cuda, "_pinned", pinned)
    stream.buffers = never_unmapped
    return stream


def test_no_pinned_buffer_is_reused_before_its_late_copy_has_ended(late, monkeypatch):
    monkeypatch.setattr(torch_cuda.CudaBackend, "_upload", lambda _, staged: late.upload(staged))
    backend = torch_cuda.CudaBackend(torch.device("cpu"), Placement(False, True), 1 << 30)

    def batch(number):
        rows = np.random.default_rng(number).choice(len(X), 8)
        with backend.working():
            return rows, backend.batches(DenseRows(X, rows, borrowed=True), [8])[0]

    with ThreadPoolExecutor(4) as threads:
        for rows, got in threads.map(batch, range(200)):
            np.testing.assert_array_equal(got, X[rows])
    assert late.uploads == 200 and len(late.buffers) < 40


@pytest.mark.parametrize("dtype", ["u2", "f4", ">f8", "?"])
@pytest.mark.parametrize("width", [3, 4096])
def test_staging_and_the_device_shuffle_give_the_planned_order(late, dtype, width):
    backend = torch_cuda.CudaBackend(torch.device("cpu"), Placement(False, True), 1 << 30)
    x = (np.random.default_rng(0).random((9, width)) * 3 // 1).astype(dtype)
    rows = np.array([7, 2, 7, 0, 5])
    with backend.working():
        normalized = backend.apply(DenseRows(x, rows, borrowed=True), [T.Normalize(1, 2)])
        batches = backend.batches(normalized, [3, 2])
    assert [batch.untyped_storage().nbytes() for batch in batches] == [12 * width, 8 * width]
    np.testing.assert_array_equal(torch.cat(batches), (x[rows].astype("f4") - 1) / 2)
