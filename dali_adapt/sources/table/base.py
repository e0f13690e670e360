"""What every kind of table offers, and the arguments that say how its cells are read."""

from __future__ import annotations

import codecs
import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...errors import DataError, warn
from ...rows.conversion import delivered_type
from ..tabular import BOOLEAN, FLOAT, INTEGER, TIME, CellError, Cells, ColumnNames, Kind

Wanted = np.dtype[Any] | str | None  # a type, a date format, or whatever the cells say

EXACT_IN_A_FLOAT = 2**53  # float64 holds every integer up to this


class ColumnPosition(str):
    """A column that was asked for by an integer."""


class Table(ABC):
    label: str
    names: Sequence[str]

    @abstractmethod
    def _read(self, place: int, wanted: Wanted, fill: Any) -> tuple[Kind, Cells]: ...

    @abstractmethod
    def _stored(self, place: int) -> Cells:
        """The cells as they stand, to be compared with one another."""

    def where(self, row: int) -> str:
        return f"row {row}"

    def column_label(self, name: str) -> str:
        return f"column {name!r} of {self.label}"

    def column(self, name: str, wanted: Wanted, fill: Any) -> tuple[Kind, Cells]:
        place = self.place(name, "fields")
        with self._located(name):
            return self._read(place, wanted, fill)

    def series(self, name: str) -> Cells:
        place = self.place(name, "segment_by")
        with self._located(name):
            return self._stored(place)

    @contextlib.contextmanager
    def _located(self, name: str) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            raise error.of_column(name).located(self.column_label(name), self.where) from None

    def place(self, name: str, argument: str) -> int:
        return place_among(self._by_name, len(self.names), name, argument, self.label)

    @cached_property
    def _by_name(self) -> ColumnNames:
        return ColumnNames(self.names, self.label)


def place_among(names: ColumnNames, width: int, name: str, argument: str, label: str) -> int:
    if not isinstance(name, ColumnPosition):
        return names.place(name, argument)
    if not is_position(name, width):
        raise DataError(f"{argument} names column {name}, but {label} has {width} column(s).")
    return int(name) % width


def is_position(name: str, width: int) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,9}", name)) and -width <= int(name) < width


def number_kind(dtype: np.dtype[Any]) -> Kind:
    return {"b": BOOLEAN, "i": INTEGER, "u": INTEGER}.get(dtype.kind, FLOAT)._replace(dtype=dtype)


def as_wanted(kind: Kind, cells: Cells, wanted: Wanted) -> tuple[Kind, Cells]:
    if is_for_dates(wanted) and kind.name != TIME.name:
        raise CellError(f"dtypes asks for dates, but it holds {kind.name}s", None)
    if not isinstance(wanted, np.dtype) or wanted.kind in "MO" or wanted == kind.dtype:
        return kind, cells
    if kind.dtype.hasobject:
        raise CellError(f"dtypes asks for {wanted}, but it holds bytes", None)
    return number_kind(wanted)._replace(shape=kind.shape), _converted(cells, wanted)


def _converted(cells: Cells, dtype: np.dtype[Any]) -> Cells:
    """Floats may be rounded to a narrower float. Nothing else may change."""
    with np.errstate(all="ignore"):
        values = cells.values.astype(dtype)
    if dtype.kind in "fc":
        changed = np.isinf(values) & np.isfinite(cells.values)
    else:
        changed = values != cells.values
    if cells.missing is not None:
        changed &= ~cells.missing
    if changed.any():
        place = int(changed.argmax())
        problem = f"{dtype} cannot hold {cells.values[place]}. Give dtypes a wider type"
        raise CellError(problem, cells.row_of(place))
    return cells._replace(values=values)


def warn_of_rounded_stack(name: str, label: str) -> None:
    warn(
        f"The floats of its stack round the large integers in {label}. Make it a field of its "
        f"own, or accept that with dtypes={{{name!r}: float}}."
    )


class CsvOptions(NamedTuple):
    """None stands for auto."""

    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    @classmethod
    def checked(cls, header: Any, delimiter: Any, decimal: Any, encoding: Any) -> CsvOptions:
        if not (header is None or isinstance(header, bool) or header == "auto"):
            raise ValueError(f'header must be True, False or "auto", not {header!r}')
        one = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter not in '"\r\n\0'
        if delimiter != "auto" and not (one and delimiter.isascii()):
            raise ValueError(f'delimiter must be one ASCII character or "auto", not {delimiter!r}')
        if decimal not in ("auto", ".", ","):
            raise ValueError(f'decimal must be ".", "," or "auto", not {decimal!r}')
        try:
            if encoding != "auto":
                codecs.lookup(encoding)
        except (LookupError, TypeError):
            raise ValueError(
                f'encoding must be a name such as "cp1251", not {encoding!r}'
            ) from None
        given: tuple[Any, ...] = (header or False, delimiter, decimal, encoding)
        return cls(*(None if value == "auto" else value for value in given))


def checked_dtype(name: str, given: Any) -> Wanted:
    if isinstance(given, str) and "%" in given:
        return given
    try:
        dtype: np.dtype[Any] = np.dtype(given)
        delivered = delivered_type(dtype, "")
    except (TypeError, DataError):
        raise TypeError(
            f'dtypes[{name!r}] must be a NumPy type, str, or a date format such as "%d/%m/%Y", '
            f"not {given!r}"
        ) from None
    return np.dtype("M8[us]") if dtype.kind == "M" else delivered


def is_for_dates(wanted: Wanted) -> bool:
    return isinstance(wanted, str) or (wanted is not None and wanted.kind == "M")


def is_for_text(wanted: Wanted) -> bool:
    return isinstance(wanted, np.dtype) and wanted.hasobject
