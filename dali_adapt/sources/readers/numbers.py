"""The fields "#row" and "#segment", which are computed wherever none of that name is stored."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable

import numpy as np

from ...errors import DataError
from ...rows.dense import DenseRows
from ...rows.dtypes import RowType
from ...rows.ranges import range_of
from ..column import Column

ROW, SEGMENT = NUMBER_FIELDS = ("#row", "#segment")


class NumberColumn(Column):
    """Each row's own number, or that of its segment."""

    takes_any_order = True

    def __init__(self, name: str, edges: np.ndarray) -> None:
        super().__init__(f"field {name!r}", RowType(np.dtype(np.int64), ()), int(edges[-1]))
        self._edges = edges if name == SEGMENT else None

    def numbers(self, rows: np.ndarray) -> np.ndarray:
        return (rows if self._edges is None else range_of(self._edges, rows)).astype(np.int64)

    def in_place(self, rows: np.ndarray) -> DenseRows:
        return DenseRows(self.numbers(rows))

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        out[...] = self.numbers(rows)

    def described(self) -> list[str]:
        return ["computed from the row's number"]


def number_columns(
    names: Iterable[str], stored: Collection[str], edges: np.ndarray
) -> dict[str, NumberColumn]:
    """For those of the names that are computed."""
    return {n: NumberColumn(n, edges) for n in names if n in NUMBER_FIELDS and n not in stored}


def no_rows_error(names: Iterable[str]) -> ValueError:
    listed = " and ".join(repr(name) for name in names if name in NUMBER_FIELDS)
    return ValueError(
        f"None of the fields says how many rows there are, so {listed} cannot be computed. Add a "
        "stored field that has rows."
    )


def series_names(
    values: np.ndarray, missing: np.ndarray | None, edges: np.ndarray
) -> np.ndarray | None:
    """For ``with_segment_names``: each segment's value in a ``segment_by`` column, or None."""
    if not len(values):
        return None
    firsts = edges[:-1]
    names: np.ndarray = values[firsts]
    unnamed = names != names if missing is None else (names != names) | missing[firsts]
    if unnamed.any():
        names = names.astype(object)
        names[unnamed] = None
    return names


class ComputedNames:
    """Tells which of the two are computed, where each segment could store a field of that name."""

    def __init__(self, constants: Collection[str]) -> None:
        self._constants = constants
        self._first: dict[str, tuple[bool, str]] = {}

    def has(self, name: str, stored: Container[str], place: str) -> bool:
        """``stored`` has the names of the segment that ``place`` describes."""
        if name not in NUMBER_FIELDS:
            return False
        is_stored = name in stored
        was_stored, first = self._first.setdefault(name, (is_stored, place))
        if is_stored != was_stored:
            having, lacking = (place, first) if is_stored else (first, place)
            raise DataError(
                f"The {having} stores a field {name!r}, but the {lacking} does not, so it would "
                "have two meanings. Make a source of each kind, and join them with ConcatDataset."
            )
        if name == ROW and name in self._constants and not is_stored:
            raise ValueError(f"constants names {ROW!r}, which differs from row to row")
        return not is_stored
