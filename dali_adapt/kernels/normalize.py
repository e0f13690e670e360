"""Normalization over a slab seen with few, long axes, which is what makes inner loops fast."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

import numpy as np

from .gather import TILE_BYTES, take_rows
from .loops import codes
from .one_pass import VALUES_IN_A_TILE, Conversion

_LONG_RUN = 64
_LONG_PERIOD = 512
_ENDLESS_RUN = 1 << 60
_ROW_BYTES_READ_IN_PLACE = 96 << 10
_CROWDED_OUT_SECONDS, _CROWDED_TILE_BYTES = 0.004, 64 << 20
_NUMPY_BUFFER_VALUES = 1024  # a ufunc casts through a buffer, best one within the first-level cache


class Statistics(NamedTuple):
    """Of one shape, with as many axes as a sample. Their type is the one to compute in."""

    mean: np.ndarray
    std: np.ndarray

    @property
    def scale(self) -> np.ndarray:
        return np.asarray(1 / self.std)

    @property
    def wide(self) -> bool:
        return self.mean.dtype == np.float64


class Folded(NamedTuple):
    """The statistics broadcast over ``slab.reshape(-1, *view)``; they have as many axes as that."""

    view: tuple[int, ...]
    statistics: Statistics
    scale: np.ndarray


def fold(statistics: Statistics, shape: tuple[int, ...]) -> Folded:
    view, folded = _folded(statistics, shape)
    return Folded(view, folded, folded.scale)


def as_conversion(folded: Folded) -> Conversion:
    """For the compiled pass, which may convert several short rows at once."""
    mean, scale = folded.statistics.mean.ravel(), folded.scale.ravel()
    run = _ENDLESS_RUN if mean.size == 1 else math.prod(folded.view[1:])
    repeats = -(-VALUES_IN_A_TILE // mean.size) if run == 1 else 1
    how = codes.NORMALIZE_WIDE if folded.statistics.wide else codes.NORMALIZE
    return Conversion(
        how, np.tile(mean, repeats), np.tile(scale, repeats), mean.size * repeats, run
    )


def _folded(statistics: Statistics, shape: tuple[int, ...]) -> tuple[tuple[int, ...], Statistics]:
    varying = [axis for axis, size in enumerate(statistics.mean.shape) if size > 1]
    if not varying:
        return (math.prod(shape),), Statistics(*(s.reshape(1, 1) for s in statistics))
    first, stop = varying[0], varying[-1] + 1
    run = math.prod(shape[stop:])
    if run < _LONG_RUN:  # channels last, for one: repeat the statistics over a longer stretch
        stop, run = len(shape), 1
        while first and math.prod(shape[first:]) < _LONG_PERIOD:
            first -= 1
    spread = (*[1] * first, *shape[first:stop], *[1] * (len(shape) - stop))
    period = math.prod(spread)
    view, laid_out = ((period, run), (1, period, 1)) if run > 1 else ((period,), (1, period))
    flat = (np.broadcast_to(s, spread).reshape(laid_out).copy() for s in statistics)
    return view, Statistics(*flat)


@np.errstate(all="ignore")  # as silent as torch and DALI
def normalize_rows(
    base: np.ndarray, rows: np.ndarray | None, folded: Folded, out: np.ndarray
) -> None:
    """Gather and normalize tile by tile, so that only the first pass goes to main memory.

    Each NumPy call has to get the GIL back. Where the loop holds on to it, that takes far longer
    than a tile, and the rest goes in one piece.
    """
    np.setbufsize(_NUMPY_BUFFER_VALUES)  # until errstate is left
    row_bytes, dtype = out[0].size * base.itemsize, base.dtype.newbyteorder("=")
    direct = dtype == np.float32 and not folded.statistics.wide
    tile_row_bytes = out[0].size * folded.statistics.mean.itemsize + (0 if direct else row_bytes)
    in_place = rows is not None and row_bytes >= _ROW_BYTES_READ_IN_PLACE
    step = 1 if in_place else max(1, TILE_BYTES // tile_row_bytes)
    start, began, own = 0, time.perf_counter(), time.thread_time()
    while start < len(out):
        target = out[start : start + step]
        if rows is None:
            tile = base[start : start + step]
        elif len(target) == 1:
            tile = base[rows[start], ...]
        else:
            tile = target if direct else np.empty(target.shape, dtype)
            take_rows(base, rows[start : start + step], tile)
        _normalize_tile(tile, folded, target)
        start += step
        if time.perf_counter() - began > _CROWDED_OUT_SECONDS + 2 * (time.thread_time() - own):
            step = max(step, _CROWDED_TILE_BYTES // tile_row_bytes)


def _normalize_tile(tile: np.ndarray, folded: Folded, target: np.ndarray) -> None:
    mean, scale, view = folded.statistics.mean, folded.scale, (-1, *folded.view)
    if mean.size == 1:
        mean, scale, view = mean.reshape(()), scale.reshape(()), (-1,)
    centred = np.empty(target.shape, np.float64) if folded.statistics.wide else target
    np.subtract(tile.reshape(view), mean, out=centred.reshape(view), dtype=mean.dtype)
    np.multiply(centred.reshape(view), scale, out=target.reshape(view), casting="same_kind")
