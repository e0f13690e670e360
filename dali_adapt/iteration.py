"""One pass over a loader."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from .errors import warn
from .plans import Failure
from .prefetch import Feed, Prefetcher


class BatchIterator:
    """Costs nothing until its first ``next()``, which fixes its epoch."""

    def __init__(self, begin: Callable[[], tuple[Prefetcher, Feed]], count: Callable[[], int]):
        self._begin: Callable[[], tuple[Prefetcher, Feed]] | None = begin
        self._count = count
        self._running: tuple[Prefetcher, Feed] | None = None
        self._finish: Callable[[list[Any]], Any] = list
        self._ready: deque[Any] = deque()
        self._lock = threading.Lock()

    def __iter__(self) -> BatchIterator:
        return self

    def __len__(self) -> int:
        return self._count()

    def __next__(self) -> Any:
        try:
            values = self._ready.popleft()
        except IndexError:
            values = None
        if values is None:
            values = self._refill()
        try:
            if type(values) is Failure:
                raise values.error
            return self._finish(values)
        except StopIteration as error:  # it would end the epoch without a word
            raise RuntimeError("A source or a transform raised StopIteration") from error
        finally:
            del values  # an error that its own traceback refers to would keep the loader alive

    def __reduce__(self) -> Any:
        raise TypeError("An iterator over a DaliLoader cannot be pickled; pickle the loader")

    def _refill(self) -> Any:
        if self._running is not None and self._running[0].pid != os.getpid():
            raise RuntimeError(
                "This iterator was started before the process forked, and its threads did not come "
                "along. Call iter(loader) again in this process."
            )
        with self._lock:
            if self._begin is not None:
                self._running, self._begin = self._begin(), None
                self._finish = self._running[0].finish
            while not self._ready:
                slab = self._running[0].next_slab(self._running[1]) if self._running else None
                if slab is None:
                    self._running = None
                    raise StopIteration
                self._ready.extend(slab.batches)
                if slab.passing_error is not None:
                    warn(f"A read failed, and succeeded when tried again: {slab.passing_error!r}")
            return self._ready.popleft()
