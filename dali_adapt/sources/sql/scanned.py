"""With no index, each lookup costs a scan, and an epoch would take time in the square of its rows.
So one query reads all rows for the epoch."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from ...errors import DataError
from ...order.shuffle import EpochSeed
from ...rows.slab import Rows
from ...runtime.allowance import OverAllowance
from ...runtime.process import Owner

Scan = Callable[[], dict[str, Rows]]

MOST_SCANNED_BYTES = 128 << 20
_EPOCHS_AT_ONCE = 8  # a loader reads ahead into the next, and several may share a source


class ScannedRows:
    """They are read again for a new epoch, and after they have served as many rows as they are."""

    def __init__(self, length: int) -> None:
        self._length, self._left = length, 0
        self._rows: dict[str, Rows] = {}
        self._epochs: deque[EpochSeed] = deque(maxlen=_EPOCHS_AT_ONCE)
        self._is_given_up = False
        self._lock, self._owner = threading.Lock(), Owner()

    def serving(self, count: int, seed: EpochSeed, scan: Scan) -> dict[str, Rows]:
        """All rows by name, for a slab of ``count``. It is empty where they cannot be held."""
        if not self._owner.is_here:  # the lock may have been inherited taken
            self._lock, self._owner = threading.Lock(), Owner()
        with self._lock:
            if (is_new := seed not in self._epochs) or self._left <= 0:
                self._rows, self._left = {}, 0  # so that two are not held at once
                self._rows, self._left = self.fresh(scan), self._length
                self._epochs += [seed] * is_new
            self._left -= count
            return self._rows

    def fresh(self, scan: Scan) -> dict[str, Rows]:
        try:
            return {} if self._is_given_up else scan()
        except OverAllowance:
            self._is_given_up = True
        except DataError:  # a lookup raises it again, for the one batch that it is about
            pass
        return {}
