"""Decoded rows kept in memory: all of a column for good, or one window of an epoch."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from ..rows.dense import DenseRows
from ..rows.ragged import RaggedRows
from ..rows.ranges import RowSet, range_of
from ..rows.slab import Rows, as_ragged, concatenate
from ..runtime.buffers import Allocate, AppendBuffer, allocate_unpooled
from ..runtime.meter import WAIT, timed
from ..runtime.threads import Once, ThreadPool
from .column import Column

_PART_BYTES = 1 << 20
_WAITING, _BUSY, _DONE, _FAILED = range(4)


class DecodedRows:
    """Some rows of a column, decoded part by part by whichever thread gets there first.

    No part cuts through a chunk, so each is decoded once.
    """

    def __init__(self, column: Column, rows: RowSet) -> None:
        self.rows = rows
        self._column = column
        self._kept = (_KeptRagged if column.row_type.ragged else _KeptDense)(column, len(rows))
        cuts = np.arange(0, len(rows), max(1, _PART_BYTES // max(1, column.row_bytes)))
        cuts = rows.places(column.chunking.start_of(rows.at(cuts)))
        self._edges = np.append(np.unique(cuts), len(rows))
        self._states = np.full(len(self._edges) - 1, _WAITING, np.uint8)
        self._parts_done = 0
        self._next_part = 0
        self._read_alone: set[int] = set()  # places in parts that have failed
        self._changed = threading.Condition()

    def pick(self, places: np.ndarray) -> Rows:
        if self._parts_done < len(self._states):
            parts = range_of(self._edges, places)
            for part in np.unique(parts[self._states[parts] == _WAITING]).tolist():
                self._fill(part)
            with timed(WAIT), self._changed:
                self._changed.wait_for(lambda: not (self._states[parts] == _BUSY).any())
            # Only these rows, so that a fault reaches just the batches that it belongs to.
            if again := set(places[self._states[parts] == _FAILED].tolist()) - self._read_alone:
                self._kept.read(self.rows.at(wanted := np.array(sorted(again))), wanted)
                self._read_alone |= again
        return cast(Rows, self._kept.rows).take(places)

    def fill_next(self) -> bool:
        """Decode one more part, if any is left."""
        while (part := self._next_part) < len(self._states):
            self._next_part = part + 1
            if self._fill(part):
                return True
        return False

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
            self._kept.read(rows, slice(start, stop))
            state = _DONE
        except Exception:
            pass  # raised again for the batches that need these rows
        finally:
            with self._changed:
                self._states[part] = state
                self._parts_done += state == _DONE
                self._changed.notify_all()
        return True


class _KeptDense:
    def __init__(self, column: Column, count: int) -> None:
        self._column = column
        values = allocate_unpooled((count, *column.row_type.shape), column.row_type.dtype)
        self.rows: Any = DenseRows(values, borrowed=True)

    def read(self, rows: np.ndarray, places: slice | np.ndarray) -> None:
        if isinstance(places, slice):
            self._column.read_checked(rows, lambda *_: self.rows.base[places])
        else:
            self.rows.base[places] = self._column.read_checked(rows, np.empty).gather()


class _KeptRagged:
    """Parts lie end to end, in the order in which they were finished."""

    rows: Any = None

    def __init__(self, column: Column, count: int) -> None:
        self._column = column
        self._starts = np.zeros((count, *column.row_type.shape), np.int64)
        self._values = AppendBuffer(2 * count * column.row_bytes)  # untouched pages cost nothing
        self._lock = threading.Lock()

    def read(self, rows: np.ndarray, places: slice | np.ndarray) -> None:
        part = as_ragged(self._column.read_checked(rows, np.empty)).compacted()
        with self._lock:
            self._starts[places] = part.starts + len(self._values.contents(part.dtype))
            self._values.append(part.values)
            axes = part.shapes.shape[-1]
            shapes = self.rows.shapes if self.rows else np.zeros((*self._starts.shape, axes), int)
            shapes[places] = part.shapes
            self.rows = RaggedRows(self._values.contents(part.dtype), self._starts, shapes)


class Window:
    """The decoded rows for a stretch of an epoch, freed with the last slab that needs them."""

    def __init__(self, find_rows: Callable[[], dict[Column, RowSet]]) -> None:
        self.columns = Once(lambda: {c: DecodedRows(c, rows) for c, rows in find_rows().items()})
        self._filling = False

    def fill_when_idle(self, threads: ThreadPool) -> None:
        if self._filling:
            return
        self._filling = True
        wanted = weakref.ref(self)

        def fill_one_part() -> bool:
            window = wanted()
            return window is not None and any(s.fill_next() for s in window.columns().values())

        for _ in range(threads.count):
            threads.when_idle(fill_one_part)


def pick_from(
    windows: Sequence[Window], column: Column, rows: np.ndarray, allocate: Allocate
) -> Rows | None:
    """A slab's rows from the windows that it lies in, or None unless they hold them all."""
    pieces, positions = [], []
    left = np.arange(len(rows))
    for window in windows:
        if (decoded := window.columns().get(column)) is None:
            continue
        places = decoded.rows.places(rows[left])
        held = decoded.rows.at(places) == rows[left]
        if held.any():
            pieces.append(decoded.pick(places[held]))
            positions.append(left[held])
            left = left[~held]
    if len(left) or not pieces:
        return None
    restore = np.argsort(np.concatenate(positions)) if len(pieces) > 1 else None
    return concatenate(pieces, allocate).take(restore)
