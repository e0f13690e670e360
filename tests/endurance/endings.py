"""Ctrl-C, SIGTERM and the interpreter's exit, at random moments of a training loop.

Each loop is a forked child that has imported everything and run nothing, and that leaves through
the whole of Python's shutdown. None may hang, crash, print anything or leave a file or a process.
"""

import argparse
import contextlib
import itertools
import os
import random
import shutil
import signal
import sqlite3
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import nvidia.dali  # noqa: F401
import psutil

from dali_adapt import HDF5Source, SQLSource
from dali_adapt import transforms as T

from ..helpers import load, write
from ..transforms.images.pictures import encoded, in_hdf5, noise

# Python ends by the signal if the interrupt has passed through an exec(), as some imports have.
STATUS = {"Ctrl-C": (0, -signal.SIGINT), "SIGTERM": (-signal.SIGTERM,), "exit": (0,)}
KINDS = ("mapped", "gzip", "disk cache", "sqlite", "images", "workers")
LATEST_MOMENT, PATIENCE = 0.5, 30


def make_data(folder):
    x = noise(2000, 8192)
    write(folder / "mapped.h5", x=x)
    write(folder / "gzip.h5", options={"compression": "gzip", "chunks": (4, 8192)}, x=x)
    in_hdf5(folder / "images.h5", [encoded(noise(3, 99, 99), "JPEG")] * 200)._reader().release()
    with contextlib.closing(sqlite3.connect(folder / "a.db")) as database, database:
        database.execute("CREATE TABLE t (x REAL)")
        database.executemany("INSERT INTO t VALUES (?)", zip(range(20_000)))


def loader_of(kind, folder, backend):
    steps, options = [T.Normalize(1, 2)], {"memory_limit": "8MB"}
    if kind == "sqlite":
        dataset = SQLSource(folder / "a.db", "t", "x")
    elif kind == "images":
        dataset = HDF5Source(folder / "images.h5", "image")
        steps = [T.DecodeImage(), T.RandomResizedCrop(64), *steps]
    elif kind == "workers":
        dataset, options = (
            list(np.ones((500, 99), "f4")),
            {"num_workers": 1, "persistent_workers": True},
        )
    else:
        dataset = HDF5Source(folder / ("mapped.h5" if kind == "mapped" else "gzip.h5"), "x")
        options = {"cache": "disk"} if kind == "disk cache" else options
    return load(dataset, 32, True, transform=steps, backend=backend, **options)


def train(kind, folder, backend, ready, leave_after):
    """Returns what a script would leave in its globals: a loader in the middle of an epoch."""
    with contextlib.suppress(KeyboardInterrupt):
        os.write(ready, b".")
        deadline = time.monotonic() + leave_after
        loader = loader_of(kind, folder, backend)
        while True:
            for batch in (batches := iter(loader)):
                if time.monotonic() > deadline:
                    return loader, batches, batch


def verdict(pid, ending, moment, ready, log):
    os.read(ready, 1)
    time.sleep(moment)
    child = psutil.Process(pid)
    family = child.children()
    if ending != "exit":
        os.kill(pid, signal.SIGINT if ending == "Ctrl-C" else signal.SIGTERM)
    try:
        status = child.wait(PATIENCE)
    except psutil.TimeoutExpired:
        child.kill()
        child.wait()
        return f"it hung, having printed {log.read_text()!r}"
    if status not in STATUS[ending]:
        return f"its status is {status}, and it printed {log.read_text()!r}"
    if printed := log.read_text():
        return f"it printed {printed!r}"
    orphans.extend(family)
    return None


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=100, help="for each ending and backend")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    chance, faults, orphans = random.Random(arguments.seed), 0, []
    root = Path(tempfile.mkdtemp())
    make_data(root)
    trials = list(itertools.product(range(arguments.times), STATUS, ("dali", "torch")))
    for number, (_, ending, backend) in enumerate(trials):
        kind, moment = chance.choice(KINDS), chance.uniform(0, LATEST_MOMENT)
        scratch, log = root / f"scratch{number}", root / f"log{number}"
        scratch.mkdir()
        waiting, ready = os.pipe()
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            tempfile.tempdir = str(scratch)
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
            kept = train(kind, root, backend, ready, moment if ending == "exit" else PATIENCE * 2)
            sys.exit()
        os.close(ready)
        if fault := verdict(pid, ending, moment, waiting, log):
            faults += 1
            print(f"{ending} after {moment:.3f} s of {kind} on {backend}: {fault}", flush=True)
        os.close(waiting)
    deadline = time.monotonic() + PATIENCE
    while any(map(is_running, orphans)) and time.monotonic() < deadline:
        time.sleep(0.2)
    for orphan in filter(is_running, orphans):
        faults += 1
        print(f"the worker {orphan.pid} has outlived its loop")
        orphan.kill()
    for left in root.glob("scratch*/*"):  # looked for last, since an orphaned worker takes a while
        faults += 1
        print(f"{left.name} is left from {trials[int(left.parent.name[7:])]}")
    shutil.rmtree(root)
    print(f"{len(trials)} endings, {faults} fault(s)")
    sys.exit(faults > 0)
