import contextlib
import os
import re
import signal
import time
from types import SimpleNamespace

import pytest
import torch

from dali_adapt import DaliLoader
from dali_adapt import transforms as T
from dali_adapt.cli import doctor, doctor_gpu
from dali_adapt.cli.doctor_checks import CHECKS, Setting
from dali_adapt.transforms import geometry

from ..helpers import require
from .command import run


def test_it_gives_the_facts_and_checks_every_transform_on_both_backends():
    dali = require("nvidia.dali")
    done = run("doctor", "--device", "cpu", FORCE_COLOR="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "\x1b" not in done.stdout and dali.__version__ in done.stdout
    assert re.search(rf"torch +{re.escape(torch.__version__.split('+')[0])}", done.stdout)
    for backend, lacks in (("torch", {"Dali"}), ("dali", set())):
        section = done.stdout.split(f"{backend} backend on cpu\n")[1].split("\n\n")[0]
        passed = re.findall(r"\w+", " ".join(re.findall(r"ok +(.*)", section)))
        assert set(T.__all__).difference(passed) == lacks


def test_wrong_values_fail_their_checks_and_no_others(monkeypatch, capsys):
    bilinear = geometry._bilinear
    monkeypatch.setattr(geometry, "_bilinear", lambda *given: bilinear(*given).roll(1, -1))
    monkeypatch.setattr(doctor, "settings", lambda _: [Setting("torch", "cpu")])
    assert doctor.examine("cpu") == 3
    failed = re.findall(r"FAILED +(.*): AssertionError: values are off", capsys.readouterr().out)
    assert failed == ["Resize", "RandomResizedCrop", "DecodeImage, of PNG"]


@pytest.mark.parametrize(
    ("driver", "builds", "advice"),
    [
        (None, [12], "CPU mode"),
        (11, [12], "too old"),
        (12, [], "install dali-adapt[dali]"),
        (14, [], "install dali-adapt[dali-cu13]"),
        (12, [13], "too new for the driver: uninstall it, and install dali-adapt[dali]"),
        (13, [12], "matches"),
        (13, [12, 13], "two builds"),
    ],
)
def test_it_names_the_dali_build_that_matches(driver, builds, advice):
    assert advice in doctor.dali_advice(driver, builds)


@pytest.mark.filterwarnings("ignore::dali_adapt.LoaderWarning")
def test_a_fallback_from_dalis_decoder_is_no_pass(monkeypatch, capsys):
    def broken(*_):
        raise RuntimeError("nvImageCodec failure")

    require("nvidia.dali")
    monkeypatch.setattr("dali_adapt.backends.dali.images.run", broken)
    monkeypatch.setattr(doctor, "settings", lambda _: [Setting("dali", "cpu")])
    monkeypatch.setattr(doctor, "CHECKS", {"JPEG": CHECKS["DecodeImage, of JPEG"]})
    assert doctor.examine("cpu") == 1 and "nvImageCodec failure" in capsys.readouterr().out


def test_a_random_graph_that_repeats_its_draws_fails(monkeypatch):
    require("nvidia.dali")
    monkeypatch.setattr("dali_adapt.backends.dali.probes.add_a_random_fraction", lambda x: x + 0.5)
    with pytest.raises(AssertionError, match="share their draws"):
        CHECKS["Dali, with a random operator"](Setting("dali", "cpu"))


@pytest.fixture
def broken_cuda(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("CUDA unknown error")

    monkeypatch.setattr(torch, "ones", refuse)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(doctor, "CHECKS", {})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("built_for", "visible", "cure"),
    [
        (None, None, "a CPU build. Install one for CUDA 12"),
        ("13.0", None, "too new for the driver"),
        ("12.8", "7", "CUDA_VISIBLE_DEVICES='7' names no GPU"),
        ("12.8", None, "nvidia-smi"),
    ],
)
def test_a_driver_without_working_cuda_fails(
    built_for, visible, cure, broken_cuda, monkeypatch, capsys
):
    monkeypatch.setattr(doctor, "_driver_cuda", lambda: (12, 4))
    monkeypatch.setattr(torch.version, "cuda", built_for)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert doctor.examine() == 1
    assert re.search(f"FAILED .*{cure}.*--device cpu.*CUDA unknown error", capsys.readouterr().out)
    assert doctor.examine("cpu") == 0 and "No GPU was checked" in capsys.readouterr().out


def test_no_driver_fails_only_if_a_gpu_is_asked_for(broken_cuda, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_driver_cuda", lambda: None)
    assert doctor.examine() == 0
    assert doctor.examine("cuda") == 1 and "No NVIDIA driver" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cufft", "npp", "advice"),
    [
        (-1, -1, "cuFFT and NPP NOT FOUND.*pip install nvidia-cufft-cu12 nvidia-npp-cu12$"),
        (11400, -1, "NPP NOT FOUND.*pip install nvidia-npp-cu12$"),
        (11400, 12400, "cuFFT and NPP load"),
    ],
)
def test_it_names_the_libraries_that_dali_lacks(cufft, npp, advice, monkeypatch):
    backend = require("nvidia.dali.backend")
    monkeypatch.setattr(backend, "GetCufftVersion", lambda: cufft)
    monkeypatch.setattr(backend, "GetNppVersion", lambda: npp)
    monkeypatch.setattr(doctor, "_driver_cuda", lambda: (12, 4))
    monkeypatch.setattr(doctor, "_version", {"nvidia-dali-cuda120": "2.4.0"}.get)
    assert re.match(advice, dict(doctor.facts())["DALI's libraries"])


def test_the_checks_that_need_a_gpu_run_on_the_first_one_for_each_backend(monkeypatch):
    require("nvidia.dali")
    ran = []
    monkeypatch.setattr(doctor, "_gpu_count", lambda: 2)
    monkeypatch.setattr(doctor, "cuda_problem", lambda: None)
    monkeypatch.setattr(doctor, "CHECKS", {})
    monkeypatch.setattr(doctor_gpu, "why_not", lambda _: None)
    monkeypatch.setattr(doctor_gpu, "in_own_process", lambda *given: ran.append(given))
    assert {outcome.status for outcome in doctor.outcomes("cuda")} == {"passed"}
    assert ran == [
        (check, Setting(backend, "cuda:0"))
        for backend in ("torch", "dali")
        for check in doctor_gpu.GPU_CHECKS.values()
    ]


def misbehaves(setting):
    if setting.backend == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if setting.backend == "hangs":
        time.sleep(600)
    if setting.backend == "raises":
        raise ValueError("wrong rows")


@pytest.mark.parametrize(
    ("how", "problem"),
    [
        ("passes", None),
        ("raises", "ValueError: wrong rows"),
        ("dies", "died, with exit code -9"),
        ("hangs", "did not end"),
    ],
)
def test_a_check_in_its_own_process_is_reported_however_it_ends(how, problem, monkeypatch):
    if how == "hangs":
        monkeypatch.setattr(doctor_gpu, "_MOST_SECONDS", 0.1)
    expected = pytest.raises((RuntimeError, TimeoutError), match=problem or "-")
    with expected if problem else contextlib.nullcontext():
        doctor_gpu.in_own_process(misbehaves, Setting(how, "cpu"))


@pytest.fixture
def graphs(monkeypatch):
    """Graphs over host memory: a replay runs the captured model again, into the same result."""
    state = SimpleNamespace(open=None, modes=[], replays=True)
    model = doctor_gpu._ReadDuringCaptures.doubled

    def recorded(source, x):
        result = model(source, x)
        if state.open:
            state.open.replay = lambda: state.replays and result.copy_(x * 2)
        return result

    @contextlib.contextmanager
    def capture(graph, capture_error_mode="global"):
        state.open = graph
        state.modes.append(capture_error_mode)
        yield
        state.open = None

    monkeypatch.setattr(doctor_gpu._ReadDuringCaptures, "doubled", recorded)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", SimpleNamespace)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(state.open))
    return state


def test_graphs_are_captured_while_the_loader_reads(graphs):
    doctor_gpu._cuda_graph(Setting("torch", "cpu"))
    assert graphs.modes == ["global", *["thread_local"] * 6]
    graphs.replays = False
    with pytest.raises(AssertionError, match="wrong values"):
        doctor_gpu._cuda_graph(Setting("torch", "cpu"))


def test_a_compiled_model_that_captures_nothing_is_no_pass(monkeypatch):
    compile = torch.compile  # its tracing is real, but Inductor would need a C++ compiler here
    monkeypatch.setattr(torch, "compile", lambda f, mode, **k: compile(f, backend="eager", **k))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(doctor_gpu, "_MOST_READ_DELAY", 0)
    with pytest.raises(AssertionError, match="read nothing during 0 captures"):
        doctor_gpu._compiled(Setting("torch", "cpu"))


@pytest.mark.parametrize(
    ("backend", "peak", "left", "pool", "problem"),
    [
        ("torch", 256, 0, 999, None),
        ("torch", 300, 0, 0, "holds 300 MiB at its peak"),
        ("torch", 200, 40, 0, r"holds 40 MiB after close\(\)"),
        ("dali", 200, 0, 500, "outside torch"),
    ],
)
def test_device_memory_is_held_against_its_limit(backend, peak, left, pool, problem, monkeypatch):
    """The figures are in MiB, and show once the full-sized loader has been iterated."""
    if backend == "dali":
        require("nvidia.dali")
    used, iterate = [], DaliLoader.__iter__

    def iterated(loader):
        used[:] = [1 << 20] * (loader.batch_size > 2)
        return iterate(loader)

    monkeypatch.setattr(DaliLoader, "__iter__", iterated)
    for name, answer in {
        "memory_allocated": lambda _: 5000 + left * sum(used),
        "max_memory_allocated": lambda _: 5000 + peak * sum(used),
        "memory_reserved": lambda _: 1 << 30,
        "mem_get_info": lambda _: ((8 << 30) - pool * sum(used), 16 << 30),
        "reset_peak_memory_stats": lambda _: None,
        "synchronize": lambda _: None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(doctor_gpu, "_IMAGE", (3, 8, 8))
    monkeypatch.setattr(doctor_gpu, "_BATCHES", 2)
    with pytest.raises(AssertionError, match=problem) if problem else contextlib.nullcontext():
        doctor_gpu._device_memory(Setting(backend, "cpu"))
