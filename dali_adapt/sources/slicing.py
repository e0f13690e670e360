"""Reading scattered rows from an array that is expensive to ask: h5py, Zarr and the like."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

_SPAN_BYTES = 4 << 20
_GAP_BYTES = 32 << 10  # reading this much in vain is cheaper than another call


def spans(rows: np.ndarray, height: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Cut ascending rows into ranges that are each worth one slice, and never within a band."""
    if len(rows) == 0:
        return iter(())
    row_bytes = max(row_bytes, 1)
    bands = rows // height
    skipped_bytes = (np.diff(bands) - 1) * (height * row_bytes)
    stretches = bands // max(1, _SPAN_BYTES // (height * row_bytes))
    cuts = np.flatnonzero((skipped_bytes > _GAP_BYTES) | (np.diff(stretches) > 0)) + 1
    return pairwise([0, *cuts.tolist(), len(rows)])
