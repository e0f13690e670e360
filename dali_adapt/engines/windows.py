"""The windows of decoded rows that a budget calls for, and the threads that fetch remote ones."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..order.shuffle import EpochSeed
from ..sources.readers.base import Reader
from ..sources.scan import rows_in_use
from ..sources.windows import LEAST_SLACK, Window, WindowBuffers
from ..storage.pacing import fetching_threads
from .budget import Budget
from .slabs import MakeWindow

_MOST_KEPT_SHARE = 0.75  # of memory_limit, for kept rows that are larger than their sample said


def resident_windows(budget: Budget, limit: int) -> tuple[Window, ...]:
    """The one window that is kept for all epochs, or none."""
    slack = max(LEAST_SLACK, _MOST_KEPT_SHARE * limit / max(1, limit - budget.slab_bytes))
    return (Window(budget.resident.copy, slack),) if budget.resident else ()


def window_maker(
    reader: Reader, budget: Budget, seed: EpochSeed, buffers: WindowBuffers | None = None
) -> MakeWindow | None:
    """For one epoch. None where no column is decoded a window at a time."""

    def make(rows: Callable[[], np.ndarray]) -> Window:
        return Window(lambda: rows_in_use(reader, rows(), seed, budget.windowed), buffers=buffers)

    return make if budget.windowed else None


def threads_for_remote_rows(budget: Budget, limit: int) -> int:
    """They mostly wait for the network, so they are many. 0 where no window has remote rows."""
    kept = (*budget.resident, *budget.windowed)
    scratch = [column.scratch_bytes for column in kept if column.is_remote]
    return fetching_threads(limit, max(scratch)) if scratch else 0
