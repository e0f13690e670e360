"""From one field's rows of a slab to its values in the slab's batches."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..order.augmentation import Numbering
from ..rows.dtypes import RowType, holds_arrays, stack_ragged, torch_type, unequal_rows_error
from ..rows.ragged import Packed
from ..rows.ranges import Picked, bounds_of
from ..sources.column import picked_bytes
from ..transforms.base import Sample
from ..transforms.chain import Program
from .base import Backend
from .images import sample_batches

_MOST_WASTED_VALUES = 1 << 20


def field_batches(
    rows: Picked | Packed,
    program: Program,
    sizes: list[int],
    backend: Backend,
    numbering: Numbering,
) -> list[Any]:
    if not program.by_sample:
        return _slab_batches(rows, program, sizes, backend)
    assert isinstance(rows, Picked)
    values = rows.gather(backend.allocate)
    if values.size and values.dtype.hasobject:
        program.check(RowType(values.dtype, (), holds_arrays(values)))
    return sample_batches(values, program, sizes, backend, numbering)


def _slab_batches(
    rows: Picked | Packed, program: Program, sizes: list[int], backend: Backend
) -> list[Any]:
    if isinstance(rows, Packed):
        return _packed_batches(program.run_early(rows), program, sizes, backend)
    if rows.dtype.hasobject:
        return _object_batches(rows.gather(), program, sizes, backend)
    if program.encoder or program.pad:
        program.check(RowType(rows.dtype, rows.row_shape))
    if program.pad:
        return _slab_batches(Packed.of(rows.gather()), program, sizes, backend)
    program.samples(program.early, Sample(torch_type(rows.dtype), rows.row_shape))
    return backend.batches(rows, program.early, sizes)


def _object_batches(
    values: np.ndarray, program: Program, sizes: list[int], backend: Backend
) -> list[Any]:
    ragged = holds_arrays(values)
    if values.size:
        program.check(RowType(values.dtype, (), ragged))
    if program.encoder:
        encoded = program.encode(values)
        rows = encoded if isinstance(encoded, Packed) else Picked(encoded)
        return _slab_batches(rows, program.after_encoding(), sizes, backend)
    pieces = [values[start:stop] for start, stop in bounds_of(sizes)]
    if not ragged:
        return [piece.tolist() for piece in pieces]
    batches = []
    for piece in pieces:  # one by one, since only the rows of one batch have to be alike
        if program.pad:
            with program.naming_the_field():
                packed = Packed.of(piece)
            batches += _slab_batches(packed, program, [len(piece)], backend)
        else:
            stacked = stack_ragged(piece, program.label)
            program.samples(program.early, Sample(torch_type(stacked.dtype), stacked.shape[1:]))
            batches += backend.uneven_batches([stacked], program.early)
    return batches


def _packed_batches(
    packed: Packed, program: Program, sizes: list[int], backend: Backend
) -> list[Any]:
    filler = filler_for(program, packed.dtype)
    pieces = padded_pieces(
        packed.lengths, program, sizes, lambda rows, width: packed[rows].padded(width, filler)
    )
    if program.after_pad:
        for shape in {piece.shape[1:] for piece in pieces}:
            program.samples(program.after_pad, Sample(torch_type(packed.dtype), shape))
    dtype = packed.dtype
    memory, used, arrays = backend.allocate((sum(piece.size for piece in pieces),), dtype), 0, []
    for piece in pieces:
        arrays.append(array := np.ndarray(piece.shape, dtype, memory, used))
        array[...] = piece
        used += array.nbytes
    batches = backend.uneven_batches(arrays, program.after_pad)
    return with_lengths(batches, packed.lengths, program, sizes)


def filler_for(program: Program, dtype: np.dtype[Any]) -> np.ndarray:
    with program.naming_the_field():
        return program.pad._filler(dtype) if program.pad else np.zeros((), dtype)


def padded_pieces(
    lengths: np.ndarray, program: Program, sizes: list[int], pad: Callable[[slice, int], Any]
) -> list[Any]:
    """Each batch at its own width. ``pad`` gives some rows at one width, as an array or tensor."""
    bounds = bounds_of(sizes)
    if program.pad is None:
        widths = [_common_length(lengths[a:b], program.label) for a, b in bounds]
    elif program.pad.length is None and lengths.ndim == 1 and all(sizes):
        widths = np.maximum.reduceat(lengths, [start for start, _ in bounds]).tolist()
    else:
        widths = [program.pad._width(lengths[a:b]) for a, b in bounds]
    if (max(widths) - min(widths)) * lengths.size > _MOST_WASTED_VALUES:
        return [pad(slice(*bound), width) for bound, width in zip(bounds, widths, strict=True)]
    slab = pad(slice(None), max(widths))
    if lengths.ndim == 1:
        return [slab[a:b, :width] for (a, b), width in zip(bounds, widths, strict=True)]
    between = (slice(None),) * (lengths.ndim - 1)
    return [slab[(slice(*at), *between, slice(n))] for at, n in zip(bounds, widths, strict=True)]


def with_lengths(
    batches: list[Any], lengths: np.ndarray, program: Program, sizes: list[int]
) -> list[Any]:
    if program.pad is None or not program.pad.return_lengths:
        return batches
    own = [torch.from_numpy(lengths[start:stop]) for start, stop in bounds_of(sizes)]
    return list(zip(batches, own, strict=True))


def bytes_on_the_way(rows: Picked | Packed, program: Program, batches: list[Any]) -> int:
    """The memory that these rows take, as read and after each step."""
    by_slab = program.pad is None and not program.by_sample
    if isinstance(rows, Picked) and not rows.dtype.hasobject and by_slab:
        samples = program.samples(program.early, Sample(torch_type(rows.dtype), rows.row_shape))
        return rows.length * sum(math.prod(one.shape) * one.dtype.itemsize for one in samples)
    made = 2 * result_bytes(batches)
    return made if isinstance(rows, Packed) else made + picked_bytes(rows)


def result_bytes(batches: list[Any]) -> int:
    """Judged from the first and the last batch."""
    ends = [one[0] if type(one) is tuple else one for one in (batches[0], batches[-1])]
    return len(batches) * max(getattr(one, "nbytes", 0) for one in ends)


def _common_length(lengths: np.ndarray, label: str) -> int:
    longest = int(lengths.max(initial=0))
    if (lengths != longest).any():
        raise unequal_rows_error(label, (int(lengths.min()),), (longest,))
    return longest
