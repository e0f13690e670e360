"""The little that has to be known of a user's SQL: its tokens, its ORDER BY and its names."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from ...errors import DataError

Params = Sequence[Any] | Mapping[str, Any] | None
Lexer = re.Pattern[str]
Ask = Callable[..., list[Any]]  # from a statement, and values for its ? marks, to its rows


def _lexer(comments: str, quotes: str) -> Lexer:
    return re.compile(
        rf"""(?P<comment>{comments})
          | (?P<quoted>{quotes} | '(?:[^']|'')*' | "(?:[^"]|"")*" | `(?:[^`]|``)*`)
          | (?P<placeholder>%(?:\((?P<name>[^)]+)\))?[sbt]\b)
          | %% | :: | \w[\w$]* | \S""",
        re.S | re.X,
    )


STANDARD = _lexer(
    r"--[^\n]* | /\*(?:(?!\*/|/\*).|/\*(?:(?!\*/).)*\*/)*\*/ | /\*.*?\*/",  # comments nest
    r"""[Ee]'(?:[^'\\]|\\.|'')*' | \[[^]'"[]*;[^]'"[]*\]
      | (?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?P=tag)""",
)
SQLITE = _lexer(r"--[^\n]* | /\*.*?(?:\*/|\Z)", r"\[[^]]*\]")
MYSQL = _lexer(
    r"(?:\#|--(?=\s|\Z))[^\n]* | /\*.*?\*/",
    r""" '(?:[^'\\]|\\.|'')*' | "(?:[^"\\]|\\.|"")*" """,
)

IN_NAME = re.compile(r"\b(?P<not>NOT\s+)?IN\s*(?::(?P<bare>\w+)|\(\s*:(?P<name>\w+)\s*\))", re.I)

_WRITING = {
    *("ALTER", "ATTACH", "CALL", "COPY", "CREATE", "DELETE", "DO", "DROP", "GRANT", "INSERT"),
    *("MERGE", "PRAGMA", "REPLACE", "SET", "TRUNCATE", "UPDATE", "VACUUM"),
}
_READING = {
    *("DESCRIBE", "FROM", "PIVOT", "SELECT", "SHOW", "SUMMARIZE", "TABLE", "UNPIVOT", "VALUES"),
    *("EXPLAIN", "WITH"),
}
_OF_A_QUERY = {"SELECT", "FROM", "VALUES", "TABLE", "UNION", "INTERSECT", "EXCEPT"}
_CUTTING = {"LIMIT", "OFFSET", "FETCH"}
_BEFORE_A_VALUE = {*",+-*/%|=<>", "AND", "OR", "NOT", "CASE", "WHEN", "THEN", "ELSE"}
_PART = r""""(?:[^"]|"")+"|`(?:[^`]|``)+`|\[[^]]+\]|[^."`[]+"""


def tokens(sql: str, lexer: Lexer = STANDARD) -> list[re.Match[str]]:
    return [token for token in lexer.finditer(sql) if not token["comment"]]


def is_name(sql: str, lexer: Lexer = STANDARD) -> bool:
    """Whether it can only be meant for a table's name."""
    words = [token[0].upper() for token in tokens(sql, lexer)]
    if not words or {"(", "*"}.intersection(words) or set(words) == {";"}:
        return False
    is_statement = words[0] in _READING | _WRITING or {"SELECT", "FROM"}.intersection(words)
    return len(sql.split()) == 1 or not is_statement


def name_parts(name: str) -> list[str]:
    """Of ``schema."table"`` and the like, without their quotes."""
    name = name.strip().rstrip(";").rstrip()
    if not re.fullmatch(rf"(?:{_PART})(?:\.(?:{_PART}))*", name):
        return [name]
    return [unquoted(part) for part in re.findall(_PART, name)]


def one_query(sql: str, lexer: Lexer = STANDARD) -> str:
    """Without its trailing semicolon, ready to stand in brackets."""
    found = tokens(sql, lexer)
    while found and found[-1][0] == ";":
        found.pop()
    if not found:
        raise ValueError("query is empty: give a table's name or a SELECT")
    words = [token[0].upper() for token in found]
    if words[0] in _WRITING or ";" in words:
        what = "several statements" if ";" in words else f"a statement that may write ({words[0]})"
        raise DataError(
            f"query holds {what}, but the database is opened read-only. Give one SELECT, or a "
            "table's name."
        )
    return sql[: found[-1].end()] + "\n"


class Order(NamedTuple):
    """The ORDER BY of a whole result."""

    end: int  # in the text
    is_cut: bool  # whether a LIMIT follows, so that the order also chooses the rows
    takes_more: bool  # whether more terms may follow without changing the rows


def order_of(sql: str, lexer: Lexer = STANDARD) -> Order | None:
    """None where only a window or a part of the query is ordered."""
    return _order_among(tokens(sql, lexer))


def _order_among(found: list[re.Match[str]]) -> Order | None:
    words: list[str] = []  # those outside brackets, with "(" for each pair of them
    spans: list[list[int]] = []
    depth = 0
    for place, token in enumerate(found):
        if not depth:
            is_member = place and found[place - 1][0] == "."
            words.append("" if is_member else token[0].upper())
            spans.append([place, place])
        spans[-1][1] = place
        depth += (token[0] == "(") - (token[0] == ")")
    by = next((n for n in range(1, len(words)) if words[n - 1 : n + 1] == ["ORDER", "BY"]), None)
    if by is not None:
        ending = _CUTTING | {"FOR", "LOCK"}
        ends = [n for n in range(by + 2, len(words)) if words[n] in ending]
        # Where a term must go on, such a word is a column's name.
        last = next((n for n in ends if words[n - 1] not in _BEFORE_A_VALUE), len(words)) - 1
        is_cut = bool(_CUTTING.intersection(words[last + 1 :]))
        is_all = words[by + 1 : by + 2] == ["ALL"]  # DuckDB's
        takes_more = not (is_cut or is_all or ("DISTINCT", "ON") in pairwise(words))
        return Order(found[spans[last][1]].end(), is_cut, takes_more)
    cut = next((n for n, word in enumerate(words) if word in _CUTTING), len(words))
    if not cut or words[cut - 1] != "(" or _OF_A_QUERY.intersection(words):
        return None
    first, last = spans[cut - 1]  # the whole query is in brackets, perhaps after a WITH
    inner = _order_among(found[first + 1 : last])
    return inner._replace(takes_more=False) if inner and cut < len(words) else inner


def has_named_placeholders(sql: str, params: Params, lexer: Lexer = STANDARD) -> bool:
    """Whether the values are for ``:name``, as SQLAlchemy writes it."""
    if not isinstance(params, Mapping):
        return False
    found = tokens(sql, lexer)
    return not any(token["name"] for token in found) and any(
        mark[0] == ":" and token[0] in params for mark, token in pairwise(found)
    )


def has_list_placeholder(sql: str, params: Params, lexer: Lexer) -> bool:
    """Whether it has ``IN :name``, or ``IN (:name)`` with several values."""
    if not isinstance(params, Mapping):
        return False
    code = lexer.sub(lambda token: " " if token["quoted"] or token["comment"] else token[0], sql)
    return any(
        match["bare"] or is_several(params.get(match["name"])) for match in IN_NAME.finditer(code)
    )


def is_several(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(
        value, (str, bytes, bytearray, memoryview)
    )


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

    sql = STANDARD.sub(replace, sql)
    if not isinstance(params, Mapping) and len(values) != len(params):
        raise ValueError(
            f"params has {len(params)} value(s), but query has {len(values)} %s. On PostgreSQL, "
            "write %s for each value."
        )
    return sql, list(values.values())


def quoted(name: str, mark: str = '"') -> str:
    return mark + name.replace(mark, mark * 2) + mark


def unquoted(name: str) -> str:
    if name[0] == "[":
        return name[1:-1]
    return name[1:-1].replace(name[0] * 2, name[0]) if name[0] in '"`' else name
