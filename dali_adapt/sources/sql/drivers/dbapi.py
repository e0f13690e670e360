"""Any database, through the DB-API and plain SQL. Each value is a Python object on its way."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ....errors import DataError
from ....runtime.allowance import OverAllowance, bytes_left
from ....runtime.process import Owner
from ...tabular import CellError, Cells
from .. import query as limits
from ..database import Database
from ..query import ROWS_AT_ONCE, Found, Query
from ..syntax import Params, is_one_word, one_query, quoted
from .dbapi_values import cells_of, kind_of

_ROWS_SAMPLED_FOR_TYPES = 1000
_MOST_BOUND_KEYS = 250  # within every database's limits on parameters and on nesting
_NUMBER_BYTES = 8
_ROWS_BETWEEN_COUNTS = 16  # of bytes: the next row may be far larger than all before it
_POSTGRES_DRIVERS = {"psycopg", "psycopg2", "pg8000"}
_PRIMARY_KEY_IN_SQLITE = "SELECT name FROM pragma_table_info({table}) WHERE pk ORDER BY pk"
_PRIMARY_KEY = """
       SELECT k.column_name FROM information_schema.table_constraints c
       JOIN information_schema.key_column_usage k ON k.constraint_name = c.constraint_name
        AND k.table_schema = c.table_schema AND k.table_name = c.table_name
       WHERE c.constraint_type = 'PRIMARY KEY' AND c.table_name = {table}
       ORDER BY k.ordinal_position"""


class CallableDatabase(Database):
    is_in_process = True  # it may be

    def __init__(self, make: Callable[[], Any]) -> None:
        super().__init__()
        self._make, self.address, self.query_class = make, (make,), CursorQuery
        named = getattr(make, "func", make)  # a partial's repr would show its arguments
        self.label = f"the database from {getattr(named, '__name__', type(named).__name__)}()"
        self._lends_one: bool | None = None
        self._owner = Owner()

    def query(self, connection: Any, query: str, params: Params) -> Query:
        return CursorQuery.of(connection, query, params)

    def _connect(self) -> Any:
        connection = self._make()
        if not hasattr(connection, "cursor"):
            raise DataError(
                f"The function given as database returned a {type(connection).__name__}, which is "
                "not a DB-API connection."
            )
        if self._lends_one is None:
            other = self._make()
            self._lends_one = other is connection
            if not self._lends_one:
                other.close()
        if self._lends_one and not self._owner.is_here:
            raise DataError(
                "The function given as database returns the same connection each time, and that "
                "cannot cross into another process. Have it open a new one."
            )
        return _Borrowed(connection) if self._lends_one else connection

    def _gate(self) -> contextlib.AbstractContextManager[Any]:
        stack = contextlib.ExitStack()
        stack.enter_context(super()._gate())
        if self._lends_one:
            stack.enter_context(_one_at_a_time)
        return stack

    def _borrower(self) -> Hashable:
        return threading.current_thread()  # many drivers insist

    def _was_dropped(self, error: Exception, connection: Any) -> bool:
        names = {kind.__name__ for kind in type(error).__mro__}
        return bool(names & {"OperationalError", "InterfaceError", "ConnectionError"})


_one_at_a_time = threading.Lock()


class _Borrowed:
    """The user's own connection, which we neither close nor roll back."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection


def _unwrapped(connection: Any) -> Any:
    return connection.connection if isinstance(connection, _Borrowed) else connection


def _packages(connection: Any) -> list[str]:
    return [kind.__module__.split(".")[0] for kind in type(_unwrapped(connection)).__mro__]


class Bound:
    """A query's parameters, with ours added after them in the driver's style."""

    def __init__(self, params: Params, style: str) -> None:
        by_name = isinstance(params, Mapping) or (params is None and style == "named")
        self.values: Any = dict(params or {}) if by_name else list(params or ())
        self._style = style

    def add(self, value: Any) -> str:
        percent, number = self._style in ("format", "pyformat"), len(self.values) + 1
        if isinstance(self.values, dict):
            self.values[name := f"dali_{number}"] = value
            return f"%({name})s" if percent else f"{':' if self._style == 'named' else '$'}{name}"
        self.values.append(value)
        return (
            "%s"
            if percent
            else {"qmark": "?", "sqlite": f"?{number}"}.get(self._style, f":{number}")
        )


class Room:
    """What is left of the allowance, over the queries of one lookup."""

    def __init__(self) -> None:
        self.left = bytes_left()

    def take(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise OverAllowance


class CursorQuery(Query):
    def __init__(self, query: str, params: Params, style: str, mark: str = '"') -> None:
        super().__init__()
        self._doubles_percent = style in ("format", "pyformat")
        self._sql = query.replace("%", "%%") if self._doubles_percent and params is None else query
        self._params = params
        self._style = style
        self._mark = mark

    @classmethod
    def of(cls, connection: Any, query: str, params: Params) -> CursorQuery:
        packages = _packages(connection)
        styles = [getattr(sys.modules.get(package), "paramstyle", None) for package in packages]
        mark = "`" if any("mysql" in p.lower() or p == "mariadb" for p in packages) else '"'
        table = query.strip().rstrip(";") if is_one_word(query) else None
        if table is not None:
            query = "SELECT * FROM " + ".".join(
                quoted(part.strip(mark), mark) for part in table.split(".")
            )
        result = cls(one_query(query), params, next(filter(None, styles), "qmark"), mark)
        result.table = table
        result.describe(connection)
        some = result._rows(connection, result._select("*", "LIMIT 1"), result._bound())
        if some and isinstance(some[0], Mapping):
            raise TypeError(
                "The connection gives rows as dicts. Have the function leave them tuples."
            )
        return result

    def describe(self, connection: Any) -> None:
        with self._cursor(connection, self._select("*", "WHERE 1 = 0"), self._bound()) as cursor:
            self.names = [column[0] for column in cursor.description]

    def default_key(self, connection: Any) -> list[str]:
        # No trial and error: a failed statement would abort a transaction of the user's.
        in_sqlite = any("sqlite" in package for package in _packages(connection))
        sql, bound = _PRIMARY_KEY_IN_SQLITE if in_sqlite else _PRIMARY_KEY, Bound(None, self._style)
        with contextlib.suppress(Exception):  # a database with no information_schema
            rows = self._rows(connection, sql.format(table=bound.add(self.table)), bound)
            return list(dict.fromkeys(name for (name,) in rows if name in self.names))
        return []

    def find_kinds(self, connection: Any, columns: Sequence[int]) -> None:
        limit = f"LIMIT {_ROWS_SAMPLED_FOR_TYPES}"
        rows = self._rows(connection, self._select(self._listed(columns), limit), self._bound())
        for place, column in enumerate(columns):
            values = [row[place] for row in rows]
            if len(rows) == _ROWS_SAMPLED_FOR_TYPES and all(value is None for value in values):
                name = self._column(column)
                sql = self._select(name, f"WHERE {name} IS NOT NULL {limit}")
                values = [value for (value,) in self._rows(connection, sql, self._bound())]
            self._set_kind(column, values)

    def scan(self, connection: Any, columns: Sequence[int]) -> Generator[list[Any]]:
        sql = self._select(self._listed(columns), f"ORDER BY {self._listed(self.key)}")
        with self._cursor(connection, sql, self._bound()) as cursor:
            while rows := cursor.fetchmany(ROWS_AT_ONCE):
                yield rows

    def by_keys(self, connection: Any, keys: list[np.ndarray], columns: Sequence[int]) -> Found:
        rows, room = [], Room()
        for condition, bound in self._conditions(keys):
            rows += self._matching(connection, columns, f"WHERE {condition}", bound, room)
        places = places_of(keys)
        return self._found(
            [places.get(tuple(row[len(columns) :]), -1) for row in rows], rows, columns
        )

    def by_range(self, connection: Any, first: int, last: int, columns: Sequence[int]) -> Found:
        condition = f"WHERE {self._listed(self.key)} BETWEEN {first} AND {last}"
        rows = self._matching(connection, columns, condition, self._bound(), Room())
        rows = [row for row in rows if row[-1] == int(row[-1])]
        return self._found([row[-1] for row in rows], rows, columns)

    def whole(self, connection: Any, columns: Sequence[int]) -> list[Cells | CellError]:
        sql = self._sql
        if not self.is_ordered:
            sql = self._select("*", f"ORDER BY {self._listed(range(len(self.names)))}")
        kept: list[list[Any]] = [[] for _ in columns]
        size = 0
        with self._cursor(connection, sql, self._bound()) as cursor:
            while rows := cursor.fetchmany(_ROWS_BETWEEN_COUNTS):
                for column, values in zip(columns, kept, strict=True):
                    values += (some := [row[column] for row in rows])
                    size += sum(map(_value_bytes, some))
                if size > limits.MOST_KEYLESS_BYTES:
                    raise self.too_large_error()
        for column, values in zip(columns, kept, strict=True):
            self._set_kind(column, values)
        return [cells_of(values, self.kinds[c]) for c, values in zip(columns, kept, strict=True)]

    def _conditions(self, keys: list[np.ndarray]) -> Iterator[tuple[str, Bound]]:
        """Each is for some of the keys."""
        wanted = list(zip(*(part.tolist() for part in keys), strict=True))
        literal = len(keys) == 1 and keys[0].dtype.kind == "i"
        step = len(wanted) if literal else _MOST_BOUND_KEYS // len(keys)
        names = list(map(self._column, self.key))
        for start in range(0, len(wanted), step):
            bound, some = self._bound(), wanted[start : start + step]
            if len(keys) == 1:
                listed = ", ".join(str(value) if literal else bound.add(value) for (value,) in some)
                condition = f"{names[0]} IN ({listed})"
            else:
                condition = " OR ".join(
                    " AND ".join(f"{n} = {bound.add(v)}" for n, v in zip(names, key, strict=True))
                    for key in some
                )
            yield condition, bound

    def _matching(
        self, connection: Any, columns: Sequence[int], where: str, bound: Bound, room: Room
    ) -> list[Any]:
        """Rows of these columns, and then of the key."""
        listed = self._listed([*columns, *self.key])
        sql = self._select(listed, where)
        if not (varying := self._varying(columns)):
            return self._rows(connection, sql, bound)
        if may_hold_back := _POSTGRES_DRIVERS.intersection(_packages(connection)):
            # They take in a whole result at once, so the server has to hold back a large one.
            size = " + ".join(
                f"coalesce(octet_length({self._column(c)}::text), 0)" for c in varying
            )
            sized = self._select(f"r.*, sum(0::int8 + {size}) OVER () AS dali_size", where)
            sql = f"SELECT {listed} FROM ({sized}) r WHERE dali_size <= {int(room.left)}"
        places = [place for place, column in enumerate(columns) if self.kinds[column].varies]
        rows: list[Any] = []
        with self._cursor(connection, sql, bound) as cursor:
            while some := cursor.fetchmany(_ROWS_BETWEEN_COUNTS):
                room.take(sum([_value_bytes(row[place]) for row in some for place in places]))
                rows += some
        if may_hold_back and not rows:  # or they are gone, which a read with no allowance reports
            raise OverAllowance
        return rows

    def _set_kind(self, column: int, values: Sequence[Any]) -> None:
        try:
            self.kinds[column] = kind_of(values)
        except CellError as error:
            raise error.located(f"column {self.names[column]!r} of {self.label}", str) from None

    def _found(self, ids: list[int], rows: Sequence[Any], columns: Sequence[int]) -> Found:
        by_column = list(zip(*rows, strict=True)) or [()] * len(columns)
        cells = [
            cells_of(values, self.kinds[c]) for c, values in zip(columns, by_column, strict=False)
        ]
        return Found(np.array(ids, np.int64), cells)

    def _bound(self) -> Bound:
        return Bound(self._params, self._style)

    def _select(self, what: str, rest: str) -> str:
        return f"SELECT {what} FROM ({self._sql}) r {rest}"

    def _column(self, column: int) -> str:
        name = quoted(self.names[column], self._mark)
        return f"r.{name.replace('%', '%%') if self._doubles_percent else name}"

    def _listed(self, columns: Sequence[int]) -> str:
        return ", ".join(map(self._column, columns))

    def _rows(self, connection: Any, sql: str, bound: Bound) -> list[Any]:
        with self._cursor(connection, sql, bound) as cursor:
            return list(cursor.fetchall())

    @contextlib.contextmanager
    def _cursor(self, connection: Any, sql: str, bound: Bound) -> Iterator[Any]:
        own = _unwrapped(connection)
        # DuckDB's cursor would be another session, which lacks the temporary tables of this one.
        cursor = own if hasattr(own, "fetchmany") else own.cursor()
        try:
            if self._doubles_percent and not bound.values:  # drivers differ on an empty list
                cursor.execute(sql.replace("%%", "%"))
            else:
                cursor.execute(sql, bound.values)
            yield cursor
        finally:
            with contextlib.suppress(Exception):  # some refuse when no transaction is open
                if cursor is not own:
                    cursor.close()
                if connection is own:
                    own.rollback()


def places_of(keys: list[np.ndarray]) -> dict[tuple[Any, ...], int]:
    wanted = zip(*(part.tolist() for part in keys), strict=True)
    return {key: place for place, key in enumerate(wanted)}


def _value_bytes(value: Any) -> int:
    if isinstance(value, (str, bytes, bytearray, memoryview)):
        return _NUMBER_BYTES + len(value)
    if isinstance(value, (list, tuple)):
        is_flat = bool(value) and isinstance(value[0], (int, float))
        return _NUMBER_BYTES * len(value) if is_flat else sum(map(_value_bytes, value))
    return value.nbytes if isinstance(value, np.ndarray) else _NUMBER_BYTES
