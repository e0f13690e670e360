"""The parts of the command. Each runs in a process of its own, and writes lines of JSON."""

from __future__ import annotations

import faulthandler
import importlib.util
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any


class Records:
    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, **record: Any) -> None:
        with self._path.open("a") as file:
            print(json.dumps(record), file=file)

    def check(self, name: str, status: str, detail: str = "") -> None:
        self.add(kind="check", name=name, status=status, detail=detail)

    def failure(self, name: str, error: Exception) -> None:
        traceback.print_exception(error)
        self.check(name, "failed", f"{type(error).__name__}: {error}")


def setup(device: str, records: Records) -> None:
    """It compiles the kernels, too."""
    from dali_adapt.cli.doctor import cuda_problem, facts

    for name, value in facts():
        records.add(kind="fact", name=name, value=value)
    importlib.import_module("benchmarks.gpu.training")  # so that a missing dependency shows at once
    records.check("dali_adapt can be imported", "passed")
    if device == "cuda":
        problem = cuda_problem()
        records.check("CUDA works", "failed" if problem else "passed", problem or "")


def doctor(device: str, records: Records) -> None:
    from dali_adapt.backends.dali import dali_is_installed
    from dali_adapt.cli.doctor import outcomes

    if not dali_is_installed():
        records.check("the dali backend", "skipped", "DALI is not installed")
    if device == "cpu":
        records.check("graph capture and device memory", "skipped", "needs a CUDA device")
    for section, name, status, detail in outcomes(device):
        records.check(f"{section}: {name}", status, detail)


class _Recorder:
    """A pytest plugin."""

    def __init__(self, records: Records) -> None:
        self._records = records

    def pytest_configure(self, config: Any) -> None:
        config.addinivalue_line("markers", "timeout: here the part's deadline stands in for it")

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._note(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._note(report)

    def _note(self, report: Any) -> None:
        skip = report.longrepr[2] if isinstance(report.longrepr, tuple) else None
        detail = skip.removeprefix("Skipped: ") if skip else report.longreprtext
        self._records.check(report.nodeid, report.outcome, detail)


def tests(records: Records) -> None:
    if missing := [name for name in ("pytest", "hypothesis") if not importlib.util.find_spec(name)]:
        records.check("every gpu test", "skipped", f"the tests need {' and '.join(missing)}")
        return
    import pytest

    # The other files are not imported, so the libraries that only they need may be missing.
    every_file = sorted(Path("tests").rglob("test_*.py"))
    files = [str(path) for path in every_file if "pytest.mark.gpu" in path.read_text("utf-8")]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-m", "gpu", "-v", "--tb=short", "--continue-on-collection-errors"]
    code = pytest.main([*options, "-p", "no:cacheprovider", *files], [_Recorder(records)])
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        records.check("pytest", "failed", f"it ended with {code!r}; see the log")


def main(name: str, device: str, seconds: str, path: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    faulthandler.enable()
    faulthandler.register(signal.SIGINT, os.dup(2), chain=True)  # every thread, at the deadline
    records = Records(Path(path))
    try:
        if name == "setup":
            setup(device, records)
        elif name == "doctor":
            doctor(device, records)
        elif name == "tests":
            tests(records)
        else:
            from .training import race

            race(name, device, float(seconds), Path(path).parent, records)
    except Exception as error:
        records.failure(name, error)


if __name__ == "__main__":
    main(*sys.argv[1:])
