"""The stages that work on variable-length rows, and make batches of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import SampleError
from ..kernels.runs import pad_compiled
from ..rows.dtypes import RowType, as_array, as_tensor, objects
from ..rows.ragged import RaggedRows
from ..rows.ranges import bounds_of, edges_of, range_of
from ..runtime.allowance import reserve
from ..transforms import Cast, Permute
from ..transforms.base import SlabTransform
from ..transforms.chain import TransformChain, types_through
from .base import Backend
from .images import places_from

_MOST_WASTED_VALUES = 1 << 20  # in padding a whole slab at once, to the width of its widest batch


class UnevenBatches(NamedTuple):
    """An array or tensor for each batch, since each has a width of its own."""

    pieces: list[Any]
    lengths: np.ndarray | None = None  # of all their rows, where Pad returns those

    def with_lengths(self, batches: list[torch.Tensor]) -> list[Any]:
        if self.lengths is None:
            return batches
        bounds = bounds_of(list(map(len, self.pieces)))
        own = [torch.from_numpy(self.lengths[start:stop]) for start, stop in bounds]
        return list(zip(batches, own, strict=True))


def through_ragged(rows: RaggedRows, steps: Sequence[SlabTransform]) -> RaggedRows:
    """On all positions at once, each as a row of length one, where that means the same."""

    def applied(batch: np.ndarray) -> np.ndarray:
        for step in steps:
            batch = as_array(step(as_tensor(batch)))
        return batch

    if len(steps) == 1 and _widens_integers(steps[0], (rows := rows.packed()).dtype):
        return rows._replace(stands_for=steps[0]._result(RowType(rows.dtype, ())).dtype)
    reserve(rows.nbytes)
    rows = rows.compacted()
    trailing, lengths = rows.trailing_shape(), rows.shapes[..., :1]
    if not _work_by_position(steps, RowType(rows.dtype, (1, *trailing))):
        each = [applied(row.reshape(1, len(row), *trailing))[0] for row in rows.gather().flat]
        return RaggedRows.of(objects(each).reshape(rows.starts.shape))
    try:
        result = applied(rows.values.reshape(lengths.sum(), 1, *trailing))
    except SampleError as error:
        holder = range_of(edges_of(lengths.ravel()), np.array(error.place))
        error.place = int(np.unravel_index(holder, rows.starts.shape)[0])
        raise
    trailing_shapes = np.tile(np.array(result.shape[2:], np.int64), lengths.shape)
    return RaggedRows.end_to_end(result.ravel(), np.concatenate([lengths, trailing_shapes], -1))


def uneven_batches(
    rows: RaggedRows, chain: TransformChain, sizes: list[int], backend: Backend
) -> UnevenBatches:
    """Padded, or else stacked. Only the rows of one batch have to be alike."""
    bounds, pad = bounds_of(sizes), chain.pad
    if pad is None:
        reserve(rows.nbytes)
        cure = chain.cure_for_a_late_pad()
        return UnevenBatches([rows.take(slice(*at)).stacked(chain.label, cure) for at in bounds])
    with chain.naming_the_field():
        rows = rows.packed()
        trailing, filler = rows.trailing_shape(), pad._filler(rows.dtype)
    lengths = rows.shapes[..., 0].copy()
    kept_lengths = lengths if pad.return_lengths else None
    if trailing and len(sizes) > 1 and not all(lengths[a:b].any() for a, b in bounds):
        # A batch of empty rows must not get its shape from whichever batches share its slab.
        pieces = []
        for start, stop in bounds:
            with places_from(start):
                one = uneven_batches(rows.take(slice(start, stop)), chain, [stop - start], backend)
            pieces += one.pieces
        return UnevenBatches(pieces, kept_lengths)
    if pad.length is None and lengths.ndim == 1 and all(sizes):
        widths = np.maximum.reduceat(lengths, [start for start, _ in bounds]).tolist()
    else:
        widths = [pad._width(lengths[start:stop]) for start, stop in bounds]
    if rows.on_device:
        return UnevenBatches(_padded_views(rows, bounds, widths, filler, trailing), kept_lengths)
    between, step, dtype = lengths.shape[1:], math.prod(trailing), rows.dtype
    row_widths = np.repeat(np.multiply(widths, step), np.multiply(sizes, math.prod(between)))
    reserve((total := int(row_widths.sum())) * dtype.itemsize)
    memory, used, pieces = backend.allocate((total,), dtype), 0, []
    for size, width in zip(sizes, widths, strict=True):
        pieces.append(np.ndarray((size, *between, width, *trailing), dtype, memory, used))
        used += pieces[-1].nbytes
    if not pad_compiled(rows.values, rows.starts, lengths * step, row_widths, filler, memory):
        views = _padded_views(rows, bounds, widths, filler, trailing)
        for piece, view in zip(pieces, views, strict=True):
            piece[...] = view
    return UnevenBatches(pieces, kept_lengths)


def _padded_views(
    rows: RaggedRows,
    bounds: list[tuple[int, int]],
    widths: list[int],
    filler: np.ndarray,
    trailing: tuple[int, ...],
) -> list[Any]:
    each = list(zip(bounds, widths, strict=True))
    wasted = (max(widths) - min(widths)) * rows.starts.size * math.prod(trailing)
    if wasted > _MOST_WASTED_VALUES:
        return [rows.take(slice(*at)).padded(width, filler, trailing) for at, width in each]
    slab, between = (
        rows.padded(max(widths), filler, trailing),
        (slice(None),) * (rows.starts.ndim - 1),
    )
    return [slab[(slice(a, b), *between, slice(width))] for (a, b), width in each]


def _widens_integers(step: SlabTransform, dtype: np.dtype[Any]) -> bool:
    """Such a cast can wait for the padding, and share its pass."""
    is_to_int64 = isinstance(step, Cast) and step.dtype == torch.int64
    return is_to_int64 and dtype.kind in "iu" and np.can_cast(dtype, np.int64)


def _work_by_position(steps: Sequence[SlabTransform], position: RowType) -> bool:
    try:
        types_through(steps, position)
    except ValueError:  # such as statistics for each position
        return False
    return not any(isinstance(step, Permute) and step.axes[0] for step in steps)
