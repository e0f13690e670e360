"""The public face of SQL reading."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import DataError, describe_bytes, nearest_first, warn
from ...rows.fields import FieldsArgument
from ..argument_types import Connection
from ..base import BuiltInSource
from ..readers.base import Reader
from ..readers.numbers import NUMBER_FIELDS, series_names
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
from .key_columns import Keys, comparable_array
from .keyed import KeyedReader
from .params import plain_params, refuse_params
from .query import Query
from .scanned import MOST_SCANNED_BYTES
from .syntax import Params
from .url import address_of, database_at

if TYPE_CHECKING:
    from sqlalchemy import URL, Engine
else:  # so that typing.get_type_hints works without importing an optional package
    URL = Engine = Any


class SQLSource(BuiltInSource):
    """A source over a database's table, or over the result of a query.

    With a key, the source scans the keys when it is made, and fetches rows by key as batches need
    them. Rows that are added later are not read. With no key, the whole result is read once and
    kept in memory. The database is opened read-only. SQLite needs no extra, and PostgreSQL and
    SQLAlchemy need the extra `sql`.

    Numbers, booleans and arrays come as tensors, and strings and bytes as lists. Dates and
    timestamps come as int64 microseconds since 1970 UTC, except that SQLite gives what it stores.

    Args:
        database: The path of a SQLite file, a URL such as `"postgresql://user@host/shop"` or
            `"mysql+pymysql://user@host/shop"`, a libpq string such as `"host=db dbname=shop"`, a
            SQLAlchemy engine or URL, or a function that returns a new DB-API connection. Make such
            a connection read-only yourself, unless it is to PostgreSQL, MySQL or MariaDB.
        query: A table's name, or one SELECT statement.
        fields: A column's name, or a list or dict of names, which gives a batch its form. A list
            within the list or dict is stacked along a new last axis. `"#row"` and `"#segment"` are
            the numbers of the row and its segment.
        key: A unique column of the result, or a tuple of columns. Rows are numbered by the query's
            ORDER BY, or else in key order. None means the primary key or rowid for a table, and no
            key for a SELECT. A key with no index brings a `LoaderWarning`.
        params: A list or dict of values for the query's placeholders. Those are `%s` or `%(name)s`
            for PostgreSQL and MySQL, and `?` for SQLite. With any URL or engine, a dict also fills
            `:name`.
        fill: A dict from a column to the value that replaces its NULLs. Without it, NULL is NaN
            among floats, None among strings or bytes, and a `DataError` elsewhere.
        segment_by: A column whose runs of equal values are the segments, for `Clips` and
            `Segments`. It needs a key or an ORDER BY. With None, all rows are one segment.

    Raises:
        FileNotFoundError: If the SQLite file does not exist.
        TypeError: If an argument has the wrong type, such as an open connection for `database`.
        ValueError: If a URL is malformed, if `params` are given with a table's name, or if
            `segment_by` has neither a key nor an ORDER BY.
        ImportError: If the extra or the driver that the database needs is not installed.
        DataError: If the database cannot be reached, the query fails, a column is missing, a key is
            NULL or repeated, or a result with no key takes more than about 512 MiB.

    Examples:
        >>> import sqlite3
        >>> from dali_adapt import SQLSource
        >>> database = sqlite3.connect("shop.db")
        >>> _ = database.executescript(
        ...     "CREATE TABLE sales (id INTEGER PRIMARY KEY, item TEXT, sold INTEGER);"
        ...     "INSERT INTO sales VALUES (1, 'tea', 4), (2, 'jam', NULL), (3, 'rye', 6);"
        ... )
        >>> database.close()
        >>> SQLSource("shop.db", "sales", ["item", "sold"], fill={"sold": 0})[:]
        [['tea', 'jam', 'rye'], tensor([4, 0, 6])]
        >>> query = "SELECT id, item FROM sales WHERE sold > ?"
        >>> SQLSource("shop.db", query, "item", key="id", params=[5])[:]
        ['rye']
    """

    def __init__(
        self,
        database: str | os.PathLike[str] | Engine | URL | Callable[[], Connection],
        query: str,
        fields: FieldsArgument,
        *,
        key: str | Sequence[str] | None = None,
        params: Params = None,
        fill: Mapping[str, object] | None = None,
        segment_by: str | None = None,
    ) -> None:
        super().__init__(fields)
        if not isinstance(query, str):
            raise TypeError(
                f"query must be a table's name or a SELECT, not a {type(query).__name__}. For a "
                "SQLAlchemy statement, give "
                'str(statement.compile(engine, compile_kwargs={"literal_binds": True})), '
                "with params={}."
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
        rows = self._rows
        if "keys" not in rows:
            reader = kept_reader(self._fields(), rows).with_segment_names(rows.get("segment_names"))
        else:
            database = database or database_at(self._database)
            query = database.query_class.restored(rows["query"])
            rules = {n: (c, self._rule(query, n, c)) for n, c in rows["columns"].items()}
            reader = KeyedReader(self._fields(), rows, database, query, self._holder, rules)
        if "asked" in rows:  # weakly, or connections would stay open until a collection
            renumber = partial(SQLSource._number_as_released, weakref.proxy(self))
            reader.number_as_released = renumber  # type: ignore[method-assign]
        return reader

    def _number_as_released(self) -> list[Callable[[], None]]:
        """See Reader. The first release missed some primary keys, and some ORDER BYs."""
        database, before = database_at(self._database), self._rows
        sql, params = before["asked"]

        def surveyed(connection: Any) -> dict[str, Any]:
            try:
                return self._survey_rows(database, sql, params, connection, as_released=True)
            except ValueError:  # that release refused it too, so it saved no state
                return before

        try:
            self._take_rows(database.run(surveyed, "run the query on"))
        finally:
            database.release()
        return [partial(self._take_rows, before)]

    def _take_rows(self, rows: dict[str, Any]) -> None:
        reader: Any = self._own_reader()
        self._rows, reader.is_superseded = rows, True

    def _survey_rows(
        self,
        database: Database,
        sql: str,
        params: Params,
        connection: Any,
        as_released: bool = False,
    ) -> dict[str, Any]:
        """The keys, or with no key the rows themselves, as plain data."""
        query = database.query(connection, sql, params)
        query.is_as_released = as_released
        if query.table is not None:
            refuse_params(params, query.table)
        rows = self._rows_of(database, query, sql, connection)
        may_differ = self._database[0] == "dbapi" or (query.order and not query.table)
        is_reachable = self._database[0] != "sqlalchemy" or "keys" in rows
        if may_differ and is_reachable and not as_released:
            rows["asked"] = sql, plain_params(params, lambda time: time)
        return rows

    def _rows_of(
        self, database: Database, query: Query, sql: str, connection: Any
    ) -> dict[str, Any]:
        self._holder = f"{query.label} in {database.label}"
        place = partial(self._place, query, ColumnNames(query.names, self._holder))
        stored = set(map(plain_name, [*query.names, *(query.withheld or ())]))
        names = [n for n in self._fields().names() if n in stored or n not in NUMBER_FIELDS]
        columns = {name: place(name, "fields") for name in names}
        series = [place(self._segment_by, "segment_by")] if self._segment_by else []
        key = self._key
        if query.table and not key:
            key = query.default_key(connection)
            if query.is_as_released:
                key = database.released_key(connection, query, sql)
        if not key:
            return self._read_once(connection, query, columns, series)
        query.key = [place(name, "key") for name in key]
        query.prepare_keys(connection, series)
        if columns:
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
        is_unindexed = not query.is_indexed(connection, numbered["keys"][1])
        if is_unindexed and not query.is_as_released:
            warn(
                f"Lookups by the key {', '.join(map(repr, key))} of {self._holder} have no index "
                "to use, so each query scans a whole table. A loader avoids that only for a result "
                f"of up to {describe_bytes(MOST_SCANNED_BYTES)}, which it holds in memory. Create "
                "an index on the key and on the columns of any join, or save the result as a "
                "table with a primary key."
            )
        rows = {"columns": columns, "query": query.saved(), "is_unindexed": is_unindexed}
        return {**rows, **numbered}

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
            names = keys.segment_names
            return keys, {"keys": (key, keys.columns), "edges": edges, "segment_names": names}

        sorted_keys, in_key_order = scanned(True)  # only this order shows that they are unique
        if query.table is not None or query.order is None:
            return in_key_order
        keys, in_own_order = scanned(False)
        if keys.equals(sorted_keys):
            return in_key_order
        if keys.equals(scanned(False)[0]):
            return in_own_order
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
        if not columns and not series:
            with contextlib.closing(query.scan(connection, [0], False)) as pieces:
                return kept_rows({}, np.array([0, sum(map(len, pieces))]))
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
        if not series:
            return kept_rows(kept, None)
        runs = cells(series[0], read[-1])
        edges = series_edges(runs._replace(values=comparable_array(runs.values)))
        names = series_names(runs.values, runs.missing, edges)
        return {**kept_rows(kept, edges), "segment_names": names}

    def _rule(self, query: Query, name: str, column: int) -> ColumnRule:
        label = f"column {name!r} of {self._holder}"
        return ColumnRule(name, label, query.kinds[column], self._fill.get(name))


def _checked_key(key: Any) -> list[str]:
    if key is None:
        return []
    names = [key] if isinstance(key, str) else key
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"key must be a column's name or a tuple of them, not {key!r}")
    return list(names)
