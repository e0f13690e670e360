"""One pass over a loader."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from ..engines.base import EpochStream, Failure, Pending
from ..errors import TimedOut, closed_error
from ..kernels.library import end_the_delay, warn_of_loading_problem
from ..order.position import Progress, Tracker
from ..runtime.meter import CALLABLES, WAIT, Meter, is_traced, named_range, report_to
from ..runtime.process import Owner

Begin = Callable[[], tuple[EpochStream, Progress, Tracker]]

_NOTHING = object()


class BatchIterator:
    """Costs nothing until its first ``next()``, which fixes its epoch."""

    _finish: Callable[[Any], Any]
    _progress: Progress
    _tracker: Tracker
    _is_emptied = False

    def __init__(
        self,
        begin: Begin,
        count: Callable[[], int],
        meter: Meter,
        batch_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        self._batch_transform = batch_transform
        self._meter, self._number = meter, 0
        self._begin: Begin | None = begin
        self._count = count
        self._stream: EpochStream | None = None
        self._owner = Owner()
        self._ready: deque[Pending] = deque()
        self._lock = threading.Lock()
        self._interrupted = False

    def __iter__(self) -> BatchIterator:
        return self

    @property
    def progress(self) -> Progress:
        """Known from the first ``next()`` on."""
        return self._progress

    @property
    def holds_batches(self) -> bool:
        return bool(self._ready)

    def drop_batches(self) -> None:
        """For a loader that is closed. The next ``next()`` says so."""
        self._is_emptied = True
        self._ready.clear()

    def __len__(self) -> int:
        return self._count()

    def __next__(self) -> Any:
        try:
            unfinished, rows, _ = self._ready.popleft()
        except IndexError:
            unfinished = _NOTHING
        if unfinished is _NOTHING:
            unfinished, rows, _ = self._wait_for_more()
        meter = self._meter
        meter.last_seen = perf_counter()
        progress = self._tracker.latest = self._progress
        progress.steps += 1
        try:
            if type(unfinished) is Failure:
                raise unfinished.error
            batch = self._finish(unfinished)
            meter.batches += 1
            meter.rows += rows
            return batch
        except StopIteration as error:  # it would end the epoch without a word
            raise RuntimeError("A dataset or a transform raised StopIteration") from error
        except KeyboardInterrupt:
            progress.steps -= 1
            self._break_off(interrupted=True)
            raise
        finally:
            del unfinished  # an error that its own traceback refers to would keep the loader alive

    def __del__(self) -> None:
        if hasattr(self, "_progress"):  # it has begun; Ctrl-C may even have ended __init__
            self._progress.dropped = True
            if self._stream is not None and self._meter.epochs == self._number:
                self._meter.last_seen = perf_counter()  # the step before a break counts too

    def __deepcopy__(self, _: Any) -> BatchIterator:
        """One that cannot be used, so that what holds it, such as a Trainer, can be copied."""
        return BatchIterator(_refuse_copy, _refuse_copy, Meter())

    def __reduce__(self) -> Any:
        raise TypeError("An iterator over a DaliLoader cannot be pickled; pickle the loader")

    def _wait_for_more(self) -> Pending:
        if self._is_emptied:
            raise closed_error()
        if self._begin is None and self._stream is None and not self._interrupted:
            raise StopIteration
        asked, starts_epoch = perf_counter(), self._begin is not None
        outer = report_to(self._meter)
        try:
            with named_range(WAIT):
                return self._refill()
        finally:
            report_to(outer)
            self._meter.note_wait(asked, starts_epoch)
            self._number = self._meter.epochs if starts_epoch else self._number

    def _refill(self) -> Pending:
        if self._stream is not None and not self._owner.is_here:
            raise RuntimeError(
                "This iterator was started before the process forked, and its threads did not come "
                "along. Call iter(loader) again in this process."
            )
        with self._lock:
            if self._begin is not None:
                self._stream, self._progress, self._tracker = self._begin()
                self._finish, self._owner, self._begin = self._stream.finish, Owner(), None
                if (last := self._batch_transform) is not None:
                    self._finish = partial(_transformed, self._finish, last)
                if self._stream.runs_callables or last is not None:
                    self._finish = partial(_timed, self._finish, self._meter)
            while not self._ready:
                if self._interrupted:
                    self._interrupted = False
                    raise RuntimeError(
                        "This iterator was interrupted while it was making a batch, and cannot go "
                        "on. To finish the epoch, call loader.load_state_dict(loader.state_dict()) "
                        "and iterate again."
                    )
                if self._stream is None:
                    raise StopIteration
                self._take(self._stream)
            return self._ready.popleft()

    def _take(self, stream: EpochStream) -> None:
        warn_of_loading_problem()
        stream.wait()
        end_the_delay()
        try:
            if taken := stream.take():
                self._ready.extend(taken)
            else:
                self._progress.ended = True
                self._break_off(interrupted=False)
        except TimedOut:
            raise
        except BaseException as error:
            self._break_off(interrupted=not isinstance(error, Exception))
            raise

    def _break_off(self, interrupted: bool) -> None:
        self._ready.clear()
        self._stream, self._finish, self._interrupted = None, list, interrupted


def _refuse_copy() -> Any:
    raise TypeError("A copy of an iterator over a DaliLoader gives no batches; iterate the loader")


def _transformed(finish: Callable[[Any], Any], last: Callable[[Any], Any], unfinished: Any) -> Any:
    if (batch := last(finish(unfinished))) is None:
        raise TypeError(
            "batch_transform returned None. It must return what the loop is to get, even if it "
            "changes the batch in place."
        )
    return batch


def _timed(finish: Callable[[Any], Any], meter: Meter, unfinished: Any) -> Any:
    asked = meter.last_seen
    try:
        if not is_traced():
            return finish(unfinished)
        with named_range(CALLABLES):
            return finish(unfinished)
    finally:
        meter.last_seen = now = perf_counter()
        meter.callable_seconds += now - asked
