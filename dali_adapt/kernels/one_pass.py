"""Gather, byte and axis order, crop, flip, unpacking and a cast or normalization, in one pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .library import compiled
from .loops import codes

TYPE_CODES = {np.dtype(name): code for code, name in enumerate(codes.TYPE_NAMES)}
VALUES_IN_A_TILE = 2048  # short rows are converted together, since vector loops are slow to start

_CASTS = {
    np.dtype(np.float32): codes.TO_FLOAT32,
    np.dtype(np.float64): codes.TO_FLOAT64,
    np.dtype(np.int64): codes.TO_INT64,
}
_SHORT_ROW_VALUES = 256
_BYTES_STREAMED = 2 << 20  # less may still be in the cache when the loop gets to it


class Conversion(NamedTuple):
    """Value ``i`` of a row has the mean and the scale at ``i // run % period``."""

    how: int = codes.KEEP
    means: Any = 0
    scales: Any = 0
    period: int = 0
    run: int = 0


class Windows(NamedTuple):
    """Crops and flips of the last two axes. ``lines`` has, for each row and then each of the two,
    the pixel that comes first and a step of 1 or -1. Beyond the image lies the ``filler``."""

    lines: np.ndarray
    filler: np.ndarray


class Packed(NamedTuple):
    """Rows that come as ``value * scale + offset``, computed in float64, or as NaN for a fill.

    Each has an address, and a line of its scale, its offset and two fills. For clips, both have
    axes for the frames after the first.
    """

    addresses: np.ndarray
    lines: np.ndarray
    dtype: np.dtype[Any]  # of the real values


_KEEP = Conversion()
_NOT_PACKED = (0, 0, 0, 1)
_HIGHEST_ADDRESS = 2**63 - 1


def cast_between(stored: np.dtype[Any], wanted: np.dtype[Any]) -> Conversion | None:
    """None where a kernel is not sure to give the bits that torch gives."""
    if stored == wanted:
        return _KEEP
    if stored not in TYPE_CODES or wanted not in _CASTS:
        return None
    exact = stored.kind != "f" or (wanted.kind == "f" and stored.itemsize > 2)
    return Conversion(_CASTS[wanted]) if exact else None


def is_worth_streaming(out: np.ndarray) -> bool:
    """Whether a kernel should write it past the processor's cache."""
    return out.nbytes >= _BYTES_STREAMED


def gather_compiled(
    base: np.ndarray,
    rows: np.ndarray | None,
    out: np.ndarray,
    conversion: Conversion = _KEEP,
    windows: Windows | None = None,
    packed: Packed | None = None,
) -> bool:
    """``out[:] = base[rows]``, converted. False where there is no kernel for that, or none yet.

    ``packed`` rows are found by their addresses, and ``base`` only tells their type and layout.
    """
    if (library := compiled()) is None or not out.size:
        return False
    whole: Sequence[Any] = (base, len(base), base.strides[0])
    unpacking: Sequence[Any] = _NOT_PACKED
    if packed is not None:
        if not out.flags.c_contiguous:
            return False
        frames = packed.addresses.size // len(out)
        whole, rows = (0, _HIGHEST_ADDRESS, 1), packed.addresses.ravel()
        out = out.reshape(len(rows), *out.shape[packed.addresses.ndim :])
        windows = windows and windows._replace(lines=windows.lines.repeat(frames, axis=0))
        conversion = conversion if conversion.how else Conversion(_CASTS[packed.dtype])
        packings = np.ascontiguousarray(packed.lines, np.float64).reshape(len(rows), 4)
        unpacking = packings, TYPE_CODES[packed.dtype], np.empty(codes.VALUES_IN_A_PIECE), frames
    count = len(out)
    stored = (base.dtype, base.shape[1:], base.strides[1:])
    streams = is_worth_streaming(out) and out.flags.c_contiguous
    made = (out.dtype, out.shape[1:], out.strides, streams)
    layout = _layout(stored, made, conversion.how, windows is not None, packed is None)
    if layout is None:
        return False
    axes, axis_count, swap, kind, tile_rows, scratch_bytes = layout
    if count != len(base if rows is None else rows) or not out.flags.writeable:
        raise ValueError("There is no room for these rows")
    cut: Sequence[Any] = (0, 0, 0, 0)
    if windows is not None:
        lines = np.ascontiguousarray(windows.lines, np.int64).reshape(count, 4)
        axes, cut = axes.copy(), (lines, *base.shape[-2:], windows.filler.astype(base.dtype))
    numbers = 0 if rows is None else np.ascontiguousarray(rows, np.int64)
    library.run(
        "gather_rows",
        out.nbytes,
        *(*whole, numbers, count),
        *(axes, axis_count, base.itemsize, swap, *cut, kind, *conversion),
        *(scratch_bytes and np.empty(scratch_bytes, np.uint8), tile_rows),
        np.empty(codes.VALUES_IN_A_PIECE + 8) if streams else 0,
        *(out.size // count, out.itemsize, out, out.strides[0]),
        *unpacking,
    )
    return True


def merged_axes(axes: Sequence[Sequence[int]]) -> list[list[int]]:
    """The same walk over fewer and longer axes. Each is a size, and then its strides."""
    merged: list[list[int]] = []
    for size, *strides in (axis for axis in axes if axis[0] != 1):
        if merged and merged[-1][1:] == [size * stride for stride in strides]:
            size *= merged.pop()[0]
        merged.append([size, *strides])
    return merged


@lru_cache(256)
def _layout(
    stored: Any, made: Any, how: int, has_windows: bool, tiles: bool
) -> tuple[Any, ...] | None:
    """What the kernel needs to know of the two arrays, or None where it cannot serve them."""
    dtype, shape, strides = stored
    out_dtype, out_shape, (out_stride, *out_strides), streams = made
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    swap = 0 if dtype.isnative else dtype.itemsize // (2 if dtype.kind == "c" else 1)
    whole = slice(-2 if has_windows else None)
    if dtype.hasobject or shape[whole] != out_shape[whole] or len(shape) != len(out_shape):
        return None
    items, out_item_bytes = math.prod(out_shape), out_dtype.itemsize
    rows_are_contiguous = merged_axes(list(zip(out_shape, out_strides, strict=True))) in (
        [],
        [[items, out_item_bytes]],
    )
    if how == codes.KEEP:
        fits = native == out_dtype and (rows_are_contiguous or not (swap or has_windows))
        fits = fits and (not swap or native in TYPE_CODES or native.kind == "c")
    else:
        wanted = _CASTS.get(out_dtype) if how < codes.NORMALIZE else out_dtype == np.float32 and how
        fits = native in TYPE_CODES and how == wanted and rows_are_contiguous
        fits = fits and out_stride == items * out_item_bytes
    if not fits or (has_windows and dtype.itemsize not in (1, 2, 4, 8)):
        return None
    if how != codes.KEEP or rows_are_contiguous:
        out_strides = [math.prod(out_shape[n + 1 :]) * dtype.itemsize for n in range(len(shape))]
    each = list(zip(out_shape, strides, out_strides, strict=True))
    axes = merged_axes(each[whole]) + [list(axis) for axis in each[len(each[whole]) :]]
    if not has_windows and axes in ([], [[items, dtype.itemsize, dtype.itemsize]]):
        axes = []
    elif len(axes) == 1:
        axes.insert(0, [1, 0, 0])
    in_pieces = how != codes.KEEP or streams
    tiles = tiles and in_pieces and items < _SHORT_ROW_VALUES
    tile_rows = VALUES_IN_A_TILE // items if tiles else 1
    arranges = in_pieces and (axes or swap or tile_rows > 1)
    scratch_bytes = tile_rows * items * dtype.itemsize if arranges else 0
    table = np.array(axes, np.int64) if axes else 0
    return table, len(axes), swap, TYPE_CODES.get(native, 0), tile_rows, scratch_bytes
