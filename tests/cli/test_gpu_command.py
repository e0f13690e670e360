"""``python -m benchmarks.gpu``, on the CPU."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time

import psutil
import pytest
import torch

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import model, summary, training
from benchmarks.gpu.parts import Records
from benchmarks.hdf5 import HDF5Workload
from benchmarks.measure import pretended_step

from ..helpers import ROOT, eventually, require, run_python


def run(out, *arguments, **variables):
    environment = {**os.environ, "PYTHONPATH": "", **variables}
    words = [sys.executable, "-m", "benchmarks.gpu", "--out", out, *arguments]
    done = subprocess.run(words, cwd=ROOT, env=environment, capture_output=True, text=True)
    document = json.loads(out.read_text())
    return done, document, {part["name"]: part for part in document["parts"]}


def statuses(parts):
    return {name: part["status"] for name, part in parts.items()}


def test_it_runs_through_on_the_cpu(tmp_path):
    require("nvidia.dali")
    require("PIL")
    chosen = ["doctor", "tests", "pixels", "jpeg"]
    done, document, parts = run(tmp_path / "out", *chosen, "--device", "cpu", "--seconds", "0.01")
    assert done.returncode == 0, done.stdout + done.stderr
    assert statuses(parts) == {**dict.fromkeys(["setup", *chosen], "passed"), "tests": "skipped"}
    assert parts["doctor"]["counts"]["passed"] > 40
    assert re.search(r"SKIPPED in tests \(\d{3}\): needs a CUDA device", done.stdout)
    assert "No GPU was used" in done.stdout and document["machine"]["kernels"] == "loaded"
    contenders = ["DataLoader", "DaliLoader, torch", "DaliLoader, dali", "The model alone"]
    assert [(line["workload"], line["contender"]) for line in document["results"]] == [
        (workload, name) for workload in ("pixels", "jpeg") for name in contenders
    ]
    for line in document["results"]:
        assert line["rows_per_second"] > 0 and 0 <= line["idle_share"] < 1
        assert line["peak_bytes"] is None  # never made up
        assert re.search(rf"\| {line['workload']} +\| {line['contender']}", done.stdout)
    trials = [record for record in parts["pixels"]["records"] if record["kind"] == "trial"]
    best = max(trials, key=lambda trial: trial["rows_per_second"])
    assert len(trials) > 1 and document["results"][0]["variant"] == best["variant"]


def test_on_a_gpu_the_contract_is_among_its_tests():
    code = """
        import pytest, torch
        torch.cuda.is_available = lambda: True
        pytest.main(["-qm", "gpu", "--co", "-pno:cacheprovider", "tests/contract/test_on_gpu.py"])
    """
    listed = run_python(code, cwd=ROOT)
    assert "test_resuming_at_every_step_gives_the_same_remainder[hdf5]" in listed
    assert "test_a_batch_is_the_callers[sqlite-raw]" in listed and "descriptors" not in listed


def test_it_fails_where_a_gpu_is_asked_for_and_cuda_does_not_work(tmp_path):
    done, _, parts = run(tmp_path / "gpu.json", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "FAILED in setup: CUDA works" in done.stdout
    assert statuses(parts) == {**dict.fromkeys(command.SHARES, "skipped"), "setup": "failed"}


@pytest.fixture
def run_tests(tmp_path, monkeypatch):
    """Runs the part "tests" in a checkout that has the given test files."""
    shutil.copytree(ROOT / "benchmarks/gpu", tmp_path / "benchmarks/gpu")
    (tmp_path / "benchmarks/__init__.py").touch()
    (tmp_path / "tests").mkdir()
    monkeypatch.setattr(command, "_ROOT", tmp_path)

    def run_part(seconds=200, **files):
        for name, code in files.items():
            (tmp_path / "tests" / f"{name}.py").write_text(code.replace("GPU", "mark.gpu"))
        return command.run_part("tests", argparse.Namespace(device="cpu", seconds=1), seconds)

    return run_part


def test_failures_and_skips_are_told_apart_and_other_files_are_not_imported(run_tests):
    code = (
        "import pytest\npytestmark = pytest.GPU\n"
        "def test_right(): pass\n"
        "def test_wrong(): assert 1 == 2\n"
        "def test_absent(): pytest.skip('no psycopg')\n"
    )
    part = run_tests(test_a=code, test_b="import a_library_that_is_missing")
    assert part["status"] == "failed" and part["counts"] == {"passed": 1, "failed": 1, "skipped": 1}
    printed = summary.text(summary.document("cuda", [part]))
    assert "SKIPPED in tests (1): no psycopg" in printed and "test_wrong: assert 1 == 2" in printed


def test_a_crash_fails_its_part_and_keeps_what_came_before(run_tests):
    code = "import os, pytest\npytestmark = pytest.GPU\ndef test_a(): pass\n"
    part = run_tests(test_a=code + "def test_b(): os._exit(3)")
    assert part["counts"] == {"passed": 1, "failed": 1, "skipped": 0}
    assert "exit code 3" in part["records"][-1]["detail"]


def test_the_deadline_stops_a_part_with_its_workers(run_tests, tmp_path, monkeypatch):
    code = (
        "import os, pathlib, pytest, time\n@pytest.GPU\ndef test_hangs():\n"
        "    if worker := os.fork(): pathlib.Path('worker').write_text(str(worker))\n"
        "    time.sleep(600)\n"
    )
    worker, wait = tmp_path / "worker", subprocess.Popen.wait

    def once_it_hangs(process, timeout=None):
        assert eventually(lambda: worker.exists() and worker.read_text(), 100)
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", once_it_hangs)
    part = run_tests(0.01, test_a=code)
    assert part["status"] == "failed" and "deadline" in part["records"][-1]["detail"]
    assert "in test_hangs" in part["log"]

    def has_ended():
        try:
            return psutil.Process(int(worker.read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert eventually(has_ended)


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def raced(name, folder):
    training.race(name, "cpu", 0.001, folder, Records(path := folder / "records"))
    return summary.part(name, list(map(json.loads, path.read_text().splitlines())), None, 0, "")


def test_a_loader_that_gives_wrong_rows_fails_and_gets_no_figure(tmp_path, monkeypatch, one_thread):
    ours = HDF5Workload.ours
    monkeypatch.setattr(training, "_SIZES", {"pixels": (8, 4, 4)})
    monkeypatch.setattr(training, "is_installed", lambda _: False)

    def mislabelled(workload, backend, device):
        loaders.append(backend)
        loader = ours(workload, backend, device)
        return loader if len(loaders) != 2 else [(x, rows.flip(0)) for x, rows in loader]

    loaders = []  # the first makes the batch for the model alone
    monkeypatch.setattr(HDF5Workload, "ours", mislabelled)
    document = summary.document("cpu", [raced("pixels", tmp_path)])
    assert [line["contender"] for line in document["results"]] == ["DataLoader", "The model alone"]
    assert "FAILED in pixels: DaliLoader, torch: AssertionError" in summary.text(document)
    assert "SKIPPED in pixels (1): DALI is not installed" in summary.text(document)


@pytest.mark.parametrize(("name", "status"), [("augment", "passed"), ("jpeg", "skipped")])
def test_a_workload_without_dali_and_pillow(name, status, tmp_path, monkeypatch, one_thread):
    monkeypatch.setattr(training, "is_installed", lambda _: False)
    monkeypatch.setitem(sys.modules, "PIL", None)
    part = raced(name, tmp_path)
    assert part["status"] == status and part["counts"]["skipped"] == 1


def test_idle_time_is_the_time_between_steps(monkeypatch):
    trained, now = model.Training(8, 4, "cpu"), [0.0]

    def takes(seconds):
        now[0] += seconds
        return [None, range(10)]

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(trained, "step", lambda _: takes(3))
    assert trained.timed(iter(lambda: takes(1), None), 10) == pytest.approx((2.5, 0.25))


def test_the_pretended_step_multiplies_matrices_on_a_device(monkeypatch):
    products, multiply = [], torch.Tensor.__matmul__
    monkeypatch.setattr("benchmarks.measure._MATRIX_SIDE", 4)
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda *f: products.append(0) or multiply(*f))
    monkeypatch.setattr(time, "perf_counter", lambda: len(products) / 1000)
    step = pretended_step(0.005, "cpu:0")
    products.clear()
    step()
    assert len(products) == 5
