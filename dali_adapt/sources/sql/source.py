"""The public face of SQL reading."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...errors import warn
from ...rows.fields import FieldsArgument
from ..base import BuiltInSource
from ..readers.base import Reader
from ..tabular import (
    CellError,
    Cells,
    ColumnNames,
    ColumnRule,
    by_field,
    kept_reader,
    kept_rows,
    series_edges,
)
from .database import Database
from .keyed import KeyedReader, Keys
from .query import Query
from .syntax import Params
from .url import address_of, database_at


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
        self._fill = by_field("fill", fill, self._fields().names())
        self._segment_by = segment_by
        self._database = address_of(database)
        opened = database_at(self._database)
        try:
            read = partial(self._survey_rows, opened, query, _plain(params))
            self._rows = opened.run(read, "run the query on", patient=False)
        finally:
            opened.release()
        self._source_reader = self._new_reader(opened)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._holder}, {self._fields()!r}, {len(self):,} rows)"

    def _new_reader(self, database: Database | None = None) -> Reader:
        if "keys" not in (rows := self._rows):
            return kept_reader(self._fields(), rows)
        database = database or database_at(self._database)
        query = database.query_class.restored(rows["query"])
        rules = {n: (place, self._rule(query, n, place)) for n, place in rows["columns"].items()}
        keys = Keys(rows["keys"][0], rows["keys"][1], self._holder)
        return KeyedReader(self._fields(), rows["edges"], database, query, keys, rules)

    def _survey_rows(
        self, database: Database, sql: str, params: Params, connection: Any
    ) -> dict[str, Any]:
        """The keys, or with no key the rows themselves, as plain data."""
        query = database.query(connection, sql, params)
        self._holder = f"{query.label} in {database.label}"
        place = ColumnNames(query.names, self._holder).place
        columns = {name: place(name, "fields") for name in self._fields().names()}
        series = [place(self._segment_by, "segment_by")] if self._segment_by else []
        key = self._key or (query.default_key(connection) if query.table else [])
        if not key:
            return self._read_once(connection, query, columns, series)
        query.key = [place(name, "key") for name in key]
        query.find_kinds(connection, list(dict.fromkeys(columns.values())))
        for name, column in columns.items():
            rule = self._rule(query, name, column)
            if query.has_missing(column) and not rule.takes_missing:
                raise rule.missing_error(None).located(rule.label, str)
        keys = Keys(key, [], self._holder)
        with contextlib.closing(query.scan(connection, [*query.key, *series])) as scanned:
            edges = keys.take_in(scanned, bool(series))
        if not query.is_indexed(connection):
            warn(
                f"Lookups by the key {', '.join(map(repr, key))} of {self._holder} have no index "
                "to use, so each query scans a whole table. Create an index on the key and on the "
                'columns of any join, or read the rows once with cache="host" or "disk".'
            )
        saved = {"query": query.saved(), "keys": (key, keys.columns)}
        return {"columns": columns, "edges": edges, **saved}

    def _read_once(
        self, connection: Any, query: Query, columns: dict[str, int], series: list[int]
    ) -> dict[str, Any]:
        if series and not query.is_ordered:
            raise ValueError(
                "segment_by needs rows in an order of your choosing. Give key=, or end the query "
                "with an ORDER BY."
            )
        wanted = list(dict.fromkeys([*columns.values(), *series]))
        read = dict(zip(wanted, query.whole(connection, wanted), strict=True))

        def cells(column: int) -> Cells:
            if isinstance(found := read[column], CellError):
                raise found.located(
                    f"column {query.names[column]!r} of {self._holder}", "row {}".format
                )
            return found

        kept = {}
        for name, column in columns.items():
            rule = self._rule(query, name, column)
            kept[name] = rule.label, rule.deliver(cells(column), "row {}".format)
        edges = series_edges(cells(series[0])) if series else None
        return kept_rows(kept, edges)

    def _rule(self, query: Query, name: str, column: int) -> ColumnRule:
        label = f"column {name!r} of {self._holder}"
        return ColumnRule(name, label, query.kinds[column], self._fill.get(name))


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
