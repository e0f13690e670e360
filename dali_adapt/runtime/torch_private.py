"""Every use of a private name of torch. A test fails when one of them changes."""

from __future__ import annotations

import traceback
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.autograd import profiler
from torch.utils.data import DataLoader, get_worker_info


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def next_without_label(batches: Any) -> Any:
    """DataLoader's next() adds only a profiler's label, which costs more than all of ours."""
    return getattr(batches, "_next_data", batches.__next__)()


def shut_down_workers(batches: Any) -> None:
    getattr(batches, "_shutdown_workers", lambda: None)()


def take_persistent_iterator(loader: DataLoader[Any]) -> Any:
    """The DataLoader forgets it, and starts new workers when it is next iterated."""
    batches, loader._iterator = loader._iterator, None
    return batches


def show_to_worker(dataset: Any) -> None:
    """Make it ``get_worker_info().dataset``, in place of the wrapper that the DataLoader has."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


def first_offered(key: str, value: str) -> str:
    """The value that the first rank to get here offered. It waits for no other rank."""
    try:
        store = torch.distributed.distributed_c10d._get_default_store()
    except (AttributeError, RuntimeError, ValueError):  # there is no process group
        return value
    return store.compare_set(key, "", value).decode()


def from_a_worker(error: BaseException) -> Any:
    """The record of an error that a worker sent in place of a batch, or None."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is ExceptionWrapper.reraise.__code__:
            return frame.f_locals["self"]
    return None
