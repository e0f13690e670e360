"""Fetching rows by key, and making sure that each came exactly once."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...errors import DataError
from ...rows.dense import DenseRows
from ...rows.dtypes import RowType, objects
from ...rows.fields import Fields
from ...rows.ranges import storage_order
from ...rows.slab import Rows, concatenate
from ...runtime import meter
from ...runtime.allowance import bytes_left, reserve
from ..readers.base import ReadContext
from ..readers.columns import NamedReader, field_type
from ..tabular import CellError, ColumnRule
from .database import Database
from .query import ROWS_AT_ONCE, Found, Query

_TEXT = np.dtypes.StringDType()
_KEYS_AT_ONCE = 1 << 16
_QUERY_BYTES = 16 << 20
_FIRST_QUERY_ROWS = 64


class KeyedReader(NamedReader):
    most_read_seconds = 0.25

    def __init__(
        self,
        fields: Fields,
        edges: np.ndarray,
        database: Database,
        query: Query,
        keys: Keys,
        columns: Mapping[str, tuple[int, ColumnRule]],
    ) -> None:
        known = {name: kind for name, (_, rule) in columns.items() if (kind := rule.row_type)}
        super().__init__(fields, edges, [None] * len(fields))
        for index, entry in enumerate(fields.entries):
            if known.keys() >= set(fields.names([index])):
                self.types[index] = field_type(entry, known)
            if isinstance(entry, str):
                self.labels[index] = columns[entry][1].label
        self._database, self._query, self._keys, self._columns = database, query, keys, columns
        self._rows_at_once: dict[tuple[str, ...], int] = {}  # follows the size of what has come

    def fetch_named(
        self, rows: np.ndarray, names: Sequence[str], context: ReadContext
    ) -> dict[str, Rows]:
        distinct, restore = storage_order(rows)
        pieces: list[list[Rows]] = []
        done = 0
        while done < len(distinct) or not pieces:
            count = self._rows_at_once.get(tuple(names), _FIRST_QUERY_ROWS)
            with meter.timed(meter.READ):
                pieces.append(self._read(distinct[done : done + count], names))
            done += count
            size = sum(piece.nbytes for piece in pieces[-1])
            meter.count(meter.BYTES_READ, size)
            fitting = _QUERY_BYTES * pieces[-1][0].length // max(1, size)
            self._rows_at_once[tuple(names)] = max(1, min(fitting, ROWS_AT_ONCE))
        joined = map(concatenate, zip(*pieces, strict=True))
        return {name: read.take(restore) for name, read in zip(names, joined, strict=True)}

    def describe(self, index: int) -> Iterator[tuple[str, None]]:
        key = ", ".join(repr(self._query.names[column]) for column in self._query.key)
        where = self._database.label
        yield f"fetched from {where} by the key {key}, many batches a query and thread", None

    def identity(self) -> Iterator[bytes]:
        yield from super().identity()
        yield ascii(sorted(self._columns)).encode()
        yield from self._keys.identity()

    def release(self) -> None:
        self._database.release()

    def _read(self, rows: np.ndarray, names: Sequence[str]) -> list[Rows]:
        columns, rules = zip(*(self._columns[name] for name in names), strict=True)
        if not len(rows):
            kinds = [rule.row_type or RowType(np.dtype(float), (0,)) for rule in rules]
            return [DenseRows(np.empty((0, *kind.shape), kind.dtype)) for kind in kinds]
        found = self._database.run(
            partial(self._find, rows, columns), f"read {self._query.label} from"
        )
        order = self._arrival_order(rows, found.ids)

        def where(place: int) -> str:
            return "a new row" if place < 0 else self._keys.describe(int(rows[place]))

        delivered = []
        for cells, column, rule in zip(found.columns, columns, rules, strict=True):
            if isinstance(cells, CellError):
                raise cells.located(rule.label, lambda place: where(found.ids[place]))
            if bytes_left() < math.inf and self._query.kinds[column].varies:
                reserve(cells.value_bytes())
            delivered.append(rule.deliver(cells if order is None else cells.take(order), where))
        return delivered

    def _find(self, rows: np.ndarray, columns: Sequence[int], connection: Any) -> Found:
        """Its ids are places in ``rows``, and -1 for a row that nobody asked for."""
        keys = self._keys.at(rows)
        if not self._keys.is_one_integer or rows[-1] - rows[0] >= len(rows):
            return self._query.by_keys(connection, keys, columns)
        (wanted,) = keys
        found = self._query.by_range(connection, int(wanted[0]), int(wanted[-1]), columns)
        places = np.minimum(np.searchsorted(wanted, found.ids), len(wanted) - 1)
        return found._replace(ids=np.where(wanted[places] == found.ids, places, -1))

    def _arrival_order(self, rows: np.ndarray, ids: np.ndarray) -> np.ndarray | None:
        """Where each row is among those that came. None if they came in order."""
        if np.array_equal(ids, np.arange(len(rows))):
            return None
        counts = np.bincount(ids[ids >= 0], minlength=len(rows))
        if counts.max() > 1:
            raise self._keys.repeated_error(self._keys.describe(int(rows[counts.argmax()])))
        if counts.min() == 0:
            raise DataError(
                f"The key of {self._keys.describe(int(rows[counts.argmin()]))} has vanished from "
                f"{self._query.label} in {self._database.label} since the source was made. Make "
                "the source again, and use a query that gives the same rows each time."
            )
        return np.argsort(ids)[-len(rows) :]


class Keys:
    """Of a query, in order: row ``i`` is the one with the ``i``-th key."""

    def __init__(self, names: Sequence[str], columns: list[np.ndarray], label: str) -> None:
        self._names, self.columns, self._label = names, columns, label

    def take_in(self, pieces: Iterable[Sequence[Any]], segmented: bool) -> np.ndarray:
        """Returns the segments' edges. ``pieces`` are lists of rows in key order, each ending in
        its series if ``segmented``."""
        names = self._names
        kept: list[list[np.ndarray]] = [[] for _ in names]
        starts, count = [0], 0
        last: list[Any] = []
        for rows in pieces:
            overlap, rows = len(last), [*last, *rows]
            columns = [_compact(values) for values in zip(*rows, strict=True)]
            self._check(columns[: len(names)])
            if segmented:
                starts += (np.flatnonzero(_changes(columns[-1])) + count + 1 - overlap).tolist()
            for parts, values in zip(kept, columns, strict=False):
                parts.append(values[overlap:])
            count, last = count + len(rows) - overlap, rows[-1:]
        self.columns = [_joined(parts) for parts in kept]
        return np.array([*starts, count])

    @property
    def is_one_integer(self) -> bool:
        return len(self.columns) == 1 and self.columns[0].dtype.kind == "i"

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
        for name, values in zip(self._names, columns, strict=True):
            if values.dtype == object and any(value is None for value in values):
                raise DataError(
                    f"The key {name!r} of {self._label} is NULL in some rows, which could not be "
                    "fetched. Leave them out with WHERE, or give key= another column."
                )
        differs = np.logical_or.reduce([_changes(values) for values in columns])
        if not differs.all():
            raise self.repeated_error(self._spelt(columns, int(differs.argmin())))

    def _spelt(self, columns: list[np.ndarray], place: int) -> str:
        pairs = zip(self._names, columns, strict=True)
        return ", ".join(
            f"{name} = {values[place : place + 1].tolist()[0]!r:.80}" for name, values in pairs
        )


def _changes(values: np.ndarray) -> np.ndarray:
    """Between neighbours. NaN equals NaN, as in a database."""
    before, after = values[:-1], values[1:]
    return np.asarray((before != after) & ((before == before) | (after == after)))


def _compact(values: Sequence[Any]) -> np.ndarray:
    types = set(map(type, values))
    with contextlib.suppress(OverflowError):
        if types == {int}:
            return np.array(values, np.int64)
    if types == {str} and "\0" not in "".join(values):  # NumPy's comparisons stop at a NUL
        return np.array(values, _TEXT)
    return objects([bytes(v) if isinstance(v, (memoryview, bytearray)) else v for v in values])


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(object) for part in parts]
    return np.concatenate(parts) if parts else np.empty(0, np.int64)
