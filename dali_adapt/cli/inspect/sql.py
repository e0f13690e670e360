"""A database's tables and columns, and how to load the largest table or a query."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...sources.sql.database import Database
from ...sources.sql.keyed import KeyedReader
from ...sources.sql.source import SQLSource
from ...sources.sql.syntax import is_name, name_parts, quoted
from ...sources.sql.url import address_of, database_at
from .recipe import Choice, Recipe, Survey, split_names, stacked_columns

_POSTGRES_ESTIMATE = "SELECT reltuples::int8 FROM pg_class WHERE oid = $1::regclass"
_POSTGRES_COLUMNS = """
    SELECT attname::text, format_type(atttypid, atttypmod), attnum = ANY(coalesce(c.conkey, '{}'))
    FROM pg_attribute LEFT JOIN pg_constraint c ON conrelid = attrelid AND contype = 'p'
    WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped
      AND has_column_privilege(attrelid, attnum, 'SELECT') ORDER BY attnum"""
_FLOAT = re.compile(r"(real|float\d*|double( precision)?|numeric|decimal)(\(.*\))?", re.I)
_INTEGER = re.compile(r"(tiny|small|medium|big)?int(eger|\d)?( unsigned)?", re.I)
_MOST_GUESSES = 5
_ROWS_WORTH_A_CACHE = 100_000


class _Table(NamedTuple):
    name: str
    rows: int | None  # None for a view, which would have to be run
    columns: list[tuple[str, str, bool]]  # name, declared type, and whether it is of the key


def survey_sql(data: str, choice: Choice, listing: bool) -> Survey:
    address = address_of(data)
    database = database_at(address)
    kind, read, advice = {
        "sqlite": ("SQLite database", _sqlite_tables, ""),
        "postgres": ("PostgreSQL database", _postgres_tables, "set PGPASSWORD"),
        "sqlalchemy": ("Database", _reflected_tables, "put it into the URL"),
    }[address[0]]
    survey = Survey(f"{kind} {database.label}", ["table", "rows", "column", "type", ""])
    try:
        tables = database.run(
            lambda link: list(read(link, database.tables(link))),
            "list the tables of",
            patient=False,
        )
        chosen = _chosen(database, tables, choice)
    finally:
        database.release()
    for table in chosen if choice.query else tables:
        count = "" if table.rows is None else f"{table.rows:,}"
        for place, (name, kind, in_key) in enumerate(table.columns):
            start = ("", "") if place else (table.name, count)
            survey.rows.append([*start, name, kind, "key" if in_key else ""])
    options = {}
    if choice.key:
        options["key"] = tuple(choice.key) if len(choice.key) > 1 else choice.key[0]
    shown = getattr(database, "url", None)
    for table in chosen:
        fields = split_names(choice.fields, {name for name, _, _ in table.columns})
        fields = fields or stacked_columns({n: _kind(kind) for n, kind, _ in table.columns})
        recipe = Recipe(SQLSource, (data, table.name), fields, options, shown)
        if survey.settle(recipe, given=bool(choice.fields or choice.key)) and survey.recipe:
            survey.slow += _slow(survey.recipe.source)
            break
    if database.hides_secrets:
        survey.remarks.append(f"The code holds no password. If one is needed, {advice}.")
    return survey


def _chosen(database: Database, tables: list[_Table], choice: Choice) -> list[_Table]:
    if choice.query is None:
        wanted = {name for listed in choice.fields for name in listed.split(",")}
        fitting = [t for t in tables if wanted <= {name for name, _, _ in t.columns}]
        ranked = sorted(fitting or tables, key=lambda t: -(t.rows or 0) * len(t.columns))
        return [table for table in ranked if table.columns][:_MOST_GUESSES]
    query = choice.query
    if named := [table for table in tables if table.name == query and table.columns]:
        return named
    result = database.run(
        lambda link: database.query(link, query, None), "run the query on", patient=False
    )
    return [_Table(query, None, [(name, "", False) for name in result.names])]


def _sqlite_tables(connection: Any, tables: list[tuple[str, bool]]) -> Iterator[_Table]:
    for name, is_view in tables:
        if name.startswith("sqlite_"):
            continue
        try:
            columns = connection.execute("SELECT name, type, pk FROM pragma_table_info(?)", [name])
            listed = [(column, kind, bool(place)) for column, kind, place in columns]
            counting = f"SELECT count(*) FROM {quoted(name)}"
            rows = None if is_view else connection.execute(counting).fetchone()[0]
            yield _Table(name, rows, listed)
        except connection.OperationalError as error:
            if "no such" not in str(error):  # a view of nothing, or a module that is absent
                raise


def _postgres_tables(connection: Any, tables: list[tuple[str, bool]]) -> Iterator[_Table]:
    for name, is_view in tables:
        (estimate,) = connection.execute(_POSTGRES_ESTIMATE, [name]).fetchone()
        if not is_view and estimate < _ROWS_WORTH_A_CACHE:  # the name has come back quoted
            (estimate,) = connection.execute(f"SELECT count(*) FROM {name}").fetchone()
        columns = connection.execute(_POSTGRES_COLUMNS, [name]).fetchall()
        yield _Table(name, None if is_view else estimate, columns)


def _reflected_tables(link: Any, tables: list[tuple[str, bool]]) -> Iterator[_Table]:
    for name, is_view in tables:
        written = quoted(name) if name_parts(name) != [name] or not is_name(name) else name
        rows = None if is_view else link.count_rows(name)
        yield _Table(written, rows, link.columns(name))


def _kind(declared: str) -> str:
    if _FLOAT.fullmatch(declared):
        return "float"
    return "integer" if _INTEGER.fullmatch(declared) else ""


def _slow(source: Any) -> Iterator[str]:
    if not isinstance(source._reader(), KeyedReader):
        yield (
            "With no key, the whole result is read at the start and kept in memory. Cure: name a "
            "unique column with key=."
        )
    elif len(source) >= _ROWS_WORTH_A_CACHE:
        yield (
            'Each epoch fetches every row from the database again. Cure: cache="host" or "disk", '
            "if the data does not change."
        )
