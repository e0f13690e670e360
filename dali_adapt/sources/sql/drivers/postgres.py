"""PostgreSQL, through psycopg. The server joins each column into one string of bytes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from ....errors import DataError, MissingExtraError
from ....runtime.allowance import OverAllowance, bytes_left
from ...tabular import INTEGER, CellError, Cells
from .. import query as limits
from ..database import Database, Value
from ..decimals import are_ids, decimal_survey
from ..params import plain_params
from ..query import ROWS_AT_ONCE, Found, Query, Table
from ..syntax import Params, has_named_placeholders, numbered, one_query, quoted
from ..texts import decoded, stored_key
from .postgres_catalog import (
    AS_STORED,
    FROM_STORED,
    MOST_COST_OF_A_LOOKUP,
    TABLES,
    find_table,
    may_pass,
)
from .postgres_codecs import DIGITS, ColumnCodec, TypeFacts, codec_for, digits_codec, ids_codec

try:
    import psycopg
    from psycopg.adapt import Dumper
except ImportError as error:
    raise MissingExtraError(
        f"PostgreSQL needs psycopg, which cannot be imported ({error}). "
        "Install the extra dali-adapt[sql]."
    ) from error

_DEFAULTS = {"connect_timeout": "10"}
_SETTINGS = {
    "jit": "off",  # compiling takes longer than a lookup
    "max_parallel_workers_per_gather": "0",  # so that all aggregates see rows in one order
    "DateStyle": "ISO",  # this and the next make a key's text exact
    "extra_float_digits": "3",
}
_SET_SESSION = "SELECT " + ", ".join(
    f"set_config('{name}', '{to}', false)"
    for name, to in {**_SETTINGS, "default_transaction_read_only": "on"}.items()
)
# Not among libpq's options, since a pooler would leave the name to the session's next client.
_SET_SESSION += """, set_config('application_name',
    coalesce(nullif(current_setting('application_name'), ''), 'dali_adapt'), false)"""
_BEGIN = "BEGIN READ ONLY" + "".join(f"; SET LOCAL {n} = '{to}'" for n, to in _SETTINGS.items())
_SECRETS = (
    "password",
    "sslpassword",
    "oauth_client_secret",
    "scram_client_key",
    "scram_server_key",
)
_TOO_LARGE = "invalid memory alloc request size"
_MOST_RESULT_COLUMNS = 1600
_INT8, _INT8_ARRAY = 20, 1016

_TYPES = """
    SELECT t.oid::int8, t.typname, t.typcategory, e.typname, t.typsend::text, format_type(t.oid, -1)
    FROM pg_type t LEFT JOIN pg_type e ON e.oid = t.typelem WHERE t.oid = ANY($1::int8[]::oid[])"""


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


class _Connection(psycopg.Connection[Any]):
    is_pooled = False


def libpq_arguments(text: str = "", **options: Any) -> tuple[str, dict[str, str]] | None:
    """A libpq string that is safe to show, and its secrets. None if libpq does not take them."""
    try:
        parsed = psycopg.conninfo.conninfo_to_dict(psycopg.conninfo.make_conninfo(text, **options))
    except psycopg.ProgrammingError:  # its message may quote a password
        return None
    secrets = {name: str(parsed.pop(name)) for name in _SECRETS if name in parsed}
    return psycopg.conninfo.make_conninfo("", **parsed), secrets


class PostgresDatabase(Database):
    def __init__(self, url: str, secrets: dict[str, str]) -> None:
        super().__init__()
        self.label = repr(url.partition("?")[0])
        self.url, self.hides_secrets = url, bool(secrets)
        self._secrets, self.address, self.query_class = secrets, (url, secrets), PostgresQuery

    def tables(self, connection: Any) -> list[tuple[str, bool]]:
        return list(connection.execute(TABLES))

    def query(self, connection: Any, query: str, params: Params) -> Query:
        def ask(sql: str, *values: Any) -> list[Any]:
            return list(connection.execute(*numbered(sql.replace("?", "%s"), values)))

        if table := find_table(ask, query, self.label):
            return PostgresQuery(connection, table, table.sql, [])
        query, params = one_query(query), plain_params(params)
        if has_named_placeholders(query, params):
            from .alchemy import in_style

            query, params = in_style(query, params, "postgresql.psycopg2")
        return PostgresQuery(connection, None, *numbered(query, params))

    def _connect(self) -> Any:
        options: dict[str, Any] = {**_DEFAULTS, **psycopg.conninfo.conninfo_to_dict(self.url)}
        options.update(self._secrets, client_encoding="UTF8", cursor_factory=psycopg.RawCursor)
        connection = _Connection.connect(autocommit=True, prepare_threshold=None, **options)
        try:
            connection.adapters.register_dumper(_Integers, _IntegersDumper)
            connection.server_cursor_factory = psycopg.RawServerCursor
            # A pooler gives its clients process ids of its own making.
            own = f"{_SET_SESSION} WHERE pg_backend_pid() = {connection.info.backend_pid}"
            connection.is_pooled = connection.execute(own).fetchone() is None
        except BaseException:
            connection.close()
            raise
        return connection

    def _perform(self, work: Callable[[Any], Value], connection: Any) -> Value:
        if not connection.is_pooled:
            return work(connection)
        connection.execute(_BEGIN)  # the session is others' too, so settings end with this
        try:
            return work(connection)
        finally:
            with contextlib.suppress(psycopg.Error):
                connection.rollback()

    def _was_dropped(self, error: Exception, connection: Any) -> bool:
        return isinstance(error, psycopg.OperationalError) and may_pass(error.sqlstate, str(error))


class PostgresQuery(Query):
    _ids: Sequence[int] = ()  # the numeric columns that are int64
    _is_unchecked = False  # whether text may be in any encoding
    _not_pickled = ("_codecs", "_primary_key")

    def __init__(self, connection: Any, table: Table | None, query: str, params: list[Any]) -> None:
        super().__init__()
        self.table, self._sql, self._params = table.name if table else None, query, params
        self._primary_key, self.withheld = (table.key, table.withheld) if table else ([], ())
        self._is_unchecked = connection.info.parameter_status("server_encoding") == "SQL_ASCII"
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
        self._codecs = [
            ids_codec(self._facts(column))
            if column in self._ids
            else codec_for(self._facts(column), modifier, self._is_unchecked)
            for column, modifier in enumerate(self._modifiers)
        ]

    def _facts(self, column: int) -> TypeFacts:
        return TypeFacts(*self._types[column])

    def default_key(self, connection: Any) -> list[str]:
        return self._primary_key

    def find_kinds(self, connection: Any, columns: Sequence[int]) -> None:
        self._find_ids(connection, columns)
        self.kinds = {column: self._codec(column).kind for column in columns}

    def _find_ids(self, connection: Any, columns: Sequence[int]) -> None:
        surveys = {}
        for column in columns:
            facts, modifier = self._facts(column), self._modifiers[column]
            if 0 < modifier < 16 << 16 and not (modifier - 4) & (1 << 10):
                continue  # a numeric of at most 15 digits, with a scale that is not negative
            if facts.name == "numeric":
                surveys[column] = decimal_survey(f"r.c{column}")
            elif facts.category == "A" and facts.element == "numeric":
                surveys[column] = f"max((SELECT {decimal_survey('v')} FROM unnest(r.c{column}) v))"
        if surveys:
            sql = f"SELECT {', '.join(surveys.values())} FROM {self._rows}"
            found = zip(surveys, _one(connection, sql, self._params), strict=True)
            self._ids = [c for c, surveyed in found if are_ids(surveyed, self.column_label(c))]
            self._make_codecs()

    def _by_name(self, columns: Sequence[int] = (), sql: str | None = None) -> str:
        """The rows, for every query after the first: a table's columns may change places."""
        used = dict.fromkeys([*self.key, *self.kinds, *columns])
        listed = ", ".join(f"q.{quoted(self.names[column])} AS c{column}" for column in used)
        return f"(SELECT {listed} FROM ({sql or self._sql}) q) r"

    def is_indexed(self, connection: Any, keys: list[np.ndarray]) -> bool:
        """Also settles how keys are looked up: one by one would repeat a scan for each."""
        blank = [f"(SELECT NULL::{self._facts(column).written})" for column in self.key]
        condition = " AND ".join(f"r.c{c} = {v}" for c, v in zip(self.key, blank, strict=True))
        sql = f"EXPLAIN (FORMAT JSON) SELECT * FROM {self._by_name()} WHERE {condition}"
        cost = _one(connection, sql, self._params)[0][0]["Plan"]["Total Cost"]
        with connection.transaction(force_rollback=True):
            connection.execute("SET LOCAL enable_seqscan = off")
            plan = _one(connection, sql, self._params)[0][0]["Plan"]
        searched = [any(name.endswith("Cond") for name in scan) for scan in _table_scans(plan)]
        cheap = any(searched) and cost < MOST_COST_OF_A_LOOKUP
        self._key_by_key = bool(searched) and (all(searched) or cheap)
        return self._key_by_key or not searched

    def scan(self, connection: Any, columns: Sequence[int], by_key: bool) -> Generator[list[Any]]:
        forms = ["{}" if self._is_integer(column) else "{}::text" for column in columns]
        if self._is_unchecked:
            forms = [form if form == "{}" else AS_STORED for form in forms]
        if len(columns) > len(self.key) and self._facts(columns[-1]).name == "numeric":
            forms[-1] = DIGITS
        listed = ", ".join(form.format(f"r.c{c}") for c, form in zip(columns, forms, strict=True))
        source = self._by_name(columns, None if by_key else self._ties_by_key())
        order = f"ORDER BY {', '.join(f'r.c{column}' for column in self.key)}" if by_key else ""
        with connection.transaction(), connection.cursor("dali_keys") as cursor:
            connection.execute("SET LOCAL cursor_tuple_fraction = 1")
            cursor.execute(f"SELECT {listed} FROM {source} {order}", self._params)
            while rows := cursor.fetchmany(ROWS_AT_ONCE):
                if AS_STORED in forms:
                    rows = [[decoded(v) if type(v) is bytes else v for v in row] for row in rows]
                yield rows

    def by_keys(self, connection: Any, keys: list[np.ndarray], columns: Sequence[int]) -> Found:
        params, arrays, equal = list(self._params), [], []
        for number, (column, values) in enumerate(zip(self.key, keys, strict=True)):
            key, written = f"dali_keys.k{number}", self._facts(column).written
            if self._is_integer(column):
                params.append(_Integers(values))
                arrays.append(f"${len(params)}::int8[]")
            elif self._is_unchecked:
                params.append(list(map(stored_key, values.tolist())))
                arrays.append(f"${len(params)}::bytea[]")
                key = f"{FROM_STORED.format(key)}::{written}"
            else:
                params.append(values.tolist())
                arrays.append(f"${len(params)}::text[]")
                key = f"{key}::{written}"
            equal.append(f"r.c{column} = {key}")
        names = ", ".join(f"k{number}" for number in range(len(keys)))
        wanted = f"unnest({', '.join(arrays)}) WITH ORDINALITY dali_keys({names}, dali_place)"
        matching = f"{self._by_name()} WHERE {' AND '.join(equal)}"
        if self._key_by_key:  # the LIMIT keeps the planner from scanning, and still shows a repeat
            matching = f"LATERAL (SELECT * FROM {matching} LIMIT 2) r"
        return self._allowed(connection, "dali_place - 1", columns, f"{wanted}, {matching}", params)

    def by_range(self, connection: Any, first: int, last: int, columns: Sequence[int]) -> Found:
        key = f"r.c{self.key[0]}"
        rows = f"{self._by_name()} WHERE {key} BETWEEN {first} AND {last}"
        return self._allowed(connection, f"{key}::int8", columns, rows, self._params)

    def whole(
        self, connection: Any, columns: Sequence[int], series: Sequence[int]
    ) -> list[Cells | CellError]:
        self.find_kinds(connection, columns)
        codecs = [(column, self._codec(column)) for column in columns] + [
            (c, digits_codec() if self._facts(c).name == "numeric" else self._codec(c))
            for c in series
        ]
        # A running total, so that the server stops at the row that passes the limit.
        size = self._size(list(dict.fromkeys([*columns, *series])))
        total = f"sum({size}) OVER (ROWS UNBOUNDED PRECEDING) AS total"
        past = f"(SELECT {total} FROM {self._rows}) r WHERE total > {limits.MOST_KEYLESS_BYTES}"
        if _one(connection, f"SELECT EXISTS (SELECT FROM {past})", self._params)[0]:
            raise self.too_large_error()
        order = "" if self.order else f"ORDER BY {self._canonical_order()}"
        ordered = f"(SELECT * FROM {self._rows} {order}) r"
        rows = f"(SELECT row_number() OVER () AS dali_place, * FROM {ordered}) r"
        try:
            return self._aggregated(connection, "dali_place", codecs, rows, self._params).columns
        except OverAllowance:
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
        if varying := self._varying(columns):
            parts = [part for c in varying for part in self._codec(c).aggregates(f"r.c{c}")]
            size = " + ".join(f"coalesce(octet_length({part}), 0)::int8" for part in parts)
            rows = f"{rows} HAVING {size} <= {int(bytes_left())}"
        return self._aggregated(
            connection, id, [(c, self._codec(c)) for c in columns], rows, params
        )

    def _aggregated(
        self,
        connection: Any,
        id: str,
        codecs: list[tuple[int, ColumnCodec]],
        rows: str,
        params: list[Any],
    ) -> Found:
        ids = f"string_agg(int8send({id}), '')"
        groups = [
            [f"{ids} FILTER (WHERE r.c{c} IS NULL)", *codec.aggregates(f"r.c{c}")]
            for c, codec in codecs
        ]
        listed = [ids, *(part for group in groups for part in group)]
        what, as_array = ", ".join(listed), len(listed) > _MOST_RESULT_COLUMNS
        sql = f"SELECT {f'ARRAY[{what}]' if as_array else what} FROM {rows}"
        try:
            row = _one(connection, sql, params)
        except (psycopg.errors.ProgramLimitExceeded, psycopg.errors.InternalError_) as error:
            if isinstance(error, psycopg.InternalError) and _TOO_LARGE not in str(error):
                raise
            row = None  # a string, and a row, hold at most 1 GB
        if row is None:
            raise OverAllowance
        parts = (part or b"" for part in (row[0] if as_array else row))
        found = Found(np.frombuffer(next(parts), ">i8").astype(np.int64), [])
        for (_, codec), group in zip(codecs, groups, strict=True):
            null_ids, *sent = (next(parts) for _ in group)
            null = np.isin(found.ids, np.frombuffer(null_ids, ">i8"))
            try:
                found.columns.append(codec.cells(sent, null))
            except CellError as error:
                found.columns.append(error)
        return found

    def _is_integer(self, column: int) -> bool:
        codec = self._codecs[column]
        return codec is not None and codec.kind == INTEGER and column not in self._ids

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
