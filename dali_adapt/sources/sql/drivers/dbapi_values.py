"""Columns from a driver that gives a Python object for each value."""

from __future__ import annotations

import datetime
import decimal
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ....rows.dtypes import OBJECT, objects
from ...tabular import BOOLEAN, FLOAT, INTEGER, TEXT, TIME, CellError, Cells, Kind, microseconds
from ..query import INFINITE_TIME
from .dialects.base import INFINITE

UNSIGNED = INTEGER._replace(dtype=np.dtype(np.uint64))
_NUMBER_BYTES = 8
_NONE = type(None)
# What drivers make of an infinite time within an array.
_ENDLESS = {
    *(datetime.date.min, datetime.date.max, datetime.datetime.min, datetime.datetime.max),
    datetime.datetime.min.replace(tzinfo=datetime.timezone.utc),
    datetime.datetime.max.replace(tzinfo=datetime.timezone.utc),
}
_LISTS = (list, tuple, np.ndarray)
# Each kind, from the narrowest, and the types that it takes.
_TAKES: dict[Kind, tuple[type, ...]] = {
    BOOLEAN: (bool, np.bool_),
    INTEGER: (int, np.integer),
    FLOAT: (int, float, decimal.Decimal, np.integer, np.floating),
    TIME: (datetime.date, datetime.time, datetime.timedelta),
    TEXT: (str, bytes, bytearray, memoryview, uuid.UUID),
}


def kind_of(values: Sequence[Any]) -> Kind:
    """The kind that takes most of them; ``cells_of`` then names a value that it does not take."""
    present = [value for value in values if value is not None]
    if present and isinstance(present[0], _LISTS):
        inner = [item for row in present if isinstance(row, _LISTS) for item in leaves(row)]
        kind = kind_of(inner)
        if kind == TEXT:
            raise CellError("it holds arrays of text. Join each into one text in the query", None)
        return kind._replace(shape=None)
    if not present:
        return FLOAT
    types = Counter(map(type, present))
    if not isinstance(present[0], sum(_TAKES.values(), ())):
        problem = f"torch has no tensor for {present[0]!r:.80}. Select numbers or text from it"
        raise CellError(problem, None)
    return max(
        _TAKES, key=lambda kind: sum(n for t, n in types.items() if issubclass(t, _TAKES[kind]))
    )


def cells_of(values: Sequence[Any], kind: Kind) -> Cells | CellError:
    try:
        if kind.shape is not None:
            return _scalars(values, kind)
        rows = [_array(row, kind, place) for place, row in enumerate(values)]
        return Cells.of_arrays(rows, kind.dtype)
    except CellError as error:
        return error


def _scalars(values: Sequence[Any], kind: Kind) -> Cells:
    types, takes = set(map(type, values)), _TAKES[INTEGER if kind == UNSIGNED else kind]
    if kind == INTEGER and decimal.Decimal in types:
        values = [_whole(value) for value in values]
        types = set(map(type, values))
    elif kind == TIME and int in types:  # the database has counted the microseconds
        if INFINITE in values:
            raise CellError(INFINITE_TIME, list(values).index(INFINITE))
        kind, takes = INTEGER, (int,)
    if wrong := {t for t in types - {_NONE} if not issubclass(t, takes)}:
        place = next(place for place, value in enumerate(values) if type(value) in wrong)
        raise CellError(
            f"it holds {values[place]!r:.80} among {kind.name} values. Give the column one type "
            "with CAST or NULLIF in the query",
            place,
        )
    array = objects(values)
    missing = np.array([value is None for value in values]) if _NONE in types else None
    if kind.dtype == OBJECT:
        return Cells(
            array if types <= {str, bytes, _NONE} else objects([*map(_text, values)]), missing
        )
    if kind == TIME:
        array = objects([0 if value is None else microseconds(value) for value in values])
    if missing is not None:
        array[missing] = 0
    try:
        return Cells(array.astype(kind.dtype), missing)
    except OverflowError:
        held = np.iinfo(kind.dtype)
        place = int(((array < held.min) | (array > held.max)).argmax())
        problem = (
            f"{array[place]} is too large for {kind.dtype}. Cast it to a float or to text in the "
            "query"
        )
        raise CellError(problem, place) from None


def _array(row: Any, kind: Kind, place: int) -> np.ndarray | None:
    if row is None:
        return None
    nested = np.array(row, object)
    try:
        if not nested.ndim:
            raise CellError(f"it holds {row!r:.80} among arrays", None)
        if kind.name == TIME.name and _ENDLESS.intersection(nested.flat):
            raise CellError(INFINITE_TIME, None)
        values, missing, *_ = _scalars(nested.ravel().tolist(), kind._replace(shape=()))
    except CellError as error:
        raise CellError(str(error), place) from None
    return np.ma.array(values, mask=False if missing is None else missing).reshape(nested.shape)


def leaves(row: Iterable[Any]) -> list[Any]:
    return [leaf for item in row for leaf in (leaves(item) if isinstance(item, _LISTS) else [item])]


def _text(value: Any) -> str | bytes | None:
    if value is None:
        return value
    return str(value) if isinstance(value, (str, uuid.UUID)) else bytes(value)


def _whole(value: Any) -> Any:
    is_whole = isinstance(value, decimal.Decimal) and value.is_finite() and value == int(value)
    return int(value) if is_whole else value


def value_bytes(value: Any) -> int:
    if isinstance(value, (str, bytes, bytearray, memoryview)):
        return _NUMBER_BYTES + len(value)
    if isinstance(value, (list, tuple)):
        is_flat = bool(value) and isinstance(value[0], (int, float))
        return _NUMBER_BYTES * len(value) if is_flat else sum(map(value_bytes, value))
    return value.nbytes if isinstance(value, np.ndarray) else _NUMBER_BYTES
