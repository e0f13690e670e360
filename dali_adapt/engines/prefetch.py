"""Keeping the reader threads a bounded number of slabs ahead of the loop, across epochs too."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ..errors import closed_error, warn
from ..order.augmentation import SampleNumbers
from ..order.position import Epoch
from ..order.streams import StreamPass
from ..runtime.meter import PLAN, timed
from ..runtime.threads import Job, ThreadPool
from ..sources.windows import Window, WindowBuffers
from .assemble import Assembled, Assembler
from .base import Engine, EpochStream, Failure, Pending, Sampled, Workers, stop_with
from .budget import Budget
from .settings import Settings
from .slabs import MOST_BATCHES_IN_A_SLAB, OwnSchedule, SampledSchedule, Schedule, Slab
from .uploads import Uploads
from .windows import resident_windows, threads_for_remote_rows, window_maker

# Smaller slabs spend their time on Python and on handing the GIL about. Of larger ones, DALI's
# output would come from a pool of host memory that it never gives back.
_SLAB_BYTES = 32 << 20
_SLABS_PER_THREAD = 2
_FEWEST_IN_FLIGHT, _LEAST_SLAB_SECONDS = 4, 0.004
_MOST_FUNCTION_SECONDS = 0.1  # for a slab, or with a slow function batches would come in bursts
_MOST_WINDOWS = 2
_MOST_OVERSHOOT = 1.5  # of a slab whose rows are larger than those before them


class InFlight(NamedTuple):
    job: Job[Assembled]
    windows: tuple[Window, ...]


@dataclass(eq=False)
class EpochQueue:
    """One epoch's slabs."""

    epoch: Epoch
    schedule: Schedule
    in_flight: deque[InFlight] = field(default_factory=deque)
    held_back: Slab | Failure | None = None
    steps: int = 0  # submitted so far
    planned: bool = False  # every slab has been taken from the schedule
    passing_error: BaseException | None = None


class Prefetcher(Engine):
    """Driven by the caller's thread. Jobs never refer to it, so dropping it stops the threads."""

    def __init__(
        self, assembler: Assembler, budget: Budget, settings: Settings, threads: int
    ) -> None:
        super().__init__()
        self._budget = budget
        self._settings = settings
        limit = settings.memory_limit
        self._resident = resident_windows(budget, limit)
        self._window_buffers = WindowBuffers()
        # Where kept rows only just fit, slabs of one batch would be dozens of times slower.
        self._memory = max(budget.slab_bytes, min(limit // 8, _SLAB_BYTES))
        self._deepest = max(1, threads) * (settings.prefetch_factor or _SLABS_PER_THREAD)
        self._slab_bytes = self._share = min(_SLAB_BYTES, self._memory // (self._deepest + 2))
        self._assembler: Assembler | None = assembler
        self._threads = ThreadPool(threads)
        self._pools, self._uploads = [self._threads], None
        self._fillers = self._threads  # of windows
        if fetchers := threads_for_remote_rows(budget, limit):
            self._fillers = ThreadPool(fetchers)
            self._pools.append(self._fillers)
        if assembler.backend.uploads_later:
            self._uploads = Uploads(settings.device_memory_limit, self._threads)
            self._pools.append(self._uploads.threads)
        workers: list[Workers] = [*self._pools, *filter(None, [assembler.functions])]
        self._stop = stop_with(self, workers, assembler.backend, assembler.reader.release)
        self._queues: weakref.WeakSet[EpochQueue] = weakref.WeakSet()  # those of iterators
        self._next_epoch: EpochQueue | None = None
        self._batches_per_slab = 1
        self._depth = 1  # until a first slab has shown how large one is

    def begin(self, epoch: Epoch, sampled: Sampled) -> EpochStream:
        assert not isinstance(sampled, StreamPass)
        assembler = self._open_assembler()
        if self._next_epoch is not None and self._next_epoch.epoch != epoch:
            self._drop_next_epoch()
        queue, self._next_epoch = self._next_epoch or self._queue(epoch, sampled), None
        if sampled is None and (assembler.reader.reads_ahead or self._settings.persistent_workers):
            self._next_epoch = self._queue(epoch.following(), None)
        # Of remote rows, any part of a shuffle needs some from nearly every request.
        is_scattered = self._fillers is not self._threads and self._budget.order.shuffle
        if is_scattered or epoch.is_whole:  # else some are another rank's, or delivered
            for window in self._resident:
                window.fill_when_idle(self._fillers)
        self._queues.add(queue)
        self._top_up(queue)
        return _Slabs(self, queue, assembler)

    def expect(self, epoch_number: int) -> None:
        if self._next_epoch is not None and self._next_epoch.epoch.seed.epoch != epoch_number:
            self._drop_next_epoch()

    def wait(self, queue: EpochQueue) -> None:
        passed, queue.passing_error = queue.passing_error, None
        if passed is not None:
            warn(f"A read failed, and succeeded when tried again: {passed!r}")
        in_flight = queue.in_flight
        if self._threads.closed and (in_flight or not queue.planned):
            raise closed_error()
        if self._uploads is not None:
            self._line_up(self._uploads, queue)
        if in_flight:
            self._threads.wait_for(in_flight[0].job, self._settings.timeout)

    def take(self, queue: EpochQueue) -> Sequence[Pending]:
        try:
            job, windows = queue.in_flight.popleft()
        except IndexError:
            if self._threads.closed and not queue.planned:  # by another thread, since ``wait``
                raise closed_error() from None
            return ()
        assembled = job.result()
        if assembled.rest is not None:
            queue.in_flight.appendleft(InFlight(self._started(assembled.rest), windows))
        self._resize_slabs(assembled)
        self._top_up(queue, assembled)
        queue.passing_error = assembled.passing_error
        return assembled.batches

    @contextmanager
    def paused(self) -> Iterator[None]:
        with ExitStack() as stack:
            for pool in self._pools:
                stack.enter_context(pool.paused())
            yield

    def close(self) -> None:
        self._stop()
        self._next_epoch = self._assembler = None
        self._resident = ()
        self._window_buffers.release()
        for queue in list(self._queues):  # an iterator that is still about must not keep them
            queue.planned = queue.planned and not queue.in_flight
            queue.in_flight = deque()

    def _open_assembler(self) -> Assembler:
        if self._assembler is None:
            raise closed_error()
        return self._assembler

    def _drop_next_epoch(self) -> None:
        dropped, self._next_epoch = self._next_epoch, None
        if dropped is not None:
            for slab in dropped.in_flight:
                slab.job.cancel()

    def _queue(self, epoch: Epoch, sampled: Iterable[Any] | None) -> EpochQueue:
        settings, budget, reader = self._settings, self._budget, self._open_assembler().reader
        make_window = window_maker(reader, budget, epoch.seed, self._window_buffers)
        if sampled is not None:
            origin = "The batch_sampler" if settings.sampler is None else "The sampler"
            rows = budget.window_rows
            return EpochQueue(
                epoch, SampledSchedule(sampled, reader.length, origin, make_window, rows)
            )
        spans = epoch.spans(settings.step_size, settings.drop_last)
        order = epoch.ordered(budget.order)
        return EpochQueue(epoch, OwnSchedule(order, spans, settings.step_size, make_window))

    def _started(self, work: Callable[[], Assembled]) -> Job[Assembled]:
        if self._uploads is not None:
            return self._uploads.submit(work)
        self._threads.submit(job := Job(work))
        return job

    def _line_up(self, uploads: Uploads, queue: EpochQueue, taken: Assembled | None = None) -> None:
        following = self._next_epoch.in_flight if self._next_epoch and queue.planned else ()
        uploads.line_up(queue, [slab.job for slab in (*queue.in_flight, *following)], taken)

    def _top_up(self, queue: EpochQueue, taken: Assembled | None = None) -> None:
        try:
            with timed(PLAN):
                self._fill_queues(queue)
                if self._uploads is not None:
                    self._line_up(self._uploads, queue, taken)
        except BaseException:
            self._drop_next_epoch()  # it may have been left half planned
            raise

    def _fill_queues(self, queue: EpochQueue) -> None:
        room = self._depth
        windows: set[Window] = set()
        for current in (queue, self._next_epoch):
            if current is None:
                return
            windows.update(window for slab in current.in_flight for window in slab.windows)
            self._submit(current, room, windows, must_advance=current is queue)
            room -= len(current.in_flight)
            for window in current.schedule.upcoming_windows():
                if len(windows | {window}) <= _MOST_WINDOWS:
                    windows.add(window)
                    window.fill_when_idle(self._fillers)
            if not current.planned:
                return

    def _submit(
        self, queue: EpochQueue, room: int, windows: set[Window], must_advance: bool
    ) -> None:
        while len(queue.in_flight) < room and self._assembler is not None:
            slab = queue.held_back or queue.schedule.take(self._batches_per_slab)
            queue.held_back = None
            if slab is None:
                queue.planned = True
                return
            if isinstance(slab, Failure):
                work, needed = partial(Assembled, [Pending(slab, 0)]), tuple[Window, ...]()
            else:
                needed = slab.windows
                numbers = SampleNumbers(queue.epoch, self._settings.step_size, queue.steps)
                most = self._slab_bytes * _MOST_OVERSHOOT
                work = partial(self._assembler.assemble, slab, numbers, self._resident, most)
            crowded = len(windows.union(needed)) > _MOST_WINDOWS
            windows.update(needed)
            if crowded and (queue.in_flight or not must_advance):
                queue.held_back = slab
                return
            queue.steps += 1 if isinstance(slab, Failure) else len(slab.sizes)
            queue.in_flight.append(InFlight(self._started(work), needed))

    def _resize_slabs(self, last: Assembled) -> None:
        if not last.read_seconds_per_batch:
            return
        batch_bytes = max(1, last.bytes_per_batch)
        # Where memory is short, fewer threads with larger slabs beat many that wait for the GIL.
        worth_a_slab = int(_LEAST_SLAB_SECONDS / max(last.cpu_seconds_per_batch, 1e-6))
        largest = min(_SLAB_BYTES, self._memory // (min(self._deepest, _FEWEST_IN_FLIGHT) + 2))
        count = max(self._share // batch_bytes, min(worth_a_slab, largest // batch_bytes))
        self._slab_bytes = max(self._share, min(largest, count * batch_bytes))
        count = min(count, MOST_BATCHES_IN_A_SLAB, 2 * self._batches_per_slab)
        if seconds := self._open_assembler().reader.most_read_seconds:
            count = min(count, int(seconds / last.read_seconds_per_batch))
        if self._open_assembler().functions is not None:
            count = min(count, int(_MOST_FUNCTION_SECONDS / last.seconds_per_batch))
        if self._uploads is not None:
            count = min(count, self._uploads.batches_per_slab)
        self._batches_per_slab = max(1, count)
        # One more slab is with the caller.
        self._depth = max(
            1, min(self._deepest, self._memory // (self._batches_per_slab * batch_bytes) - 1)
        )


class _Slabs(EpochStream):
    def __init__(self, prefetcher: Prefetcher, queue: EpochQueue, assembler: Assembler) -> None:
        self._prefetcher, self._queue = prefetcher, queue
        self.finish, self.runs_callables = assembler.finisher(), assembler.runs_callables

    def wait(self) -> None:
        self._prefetcher.wait(self._queue)

    def take(self) -> Sequence[Pending]:
        return self._prefetcher.take(self._queue)
