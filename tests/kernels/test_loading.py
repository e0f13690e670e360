"""Each test has new interpreters. Where they need not compile, a stand-in copies the real file."""

import json
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from dali_adapt.kernels import library

from ..helpers import ROOT, run_python

PRELUDE = """
    import os, sys, warnings
    import numpy as np
    from dali_adapt import ArraySource, DaliLoader, transforms as T
    from dali_adapt.kernels import library

    loader = DaliLoader(ArraySource(np.arange(8, dtype="u1")), 4, transform=T.Normalize(0, 2),
                        backend="torch", device="cpu")

    def check_an_epoch():
        assert np.concatenate(list(loader)).tolist() == [n / 2 for n in range(8)]
"""


@pytest.fixture
def compiler(tmp_path):
    """Code that puts a shell script in the place of the compiler's Python."""
    (tmp_path / "real.bin").write_bytes(
        library.cache_folder().joinpath(library._file_name()).read_bytes()
    )

    def code(script='cp real.bin "$4"'):
        (path := tmp_path / "python").write_text(f"#!/bin/sh\ncd {tmp_path}\n{script}\n")
        path.chmod(0o755)
        return f"{PRELUDE}\n    sys.executable = {str(path)!r}\n"

    return code


def test_many_ranks_compile_once_from_a_read_only_install_and_never_import_numba(tmp_path):
    install = shutil.copytree(
        ROOT / "dali_adapt", tmp_path / "dali_adapt", ignore=shutil.ignore_patterns("__pycache__")
    )
    before = sorted(install.rglob("*"))
    code = """
    check_an_epoch()
    assert library.wait_for_kernels() and "numba" not in sys.modules
    check_an_epoch()
    print(os.stat(library.cache_folder() / library._file_name()).st_ino)
    """
    command = [sys.executable, "-B", "-c", textwrap.dedent(PRELUDE + code)]
    environment = {
        **os.environ,
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "NUMBA_DISABLE_JIT": "1",
        "PYTHONSAFEPATH": "1",
        "PYTHONPATH": str(tmp_path),
    }
    options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE}
    ranks = [subprocess.Popen(command, **options) for _ in range(3)]
    assert len({int(rank.communicate(timeout=250)[0]) for rank in ranks}) == 1
    assert sorted(path.suffix for path in tmp_path.glob("cache/*/*")) == [".bin", ".lock"]
    assert sorted(install.rglob("*")) == before


def test_batches_forks_and_exit_do_not_wait_for_the_compiler(tmp_path, compiler):
    code = """
    check_an_epoch()
    while not os.path.exists("started"):
        check_an_epoch()
    assert library.compiled() is None
    if not os.fork():
        check_an_epoch()
        os._exit(0)
    assert os.wait()[1] == 0
    """
    script = "touch started; while [ ! -e ended ]; do sleep 0.1; done"
    try:
        run_python(compiler(script) + code, cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path))
    finally:
        (tmp_path / "ended").touch()


def test_a_child_that_is_forked_at_any_stage_gets_kernels_of_its_own():
    code = """
    import time
    check_an_epoch()
    for _ in range(8):
        if not (child := os.fork()):
            check_an_epoch()
            os._exit(0 if library.wait_for_kernels() else 1)
        time.sleep(0.03)
    assert [os.wait()[1] for _ in range(8)] == [0] * 8
    """
    run_python(PRELUDE + code)


def test_without_kernels_numpy_serves_with_one_warning(tmp_path, compiler):
    code = """
    import json
    assert library.wait_for_kernels() is None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_an_epoch(), check_an_epoch()
    print(json.dumps([[str(one.message) for one in caught], loader.explain()]))
    """
    broken = compiler("echo 'ImportError: no numba here'; exit 1")
    (warning,), explained = json.loads(run_python(broken + code, XDG_CACHE_HOME=str(tmp_path)))
    assert "no numba here" in warning and "NumPy does their work" in warning
    assert "Kernels: NumPy does their work" in explained


@pytest.mark.parametrize("trouble", ["a damaged file", "no folder to write to"])
def test_a_cache_in_trouble_is_no_obstacle(tmp_path, compiler, trouble):
    if trouble == "a damaged file":
        (tmp_path / "dali_adapt").mkdir()
        cut = (tmp_path / "real.bin").read_bytes()[:-1000]
        (tmp_path / "dali_adapt" / library._file_name()).write_bytes(cut)
    else:
        (tmp_path / "dali_adapt").touch()
    code = "    assert library.wait_for_kernels()\n    check_an_epoch()"
    run_python(compiler() + code, XDG_CACHE_HOME=str(tmp_path))


def test_a_fork_does_not_wait_for_good_on_a_loading_thread_that_is_stuck():
    code = """
    import threading
    stuck = threading.Event()
    library._file_name = lambda: stuck.set() or threading.Event().wait()
    library._MOST_WAIT_SECONDS = 0.1
    check_an_epoch()
    stuck.wait()
    if not os.fork():
        check_an_epoch()
        os._exit(0 if library.wait_for_kernels() is None else 1)
    assert os.wait()[1] == 0
    """
    run_python(PRELUDE + code)
