"""Timing an iterable in turns, so that what it does ahead neither helps it nor hurts its rival."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from ..rows.nested import rows_in
from ..runtime.torch_private import shut_down_workers, take_persistent_iterator
from .baselines import Baseline, on_device

TrainingStep = Callable[[Any], object]

_MOST_MOMENTS = 200


class Timing(NamedTuple):
    rows: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.rows / self.seconds


class Runner:
    """Iterates epoch after epoch, as a training loop would."""

    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device,
        *,
        moves: bool = False,
        processes: int = 0,
        paused: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """``moves``: whether batches have yet to be moved to the device."""
        self.moments: list[tuple[float, float, float]] = []  # asked, got and done, in the last run
        self._batches = _endless(loader, device if moves else None)
        self._device = device
        self._data_loader = loader.loader if isinstance(loader, Baseline) else loader
        self._batch_size = getattr(loader, "batch_size", None)
        self._counts_by_size: bool | None = None
        self._processes = processes
        self._queued = processes * (getattr(loader, "prefetch_factor", None) or 2)
        self._paused = paused
        self._resting = contextlib.ExitStack()

    def turn(self, seconds: float, step: TrainingStep | None) -> Timing:
        """Threads are paused between turns. Worker processes cannot be, so what they have queued
        is not timed, and they get time to fill the queue again before the rival's turn."""
        self._resting.close()
        self._run(0, step, self._queued)
        started = time.perf_counter()
        rows, count, in_steps = self._run(seconds, step, 1)
        self._resting.enter_context(self._paused())
        elapsed = time.perf_counter() - started
        if elapsed - in_steps > in_steps / 10:
            time.sleep(self._queued * elapsed / count)
        return Timing(rows, elapsed)

    def trial(self, seconds: float, step: TrainingStep | None) -> float:
        """Rows a second, from a first and only run."""
        self._run(seconds / 3, step, 1)
        started = time.perf_counter()
        rows, _, _ = self._run(seconds, step, 1)
        return rows / (time.perf_counter() - started)

    def step_alone(self, seconds: float, step: TrainingStep) -> float:
        """Rows a second, with each batch there before the clock starts."""
        self._resting.close()
        rows, spent, deadline = 0, 0.0, time.perf_counter() + seconds
        while not spent or time.perf_counter() < deadline:
            batch = next(self._batches)
            rows += self._rows_in(batch)
            with self._paused():
                self._synchronize()
                started = time.perf_counter()
                step(batch)
                self._synchronize()
                spent += time.perf_counter() - started
        self._resting.enter_context(self._paused())
        return rows / spent

    def _run(
        self, seconds: float, step: TrainingStep | None, fewest: int
    ) -> tuple[int, int, float]:
        """Rows, batches, and the seconds spent in the step."""
        rows, count, in_steps, self.moments = 0, 0, 0.0, []
        burst = max(1, self._processes)  # workers deliver one batch each at about the same time
        started = done = time.perf_counter()
        while count < fewest or done - started < seconds or count % burst:
            asked, batch = done, next(self._batches)
            rows, count = rows + self._rows_in(batch), count + 1
            got = done = time.perf_counter()
            if step:
                step(batch)
                done = time.perf_counter()
                in_steps += done - got
            if count <= _MOST_MOMENTS:
                self.moments.append((asked - started, got - started, done - started))
            del batch
        self._synchronize()
        return rows, count, in_steps

    def close(self) -> None:
        self._resting.close()
        self._batches.close()
        if isinstance(self._data_loader, DataLoader):  # a traceback may keep its workers alive
            shut_down_workers(take_persistent_iterator(self._data_loader))

    def _rows_in(self, batch: Any) -> int:
        """Along the first axis, unless the first batch shows that this is not the batch's."""
        rows = rows_in(batch)
        if self._counts_by_size is None:
            self._counts_by_size = type(self._batch_size) is int and rows > self._batch_size
        return self._batch_size if self._counts_by_size else rows  # type: ignore[return-value]

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _endless(loader: Iterable[Any], move_to: torch.device | None) -> Any:
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch if move_to is None else on_device(batch, move_to)
        if empty:
            raise ValueError(
                f"A {type(loader).__name__} yields no batch, so it cannot be timed. compare needs "
                "something that can be iterated again and again, over data that has rows."
            )
