"""PostgreSQL, through a connection of psycopg or psycopg2 that the user has made."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ...query import Table
from ..link import Bound, Link
from ..postgres_catalog import AS_STORED, FROM_STORED, MOST_COST_OF_A_LOOKUP, find_table, may_pass
from .base import INFINITE, Dialect, KeyForm, Travel, among_values

_TYPES = "SELECT oid::int8, format_type(oid, -1), typcategory::text FROM pg_type WHERE oid IN ({})"
_MICROSECONDS = "CAST(extract(epoch FROM {}) * 1000000 AS int8)"
_MOMENT = f"CASE WHEN NOT isfinite({{}}) THEN {INFINITE} ELSE {_MICROSECONDS} END"
_MOMENTS = ("date", "timestamp without time zone", "timestamp with time zone")
_TIME_OF_DAY = "time without time zone"
_LOSSY = {
    **dict.fromkeys(_MOMENTS, "{} NOT BETWEEN '0001-01-03' AND '9999-12-29'"),
    _TIME_OF_DAY: "{} = '24:00'",
    "interval": "extract(year FROM {}) <> 0",  # 365 days to a driver, and 360 to the server
    "jsonb": "TRUE",
}
_OLDEST_VERSION = 100000  # warehouses that only speak its protocol claim less


class Postgres(Dialect):
    name = "postgres"
    most_bound = 1 << 15
    element = "unnest({})"

    def is_behind(self, link: Link) -> bool:
        is_psycopg = bool({"psycopg", "psycopg2"}.intersection(link.packages))
        return is_psycopg and link.driver.info.server_version >= _OLDEST_VERSION

    @contextlib.contextmanager
    def reading(self, link: Link) -> Iterator[None]:
        """Read-only for one transaction, since a pooler may hand the session to others."""
        if not link.is_own:
            yield
            return
        start, end = "SET TRANSACTION READ ONLY", []
        # A rollback of the user's own transaction would undo a SET search_path in it.
        if is_within_another := bool(link.driver.info.transaction_status):
            link.ask("SAVEPOINT dali_adapt")
            end = ["ROLLBACK TO dali_adapt", "RELEASE dali_adapt"]
        elif link.driver.autocommit:
            start, end = "BEGIN READ ONLY", ["ROLLBACK"]
        try:
            link.ask(start)
            yield
        finally:
            with contextlib.suppress(Exception):  # the connection may be gone
                for statement in end:
                    link.ask(statement)
            if not is_within_another:
                link.rollback()

    def may_pass(self, error: Exception) -> bool:
        state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        return super().may_pass(error) and may_pass(state, str(error))

    def table(self, link: Link, query: str, database: str) -> Table | None:
        return find_table(link.ask, query, database, exact_first=True)

    def travels(self, link: Link, sql: str, bound: Bound, described: Sequence[Any]) -> list[Travel]:
        oids = [int(column[1]) for column in described]
        types = {oid: rest for oid, *rest in link.ask(_TYPES.format(", ".join(map(str, oids))))}
        status = link.driver.info.parameter_status
        is_told = status("client_encoding") not in ("SQL_ASCII", "UTF8")
        unchecked = status("server_encoding") == "SQL_ASCII" and not is_told
        return [_travel(types[oid][0], types[oid][1], unchecked) for oid in oids]

    def scans(self, link: Link, sql: str, bound: Bound) -> bool:
        plan = "\n".join(line for (line,) in link.rows(f"EXPLAIN {sql}", bound))
        costs = re.findall(r"Seq Scan .*\(cost=[\d.]+\.\.(\d+)", plan)
        return sum(map(int, costs)) > MOST_COST_OF_A_LOOKUP

    def among(self, columns: list[str], keys: list[list[str]]) -> str:
        return among_values(columns, keys)


def _travel(written: str, category: str, unchecked: bool) -> Travel:
    cast = f"CAST({{}} AS {written})"
    if unchecked and category in "SE":
        stored = AS_STORED.format("textin(bpcharout({}))" if written == "bpchar" else "{}")
        form = KeyForm(stored, "{}", cast.replace("{}", FROM_STORED))
        return Travel(form, is_stored_text=True)
    lossy = "TRUE" if category == "A" else _LOSSY.get(written)
    return Travel(
        KeyForm(bound=cast),
        (lossy, KeyForm("CAST({} AS text)", "{}", cast)) if lossy else None,
        _MOMENT if written in _MOMENTS else _MICROSECONDS if written == _TIME_OF_DAY else None,
        sorted_by="CAST({} AS text)" if written in ("json", "xml") or category == "G" else "{}",
    )
