"""The doctor's checks on the stand-in for CUDA, and proof that the stand-in can fail."""

import numpy as np
import pytest
import torch

from dali_adapt import ArraySource, DaliLoader
from dali_adapt import transforms as T
from dali_adapt.backends import cuda
from dali_adapt.cli.doctor_checks import CHECKS, Setting
from dali_adapt.transforms import geometry

from ..helpers import require, unavailable


@pytest.mark.parametrize(
    ("check", "backend"),
    [
        (check, backend)
        for check in CHECKS
        for backend in ("torch", "dali")
        if backend == "dali" or not check.startswith("Dali")
    ],
    indirect=["backend"],
)
def test_the_doctors_check_passes(check, backend, card):
    setting = Setting(backend, "cuda:0")
    if reason := setting.why_not(check):
        unavailable(reason)
    CHECKS[check](setting)
    assert card.peak > 0 or check == "rows with no values"
    assert not card.waits_that_stall_training()


def train():
    source = ArraySource(np.ones((8, 3, 4, 4), "u1"))
    with DaliLoader(source, 4, transform=T.RandomHorizontalFlip(), backend="torch") as loader:
        return sum(batch.sum() for batch in loader)


def test_the_control_is_clean(card):
    assert train().item() == 8 * 48
    assert not card.faults and not card.waits_that_stall_training()


@pytest.mark.parametrize(
    ("owner", "name", "planted", "fault"),
    [
        (cuda.CudaBackend, "hand_over", lambda _, values: values, "without record_stream"),
        (cuda, "wait_for_stream", lambda: None, "before it was ready"),
    ],
)
def test_a_broken_rule_of_streams_is_noticed(card, monkeypatch, owner, name, planted, fault):
    monkeypatch.setattr(owner, name, planted)
    train()
    assert card.faults and all(fault in found for found in card.faults)
    card.faults.clear()


@pytest.mark.parametrize("fault", ["holds the GIL", "was not awaited"])
def test_a_wrong_use_of_dalis_output_is_noticed(card, monkeypatch, fault):
    pipelines = require("dali_adapt.backends.dali.pipelines")
    if fault == "was not awaited":
        monkeypatch.setattr(pipelines, "wait_for_stream", lambda: None)
    else:
        twin = require("tests.stand_in.dali").TwinPipeline
        run = twin.run
        monkeypatch.setattr(twin, "run", lambda self, _, **inputs: run(self, **inputs))
    source = ArraySource(np.ones((4, 3), "u1"))
    with DaliLoader(source, 4, transform=T.Normalize(0, 1), backend="dali") as loader:
        list(loader)
    assert card.faults and all(fault in found for found in card.faults)
    card.faults.clear()


@pytest.mark.parametrize(
    ("name", "planted", "refusal"),
    [
        ("_beside", lambda _, parameters: torch.from_numpy(parameters), "on the same device"),
        ("_on_host", lambda _: True, "can't convert cuda:0"),
    ],
)
def test_a_mix_of_devices_is_refused(card, monkeypatch, name, planted, refusal):
    monkeypatch.setattr(geometry, name, planted)
    with pytest.raises((RuntimeError, TypeError), match=refusal):
        train()


def test_a_wait_for_the_whole_device_or_the_loops_stream_is_noticed(card, monkeypatch):
    monkeypatch.setattr(cuda, "wait_for_stream", torch.cuda.synchronize)
    hand_over = cuda.CudaBackend.hand_over
    monkeypatch.setattr(
        cuda.CudaBackend, "hand_over", lambda *given: [x.cpu() for x in hand_over(*given)]
    )
    train()
    found = {(wait.by_loop, wait.stream) for wait in card.waits_that_stall_training()}
    assert found == {(False, "all"), (True, "loop")}


def test_bytes_count_for_as_long_as_a_view_lives(card):
    view = torch.zeros(1000, device="cuda")[:1]
    (view + 1).sum()
    assert (card.live, card.peak) == (4000, 4008)
    del view
    assert card.live == 0
