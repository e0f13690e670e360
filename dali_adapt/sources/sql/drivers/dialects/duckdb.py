"""DuckDB."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

from ...params import plain_params, time_as_text
from ...query import Table
from ...syntax import Params
from ..link import Bound, Link
from .base import INFINITE, Dialect, KeyForm, Travel, among_values

_IN_KEY = "SELECT name FROM pragma_table_info(?) WHERE pk"
# Among namesakes, the one that DuckDB looks at first.
_KEYS = """
    SELECT constraint_column_names, lower(database_name), lower(schema_name)
    FROM duckdb_constraints() WHERE constraint_type = 'PRIMARY KEY' AND lower(table_name) = lower(?)
    ORDER BY database_name = 'temp' DESC, database_name = current_database() DESC,
      list_position(current_schemas(true), schema_name) NULLS LAST"""
_JOIN = re.compile(r"Join Type: (INNER|LEFT|RIGHT|FULL)\b")
_BEYOND_PYTHON = "NOT isfinite({}) OR year({}) NOT BETWEEN 1 AND 9999"


class DuckDB(Dialect):
    name = "duckdb"
    most_bound = 1 << 15
    element = "unnest({}, recursive := true)"

    def is_behind(self, link: Link) -> bool:
        return any("duckdb" in package for package in link.packages)

    def _table(self, link: Link, table: Table, full: str) -> Table:
        *outer, name = map(str.lower, table.parts)
        keys = [list(key) for key, *place in link.ask(_KEYS, name) if set(outer) <= set(place)]
        if keys:  # otherwise the name may be that of a file or a DataFrame
            # This finds the table as a SELECT does, but does not tell the order within the key.
            columns = {column for (column,) in link.ask(_IN_KEY, full)}
            keys = [key for key in keys if set(key) == columns]
        return table._replace(key=keys[0]) if keys else table

    def kept_params(self, params: Params) -> Any:
        return plain_params(params, lambda time: time)

    def bound_params(self, kept: Params) -> Any:
        """As text, a time would be rounded to the type that it is compared with."""
        exact = sys.modules["duckdb"].TimestampNanosecondValue
        return plain_params(kept, lambda time: exact(time_as_text(time)))

    def travels(self, link: Link, sql: str, bound: Bound, described: Sequence[Any]) -> list[Travel]:
        return [_travel(column[1]) for column in link.rows(f"DESCRIBE {sql}", bound)]

    def scans(self, link: Link, sql: str, bound: Bound) -> bool:
        """Its joins use no index."""
        return any(_JOIN.search(plan) for _, plan in link.rows(f"EXPLAIN {sql}", bound))

    def among(self, columns: list[str], keys: list[list[str]]) -> str:
        return among_values(columns, keys)


def _travel(written: str) -> Travel:
    cast = f"CAST({{}} AS {written})"
    lossy = microseconds = None
    if written.endswith("]") or written.startswith(("STRUCT", "MAP")) or written == "TIME_NS":
        lossy = "TRUE"
    elif written.startswith(("TIMESTAMP", "DATE")):
        lossy, counted = _BEYOND_PYTHON, "epoch_us({})"
        if written == "TIMESTAMP_NS":
            lossy, counted = "NOT isfinite({}) OR epoch_ns({}) % 1000 <> 0", "epoch_ns({}) // 1000"
        microseconds = f"CASE WHEN NOT isfinite({{}}) THEN {INFINITE} ELSE {counted} END"
    elif written == "TIME":
        lossy, microseconds = "hour({}) = 24", "epoch_us({})"
    elif written == "INTERVAL":
        # Python holds -1 second as -1 day plus 23:59:59, which DuckDB 1.5 takes for another value.
        # Elsewhere the keys keep their form, since saved states depend on it.
        lossy = "version() LIKE 'v1.5.%' AND regexp_matches(CAST({} AS VARCHAR), '-[0-9]+:')"
    elif written in ("FLOAT", "DOUBLE"):
        lossy = "isnan({})"  # it binds NaN as NULL
    return Travel(
        KeyForm(bound=cast),
        (lossy, KeyForm("CAST({} AS VARCHAR)", "{}", cast)) if lossy else None,
        microseconds,
        may_pass_int64=written in ("UBIGINT", "HUGEINT", "UHUGEINT"),
    )
