"""Standard SQL, for a database of which nothing more is known."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...params import plain_params
from ...query import Table
from ...syntax import STANDARD, Params, is_name, name_parts
from ..link import Bound, Link

INFINITE = 2**63 - 1  # stands for an infinite time
_SCHEMAS = "SELECT table_schema FROM information_schema.tables WHERE table_name = ?"
_PRIMARY_KEY = """
    SELECT k.column_name FROM information_schema.table_constraints c
    JOIN information_schema.key_column_usage k ON k.constraint_name = c.constraint_name
     AND k.table_schema = c.table_schema AND k.table_name = c.table_name
    WHERE c.constraint_type = 'PRIMARY KEY' AND c.table_schema = ? AND c.table_name = ?
    ORDER BY k.ordinal_position"""


class KeyForm(NamedTuple):
    """How a column of the key travels. In each template, {} is the column or the placeholder."""

    selected: str = "{}"
    compared: str = "{}"
    bound: str = "{}"


class Travel(NamedTuple):
    """How a column of some type gets through the driver unharmed."""

    key: KeyForm = KeyForm()
    # A condition on a value that the driver would change, and the form for a key that has one.
    # Other keys stay the driver's own objects, on which saved states depend.
    lossy: tuple[str, KeyForm] | None = None
    microseconds: str | None = None  # selects a time as an integer, or as INFINITE
    is_stored_text: bool = False  # whether ``key`` selects and binds the bytes of a text
    is_float32: bool = False  # whether ``key`` selects all digits of one, as a float64
    may_pass_int64: bool = False
    sorted_by: str = "{}"


class Dialect:
    name = "standard"
    mark = '"'
    lexer = STANDARD
    most_bound = 250  # within every database's limits on parameters and on nesting
    element: str | None = None  # gives a row for each number in an array

    def is_behind(self, link: Link) -> bool:
        return False

    @contextlib.contextmanager
    def reading(self, link: Link) -> Iterator[None]:
        """Around the statements of one read. The session is left as it was found."""
        try:
            yield
        finally:
            link.rollback()

    def may_pass(self, error: Exception) -> bool:
        """Whether a new connection may succeed after this error."""
        names = {kind.__name__ for kind in type(error).__mro__}
        return bool(names & {"OperationalError", "InterfaceError", "ConnectionError"})

    def table(self, link: Link, query: str, database: str) -> Table | None:
        """None for a SELECT."""
        if not is_name(query, self.lexer):
            return None
        parts = name_parts(query)
        full = ".".join(link.quote(part, self.mark) for part in parts)
        return self._table(
            link, Table(".".join(parts), f"SELECT * FROM {full}", [], (), parts), full
        )

    def _table(self, link: Link, table: Table, full: str) -> Table:
        """With its key."""
        *schemas, name = table.parts
        try:
            schemas = schemas[-1:] or [schema for (schema,) in link.ask(_SCHEMAS, name)]
            # Among namesakes, no standard tells which one a SELECT reads.
            key = link.ask(_PRIMARY_KEY, schemas[0], name) if len(schemas) == 1 else []
        except Exception:  # a database with no information_schema
            link.rollback()
            return table
        return table._replace(key=[column for (column,) in key])

    def kept_params(self, params: Params) -> Any:
        """As plain data, which a pickle holds."""
        return plain_params(params)

    def bound_params(self, kept: Params) -> Any:
        return kept

    def check(self, link: Link, sql: str, bound: Bound) -> None:
        """Refuse a query that the database would misread."""

    def travels(self, link: Link, sql: str, bound: Bound, described: Sequence[Any]) -> list[Travel]:
        """For each column of the query. ``described`` is its cursor's description."""
        return [Travel()] * len(described)

    def key_value(self, value: Any) -> tuple[str, Any]:
        """A template for its placeholder, and what to bind."""
        return "{}", value

    def among(self, columns: list[str], keys: list[list[str]]) -> str:
        """The condition that the columns hold one of the keys."""
        if len(columns) == 1:
            return f"{columns[0]} IN ({', '.join(value for (value,) in keys)})"
        return " OR ".join(
            " AND ".join(f"{column} = {value}" for column, value in zip(columns, key, strict=True))
            for key in keys
        )

    def in_order(self, sql: str) -> str:
        """A query that keeps its ORDER BY as a subquery."""
        return sql

    def scans(self, link: Link, sql: str, bound: Bound) -> bool:
        """Whether this lookup of one key is known to read a whole table."""
        return False

    def planned(self, sql: str) -> str:
        """A statement of ours, with any advice to the planner."""
        return sql


def among_values(columns: list[str], keys: list[list[str]]) -> str:
    """The database can join them, where it would try a chain of ORs on each row."""
    values = ", ".join(f"({', '.join(key)})" for key in keys)
    return f"({', '.join(columns)}) IN (SELECT * FROM (VALUES {values}) dali_keys)"
