"""The public face of SQL reading."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import warn
from ...rows.fields import FieldsArgument
from ..base import BuiltInSource
from ..readers.base import Reader
from ..tabular import (
    CellError,
    Cells,
    ColumnRule,
    by_field,
    column_place,
    kept_reader,
    series_edges,
)
from .keyed import KeyedReader
from .keys import Keys
from .query import Result
from .syntax import Params
from .url import database_for


class SQLSource(BuiltInSource):
    """The rows of a table or a query. The database is opened read-only.

    Args:
        database: A ``postgresql://`` or ``sqlite:///`` URL, the path of a SQLite file, or a
            function that returns a new DB-API connection.
        query: A table's name, or a SELECT.
        fields: A column's name, or a list or dict of names. A list within the list or dict is
            stacked along a new last axis.
        key: A unique column of the result, or a tuple of columns. Rows are numbered in key order
            and fetched by key. A table's default is its primary key or rowid. With no key, the
            result is read once and kept.
        params: Values for the query's placeholders: ``%s`` for PostgreSQL, ``?`` for SQLite.
        fill: A dict from a column to the value for its NULLs.
        segment_by: A column whose runs of equal values are the segments.
    """

    def __init__(
        self,
        database: str | os.PathLike[str] | Callable[[], Any],
        query: str,
        fields: FieldsArgument,
        *,
        key: str | Sequence[str] | None = None,
        params: Params = None,
        fill: Mapping[str, Any] | None = None,
        segment_by: str | None = None,
    ) -> None:
        super().__init__(fields)
        if not isinstance(query, str):
            raise TypeError(
                f"query must be a table's name or a SELECT, not a {type(query).__name__}"
            )
        if not isinstance(params, (list, tuple, Mapping, type(None))):
            raise TypeError(
                f"params must be a list, a tuple or a dict, not a {type(params).__name__}"
            )
        if not isinstance(segment_by, (str, type(None))):
            raise TypeError(f"segment_by must be a column's name, not {segment_by!r}")
        self._key = _checked_key(key)
        self._fill = by_field("fill", fill, self._source_fields.names())
        self._segment_by = segment_by
        self._database = database_for(database)
        try:
            self._rows: Reader = self._database.run(
                lambda connection: self._open(connection, query, _plain(params)),
                "run the query on",
                patient=False,
            )
        finally:
            self._database.release()

    def _own_reader(self) -> Reader:
        return self._rows

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._holder}, {self._source_fields!r}, {len(self):,} rows)"

    def _open(self, connection: Any, query: str, params: Params) -> Reader:
        result = self._database.result(connection, query, params)
        self._holder = f"{result.label} in {self._database.label}"
        columns = {
            name: self._place(result, name, "fields") for name in self._source_fields.names()
        }
        series = [self._place(result, self._segment_by, "segment_by")] if self._segment_by else []
        key = self._key or (result.default_key(connection) if result.table else [])
        if not key:
            return self._read_once(connection, result, columns, series)
        result.key = [self._place(result, name, "key") for name in key]
        result.find_kinds(connection, list(dict.fromkeys(columns.values())))
        rules = {
            name: (column, self._rule(result, name, column)) for name, column in columns.items()
        }
        for column, rule in rules.values():
            if result.has_missing(column) and not rule.takes_missing:
                raise rule.missing_error(None).located(rule.label, str)
        with contextlib.closing(result.scan(connection, [*result.key, *series])) as scanned:
            keys = Keys(key, self._holder, scanned, bool(series))
        if not result.is_indexed(connection):
            warn(
                f"Lookups by the key {', '.join(map(repr, key))} of {self._holder} have no index "
                "to use, so each query scans a whole table. Create an index on the key and on the "
                'columns of any join, or read the rows once with cache="host" or "disk".'
            )
        return KeyedReader(self._source_fields, self._database, result, keys, rules)

    def _read_once(
        self, connection: Any, result: Result, columns: dict[str, int], series: list[int]
    ) -> Reader:
        if series and not result.is_ordered:
            raise ValueError(
                "segment_by needs rows in an order of your choosing. Give key=, or end the query "
                "with an ORDER BY."
            )
        wanted = list(dict.fromkeys([*columns.values(), *series]))
        read = dict(zip(wanted, result.whole(connection, wanted), strict=True))

        def cells(column: int) -> Cells:
            if isinstance(found := read[column], CellError):
                raise found.located(
                    f"column {result.names[column]!r} of {self._holder}", "row {}".format
                )
            return found

        kept = {}
        for name, column in columns.items():
            rule = self._rule(result, name, column)
            kept[name] = rule.label, rule.deliver(cells(column), "row {}".format)
        edges = series_edges(cells(series[0])) if series else None
        return kept_reader(self._source_fields, kept, edges)

    def _place(self, result: Result, name: str, argument: str) -> int:
        return column_place(name, result.names, self._holder, argument)

    def _rule(self, result: Result, name: str, column: int) -> ColumnRule:
        label = f"column {name!r} of {self._holder}"
        return ColumnRule(name, label, result.kinds[column], self._fill.get(name))


def _checked_key(key: Any) -> list[str]:
    names = [key] if isinstance(key, str) else [] if key is None else key
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"key must be a column's name or a tuple of them, not {key!r}")
    return list(names)


def _plain(params: Any) -> Any:
    """A copy with Python's own numbers. SQLite would take NumPy's for blobs, and match nothing."""
    if isinstance(params, Mapping):
        return {name: _plain(value) for name, value in params.items()}
    if isinstance(params, (list, tuple)):
        return [_plain(value) for value in params]
    return params.tolist() if isinstance(params, (np.ndarray, np.generic)) else params
