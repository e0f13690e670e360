"""Tables whose columns have types of their own: Arrow, Parquet and pandas."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ...rows.dtypes import OBJECT, objects
from ..tabular import FLOAT, TEXT, TIME, CellError, Cells, Kind
from .base import ColumnPosition, Table, Wanted, number_kind
from .parsing import DecimalClues, parse_cells
from .texts import repeats_itself, shared_texts

_MICROSECONDS_IN = {"s": 10**6, "ms": 1000, "us": 1}
_BYTES_WORTH_RETURNING = 1 << 20


class ArrowTable(Table):
    def __init__(
        self,
        label: str,
        names: Sequence[str],
        column_at: Callable[[int], Any],
        untyped: Sequence[str] = (),
    ) -> None:
        self.label = label
        self.names = names
        self._column_at = column_at
        self._untyped = untyped

    def _read(self, place: int, wanted: Wanted, fill: Any) -> tuple[Kind, Cells]:
        try:
            column = self._column_at(place)
            as_text = isinstance(wanted, np.dtype) and wanted == OBJECT
            asks_to_parse = wanted is not None or self.names[place] in self._untyped
            if _is_coded_text(column.type) and (as_text or not asks_to_parse):
                return TEXT, shared_texts(column)
            column = _plain(column)
            if column.nbytes > _BYTES_WORTH_RETURNING:
                return_memory()  # of the pieces that it was joined from
            has_digits = isinstance(wanted, str) and types.is_integer(column.type)  # 20240131
            if has_digits or (asks_to_parse and not as_text and _is_text(column.type)):
                texts = column.cast(pa.large_string()).fill_null("")
                return parse_cells(texts, wanted, fill, DecimalClues(None, ",", [texts]))
            if as_text and not _is_binary(column.type):
                column = column.cast(pa.large_string())
            return _lists(column) if _is_list(column.type) else _scalars(column)
        except (pa.ArrowException, OverflowError) as error:
            raise CellError(f"{error}. Give the column values of one type", None) from None

    def _stored(self, place: int) -> Cells:
        return self._read(place, None, None)[1]


class FrameTable(ArrowTable):
    def __init__(self, frame: Any) -> None:
        super().__init__("the DataFrame", list(map(str, frame.columns)), self._converted)
        self._frame = frame
        self._labels = set(frame.columns)

    def place(self, name: str, argument: str) -> int:
        """An integer that is a column's label means that column."""
        if isinstance(name, ColumnPosition) and int(name) in self._labels:
            name = str(int(name))
        return super().place(name, argument)

    def _converted(self, place: int) -> Any:
        column = self._frame.iloc[:, place]
        kinds = set(map(type, column)) if column.dtype == OBJECT else set()
        for one, other in ((str, bytes), (datetime.date, datetime.datetime)):
            if one in kinds and any(issubclass(kind, other) for kind in kinds):
                problem = f"it mixes {one.__name__} and {other.__name__}. Give it one type"
                raise CellError(problem, None)
        if column.dtype == OBJECT and any(
            np.ndim(cell) > 1 for cell in column.dropna()[:1] if hasattr(cell, "ndim")
        ):
            column = column.map(_nested, na_action="ignore")
        return pa.array(column, from_pandas=True)


def return_memory() -> None:
    """pyarrow keeps what it has freed, and NumPy cannot use that."""
    pa.default_memory_pool().release_unused()


def _nested(array: Any) -> Any:
    """Arrow takes arrays of one axis only."""
    return np.asarray(array) if array.ndim < 2 else [_nested(inner) for inner in array]


def _plain(column: Any) -> Any:
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if isinstance(column.type, pa.FixedShapeTensorType):
        return pa.array(_nested(column.to_numpy_ndarray()))
    if isinstance(column.type, pa.UuidType):
        return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    return column.dictionary_decode() if types.is_dictionary(column.type) else column


def _is_text(kind: Any) -> bool:
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def _is_coded_text(kind: Any) -> bool:
    return bool(types.is_dictionary(kind)) and _is_text(kind.value_type)


def _is_binary(kind: Any) -> bool:
    tests = (
        types.is_binary,
        types.is_large_binary,
        types.is_fixed_size_binary,
        types.is_binary_view,
    )
    return any(test(kind) for test in tests)


def _is_list(kind: Any) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _scalars(column: Any) -> tuple[Kind, Cells]:
    kind = column.type
    if types.is_floating(kind):
        values = column.to_numpy(zero_copy_only=False)  # with NaN for null
        return number_kind(values.dtype), Cells(values, np.isnan(values))
    missing = column.is_null().to_numpy(zero_copy_only=False)
    if _is_text(kind) and not types.is_string_view(kind) and repeats_itself(column):
        return TEXT, shared_texts(column.dictionary_encode())
    if _is_text(kind) or _is_binary(kind):
        return TEXT, Cells(objects(column.to_pylist()), missing)
    if types.is_date(kind):
        column = column.cast(pa.timestamp("us"))
    if types.is_temporal(kind) and not types.is_interval(kind):
        whole = pa.int32() if column.type.bit_width == 32 else pa.int64()
        counts, unit = column.cast(whole).cast(pa.int64()).fill_null(0), column.type.unit
        if unit == "ns":
            return TIME, Cells(counts.to_numpy() // 1000, missing)
        return TIME, Cells(pc.multiply_checked(counts, _MICROSECONDS_IN[unit]).to_numpy(), missing)
    if types.is_decimal(kind) or types.is_null(kind):
        # Through text, which rounds correctly.
        return FLOAT, Cells(column.cast(pa.string()).cast(pa.float64()).to_numpy(False), missing)
    if types.is_integer(kind) or types.is_boolean(kind):
        values = column.fill_null(pa.scalar(0).cast(kind)).to_numpy(zero_copy_only=False)
    else:
        raise CellError(f"torch has no tensor for its type, {kind}. Convert it first", None)
    return number_kind(values.dtype), Cells(values, missing)


def _lists(column: Any) -> tuple[Kind, Cells]:
    absent = column.is_null().to_numpy(zero_copy_only=False)
    known = (column.type.list_size,) if types.is_fixed_size_list(column.type) else None
    shapes = np.empty((len(column), 0), np.int64)
    while _is_list(column.type):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        owners = np.repeat(np.arange(len(shapes)), shapes.prod(axis=1))
        own = np.zeros(len(shapes), np.int64)
        own[owners] = lengths
        if (uneven := own[owners] != lengths).any():
            raise CellError("its inner lists differ in length", int(owners[uneven.argmax()]))
        shapes, column = np.column_stack([shapes, own]), column.flatten()
    kind, cells = _scalars(_plain(column))
    if kind == TEXT:
        raise CellError("it holds lists of text. Join each into one text first", None)
    shape = known if shapes.shape[1] == 1 else None
    return kind._replace(shape=shape), cells._replace(shapes=shapes, absent=absent)
