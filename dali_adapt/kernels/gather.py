"""Copying rows that lie anywhere into one array."""

from __future__ import annotations

import numpy as np

from .one_pass import gather_compiled

TILE_BYTES = 3 << 20  # stays in the cache between two passes, and is worth releasing the GIL for
_ROW_BYTES_WORTH_A_CALL = 32 << 10


def take_rows(base: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """``out[:] = base[rows]`` for rows known to be in range, with no large temporary."""
    if out.size == 0 or gather_compiled(base, rows, out):
        return
    row_bytes = out.nbytes // len(out)
    alike = base.dtype == out.dtype and out.flags.c_contiguous
    if base.dtype.hasobject:
        out[...] = base[rows]
    elif alike and base.flags.c_contiguous:
        # As bytes, because np.take would first copy the whole of an unaligned array.
        # mode="raise" would buffer the output.
        np.take(_as_bytes(base), rows, axis=0, out=_as_bytes(out), mode="clip")
    elif row_bytes >= _ROW_BYTES_WORTH_A_CALL:
        for place, row in enumerate(rows.tolist()):
            out[place] = base[row]
    else:
        if alike and base[:1].flags.c_contiguous:
            whole_row = np.dtype((np.void, row_bytes))  # one copy a row, not one an element
            base, out = _as_bytes(base).view(whole_row)[:, 0], _as_bytes(out).view(whole_row)[:, 0]
        step = max(1, TILE_BYTES // 4 // row_bytes)
        for start in range(0, len(rows), step):
            out[start : start + step] = base[rows[start : start + step]]


def as_lines(array: np.ndarray) -> np.ndarray:
    """Its contiguous last axis as one element. NumPy copies short lines far quicker so."""
    return array.view(np.dtype((np.void, array.shape[-1] * array.itemsize)))


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1).view(np.uint8)
