"""A query on a SQLite file. Where it can, SQLite joins each column into one string."""

from __future__ import annotations

import contextlib
import json
import re
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ....errors import DataError
from ....runtime.allowance import OverAllowance, bytes_left
from ...tabular import FLOAT, INTEGER, TEXT, CellError, Cells, Kind
from ..decimals import warn_of_integers_among_floats
from ..query import Found
from ..syntax import SQLITE, Params, one_query, quoted
from .dbapi import CursorQuery, Room, places_of
from .dbapi_values import cells_of
from .dialects import SQLite
from .dialects.sqlite import has_scan
from .link import Bound
from .sqlite_codecs import ColumnCodec, FloatCodec, IntegerCodec, TextCodec, integers, within
from .sqlite_file import snapshot
from .sqlite_quotes import check_quotes

_STEPS_BETWEEN_SIGNALS = 1 << 20
_ROWID_NAMES = ("rowid", "_rowid_", "oid")
_HAS_ROWID = """
    SELECT type = 'table' AND sql NOT LIKE '%)%WITHOUT%ROWID%' FROM sqlite_master WHERE name = ?"""
_FEWEST_TO_AGGREGATE = 8
_MOST_RESULT_COLUMNS = 2000
_MOST_AGGREGATED_COLUMNS = 900  # each may take two of the result's


class SQLiteQuery(CursorQuery):
    _not_pickled = ("_codecs", "_has_index")
    _dialect_name = SQLite.name
    _has_index: bool | None = None

    def __init__(self, connection: Any, table: str | None, query: str, params: Params) -> None:
        self.table = table
        self._primary_key = []
        self._rowid: str | None = None
        self._rowids_seen: tuple[Any, ...] | None = None
        if table is not None:
            query = self._table_query(connection, table)
        super().__init__(one_query(query, SQLITE) if table is None else query, params, "sqlite")
        if threading.current_thread() is threading.main_thread():  # or Ctrl-C would have to wait
            connection.set_progress_handler(lambda: None, _STEPS_BETWEEN_SIGNALS)
        self.describe(connection)
        self.names += [self._rowid] if self._rowid else []
        self._written = [*self._written, *self.names[len(self._written) :]]
        if table is None:
            check_quotes(
                self._sql,
                lambda strict: self._rows(connection, f"EXPLAIN {strict}", self._bound()),
                lambda sql, *values: connection.execute(sql, values).fetchall(),
            )
        self._types: dict[int, set[str]] = {}
        self._carried: list[int] = []  # the columns that can travel as one string

    def find_kinds(self, connection: Any, columns: Sequence[int]) -> None:
        """From every value, since any of them may have a type of its own."""
        listed = ", ".join(f"group_concat(DISTINCT typeof({self._column(c)}))" for c in columns)
        (found,) = self._rows(connection, self._select(listed, ""), self._bound())
        if any(self.names[column] == self._rowid for column in self.key):
            self._rowids_seen = self._rowids(connection, 2**63 - 1)
        in_utf8 = connection.execute("PRAGMA encoding").fetchone() == ("UTF-8",)
        for column, names in zip(columns, found, strict=True):
            self._types[column] = set((names or "").split(","))
            types = self._types[column] - {"null", ""}
            self.kinds[column] = kind = self._kind(connection, column, types)
            if kind != TEXT or (len(types) < 2 and in_utf8):
                self._carried.append(column)

    def _make_codecs(self) -> None:
        numbers = {INTEGER: IntegerCodec(), FLOAT: FloatCodec()}
        self._codecs: dict[int, ColumnCodec] = {
            column: numbers.get(self.kinds[column], TextCodec("blob" in self._types[column]))
            for column in self._carried
        }

    def has_missing(self, column: int) -> bool:
        return "null" in self._types[column]

    def is_indexed(self, connection: Any, keys: list[np.ndarray]) -> bool:
        bound = self._bound()
        sql = self._lookup("count(*)", [np.zeros(1, np.int64)] * len(self.key), bound)
        return not has_scan(self._rows(connection, f"EXPLAIN QUERY PLAN {sql}", bound))

    def by_keys(self, connection: Any, keys: list[np.ndarray], columns: Sequence[int]) -> Found:
        self._check_rowids(connection)
        if self._has_index is None:
            self._has_index = self.is_indexed(connection, keys)
        if not self._is_worth_joining(len(keys[0]), columns) or not all(map(_fits_json, keys)):
            return super().by_keys(connection, keys, columns)
        if not self._has_index:
            return self._by_scanning(connection, keys, columns)
        bound = self._bound()
        what, codecs = self._aggregated("group_concat(k.key)", len(keys[0]), columns, bound)
        (row,) = self._rows(connection, self._lookup(what, keys, bound), bound)
        ids = integers(row[0])
        return self._unpacked(connection, ids, [part[ids] for part in keys], row, columns, codecs)

    def by_range(self, connection: Any, first: int, last: int, columns: Sequence[int]) -> Found:
        self._check_rowids(connection)
        if not self._is_worth_joining(last - first, columns):
            return super().by_range(connection, first, last, columns)
        bound, key = self._bound(), self._listed(self.key)
        what, codecs = self._aggregated(f"group_concat({key})", last - first + 1, columns, bound)
        rest = f"WHERE {key} BETWEEN {first} AND {last} AND typeof({key}) = 'integer'"
        (row,) = self._rows(connection, self._select(what, rest), bound)
        ids = integers(row[0])
        return self._unpacked(connection, ids, [ids], row, columns, codecs)

    def _by_scanning(
        self, connection: Any, keys: list[np.ndarray], columns: Sequence[int]
    ) -> Found:
        """With no index, a join would scan once for each key. IN scans once for them all."""
        ((condition, bound),) = self._conditions(keys)
        arrivals = f"json_group_array(json_array({self._listed(self.key)}))"
        what, codecs = self._aggregated(arrivals, len(keys[0]), columns, bound)
        (row,) = self._rows(connection, self._select(what, f"WHERE {condition}"), bound)
        places = places_of(keys)
        ids = np.array([places.get(tuple(one), -1) for one in json.loads(row[0])], np.int64)
        if (ids < 0).any():  # keys that only SQLite takes for equal, as under COLLATE NOCASE
            return super().by_keys(connection, keys, columns)
        return self._unpacked(connection, ids, [part[ids] for part in keys], row, columns, codecs)

    def _conditions(self, keys: list[np.ndarray]) -> Iterator[tuple[str, Bound]]:
        if self._has_index is not False or not all(map(_fits_json, keys)):
            yield from super()._conditions(keys)
            return
        table, values = _key_table(keys, bound := self._bound())
        yield f"({self._listed(self.key)}) IN (SELECT {', '.join(values)} FROM {table})", bound

    def _matching(
        self, connection: Any, columns: Sequence[int], where: str, bound: Bound, room: Room
    ) -> list[Any]:
        if len(columns) + len(self.key) <= _MOST_RESULT_COLUMNS:
            return super()._matching(connection, columns, where, bound, room)
        half, where = len(columns) // 2, f"{where} ORDER BY {self._listed(self.key)}"
        with snapshot(connection):
            left = super()._matching(connection, columns[:half], where, bound, room)
            right = super()._matching(connection, columns[half:], where, bound, room)
        return [start[:half] + end for start, end in zip(left, right, strict=True)]

    def _rowids(self, connection: Any, up_to: int | None) -> tuple[Any, ...]:
        """The schema's version, and the highest rowid and their count."""
        (version,) = connection.execute("PRAGMA schema_version").fetchone()
        key = f"r.{self._rowid}"
        sql = self._select(f"max({key}), count(*)", f"WHERE {key} <= {up_to or 0}")
        return version, *self._rows(connection, sql, self._bound())[0]

    def _check_rowids(self, connection: Any) -> None:
        """VACUUM closes the gaps between rowids. It changes the schema's version, as others do."""
        seen = self._rowids_seen
        if seen is None or connection.execute("PRAGMA schema_version").fetchone() == seen[:1]:
            return
        if (now := self._rowids(connection, seen[1]))[1:] != seen[1:]:
            raise DataError(
                f"The rowids of {self.label} have changed since the source was made, as VACUUM "
                "changes them. Make the source again, or give the table a primary key."
            )
        self._rowids_seen = now

    def _is_worth_joining(self, rows: int, columns: Sequence[int]) -> bool:
        few = rows < _FEWEST_TO_AGGREGATE or len(columns) > _MOST_AGGREGATED_COLUMNS
        return not few and all(column in self._codecs for column in columns)

    def _aggregated(
        self, ids: str, rows: int, columns: Sequence[int], bound: Bound
    ) -> tuple[str, list[ColumnCodec]]:
        """A value past its share of the allowance is fetched apart, where bytes are counted."""
        codecs = within(bytes_left() / rows, [self._codecs[column] for column in columns])
        parts = [ids]
        for column, codec in zip(columns, codecs, strict=True):
            parts += codec.aggregates(self._column(column), bound.add)
        return ", ".join(parts), codecs

    def _unpacked(
        self,
        connection: Any,
        ids: np.ndarray,
        keys: list[np.ndarray],
        row: Sequence[Any],
        columns: Sequence[int],
        codecs: list[ColumnCodec],
    ) -> Found:
        parts = iter(row[1:])
        unpacked = [codec.unpack(parts) for codec in codecs]
        cells = [own for own, _ in unpacked]
        again = np.flatnonzero(np.logical_or.reduce([marks for _, marks in unpacked]))
        if not len(again):
            return Found(ids, list(cells))
        # Whole rows, so that their values are all from one moment.
        exact = CursorQuery.by_keys(self, connection, [part[again] for part in keys], columns)
        if sorted(exact.ids.tolist()) != list(range(len(again))):
            others = CursorQuery.by_keys(self, connection, keys, columns)  # a key came or went
            return others._replace(ids=np.where(others.ids < 0, -1, ids[others.ids]))
        places = again[exact.ids]
        mended = [_mended(own, new, places) for own, new in zip(cells, exact.columns, strict=True)]
        for column, codec, own, (_, marks) in zip(columns, codecs, mended, unpacked, strict=True):
            if isinstance(own, Cells):
                self._codecs[column] = codec.adapted(own.values, marks)
        return Found(ids, mended)

    def _lookup(self, what: str, keys: list[np.ndarray], bound: Bound) -> str:
        table, values = _key_table(keys, bound)
        condition = " AND ".join(
            f"{self._column(c)} = {v}" for c, v in zip(self.key, values, strict=True)
        )
        return self._select(what, f"ON {condition}", f"{table} CROSS JOIN ")

    def _select(self, what: str, rest: str, join: str = "") -> str:
        if self._rowid and self.table:  # a subquery may have no room for one column more
            return f"SELECT {what} FROM {join}{quoted(self.table)} r {rest}"
        # The query comes first, so that its bare ? marks keep their numbers.
        return f"WITH dali_rows AS ({self._sql}) SELECT {what} FROM {join}dali_rows r {rest}"

    def _in_order(self, what: str, sql: str) -> str:
        return f"WITH dali_rows AS ({sql}) SELECT {what} FROM dali_rows r"

    def _rows(self, connection: Any, sql: str, bound: Bound) -> list[Any]:
        try:
            return list(connection.execute(sql, bound.values).fetchall())
        except sqlite3.DataError:  # a string holds at most 1 GB
            if "group_concat" not in sql or not hasattr(self, "_codecs"):
                raise
            raise OverAllowance from None

    def _cursor(self, connection: Any, sql: str, bound: Bound) -> Any:
        """It leaves a snapshot open."""
        return contextlib.closing(connection.execute(sql, bound.values))

    def _table_query(self, connection: Any, table: str) -> str:
        info = connection.execute("SELECT name, pk FROM pragma_table_xinfo(?) ORDER BY pk", [table])
        places = dict(info.fetchall())
        self._primary_key = [name for name, place in places.items() if place]
        free = [name for name in _ROWID_NAMES if name not in map(str.lower, places)]
        if not free or not any(has for (has,) in connection.execute(_HAS_ROWID, [table])):
            return f"SELECT * FROM {quoted(table)}"
        self._primary_key, self._rowid = self._primary_key or free[:1], free[0]
        return f"SELECT *, {free[0]} AS {free[0]} FROM {quoted(table)}"

    def _kind(self, connection: Any, column: int, types: set[str]) -> Kind:
        numbers = types & {"integer", "real"}
        if not numbers:
            return TEXT if types or self._is_declared_text(connection, column) else FLOAT
        kind = FLOAT if "real" in types else INTEGER
        if types - numbers:
            name = self._column(column)
            rest = f"WHERE typeof({name}) IN ('text', 'blob') LIMIT 1"
            ((value, *key),) = self._rows(
                connection, self._select(self._listed([column, *self.key]), rest), self._bound()
            )
            error = cells_of([value], kind)
            assert isinstance(error, CellError)
            label = self.column_label(column)
            raise error.located(label, lambda _: f"the row with key {', '.join(map(repr, key))}")
        if len(numbers) > 1:
            name = self._column(column)
            rounded = self._select("1", f"WHERE +{name} <> {name} + 0.0 LIMIT 1")
            if self._rows(connection, rounded, self._bound()):
                warn_of_integers_among_floats(self.column_label(column))
        return kind

    def _is_declared_text(self, connection: Any, column: int) -> bool:
        sql = "SELECT type FROM pragma_table_xinfo(?) WHERE name = ?"
        declared = connection.execute(sql, [self.table, self.names[column]]).fetchall()
        return any(re.search("CHAR|CLOB|TEXT|BLOB", name, re.I) for (name,) in declared)


def _key_table(keys: list[np.ndarray], bound: Bound) -> tuple[str, list[str]]:
    """A table ``k`` with a row for each key, and the expressions for a key's columns."""
    listed: Any = keys[0].tolist()
    values = ["+k.value"]
    if len(keys) > 1:
        listed = list(zip(*(part.tolist() for part in keys), strict=True))
        values = [f"+json_extract(k.value, '$[{number}]')" for number in range(len(keys))]
    return f"json_each({bound.add(json.dumps(listed, ensure_ascii=False))}) k", values


def _fits_json(keys: np.ndarray) -> bool:
    """SQLite's JSON has no blobs, may round floats, and ends a text at a NUL."""
    return keys.dtype.kind == "i" or (keys.dtype.kind == "T" and "\0" not in "".join(keys.tolist()))


def _mended(cells: Cells, exact: Cells | CellError, places: np.ndarray) -> Cells | CellError:
    if isinstance(exact, CellError):
        return exact.renumbered(places.item)
    assert cells.missing is not None
    cells.values[places] = exact.values
    cells.missing[places] = False if exact.missing is None else exact.missing
    return cells
