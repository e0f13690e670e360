"""Row numbers: sets, runs and ranges of them."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from ..errors import RowError
from ..runtime.streams import uploaded
from .run_index import RunIndex

_INDICES_AT_ONCE = 1 << 16


class RowSet:
    """Distinct rows in ascending order. A run of rows takes no memory."""

    def __init__(self, rows: np.ndarray | range) -> None:
        self._first, self._last, self._count = int(rows[0]), int(rows[-1]), len(rows)
        self._given: np.ndarray = np.empty(0, np.int64) if self._is_run else np.asarray(rows)
        self._packed = False
        self._latest: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}  # by thread

    @classmethod
    def marked(cls, marks: np.ndarray) -> RowSet:
        """It keeps a bit for each mark until its rows are needed: many sets are only counted."""
        found = cls(range(int(marks.argmax()), len(marks) - int(marks[::-1].argmax())))
        found._count = int(np.count_nonzero(marks))
        if not found._is_run:
            found._given, found._packed = np.packbits(marks), True
        return found

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        """Once it is in use. Orders depend on this figure."""
        return 8 * self._count if self._packed else self._given.nbytes

    @property
    def _is_run(self) -> bool:
        return self._last - self._first + 1 == self._count

    @cached_property
    def _rows(self) -> np.ndarray | None:
        if self._packed:
            return np.flatnonzero(np.unpackbits(self._given).view(bool))
        return None if self._is_run else self._given

    def at(self, places: np.ndarray) -> np.ndarray:
        return np.asarray(places + self._first if self._rows is None else self._rows[places])

    def places(self, rows: np.ndarray) -> np.ndarray:
        """Where members are. For any other row, where a neighbour is."""
        found = rows - self._first if self._rows is None else np.searchsorted(self._rows, rows)
        return np.asarray(np.clip(found, 0, self._count - 1))

    @cached_property
    def _index(self) -> RunIndex | None:
        return None if self._rows is None else RunIndex.of(self._rows)

    def find(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where members are, and which of the rows are members.

        Columns that share the set ask for the same rows in turn, so the latest answer is kept.
        """
        latest = self._latest.get(thread := threading.get_ident())
        if latest is None or not np.array_equal(latest[0], rows):
            latest = self._latest[thread] = rows.copy(), *self._looked_up(rows)
        return latest[1].copy(), latest[2].copy()

    def _looked_up(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._index is not None:
            return self._index.find(rows)
        return (places := self.places(rows)), self.at(places) == rows


def storage_order(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Distinct rows, ascending, and the index that restores ``rows`` (None if they already are)."""
    if len(rows) < 2 or (rows[1:] > rows[:-1]).all():
        return rows, None
    return np.unique(rows, return_inverse=True)


def runs_of(keys: np.ndarray) -> Iterator[tuple[int, int]]:
    """Start and stop of each run of equal keys."""
    return pairwise(run_edges(keys).tolist())


def run_edges(keys: np.ndarray) -> np.ndarray:
    if len(keys) == 0:
        return np.zeros(1, np.int64)
    return np.concatenate([[0], np.flatnonzero(keys[1:] != keys[:-1]) + 1, [len(keys)]])


def edges_of(lengths: Any) -> np.ndarray:
    """Where consecutive ranges of these lengths start, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def bounds_of(lengths: Sequence[int]) -> list[tuple[int, int]]:
    """Start and stop of each of consecutive ranges of these lengths."""
    return list(pairwise(accumulate(lengths, initial=0)))


def consecutive(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """All numbers of the ranges that have these starts and lengths."""
    if len(starts) == 1 and starts.dtype == np.int64:
        return np.arange(int(starts[0]), int(starts[0]) + int(lengths[0]), dtype=np.int64)
    return np.asarray(
        np.repeat(starts - edges_of(lengths)[:-1], lengths) + np.arange(lengths.sum())
    )


def range_of(edges: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Which of the ranges between ``edges`` holds each row."""
    return np.searchsorted(edges, rows, side="right") - 1


def compact_type(count: int) -> type[np.signedinteger[Any]]:
    return np.int32 if count < 2**31 else np.int64


def checked_rows(indices: Any, length: int, origin: str) -> np.ndarray:
    """Somebody's indices as int64 rows. Negative ones count from the end, as in a list."""
    rows = _integers(indices, origin)
    if rows.size:
        lowest, highest = int(rows.min()), int(rows.max())
        if lowest < -length or highest >= length:
            raise RowError(
                f"{origin} asks for row {highest if highest >= length else lowest}, which is out "
                f"of range: the data has {length:,} rows. Check that both refer to the same data."
            )
        if lowest < 0:
            return np.where(rows < 0, rows.astype(np.int64) + length, rows).astype(np.int64)
    return rows.astype(np.int64)


def checked_pieces(indices: Any, length: int, origin: str) -> Iterator[np.ndarray]:
    """The same a piece at a time, so that many indices are never all held as int64."""
    if not isinstance(indices, (list, tuple, range, np.ndarray, torch.Tensor)):
        indices = _integers(indices, origin)
    for start in range(0, len(indices), _INDICES_AT_ONCE):
        yield checked_rows(indices[start : start + _INDICES_AT_ONCE], length, origin)


def _integers(indices: Any, origin: str) -> np.ndarray:
    if isinstance(indices, torch.Tensor):
        indices = indices.detach().cpu().numpy()
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    if isinstance(indices, np.ndarray) and indices.ndim == 1 and indices.dtype.kind in "iu":
        return indices
    try:
        items = indices if isinstance(indices, (list, tuple)) else list(indices)
        if items and isinstance(items[0], (bool, np.bool_)):
            raise TypeError("a boolean mask needs np.flatnonzero first")
        try:
            return np.fromiter(map(operator.index, items), np.int64, len(items))
        except OverflowError:
            return np.array([operator.index(item) for item in items], object)
    except TypeError as error:
        raise TypeError(f"{origin} must give integer row numbers: {error}") from None


def listed_on(rows: np.ndarray, device: torch.device | None = None) -> Any:
    """Row numbers of the host, uploaded where a device is given."""
    return rows if device is None else uploaded(torch.tensor(rows), device)
