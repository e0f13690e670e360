"""SQLite, through a connection that the user has made."""

from __future__ import annotations

import contextlib
import re
import sqlite3
from collections.abc import Iterator
from typing import Any

from ...params import plain_params, time_as_text
from ...query import Table
from ...syntax import SQLITE, Params
from ...texts import decoded, is_escaped, stored_key
from ..link import Bound, Link
from ..sqlite_quotes import check_quotes
from .base import Dialect, among_values

_PRIMARY_KEY = "SELECT name FROM pragma_table_info(?, ?) WHERE pk ORDER BY pk"


class SQLite(Dialect):
    name = "sqlite"
    lexer = SQLITE
    # More would weigh on the connection's cache of statements.
    most_bound = 4096 if sqlite3.sqlite_version_info >= (3, 32) else Dialect.most_bound

    def is_behind(self, link: Link) -> bool:
        return any("sqlite" in package for package in link.packages)

    @contextlib.contextmanager
    def reading(self, link: Link) -> Iterator[None]:
        """SQLite does not wait for a writer meanwhile, since LockWait does."""
        with super().reading(link), contextlib.ExitStack() as undo:
            if getattr(link.driver, "text_factory", None) is str:
                undo.callback(setattr, link.driver, "text_factory", str)
                link.driver.text_factory = decoded
            for (wait,) in link.ask("PRAGMA busy_timeout"):
                undo.callback(link.ask, f"PRAGMA busy_timeout = {wait}")
                link.ask("PRAGMA busy_timeout = 0")
            yield

    def may_pass(self, error: Exception) -> bool:
        return False

    def _table(self, link: Link, table: Table, full: str) -> Table:
        *schema, name = table.parts
        key = link.ask(_PRIMARY_KEY, name, schema[-1] if schema else None)
        return table._replace(key=[column for (column,) in key])

    def kept_params(self, params: Params) -> Any:
        return plain_params(params, time_as_text)

    def check(self, link: Link, sql: str, bound: Bound) -> None:
        check_quotes(sql, lambda strict: link.rows(f"EXPLAIN {strict}", bound), link.ask)

    def scans(self, link: Link, sql: str, bound: Bound) -> bool:
        return has_scan(link.rows(f"EXPLAIN QUERY PLAN {sql}", bound))

    def key_value(self, value: Any) -> tuple[str, Any]:
        return ("CAST({} AS TEXT)", stored_key(value)) if is_escaped(value) else ("{}", value)

    def among(self, columns: list[str], keys: list[list[str]]) -> str:
        return among_values(columns, keys) if columns[1:] else super().among(columns, keys)


def has_scan(plan: list[Any]) -> bool:
    """Of anything but the keys that are looked for."""
    scans = [step for *_, step in plan if step.startswith("SCAN") or "AUTOMATIC" in step]
    return not all(re.search("VIRTUAL TABLE|CONSTANT ROW|dali_keys", step) for step in scans)
