"""Runs of values that differ in length: joining them, and padding them."""

from __future__ import annotations

from typing import Any

import numpy as np

from .library import Library, compiled
from .one_pass import TYPE_CODES, cast_between


def join_runs(
    library: Library, values: np.ndarray, starts: np.ndarray, sizes: np.ndarray, gap: int = 0
) -> np.ndarray:
    """``values[start : start + size]`` for each, end to end, with ``gap`` zeros after each."""
    values, count = np.ascontiguousarray(values), len(starts)
    out = (np.zeros if gap else np.empty)(int(sizes.sum()) + gap * count, values.dtype)
    starts, sizes = (_words(one, count) * values.itemsize for one in (starts, sizes))
    given = (values, values.nbytes, starts, sizes, count, gap * values.itemsize, out, out.nbytes)
    library.run("join_runs", out.nbytes, *given)
    return out


def pad_compiled(
    values: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    widths: np.ndarray,
    filler: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Each run, filled up to its width, end to end in ``out`` and in its type. False where there is
    no kernel for that, or none yet."""
    library, cast = compiled(), cast_between(values.dtype, out.dtype)
    usable = values.flags.c_contiguous and out.flags.c_contiguous and filler.dtype == out.dtype
    if library is None or cast is None or not usable or out.itemsize not in (1, 2, 4, 8):
        return False
    count, kind = starts.size, TYPE_CODES.get(values.dtype, 0)
    library.run(
        "pad_rows",
        out.nbytes,
        *(values, values.size, values.itemsize),
        *(_words(one, count) for one in (starts, sizes, widths)),
        *(count, kind, cast.how, filler, out.itemsize, out, out.size),
    )
    return True


def _words(numbers: Any, count: int) -> np.ndarray:
    return np.ascontiguousarray(numbers, np.int64).reshape(count)
