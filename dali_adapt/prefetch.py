"""Keeping the reader threads a bounded number of slabs ahead of the loop, across epochs too."""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from .assembly import Assembled, Assembler
from .backends.base import Backend
from .budget import Budget
from .keeping import Window
from .order import Draw
from .plans import Failure, MakeWindow, OwnPlan, Plan, SampledPlan, Slab
from .programs import Program
from .sources.reader import Reader
from .sources.sweep import rows_in_use
from .workers import Job, Workers

_SLAB_BYTES = 32 << 20  # smaller slabs spend their time handing the GIL from thread to thread
_MOST_BATCHES_IN_A_SLAB = 64
_SLAB_READ_SECONDS = 0.05
_MOST_WINDOWS = 2


@dataclass(frozen=True)
class Schedule:
    """The loader's arguments that say which batches there are, and how far ahead to read them."""

    seed: int
    batch_size: int
    drop_last: bool
    sampled: Iterable[Any] | None  # a user's batches of indices
    sampled_by: str
    threads: int
    slabs_per_thread: int
    persistent: bool
    timeout: float


@dataclass
class Feed:
    """One epoch on its way to one iterator."""

    draw: Draw
    plan: Plan
    in_flight: deque[tuple[Job[Assembled], tuple[Window, ...]]] = field(default_factory=deque)
    held_back: Slab | Failure | None = None
    planned: bool = False  # every slab has been taken from the plan


class Prefetcher:
    """Driven by the caller's thread. Jobs never refer to it, so dropping it stops the threads."""

    def __init__(
        self,
        reader: Reader,
        programs: Sequence[Program],
        backend: Backend,
        budget: Budget,
        schedule: Schedule,
    ) -> None:
        self.reader = reader
        self.pid = os.getpid()
        self._budget = budget
        self._schedule = schedule
        self._resident = Window(budget.resident.copy) if budget.resident else None
        self._assembler: Assembler | None = Assembler(reader, programs, backend, self._resident)
        self.finish = Assembler(reader, programs, backend, None).finish
        self._workers = Workers(schedule.threads)
        self._stop = weakref.finalize(self, _stop, self._workers, backend, reader, self.pid)
        self._stop.atexit = False
        self._next_epoch: Feed | None = None
        self._batches_per_slab = 1
        self._depth = 1  # until a first slab has shown how large one is

    def begin(self, epoch: int) -> Feed:
        self.expect(epoch)
        feed, self._next_epoch = self._next_epoch or self._feed(epoch), None
        self._top_up(feed)
        schedule = self._schedule
        if schedule.sampled is None and (self.reader.reads_ahead or schedule.persistent):
            self._next_epoch = self._feed(epoch + 1)
        if self._resident is not None:
            self._resident.fill_when_idle(self._workers)
        return feed

    def expect(self, epoch: int) -> None:
        """Drop the work done ahead, unless it is for this epoch."""
        if self._next_epoch is not None and self._next_epoch.draw.epoch != epoch:
            for job, _ in self._next_epoch.in_flight:
                job.cancel()
            self._next_epoch = None

    def next_slab(self, feed: Feed) -> Assembled | None:
        if self._workers.closed and (feed.in_flight or not feed.planned):
            raise RuntimeError("The loader was closed while it was being iterated.")
        if not feed.in_flight:
            self._top_up(feed)
        if not feed.in_flight:
            return None
        # Left in the queue while waiting, so that Ctrl-C or a timeout loses nothing.
        self._workers.wait_for(feed.in_flight[0][0], self._schedule.timeout)
        assembled = feed.in_flight.popleft()[0].result()
        self._resize_slabs(assembled)
        self._top_up(feed)
        return assembled

    def close(self) -> None:
        self._stop()
        self._next_epoch = self._resident = self._assembler = None

    def _feed(self, epoch: int) -> Feed:
        schedule, budget = self._schedule, self._budget
        draw = Draw(schedule.seed, epoch)
        make_window: MakeWindow | None = None
        if budget.windowed:
            make_window = partial(_window, self.reader, budget, draw)
        if schedule.sampled is not None:
            length, origin = self.reader.length, schedule.sampled_by
            sampled = SampledPlan(schedule.sampled, length, origin, make_window, budget.window_rows)
            return Feed(draw, sampled)
        plan = OwnPlan(budget.order, draw, schedule.batch_size, schedule.drop_last, make_window)
        self._workers.submit(Job(plan.shuffled))
        return Feed(draw, plan)

    def _top_up(self, feed: Feed) -> None:
        room = self._depth
        windows: set[Window] = set()
        for current in (feed, self._next_epoch):
            if current is None:
                return
            windows.update(window for _, needed in current.in_flight for window in needed)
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
                job, needed = Job(partial(self._assembler.assemble, slab, feed.draw)), slab.windows
            crowded = len(windows.union(needed)) > _MOST_WINDOWS
            windows.update(needed)
            if crowded and (feed.in_flight or not must_advance):
                feed.held_back = slab
                return
            feed.in_flight.append((job, needed))
            self._workers.submit(job)

    def _resize_slabs(self, last: Assembled) -> None:
        if not last.read_seconds_per_batch:
            return
        schedule, memory = self._schedule, self._budget.slab_bytes
        batch_bytes = max(1, last.bytes_per_batch)
        deepest = schedule.threads * schedule.slabs_per_thread
        count = min(_SLAB_BYTES, memory // (deepest + 2)) // batch_bytes
        count = min(count, _MOST_BATCHES_IN_A_SLAB, 2 * self._batches_per_slab)
        if None in self.reader.types:  # a user's read() may be slow however small its rows are
            count = min(count, int(_SLAB_READ_SECONDS / last.read_seconds_per_batch))
        self._batches_per_slab = max(1, count)
        # One more slab is with the caller.
        self._depth = max(1, min(deepest, memory // (self._batches_per_slab * batch_bytes) - 1))


def _window(reader: Reader, budget: Budget, draw: Draw, rows: Callable[[], np.ndarray]) -> Window:
    return Window(lambda: rows_in_use(reader, rows(), draw, budget.windowed))


def _stop(workers: Workers, backend: Backend, reader: Reader, pid: int) -> None:
    workers.close()
    reader.release()
    if os.getpid() == pid:
        backend.close()
