"""One column from files that store it differently. No value may change on the way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...rows.dtypes import OBJECT
from ..tabular import TIME, CellError, Cells, Kind, changed_by
from .base import number_kind


class Piece(NamedTuple):
    """The rows of a column that one file holds."""

    column: Any
    origin: str = ""
    is_untyped: bool = False  # text from a folder's name, which may stand for any type
    is_absent: bool = False  # the file has no such column


class Reading(NamedTuple):
    """The cells of a run of pieces that have one type."""

    kind: Kind
    cells: Cells
    meaning: str  # only cells of one meaning are joined: a duration is no date, and bytes no text
    stored: str  # "int64 in 'a.parquet'"

    @property
    def length(self) -> int:
        return len(self.cells.values if self.cells.shapes is None else self.cells.shapes)

    @property
    def has_values(self) -> bool:
        missing = self.cells.missing
        return len(self.cells.values) > 0 and (missing is None or not missing.all())

    @property
    def has_rows(self) -> bool:
        absent = self.cells.absent
        return self.has_values if absent is None else not absent.all()


def joined(readings: Sequence[Reading], has_fill: bool) -> tuple[Kind, Cells]:
    if len(readings) == 1:
        return readings[0].kind, readings[0].cells
    # A file that has only missing values says nothing of the type.
    present = [one for one in readings if one.has_rows]
    typed = [one for one in readings if one.has_values] or present or readings[:1]
    first = typed[0]
    for other in present:
        differs = other.has_values and other.meaning != first.meaning
        if differs or _axes(other, first) != _axes(first, first):
            single = first.cells.shapes is other.cells.shapes is None
            single &= "bytes" not in (first.meaning, other.meaning)
            raise _misfit(first, other, "", "dtypes={<column>: str}" if single else None)
    kind = first.kind
    if kind.dtype != OBJECT and kind.name != TIME.name:
        lead = readings[0] if readings[0].meaning == first.meaning == "number" else first
        kind = number_kind(_common_type([lead, *typed], has_fill))
    shapes = {one.kind.shape for one in [first, *present]}
    kind = kind._replace(shape=shapes.pop() if len(shapes) == 1 else None)
    parts = [_as_kind(one, kind, first) for one in readings]
    arrays = zip(*parts, strict=True)
    return kind, Cells._make(None if own[0] is None else np.concatenate(own) for own in arrays)


def _axes(reading: Reading, first: Reading) -> int:
    """Lists that are all empty have as many axes as any."""
    if reading.cells.shapes is None:
        return 0
    is_empty = not len(reading.cells.values) and first.cells.shapes is not None
    shapes: Any = first.cells.shapes if is_empty else reading.cells.shapes
    return int(shapes.shape[1])


def _misfit(one: Reading, other: Reading, problem: str, option: str | None) -> CellError:
    cure = f"Pass {option}, or write" if option else "Write"
    found = f"it is {one.stored}, but {other.stored}{problem}"
    return CellError(f"{found}. {cure} the files with one type", None)


def _common_type(readings: Sequence[Reading], has_fill: bool) -> np.dtype[Any]:
    """The first file's type if that holds every value, and else a wider one that does."""

    def first_changed(dtype: np.dtype[Any]) -> tuple[Reading, Any] | None:
        for one in (one for one in readings if one.kind.dtype != dtype):
            values, missing = one.cells.values, one.cells.missing
            changed = changed_by(values, dtype) & (True if missing is None else ~missing)
            if changed.any():
                return one, values[changed.argmax()]
        return None

    own = [one.kind.dtype for one in readings]
    widest, whole = np.result_type(*set(own)), [np.dtype(np.int64), np.dtype(np.uint64)]
    has_floats = any(dtype.kind == "f" for dtype in own)
    wider = [widest, *whole] if has_floats or widest.kind != "f" else [*whole, widest]
    # pandas writes integers with gaps as floats. They stay floats, whose NaN needs no fill.
    has_nan = any(one.kind.dtype.kind == "f" and np.any(one.cells.missing) for one in readings)
    kept = [] if has_nan and own[0].kind != "f" and not has_fill else own[:1]
    for dtype in (*kept, *wider):
        if first_changed(dtype) is None:
            return dtype
    large, value = first_changed(widest) or (readings[0], None)
    other = next(one for one in readings if one.kind.dtype != large.kind.dtype)
    problem = f", and {widest} would round {value}"
    raise _misfit(large, other, problem, "dtypes={<column>: float} to have it rounded")


def _as_kind(reading: Reading, kind: Kind, first: Reading) -> Cells:
    cells, count = reading.cells, reading.length
    shapes = first.cells.shapes
    if shapes is not None and not (reading.has_rows and len(cells.values)):
        absent = cells.absent if reading.has_rows else np.ones(count, bool)
        empty = np.zeros((count, shapes.shape[1]), np.int64)
        return Cells(np.empty(0, kind.dtype), np.empty(0, bool), empty, absent)
    if shapes is None and not reading.has_rows:
        return Cells(np.zeros(count, kind.dtype), np.ones(count, bool))
    missing = np.zeros(len(cells.values), bool) if cells.missing is None else cells.missing
    with np.errstate(invalid="ignore"):
        return cells._replace(values=cells.values.astype(kind.dtype, copy=False), missing=missing)
