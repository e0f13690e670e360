"""From an Arrow column of one type to cells."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ...rows.dtypes import objects
from ...rows.ranges import edges_of, range_of
from ..tabular import FLOAT, INTEGER, TEXT, TIME, CellError, Cells, Kind, changed_by
from .base import EXACT_IN_A_FLOAT, number_kind
from .texts import repeats_itself, shared_texts

_MICROSECONDS_IN = {"day": 86_400 * 10**6, "s": 10**6, "ms": 1000, "us": 1}
_MOST_LIST_VALUES = 2**31 - 1


def is_text(kind: Any) -> bool:
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def is_coded_text(kind: Any) -> bool:
    return bool(types.is_dictionary(kind)) and is_text(kind.value_type)


def is_binary(kind: Any) -> bool:
    tests = (
        types.is_binary,
        types.is_large_binary,
        types.is_fixed_size_binary,
        types.is_binary_view,
    )
    return any(test(kind) for test in tests)


def is_list(kind: Any) -> bool:
    tests = (
        types.is_list,
        types.is_large_list,
        types.is_fixed_size_list,
        types.is_list_view,
        types.is_large_list_view,
    )
    return any(test(kind) for test in tests)


def plain(column: Any) -> Any:
    """Without its encoding. Text and bytes stay in chunks, since one array holds only 2 GiB."""
    kind = column.type
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return column.cast(pa.large_string() if is_text(kind) else pa.large_binary())
    if isinstance(column, pa.ChunkedArray) and column.num_chunks and _is_encoded(kind):
        return plain(pa.chunked_array(list(map(plain, column.chunks))))
    if isinstance(column, pa.ChunkedArray) and not (is_text(kind) or is_binary(kind)):
        if types.is_list(kind) and column.get_total_buffer_size() > _MOST_LIST_VALUES:
            column = column.cast(_with_wide_offsets(kind))
        column = column.combine_chunks() if column.num_chunks else pa.nulls(0, kind)
    if types.is_dictionary(kind):
        values = plain(column.dictionary)
        if is_text(values.type) or is_binary(values.type):
            values = values.cast(pa.large_string() if is_text(values.type) else pa.large_binary())
        return values.take(column.indices)
    if types.is_run_end_encoded(kind):
        return plain(pc.run_end_decode(column))
    if isinstance(kind, pa.UuidType):
        return pa.array([value and str(value) for value in column.to_pylist()], pa.large_string())
    name = getattr(kind, "extension_name", "")
    if name == "arrow.bool8":
        return column.storage.cast(pa.bool_())
    # The storage of other extensions, such as pandas' periods, is not their value.
    return plain(column.storage) if name.startswith(("arrow.json", "datasets.")) else column


def taken(column: Any, rows: np.ndarray) -> Any:
    """Some ascending rows. The chunks stay apart, since one array holds only 2 GiB of text."""
    if isinstance(column, pa.ChunkedArray):
        edges = edges_of([len(chunk) for chunk in column.chunks])
        own = np.split(rows, np.searchsorted(rows, edges[1:-1]))
        pieces = [taken(c, r - at) for c, r, at in zip(column.chunks, own, edges, strict=False)]
        return pa.chunked_array(pieces) if pieces else column
    try:
        return column.take(rows)
    except pa.ArrowNotImplementedError:  # for views and runs
        return plain(column).take(rows)


def _with_wide_offsets(kind: Any) -> Any:
    return pa.large_list(_with_wide_offsets(kind.value_type)) if types.is_list(kind) else kind


def _is_encoded(kind: Any) -> bool:
    is_json = getattr(kind, "extension_name", "") == "arrow.json"
    return bool(types.is_dictionary(kind) or types.is_run_end_encoded(kind) or is_json)


def meaning(kind: Any) -> str:
    """What the values of a plain column stand for."""
    while is_list(kind) or types.is_dictionary(kind) or isinstance(kind, pa.FixedShapeTensorType):
        kind = kind.value_type
    tests = {
        "nothing": types.is_null,
        "text": is_text,
        "bytes": is_binary,
        "date": lambda kind: types.is_timestamp(kind) or types.is_date(kind),
        "time of day": types.is_time,
        "duration": types.is_duration,
    }
    return next((name for name, test in tests.items() if test(kind)), "number")


def cells_of(column: Any, dtype: np.dtype[Any] | None) -> tuple[Kind, Cells]:
    """Of a plain column. ``dtype`` is what the caller will convert them to."""
    if isinstance(column.type, pa.FixedShapeTensorType):
        return _tensors(column, dtype)
    return _lists(column, dtype) if is_list(column.type) else _scalars(column, dtype)


def _scalars(column: Any, dtype: np.dtype[Any] | None) -> tuple[Kind, Cells]:
    kind = column.type
    if types.is_floating(kind):
        values = column.to_numpy(zero_copy_only=False)  # with NaN for null
        return number_kind(values.dtype), Cells(values, np.isnan(values))
    missing = column.is_null().to_numpy(zero_copy_only=False)
    if is_text(kind) and repeats_itself(column):
        return TEXT, shared_texts(column.dictionary_encode())
    if is_text(kind) or is_binary(kind):
        return TEXT, Cells(objects(column.to_pylist()), missing)
    if types.is_temporal(kind) and not types.is_interval(kind):
        return TIME, Cells(_microseconds(column), missing)
    if types.is_null(kind):
        return FLOAT, Cells(np.full(len(column), np.nan), missing)
    if types.is_decimal(kind):
        values = _decimals(column, dtype)
    elif types.is_integer(kind) or types.is_boolean(kind):
        values = column.fill_null(pa.scalar(0).cast(kind)).to_numpy(zero_copy_only=False)
    else:
        cure = "Convert it first"
        if types.is_struct(kind):
            cure = 'Name one of its members, as "column.member"'
        raise CellError(f"torch has no tensor for its type, {kind}. {cure}", None)
    return number_kind(values.dtype), Cells(values, missing)


def _microseconds(column: Any) -> np.ndarray:
    kind = column.type
    unit = "day" if types.is_date32(kind) else getattr(kind, "unit", "ms")
    whole = pa.int32() if kind.bit_width == 32 else pa.int64()
    counts: np.ndarray = column.cast(whole).cast(pa.int64()).fill_null(0).to_numpy()
    if unit in ("ns", "us"):
        return counts // 1000 if unit == "ns" else counts
    most = np.iinfo(np.int64).max // _MICROSECONDS_IN[unit]
    if (beyond := (counts > most) | (counts < -most)).any():
        problem = "it is infinite, or too far from 1970 for int64 microseconds. Replace that value"
        raise CellError(problem, int(beyond.argmax()))
    return np.asarray(counts * _MICROSECONDS_IN[unit])


def _decimals(column: Any, dtype: np.dtype[Any] | None) -> np.ndarray:
    """float64, or integers where those are asked for or where float64 would change an id."""
    floats: np.ndarray = column.cast(pa.string()).cast(pa.float64()).to_numpy(False)  # rounds well
    wants_whole = dtype is not None and dtype.kind in "iub"
    if not wants_whole and (dtype is not None or not (np.abs(floats) >= EXACT_IN_A_FLOAT).any()):
        return floats
    for whole in (INTEGER.dtype, np.dtype(np.uint64)):
        try:
            exact = column.cast(pa.from_numpy_dtype(whole)).fill_null(0).to_numpy()
        except pa.ArrowInvalid:
            continue
        return np.asarray(exact) if wants_whole or changed_by(exact, FLOAT.dtype).any() else floats
    values = [(row, value) for row, value in enumerate(column.to_pylist()) if value is not None]
    if wants_whole:
        row, value = max(values, key=lambda one: (one[1] != int(one[1]), abs(one[1])))
        raise CellError(f"{dtype} cannot hold {value}. Give dtypes float or str", row)
    if all(value == int(value) for _, value in values):
        for row, value in (one for one in values if one[1] != float(one[1])):
            raise CellError(
                f"neither int64 nor float64 can hold {value}. Pass dtypes={{<column>: str}}, or "
                "float to have it rounded",
                row,
            )
    return floats


def _lists(column: Any, dtype: np.dtype[Any] | None) -> tuple[Kind, Cells]:
    absent = column.is_null().to_numpy(zero_copy_only=False)
    sizes, shapes = [], np.empty((len(column), 0), np.int64)
    while is_list(column.type):
        sizes.append(getattr(column.type, "list_size", None))
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        owners = np.repeat(np.arange(len(shapes)), shapes.prod(axis=1))
        own = np.zeros(len(shapes), np.int64)
        own[owners] = lengths
        if (uneven := own[owners] != lengths).any():
            raise CellError("its inner lists differ in length", int(owners[uneven.argmax()]))
        shapes, column = np.column_stack([shapes, own]), column.flatten()
    try:
        kind, cells = _scalars(plain(column), dtype)
    except CellError as error:
        edges = edges_of(shapes.prod(axis=1))
        raise error.renumbered(lambda place: range_of(edges, np.array(place))) from None
    if kind == TEXT:
        raise CellError("it holds lists of text. Join each into one text first", None)
    shape: Any = None if None in sizes else tuple(sizes)
    return kind._replace(shape=shape), cells._replace(shapes=shapes, absent=absent)


def _tensors(column: Any, dtype: np.dtype[Any] | None) -> tuple[Kind, Cells]:
    kind, cells = _lists(column.storage, dtype)
    stored = column.type.shape
    order = column.type.permutation or range(len(stored))
    shape = tuple(stored[axis] for axis in order)
    assert cells.absent is not None and cells.missing is not None
    count = np.count_nonzero(~cells.absent)
    values, missing = (
        flat.reshape(count, *stored).transpose(0, *(axis + 1 for axis in order)).ravel()
        for flat in (cells.values, cells.missing)
    )
    shapes = np.outer(~cells.absent, shape).astype(np.int64)
    return kind._replace(shape=shape), Cells(values, missing, shapes, cells.absent)
