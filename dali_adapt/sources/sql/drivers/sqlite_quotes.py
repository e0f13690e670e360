"""SQLite takes a "quoted" name that is no column for text, so a misspelt column gives no error.

People also write ``kind = "cat"`` and mean it. So such a name is let through where it can hardly be
anything but text. ``SELECT "train" AS split`` may be either, which brings a warning. Everywhere
else it is an error.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Collection

from ....errors import DataError, nearest_first, warn
from ..syntax import SQLITE, Ask, quoted, tokens, unquoted

_TABLES = "SELECT name FROM sqlite_master UNION SELECT name FROM sqlite_temp_master"
_COLUMNS = "SELECT name, type FROM pragma_table_xinfo(?)"
_UNKNOWN = re.compile(r"no such column: (.*)", re.S)
_NUMBER_TYPE = re.compile(r"INT|REAL|FLOA|DOUB|DEC|NUMERIC", re.I)
_COMPARING = {"=", "<", ">", "!", "IS", "NOT", "LIKE", "GLOB", "REGEXP", "MATCH", "BETWEEN"}
_TESTING = _COMPARING | {"IN", "ISNULL", "NOTNULL", "+", "-", "*", "/"}
_CHOOSING = {"COALESCE", "IFNULL", "IIF", "NULLIF"}
# Their arguments after the first are often text.
_TAKING_TEXT = _CHOOSING | {
    *("CONCAT", "CONCAT_WS", "DATE", "DATETIME", "FORMAT", "GROUP_CONCAT", "INSTR", "JSON_EXTRACT"),
    *("JULIANDAY", "LTRIM", "PRINTF", "REPLACE", "RTRIM", "STRFTIME", "STRING_AGG", "TIME", "TRIM"),
}
_MISSING = {"na", "n/a", "nan", "null", "none", "missing", "unknown"}  # found among numbers
_LIKENESS = 0.8  # as of "lable" and "label"


def check_quotes(sql: str, prepare: Callable[[str], object], ask: Ask) -> None:
    """``prepare`` compiles a variant of the query."""
    found = tokens(sql, SQLITE)

    def unknown(places: Collection[int]) -> str | None:
        """Between backticks, a name is never text."""
        strict = sql
        for token in (found[place] for place in sorted(places, reverse=True)):
            name = quoted(unquoted(token[0]), "`")
            strict = strict[: token.start()] + name + strict[token.end() :]
        try:
            prepare(strict)
        except Exception as error:
            if not (match := _UNKNOWN.fullmatch(str(error))):
                raise
            return match[1]
        return None

    left = {place for place, token in enumerate(found) if token[0][0] == '"'}
    words, context = [token[0] for token in found], None
    while left and (name := unknown(left)) is not None:
        named = {place for place in left if unquoted(words[place]) == name}
        context = context or _Context(words, ask)
        for place in named:
            if unknown([place]) is not None and not context.is_text(place):
                text, listed = quoted(name, "'"), nearest_first(name, context.names)
                problem = (
                    f"The query names {words[place]}, but there is no such column, and SQLite "
                    f"takes it for text. Its tables have {listed}. "
                    f"Correct the name, or for text write {text} in single quotes."
                )
                if not context.may_be_a_constant(place):
                    raise DataError(problem)
                warn(problem)
        left = left - named if named else set()


class _Context:
    """A query's tokens, and the columns of the tables that it mentions."""

    def __init__(self, words: list[str], ask: Ask) -> None:
        self._words, self._ask = words, ask
        self._upper = [*(word.upper() for word in words), "", ""]
        mentioned = set(map(_name, words))
        tables = [table for (table,) in ask(_TABLES) if table.lower() in mentioned]
        self._columns = [(table, *column) for table in tables for column in ask(_COLUMNS, table)]
        self.names = list(dict.fromkeys(name for _, name, _ in self._columns))

    def is_text(self, place: int) -> bool:
        text, other = _name(self._words[place]), self._compared_with(place)
        others = {name.lower() for name in self.names} - {_name(other)}
        is_like_a_column = bool(difflib.get_close_matches(text, others, 1, _LIKENESS))
        # No column is likely to be called "%Y", "2024-01-01" or " ".
        is_wordy = text not in _MISSING and re.match(r"[^\W\d]", text) is not None
        if other:
            is_value = other[0] in "'?" or other[0].isdigit()
            is_odd = is_like_a_column or is_value or (is_wordy and self._is_number(other))
            return not is_odd or self._holds(other, unquoted(self._words[place]))
        before, after = self._upper[place - 1], self._upper[place + 1]
        if is_like_a_column or after in _TESTING or before == "BY":
            return False
        opener = self._enclosing(place, "(", ")")
        function = self._upper[opener - 1] if opener else ""
        if before in ("THEN", "ELSE") or (before == "," and function in _CHOOSING):
            return not (is_wordy and any(map(self._is_number, self._alternatives(place))))
        if before == "WHEN":  # CASE kind WHEN "cat", and not CASE WHEN "sold"
            return self._upper[(self._enclosing(place, "CASE", "END") or 0) + 1] != "WHEN"
        if function in _TAKING_TEXT:
            return before == "," or text == "now" or not is_wordy
        in_values = function == "VALUES" or (function == "," and "VALUES" in self._upper[:place])
        is_prefix = after == "|" and not text[-1:].isalnum()
        return in_values or is_prefix or before in ("|", "ESCAPE") or not text[:1].isalnum()

    def may_be_a_constant(self, place: int) -> bool:
        """A whole result column with a name of its own, which is like no column's."""
        upper = self._upper
        at = place + 1 + (upper[place + 1] == "AS")
        is_named = at > place + 1 or upper[at + 1] in (",", "FROM", "UNION", ")", "")
        if upper[place - 1] not in ("SELECT", "DISTINCT", "ALL", ",") or not is_named:
            return False
        is_keyword = upper[at] in _TESTING or upper[at] in ("ASC", "DESC", "FROM")
        if is_keyword or not re.match(r"[\w\"'`\[]", upper[at]):
            return False
        alike = [name.lower() for name in (*self.names, _name(upper[at]))]
        return not difflib.get_close_matches(_name(upper[place]), alike, 1, _LIKENESS)

    def _compared_with(self, place: int) -> str:
        """The token on the other side of a comparison or an IN."""
        upper, start, opener = self._upper, place, self._enclosing(place, "(", ")")
        if opener and upper[opener - 1] == "IN" and upper[place - 1] in "(,":
            start = opener - 1
        elif upper[place - 1] == "AND" and upper[place - 3] == "BETWEEN":
            start = place - 3
        while start and upper[start - 1] in _COMPARING:
            start -= 1
        if start < place and upper[start:place] != ["NOT"]:
            return self._words[start - 1]
        is_column = _name(upper[place + 2]) in map(str.lower, self.names)
        return self._words[place + 2] if upper[place + 1] == "=" and is_column else ""

    def _alternatives(self, place: int) -> list[str]:
        """The first token of each value that a CASE or a COALESCE may give."""
        upper = self._upper
        if upper[place - 1] == ",":
            opener = self._enclosing(place, "(", ")") or 0
            return [] if upper[opener - 1] == "IIF" else [self._words[opener + 1]]
        case = self._enclosing(place, "CASE", "END")
        return [
            word
            for at, word in enumerate(self._words)
            if upper[at - 1] in ("THEN", "ELSE") and self._enclosing(at, "CASE", "END") == case
        ]

    def _enclosing(self, place: int, opening: str, closing: str) -> int | None:
        depth = 0
        for earlier in range(place - 1, -1, -1):
            depth += (self._upper[earlier] == closing) - (self._upper[earlier] == opening)
            if depth < 0:
                return earlier
        return None

    def _is_number(self, word: str) -> bool:
        types = [kind for _, name, kind in self._columns if name.lower() == _name(word)]
        return word[0].isdigit() or any(map(_NUMBER_TYPE.search, types))

    def _holds(self, column: str, text: str) -> bool:
        return any(
            self._ask(f"SELECT 1 FROM {quoted(table)} WHERE ? = {quoted(name)} LIMIT 1", text)
            for table, name, _ in self._columns
            if name.lower() == _name(column)
        )


def _name(word: str) -> str:
    return unquoted(word).lower() if word else ""
