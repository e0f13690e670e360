"""Ctrl-C and SIGTERM end the command at once, and leave neither files nor workers."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

_LONGEST_FOLDER_FOR_SOCKETS = 60
_SHOW_CURSOR = b"\x1b[?25h\n"

_scratch_folders: list[str] = []


def stop_at_once_on_signals() -> None:
    """An exception would wait for reads under way, and can crash torch while it is imported."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, partial(_stop, os.getpid()))


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="dali-adapt-") as folder:
        _scratch_folders.append(folder)
        usual = tempfile.tempdir
        if len(folder) < _LONGEST_FOLDER_FOR_SOCKETS:
            tempfile.tempdir = folder  # so that what workers make goes with it
        try:
            yield Path(folder)
        finally:
            tempfile.tempdir = usual


def _stop(owner: int, number: int, _: object) -> None:
    if os.getpid() != owner:  # a worker, which its parent is about to end
        if number == signal.SIGINT:
            return
        os._exit(0)
    if hasattr(signal, "SIGCHLD"):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise
    for worker in multiprocessing.active_children():
        worker.kill()
    for folder in _scratch_folders:
        shutil.rmtree(folder, ignore_errors=True)
    if sys.stderr.isatty():
        os.write(sys.stderr.fileno(), _SHOW_CURSOR)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
