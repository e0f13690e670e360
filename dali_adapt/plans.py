"""Cutting an epoch into slabs: the rows of one or more batches, read and transformed together."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from .keeping import Once, Window
from .order import Draw, Order
from .rows import checked_rows

# From a way to get a stretch of the epoch's rows to the window that will keep them.
MakeWindow = Callable[[Callable[[], np.ndarray]], Window]

_MOST_SAMPLED_AHEAD = 1 << 20


class Failure(NamedTuple):
    """Takes the place of a batch."""

    error: BaseException


class Slab(NamedTuple):
    sizes: list[int]  # of its batches
    rows: Callable[[], np.ndarray]  # for a reader thread to call: it may have to shuffle first
    windows: tuple[Window, ...] = ()


class Plan(Protocol):
    def take(self, most_batches: int) -> Slab | Failure | None:
        """What comes next, or None at the end of the epoch."""

    def upcoming_windows(self) -> list[Window]:
        """The next two windows, at most, that slabs will need."""


class OwnPlan:
    """The loader's own order."""

    def __init__(
        self,
        order: Order,
        draw: Draw,
        batch_size: int,
        drop_last: bool,
        make_window: MakeWindow | None,
    ) -> None:
        self.shuffled = Once(lambda: order.rows(draw))
        self._batch_size = batch_size
        self._position = 0
        self._stop = order.length - order.length % batch_size * drop_last
        self._make_window = make_window
        edges = order.window_edges(draw).tolist() if make_window else []
        self._stretches = (pair for pair in itertools.pairwise(edges) if pair[0] < pair[1])
        self._windows: deque[tuple[int, Window]] = deque()  # with the position where each ends

    def take(self, most_batches: int) -> Slab | None:
        start, size = self._position, self._batch_size
        if start >= self._stop:
            return None
        if self.upcoming_windows():  # go no further than the first batch that leaves the window
            most_batches = min(most_batches, -(-(self._windows[0][0] - start) // size))
        stop = min(start + most_batches * size, self._stop)
        windows = []
        while self.upcoming_windows():
            end, window = self._windows[0]
            windows.append(window)
            if end <= stop:
                self._windows.popleft()
            if end >= stop:
                break
        self._position = stop
        whole, rest = divmod(stop - start, size)
        return Slab([size] * whole + [rest] * (rest > 0), self._rows(start, stop), tuple(windows))

    def upcoming_windows(self) -> list[Window]:
        if self._make_window is None or self._position >= self._stop:
            return []
        for start, stop in itertools.islice(self._stretches, 2 - len(self._windows)):
            self._windows.append((stop, self._make_window(self._rows(start, stop))))
        return [window for _, window in self._windows]

    def _rows(self, start: int, stop: int) -> Callable[[], np.ndarray]:
        shuffled = self.shuffled

        def rows() -> np.ndarray:
            order = shuffled()
            return np.arange(start, stop) if order is None else order[start:stop].astype(np.int64)

        return rows


class SampledPlan:
    """A user's sampler, followed exactly and advanced only on the caller's thread.

    With windows it is asked for a window's worth of rows ahead, so that their chunks are decoded
    once for all of them.
    """

    def __init__(
        self,
        batches: Iterable[Any],
        length: int,
        origin: str,
        make_window: MakeWindow | None,
        window_rows: int,
    ) -> None:
        self._batches = _checked_batches(batches, length, origin)
        self._make_window = make_window
        self._window_rows = min(window_rows, _MOST_SAMPLED_AHEAD)
        self._groups: deque[tuple[deque[np.ndarray | Failure], tuple[Window, ...]]] = deque()

    def take(self, most_batches: int) -> Slab | Failure | None:
        if not self._groups and not self._draw_group(most_batches):
            return None
        group, windows = self._groups[0]
        taken: list[np.ndarray] = []
        while group and len(taken) < most_batches and isinstance(batch := group[0], np.ndarray):
            taken.append(batch)
            group.popleft()
        failure = None if taken else group.popleft()
        if not group:
            self._groups.popleft()
        if isinstance(failure, Failure):
            return failure
        return Slab(list(map(len, taken)), lambda: np.concatenate(taken), windows)

    def upcoming_windows(self) -> list[Window]:
        if self._make_window is not None and len(self._groups) < 2:
            self._draw_group(1)
        return [window for _, windows in self._groups for window in windows]

    def _draw_group(self, most_batches: int) -> bool:
        group: deque[np.ndarray | Failure] = deque()
        rows = 0
        for batch in self._batches:
            group.append(batch)
            size = len(batch) if isinstance(batch, np.ndarray) and len(batch) else 1
            rows += size
            if rows + size > self._window_rows if self._make_window else len(group) >= most_batches:
                break
        if not group:
            return False
        good = [np.empty(0, np.int64), *(b for b in group if isinstance(b, np.ndarray))]
        make = self._make_window
        self._groups.append((group, (make(lambda: np.concatenate(good)),) if make else ()))
        return True


class Batched:
    """A sampler's indices in lists. Faster than torch's BatchSampler, and it takes any iterable."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        self._sampler = sampler
        self._batch_size = batch_size
        self._drop_last = drop_last

    def __iter__(self) -> Iterator[Any]:
        indices = iter(self._sampler)
        while batch := list(itertools.islice(indices, self._batch_size)):
            if len(batch) == self._batch_size or not self._drop_last:
                yield batch


def _checked_batches(
    batches: Iterable[Any], length: int, origin: str
) -> Iterator[np.ndarray | Failure]:
    try:
        for indices in batches:
            try:
                rows: np.ndarray | Failure = checked_rows(indices, length, origin)
            except (TypeError, ValueError) as error:
                rows = Failure(error)
            yield rows
    except Exception as error:  # the sampler's own, which ends it
        yield Failure(error)
