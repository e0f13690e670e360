"""Cutting an epoch into slabs: the rows of one or more batches, read and transformed together."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..order.shuffle import EpochOrder, Stretch, rows_of
from ..rows.ranges import checked_rows, listed_on
from ..sources.windows import Window
from .base import Failure

# From a way to get a stretch of the epoch's rows to the window that will keep them.
MakeWindow = Callable[[Callable[[], np.ndarray]], Window]

MOST_BATCHES_IN_A_SLAB = 128
_MOST_SAMPLED_AHEAD = 1 << 20
_ROWS_LISTED_AT_ONCE = 4096


class Slab(NamedTuple):
    sizes: list[int]  # of its batches
    # Its row numbers, computed on a device if one is given. A reader thread calls it, to shuffle.
    rows: Callable[..., Any]
    windows: tuple[Window, ...] = ()

    def cut(self, batches: int) -> tuple[Slab, Slab]:
        """So many of its first batches, and the rest."""
        first, rest = np.split(self.rows(), [sum(self.sizes[:batches])])
        return (
            Slab(self.sizes[:batches], partial(listed_on, first), self.windows),
            Slab(self.sizes[batches:], partial(listed_on, rest), self.windows),
        )


class OwnSchedule:
    """The loader's own order, at these positions."""

    def __init__(
        self,
        order: EpochOrder,
        spans: list[range],
        batch_size: int,
        make_window: MakeWindow | None = None,
    ) -> None:
        self._stretches = order.stretches(spans)
        self._left = sum(map(len, spans))
        self._batch_size = batch_size
        self._make_window = make_window
        self._ahead: deque[tuple[Stretch, Window | None]] = deque()
        self._used = 0  # of the first stretch ahead

    def take(self, most_batches: int) -> Slab | None:
        """What comes next, or None at the end of the epoch."""
        if not self._left:
            return None
        size = self._batch_size
        if self.upcoming_windows():  # go no further than the first batch that leaves the window
            most_batches = min(most_batches, -(-(self._ahead[0][0].length - self._used) // size))
        wanted = min(most_batches * size, self._left)
        self._left -= wanted
        whole, rest = divmod(wanted, size)
        pieces, windows = [], []
        while wanted:
            self._look_ahead(1)
            stretch, window = self._ahead[0]
            stop = min(self._used + wanted, stretch.length)
            pieces.append(partial(stretch.rows, self._used, stop))
            windows += [window] if window else []
            wanted -= stop - self._used
            self._used = stop % stretch.length
            if not self._used:
                self._ahead.popleft()
        sizes = [size] * whole + ([rest] if rest else [])
        return Slab(sizes, partial(rows_of, pieces), tuple(windows))

    def upcoming_windows(self) -> list[Window]:
        """The next two windows, at most, that slabs will need."""
        self._look_ahead(2)
        return [window for _, window in self._ahead if window]

    def _look_ahead(self, count: int) -> None:
        make = self._make_window
        for stretch in itertools.islice(self._stretches, max(0, count - len(self._ahead))):
            self._ahead.append((stretch, make and make(partial(stretch.rows, 0, stretch.length))))


def listed_rows(order: EpochOrder, spans: list[range], batch_size: int) -> Iterator[list[int]]:
    """The rows of some whole batches at a time, as Python's integers."""
    schedule = OwnSchedule(order, spans, batch_size)
    while slab := schedule.take(max(1, _ROWS_LISTED_AT_ONCE // batch_size)):
        yield slab.rows().tolist()


class SampledSchedule:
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
        return Slab(list(map(len, taken)), partial(listed_on, np.concatenate(taken)), windows)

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


Schedule = OwnSchedule | SampledSchedule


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
