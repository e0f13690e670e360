"""A loader's batches for a caller who asks for them by epoch and step, in any order."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ..engines.budget import Budget
from ..engines.settings import Settings
from ..engines.slabs import MOST_BATCHES_IN_A_SLAB, OwnSchedule, Slab
from ..engines.windows import resident_windows, threads_for_remote_rows, window_maker
from ..order.position import Epoch
from ..order.shuffle import EpochSeed
from ..rows.ranges import bounds_of
from ..rows.slab import Rows
from ..runtime.allowance import allowance
from ..runtime.threads import ThreadPool
from ..sources.readers.base import ReadContext, Reader
from .build import chosen_threads

# From a field's index, its rows and their numbers, to something that slices into batches.
Deliver = Callable[[int, Rows, np.ndarray], Any]

_SLAB_BYTES = 8 << 20


class StepReader:
    """Slabs grow while steps come in sequence. A step further on keeps the decoded windows, and
    threads decode those ahead. It serves one thread at a time, in the process that made it."""

    def __init__(self, reader: Reader, budget: Budget, settings: Settings, deliver: Deliver):
        self._reader, self._budget, self._settings = reader, budget, settings
        self._deliver = deliver
        limit = settings.memory_limit
        self._resident = resident_windows(budget, limit)
        self._slab_bytes = min(_SLAB_BYTES, max(budget.slab_bytes, limit // 8) // 2)
        threads = chosen_threads(reader, settings) if budget.resident or budget.windowed else 0
        fetchers = threads_for_remote_rows(budget, limit)
        self._threads = ThreadPool(fetchers or threads)
        # Some rows are another rank's, but a shuffle needs some from nearly every request.
        self._fills_for_any_rank = fetchers > 0 and settings.shuffle
        weakref.finalize(self, self._threads.close).atexit = False
        self._epoch: Epoch | None = None
        self._taken = 0  # the steps that the schedule has given
        self._ready: dict[int, list[Any] | Slab] = {}  # a slab is one batch that is yet to be read
        self._batches_per_slab = 1

    def batch(self, epoch: Epoch, step: int) -> list[Any]:
        """Each field's value at a step that the epoch has."""
        if epoch != self._epoch or (step < self._taken and step not in self._ready):
            self._begin(epoch)
        if step not in self._ready:
            try:
                self._read_from(step, epoch.seed)
            except BaseException:
                self._epoch = None  # the schedule may be ahead of the count
                raise
        found = self._ready.pop(step)
        return self._read(found, epoch.seed)[0] if isinstance(found, Slab) else found

    def _begin(self, epoch: Epoch) -> None:
        budget, size = self._budget, self._settings.step_size
        make = window_maker(self._reader, budget, epoch.seed)
        spans = epoch.spans(size, self._settings.drop_last)
        self._schedule = OwnSchedule(epoch.ordered(budget.order), spans, size, make)
        self._epoch, self._taken, self._ready = epoch, 0, {}
        if epoch.shard.world_size == 1 or self._fills_for_any_rank:
            for window in self._resident:
                window.fill_when_idle(self._threads)

    def _read_from(self, step: int, seed: EpochSeed) -> None:
        self._ready = {}
        while self._taken < step:  # those are another worker's, or came before a checkpoint
            self._take(step - self._taken)
            self._batches_per_slab = 1
        slab = self._take(self._batches_per_slab)
        for window in slab.windows:
            window.fill_when_idle(self._threads)
        batches: list[Any] = []
        try:
            with allowance(2 * self._slab_bytes if len(slab.sizes) > 1 else math.inf):
                batches += self._read(slab, seed)
        except Exception:
            self._batches_per_slab = 1
            while slab.sizes:  # so that a fault reaches only the step that it belongs to
                one, slab = slab.cut(1)
                batches.append(one)
        self._ready = dict(enumerate(batches, step))
        del slab  # and with it a window that is used up
        for window in self._schedule.upcoming_windows():
            window.fill_when_idle(self._threads)

    def _take(self, most_batches: int) -> Slab:
        slab = self._schedule.take(most_batches)
        assert slab is not None
        self._taken += len(slab.sizes)
        return slab

    def _read(self, slab: Slab, seed: EpochSeed) -> list[list[Any]]:
        rows, count, started = slab.rows(), len(slab.sizes), time.perf_counter()
        with ReadContext(np.empty, seed, (*self._resident, *slab.windows)) as context:
            fetched = self._reader.fetch(rows, self._reader.all_fields, context)
            fields = [self._deliver(index, found, rows) for index, found in enumerate(fetched)]
        fitting = self._slab_bytes / max(1, sum(found.nbytes for found in fetched))
        if seconds := self._reader.most_read_seconds:
            fitting = min(fitting, seconds / (time.perf_counter() - started))
        most = min(MOST_BATCHES_IN_A_SLAB, 2 * self._batches_per_slab)
        self._batches_per_slab = max(1, min(most, int(count * fitting)))
        return [[field[start:stop] for field in fields] for start, stop in bounds_of(slab.sizes)]
