"""The examples and the benchmarks run as they are written."""

import json
import re
import subprocess
import sys

import pytest

from .helpers import ROOT, require, run_python

EXAMPLES = {
    "scans": 256,
    "features": 1024,
    "cells": 1500,
    "videos": 2000,
    "robot_episodes": 2000,
    "genomics": 3000,
    "reber": 1500,
    "photos": 256,
    "segmentation": 128,
    "weather": 240,
    "volumes": 32,
}
ON_SEVERAL_RANKS = (
    "distributed",
    "object_storage",
    "with_accelerate",
    "with_hf_trainer",
)  # see frameworks/

RUN_SCRIPT = """
    import os, runpy, sys
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_every_example_is_listed():
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == {
        *EXAMPLES,
        *ON_SEVERAL_RANKS,
        "own_pipeline",  # see loader/test_external_source.py
        "common",
    }


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_trains_and_reports_its_speed(name):
    script = ROOT / "examples" / f"{name}.py"
    printed = run_python(RUN_SCRIPT, script, "--rows", EXAMPLES[name], "--seconds", 0.01)
    losses = list(map(float, re.findall(r"epoch \d+: loss (\S+)", printed)))
    assert losses[-1] < 0.9 * losses[0]
    assert re.search(r"DataLoader.* rows/s\n +DaliLoader.* rows/s", printed)
    assert re.search(r"With the model\n(.*rows/s.*\n){3} +batches already in memory", printed)


def test_the_genomics_example_on_postgresql(cluster):
    options = ("--rows", 2000, "--seconds", 0.01, "--url", cluster.url)
    printed = run_python(RUN_SCRIPT, ROOT / "examples/genomics.py", *options)
    assert re.search(r"Rare class: 1?\d% of the rows, [45]\d% of an epoch", printed)


def test_the_benchmark_checks_and_reports_every_contender(tmp_path):
    require("nvidia.dali")
    code = """
        from benchmarks import __main__ as command, datasets, hdf5
        tiny = datasets.Data("tiny", 64, (3, 8, 8), "uint8")
        command.WORKLOADS["tiny"] = hdf5.HDF5Workload("tiny", tiny, 8, 1)
        command.main()
    """
    folders = ("--data", tmp_path, "--out", tmp_path)
    printed = run_python(code, "tiny", "--seconds", 0.01, "--rounds", 1, *folders)
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    names = {"Recipe", "Tuned", "Plain DALI", "Limit", "DaliLoader, dali", "DaliLoader, torch"}
    assert names < {line["contender"] for line in results}
    assert all(f"| {name}" in printed for name in names)


def test_the_benchmark_runs_as_a_command(tmp_path):
    options = ["--seconds", "0.01", "--rounds", "1", "--data", tmp_path, "--out", tmp_path]
    command = [sys.executable, "-m", "benchmarks", "reber", "--only", "torch", *options]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    assert "| reber | DaliLoader, torch |" in (tmp_path / "results.md").read_text("utf-8")
