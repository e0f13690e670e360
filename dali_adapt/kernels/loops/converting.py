"""Casts and normalization of values that lie side by side. These loops are the vectorized ones.

No operation is fused or reordered, so that each result has the bits of NumPy's.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from . import codes
from .memory import helper, pointer, reinterpret


@helper
def convert(kind: int, how: int, source: int, count: int, out: int, statistics: Any) -> None:
    """``statistics`` are the addresses of means and scales, how many there are of each, how
    many values in a row share one, and the place of the first value in its row."""
    job = (how, count, out, statistics)
    if kind == codes.BOOL:
        _convert(pointer(source, np.uint8), _truth, job)
    elif kind == codes.UINT8:
        _convert(pointer(source, np.uint8), _itself, job)
    elif kind == codes.INT8:
        _convert(pointer(source, np.int8), _itself, job)
    elif kind == codes.UINT16:
        _convert(pointer(source, np.uint16), _itself, job)
    elif kind == codes.INT16:
        _convert(pointer(source, np.int16), _itself, job)
    elif kind == codes.FLOAT16:
        _convert(pointer(source, np.uint16), _half, job)
    elif kind == codes.FLOAT32:
        _convert(pointer(source, np.float32), _itself, job)
    elif kind == codes.UINT32:
        _convert_wide(pointer(source, np.uint32), _itself, job)
    elif kind == codes.INT32:
        _convert_wide(pointer(source, np.int32), _itself, job)
    elif kind == codes.UINT64:
        _convert_wide(pointer(source, np.uint64), _itself, job)
    elif kind == codes.INT64:
        _convert_wide(pointer(source, np.int64), _itself, job)
    else:
        _convert_wide(pointer(source, np.float64), _itself, job)


@helper
def unpack(kind: int, source: int, count: int, line: int, out_kind: int, out: int) -> None:
    """``line`` is the address of four float64: a scale, an offset and two fill values."""
    job = (count, line, out_kind, out)
    if kind == codes.UINT8:
        _unpack(pointer(source, np.uint8), job)
    elif kind == codes.INT8:
        _unpack(pointer(source, np.int8), job)
    elif kind == codes.UINT16:
        _unpack(pointer(source, np.uint16), job)
    elif kind == codes.INT16:
        _unpack(pointer(source, np.int16), job)
    elif kind == codes.FLOAT32:
        _unpack(pointer(source, np.float32), job)
    elif kind == codes.UINT32:
        _unpack_to(pointer(source, np.uint32), np.float64, job)
    elif kind == codes.INT32:
        _unpack_to(pointer(source, np.int32), np.float64, job)
    else:
        _unpack_to(pointer(source, np.float64), np.float64, job)


@helper
def _unpack(values: Any, job: Any) -> None:
    if job[2] == codes.FLOAT32:
        _unpack_to(values, np.float32, job)
    else:
        _unpack_to(values, np.float64, job)


@helper
def _unpack_to(values: Any, kind: Any, job: Any) -> None:
    count, line, _, out = job
    given, results = pointer(line, np.float64), pointer(out, kind)
    scale, offset, fill, other_fill = given[0], given[1], given[2], given[3]
    for place in range(count):
        value = np.float64(values[place])
        is_missing = (value == fill) | (value == other_fill)
        results[place] = kind(np.nan if is_missing else value * scale + offset)


@helper
def _convert(values: Any, read: Any, job: Any) -> None:
    how, count, out, statistics = job
    if how == codes.NORMALIZE:
        _normalize(values, read, np.float32, count, out, statistics)
    else:
        _convert_wide(values, read, job)


@helper
def _convert_wide(values: Any, read: Any, job: Any) -> None:
    how, count, out, statistics = job
    if how == codes.NORMALIZE_WIDE:
        _normalize(values, read, np.float64, count, out, statistics)
    elif how == codes.TO_FLOAT32:
        _cast(values, read, np.float32, count, out)
    elif how == codes.TO_FLOAT64:
        _cast(values, read, np.float64, count, out)
    else:
        _cast(values, read, np.int64, count, out)


@helper
def _cast(values: Any, read: Any, kind: Any, count: int, out: int) -> None:
    results = pointer(out, kind)
    for place in range(count):
        results[place] = kind(read(values[place]))


@helper
def _normalize(values: Any, read: Any, kind: Any, count: int, out: int, statistics: Any) -> None:
    means, scales, period, run, first = statistics
    mean, scale, results = pointer(means, kind), pointer(scales, kind), pointer(out, np.float32)
    which, within = first // run % period, first % run
    done = 0
    while done < count:
        if run == 1:
            stretch = min(period - which, count - done)
            for at in range(stretch):
                centred = kind(read(values[done + at])) - mean[which + at]
                results[done + at] = centred * scale[which + at]
            which = 0
        else:
            stretch, own_mean, own_scale = (
                min(run - within, count - done),
                mean[which],
                scale[which],
            )
            for at in range(done, done + stretch):
                results[at] = (kind(read(values[at])) - own_mean) * own_scale
            which, within = which + 1 if which + 1 < period else 0, 0
        done += stretch


@helper
def _itself(value: Any) -> Any:
    return value


@helper
def _truth(byte: Any) -> Any:
    return np.uint8(byte != 0)


@helper
def _half(bits: Any) -> Any:
    """A float16 as a float32, in integers, since not every processor has an instruction for it."""
    rebias = (127 - 15) << 23
    magnitude = (np.int32(bits) & 0x7FFF) << 13
    exponent = magnitude >> 23
    widened = magnitude + (2 * rebias if exponent == 31 else rebias) + (exponent == 0) * (1 << 23)
    value = reinterpret(np.uint32(widened), np.float32)
    value -= np.float32(2.0**-14 if exponent == 0 else 0)  # a subnormal has no leading one
    signed = reinterpret(value, np.uint32) | (np.uint32(bits & 0x8000) << 16)
    return reinterpret(np.uint32(signed), np.float32)
