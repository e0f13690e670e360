"""MySQL and MariaDB."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterator, Sequence
from typing import Any

from ...query import Table
from ...syntax import MYSQL, order_of
from ..link import Bound, Link
from .base import Dialect, KeyForm, Travel

_FLOAT, _TIMESTAMP, _BIGINT, _BIT = 4, 7, 8, 16  # the protocol's numbers for types
_STRINGS = (15, 249, 250, 251, 252, 253, 254)
_SECONDS = "UNIX_TIMESTAMP({})"
_TRAVELS = {
    _FLOAT: Travel(KeyForm("{} + 0e0"), is_float32=True),  # the server prints only six digits
    # It comes as the clock's reading in the session's zone, which repeats when summer time ends.
    _TIMESTAMP: Travel(
        lossy=(
            f"UNIX_TIMESTAMP(CAST({{}} AS DATETIME(6))) <> {_SECONDS}",
            KeyForm(_SECONDS, _SECONDS),
        ),
        microseconds=f"CAST({_SECONDS} * 1000000 AS SIGNED)",
    ),
    _BIGINT: Travel(may_pass_int64=True),
    _BIT: Travel(KeyForm("CAST({} AS UNSIGNED)")),
}
_SCANS = ("ALL", "index", "hash_ALL", "hash_index")
_MOST_ROWS_OF_A_LOOKUP = 1000
_DENIED = (1142, 1143)
# Too many connections, a shutdown, a killed session, and the client's own for a lost server.
_PASSING = (1040, 1053, 1927, 4031, 2002, 2003, 2006, 2013, 2055)


class MySQL(Dialect):
    name = "mysql"
    mark = "`"
    lexer = MYSQL
    most_bound = 1 << 15

    def is_behind(self, link: Link) -> bool:
        return any("mysql" in name.lower() or name == "mariadb" for name in link.packages)

    @contextlib.contextmanager
    def reading(self, link: Link) -> Iterator[None]:
        with super().reading(link):
            if link.is_own:
                link.rollback()  # or the next statement would commit what is pending
                link.ask("START TRANSACTION READ ONLY")
            yield

    def may_pass(self, error: Exception) -> bool:
        number = _number(error)
        return number in _PASSING if number > 0 else super().may_pass(error)

    def _table(self, link: Link, table: Table, full: str) -> Table:
        """SHOW finds the table as a SELECT does, and asks for no further privilege."""
        try:
            link.ask(f"{table.sql} LIMIT 0")
        except Exception as error:
            if _number(error) not in _DENIED:
                raise
            columns = link.ask(f"SHOW FULL COLUMNS FROM {full}")
            granted = [
                link.quote(column[0], self.mark) for column in columns if "select" in column[7]
            ]
            if not granted:
                raise
            table = table._replace(sql=f"SELECT {', '.join(granted)} FROM {full}", withheld=None)
        indexes = link.ask(f"SHOW KEYS FROM {full}")
        return table._replace(key=[index[4] for index in indexes if index[2] == "PRIMARY"])

    def travels(self, link: Link, sql: str, bound: Bound, described: Sequence[Any]) -> list[Travel]:
        travels = [_TRAVELS.get(column[1], Travel()) for column in described]
        if texts := [place for place, column in enumerate(described) if column[1] in _STRINGS]:
            names = [link.escaped(link.quote(described[place][0], self.mark)) for place in texts]
            listed = ", ".join(f"COLLATION(max({name}))" for name in names)
            (collations,) = link.rows(f"SELECT {listed} FROM ({sql} LIMIT 0) dali_rows", bound)
            for place, collation in zip(texts, collations, strict=True):
                # Within (a, b) IN (...), MariaDB does not convert a text to the column's encoding.
                if (charset := collation.partition("_")[0]) not in ("binary", "utf8mb4"):
                    converted = f"CONVERT({{}} USING {charset}) COLLATE {collation}"
                    travels[place] = Travel(KeyForm(bound=converted))
        return travels

    def key_value(self, value: Any) -> tuple[str, Any]:
        if not isinstance(value, datetime.timedelta):
            return "{}", value
        # Drivers write a negative one wrongly.
        minutes, rest = divmod(abs(value), datetime.timedelta(minutes=1))
        text = f"{minutes // 60}:{minutes % 60:02}:{rest.seconds:02}.{rest.microseconds:06}"
        return "CAST({} AS TIME(6))", f"-{text}" if value.days < 0 else text

    def among(self, columns: list[str], keys: list[list[str]]) -> str:
        listed = ", ".join(f"({', '.join(key)})" for key in keys)
        return f"({', '.join(columns)}) IN ({listed})"

    def in_order(self, sql: str) -> str:
        """MariaDB drops the ORDER BY of a subquery that has no LIMIT."""
        if (order := order_of(sql, self.lexer)) is None or order.is_cut:
            return sql
        return f"{sql[: order.end]} LIMIT {2**63 - 1}{sql[order.end :]}"

    def scans(self, link: Link, sql: str, bound: Bound) -> bool:
        with link.cursor(self.planned(f"EXPLAIN {sql}"), bound) as cursor:
            names = [column[0] for column in cursor.description]
            steps = [dict(zip(names, step, strict=True)) for step in cursor.fetchall()]
        whole = [step for step in steps if step.get("type") in _SCANS]
        return any(int(step["rows"] or 0) > _MOST_ROWS_OF_A_LOOKUP for step in whole)

    def planned(self, sql: str) -> str:
        """Only MariaDB reads this comment. It lets a join with no index use a hash table. At level
        4, joins that have an index would use one too."""
        return f"/*M! SET STATEMENT join_cache_level = 6, join_buffer_size = {2 << 20} FOR */ {sql}"


def _number(error: Exception) -> int:
    number = getattr(error, "errno", None) or next(iter(error.args), 0)
    return number if isinstance(number, int) else 0
