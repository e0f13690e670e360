"""The CUDA paths: for real where there is a GPU, and the backend's buffers on the stand-in."""

import numpy as np
import pytest
import torch

from dali_adapt import DaliLoader
from dali_adapt import transforms as T
from dali_adapt.backends import cuda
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


def cuda_backend():
    return cuda.CudaBackend(torch.device("cuda", 0), Placement(False, True), 1 << 30)


@pytest.mark.parametrize("planted", [False, True])
def test_no_pinned_buffer_is_reused_before_its_copy_has_ended(card, monkeypatch, planted):
    if planted:
        monkeypatch.setattr(cuda.CudaBackend, "_hold", lambda *_: None)
    backend, most_buffers = cuda_backend(), 0
    for first in range(20):
        with backend.working():
            for start in (first, first + 8):
                backend.batches(DenseRows(X, Y[start : start + 8], borrowed=True), [8])
        most_buffers = max(most_buffers, len(card.pinned))
    assert set(card.faults) == ({"pinned memory changed during its copy"} if planted else set())
    assert most_buffers <= 2
    card.faults.clear()


@pytest.mark.parametrize("dtype", ["u2", "f4", ">f8", "?"])
@pytest.mark.parametrize("width", [3, 4096])
def test_staging_and_the_device_shuffle_give_the_planned_order(card, dtype, width):
    backend = cuda_backend()
    x = (np.random.default_rng(0).random((9, width)) * 3 // 1).astype(dtype)
    rows = np.array([7, 2, 7, 0, 5])
    with backend.working():
        normalized = backend.apply(DenseRows(x, rows, borrowed=True), [T.Normalize(1, 2)])
        batches = backend.batches(normalized, [3, 2])
    assert [batch.untyped_storage().nbytes() for batch in batches] == [12 * width, 8 * width]
    got = torch.cat(backend.hand_over(batches)).cpu()
    np.testing.assert_array_equal(got, (x[rows].astype("f4") - 1) / 2)
