"""How much GPU memory some stages will take, told before they run.

Every intermediate counts as if it lasted to the end, so the figure errs on the high side. What a
user's DALI graph makes is not known here: it counts as a step that keeps the size.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ..rows.dtypes import RowType
from ..transforms import Dali, DecodeImage, Labels, Normalize, OneHot, RandomResizedCrop, Resize
from ..transforms.image import RandomCrop, RandomFlip
from .placement import DALI, Stage, is_wide, type_after

INDEX_BYTES = 8


class Footprint(NamedTuple):
    peak: float = 0  # while the work runs
    kept: int = 0  # by its batches


def together(parts: Iterable[Footprint]) -> Footprint:
    """Of pieces of work that run one after another."""
    listed = list(parts)
    kept = sum(part.kept for part in listed)
    return Footprint(kept + max((part.peak - part.kept for part in listed), default=0), kept)


def footprint(
    kind: RowType, count: int, stages: Sequence[Stage], shuffled: bool = False, cut: bool = False
) -> Footprint:
    """For ``count`` rows that are put in order on the device if ``shuffled``, and copied into
    several batches if ``cut``."""
    size = 2 * kind.nbytes + INDEX_BYTES if shuffled else kind.nbytes
    for stage in stages:
        for step in stage.steps:
            if isinstance(step, DecodeImage):  # ``kind`` is that of the decoded image
                continue
            # A random region is at most the whole image.
            after = kind if isinstance(step, (Dali, RandomResizedCrop)) else type_after(kind, step)
            size += after.nbytes
            if stage.executor != DALI:
                size += _scratch(step, kind, after)
            kind = after
        if stage.executor == DALI and stage.steps:
            size += kind.nbytes  # its output is copied into torch's memory
        is_laid_out = stage.executor == DALI and Normalize in map(type, stage.steps)
        if stage.work != "dense" and not is_laid_out:
            size += kind.nbytes  # samples are stacked, or made contiguous
    if cut:
        size += kind.nbytes
    return Footprint(count * size, count * kind.nbytes)


def _scratch(step: Any, before: RowType, after: RowType) -> int:
    """What torch takes for one row beside the step's result."""
    values = math.prod(before.shape)
    if isinstance(step, Normalize):
        return values * 8 if is_wide(step, before) else 0
    if isinstance(step, (Labels, OneHot)):
        return values * 4 * INDEX_BYTES
    if isinstance(step, RandomFlip):
        return before.nbytes
    if isinstance(step, RandomCrop) and any(step.padding) and len(before.shape) >= 2:
        *leading, height, width = before.shape
        left, top, right, bottom = step.padding
        framed = (*leading, height + top + bottom, width + left + right)
        return before._replace(shape=framed).nbytes
    if isinstance(step, Resize) and step._of_mask:  # its lines, and then their pixels
        lines = before._replace(shape=(*after.shape[:-1], *before.shape[-1:]))
        return lines.nbytes + INDEX_BYTES * sum(after.shape[-2:])
    if isinstance(step, Resize):  # in floating point
        is_narrow = before.dtype.itemsize < 4 or before.tensor_dtype == torch.float32
        each = 4 if is_narrow else max(8, before.dtype.itemsize)
        return each * (values + math.prod(after.shape))
    return 0
