"""SQLite takes a "quoted" name that is no column for text, so a misspelt column gives no error.

People also write ``kind = "cat"`` and mean it. So such a name is let through where text makes
sense and it resembles no other column, and is an error everywhere else.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Collection
from typing import Any

from ....errors import DataError, nearest_first
from ..syntax import SQLITE, quoted, tokens, unquoted

_TABLES = "SELECT name FROM sqlite_master UNION SELECT name FROM sqlite_temp_master"
_UNKNOWN = re.compile(r"no such column: (.*)", re.S)
_NUMBER = re.compile(r"INT|REAL|FLOA|DOUB|DEC|NUMERIC", re.I)
_COMPARING = {"=", "<", ">", "!", "IS", "NOT", "LIKE", "GLOB", "REGEXP", "MATCH", "BETWEEN"}
_BEFORE_TEXT = {"THEN", "ELSE", "ESCAPE", "|"}
# Their arguments after the first are often text.
_TAKING_TEXT = {
    *("COALESCE", "CONCAT", "CONCAT_WS", "DATE", "DATETIME", "FORMAT", "GROUP_CONCAT", "IFNULL"),
    *("IIF", "INSTR", "JSON_EXTRACT", "JULIANDAY", "LTRIM", "NULLIF", "REPLACE", "RTRIM"),
    *("STRFTIME", "STRING_AGG", "TIME", "TRIM", "UNIXEPOCH"),
}
_LIKENESS = 0.8


def check_quotes(sql: str, prepare: Callable[[str], object], ask: Callable[..., list[Any]]) -> None:
    """``prepare`` compiles a variant of the query, and ``ask`` runs a statement with values."""
    found = tokens(sql, SQLITE)

    def unknown(places: Collection[int]) -> str | None:
        """Between backticks, a name is never text."""
        strict = sql
        for token in (found[place] for place in sorted(places, reverse=True)):
            strict = (
                strict[: token.start()] + quoted(unquoted(token[0]), "`") + strict[token.end() :]
            )
        try:
            prepare(strict)
        except Exception as error:
            if not (match := _UNKNOWN.fullmatch(str(error))):
                raise
            return match[1]
        return None

    left = {place for place, token in enumerate(found) if token[0][0] == '"' and token[0][1:]}
    words, columns = [token[0] for token in found], None
    while left and (name := unknown(left)) is not None:
        named = {place for place in left if unquoted(words[place]) == name}
        if not named:
            return
        columns = _columns(words, ask) if columns is None else columns
        for place in named:
            if unknown([place]) is not None and not _is_text(words, place, columns):
                text = quoted(name, "'")
                raise DataError(
                    f"The query names {words[place]}, but there is no such column, and SQLite "
                    f"would take it for text. Its tables have {nearest_first(name, columns)}. "
                    f"Correct the name, or for text write {text} in single quotes."
                )
        left -= named


def _columns(words: list[str], ask: Callable[..., list[Any]]) -> dict[str, str]:
    """Of the tables that the query mentions, with their declared types."""
    mentioned = set(map(_name, words))
    tables = [table for (table,) in ask(_TABLES) if table.lower() in mentioned]
    sql = "SELECT name, type FROM pragma_table_xinfo(?)"
    return {name: kind for table in tables for name, kind in ask(sql, table)}


def _is_text(words: list[str], place: int, columns: dict[str, str]) -> bool:
    text, declared = _name(words[place]), {name.lower(): kind for name, kind in columns.items()}
    upper = ["", *(word.upper() for word in words), "", "", ""]
    before, after, opener = upper[place], upper[place + 2], _opener(words, place)
    other = _compared_with(words, place, opener)
    if other is None and after == "=" and _name(upper[place + 3]) in declared:
        other = words[place + 2]
    if difflib.get_close_matches(text, set(declared) - {_name(other or "")}, 1, _LIKENESS):
        return False
    # No column is likely to be called "%Y", "2024-01-01" or " ".
    is_wordy = re.match(r"[^\W\d]", text) is not None
    if other is not None:
        is_literal = other[0] == "'" or other[0].isdigit() or other in "?-"
        return not (is_literal or (is_wordy and _NUMBER.search(declared.get(_name(other), ""))))
    function = upper[opener] if opener is not None else ""
    is_argument = function in _TAKING_TEXT and (before == "," or text == "now")
    in_values = function == "VALUES" or (function == "," and "VALUES" in upper[:place])
    is_tested = after in _COMPARING | {"IN", "ISNULL", "NOTNULL", "+", "-", "*", "/"}
    if before in _BEFORE_TEXT or (before == "WHEN" and after == "THEN") or is_argument or in_values:
        return not is_tested
    is_prefix = after == "|" and not text[-1:].isalnum()
    return is_prefix or not (is_wordy or is_tested or before == "BY" or _is_label(text, function))


def _is_label(text: str, function: str) -> bool:
    """As "2024" or "5 stars" may be a column's name, outside the functions that take text."""
    return text[:1].isdigit() and function not in _TAKING_TEXT


def _compared_with(words: list[str], place: int, opener: int | None) -> str | None:
    """The token on the other side of a comparison or an IN."""
    upper = [word.upper() for word in words]
    start = place
    if opener and upper[opener - 1] == "IN" and upper[place - 1] in "(,":
        start = opener - 1
    elif place > 2 and upper[place - 1] == "AND" and upper[place - 3] == "BETWEEN":
        start = place - 3
    is_compared = start != place
    while start and upper[start - 1] in _COMPARING:
        start, is_compared = start - 1, True
    return words[start - 1] if is_compared and start and upper[start:place] != ["NOT"] else None


def _opener(words: list[str], place: int) -> int | None:
    """The place of the bracket that this token stands in."""
    depth = 0
    for earlier in range(place - 1, -1, -1):
        depth += (words[earlier] == ")") - (words[earlier] == "(")
        if depth < 0:
            return earlier
    return None


def _name(word: str) -> str:
    return unquoted(word).lower() if word else ""
