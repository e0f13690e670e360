"""Every use of a private name of torch. A test fails when one of them changes."""

from __future__ import annotations

import traceback
from typing import Any

from torch._utils import ExceptionWrapper
from torch.autograd import profiler
from torch.utils.data import DataLoader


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


def from_a_worker(error: BaseException) -> Any:
    """The record of an error that a worker sent in place of a batch, or None."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is ExceptionWrapper.reraise.__code__:
            return frame.f_locals["self"]
    return None
