"""Checking the arguments of image transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import whole_number

Size = int | Sequence[int]


def pixel_counts(name: str, given: Any, counts: tuple[int, ...], least: int) -> tuple[int, ...]:
    listed = list(given) if isinstance(given, (list, tuple)) or np.ndim(given) else [given]
    if len(listed) not in counts:
        allowed = " or ".join(map(str, counts))
        raise ValueError(f"{name} must be {allowed} numbers of pixels, not {given!r}")
    return tuple(whole_number(name, number, least=least) for number in listed)


def height_and_width(size: Size) -> tuple[int, ...]:
    return (pixel_counts("size", size, (1, 2), least=1) * 2)[:2]


def positive_bounds(name: str, given: Any) -> tuple[float, float]:
    wanted = f"{name} must be (lowest, highest), both above 0, not {given!r}"
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        raise TypeError(wanted) from None
    if not (0 < low <= high < math.inf or (name == "scale" and 0 == low < high < math.inf)):
        raise ValueError(wanted)
    return low, high


def listed_fields(masks: Any) -> tuple[Any, ...]:
    return tuple(masks) if isinstance(masks, (list, tuple, set)) else (masks,)


def masks_text(masks: tuple[Any, ...]) -> str:
    return f", masks={list(masks)}" if masks else ""
