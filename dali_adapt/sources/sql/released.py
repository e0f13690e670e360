"""What numbered the rows in the first release, mistakes included. Its states count rows so."""

from __future__ import annotations

import contextlib

from .syntax import Ask, tokens

_PRIMARY_KEY_IN_SQLITE = "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk"
_PRIMARY_KEY = """
    SELECT k.column_name FROM information_schema.table_constraints c
    JOIN information_schema.key_column_usage k ON k.constraint_name = c.constraint_name
     AND k.table_schema = c.table_schema AND k.table_name = c.table_name
    WHERE c.constraint_type = 'PRIMARY KEY' AND c.table_name = ?
    ORDER BY k.ordinal_position"""


def primary_key(ask: Ask, table: str, in_sqlite: bool) -> list[str]:
    """Through a function's connection. It holds the keys of all namesakes."""
    with contextlib.suppress(Exception):  # a database with no information_schema
        rows = ask(_PRIMARY_KEY_IN_SQLITE if in_sqlite else _PRIMARY_KEY, table.strip().rstrip(";"))
        return list(dict.fromkeys(name for (name,) in rows))
    return []


def has_order(sql: str) -> bool:
    depth, outermost, ordered = 0, len(sql), set()
    for token in tokens(sql):
        depth += (token[0] == "(") - (token[0] == ")")
        if token[0] not in "()":
            outermost = min(outermost, depth)
        if token[0].upper() == "ORDER":
            ordered.add(depth)
    return outermost in ordered
