"""Counting where a loader's time goes, and naming its stages for profilers.

Stages are timed once a slab. Deep code finds its loader's meter through the thread that it runs on.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter, thread_time
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler

from .machine import major_faults
from .torch_private import is_profiling

AHEAD = ("reading", "decoding", "gathering", "upload", "transforms")
READ, DECODE, GATHER, UPLOAD, TRANSFORM = AHEAD
PLAN, DATASET, CALLABLES = IN_THE_LOOP = ("planning", "dataset", "callables")
WAIT = "waiting"
NETWORK = "network"  # ahead of the loop too, but only for remote files
BYTES_READ, BYTES_USED = "bytes read", "bytes used"
REQUESTS, RETRIES, BYTES_FETCHED = "requests", "retries", "bytes fetched"

_SECONDS_WORTH_ASKING_THE_KERNEL = 0.002


class StepsOfField(NamedTuple):
    """Stands in the totals for the seconds of some transforms, which their stage counts too."""

    work: str  # as a plan calls it
    kinds: tuple[type, ...]
    field: str


class Meter:
    """Of one loader. The loop's thread keeps the attributes; any thread adds to ``totals``."""

    def __init__(self) -> None:
        self.batches = self.rows = self.epochs = 0
        self.wait_seconds = 0.0
        self.startup_seconds = 0.0  # the wait for the very first batch
        self.stall_seconds = 0.0  # for the first batches of later epochs
        self.callable_seconds = 0.0
        self.last_seen = self.origin = 0.0  # the origin moves on by the time between epochs
        self.totals_at_startup: Counter[Any] = Counter()
        self._by_thread: dict[int, Counter[str]] = {}  # so that adding needs no lock

    def own_totals(self) -> Counter[str]:
        return self._by_thread.setdefault(threading.get_ident(), Counter())

    def totals(self) -> dict[str, float]:
        """Seconds for each stage, summed over threads, and bytes."""
        summed: Any = Counter({CALLABLES: self.callable_seconds})
        for totals in list(self._by_thread.values()):
            summed.update(dict(totals))
        return summed  # type: ignore[no-any-return]

    @contextmanager
    def undone(self) -> Iterator[None]:
        """What threads add within it does not count."""
        before = self.totals()
        try:
            yield
        finally:
            for name, total in self.totals().items():
                self.own_totals()[name] -= total - before[name]  # type: ignore[assignment]

    def note_wait(self, asked: float, starts_epoch: bool) -> None:
        now = perf_counter()
        self.wait_seconds += now - asked
        if starts_epoch:
            self.origin += asked - self.last_seen
            self.epochs += 1
            if self.epochs == 1:
                self.startup_seconds, self.totals_at_startup = now - asked, Counter(self.totals())
            else:
                self.stall_seconds += now - asked
        self.last_seen = now


class _Here(threading.local):
    meter: Meter | None = None
    totals: Any = None
    stage: str | None = None
    since = 0.0
    faults = -1


_here = _Here()


def current_meter() -> Meter | None:
    return _here.meter


def report_to(meter: Meter | None) -> Meter | None:
    """Make this thread's stages count for ``meter``. Returns the one that they counted for."""
    before, _here.meter = _here.meter, meter
    _here.totals = meter and meter.own_totals()
    return before


def count(name: str | StepsOfField, amount: float) -> None:
    if _here.totals is not None:
        _here.totals[name] += amount


def reassign(name: str, seconds: float) -> None:
    """So much of the stage under way was really another's."""
    if _here.stage is not None:
        seconds = min(seconds, perf_counter() - _here.since)
        count(name, seconds)
        _here.since += seconds


def is_traced() -> bool:
    return is_profiling() or torch.cuda.is_initialized()  # type: ignore[no-untyped-call]


class named_range:
    """In torch.profiler while that runs, and in NVTX once CUDA is up."""

    __slots__ = ("_name", "_nvtx", "_record")

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._record: Any = None
        self._nvtx: bool = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        if self._nvtx:
            torch.cuda.nvtx.range_push(f"dali_adapt.{self._name}")  # type: ignore[no-untyped-call]
        if is_profiling():
            self._record = profiler.record_function(f"dali_adapt.{self._name}")
            self._record.__enter__()

    def __exit__(self, *_: object) -> None:
        if self._record is not None:
            self._record.__exit__(None, None, None)
        if self._nvtx:
            torch.cuda.nvtx.range_pop()  # type: ignore[no-untyped-call]


class timed(named_range):
    """Counts the time within it, less that of the stages within it."""

    __slots__ = ("_outer",)

    def __enter__(self) -> None:
        self._outer = _switch(self._name)
        super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        _switch(self._outer)


class touching_pages(timed):
    """Mapped rows come from storage only when they are touched. That wait counts as reading."""

    __slots__ = ("_off_processor",)

    def __enter__(self) -> None:
        super().__enter__()
        self._off_processor = _here.since - thread_time()

    def __exit__(self, *_: object) -> None:
        waited = perf_counter() - thread_time() - self._off_processor
        if waited > _SECONDS_WORTH_ASKING_THE_KERNEL:
            before, _here.faults = _here.faults, major_faults()
            if _here.faults > before >= 0:
                reassign(READ, waited)
        super().__exit__()


def _switch(name: str | None) -> str | None:
    here, now = _here, perf_counter()
    before = here.stage
    if before is not None and here.totals is not None:
        here.totals[before] += now - here.since
    here.stage, here.since = name, now
    return before
