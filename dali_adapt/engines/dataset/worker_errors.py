"""Telling apart what comes out of torch's workers, and explaining the common faults of forking."""

from __future__ import annotations

import contextlib
import io
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from ...runtime.torch_private import show_to_worker
from ..exceptions import add_note, rebuilt_exception
from .streams import StreamBatches

_CUDA = re.compile(r"re-initialize CUDA in forked|CUDA error: initialization error")
_SHARED_HANDLE = re.compile(
    r"h5py[/\\]|sqlite3\.|psycopg|pymysql|zipfile|tarfile|lmdb|Bad file descriptor", re.I
)
_HANDLE_CLASSES = re.compile(
    r"h5py\..*\.(File|Group|Dataset)|sqlite3\.(Connection|Cursor)|(psycopg|pymysql).*"
    r"\.(connection|cursor)|zipfile\.ZipFile|tarfile\.TarFile",
    re.I,
)

_CUDA_NOTE = (
    "The Dataset touched CUDA in a worker process, which a forked process cannot do. Return CPU "
    "tensors from __getitem__: DaliLoader moves each batch to the device. Work that needs the GPU "
    'goes in transform=, and small data can live there with cache="device".'
)
_HANDLE_NOTE = (
    "The Dataset holds an open file or connection in {}, from before the workers started. "
    "Processes cannot share one. Open it on first use inside __getitem__, or let HDF5Source or "
    "SQLSource read the data."
)


def explained(error: Exception, record: Any, dataset: Any) -> Exception:
    """With its own type, which torch drops where that takes other arguments than a message."""
    kind = record.exc_type
    if kind is not None and type(error) is not kind:
        with contextlib.suppress(Exception):
            typed = rebuilt_exception(kind, error.args)
            if str(error) in str(typed):
                error = typed.with_traceback(error.__traceback__)
    if _CUDA.search(record.exc_msg):
        add_note(error, _CUDA_NOTE)
    elif _SHARED_HANDLE.search(record.exc_msg):
        note_open_handles(error, dataset)
    return error


def note_open_handles(error: Exception, dataset: Any) -> None:
    if names := list(_open_handles(dataset, "dataset", depth=4)):
        add_note(error, _HANDLE_NOTE.format(", ".join(names[:3])))


def _open_handles(holder: Any, name: str, depth: int) -> Iterator[str]:
    classes = (f"{kind.__module__}.{kind.__name__}" for kind in type(holder).__mro__)
    if isinstance(holder, io.IOBase) or any(map(_HANDLE_CLASSES.fullmatch, classes)):
        yield name
    elif depth and isinstance(holder, (list, tuple, dict)):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        for _, (key, item) in zip(range(4), items, strict=False):
            yield from _open_handles(item, f"{name}[{key!r}]", depth - 1)
    elif depth and not callable(holder):
        for attribute, item in list(getattr(holder, "__dict__", {}).items()):
            yield from _open_handles(item, f"{name}.{attribute}", depth - 1)


def start_worker(own_start: Callable[[int], None] | None, number: int) -> None:
    """If the loop is stopped while it takes a batch, multiprocessing would print a traceback from
    the worker's end of their connection."""
    report = sys.excepthook

    def unless_disconnected(kind: type[BaseException], *rest: Any) -> None:
        if not issubclass(kind, (ConnectionError, EOFError)):
            report(kind, *rest)

    sys.excepthook = unless_disconnected
    if (info := get_worker_info()) and isinstance(info.dataset, StreamBatches):
        show_to_worker(info.dataset.stream)
    if own_start is not None:
        own_start(number)
