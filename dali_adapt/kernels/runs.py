"""Runs of values that differ in length: joining them, and padding them."""

from __future__ import annotations

import numpy as np

from .library import as_words, compiled
from .one_pass import TYPE_CODES, cast_between

_VALUES_WORTH_A_SLICE = 64  # below it, an index for each value is quicker than a slice a run


def join_runs(
    values: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    gap: int = 0,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """``values[start : start + size]`` for each, end to end, with ``gap`` zeros after each."""
    values, count = np.ascontiguousarray(values), len(starts)
    if out is None:
        out = (np.zeros if gap else np.empty)(int(sizes.sum()) + gap * count, values.dtype)
    if (library := compiled()) is not None:
        starts, sizes = (as_words(one).reshape(count) * values.itemsize for one in (starts, sizes))
        runs = starts, sizes, count, gap * values.itemsize
        library.run("join_runs", out.nbytes, values, values.nbytes, *runs, out, out.nbytes)
        return out
    places = np.cumsum(sizes + gap) - sizes - gap
    if len(out) > _VALUES_WORTH_A_SLICE * count:
        for place, start, size in np.stack([places, starts, sizes], axis=1).tolist():
            out[place : place + size] = values[start : start + size]
    else:
        within = np.arange(len(out) - gap * count) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        out[places.repeat(sizes) + within] = values[starts.repeat(sizes) + within]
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
        *(as_words(one).reshape(count) for one in (starts, sizes, widths)),
        *(count, kind, cast.how, filler, out.itemsize, out, out.size),
    )
    return True
