"""What a source asks of a query's result, whichever database it is on."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...errors import DataError, describe_bytes, nearest_first
from ...runtime.allowance import bytes_left
from ..tabular import CellError, Cells, Kind
from . import released
from .syntax import STANDARD, Lexer, Order, order_of

MOST_KEYLESS_BYTES = 512 << 20
ROWS_AT_ONCE = 1 << 14
INFINITE_TIME = "the time is infinite. Replace it with NULLIF or LEAST in the query"


class Found(NamedTuple):
    """Rows in any order. A column that cannot be delivered has its error in place of cells."""

    ids: np.ndarray  # each row's place among the keys asked for, or its key within a range
    columns: list[Cells | CellError]


class Table(NamedTuple):
    """What a name stands for, as a SELECT on the same connection would understand it."""

    name: str  # for messages
    sql: str  # selects all that the account may read of it
    key: list[str]  # its primary key, if that may be read
    withheld: Sequence[str] | None = ()  # the columns that may not be read; None if they are unseen
    parts: Sequence[str] = ()  # of its full name


class Query(ABC):
    """Columns go by their position, and methods get a connection.

    Lookups raise OverAllowance before they take in much more than ``bytes_left()``. They also raise
    it where the database cannot send so much at once. They reserve nothing, since they may be
    tried again.

    Its attributes are part of the format of pickles. Codecs are made from them.
    """

    names: list[str]
    table: str | None = None
    withheld: Sequence[str] | None = ()  # as in Table
    is_as_released = False  # whether to number the rows as the first release did
    _sql: str
    _not_pickled: ClassVar[tuple[str, ...]] = ("_codecs",)

    def __init__(self) -> None:
        self.key: Sequence[int] = ()
        self.kinds: dict[int, Kind] = {}

    def saved(self) -> dict[str, Any]:
        kinds = {column: tuple(kind) for column, kind in self.kinds.items()}
        return {
            **{k: v for k, v in vars(self).items() if k not in type(self)._not_pickled},
            "kinds": kinds,
        }

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> Query:
        query = object.__new__(cls)
        vars(query).update(saved, kinds={c: Kind(*kind) for c, kind in saved["kinds"].items()})
        query._make_codecs()
        return query

    def _make_codecs(self) -> None:  # noqa: B027
        """Where whole columns travel as strings."""

    @abstractmethod
    def default_key(self, connection: Any) -> list[str]:
        """A table's primary key, or what stands in for it."""

    @abstractmethod
    def find_kinds(self, connection: Any, columns: Sequence[int]) -> None:
        """Fill in ``kinds``."""

    def prepare_keys(self, connection: Any, series: Sequence[int]) -> None:  # noqa: B027
        """Settle the form in which the columns of the key, and these, travel without loss."""

    def has_missing(self, column: int) -> bool:
        """Whether ``find_kinds`` has come across a NULL."""
        return False

    def is_indexed(self, connection: Any, keys: list[np.ndarray]) -> bool:
        """False where a lookup of one of the result's keys is known to need a scan."""
        return True

    @abstractmethod
    def scan(self, connection: Any, columns: Sequence[int], by_key: bool) -> Generator[list[Any]]:
        """Lists of rows, in key order or the query's own. Their values serve as keys."""

    @abstractmethod
    def by_keys(self, connection: Any, keys: list[np.ndarray], columns: Sequence[int]) -> Found:
        """``keys`` has an array for each column of the key."""

    @abstractmethod
    def by_range(self, connection: Any, first: int, last: int, columns: Sequence[int]) -> Found:
        """For a key that is one integer."""

    @abstractmethod
    def whole(
        self, connection: Any, columns: Sequence[int], series: Sequence[int]
    ) -> list[Cells | CellError]:
        """Every row, in the query's order or else a canonical one. It fills in ``kinds``.

        After ``columns`` come those of ``series``, in any form that keeps their values apart.
        """

    @property
    def order(self) -> Order | None:
        if self.is_as_released and (self.key or not released.has_order(self._sql)):
            return None
        return order_of(self._sql, self._lexer)

    @property
    def _lexer(self) -> Lexer:
        return STANDARD

    def _ties_by_key(self) -> str:
        """The query, with the key at the end of its ORDER BY: all ranks need one order."""
        if (order := self.order) is None or not order.takes_more:
            return self._sql
        positions = "".join(f", {column + 1}" for column in self.key)
        return self._sql[: order.end] + positions + self._sql[order.end :]

    def column_label(self, column: int) -> str:
        return f"column {self.names[column]!r} of {self.label}"

    @property
    def label(self) -> str:
        return "the query" if self.table is None else f"table {self.table!r}"

    def _varying(self, columns: Sequence[int]) -> list[int]:
        """Those to hold against the allowance, if there is one."""
        return [c for c in columns if self.kinds[c].varies] if bytes_left() < math.inf else []

    def too_large_error(self) -> DataError:
        return DataError(
            f"Without a key, {self.label} is read once and kept, and it is larger than the "
            f"{describe_bytes(MOST_KEYLESS_BYTES)} that this allows. Name a unique column with "
            "key=, and rows are fetched as they are needed."
        )


def no_table_error(name: str, database: str, tables: Sequence[str]) -> DataError:
    return DataError(
        f"There is no table {name!r} in {database}. It has {nearest_first(name, tables)}. "
        "query is a table's name or a SELECT."
    )
