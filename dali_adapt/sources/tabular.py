"""What databases and tables have in common: named columns, missing values and series."""

from __future__ import annotations

import datetime
import numbers
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError, nearest_first
from ..rows.dense import DenseRows
from ..rows.dtypes import OBJECT, RowType
from ..rows.fields import Fields
from ..rows.ragged import RaggedRows
from ..rows.ranges import consecutive, edges_of, range_of
from ..rows.slab import Rows, as_ragged, concatenate
from .column import Column, MemoryColumn
from .readers.base import Reader
from .readers.columns import whole_columns
from .readers.numbers import number_columns
from .readers.stacks import Layer, StackReader, stacked

Where = Callable[[int], str]  # from a place among some cells to words for its row

_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)


class Kind(NamedTuple):
    """A column's type. A ``shape`` of None is for arrays whose shape only reading tells."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None = ()

    @property
    def varies(self) -> bool:
        """Whether only reading tells how large a value is."""
        return self.shape is None or self.dtype == OBJECT


INTEGER = Kind("integer", np.dtype(np.int64))
FLOAT = Kind("float", np.dtype(np.float64))
BOOLEAN = Kind("boolean", np.dtype(bool))
TIME = Kind("time", np.dtype(np.int64))
TEXT = Kind("text", OBJECT)


class Cells(NamedTuple):
    """Some rows of a column. Arrays lie end to end in ``values``, and have ``shapes``."""

    values: np.ndarray
    missing: np.ndarray | None = None  # marks values
    shapes: np.ndarray | None = None  # a line for each row; all zeros for an empty array
    absent: np.ndarray | None = None  # marks rows whose whole array is missing
    coded: Any = None  # what the values stand for, where those of a series are only codes

    def value_bytes(self) -> int:
        """Counted, not sampled. A character counts as a byte."""
        if self.values.dtype != OBJECT:
            return self.values.nbytes
        return sum(map(len, filter(None, self.values.tolist())))

    def row_of(self, place: int) -> int:
        """The row that a value belongs to."""
        if self.shapes is None:
            return place
        return int(range_of(edges_of(self.shapes.prod(axis=1)), np.array(place)))

    def take(self, places: np.ndarray) -> Cells:
        at = places
        if self.shapes is not None:
            sizes = self.shapes.prod(axis=1)
            at = consecutive(edges_of(sizes)[places], sizes[places])
        missing, shapes, absent = (
            None if part is None else part[index]
            for part, index in ((self.missing, at), (self.shapes, places), (self.absent, places))
        )
        return Cells(self.values[at], missing, shapes, absent)

    @classmethod
    def of_arrays(cls, arrays: Sequence[np.ndarray | None], dtype: np.dtype[Any]) -> Cells:
        """From one array for each row, of one number of axes; masked values are missing."""
        filled = [array for array in arrays if array is not None and array.size]
        axes = {array.ndim for array in filled} or {1}
        if len(axes) > 1:
            raise CellError(f"it holds arrays of {min(axes)} and of {max(axes)} dimensions", None)
        none = (0,) * min(axes)
        shapes = np.array([a.shape if a is not None and a.size else none for a in arrays], np.int64)
        flat = [array.ravel() for array in filled] or [np.empty(0, dtype)]
        absent = np.array([array is None for array in arrays], bool)
        values = np.concatenate(list(map(np.asarray, flat))).astype(dtype)
        missing = None
        if any(isinstance(row, np.ma.MaskedArray) for row in flat):
            missing = np.concatenate(list(map(np.ma.getmaskarray, flat)))
        return cls(values, missing, shapes.reshape(-1, len(none)), absent)


class CellError(Exception):
    """A value that cannot be delivered. Whoever knows the column and the row words the error."""

    def __init__(self, problem: str, place: int | None) -> None:
        super().__init__(problem)
        self.place = place

    def of_column(self, name: str) -> CellError:
        """With the column's name in the cure that it gives."""
        return CellError(str(self).replace("<column>", repr(name)), self.place)

    def renumbered(self, outer: Callable[[int], Any]) -> CellError:
        """For cells that are some among more. ``outer`` gives the place that each has there."""
        return CellError(str(self), None if self.place is None else int(outer(self.place)))

    def located(self, label: str, where: Where) -> DataError:
        row = "" if self.place is None else f" in {where(self.place)}"
        return DataError(f"Cannot read {label}{row}: {self}.")


class ColumnRule:
    """How a column's cells become the rows of a field. ``fill`` is None where none was given."""

    def __init__(self, name: str, label: str, kind: Kind, fill: Any) -> None:
        self.label = label
        self._name = name
        self._kind = kind
        self._fill, self._dtype = _checked_fill(name, kind, fill)

    @property
    def row_type(self) -> RowType | None:
        return None if self._kind.shape is None else RowType(self._dtype, self._kind.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def has_one_shape(self) -> bool:
        """Whether every row is sure to have the shape of ``row_type``, filled ones too."""
        return self._kind.shape is not None and _spreads(np.shape(self._fill), self._kind.shape)

    @property
    def takes_missing(self) -> bool:
        return self._fill is not None or self._dtype.kind in "fO"

    def deliver(self, cells: Cells, where: Where) -> Rows:
        """Ragged rows where the cells are arrays that differ in shape."""
        try:
            values = self._filled(cells)
            return DenseRows(values) if cells.shapes is None else self._shaped(values, cells)
        except CellError as error:
            raise error.located(self.label, where) from None

    def missing_error(self, place: int | None, example: str = "0") -> CellError:
        what = "arrays" if example == "[]" else f"{self._kind.name}s"
        return CellError(
            f"a value is missing (NULL), which a tensor of {what} cannot show. Say what it "
            f"becomes with fill={{{self._name!r}: {example}}}, or leave such rows out",
            place,
        )

    def _filled(self, cells: Cells) -> np.ndarray:
        values = cells.values.astype(self._dtype, copy=False)
        if self._kind.dtype.kind in "iu" and self._dtype.kind == "f":
            self._require_exact(cells)
        if cells.missing is None or not cells.missing.any():
            return values
        filler = None if np.ndim(self._fill) else self._fill
        if filler is None and self._dtype.kind not in "fO":
            raise self.missing_error(cells.row_of(int(cells.missing.argmax())))
        values = values.copy()
        values[cells.missing] = np.nan if filler is None and self._dtype != OBJECT else filler
        return values

    def _require_exact(self, cells: Cells) -> None:
        changed = changed_by(cells.values, self._dtype)
        if (changed := changed if cells.missing is None else changed & ~cells.missing).any():
            place = int(changed.argmax())
            raise CellError(
                f"its fill makes it {self._dtype}, which cannot hold {cells.values[place]}. Give "
                f"fill an integer that {self._kind.dtype} holds",
                cells.row_of(place),
            )

    def _shaped(self, values: np.ndarray, cells: Cells) -> Rows:
        shapes, known = cells.shapes, self._kind.shape
        assert shapes is not None
        if not len(shapes):
            return DenseRows(values.reshape(0, *(known or (0,))))
        rows = RaggedRows.end_to_end(values, shapes)
        if cells.absent is not None and cells.absent.any():
            filler = self._fill
            if known is not None and self.takes_missing and _spreads(np.shape(filler), known):
                filler = np.full(known, np.nan if filler is None else filler, self._dtype)
            elif not np.ndim(filler):
                raise self.missing_error(int(cells.absent.argmax()), "0" if known else "[]")
            elif not filler.size:
                filler = filler.reshape((0,) * shapes.shape[1])
            elif filler.ndim != shapes.shape[1]:
                problem = f"its arrays have {shapes.shape[1]} axes, but its fill has {filler.ndim}"
                raise CellError(f"{problem}. Give fill as many", None)
            places = np.where(cells.absent, len(shapes), np.arange(len(shapes)))
            rows = as_ragged(concatenate([rows, DenseRows(filler[None])]).take(places))
        elif (shapes == shapes[0]).all():
            return DenseRows(values.reshape(len(shapes), *shapes[0]))
        return DenseRows(rows.stacked("")) if (rows.shapes == rows.shapes[0]).all() else rows


def _spreads(shape: tuple[int, ...], over: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], over[::-1], strict=False)
    return len(shape) <= len(over) and all(own in (1, other) for own, other in pairs)


def changed_by(values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Marks the numbers that ``dtype`` cannot hold exactly, and NaN."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        # Both ways, since NumPy compares an integer with a float as two floats.
        return np.asarray((cast != values) | (cast.astype(values.dtype) != values))


def _checked_fill(name: str, kind: Kind, fill: Any) -> tuple[Any, np.dtype[Any]]:
    """The fill as a value of the column, and the column's type: a wider one if it has to be."""
    if fill is None:
        return None, kind.dtype
    if kind.dtype == OBJECT:
        if isinstance(fill, (str, bytes)):
            return fill, OBJECT
    elif kind.name == TIME.name and not isinstance(fill, numbers.Number):
        if isinstance(fill, (datetime.date, datetime.time, datetime.timedelta, np.datetime64)):
            return microseconds(fill), kind.dtype
    elif (given := np.asarray(fill)).dtype.kind in "biuf" and (kind.shape != () or not given.ndim):
        with np.errstate(invalid="ignore"):
            holds = kind.dtype.kind == "f" or (given.astype(kind.dtype) == given).all()
        dtype = kind.dtype if holds else np.result_type(kind.dtype, given.dtype)
        return given.astype(dtype)[()], dtype
    raise TypeError(f"fill[{name!r}] is {fill!r:.80}, but the column holds {kind.name} values")


def microseconds(moment: Any) -> int:
    """Since 1970 UTC; a time of day since midnight. Without a zone, UTC is meant."""
    if isinstance(moment, np.datetime64):
        return int(moment.astype("M8[us]").astype(np.int64))
    if isinstance(moment, datetime.time):
        moment = datetime.datetime.combine(_EPOCH, moment)
    elif isinstance(moment, datetime.date) and not isinstance(moment, datetime.datetime):
        moment = datetime.datetime.combine(moment, datetime.time())
    if isinstance(moment, datetime.datetime):
        moment = moment.replace(tzinfo=None) - _EPOCH - (moment.utcoffset() or datetime.timedelta())
    return int(moment // _MICROSECOND)


class ColumnNames:
    """Finds columns by name. Letter case and outer spaces count only to tell two apart."""

    def __init__(self, names: Sequence[str], holder: str) -> None:
        self._names, self._holder = names, holder
        self._exact: dict[str, list[int]] = {}
        self._plain: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            self._exact.setdefault(name, []).append(place)
            self._plain.setdefault(plain_name(name), []).append(place)

    def place(self, name: str, argument: str) -> int:
        places = self._exact.get(name) or self._plain.get(plain_name(name))
        if not places:
            raise DataError(
                f"{argument} names {name!r}, but {self._holder} has no such column. "
                f"It has {nearest_first(name, self._names)}."
            )
        if len(places) > 1:
            raise DataError(
                f"{argument} names {name!r}, but {self._holder} has {len(places)} columns of that "
                "name. Give them names of their own."
            )
        return places[0]


def plain_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def by_field(argument: str, given: Any, names: Iterable[str]) -> dict[str, Any]:
    """An argument that maps columns to something, under the names that the fields have."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dict from a column to its value, not {given!r:.80}")
    names = list(names)
    known = ColumnNames(names, "the source")
    return {names[known.place(str(name), argument)]: value for name, value in given.items()}


def series_edges(cells: Cells) -> np.ndarray:
    """Where one run of equal values ends and the next begins. Missing values are equal."""
    if cells.shapes is not None:
        raise DataError("segment_by names a column of arrays. Name one of single values.")
    values = cells.values
    missing = values != values if cells.missing is None else cells.missing | (values != values)
    ends = (missing[1:] != missing[:-1]) | (~missing[1:] & (values[1:] != values[:-1]))
    return np.concatenate([[0], np.flatnonzero(ends) + 1, [len(values)]])


def kept_rows(
    delivered: Mapping[str, tuple[str, Rows]], edges: np.ndarray | None
) -> dict[str, Any]:
    """A label and the rows for each name, as the plain data that a source keeps and pickles."""
    columns = {
        name: (label, rows[:3] if isinstance(rows, RaggedRows) else rows.gather())
        for name, (label, rows) in delivered.items()
    }
    return {"columns": columns, "edges": edges}


def kept_reader(fields: Fields, kept: Mapping[str, Any]) -> Reader:
    """Stacked columns move into their stacks, also in ``kept``, so that they are held once."""
    held = kept["columns"]
    edges = whole_columns(fields, _columns(held), kept["edges"]).edges  # it checks the stacks
    for name, column in number_columns(fields.names(), held, edges).items():
        held[name] = column.label, column.numbers(np.arange(column.length))
    stacks = {}
    for index, entry in enumerate(fields.entries):
        if isinstance(entry, str):
            continue
        arrays = [held[name][1] for name in entry]
        arrays = [array.array() if isinstance(array, Layer) else array for array in arrays]
        stacks[index] = stacked(arrays)
        for place, (name, array) in enumerate(zip(entry, arrays, strict=True)):
            layer = Layer(stacks[index], place, array.dtype, held[name][0])
            if layer.equals(array):
                held[name] = layer.label, layer
    return StackReader(fields, _columns(held), edges, stacks)


def _columns(held: Mapping[str, tuple[str, Any]]) -> dict[str, Column]:
    def column(label: str, rows: Any) -> Column:
        if isinstance(rows, Layer):
            return rows
        return MemoryColumn(RaggedRows(*rows) if isinstance(rows, tuple) else rows, label)

    return {name: column(*pair) for name, pair in held.items()}
