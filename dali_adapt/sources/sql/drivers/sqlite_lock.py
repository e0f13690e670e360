"""Waiting for a SQLite writer. SQLite's own wait would be each connection's, and deaf to Ctrl-C."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from ....errors import DataError
from ....runtime.threads import asked_to_stop
from ..database import Value

BUSY_SECONDS = 30.0
_LONGEST_PAUSE = 0.05
_UNWATCHED_SECONDS = 1.0


class LockWait:
    """One wait for all readers of a file. Once it is over, each read has a single try until one
    gets through. ``written`` returns something that a commit changes."""

    def __init__(self, label: str, written: Callable[[], object] = lambda: None) -> None:
        self._label, self._written = label, written
        self._since: float | None = None
        self._last_seen: tuple[float, object] = (-math.inf, None)

    def through(self, attempt: Callable[[], Value]) -> Value:
        pause = 0.001
        while True:
            try:
                found = attempt()
            except Exception as error:
                if not str(error).startswith("database is locked"):
                    raise
            else:
                self._since = None
                return found
            if (waited := self._waited()) >= BUSY_SECONDS or asked_to_stop():
                raise DataError(
                    f"Cannot read {self._label}: the database is locked, and has been for "
                    f"{waited:.0f} seconds. End the transaction that writes to it, or let reading "
                    "go on beside writing with PRAGMA journal_mode = WAL."
                )
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _waited(self) -> float:
        now, written = time.monotonic(), self._written()
        (then, before), self._last_seen = self._last_seen, (now, written)
        # While nobody tried, one lock may have given way to another.
        unwatched = now - then
        is_new = unwatched > _UNWATCHED_SECONDS and (written != before or unwatched > BUSY_SECONDS)
        if (since := self._since) is None or is_new:
            since = self._since = now
        return now - since
