"""Letting slabs on to the GPU in their order, as far as ``device_memory_limit`` has room.

A reader thread leaves its slab in pinned memory and goes on. No thread ever waits for room: the
slab is given to an upload thread by whichever thread finds that it fits.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from ..runtime.threads import Job, ThreadPool
from .assemble import Assembled
from .base import Failure

FEWEST_BATCHES = 3  # the limit rises to so many
_SLABS_IN_THE_LIMIT = 3  # one with the loop, one that is ready, and one in the making


@dataclass
class _Progress:
    read: Assembled | None = None  # from when it has been read until its upload begins
    held: float | None = None  # its bytes on the device, once it has been let on
    has_rest: bool = False  # some of its batches are still to be read, and come before later slabs


class _Line(NamedTuple):
    jobs: list[weakref.ref[Any]]
    with_the_loop: int  # bytes of batches that the iterator has taken, but not handed over


class SlabJob(Job[Assembled]):
    def __init__(self, work: Callable[[], Assembled], progress: _Progress) -> None:
        super().__init__(work)
        self.progress = progress
        self._claim = threading.Lock()

    def run(self) -> None:
        if self._claim.acquire(blocking=False):  # after a Ctrl-C, it may be submitted again
            super().run()


class Uploads:
    """It refers to slabs weakly, so those of an abandoned iterator are freed and take no room."""

    def __init__(self, limit: int, readers: ThreadPool) -> None:
        self.threads = ThreadPool(readers.count)
        self._limit = limit
        self._readers = readers
        self._lock = threading.Lock()
        # One for each iterator, since several threads may each be waiting for theirs.
        self._lines: weakref.WeakKeyDictionary[object, _Line] = weakref.WeakKeyDictionary()
        self._growth = 1.0  # of batches over their footprints, as a user's DALI graph may cause
        self._peak_per_batch = 1.0

    @property
    def batches_per_slab(self) -> int:
        """The most that leave room for other slabs."""
        return int(self._limit / _SLABS_IN_THE_LIMIT / self._peak_per_batch)

    def submit(self, read: Callable[[], Assembled]) -> Job[Assembled]:
        """The job ends when the batches are on the device. It has to be put in line."""
        progress = _Progress()
        reading = Job(read)
        job = SlabJob(partial(self._upload, progress, reading), progress)
        self._readers.submit(Job(partial(self._read, weakref.ref(job), reading)))
        return job

    def line_up(
        self, iterator: object, jobs: Iterable[Job[Assembled]], taken: Assembled | None = None
    ) -> None:
        """In the order in which its loop will ask. That has had the first batch of ``taken``."""
        line = _Line(list(map(weakref.ref, jobs)), sum(taken.device_bytes[1:]) if taken else 0)
        with self._lock:
            self._lines[iterator] = line
        self._admit()

    def _admit(self) -> None:
        with self._lock:
            for line in list(self._lines.values()):
                self._admit_from(line)

    def _admit_from(self, line: _Line) -> None:
        used: float = line.with_the_loop
        for job in filter(None, (reference() for reference in line.jobs)):
            progress = job.progress
            if progress.held is None:
                if progress.read is None:
                    return
                need = progress.read.footprint.peak * self._growth
                if used and used + need > self._limit:
                    return
                self.threads.submit(job)
                progress.held = need
            used += progress.held
            if progress.has_rest:
                return

    def _read(self, reference: weakref.ref[SlabJob], reading: Job[Assembled]) -> None:
        if reference() is None:
            return
        reading.run()
        if (job := reference()) is not None:
            try:
                read = reading.result()
            except BaseException:  # raised again by the upload
                read = Assembled([])
            job.progress.has_rest, job.progress.read = read.rest is not None, read
            self._admit()

    def _upload(self, progress: _Progress, reading: Job[Assembled]) -> Assembled:
        kept = 0
        try:
            read, progress.read = reading.result(), None
            done = read.uploaded()
            sizes = [_batch_bytes(batch.value) for batch in done.batches]
            if (kept := sum(sizes)) and read.footprint.kept:
                with self._lock:
                    self._limit = max(self._limit, FEWEST_BATCHES * max(sizes))
                    self._growth = max(self._growth, kept / read.footprint.kept)
                    cutting = kept if len(sizes) == 1 else 0  # a copy that larger slabs add
                    peak = read.footprint.peak * self._growth + cutting
                    self._peak_per_batch = peak / len(sizes)
            return done._replace(device_bytes=sizes)
        finally:
            with self._lock:
                progress.held = kept
            self._admit()


def _batch_bytes(values: Any) -> int:
    return 0 if type(values) is Failure else sum(map(_device_bytes, values))


def _device_bytes(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.nbytes if value.is_cuda else 0
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], torch.Tensor):
        return sum(one.nbytes for one in value if one.is_cuda)  # samples, or padded and lengths
    return 0
