"""PostgreSQL, through psycopg. The server joins each column into one string of bytes."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from ....errors import DataError, MissingExtraError
from ....runtime.allowance import OverAllowance, bytes_left
from ...tabular import INTEGER, CellError, Cells
from .. import query as limits
from ..database import Database
from ..query import ROWS_AT_ONCE, Found, Query, no_table_error
from ..syntax import Params, is_one_word, numbered, one_query, quoted
from .postgres_codecs import ColumnCodec, TypeFacts, codec_for

try:
    import psycopg
    from psycopg.adapt import Dumper
except ImportError as error:
    raise MissingExtraError(
        f"PostgreSQL needs psycopg, which cannot be imported ({error}). "
        "Install the extra dali-adapt[sql]."
    ) from error

_DEFAULTS = {"connect_timeout": "10", "fallback_application_name": "dali_adapt"}
_SESSION = {
    "default_transaction_read_only": "on",
    "client_encoding": "UTF8",
    "jit": "off",  # compiling takes longer than a lookup
    "max_parallel_workers_per_gather": "0",  # so that all aggregates see rows in one order
    "DateStyle": "ISO",  # this and the next make a key's text exact
    "extra_float_digits": "3",
}
_PASSING_STATES = ("08", "57P", "53300", "40001")  # the last: a standby has cancelled the query
_LASTING_WORDS = re.compile(r"authentication failed|does not exist|no password|pg_hba\.conf")
_MOST_RESULT_COLUMNS = 1600
_MOST_COST_OF_A_LOOKUP = 100  # in the planner's units; one through an index costs about 8
_INT8, _INT8_ARRAY = 20, 1016

_TYPES = """
    SELECT t.oid::int8, t.typname, t.typcategory, e.typname, t.typsend::text, format_type(t.oid, -1)
    FROM pg_type t LEFT JOIN pg_type e ON e.oid = t.typelem WHERE t.oid = ANY($1::int8[]::oid[])"""
_PRIMARY_KEY = """
    SELECT a.attname FROM pg_constraint c, unnest(c.conkey) WITH ORDINALITY k(number, place),
      pg_attribute a
    WHERE c.conrelid = $1::regclass AND c.contype = 'p' AND a.attrelid = c.conrelid
      AND a.attnum = k.number ORDER BY k.place"""
_TABLES = """
    SELECT oid::regclass::text, relkind IN ('v', 'f') FROM pg_class
    WHERE relkind IN ('r', 'v', 'm', 'p', 'f') AND NOT relispartition
      AND has_table_privilege(oid, 'SELECT')
      AND relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema') ORDER BY 1"""


class _Integers:
    """An int8[] parameter, made with no object for each value."""

    def __init__(self, values: np.ndarray) -> None:
        entries = np.empty(len(values), [("length", ">i4"), ("value", ">i8")])
        entries["length"], entries["value"] = 8, values
        self.sent = np.array([1, 0, _INT8, len(values), 1], ">i4").tobytes() + entries.tobytes()


class _IntegersDumper(Dumper):
    format = psycopg.pq.Format.BINARY
    oid = _INT8_ARRAY

    def dump(self, obj: _Integers) -> bytes:
        return obj.sent


class PostgresDatabase(Database):
    def __init__(self, url: str, secrets: dict[str, str]) -> None:
        super().__init__()
        self.label = repr(url.partition("?")[0])
        self.url = url  # without its passwords
        self._secrets, self.address, self.query_class = secrets, (url, secrets), PostgresQuery

    def tables(self, connection: Any) -> list[tuple[str, bool]]:
        return list(connection.execute(_TABLES))

    def query(self, connection: Any, query: str, params: Params) -> Query:
        table, name = None, query.strip().rstrip(";")
        for how, text in (("quote_ident($1)", query), ("$1", name)) if len(query) < 200 else ():
            with contextlib.suppress(psycopg.ProgrammingError, psycopg.NotSupportedError):
                table = table or _one(connection, f"SELECT to_regclass({how})::text", [text])[0]
        if table is not None:
            return PostgresQuery(connection, table, f"SELECT * FROM {table}", [])
        if is_one_word(query):
            raise no_table_error(query, self.label, [t for t, _ in self.tables(connection)])
        return PostgresQuery(connection, None, *numbered(one_query(query), params))

    def _connect(self) -> Any:
        options: dict[str, Any] = {**_DEFAULTS, **psycopg.conninfo.conninfo_to_dict(self.url)}
        options.update(self._secrets, prepare_threshold=None, cursor_factory=psycopg.RawCursor)
        connection = psycopg.connect(autocommit=True, **options)
        try:
            connection.adapters.register_dumper(_Integers, _IntegersDumper)
            connection.server_cursor_factory = psycopg.RawServerCursor
            connection.execute("; ".join(f"SET {name} = '{to}'" for name, to in _SESSION.items()))
        except BaseException:
            connection.close()
            raise
        return connection

    def _was_dropped(self, error: Exception, connection: Any) -> bool:
        if not isinstance(error, psycopg.OperationalError) or _LASTING_WORDS.search(str(error)):
            return False
        return error.sqlstate is None or error.sqlstate.startswith(_PASSING_STATES)


class PostgresQuery(Query):
    def __init__(self, connection: Any, table: str | None, query: str, params: list[Any]) -> None:
        super().__init__()
        self.table, self._sql, self._params = table, query, params
        described = connection.execute(f"SELECT * FROM ({query}) r LIMIT 0", params)
        self.names = [column.name for column in described.description]
        oids = [column.type_code for column in described.description]
        facts = {oid: tuple(rest) for oid, *rest in connection.execute(_TYPES, [oids])}
        self._types = [facts[oid] for oid in oids]
        self._modifiers = list(map(described.pgresult.fmod, range(len(oids))))
        self._make_codecs()
        self._rows = f"({query}) r({', '.join(f'c{n}' for n in range(len(oids)))})"
        self._key_by_key = True

    def _make_codecs(self) -> None:
        self._codecs = [codec_for(self._facts(c), size) for c, size in enumerate(self._modifiers)]

    def _facts(self, column: int) -> TypeFacts:
        return TypeFacts(*self._types[column])

    def default_key(self, connection: Any) -> list[str]:
        return [name for (name,) in connection.execute(_PRIMARY_KEY, [self.table])]

    def find_kinds(self, connection: Any, columns: Sequence[int]) -> None:
        self.kinds = {column: self._codec(column).kind for column in columns}

    def _by_name(self, columns: Sequence[int] = ()) -> str:
        """The rows, for every query after the first: a table's columns may change places."""
        used = dict.fromkeys([*self.key, *self.kinds, *columns])
        listed = ", ".join(f"q.{quoted(self.names[column])} AS c{column}" for column in used)
        return f"(SELECT {listed} FROM ({self._sql}) q) r"

    def is_indexed(self, connection: Any) -> bool:
        """Also settles how keys are looked up: one by one would repeat a scan for each."""
        blank = [f"(SELECT NULL::{self._facts(column).written})" for column in self.key]
        condition = " AND ".join(f"r.c{c} = {v}" for c, v in zip(self.key, blank, strict=True))
        sql = f"EXPLAIN (FORMAT JSON) SELECT * FROM {self._by_name()} WHERE {condition}"
        cost = _one(connection, sql, self._params)[0][0]["Plan"]["Total Cost"]
        with connection.transaction():
            connection.execute("SET LOCAL enable_seqscan = off")
            plan = _one(connection, sql, self._params)[0][0]["Plan"]
        searched = [any(name.endswith("Cond") for name in scan) for scan in _table_scans(plan)]
        cheap = any(searched) and cost < _MOST_COST_OF_A_LOOKUP
        self._key_by_key = bool(searched) and (all(searched) or cheap)
        return self._key_by_key or not searched

    def scan(self, connection: Any, columns: Sequence[int]) -> Generator[list[Any]]:
        listed = ", ".join(f"r.c{c}{'' if self._is_integer(c) else '::text'}" for c in columns)
        order = ", ".join(f"r.c{column}" for column in self.key)
        with connection.transaction(), connection.cursor("dali_keys") as cursor:
            connection.execute("SET LOCAL cursor_tuple_fraction = 1")
            cursor.execute(
                f"SELECT {listed} FROM {self._by_name(columns)} ORDER BY {order}", self._params
            )
            while rows := cursor.fetchmany(ROWS_AT_ONCE):
                yield rows

    def by_keys(self, connection: Any, keys: list[np.ndarray], columns: Sequence[int]) -> Found:
        params, arrays, equal = list(self._params), [], []
        for number, (column, values) in enumerate(zip(self.key, keys, strict=True)):
            whole = self._is_integer(column)
            params.append(_Integers(values) if whole else values.tolist())
            arrays.append(f"${len(params)}::{'int8' if whole else 'text'}[]")
            cast = "" if whole else f"::{self._facts(column).written}"
            equal.append(f"r.c{column} = dali_keys.k{number}{cast}")
        names = ", ".join(f"k{number}" for number in range(len(keys)))
        wanted = f"unnest({', '.join(arrays)}) WITH ORDINALITY dali_keys({names}, dali_place)"
        matching = f"{self._by_name()} WHERE {' AND '.join(equal)}"
        if self._key_by_key:  # the LIMIT keeps the planner from scanning, and still shows a repeat
            matching = f"LATERAL (SELECT * FROM {matching} LIMIT 2) r"
        return self._allowed(connection, "dali_place - 1", columns, f"{wanted}, {matching}", params)

    def by_range(self, connection: Any, first: int, last: int, columns: Sequence[int]) -> Found:
        key = f"r.c{self.key[0]}"
        rows = f"{self._by_name()} WHERE {key} BETWEEN {first} AND {last}"
        return self._allowed(connection, key, columns, rows, self._params)

    def whole(self, connection: Any, columns: Sequence[int]) -> list[Cells | CellError]:
        self.find_kinds(connection, columns)
        # A running total, so that the server stops at the row that passes the limit.
        total = f"sum({self._size(columns)}) OVER (ROWS UNBOUNDED PRECEDING) AS total"
        past = f"(SELECT {total} FROM {self._rows}) r WHERE total > {limits.MOST_KEYLESS_BYTES}"
        if _one(connection, f"SELECT EXISTS (SELECT FROM {past})", self._params)[0]:
            raise self.too_large_error()
        order = "" if self.is_ordered else f"ORDER BY {self._canonical_order()}"
        ordered = f"(SELECT * FROM {self._rows} {order}) r"
        rows = f"(SELECT row_number() OVER () AS dali_place, * FROM {ordered}) r"
        try:
            return self._aggregated(connection, "dali_place", columns, rows, self._params).columns
        except psycopg.errors.ProgramLimitExceeded:
            raise self.too_large_error() from None

    def _canonical_order(self) -> str:
        return ", ".join(
            f"r.c{c}::text" if self._facts(c).name in ("json", "xml") or not codec else f"r.c{c}"
            for c, codec in enumerate(self._codecs)
        )

    def _size(self, columns: Sequence[int]) -> str:
        """About the bytes that a row is sent as."""
        sizes = [self._codec(column).size(f"r.c{column}") for column in columns]
        fixed = 8 + sum(size for size in sizes if isinstance(size, int))
        varying = [f"coalesce({size}, 0)" for size in sizes if isinstance(size, str)]
        return " + ".join([f"{fixed}::int8", *varying])

    def _allowed(
        self, connection: Any, id: str, columns: Sequence[int], rows: str, params: list[Any]
    ) -> Found:
        """The server holds back a result that passes the allowance. It joins each column once."""
        if not (varying := self._varying(columns)):
            return self._aggregated(connection, id, columns, rows, params)
        parts = [part for c in varying for part in self._codec(c).aggregates(f"r.c{c}")]
        size = " + ".join(f"coalesce(octet_length({part}), 0)::int8" for part in parts)
        rows = f"{rows} HAVING {size} <= {int(bytes_left())}"
        try:
            return self._aggregated(connection, id, columns, rows, params)
        except psycopg.errors.ProgramLimitExceeded:
            raise OverAllowance from None

    def _aggregated(
        self, connection: Any, id: str, columns: Sequence[int], rows: str, params: list[Any]
    ) -> Found:
        ids = f"string_agg(int8send({id}), '')"
        groups = [
            [f"{ids} FILTER (WHERE r.c{c} IS NULL)", *self._codec(c).aggregates(f"r.c{c}")]
            for c in columns
        ]
        listed = [ids, *(part for group in groups for part in group)]
        what, as_array = ", ".join(listed), len(listed) > _MOST_RESULT_COLUMNS
        row = _one(
            connection, f"SELECT {f'ARRAY[{what}]' if as_array else what} FROM {rows}", params
        )
        if row is None:
            raise OverAllowance
        parts = (part or b"" for part in (row[0] if as_array else row))
        found = Found(np.frombuffer(next(parts), ">i8").astype(np.int64), [])
        for column, group in zip(columns, groups, strict=True):
            null_ids, *sent = (next(parts) for _ in group)
            null = np.isin(found.ids, np.frombuffer(null_ids, ">i8"))
            try:
                found.columns.append(self._codec(column).cells(sent, null))
            except CellError as error:
                found.columns.append(error)
        return found

    def _is_integer(self, column: int) -> bool:
        codec = self._codecs[column]
        return codec is not None and codec.kind == INTEGER

    def _codec(self, column: int) -> ColumnCodec:
        if (codec := self._codecs[column]) is None:
            raise DataError(
                f"Column {self.names[column]!r} of {self.label} has the type "
                f"{self._facts(column).written}, for which torch has no tensor. Cast it to a "
                "number, an array of numbers or text in the query."
            )
        return codec


def _one(connection: Any, sql: str, params: list[Any]) -> Any:
    return connection.execute(sql, params, binary=True).fetchone()


def _table_scans(plan: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "Relation Name" in plan:
        yield plan
    for inner in plan.get("Plans", ()):
        yield from _table_scans(inner)
