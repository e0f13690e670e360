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
from .syntax import has_order

MOST_KEYLESS_BYTES = 512 << 20
ROWS_AT_ONCE = 1 << 14


class Found(NamedTuple):
    """Rows in any order. A column that cannot be delivered has its error in place of cells."""

    ids: np.ndarray  # each row's place among the keys asked for, or its key within a range
    columns: list[Cells | CellError]


class Query(ABC):
    """Columns go by their position, and methods get a connection.

    Lookups raise OverAllowance before they take in much more than ``bytes_left()``. They reserve
    nothing, since they may be tried again.

    Its attributes are part of the format of pickles. Codecs are made from them.
    """

    names: list[str]
    table: str | None = None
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

    def has_missing(self, column: int) -> bool:
        """Whether ``find_kinds`` has come across a NULL."""
        return False

    def is_indexed(self, connection: Any) -> bool:
        """False where a lookup by key is known to need a scan."""
        return True

    @abstractmethod
    def scan(self, connection: Any, columns: Sequence[int]) -> Generator[list[Any]]:
        """Lists of rows in key order. Values compare as the database's do, and serve as keys."""

    @abstractmethod
    def by_keys(self, connection: Any, keys: list[np.ndarray], columns: Sequence[int]) -> Found:
        """``keys`` has an array for each column of the key."""

    @abstractmethod
    def by_range(self, connection: Any, first: int, last: int, columns: Sequence[int]) -> Found:
        """For a key that is one integer."""

    @abstractmethod
    def whole(self, connection: Any, columns: Sequence[int]) -> list[Cells | CellError]:
        """Every row, in the query's order or else a canonical one. It fills in ``kinds``."""

    @property
    def is_ordered(self) -> bool:
        return has_order(self._sql)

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
