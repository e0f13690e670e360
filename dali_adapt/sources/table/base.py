"""What every kind of table offers, and converting its numbers to a type that was asked for."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import DataError
from ..tabular import BOOLEAN, FLOAT, INTEGER, TIME, CellError, Cells, Kind, column_place
from .options import Wanted, is_for_dates


class Position(str):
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
        try:
            kind, cells = self._read(place, wanted, fill)
            if is_for_dates(wanted) and kind.name != TIME.name:
                raise CellError(f"dtypes asks for dates, but it holds {kind.name}s", None)
            if isinstance(wanted, np.dtype) and wanted.kind not in "MO" and wanted != kind.dtype:
                return number_kind(wanted)._replace(shape=kind.shape), _converted(cells, wanted)
        except CellError as error:
            error.args = (str(error).replace("<column>", repr(name)),)
            raise error.located(self.column_label(name), self.where) from None
        return kind, cells

    def series(self, name: str) -> Cells:
        return self._stored(self.place(name, "segment_by"))

    def place(self, name: str, argument: str) -> int:
        width = len(self.names)
        if not isinstance(name, Position):
            return column_place(name, self.names, self.label, argument)
        if not is_position(name, width):
            raise DataError(
                f"{argument} names column {name}, but {self.label} has {width} column(s)."
            )
        return int(name) % width


def is_position(name: str, width: int) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,9}", name)) and -width <= int(name) < width


def number_kind(dtype: np.dtype[Any]) -> Kind:
    return {"b": BOOLEAN, "i": INTEGER, "u": INTEGER}.get(dtype.kind, FLOAT)._replace(dtype=dtype)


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
        raise CellError(problem, place if cells.shapes is None else None)
    return cells._replace(values=values)
