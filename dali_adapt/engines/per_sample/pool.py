"""Who calls one ``T.PerSample`` function: the thread that asks, more threads, or processes."""

from __future__ import annotations

import queue
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...errors import closed_error
from ...rows.dtypes import OBJECT, objects
from ...runtime.buffers import Allocate
from ...runtime.process import Owner
from ...runtime.threads import Job, ThreadPool
from ...transforms.per_sample import Fault, PerSample
from .processes import SampleProcess

_MOST_PIECE_BYTES = 4 << 20


class FunctionPool:
    """Each process has a thread that feeds it. Without processes, ``threads`` share the samples,
    and with none of those either, whoever asks does the work."""

    def __init__(self, step: PerSample, threads: int, context: Any) -> None:
        self._step, self._owner = step, Owner()
        self._idle: queue.SimpleQueue[SampleProcess] = queue.SimpleQueue()
        pools: list[ThreadPool] = []  # no cycle, so that dropping a loader frees all at once
        self._processes = [
            SampleProcess(step, context, lambda: pools[0].closed) for _ in range(step.processes)
        ]
        try:
            for process in self._processes:  # before there are threads for a fork to leave behind
                process.start()
                self._idle.put(process)
        except BaseException:
            for process in self._processes:
                process.close()
            raise
        self._threads = ThreadPool(step.processes or threads)
        pools.append(self._threads)

    def call_each(
        self, fields: list[np.ndarray], seeds: np.ndarray, field_bytes: int, allocate: Allocate
    ) -> list[np.ndarray] | Fault:
        """As ``PerSample._call_each``."""
        threads, count = self._threads, len(seeds)
        if not threads.count:
            return self._step._call_each(fields, seeds, self._check_open, allocate)
        rounds = field_bytes // (threads.count * _MOST_PIECE_BYTES) + 1
        size = -(-count // (threads.count * rounds))
        starts, call = range(0, count, size), self._caller()
        jobs = [
            Job(partial(call, [field[at : at + size] for field in fields], seeds[at : at + size]))
            for at in starts
        ]
        pieces = []
        try:
            for job in jobs:
                threads.submit(job)
            for start, job in zip(starts, jobs, strict=True):
                threads.wait_for(job)
                if isinstance(piece := job.result(), Fault):
                    return piece._replace(place=start + piece.place)
                pieces.append(piece)
        finally:
            for job in jobs:
                job.cancel()
        return [_joined(field, allocate) for field in zip(*pieces, strict=True)]

    def stop(self) -> None:
        self._threads.stop()
        if self._owner.is_here:
            for process in self._processes:
                process.kill()

    def close(self) -> None:
        self.stop()
        self._threads.close()
        if self._owner.is_here:
            for process in self._processes:
                process.close()

    def _caller(self) -> Callable[[list[np.ndarray], np.ndarray], list[np.ndarray] | Fault]:
        if self._processes:
            return self._in_a_process
        return partial(self._step._call_each, before_each=self._check_open)

    def _in_a_process(self, fields: list[np.ndarray], seeds: np.ndarray) -> Any:
        process = self._idle.get()
        try:
            return process.call_each(fields, seeds)
        finally:
            self._idle.put(process)

    def _check_open(self, _: int) -> None:
        if self._threads.closed:
            raise closed_error()


def _joined(pieces: tuple[np.ndarray, ...], allocate: Allocate) -> np.ndarray:
    first = pieces[0]
    if len(pieces) == 1:
        return first
    if first.dtype != OBJECT and len({(one.dtype, one.shape[1:]) for one in pieces}) == 1:
        out = allocate((sum(map(len, pieces)), *first.shape[1:]), first.dtype)
        return np.concatenate(pieces, out=out)
    return np.concatenate(
        [p if p.dtype == OBJECT else objects([p[n, ...] for n in range(len(p))]) for p in pieces]
    )
