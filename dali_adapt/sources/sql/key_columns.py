"""The keys of a query's rows, which number them."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

from ...errors import DataError
from ...rows.dtypes import objects
from .query import Query
from .texts import Latin1

_TEXT = np.dtypes.StringDType()
_KEYS_AT_ONCE = 1 << 16
_NAN = object()
_ZERO = datetime.timedelta()
_COMPARE_RIGHTLY = {int, str, bytes, type(None)}


class Keys:
    """Of a query, in order: row ``i`` is the one with the ``i``-th key."""

    def __init__(self, names: Sequence[str], columns: list[np.ndarray], label: str) -> None:
        self.names, self.columns, self._label = names, columns, label
        self.segment_names: np.ndarray | None = None  # once a scan has had a series

    def scan(self, connection: Any, query: Query, series: list[int], by_key: bool) -> np.ndarray:
        """Take in the query's keys, in key order or its own. Returns the segments' edges."""
        with contextlib.closing(query.scan(connection, [*query.key, *series], by_key)) as rows:
            return self.take_in(rows, bool(series))

    def take_in(self, pieces: Iterable[Sequence[Any]], segmented: bool) -> np.ndarray:
        """Returns the segments' edges. ``pieces`` are lists of rows in order, each ending in
        its series if ``segmented``."""
        names = self.names
        kept: list[list[np.ndarray]] = [[] for _ in names]
        starts, count = [0], 0
        last: list[Any] = []
        firsts: list[np.ndarray] = []
        for rows in pieces:
            overlap, rows = len(last), [*last, *rows]
            columns = [_compact(values) for values in zip(*rows, strict=True)]
            self._check(columns[: len(names)])
            if segmented:
                changes = np.flatnonzero(_changes(columns[-1])) + 1
                starts += (changes + count - overlap).tolist()
                firsts.append(columns[-1][changes if overlap else np.append(0, changes)])
            for parts, values in zip(kept, columns, strict=False):
                parts.append(values[overlap:])
            count, last = count + len(rows) - overlap, rows[-1:]
        self.columns = [_joined(parts) for parts in kept]
        self.segment_names = _joined(firsts) if firsts else None
        return np.array([*starts, count])

    @cached_property
    def are_rising_integers(self) -> bool:
        """Then a run of rows is a range of keys."""
        first = self.columns[0]
        is_one_integer = len(self.columns) == 1 and first.dtype.kind == "i"
        return is_one_integer and bool((first[1:] > first[:-1]).all())

    def equals(self, other: Keys) -> bool:
        pairs = zip(self.columns, other.columns, strict=True)
        return all(np.array_equal(comparable_array(a), comparable_array(b)) for a, b in pairs)

    def at(self, rows: np.ndarray) -> list[np.ndarray]:
        return [column[rows] for column in self.columns]

    def describe(self, row: int) -> str:
        return f"row {row} ({self._spelt(self.columns, row)})"

    def identity(self) -> Iterator[bytes]:
        for column in self.columns:
            for start in range(0, len(column), _KEYS_AT_ONCE):
                piece = column[start : start + _KEYS_AT_ONCE]
                yield piece.tobytes() if piece.dtype.kind == "i" else ascii(piece.tolist()).encode()

    def repeated_error(self, which: str) -> DataError:
        return DataError(
            f"The key of {self._label} is not unique: there are several rows for {which}. Give "
            "key= a unique column or a tuple of columns, or leave it out to read the result once."
        )

    def _check(self, columns: list[np.ndarray]) -> None:
        for name, values in zip(self.names, columns, strict=True):
            if values.dtype == object and any(value is None for value in values):
                raise DataError(
                    f"The key {name!r} of {self._label} is NULL in some rows, which could not be "
                    "fetched. Leave them out with WHERE, or give key= another column."
                )
        differs = np.logical_or.reduce([_changes(values) for values in columns])
        if not differs.all():
            raise self.repeated_error(self._spelt(columns, int(differs.argmin())))

    def _spelt(self, columns: list[np.ndarray], place: int) -> str:
        pairs = zip(self.names, columns, strict=True)
        return ", ".join(
            f"{name} = {values[place : place + 1].tolist()[0]!r:.80}" for name, values in pairs
        )


def comparable(values: Sequence[Any]) -> Sequence[Any]:
    """Values that Python takes for equal, and hashes alike, just where a database does."""
    return values if set(map(type, values)) <= _COMPARE_RIGHTLY else list(map(_equatable, values))


def _equatable(value: Any) -> Any:
    if isinstance(value, datetime.datetime) and value.tzinfo:
        # Within a zone Python compares the clock's readings, which repeat when summer time ends.
        return value.replace(tzinfo=None) - datetime.datetime.min - (value.utcoffset() or _ZERO)
    return _NAN if isinstance(value, (float, Decimal)) and value != value else _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, Latin1):
        return value.as_key()
    if isinstance(value, datetime.datetime) and value.fold and value.tzinfo:
        # Old protocols of pickle, as torch.save uses, forget which of two readings it is.
        return value.replace(tzinfo=datetime.timezone(value.utcoffset() or _ZERO), fold=0)
    return bytes(value) if isinstance(value, (memoryview, bytearray)) else value


def comparable_array(values: np.ndarray) -> np.ndarray:
    return objects(list(comparable(values.tolist()))) if values.dtype == object else values


def _changes(values: np.ndarray) -> np.ndarray:
    """Between neighbours."""
    values = comparable_array(values)
    return np.asarray(values[:-1] != values[1:])


def _compact(values: Sequence[Any]) -> np.ndarray:
    types = set(map(type, values))
    with contextlib.suppress(OverflowError):
        if types == {int}:
            return np.array(values, np.int64)
    if types == {str} and "\0" not in "".join(values):  # NumPy's comparisons stop at a NUL
        return np.array(values, _TEXT)
    return objects(list(map(_plain, values)))


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(object) for part in parts]
    return np.concatenate(parts) if parts else np.empty(0, np.int64)
