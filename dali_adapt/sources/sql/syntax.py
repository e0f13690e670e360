"""The little that has to be known of a user's SQL. Only its placeholders are ever rewritten."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...errors import DataError

Params = Sequence[Any] | Mapping[str, Any] | None

_TOKEN = re.compile(
    r"""(?P<comment>--[^\n]*|/\*.*?\*/)
      | (?P<quoted>[Ee]'(?:[^'\\]|\\.|'')*' | '[^']*' | "[^"]*" | `[^`]*`
          | \[[^]'"[]*;[^]'"[]*\]
          | (?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?P=tag))
      | (?P<placeholder>%(?:\((?P<name>[^)]+)\))?[sbt]\b)
      | %% | \w[\w$]* | \S""",
    re.S | re.X,
)
_WRITING = {
    *("ALTER", "ATTACH", "CALL", "COPY", "CREATE", "DELETE", "DO", "DROP", "GRANT", "INSERT"),
    *("MERGE", "PRAGMA", "REPLACE", "SET", "TRUNCATE", "UPDATE", "VACUUM"),
}


def _tokens(sql: str) -> Iterator[re.Match[str]]:
    return (token for token in _TOKEN.finditer(sql) if not token["comment"])


def is_one_word(sql: str) -> bool:
    return len(sql.split()) == 1 and "(" not in sql and "*" not in sql


def one_query(sql: str) -> str:
    """Without its trailing semicolon, ready to stand in brackets."""
    tokens = list(_tokens(sql))
    while tokens and tokens[-1][0] == ";":
        tokens.pop()
    if not tokens:
        raise ValueError("query is empty: give a table's name or a SELECT")
    words = [token[0].upper() for token in tokens]
    if words[0] in _WRITING or ";" in words:
        what = "several statements" if ";" in words else f"a statement that may write ({words[0]})"
        raise DataError(
            f"query holds {what}, but the database is opened read-only. Give one SELECT, or a "
            "table's name."
        )
    return sql[: tokens[-1].end()] + "\n"


def has_order(sql: str) -> bool:
    """Whether the whole result has an ORDER BY, not just a window or a part of it."""
    depth, outermost, ordered = 0, len(sql), set()
    for token in _tokens(sql):
        depth += (token[0] == "(") - (token[0] == ")")
        if token[0] not in "()":
            outermost = min(outermost, depth)
        if token[0].upper() == "ORDER":
            ordered.add(depth)
    return outermost in ordered


def numbered(sql: str, params: Params) -> tuple[str, list[Any]]:
    """From psycopg's placeholders to PostgreSQL's own. A lone % stays what it is."""
    if params is None:
        return sql, []
    values: dict[Any, Any] = {}

    def replace(token: re.Match[str]) -> str:
        if not token["placeholder"]:
            return token[0].replace("%%", "%")
        key: Any = token["name"] or len(values)
        try:
            values[key] = params[key]
        except (LookupError, TypeError):
            raise ValueError(f"params has no value for the placeholder {token[0]}") from None
        return f"${list(values).index(key) + 1}"

    sql = _TOKEN.sub(replace, sql)
    if not isinstance(params, Mapping) and len(values) != len(params):
        raise ValueError(f"params has {len(params)} value(s), but query has {len(values)} %s")
    return sql, list(values.values())


def quoted(name: str, mark: str = '"') -> str:
    return mark + name.replace(mark, mark * 2) + mark
