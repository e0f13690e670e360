"""Finding rows among a few long runs, such as the row groups of a window."""

from __future__ import annotations

import numpy as np

# A binary search among a window's rows misses the cache at most steps, and took 10 times as long.
_FEWEST_ROWS_IN_A_RUN = 16  # on average


class RunIndex:
    """A table has the run at every ``2 ** shift`` rows. No two runs start within one such step."""

    def __init__(self, starts: np.ndarray, places: np.ndarray, shift: int) -> None:
        """``places`` has that of each run's first row, and then the number of rows."""
        self._first, self._shift = int(starts[0]), shift
        self._next_starts = np.append(starts[1:], np.iinfo(np.int64).max)
        self._offsets, self._ends = starts - places[:-1], places[1:]
        steps = np.arange(self._first, int(starts[-1]) + (1 << shift), 1 << shift)
        self._runs = np.searchsorted(starts, steps, "right") - 1

    @classmethod
    def of(cls, rows: np.ndarray) -> RunIndex | None:
        """For distinct ascending rows in two or more runs, if the table is small beside them."""
        breaks = np.flatnonzero(np.diff(rows) != 1) + 1
        if not 0 < len(breaks) * _FEWEST_ROWS_IN_A_RUN <= len(rows):
            return None
        places = np.concatenate([[0], breaks, [len(rows)]])
        starts = rows[places[:-1]].astype(np.int64)
        shift = int(np.diff(starts).min()).bit_length() - 1
        is_small = int(starts[-1] - starts[0]) >> shift <= len(rows)
        return cls(starts, places, shift) if is_small else None

    def find(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The place of each row, and whether it is a member. Other places mean nothing."""
        runs = self._runs.take((rows - self._first) >> self._shift, mode="clip")
        runs += rows >= self._next_starts.take(runs)
        places = rows - self._offsets.take(runs)
        return places, (places < self._ends.take(runs)) & (places >= 0)
