"""The terminal. Whatever a name holds, it is printed as text; and Ctrl-C or SIGTERM ends the
command at once, leaving neither files nor workers."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from rich.console import Console

from ..runtime.formatting import printable, table_lines
from ..runtime.process import Owner

_LONGEST_FOLDER_FOR_SOCKETS = 60
_PIPED_WIDTH = 10_000


def console() -> Console:
    """Piped output has no colour, whatever the environment says, and its lines are not folded."""
    plain = partial(Console, markup=False, emoji=False, highlight=False)
    if sys.stdout.isatty():
        return plain()
    return plain(force_terminal=False, color_system=None, width=_PIPED_WIDTH)


def one_line(message: str) -> str:
    return printable(" ".join(line.strip() for line in message.strip().split("\n")))


def print_table(out: Console, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for line in table_lines(out, header, rows, "left"):
        out.print(line, soft_wrap=True)


_scratch_folders: list[str] = []


def stop_at_once_on_signals() -> None:
    """An exception would wait for reads under way, and can crash torch while it is imported."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, partial(_stop, Owner()))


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


def _stop(owner: Owner, number: int, _: object) -> None:
    if not owner.is_here:  # a worker, which its parent is about to end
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
        os.write(sys.stderr.fileno(), b"\n")
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
