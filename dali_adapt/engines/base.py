"""What the loader asks of whatever produces its batches."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import repeat
from typing import Any, NamedTuple, Protocol

from ..backends.base import Backend
from ..order.position import Epoch
from ..order.streams import StreamPass
from ..runtime.process import Owner

# Where the loader does not order the rows: a sampler's indices for each step, or a stream's pass.
Sampled = Iterable[Any] | StreamPass | None


class Failure(NamedTuple):
    """Takes the place of a batch."""

    error: BaseException


class Pending(NamedTuple):
    """A batch that the caller's thread has yet to finish, or a Failure."""

    value: Any
    rows: int
    indices: Any = None  # of the dataset, where an ordinary one made it and they are known


def all_pending(values: Iterable[Any], sizes: Iterable[int]) -> list[Pending]:
    """With no Python for each, which a NamedTuple's constructor is."""
    return list(map(tuple.__new__, repeat(Pending), zip(values, sizes, repeat(None), strict=False)))


def unchanged(batch: Any) -> Any:
    """For a ``finish`` or a ``collate_fn`` with nothing to do. Unlike a lambda, it pickles."""
    return batch


class EpochStream(ABC):
    """One epoch on its way to one iterator, on the caller's thread."""

    finish: Callable[[Any], Any]  # from a pending value to what the caller gets
    runs_callables = False  # whether finishing takes any time to speak of

    def wait(self) -> None:  # noqa: B027
        """Block until ``take`` need not. Whatever this raises, nothing is lost."""

    @abstractmethod
    def take(self) -> Sequence[Pending]:
        """The next batches, or none at the end. An error other than TimedOut ends the epoch."""


class Engine(ABC):
    """Lives from a loader's first batch to its ``close``, in one process."""

    def __init__(self) -> None:
        self.owner = Owner()

    @abstractmethod
    def begin(self, epoch: Epoch, sampled: Sampled) -> EpochStream: ...

    def expect(self, epoch_number: int) -> None:  # noqa: B027
        """Drop the work done ahead, unless it is for this epoch. Else the next ``begin`` does."""

    def paused(self) -> AbstractContextManager[None]:
        """Within it, the reader threads do no work ahead."""
        return nullcontext()

    @abstractmethod
    def close(self) -> None: ...


class Workers(Protocol):
    """Threads or processes. All are told to ``stop`` before ``close`` waits for any."""

    def stop(self) -> None: ...

    def close(self) -> None: ...


def stop_with(engine: Engine, threads: Sequence[Workers], backend: Backend, *then: Any) -> Any:
    """What stops an engine's work. It also runs once nothing refers to the engine."""
    stop = weakref.finalize(engine, _stop, threads, backend, engine.owner, then)
    stop.atexit = False
    return stop


def _stop(threads: Sequence[Workers], backend: Backend, owner: Owner, then: Iterable[Any]) -> None:
    for pool in threads:
        pool.stop()
    for pool in threads:
        pool.close()
    if owner.is_here:
        backend.close()
    for release in then:
        release()
