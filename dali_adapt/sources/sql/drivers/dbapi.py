"""Any database, through the DB-API and plain SQL. Each value is a Python object on its way."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from ....rows.dtypes import objects
from ....runtime.allowance import OverAllowance, bytes_left
from ...tabular import FLOAT, INTEGER, TEXT, TIME, CellError, Cells
from .. import query as limits
from ..decimals import are_ids, decimal_survey, warn_of_integers_among_floats
from ..key_columns import comparable
from ..params import refuse_params
from ..query import ROWS_AT_ONCE, Found, Query
from ..syntax import Lexer, Params, one_query, quoted
from ..texts import decoded, stored_key
from .dbapi_values import UNSIGNED, cells_of, kind_of, leaves, value_bytes
from .dialects import DIALECTS, Dialect, SQLite, dialect_of
from .dialects.base import KeyForm, Travel
from .link import Bound, Link, doubles_percent

_ROWS_SAMPLED_FOR_TYPES = 1000
_ROWS_BETWEEN_COUNTS = 16  # of bytes: the next row may be far larger than all before it
_MOST_KEY_CHARACTERS = 1 << 20  # in one statement, well within MySQL's limit on a packet
_POSTGRES_DRIVERS = {"psycopg", "psycopg2", "pg8000"}


class Room:
    """What is left of the allowance, over the queries of one lookup."""

    def __init__(self) -> None:
        self.left = bytes_left()

    def take(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise OverAllowance


class CursorQuery(Query):
    _not_pickled = ("_codecs", "_travels")
    _dialect_name = Dialect.name
    _primary_key: Sequence[str] = ()
    _written: Sequence[str] = ()  # the columns' names in a subquery, where these differ
    _travels: Sequence[Travel] = ()  # only while the source is made
    _key_forms: Mapping[int, tuple[str, ...]] = {}
    _value_forms: Mapping[int, str] = {}
    _stored_text: Sequence[int] = ()  # the columns of text that travel as bytes
    _float32: Sequence[int] = ()  # those that travel as float64

    def __init__(self, query: str, params: Params, style: str, mark: str = '"') -> None:
        super().__init__()
        self._doubles_percent = doubles_percent(style)
        self._sql = query.replace("%", "%%") if self._doubles_percent and params is None else query
        self._params = params
        self._style = style
        self._mark = mark

    @classmethod
    def of(cls, link: Link, query: str, params: Params, database: str) -> CursorQuery:
        dialect = dialect_of(link)
        if table := dialect.table(link, link.table_name(query), database):
            refuse_params(params, table.name)
            query, params = link.table_rows(table), None
        params = dialect.kept_params(params)
        statement = link.statement(one_query(query, dialect.lexer), params)
        result = cls(*statement, link.style, dialect.mark)
        result._dialect_name = dialect.name
        described = result.describe(link)
        result._rows(link, result._select("1", "LIMIT 1"), result._bound())  # it refuses dicts
        dialect.check(link, result._sql, result._bound())
        result._travels = dialect.travels(link, result._select("*", ""), result._bound(), described)
        if table:
            result.table, result.withheld = table.name, table.withheld
            key = link.primary_key(table)
            result._primary_key = key if set(key) <= set(result.names) else []
        return result

    def describe(self, connection: Any) -> Sequence[Any]:
        with self._cursor(connection, self._select("*", "WHERE 1 = 0"), self._bound()) as cursor:
            described: Sequence[Any] = cursor.description
            cursor.fetchall()  # some drivers do no more until then
        self.names = [column[0] for column in described]
        if isinstance(self._dialect, SQLite):
            self._name_as_written(connection)
        return described

    def _name_as_written(self, connection: Any) -> None:
        """In a subquery, SQLite renames a second "id" to "id:1", and "True" to "column2"."""
        self._written = list(self.names)
        again = [re.fullmatch(r"(.*):\d+", name, re.S) for name in self.names]
        if self.table is None:
            self.names = [
                match[1] if match and match[1] in self._written else name
                for name, match in zip(self._written, again, strict=True)
            ]
        if any(name == f"column{place + 1}" for place, name in enumerate(self.names)):
            with self._cursor(connection, self._sql, self._bound()) as cursor:
                for place, (name, *_) in enumerate(cursor.description[: len(self.names)]):
                    if name.lower() in ("true", "false"):
                        self.names[place] = name

    def default_key(self, connection: Any) -> list[str]:
        return list(self._primary_key)

    def prepare_keys(self, connection: Any, series: Sequence[int]) -> None:
        forms = {}
        for column in [*self.key, *series] if self._travels else ():
            forms[column], lossy, *_ = self._travels[column]
            if lossy is not None:
                sql = self._select("1", f"WHERE {self._filled(lossy[0], column)} LIMIT 1")
                if self._rows(connection, sql, self._bound()):
                    forms[column] = lossy[1]
        self._key_forms = {column: tuple(form) for column, form in forms.items()}
        self._stored_text = [c for c, travel in enumerate(self._travels) if travel.is_stored_text]

    def find_kinds(self, connection: Any, columns: Sequence[int]) -> None:
        self._prepare_values(columns)
        limit = f"LIMIT {_ROWS_SAMPLED_FOR_TYPES}"
        sql = self._select(", ".join(map(self._value, columns)), limit)
        rows = self._rows(connection, sql, self._bound())
        samples = {}
        for place, column in enumerate(columns):
            values = [row[place] for row in rows]
            if len(rows) == _ROWS_SAMPLED_FOR_TYPES and all(value is None for value in values):
                rest = f"WHERE {self._column(column)} IS NOT NULL {limit}"
                sql = self._select(self._value(column), rest)
                values = [value for (value,) in self._rows(connection, sql, self._bound())]
            samples[column] = values
        self._set_kinds(connection, samples)

    def is_indexed(self, connection: Any, keys: list[np.ndarray]) -> bool:
        if len(keys[0]) <= ROWS_AT_ONCE:  # few queries read it all
            return True
        ((condition, bound),) = self._conditions([part[:1] for part in keys])
        return not self._dialect.scans(connection, self._select("*", f"WHERE {condition}"), bound)

    def scan(self, connection: Any, columns: Sequence[int], by_key: bool) -> Generator[list[Any]]:
        listed = ", ".join(map(self._key, columns))
        if by_key:
            sql = self._select(listed, f"ORDER BY {self._listed(self.key)}")
        else:
            sql = self._in_order(listed, self._ties_by_key())
        with self._cursor(connection, sql, self._bound()) as cursor:
            while rows := cursor.fetchmany(ROWS_AT_ONCE):
                if self._stored_text:
                    by_column = map(self._texts, columns, zip(*rows, strict=True))
                    rows = list(zip(*by_column, strict=True))
                yield rows

    def by_keys(self, connection: Any, keys: list[np.ndarray], columns: Sequence[int]) -> Found:
        rows, room = [], Room()
        for condition, bound in self._conditions(keys):
            rows += self._matching(connection, columns, f"WHERE {condition}", bound, room)
        places = places_of(keys)
        came = [
            comparable(self._texts(column, [row[place] for row in rows]))
            for place, column in enumerate(self.key, len(columns))
        ]
        return self._found([places.get(key, -1) for key in zip(*came, strict=True)], rows, columns)

    def by_range(self, connection: Any, first: int, last: int, columns: Sequence[int]) -> Found:
        key = self._filled(self._key_form(self.key[0]).compared, self.key[0])
        condition = f"WHERE {key} BETWEEN {first} AND {last}"
        rows = self._matching(connection, columns, condition, self._bound(), Room())
        rows = [row for row in rows if row[-1] == int(row[-1])]
        return self._found([row[-1] for row in rows], rows, columns)

    def whole(
        self, connection: Any, columns: Sequence[int], series: Sequence[int]
    ) -> list[Cells | CellError]:
        self.prepare_keys(connection, series)
        self._prepare_values(columns)
        wanted = [*map(self._value, columns), *map(self._key, series)]
        listed = list(dict.fromkeys(wanted))
        places = list(map({what: place for place, what in enumerate(listed)}.__getitem__, wanted))
        if self.order is None:
            forms = [travel.sorted_by for travel in self._travels] or ["{}"] * len(self.names)
            order = ", ".join(self._filled(form, column) for column, form in enumerate(forms))
            sql = self._select(", ".join(listed), f"ORDER BY {order}")
        elif wanted == list(map(self._column, [*columns, *series])):
            sql, places = self._sql, [*columns, *series]  # any database keeps this order
        else:
            sql = self._in_order(", ".join(listed), self._sql)
        kept: dict[int, list[Any]] = {place: [] for place in places}
        size = 0
        with self._cursor(connection, sql, self._bound()) as cursor:
            while rows := cursor.fetchmany(_ROWS_BETWEEN_COUNTS):
                for place, values in kept.items():
                    values += (some := [row[place] for row in rows])
                    size += sum(map(value_bytes, some))
                if size > limits.MOST_KEYLESS_BYTES:
                    raise self.too_large_error()
        read = {column: kept[place] for column, place in zip(columns, places, strict=False)}
        self._set_kinds(connection, read)
        runs = [Cells(objects(kept[place])) for place in places[len(columns) :]]
        return [*(self._cells(column, values) for column, values in read.items()), *runs]

    def _conditions(self, keys: list[np.ndarray]) -> Iterator[tuple[str, Bound]]:
        """Each is for some of the keys."""
        if len(keys[0]) > ROWS_AT_ONCE:  # the whole result is wanted
            yield "1 = 1", self._bound()
            return
        forms = list(map(self._key_form, self.key))
        names = [self._filled(form.compared, c) for c, form in zip(self.key, forms, strict=True)]
        if len(keys) == 1 and keys[0].dtype.kind == "i":
            yield f"{names[0]} IN ({', '.join(map(str, keys[0].tolist()))})", self._bound()
            return
        wanted = list(zip(*(part.tolist() for part in keys), strict=True))
        fitting = _MOST_KEY_CHARACTERS * len(wanted) // sum(map(value_bytes, leaves(wanted)))
        step = max(1, min(self._dialect.most_bound // len(keys), fitting))

        def marked(column: int, form: KeyForm, value: Any) -> str:
            value = stored_key(value) if column in self._stored_text else value
            template, value = self._dialect.key_value(value)
            mark = template.replace("{}", bound.add(value, last=True))
            return self._escaped(form.bound).replace("{}", mark)

        for start in range(0, len(wanted), step):
            bound = self._bound()
            marks = [
                list(map(marked, self.key, forms, key)) for key in wanted[start : start + step]
            ]
            yield self._dialect.among(names, marks), bound

    def _matching(
        self, connection: Any, columns: Sequence[int], where: str, bound: Bound, room: Room
    ) -> list[Any]:
        """Rows of these columns, and then of the key."""
        listed = ", ".join([*map(self._value, columns), *map(self._key, self.key)])
        sql = self._select(listed, where)
        if not (varying := self._varying(columns)):
            return self._rows(connection, sql, bound)
        if may_hold_back := _POSTGRES_DRIVERS.intersection(getattr(connection, "packages", ())):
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
                room.take(sum([value_bytes(row[place]) for row in some for place in places]))
                rows += some
        if may_hold_back and not rows:  # or they are gone, which a read with no allowance reports
            raise OverAllowance
        return rows

    def _prepare_values(self, columns: Sequence[int]) -> None:
        travels = {column: self._travels[column] for column in columns if self._travels}
        if not self.is_as_released:
            self._float32 = [column for column, travel in travels.items() if travel.is_float32]
        self._value_forms = {
            column: travel.microseconds or travel.key.selected
            for column, travel in travels.items()
            if travel.microseconds or travel.is_stored_text or column in self._float32
        }

    def _set_kinds(self, connection: Any, samples: Mapping[int, Sequence[Any]]) -> None:
        """Whether whole numbers need a wider type is asked of all rows."""
        surveys = {}
        for column, values in samples.items():
            try:
                kind = kind_of(values)
            except CellError as error:
                raise error.located(self.column_label(column), str) from None
            if column in self._value_forms and column not in self._float32:
                kind = TEXT if column in self._stored_text else TIME
            self.kinds[column], name = kind, self._column(column)
            if kind == INTEGER and self._travels and self._travels[column].may_pass_int64:
                surveys[column] = f"CASE WHEN min({name}) >= 0 THEN max({name}) END"
            elif kind == FLOAT and Decimal in set(map(type, values)):
                surveys[column] = decimal_survey(name)
            elif kind == FLOAT and any(type(v) is int and float(v) != v for v in values):
                warn_of_integers_among_floats(self.column_label(column))
            elif kind.shape is None and Decimal in set(map(type, leaves(values))):
                self._survey_elements(connection, column)
        if not surveys:
            return
        (row,) = self._rows(
            connection, self._select(", ".join(surveys.values()), ""), self._bound()
        )
        for column, found in zip(surveys, row, strict=True):
            if self.kinds[column] == INTEGER:
                self.kinds[column] = UNSIGNED if (found or 0) >= 2**63 else INTEGER
            elif are_ids(found, self.column_label(column)):
                self.kinds[column] = INTEGER

    def _survey_elements(self, connection: Any, column: int) -> None:
        if element := self._dialect.element:
            rows = self._select(f"{self._filled(element, column)} AS v", "")
            sql = f"SELECT {decimal_survey('v')} FROM ({rows}) elements"
            if are_ids(self._rows(connection, sql, self._bound())[0][0], self.column_label(column)):
                self.kinds[column] = INTEGER._replace(shape=None)

    def _found(self, ids: list[int], rows: Sequence[Any], columns: Sequence[int]) -> Found:
        by_column = list(zip(*rows, strict=True)) or [()] * len(columns)
        return Found(np.array(ids, np.int64), list(map(self._cells, columns, by_column)))

    def _cells(self, column: int, values: Sequence[Any]) -> Cells | CellError:
        cells = cells_of(self._texts(column, values), self.kinds[column])
        if column in self._float32 and isinstance(cells, Cells):
            # Through its shortest digits, so that 0.1 stays 0.1, as other drivers have it.
            cells.values[:] = cells.values.astype(np.float32).astype(str)
        return cells

    def _texts(self, column: int, values: Sequence[Any]) -> Sequence[Any]:
        if column not in self._stored_text:
            return values
        return [None if value is None else decoded(bytes(value)) for value in values]

    @property
    def _dialect(self) -> Dialect:
        return DIALECTS[self._dialect_name]

    @property
    def _lexer(self) -> Lexer:
        return self._dialect.lexer

    def _bound(self) -> Bound:
        return Bound(self._dialect.bound_params(self._params), self._style)

    def _select(self, what: str, rest: str) -> str:
        return f"SELECT {what} FROM ({self._sql}) r {rest}"

    def _in_order(self, what: str, sql: str) -> str:
        return f"SELECT {what} FROM ({self._dialect.in_order(sql)}) r"

    def _column(self, column: int) -> str:
        return f"r.{self._escaped(quoted((self._written or self.names)[column], self._mark))}"

    def _listed(self, columns: Sequence[int]) -> str:
        return ", ".join(map(self._column, columns))

    def _value(self, column: int) -> str:
        return self._filled(self._value_forms.get(column, "{}"), column)

    def _key(self, column: int) -> str:
        return self._filled(self._key_form(column).selected, column)

    def _key_form(self, column: int) -> KeyForm:
        return KeyForm(*self._key_forms.get(column, ()))

    def _filled(self, template: str, column: int) -> str:
        return self._escaped(template).replace("{}", self._column(column))

    def _escaped(self, sql: str) -> str:
        return sql.replace("%", "%%") if self._doubles_percent else sql

    def _rows(self, connection: Any, sql: str, bound: Bound) -> list[Any]:
        return list(connection.rows(self._dialect.planned(sql), bound))

    def _cursor(
        self, connection: Any, sql: str, bound: Bound
    ) -> contextlib.AbstractContextManager[Any]:
        link: Link = connection
        return link.cursor(self._dialect.planned(sql), bound)


def places_of(keys: list[np.ndarray]) -> dict[tuple[Any, ...], int]:
    wanted = zip(*(comparable(part.tolist()) for part in keys), strict=True)
    return {key: place for place, key in enumerate(wanted)}
