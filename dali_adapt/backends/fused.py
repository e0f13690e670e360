"""The stage that a kernel runs on the CPU: several steps in one pass over the rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ..kernels.library import compiled
from ..kernels.normalize import as_conversion, fold
from ..kernels.one_pass import TYPE_CODES, Conversion, Windows, cast_between, gather_compiled
from ..rows.dense import DenseRows
from ..rows.dtypes import RowType, as_array
from ..rows.packed import PackedRows
from ..runtime.buffers import Allocate
from ..transforms import Cast, CenterCrop, Normalize, Permute, RandomCrop
from ..transforms.chain import leading
from ..transforms.geometry import Crop, Flip, Operation
from ..transforms.image import ImageTransform, RandomFlip, draw_operations


def fusable(steps: Sequence[Any], kind: RowType, crops: bool = True) -> list[Any]:
    """The first steps that make one pass: permutes, crops and flips, and then one conversion."""
    taken, has_cropped = leading(steps, Permute), False
    for step in leading(steps[len(taken) :], (CenterCrop, RandomCrop, RandomFlip)):
        if not isinstance(step, RandomFlip):
            # A kernel fills what lies beyond the image, not beyond an earlier crop.
            if not crops or (has_cropped and isinstance(step, RandomCrop) and any(step.padding)):
                return taken
            has_cropped = True
        taken.append(step)
    following = steps[len(taken)] if len(steps) > len(taken) else None
    if isinstance(following, Cast):
        converts = cast_between(kind.dtype, following._result(kind).dtype) is not None
    else:
        converts = isinstance(following, Normalize) and kind.dtype in TYPE_CODES
    return [*taken, following] if converts else taken


class KernelExecutor:
    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self._converted = lru_cache(64)(_converted)

    def run(self, rows: Any, steps: Sequence[Any], randomness: Any) -> DenseRows | None:
        """None for data that it leaves to the fallback, and until the kernels have loaded."""
        if compiled() is None or not isinstance(rows, DenseRows) or rows.on_device:
            return None
        if isinstance(rows, PackedRows) and not _unpacks_on_the_way(rows, steps):
            rows = DenseRows(rows.gather(self._allocate))
        base, packed = (
            (rows.stored[0], rows.packed) if isinstance(rows, PackedRows) else (rows.base, None)
        )
        kind, windows = rows.row_type, None
        last = steps[-1] if isinstance(steps[-1], (Cast, Normalize)) else None
        if last is None or len(steps) > 1:
            for step in leading(steps, Permute):
                kind, base = step._result(kind), base.transpose(0, *(n + 1 for n in step.axes))
            if images := [step for step in steps if isinstance(step, ImageTransform)]:
                operations = draw_operations(images, [kind], randomness)
                windows = _windows(operations, kind, rows.length)
                kind = kind._replace(shape=(*kind.shape[:-2], *operations[-1].sizes[0].tolist()))
        result, conversion = self._converted(last, kind)
        if conversion is None:
            return None
        out = self._allocate((rows.length, *result.shape), result.dtype)
        done = gather_compiled(base, rows.indices, out, conversion, windows, packed)
        return DenseRows(out) if done else None


def _unpacks_on_the_way(rows: PackedRows, steps: Sequence[Any]) -> bool:
    """A kernel pads with stored numbers, and arranges the axes of one stored row at a time."""
    if any(isinstance(step, RandomCrop) and any(step.padding) for step in steps):
        return False
    if rows.packed.addresses.ndim == 1:
        return True
    crops = any(isinstance(step, ImageTransform) for step in steps)
    return not isinstance(steps[0], Permute) and (not crops or rows.stored[0].ndim > 2)


def _converted(step: Cast | Normalize | None, kind: RowType) -> tuple[RowType, Conversion | None]:
    result = kind if step is None else step._result(kind)
    if not isinstance(step, Normalize):
        return result, cast_between(kind.dtype, result.dtype)
    if kind.dtype not in TYPE_CODES or not kind.nbytes:
        return result, None
    return result, as_conversion(fold(step._statistics(kind), kind.shape))


def _windows(operations: Sequence[Operation], kind: RowType, count: int) -> Windows:
    lines, fill = np.zeros((count, 2, 2), np.int64), 0.0
    firsts, steps = lines[..., 0], lines[..., 1]
    steps += 1
    for operation in operations:
        if isinstance(operation, Crop):
            firsts += steps * operation.starts
            fill = fill if operation.fill is None else operation.fill
        elif isinstance(operation, Flip):
            axis, flipped = operation.axis, operation.flipped
            firsts[:, axis] += flipped * steps[:, axis] * (operation.sizes[:, axis] - 1)
            steps[:, axis] *= 1 - 2 * flipped
    filler = torch.full((), fill or 0, dtype=kind.tensor_dtype, device="cpu")
    return Windows(lines, as_array(filler))
