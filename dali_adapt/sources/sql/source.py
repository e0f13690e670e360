"""The public face of SQL reading."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ...errors import DataError, nearest_first, warn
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
    plain_name,
    series_edges,
)
from .database import Database
from .key_columns import Keys
from .keyed import KeyedReader
from .params import refuse_params
from .query import Query
from .syntax import Params
from .url import address_of, database_at

if TYPE_CHECKING:
    from sqlalchemy import URL, Engine


class SQLSource(BuiltInSource):
    """The rows of a table or a query. The database is opened read-only.

    Args:
        database: A database's URL, a SQLAlchemy engine or URL, the path of a SQLite file, a
            libpq string such as ``"host=... dbname=..."``, or a function that returns a new DB-API
            connection.
        query: A table's name, or a SELECT.
        fields: A column's name, or a list or dict of names. A list within the list or dict is
            stacked along a new last axis.
        key: A unique column of the result, or a tuple of columns. Rows are fetched by key, and
            numbered by the query's ORDER BY or else in key order. A table's default is its primary
            key or rowid. With no key, the result is read once and kept.
        params: Values for the query's placeholders: ``%s`` for PostgreSQL and MySQL, ``?`` for
            SQLite, or with a dict ``:name`` for any URL or engine.
        fill: A dict from a column to the value for its NULLs.
        segment_by: A column whose runs of equal values are the segments.
    """

    def __init__(
        self,
        database: str | os.PathLike[str] | Engine | URL | Callable[[], Any],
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
            read = partial(self._survey_rows, opened, query, params)
            self._rows = opened.run(read, "run the query on", patient=False)
        finally:
            opened.release()
        if self._database[0] == "sqlalchemy" and "keys" not in self._rows:
            self._database = ("sqlalchemy", None)  # the rows pickle, whether or not an engine does
        self._source_reader = self._new_reader(opened)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._holder}, {self._fields()!r}, {len(self):,} rows)"

    def _new_reader(self, database: Database | None = None) -> Reader:
        if "keys" not in (rows := self._rows):
            return kept_reader(self._fields(), rows)
        database = database or database_at(self._database)
        query = database.query_class.restored(rows["query"])
        rules = {n: (place, self._rule(query, n, place)) for n, place in rows["columns"].items()}
        return KeyedReader(self._fields(), rows, database, query, self._holder, rules)

    def _survey_rows(
        self, database: Database, sql: str, params: Params, connection: Any
    ) -> dict[str, Any]:
        """The keys, or with no key the rows themselves, as plain data."""
        query = database.query(connection, sql, params)
        self._holder = f"{query.label} in {database.label}"
        if query.table is not None:
            refuse_params(params, query.table)
        place = partial(self._place, query, ColumnNames(query.names, self._holder))
        columns = {name: place(name, "fields") for name in self._fields().names()}
        series = [place(self._segment_by, "segment_by")] if self._segment_by else []
        key = self._key or (query.default_key(connection) if query.table else [])
        if not key:
            return self._read_once(connection, query, columns, series)
        query.key = [place(name, "key") for name in key]
        query.prepare_keys(connection, series)
        query.find_kinds(connection, list(dict.fromkeys(columns.values())))
        for name, column in columns.items():
            rule = self._rule(query, name, column)
            if query.has_missing(column) and not rule.takes_missing:
                raise rule.missing_error(None).located(rule.label, str)
        numbered = self._numbered(connection, query, key, series)
        if database.is_private:
            rules = {name: (c, self._rule(query, name, c)) for name, c in columns.items()}
            return KeyedReader(
                self._fields(), numbered, database, query, self._holder, rules
            ).kept()
        if not query.is_indexed(connection):
            warn(
                f"Lookups by the key {', '.join(map(repr, key))} of {self._holder} have no index "
                "to use, so each query scans a whole table. Create an index on the key and on the "
                'columns of any join, or read the rows once with cache="host" or "disk".'
            )
        return {"columns": columns, "query": query.saved(), **numbered}

    def _place(self, query: Query, names: ColumnNames, name: str, argument: str) -> int:
        if query.withheld != () and plain_name(name) not in map(plain_name, query.names):
            self._check_permission(query, name, argument)
        return names.place(name, argument)

    def _check_permission(self, query: Query, name: str, argument: str) -> None:
        if query.withheld is None or plain_name(name) in map(plain_name, query.withheld):
            raise DataError(
                f"{argument} names {name!r}, but the account has permission to read only "
                f"{nearest_first(name, query.names)} of {self._holder}. Have the column granted, "
                "or leave it out."
            )

    def _numbered(
        self, connection: Any, query: Query, key: list[str], series: list[int]
    ) -> dict[str, Any]:
        """The keys in the order of the rows, and the segments' edges."""

        def scanned(by_key: bool) -> tuple[Keys, dict[str, Any]]:
            keys = Keys(key, [], self._holder)
            edges = keys.scan(connection, query, series, by_key)
            return keys, {"keys": (key, keys.columns), "edges": edges}

        sorted_keys, in_key_order = scanned(True)  # only this order shows that they are unique
        if query.table is not None or query.order is None:
            return in_key_order
        keys, in_own_order = scanned(False)
        if keys.equals(sorted_keys):
            return in_key_order
        if keys.equals(scanned(False)[0]):
            return {**in_own_order, "series_in_own_order": series}
        warn(
            f"The ORDER BY of {self._holder} gives another order each time, so rows are numbered "
            "in key order, which all ranks and resumed runs agree on. Leave the ORDER BY out, and "
            "for a random order give the loader shuffle=True."
        )
        return in_key_order

    def _read_once(
        self, connection: Any, query: Query, columns: dict[str, int], series: list[int]
    ) -> dict[str, Any]:
        if series and query.order is None:
            raise ValueError(
                "segment_by needs rows in an order of your choosing. Give key=, or end the query "
                "with an ORDER BY."
            )
        wanted = list(dict.fromkeys(columns.values()))
        read = query.whole(connection, wanted, series)
        by_column = dict(zip(wanted, read, strict=False))

        def cells(column: int, found: Cells | CellError) -> Cells:
            if isinstance(found, CellError):
                raise found.located(
                    f"column {query.names[column]!r} of {self._holder}", "row {}".format
                )
            return found

        kept = {}
        for name, column in columns.items():
            rule = self._rule(query, name, column)
            found = cells(column, by_column[column])
            kept[name] = rule.label, rule.deliver(found, "row {}".format)
        edges = series_edges(cells(series[0], read[-1])) if series else None
        return kept_rows(kept, edges)

    def _rule(self, query: Query, name: str, column: int) -> ColumnRule:
        label = f"column {name!r} of {self._holder}"
        return ColumnRule(name, label, query.kinds[column], self._fill.get(name))


def _checked_key(key: Any) -> list[str]:
    names = [key] if isinstance(key, str) else [] if key is None else key
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"key must be a column's name or a tuple of them, not {key!r}")
    return list(names)
