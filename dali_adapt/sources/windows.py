"""Decoded rows kept in memory: all of a column for good, or one window of an epoch."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from ..rows.ranges import Picked, RowSet, concatenate, range_of, storage_order
from ..runtime.buffers import Allocate, allocate_unpooled
from ..runtime.meter import WAIT, stage
from ..runtime.threads import Once, Workers
from .column import Column, band_starts

_PART_BYTES = 1 << 20
_WAITING, _BUSY, _DONE, _FAILED = range(4)


class Store:
    """Some rows of a column, decoded part by part by whichever thread gets there first.

    No part cuts through a band, so each chunk is decoded once.
    """

    def __init__(self, column: Column, rows: RowSet) -> None:
        self.rows = rows
        self._column = column
        self._values = allocate_unpooled((len(rows), *column.row_type.shape), column.row_type.dtype)
        cuts = np.arange(0, len(rows), max(1, _PART_BYTES // max(1, column.row_bytes)))
        cuts = rows.places(band_starts(column.edges, column.heights, rows.at(cuts)))
        self._edges = np.append(np.unique(cuts), len(rows))
        self._states = np.full(len(self._edges) - 1, _WAITING, np.uint8)
        self._parts_done = 0
        self._next_part = 0
        self._changed = threading.Condition()

    def pick(self, places: np.ndarray) -> Picked:
        if self._parts_done < len(self._states):
            self._ensure(places)
        return Picked(self._values, places, borrowed=True)

    def fill_next(self) -> bool:
        """Decode one more part, if any is left."""
        while (part := self._next_part) < len(self._states):
            self._next_part = part + 1
            if self._fill(part):
                return True
        return False

    def _ensure(self, places: np.ndarray) -> None:
        parts = range_of(self._edges, places)
        for part in np.unique(parts[self._states[parts] == _WAITING]).tolist():
            self._fill(part)
        with stage(WAIT), self._changed:
            self._changed.wait_for(lambda: not (self._states[parts] == _BUSY).any())
        # Only these rows, so that a fault reaches just the batches that it belongs to.
        again, _ = storage_order(places[self._states[parts] == _FAILED])
        if len(again):
            self._values[again] = self._column.pick(self.rows.at(again), np.empty).gather()

    def _fill(self, part: int) -> bool:
        with self._changed:
            if self._states[part] != _WAITING:
                return False
            self._states[part] = _BUSY
        start, stop = self._edges[part : part + 2]
        rows = self.rows.at(np.arange(start, stop))
        state = _FAILED
        try:
            self._column.check_files(rows)
            self._column.read_checked(rows, self._values[start:stop])
            state = _DONE
        except Exception:
            pass  # raised again for the batches that need these rows
        finally:
            with self._changed:
                self._states[part] = state
                self._parts_done += state == _DONE
                self._changed.notify_all()
        return True


class Window:
    """The stores for a stretch of an epoch. They are freed with the last slab that needs them."""

    def __init__(self, find_rows: Callable[[], dict[Column, RowSet]]) -> None:
        self.stores = Once(lambda: {c: Store(c, rows) for c, rows in find_rows().items()})
        self._filling = False

    def fill_when_idle(self, workers: Workers) -> None:
        if self._filling:
            return
        self._filling = True
        wanted = weakref.ref(self)

        def fill_one_part() -> bool:
            window = wanted()
            return window is not None and any(s.fill_next() for s in window.stores().values())

        for _ in range(workers.count):
            workers.when_idle(fill_one_part)


class Kept:
    """Serves a slab's rows from the windows that it lies in."""

    def __init__(self, windows: Sequence[Window], allocate: Allocate) -> None:
        self._windows = windows
        self._allocate = allocate

    def pick(self, column: Column, rows: np.ndarray) -> Picked | None:
        pieces, positions = [], []
        left = np.arange(len(rows))
        for window in self._windows:
            if (store := window.stores().get(column)) is None:
                continue
            places = store.rows.places(rows[left])
            held = store.rows.at(places) == rows[left]
            if held.any():
                pieces.append(store.pick(places[held]))
                positions.append(left[held])
                left = left[~held]
        if len(left) or not pieces:
            return None
        if len(pieces) == 1:
            return pieces[0]
        return Picked(concatenate(pieces, self._allocate), np.argsort(np.concatenate(positions)))
