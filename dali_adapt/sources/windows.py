"""Decoded rows kept in memory: all of a column for good, or one window of an epoch."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from ..rows.dense import DenseRows
from ..rows.ragged import RaggedRows
from ..rows.ranges import RowSet, consecutive, range_of
from ..rows.slab import Rows, as_ragged, concatenate
from ..rows.sparse import SparseRows
from ..runtime.allowance import OverAllowance, allowance, bytes_left
from ..runtime.buffers import Allocate, AppendBuffer, BufferPool, allocate_unpooled
from ..runtime.meter import WAIT, timed
from ..runtime.threads import Once, ThreadPool
from ..storage.pacing import FETCHED_AT_ONCE_BYTES
from .column import Column

_GROUP_BYTES, _MOST_PARTS_IN_A_GROUP = 1 << 20, 64  # what one thread decodes at a time
_MOST_CHUNKS_IN_A_PART = 32  # a batch waits for every part that it touches
_WAITING, _BUSY, _DONE, _FAILED, _LEFT_OUT = range(5)
LEAST_SLACK = 1.25
_WINDOWS_POOLED = 2.25  # two, with what a pool rounds their sizes up by


class WindowBuffers:
    """A window takes over the memory of one that has gone, since fresh pages are slow to fill."""

    def __init__(self) -> None:
        self._pools: dict[Column, BufferPool] = {}

    def allocate(self, column: Column, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        limit = int(_WINDOWS_POOLED * math.prod(shape) * dtype.itemsize)
        return self._pools.setdefault(column, BufferPool(limit)).allocate(shape, dtype)

    def release(self) -> None:
        self._pools = {}


class DecodedRows:
    """Some rows of a column, decoded part by part by whichever thread gets there first.

    No part cuts through a chunk, so each is decoded once. Rows that vary in size were judged from a
    sample. They may take ``slack`` times that estimate, and parts beyond it are left out.
    """

    def __init__(self, column: Column, rows: RowSet, slack: float, allocate: Allocate) -> None:
        self.rows = rows
        self._column, row_bytes = column, max(1, column.row_bytes)
        self._room = slack * len(rows) * row_bytes + _GROUP_BYTES
        self._kept: _KeptDense | _KeptRagged
        if column.is_sparse or column.row_type.ragged:
            self._kept = _KeptRagged(column, len(rows), int(self._room))
        else:
            self._kept = _KeptDense(column, len(rows), allocate)
        tallest = column.chunking.tallest
        part_rows = max(1, min(_GROUP_BYTES // row_bytes, _MOST_CHUNKS_IN_A_PART * tallest))
        if column.is_read_on_demand:
            part_rows = 1
        elif column.is_remote:
            part_rows = max(1, FETCHED_AT_ONCE_BYTES // row_bytes)
        cuts = rows.places(column.chunking.start_of(rows.at(np.arange(0, len(rows), part_rows))))
        self._edges = np.append(np.unique(cuts), len(rows))
        self._group = max(1, min(_MOST_PARTS_IN_A_GROUP, _GROUP_BYTES // (part_rows * row_bytes)))
        self._states = np.full(len(self._edges) - 1, _WAITING, np.uint8)
        self._parts_done = 0
        self._next_part = 0
        self._read_alone: set[int] = set()  # places in parts that have failed
        self._changed = threading.Condition()

    @property
    def is_whole_column(self) -> bool:
        return self._parts_done == len(self._states) and len(self.rows) == self._column.length

    def decode(self, places: np.ndarray) -> np.ndarray | bool:
        """Returns which of them are kept."""
        if self._parts_done == len(self._states):
            return True
        parts = range_of(self._edges, places)
        waiting = np.unique(parts[self._states[parts] == _WAITING])
        for first in range(0, len(waiting), self._group):
            self._fill(waiting[first : first + self._group])
        with timed(WAIT), self._changed:
            self._changed.wait_for(lambda: not (self._states[parts] == _BUSY).any())
        # Only these rows, so that a fault reaches just the batches that it belongs to.
        if again := set(places[self._states[parts] == _FAILED].tolist()) - self._read_alone:
            self._kept.read(self.rows.at(wanted := np.array(sorted(again))), wanted)
            self._read_alone |= again
        return np.asarray(self._states[parts] != _LEFT_OUT)

    def take(self, places: np.ndarray) -> Rows:
        return cast(Rows, self._kept.rows).take(places)

    def fill_next(self) -> bool:
        """Decode a few more parts, if any are left."""
        while (part := self._next_part) < len(self._states) and not self._column.is_read_on_demand:
            self._next_part = stop = min(part + self._group, len(self._states))
            if self._fill(np.arange(part, stop)):
                return True
        return False

    def _fill(self, parts: np.ndarray) -> bool:
        with self._changed:
            parts = parts[self._states[parts] == _WAITING]
            self._states[parts] = _BUSY
        if not len(parts):
            return False
        state, taken = _FAILED, 0.0
        try:
            taken = self._read(
                consecutive(self._edges[parts], self._edges[parts + 1] - self._edges[parts])
            )
            state = _DONE
        except OverAllowance:
            state = _LEFT_OUT
        except Exception:
            pass  # raised again for the batches that need these rows
        finally:
            with self._changed:
                self._states[parts] = state
                self._parts_done += len(parts) * (state == _DONE)
                self._room -= taken
                self._changed.notify_all()
        return True

    def _read(self, places: np.ndarray) -> float:
        """Returns the bytes that the column has reserved."""
        is_run = places[-1] - places[0] + 1 == len(places)
        # Not all the room, which other threads are reading into as well.
        most = min(self._room, 4 * max(_GROUP_BYTES, len(places) * self._column.row_bytes))
        with allowance(most):
            self._kept.read(
                self.rows.at(places), slice(places[0], places[-1] + 1) if is_run else places
            )
            return most - bytes_left()


class _KeptDense:
    def __init__(self, column: Column, count: int, allocate: Allocate) -> None:
        self._column = column
        values = allocate((count, *column.row_type.shape), column.row_type.dtype)
        self.rows: Any = DenseRows(values, borrowed=True)

    def read(self, rows: np.ndarray, places: slice | np.ndarray) -> None:
        if isinstance(places, slice):
            self._column.read_checked(rows, lambda *_: self.rows.base[places])
        else:
            self.rows.base[places] = self._column.read_checked(rows, np.empty).gather()


class _KeptRagged:
    """Parts lie end to end, in the order in which they were finished.

    Of sparse rows it keeps the entries, which are ragged rows.
    """

    rows: Any = None

    def __init__(self, column: Column, count: int, room: int) -> None:
        self._column = column
        outer = () if column.is_sparse else column.row_type.shape
        self._starts = np.zeros((count, *outer), np.int64)
        self._shapes: np.ndarray | None = None  # the first part tells the number of axes
        self._values = AppendBuffer(room)  # untouched pages cost nothing
        self._lock = threading.Lock()

    def read(self, rows: np.ndarray, places: slice | np.ndarray) -> None:
        read = self._column.read_checked(rows, np.empty)
        part = read.entries if isinstance(read, SparseRows) else as_ragged(read).compacted()
        with self._lock:
            if self._shapes is None:
                self._shapes = np.zeros((*self._starts.shape, part.shapes.shape[-1]), np.int64)
            self._starts[places] = part.starts + len(self._values.contents(part.dtype))
            self._shapes[places] = part.shapes
            self._values.append(part.values)
            kept = RaggedRows(self._values.contents(part.dtype), self._starts, self._shapes)
            self.rows = SparseRows(kept, read.shape) if isinstance(read, SparseRows) else kept


class Window:
    """The decoded rows for a stretch of an epoch, freed with the last slab that needs them."""

    def __init__(
        self,
        find_rows: Callable[[], dict[Column, RowSet]],
        slack: float = LEAST_SLACK,
        buffers: WindowBuffers | None = None,
    ) -> None:
        def decoded(column: Column, rows: RowSet) -> DecodedRows:
            allocate = allocate_unpooled if buffers is None else partial(buffers.allocate, column)
            return DecodedRows(column, rows, slack, allocate)

        self.columns = Once(lambda: {c: decoded(c, r) for c, r in find_rows().items()})
        self._filling = False
        self._listed: list[DecodedRows] = []
        self._columns_filled = 0

    def fill_when_idle(self, threads: ThreadPool) -> None:
        if self._filling:
            return
        self._filling = True
        wanted = weakref.ref(self)

        def fill_one_part() -> bool:
            window = wanted()
            return window is not None and window._fill_next()

        for _ in range(threads.count):
            threads.when_idle(fill_one_part)

    def _fill_next(self) -> bool:
        columns = self._listed = self._listed or list(self.columns().values())
        while (place := self._columns_filled) < len(columns):
            if columns[place].fill_next():
                return True
            self._columns_filled = place + 1
        return False


def pick_from(
    windows: Sequence[Window], column: Column, rows: np.ndarray, allocate: Allocate
) -> Rows:
    """A slab's rows: from the windows that hold them, and any others from the column."""
    holders = [kept for window in windows if (kept := window.columns().get(column)) is not None]
    if not holders or not len(rows):
        return column.pick(rows, allocate)
    if holders[0].is_whole_column:
        return holders[0].take(rows)
    pieces: list[Rows] = []
    positions = []
    left = np.arange(len(rows))
    for decoded in holders:
        places, held = decoded.rows.find(rows[left] if pieces else rows)
        if not pieces and held.all() and np.all(decoded.decode(places)):
            return decoded.take(places)
        held[held] = decoded.decode(places[held])
        if held.any():
            pieces.append(decoded.take(places[held]))
            positions.append(left[held])
            left = left[~held]
    if len(left):
        pieces.append(column.pick(rows[left], allocate))
    restore = np.argsort(np.concatenate([*positions, left])) if len(pieces) > 1 else None
    return concatenate(pieces, allocate).take(restore)
