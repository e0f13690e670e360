"""What is asked of PostgreSQL alike through every driver."""

from __future__ import annotations

import re
from typing import Any

from ....errors import DataError
from ..query import Table, no_table_error
from ..syntax import Ask, is_name, name_parts, quoted

# The bytes of a text in a SQL_ASCII database, which the server would refuse to send as UTF-8.
AS_STORED = "convert_to({}::text, 'SQL_ASCII')"
FROM_STORED = "convert_from({}, 'SQL_ASCII')"
MOST_COST_OF_A_LOOKUP = 100  # in the planner's units; one through an index costs about 8

TABLES = """
    SELECT oid::regclass::text, relkind IN ('v', 'f') FROM pg_class
    WHERE relkind IN ('r', 'v', 'm', 'p', 'f') AND NOT relispartition
      AND has_any_column_privilege(oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE')
      AND relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema') ORDER BY 1"""
# information_schema hides a primary key from a role that may only SELECT.
_COLUMNS = """
    SELECT t.oid::regclass::text, n.nspname::text, t.relname::text, a.attname::text,
      has_column_privilege(t.oid, a.attnum, 'SELECT'), array_position(k.conkey, a.attnum)
    FROM pg_class t JOIN pg_namespace n ON n.oid = t.relnamespace
      JOIN pg_attribute a ON a.attrelid = t.oid AND a.attnum > 0 AND NOT a.attisdropped
      LEFT JOIN pg_constraint k ON k.conrelid = t.oid AND k.contype = 'p'
    WHERE t.oid = to_regclass(?::text) ORDER BY a.attnum"""
_ELSEWHERE = """
    SELECT relnamespace::regnamespace::text, oid::regclass::text,
      has_schema_privilege(relnamespace, 'USAGE')
    FROM pg_class WHERE relname = ?::text AND relkind IN ('r', 'v', 'm', 'p', 'f')
    ORDER BY 3 DESC, 1"""
_PART = r'(?:"(?:[^"]|"")+"|[^\W\d][\w$]*)'
_PASSING_STATES = ("08", "57P", "53300", "40001")  # the last: a standby has cancelled the query
_LASTING_WORDS = re.compile(r"authentication failed|does not exist|no password|pg_hba\.conf")
_LONGEST_NAME = 63


def may_pass(sqlstate: str | None, message: str) -> bool:
    """Whether a new connection may succeed after this error."""
    return not _LASTING_WORDS.search(message) and (sqlstate or "08").startswith(_PASSING_STATES)


def find_table(ask: Ask, query: str, database: str, *, exact_first: bool = False) -> Table | None:
    """None for a SELECT. It sends nothing that fails for a missing table, since that would abort
    the transaction."""
    names = [quoted(query)] if 0 < len(query) <= _LONGEST_NAME else []
    if is_name(query):
        written, parts = query.strip().rstrip(";"), name_parts(query)
        exact = ".".join(map(quoted, parts))
        folded = [written] if re.fullmatch(rf"{_PART}(?:\.{_PART})*", written) else []
        names = [exact, *folded, *names] if exact_first else [*names, *folded, exact]
    for name in dict.fromkeys(names):
        if columns := ask(_COLUMNS, name):
            return _table(columns)
    if not is_name(query):
        return None
    for schema, full, usable in ask(_ELSEWHERE, parts[0]) if len(parts) == 1 else ():
        raise DataError(
            f"The table {query!r} of {database} is in the schema {schema}, "
            + (
                f"which is not on the search path. Name it as {full!r}."
                if usable
                else "which the account has no permission to use. Have USAGE on it granted."
            )
        )
    raise no_table_error(query, database, [name for name, _ in ask(TABLES)])


def _table(columns: list[Any]) -> Table:
    full, schema, name = columns[0][:3]
    granted = [column for *_, column, may, _ in columns if may]
    withheld = [column for *_, column, may, _ in columns if not may]
    key = [column for _, column in sorted((row[5], row[3]) for row in columns if row[5])]
    listed = ", ".join(map(quoted, granted)) if granted and withheld else "*"
    key = key if set(key) <= set(granted) else []
    return Table(full, f"SELECT {listed} FROM {full}", key, withheld or (), (schema, name))
