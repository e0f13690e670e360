"""What the loader asks of whatever produces its batches."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from ..order.position import Epoch


class Failure(NamedTuple):
    """Takes the place of a batch."""

    error: BaseException


class Supply(ABC):
    """One epoch on its way to one iterator, on the caller's thread."""

    finish: Callable[[Any], Any]  # from an unfinished batch to what the caller gets
    runs_callables = False  # whether finishing takes any time to speak of
    sizes: Sequence[int] = ()  # the rows of each batch that ``take`` returned last
    indices: Any = None  # of the dataset, where that was one batch and they are known

    def wait(self) -> None:  # noqa: B027
        """Block until ``take`` need not. Whatever this raises, nothing is lost."""

    @abstractmethod
    def take(self) -> Sequence[Any] | None:
        """Any number of unfinished batches and failures, or None at the end.

        An error other than TimedOut ends the epoch.
        """


class Engine(ABC):
    """Lives from a loader's first batch to its ``close``, in one process."""

    def __init__(self) -> None:
        self.pid = os.getpid()

    @abstractmethod
    def begin(self, epoch: Epoch, sampled: Iterable[Any] | None) -> Supply:
        """``sampled`` has a user's indices for each step, where the loader does not order them."""

    @abstractmethod
    def expect(self, epoch_number: int) -> None:
        """Drop the work done ahead, unless it is for this epoch."""

    def paused(self) -> AbstractContextManager[None]:
        """Within it, the reader threads do no work ahead."""
        return nullcontext()

    @abstractmethod
    def close(self) -> None: ...
