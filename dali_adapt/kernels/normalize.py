"""Normalization over a slab seen with few, long axes, which is what makes inner loops fast."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..transforms import Normalize
from ..transforms.base import Sample
from ..transforms.normalize import Statistics

_LONG_RUN = 64
_LONG_PERIOD = 512


class Folded(NamedTuple):
    """The statistics broadcast over ``slab.reshape(-1, *view)``; they have as many axes as that."""

    view: tuple[int, ...]
    statistics: Statistics
    scale: np.ndarray


def fold(normalize: Normalize, sample: Sample) -> Folded:
    view, statistics = _folded(normalize, sample)
    return Folded(view, statistics, statistics.scale)


def _folded(normalize: Normalize, sample: Sample) -> tuple[tuple[int, ...], Statistics]:
    statistics, shape = normalize._statistics(sample), sample.shape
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
