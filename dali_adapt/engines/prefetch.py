"""Keeping the reader threads a bounded number of slabs ahead of the loop, across epochs too."""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..backends.base import Backend
from ..errors import closed_error, warn
from ..order.augmentation import Numbering
from ..order.position import Epoch
from ..order.shuffle import Draw
from ..runtime.meter import PLAN, stage
from ..runtime.threads import Job, Workers
from ..sources.readers.base import Reader
from ..sources.scan import rows_in_use
from ..sources.windows import Window
from .assemble import Assembled, Assembler
from .base import Engine, Failure, Supply
from .budget import Budget
from .settings import Settings
from .slabs import MakeWindow, OwnPlan, Plan, SampledPlan, Slab

# Smaller slabs spend their time on Python and on handing the GIL about. Of larger ones, DALI's
# output would come from a pool of host memory that it never gives back.
_SLAB_BYTES = 32 << 20
_MOST_BATCHES_IN_A_SLAB = 128
_SLABS_PER_THREAD = 2
_MOST_WINDOWS = 2


class InFlight(NamedTuple):
    job: Job[Assembled]
    windows: tuple[Window, ...]
    sizes: list[int]


@dataclass
class Feed:
    """One epoch's slabs."""

    epoch: Epoch
    plan: Plan
    in_flight: deque[InFlight] = field(default_factory=deque)
    held_back: Slab | Failure | None = None
    steps: int = 0  # submitted so far
    planned: bool = False  # every slab has been taken from the plan
    passing_error: BaseException | None = None


class Prefetcher(Engine):
    """Driven by the caller's thread. Jobs never refer to it, so dropping it stops the threads."""

    def __init__(
        self, assembler: Assembler, budget: Budget, settings: Settings, threads: int
    ) -> None:
        super().__init__()
        self._budget = budget
        self._settings = settings
        self._resident = (Window(budget.resident.copy),) if budget.resident else ()
        self._assembler: Assembler | None = assembler
        self._workers = Workers(threads)
        self._stop = weakref.finalize(
            self, _stop, self._workers, assembler.backend, assembler.reader, self.pid
        )
        self._stop.atexit = False
        self._next_epoch: Feed | None = None
        self._batches_per_slab = 1
        self._depth = 1  # until a first slab has shown how large one is

    def begin(self, epoch: Epoch, sampled: Iterable[Any] | None) -> Supply:
        assembler = self._open_assembler()
        if self._next_epoch is not None and self._next_epoch.epoch != epoch:
            self._drop_next_epoch()
        feed, self._next_epoch = self._next_epoch or self._feed(epoch, sampled), None
        if sampled is None and (assembler.reader.reads_ahead or self._settings.persistent_workers):
            self._next_epoch = self._feed(epoch.following(), None)
        if epoch.deals == ((1, 0),):  # else some of the rows are another rank's, or delivered
            for window in self._resident:
                window.fill_when_idle(self._workers)
        return _Slabs(self, feed, assembler)

    def expect(self, epoch_number: int) -> None:
        if self._next_epoch is not None and self._next_epoch.epoch.draw.epoch != epoch_number:
            self._drop_next_epoch()

    def wait(self, feed: Feed) -> None:
        passed, feed.passing_error = feed.passing_error, None
        if passed is not None:
            warn(f"A read failed, and succeeded when tried again: {passed!r}")
        if self._workers.closed and (feed.in_flight or not feed.planned):
            raise closed_error()
        if feed.in_flight:
            self._workers.wait_for(feed.in_flight[0].job, self._settings.timeout)

    def take(self, feed: Feed) -> Sequence[Any] | None:
        """Nothing yet, where there is a slab to wait for first."""
        assembled = feed.in_flight.popleft().job.result() if feed.in_flight else Assembled([])
        self._resize_slabs(assembled)
        try:
            with stage(PLAN):
                self._top_up(feed)
        except BaseException:
            self._drop_next_epoch()  # it may have been left half planned
            raise
        feed.passing_error = assembled.passing_error
        return assembled.batches if assembled.batches or feed.in_flight else None

    def paused(self) -> AbstractContextManager[None]:
        return self._workers.paused()

    def close(self) -> None:
        self._stop()
        self._next_epoch = self._assembler = None
        self._resident = ()

    def _open_assembler(self) -> Assembler:
        if self._assembler is None:
            raise closed_error()
        return self._assembler

    def _drop_next_epoch(self) -> None:
        dropped, self._next_epoch = self._next_epoch, None
        for slab in dropped.in_flight if dropped else ():
            slab.job.cancel()

    def _feed(self, epoch: Epoch, sampled: Iterable[Any] | None) -> Feed:
        settings, budget, reader = self._settings, self._budget, self._open_assembler().reader
        make_window: MakeWindow | None = None
        if budget.windowed:
            make_window = partial(_window, reader, budget, epoch.draw)
        if sampled is not None:
            origin = "The batch_sampler" if settings.sampler is None else "The sampler"
            rows = budget.window_rows
            return Feed(epoch, SampledPlan(sampled, reader.length, origin, make_window, rows))
        spans = epoch.spans(settings.step_size, settings.drop_last)
        order = epoch.ordered(budget.order)
        return Feed(epoch, OwnPlan(order, spans, settings.step_size, make_window))

    def _top_up(self, feed: Feed) -> None:
        room = self._depth
        windows: set[Window] = set()
        for current in (feed, self._next_epoch):
            if current is None:
                return
            windows.update(window for slab in current.in_flight for window in slab.windows)
            self._submit(current, room, windows, must_advance=current is feed)
            room -= len(current.in_flight)
            for window in current.plan.upcoming_windows():
                if len(windows | {window}) <= _MOST_WINDOWS:
                    windows.add(window)
                    window.fill_when_idle(self._workers)
            if not current.planned:
                return

    def _submit(self, feed: Feed, room: int, windows: set[Window], must_advance: bool) -> None:
        while len(feed.in_flight) < room and self._assembler is not None:
            slab = feed.held_back or feed.plan.take(self._batches_per_slab)
            feed.held_back = None
            if slab is None:
                feed.planned = True
                return
            if isinstance(slab, Failure):
                job, needed = Job(partial(Assembled, [slab])), tuple[Window, ...]()
            else:
                needed = slab.windows
                numbering = Numbering(feed.epoch, self._settings.step_size, feed.steps)
                job = Job(partial(self._assembler.assemble, slab, numbering, self._resident))
            crowded = len(windows.union(needed)) > _MOST_WINDOWS
            windows.update(needed)
            if crowded and (feed.in_flight or not must_advance):
                feed.held_back = slab
                return
            sizes = [0] if isinstance(slab, Failure) else slab.sizes
            feed.steps += len(sizes)
            feed.in_flight.append(InFlight(job, needed, sizes))
            self._workers.submit(job)

    def _resize_slabs(self, last: Assembled) -> None:
        if not last.read_seconds_per_batch:
            return
        memory = self._budget.slab_bytes
        batch_bytes = max(1, last.bytes_per_batch)
        deepest = max(1, self._workers.count) * (
            self._settings.prefetch_factor or _SLABS_PER_THREAD
        )
        count = min(_SLAB_BYTES, memory // (deepest + 2)) // batch_bytes
        count = min(count, _MOST_BATCHES_IN_A_SLAB, 2 * self._batches_per_slab)
        if seconds := self._open_assembler().reader.most_read_seconds:
            count = min(count, int(seconds / last.read_seconds_per_batch))
        self._batches_per_slab = max(1, count)
        # One more slab is with the caller.
        self._depth = max(1, min(deepest, memory // (self._batches_per_slab * batch_bytes) - 1))


class _Slabs(Supply):
    def __init__(self, prefetcher: Prefetcher, feed: Feed, assembler: Assembler) -> None:
        self._prefetcher = prefetcher
        self._feed = feed
        self.finish, self.runs_callables = assembler.finisher(), assembler.runs_callables

    def wait(self) -> None:
        self._prefetcher.wait(self._feed)

    def take(self) -> Sequence[Any] | None:
        self.sizes = self._feed.in_flight[0].sizes if self._feed.in_flight else ()
        return self._prefetcher.take(self._feed)


def _window(reader: Reader, budget: Budget, draw: Draw, rows: Callable[[], np.ndarray]) -> Window:
    return Window(lambda: rows_in_use(reader, rows(), draw, budget.windowed))


def stop_work(workers: Workers, backend: Backend, pid: int) -> None:
    workers.close()
    if os.getpid() == pid:
        backend.close()


def _stop(workers: Workers, backend: Backend, reader: Reader, pid: int) -> None:
    stop_work(workers, backend, pid)
    reader.release()
