"""A mapped file that changes in mid-read. These run in new interpreters, which SIGBUS would end."""

import signal
import subprocess
import sys
import textwrap

import pytest

from ..helpers import ROOT, require, run_python

TRUNCATIONS = """
    import os, random, shutil, sys, threading, time
    import h5py, numpy as np, torch
    from dali_adapt import DaliLoader, DataError, HDF5Source, transforms as T
    from dali_adapt.kernels import library
    from dali_adapt.storage import mapping

    backend, count = sys.argv[1], int(sys.argv[2])
    if backend == "numpy":
        backend, library._Loading.thread = "torch", threading.current_thread()  # never loaded
    else:
        library.wait_for_kernels()
    x = (np.arange(1, 251, dtype="u1")).repeat(100_000).reshape(250, -1)
    with h5py.File("whole.h5", "w") as file:
        file["y"] = x[:, 0]
        file["plain"] = x
        file.create_dataset("tiles", data=x[:, :20_000], chunks=(1, 5000))
        file.create_dataset("gzip", data=x[:, :20_000], chunks=(1, 20_000), compression="gzip")
        file.create_dataset("heap", 250, h5py.vlen_dtype("u1"))[...] = x[:, :20_000]
    faults, replace = [], mapping._guard._mend
    mapping._guard._mend = lambda address: faults.append(1) or replace(address)

    def change(how, size):
        if how == "rewrite":
            with open("a.h5", "wb") as file:
                file.write(bytes(size))
        else:
            os.truncate("a.h5", size)

    chance, errors = random.Random(0), 0
    for number in range(count):
        shutil.copy("whole.h5", "a.h5")
        name = chance.choice(["plain", "plain", "tiles", "gzip", "heap"])
        source = HDF5Source("a.h5", [name, "y"])
        given = chance.choice(["truncate", "rewrite"]), chance.choice([0, 4096, 10**7])
        writer = threading.Timer(chance.random() * 0.02, change, given)
        options = {"transform": T.Normalize(0, 1), "memory_limit": "6MB", "device": "cpu"}
        with DaliLoader(source, 2, True, backend=backend, num_workers=2, **options) as loader:
            writer.start()
            try:
                while True:
                    for values, labels in loader:
                        assert labels.all() and (values.numpy().T == labels.numpy()).all()
            except DataError as error:
                assert "a.h5" in str(error) and "since it was opened" in str(error), error
                errors += 1
        writer.join()
    print(errors, len(faults))
"""


@pytest.mark.parametrize(("way", "count"), [("torch", 200), ("numpy", 60), ("dali", 60)])
def test_each_change_at_a_random_moment_is_a_data_error_and_no_row_is_wrong(tmp_path, way, count):
    if way == "dali":
        require("nvidia.dali")
    errors, _ = map(int, run_python(TRUNCATIONS, way, count, cwd=tmp_path).split())
    assert errors == count


PRELUDE = """
    import faulthandler, os, signal
    import h5py, numpy as np, torch
    from dali_adapt import DataError, HDF5Source
    from dali_adapt.storage import files

    with h5py.File("a.h5", "w") as file:
        file["x"] = np.ones((50, 9000), "u1")
    source = HDF5Source("a.h5", "x")

    def fault_in_a_read():
        mapped = files.LocalFile.map
        files.LocalFile.map = lambda *given: (mapped(*given), os.truncate("a.h5", 0))[0]
        try:
            source[[40, 41]]
        except DataError as error:
            print("refused:", error, flush=True)

    def fault_elsewhere():
        values = np.memmap("other", "u1", "w+", shape=10**5)
        os.truncate("other", 0)
        values.sum()
"""


def ending(folder, *lines):
    code = textwrap.dedent(PRELUDE) + "\n".join(lines)
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{code}"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize("cause", ["fault_elsewhere()", "os.kill(os.getpid(), signal.SIGBUS)"])
@pytest.mark.parametrize("traces", [False, True])
def test_any_other_bus_error_still_ends_the_process(tmp_path, cause, traces):
    done = ending(
        tmp_path, "faulthandler.enable()" * traces, "fault_in_a_read()", cause, "print(1)"
    )
    assert done.returncode == -signal.SIGBUS
    assert done.stdout.startswith("refused") and "has shrunk" in done.stdout.splitlines()[-1]
    assert done.stderr.count("Fatal Python error: Bus error") == traces


def test_a_handler_of_the_users_still_gets_its_signal(tmp_path):
    own = "signal.signal(signal.SIGBUS, lambda *_: print('mine'))"
    done = ending(
        tmp_path, own, "source[0]", "signal.raise_signal(signal.SIGBUS)", "fault_in_a_read()"
    )
    assert done.returncode == 0 and done.stdout.startswith("mine\nrefused")


def test_a_fault_counts_even_if_the_file_looks_unchanged_afterwards(tmp_path):
    done = ending(tmp_path, "files.Stamp._change = lambda *_: None", "fault_in_a_read()")
    assert done.returncode == 0 and "cut short or unreadable" in done.stdout


def test_a_worker_of_a_data_loader_survives_too(tmp_path):
    loader = (
        "torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: fault_in_a_read())"
    )
    done = ending(tmp_path, f"list({loader})")
    assert done.returncode == 0 and done.stdout.startswith("refused")
