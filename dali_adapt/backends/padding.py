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
from ..runtime.buffers import Allocate
from ..transforms import Cast, Pad, Permute
from ..transforms.base import SlabTransform
from ..transforms.chain import TransformChain, types_through
from .base import Backend
from .images import places_from

_MOST_WASTED_VALUES = 1 << 20  # in padding a whole slab at once, to the width of its widest batch


class UnevenBatches(NamedTuple):
    """An array or tensor for each batch, since each has a width of its own."""

    pieces: list[Any]
    lengths: np.ndarray | None = None  # of all their rows, where Pad returns those
    masks: Sequence[np.ndarray] = ()  # one for each batch, where Pad returns those
    # For a callable before Pad: where a piece holds rows that differ, end to end, their shapes.
    row_shapes: Sequence[list[tuple[int, ...]] | None] = ()

    def on_device(self, backend: Backend) -> list[Any]:
        """The field's value in each batch."""
        batches = backend.uneven_batches(self.pieces)
        if self.row_shapes:
            return list(map(_as_list, batches, self.row_shapes))
        if self.masks:
            return list(zip(batches, backend.uneven_batches(list(self.masks)), strict=True))
        if self.lengths is None:
            return batches
        bounds = bounds_of(list(map(len, self.pieces)))
        own = [torch.from_numpy(self.lengths[start:stop]) for start, stop in bounds]
        return list(zip(batches, own, strict=True))


def _as_list(batch: torch.Tensor, shapes: list[tuple[int, ...]] | None) -> Any:
    if shapes is None:
        return batch
    rows = batch.split_with_sizes(list(map(math.prod, shapes)))
    return list(rows if max(map(len, shapes)) == 1 else map(torch.reshape, rows, shapes))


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
    """Padded, stacked, or left to a later Pad. Only the rows of one batch have to be alike."""
    bounds, pad = bounds_of(sizes), chain.pad
    if pad is None:
        reserve(rows.nbytes)
        each = [rows.take(slice(*at)) for at in bounds]
        if not chain.pads_later or rows.starts.ndim > 1:
            return UnevenBatches([some.stacked(chain.label) for some in each])
        pieces, shapes = zip(*(_stacked_or_joined(some, chain.label) for some in each), strict=True)
        return UnevenBatches(list(pieces), row_shapes=shapes)
    with chain.naming_the_field():
        rows = pad._cut(rows.packed())
        trailing, filler = rows.trailing_shape(), pad._filler(rows.dtype)
    lengths = rows.shapes[..., 0].copy()
    kept_lengths = lengths if pad.return_lengths else None
    if trailing and len(sizes) > 1 and not all(lengths[a:b].any() for a, b in bounds):
        # A batch of empty rows must not get its shape from whichever batches share its slab.
        parts = []
        for start, stop in bounds:
            with places_from(start):
                some = rows.take(slice(start, stop))
                parts.append(uneven_batches(some, chain, [stop - start], backend))
        masks = [mask for part in parts for mask in part.masks]
        return UnevenBatches([part.pieces[0] for part in parts], kept_lengths, masks)
    if pad.length is None and lengths.ndim == 1 and all(sizes):
        widths = np.maximum.reduceat(lengths, [start for start, _ in bounds]).tolist()
    else:
        widths = [pad._width(lengths[start:stop]) for start, stop in bounds]
    padding = _Padding(pad, sizes, widths, backend.allocate)
    masks = padding.masks(lengths) if pad.return_mask else []
    return UnevenBatches(padding.pieces(rows, filler, trailing), kept_lengths, masks)


def _stacked_or_joined(rows: RaggedRows, label: str) -> tuple[np.ndarray, Any]:
    rows = rows.packed()
    if (rows.shapes == rows.shapes[:1]).all():
        return rows.stacked(label), None
    return rows.compacted().values, [row.shape for row in rows.gather()]


class _Padding(NamedTuple):
    """Of a slab's batches, which have these sizes and widths."""

    pad: Pad
    sizes: list[int]
    widths: list[int]
    allocate: Allocate

    def masks(self, lengths: np.ndarray) -> list[np.ndarray]:
        """They are rows of True, padded with False."""
        ones = RaggedRows(np.ones(max(self.widths), bool), 0 * lengths, lengths[..., None])
        return self.pieces(ones, np.array(False), ())

    def pieces(self, rows: RaggedRows, filler: np.ndarray, trailing: tuple[int, ...]) -> list[Any]:
        if rows.on_device:
            return self._views(rows, filler, trailing)
        sizes, widths = self.sizes, self.widths
        between, step, dtype = rows.starts.shape[1:], math.prod(trailing), rows.dtype
        row_widths = np.repeat(np.multiply(widths, step), np.multiply(sizes, math.prod(between)))
        reserve((total := int(row_widths.sum())) * dtype.itemsize)
        memory, used = self.allocate((total,), dtype), 0
        pieces: list[np.ndarray] = []
        for size, width in zip(sizes, widths, strict=True):
            pieces.append(np.ndarray((size, *between, width, *trailing), dtype, memory, used))
            used += pieces[-1].nbytes
        starts, counts = rows.starts.ravel(), rows.shapes[..., 0].ravel() * step
        if self.pad.side == "left":  # a row's padding follows the row before, or an empty first one
            gaps = np.append(row_widths - counts, 0)
            starts, counts = np.append(0, starts), np.append(0, counts)
            row_widths = counts + gaps
        if not pad_compiled(rows.values, starts, counts, row_widths, filler, memory):
            for piece, view in zip(pieces, self._views(rows, filler, trailing), strict=True):
                piece[...] = view
        return pieces

    def _views(self, rows: RaggedRows, filler: np.ndarray, trailing: tuple[int, ...]) -> list[Any]:
        pad, widest = self.pad, max(self.widths)
        each = list(zip(bounds_of(self.sizes), self.widths, strict=True))
        wasted = (widest - min(self.widths)) * rows.starts.size * math.prod(trailing)
        if wasted > _MOST_WASTED_VALUES:
            return [pad._padded(rows.take(slice(*at)), n, filler, trailing) for at, n in each]
        slab = pad._padded(rows, widest, filler, trailing)
        between, left = (slice(None),) * (rows.starts.ndim - 1), pad.side == "left"
        return [
            slab[(slice(*at), *between, slice(widest - n, None) if left else slice(n))]
            for at, n in each
        ]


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
