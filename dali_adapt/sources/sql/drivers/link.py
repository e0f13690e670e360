"""A DB-API connection, with what is known of its driver and its database."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ..query import Table
from ..syntax import Params, quoted
from ..texts import decoded

_PERCENT_STYLES = ("format", "pyformat")
# MySQL's own driver knows %s and %(name)s, but leaves %% as it is.
_CONNECTOR_STYLE = "connector"


def doubles_percent(style: str) -> bool:
    return style in _PERCENT_STYLES


class Bound:
    """A query's parameters, with ours added after them in the driver's style."""

    def __init__(self, params: Params, style: str) -> None:
        prefers_names = params is None and style in ("named", _CONNECTOR_STYLE)
        by_name = isinstance(params, Mapping) or prefers_names
        self.values: Any = dict(params or {}) if by_name else list(params or ())
        self._style = style

    def add(self, value: Any, *, last: bool = False) -> str:
        """``last`` promises that no earlier placeholder stands after this one."""
        percent = self._style in (*_PERCENT_STYLES, _CONNECTOR_STYLE)
        number = len(self.values) + 1
        if isinstance(self.values, dict):
            self.values[name := f"dali_{number}"] = value
            return f"%({name})s" if percent else f"{':' if self._style == 'named' else '$'}{name}"
        self.values.append(value)
        if self._style == "sqlite":  # it takes quadratic time over numbered ones
            return "?" if last else f"?{number}"
        marks = {"qmark": "?", "numeric_dollar": f"${number}"}
        return "%s" if percent else marks.get(self._style, f":{number}")


class Link:
    """With ``is_own`` false it is the user's connection, which we neither close nor roll back."""

    def __init__(self, connection: Any, *, is_own: bool) -> None:
        self.connection, self.is_own = connection, is_own
        # SQLAlchemy's pools hand out stand-ins.
        self.driver = getattr(connection, "dbapi_connection", connection)
        self.packages = [kind.__module__.split(".")[0] for kind in type(self.driver).__mro__]
        styles = [getattr(sys.modules.get(name), "paramstyle", None) for name in self.packages]
        self.style: str = next(filter(None, styles), "qmark")
        if "mysql" in self.packages:
            self.style = _CONNECTOR_STYLE

    def quote(self, name: str, mark: str) -> str:
        return quoted(name, mark)

    def table_name(self, query: str) -> str:
        """The name under which the database knows a table."""
        return query

    def table_rows(self, table: Table) -> str:
        return table.sql

    def primary_key(self, table: Table) -> list[str]:
        return table.key

    def statement(self, sql: str, params: Params) -> tuple[str, Params]:
        """With the driver's own placeholders."""
        return sql, params

    def ask(self, sql: str, *values: Any) -> list[Any]:
        """The rows of a statement of ours. If it has values, each ? stands for one."""
        bound = Bound(None, self.style)
        first, *pieces = self.escaped(sql).split("?", len(values))
        marked = (bound.add(value) + piece for value, piece in zip(values, pieces, strict=True))
        rows = self.rows(first + "".join(marked), bound)
        return [[decoded(bytes(v)) if _is_binary(v) else v for v in row] for row in rows]

    def escaped(self, sql: str) -> str:
        return sql.replace("%", "%%") if doubles_percent(self.style) else sql

    def rows(self, sql: str, bound: Bound) -> list[Any]:
        with self.cursor(sql, bound) as cursor:
            rows = list(cursor.fetchall()) if cursor.description else []
        if rows and isinstance(rows[0], Mapping):
            raise TypeError("The connection gives rows as dicts. Have it leave them tuples.")
        return rows

    @contextlib.contextmanager
    def cursor(self, sql: str, bound: Bound) -> Iterator[Any]:
        values = bound.values
        if not values and (doubles_percent(self.style) or self.style == _CONNECTOR_STYLE):
            # Drivers differ on an empty list.
            sql, values = sql.replace("%%", "%") if doubles_percent(self.style) else sql, None
        with self._executed(sql, values) as cursor:
            try:
                yield cursor
            finally:
                if getattr(self.driver, "unread_result", False):  # or MySQL's driver does no more
                    self.driver.consume_results()

    @contextlib.contextmanager
    def _executed(self, sql: str, values: Any) -> Iterator[Any]:
        # DuckDB's cursor would be another session, which lacks the temporary tables of this one.
        cursor = self.driver if hasattr(self.driver, "fetchmany") else self.driver.cursor()
        # A prepared statement would outlive us in a pooler's session.
        options = {"prepare": False} if "psycopg" in self.packages else {}
        try:
            cursor.execute(sql, *([] if values is None else [values]), **options)
            yield cursor
        finally:
            if cursor is not self.driver:
                with contextlib.suppress(Exception):
                    cursor.close()

    def rollback(self) -> None:
        with contextlib.suppress(Exception):  # some refuse when no transaction is open
            if self.is_own:
                self.driver.rollback()

    def close(self) -> None:
        if self.is_own:
            self.connection.close()


def _is_binary(value: Any) -> bool:
    return isinstance(value, (bytes, bytearray, memoryview))
