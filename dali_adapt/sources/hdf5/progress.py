"""A progress bar for opening many groups or files."""

from __future__ import annotations

from time import monotonic
from typing import Any

from ...runtime.formatting import progress_bar

_SECONDS_WITHOUT_A_BAR = 0.5


class OpeningProgress:
    """Shows on a terminal only. Most sources open at once, and so never import tqdm."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._due = monotonic() + _SECONDS_WITHOUT_A_BAR
        self._bar: Any = None

    def show(self, done: int, total: int) -> None:
        if self._bar is not None:
            self._bar.total = total
            self._bar.update(done - self._bar.n)
        elif done < total and monotonic() >= self._due:
            options = {"unit": self._unit, "unit_scale": True, "disable": None}
            self._bar = progress_bar(total=total, initial=done, desc="Opening HDF5", **options)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
