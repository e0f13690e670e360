import contextlib
import importlib
import os
import subprocess
import sys
import textwrap
import threading
import time
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from dali_adapt import DaliLoader, Source

ROOT = Path(__file__).parent.parent
CORPUS = ROOT.parent / "shared" / "corpus"


def unavailable(reason):
    """Skip on a developer's machine; in CI nothing may be missing."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        unavailable(f"{module} is not installed")


def corpus_files(kind):
    return sorted((CORPUS / kind).glob("*"))


def load(dataset, *args, **options):
    """A loader on the CPU, whatever the machine has."""
    return DaliLoader(dataset, *args, **{"device": "cpu", "backend": "torch", **options})


def joined(batches):
    """One field's batches as an array, or a list for text."""
    batches = list(batches)
    if batches and isinstance(batches[0], list):
        return [item for batch in batches for item in batch]
    return torch.cat(batches).cpu().numpy()


def epoch(loader):
    """Every field of one epoch, joined."""
    return [joined(field) for field in zip(*loader, strict=True)]


def ids(batches):
    return [row for batch in batches for row in batch.tolist()]


def assert_same(got, expected):
    expected = np.asarray(expected)
    assert got.dtype == expected.dtype.newbyteorder("=")
    assert got.shape == expected.shape
    np.testing.assert_array_equal(got, expected)


def write(path, mode="w", *, options=None, file_options=None, **datasets):
    with h5py.File(path, mode, **(file_options or {})) as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **(options or {}))
    return path


def reader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("dali_adapt")]


@contextlib.contextmanager
def traced_memory(loader):
    """Yields a function that gives the peak so far, and closes the loader.

    In Python 3.11, tracemalloc.stop() crashes a thread that allocates without the GIL.
    """
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        loader.close()
        tracemalloc.stop()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return holds


def run_python(code, *arguments, cwd=None, **environment):
    """Run code in a new interpreter, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=200,
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout


class Numbers(Source):
    """Row i holds i. It records what is read, and calls ``hook`` with the rows first."""

    def __init__(self, length, hook=None):
        super().__init__("n")
        self.length, self.hook, self.reads = length, hook, []

    def __len__(self):
        return self.length

    def read(self, rows, names):
        if self.hook:
            self.hook(rows)
        self.reads.append(rows.tolist())
        return {"n": rows}

    @property
    def rows_read(self):
        return sum(map(len, self.reads))
