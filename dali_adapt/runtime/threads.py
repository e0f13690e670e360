"""The reader threads."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

from ..errors import TimedOut, closed_error
from .meter import current_meter, report_to
from .process import Owner, first_at_exit

Value = TypeVar("Value")

_POLL_SECONDS = 0.2
_JOIN_SECONDS = 5.0  # a read that never returns must not keep close() or exit from returning
_running: weakref.WeakSet[ThreadPool] = weakref.WeakSet()


class Once(Generic[Value]):
    """A value that is computed by whichever thread needs it first."""

    def __init__(self, compute: Callable[[], Value]) -> None:
        self._compute: Callable[[], Value] | None = compute
        self._lock = threading.Lock()

    def __call__(self) -> Value:
        with self._lock:
            if self._compute is not None:
                self._value = self._compute()
                self._compute = None
        return self._value


class Job(Generic[Value]):
    """Work for a reader thread. Lighter than a Future, whose lock the collector could re-enter."""

    def __init__(self, work: Callable[[], Value]) -> None:
        self._work: Callable[[], Value] | None = work
        self._outcome: list[Value] = []
        self._error: BaseException | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        work, self._work = self._work, None
        try:
            if work is not None:
                self._outcome.append(work())
        except BaseException as error:  # raised again by result()
            self._error = error
        self._unfinished.release()

    def cancel(self) -> None:
        self._work = None

    def wait(self, seconds: float) -> bool:
        if not self._outcome and self._error is None:
            self._unfinished.acquire(timeout=seconds)
        return bool(self._outcome) or self._error is not None

    def result(self) -> Value:
        if self._error is not None:
            raise self._error
        return self._outcome[0]


class ThreadPool:
    """Threads that run jobs in order, and chores whenever no job is waiting. With no threads, a
    job is run by whoever waits for it.

    The garbage collector may call ``close`` on any thread, so nothing here takes a lock.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.closed = False
        self._is_paused = False
        self._deadline = math.inf  # for the threads to end, once they have been told to
        self._owner = Owner()
        self._meter = current_meter()
        self._jobs: deque[Callable[[], None]] = deque()
        self._chores: deque[Callable[[], None]] = deque()
        self._tickets: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name=f"dali_adapt-reader-{n}", daemon=True)
            for n in range(count)
        ]
        _running.add(self)
        first_at_exit(_close_all)
        for thread in self._threads:
            thread.start()

    def submit(self, job: Job[Value]) -> None:
        if self.count:
            self._jobs.append(job.run)
            self._tickets.put(None)

    def when_idle(self, chore: Callable[[], bool]) -> None:
        """Call ``chore`` in spare moments until it returns False.

        Chores only do early what a job would do anyway, so their errors are left for that job.
        """

        def step() -> None:
            try:
                again = chore()
            except Exception:
                again = False
            if again and not self.closed:
                self._chores.appendleft(Job(step).run)
                self._tickets.put(None)

        self._chores.append(Job(step).run)
        self._tickets.put(None)

    def wait_for(self, job: Job[Value], timeout: float = 0) -> None:
        if not self.count and not job.wait(0):
            job.run()
        deadline = time.monotonic() + timeout
        while not job.wait(min(_POLL_SECONDS, timeout or _POLL_SECONDS)):
            if self.closed:
                raise closed_error()
            if timeout and time.monotonic() >= deadline:
                raise TimedOut(f"DaliLoader timed out after {timeout} seconds")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Entered once every thread has finished what it was doing."""
        if self._is_paused:
            yield
            return
        idle, resumed, self._is_paused = threading.Semaphore(0), threading.Event(), True

        def hold() -> None:
            idle.release()
            while not (self.closed or resumed.wait(_POLL_SECONDS)):
                pass

        try:
            for _ in self._threads:
                self._jobs.appendleft(hold)
                self._tickets.put(None)
            for _ in self._threads:
                while not (self.closed or idle.acquire(timeout=_POLL_SECONDS)):
                    pass
            yield
        finally:
            self._is_paused = False
            resumed.set()

    def close(self) -> None:
        self.stop()
        if not self._owner.is_here or threading.current_thread() in self._threads:
            return
        for thread in self._threads:
            if thread.ident is not None:
                thread.join(max(0.0, self._deadline - time.monotonic()))

    def stop(self, *, is_hung: bool = False) -> None:
        seconds = 0 if is_hung else _JOIN_SECONDS
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self.closed = True
        self._jobs.clear()
        self._chores.clear()
        for _ in self._threads:
            self._tickets.put(None)

    def _serve(self) -> None:
        report_to(self._meter)
        with contextlib.suppress(AttributeError, OSError):  # so that waking it spares the loop
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        while not self.closed:
            self._tickets.get()
            self._run_one()

    def _run_one(self) -> None:
        for waiting in (self._jobs, self._chores):
            try:
                work = waiting.popleft()
            except IndexError:
                continue
            work()
            return


def asked_to_stop() -> bool:
    """Whether this is a reader thread whose loader has been closed."""
    thread = threading.current_thread()
    return any(pool.closed and thread in pool._threads for pool in list(_running))


def in_threads(
    work: Callable[[Any], Value], items: Iterable[Any], count: int, timeout: float = 0
) -> Iterator[Value]:
    """``map``, a bounded number of items ahead."""
    pool = ThreadPool(count)
    jobs: deque[Job[Value]] = deque()
    items = iter(items)
    try:
        while True:
            for item in itertools.islice(items, count + 1 - len(jobs)):
                jobs.append(Job(partial(work, item)))
                pool.submit(jobs[-1])
            if not jobs:
                return
            pool.wait_for(jobs[0], timeout)
            yield jobs.popleft().result()
    except TimedOut:
        pool.stop(is_hung=True)  # its read has been waited for already
        raise
    finally:
        pool.close()


def _close_all() -> None:
    running = list(_running)
    for pool in running:
        pool.stop()
    for pool in running:
        pool.close()
