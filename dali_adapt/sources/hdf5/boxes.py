"""Boxes of a column that has a dataset from each segment, as delivered values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...rows.conversion import convert
from ...rows.ranges import consecutive, edges_of, range_of
from ..boxes import BoxAccess, Boxes
from .dataset import StoredRows


def boxes_of_parts(
    parts: Sequence[StoredRows], edges: np.ndarray, dtype: np.dtype[Any], unpacks: bool
) -> BoxAccess | None:
    """None for text, records and variable-length rows."""
    if not parts or any(part.info.dtype.kind not in "biufcMm" for part in parts):
        return None
    shapes = np.array([part.info.row_shape for part in parts], np.int64)
    tilings = [part.tiling for part in parts]
    return BoxAccess(dtype, edges, shapes, tilings, partial(_read, parts, edges, unpacks))


def _read(
    parts: Sequence[StoredRows], edges: np.ndarray, unpacks: bool, boxes: Boxes, out: np.ndarray
) -> None:
    each = [(0, boxes)] if len(parts) == 1 else boxes.by(range_of(edges, boxes.rows))
    for number, own in each:
        part = parts[number]
        if number:
            own = own.in_rows(own.rows - edges[number])
        with part.metered():
            if part.info.dtype == out.dtype and not unpacks:
                part.read_boxes(own, out)
            else:
                _read_converting(part, own, out, unpacks)


def _read_converting(part: StoredRows, boxes: Boxes, out: np.ndarray, unpacks: bool) -> None:
    """No two boxes share a row of ``out``, so those rows are converted whole."""
    info, heights, targets = part.info, boxes.sizes[:, 0], boxes.targets.copy()
    lines = consecutive(targets[:, 0], heights)
    targets[:, 0] = edges_of(heights)[:-1]
    stored = np.zeros((len(lines), *out.shape[1:]), info.dtype)
    part.read_boxes(boxes._replace(targets=targets), stored)
    is_run = bool((np.diff(lines) == 1).all())
    values = out[lines[0] : lines[-1] + 1] if is_run else np.empty(stored.shape, out.dtype)
    if unpacks:
        info.unpack(stored, values)
    else:
        convert(stored, values, info.label, consecutive(boxes.rows, heights))
    if not is_run:
        out[lines] = values
