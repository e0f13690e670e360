"""Tables whose columns have types of their own: Arrow, Parquet and pandas."""

from __future__ import annotations

import contextlib
import datetime
import decimal
import itertools
import uuid
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from operator import add
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ...errors import DataError, nearest_first
from ...rows.dtypes import OBJECT
from ..tabular import TEXT, TIME, CellError, Cells, Kind, plain_name
from .arrow_cells import cells_of, is_binary, is_coded_text, is_text, meaning, plain, taken
from .base import ColumnPosition, Table, Wanted, as_wanted, is_for_text
from .filtering import RowFilter
from .joining import Piece, Reading, joined
from .members import cuts, find_member, member_names, member_of, path_names
from .parsing import DecimalClues, parse_cells
from .texts import shared_texts

_BYTES_WORTH_RETURNING = 1 << 20
_MOST_DECIMAL_DIGITS = 76


class ArrowTable(Table):
    """The places after those of its columns stand for the members that have been asked for."""

    def __init__(self, label: str, names: Sequence[str]) -> None:
        self.label = label
        self.names = names
        self._members: list[tuple[int, str]] = []

    @abstractmethod
    def _types_at(self, place: int) -> list[Any]:
        """The types that a column is stored with."""

    @abstractmethod
    def _pieces(self, place: int) -> list[Piece]: ...

    def place(self, name: str, argument: str) -> int:
        try:
            return super().place(name, argument)
        except DataError:
            if (address := self._member_named(name, argument)) is None:
                raise
        if address not in self._members:
            self._members.append(address)
        return len(self.names) + self._members.index(address)

    def address(self, place: int) -> tuple[int, str | None]:
        """A column, and the name of a member within it."""
        return (place, None) if place < len(self.names) else self._members[place - len(self.names)]

    def name_at(self, place: int) -> str:
        column, member = self.address(place)
        return self.names[column] + ("" if member is None else f".{member}")

    def members_to_list(self, place: int) -> list[str]:
        """The names of a struct's members, unless it stands for a file's bytes."""
        name = self.names[place]
        structs = [
            k for k in self._types_at(place) if types.is_struct(k) and not find_member(k, None)
        ]
        found = (one for kind in structs for one in member_names(name, kind))
        is_ambiguous = self.names.count(name) > 1
        return [] if is_ambiguous else [n for n in dict.fromkeys(found) if n not in self.names]

    def mentioned(self, row_filter: RowFilter) -> dict[str, int]:
        """The columns and members that a filter may name, with their places."""
        names = [name for name in self.names if row_filter.mentions(name)]
        for place, name in enumerate(self.names):
            if row_filter.mentions_member_of(name):
                own = (one for kind in self._types_at(place) for one in member_names(name, kind))
                names += filter(row_filter.mentions, own)
        return {name: self.place(name, "filter") for name in names}

    def _member_named(self, name: str, argument: str) -> tuple[int, str] | None:
        for head, rest in cuts(name):
            if rest is None or plain_name(head) not in map(plain_name, self.names):
                continue
            with self._located(head):
                kinds = self._types_at(place := super().place(head, argument))
            if any(find_member(kind, rest) is not None for kind in kinds):
                return place, rest
            if own := [n for k in kinds if types.is_struct(k) for n in member_names(head, k)]:
                raise DataError(
                    f"{argument} names {name!r}, but {self.column_label(head)} has no such member. "
                    f"It has {nearest_first(name, dict.fromkeys(own))}."
                )
        return None

    def _read(self, place: int, wanted: Wanted, fill: Any) -> tuple[Kind, Cells]:
        return column_of(self._pieces(place), wanted, fill)

    def _stored(self, place: int) -> Cells:
        return keys_of(self._pieces(place))


class MemoryTable(ArrowTable):
    """``column_at`` gives the Arrow column at a place."""

    def __init__(self, label: str, names: Sequence[str], column_at: Callable[[int], Any]) -> None:
        super().__init__(label, names)
        self._column_at = column_at
        self._kept: np.ndarray | None = None

    def keep(self, row_filter: RowFilter, length: int) -> None:
        columns = {}
        for name, place in self.mentioned(row_filter).items():
            with self._located(name):
                is_whole = place < len(self.names)
                columns[name] = self._column_at(place) if is_whole else self._member(place)
        self._kept = np.flatnonzero(row_filter.marks(columns, length, self.label, self.names))

    def where(self, row: int) -> str:
        return super().where(row if self._kept is None else int(self._kept[row]))

    def _types_at(self, place: int) -> list[Any]:
        return [self._column_at(place).type]

    def _pieces(self, place: int) -> list[Piece]:
        column = self._member(place)
        return [Piece(column if self._kept is None else taken(column, self._kept))]

    def _member(self, place: int) -> Any:
        place, name = self.address(place)
        column = self._column_at(place)
        return member_of(column, path_names(column.type, find_member(column.type, name) or ()))


def keys_of(pieces: list[Piece]) -> Cells:
    """Cells that are equal where the stored values are."""
    kinds = {piece.column.type for piece in pieces} - {pa.null()}
    if any(types.is_nested(kind) and not types.is_run_end_encoded(kind) for kind in kinds):
        raise CellError("segment_by needs single values. Name a column of those", None)
    exact = _exact_type(kinds)
    if exact is None:
        return column_of(pieces, None, None)[1]
    # As floats or microseconds, two keys could become one.
    chunks = [chunk.cast(exact) for piece in pieces for chunk in _chunks(piece.column)]
    keys = pa.chunked_array(chunks, exact)
    distinct = keys.unique()
    return Cells(pc.index_in(keys, distinct).to_numpy(), coded=distinct)


def _chunks(column: Any) -> list[Any]:
    return list(getattr(column, "chunks", [column]))


def _exact_type(kinds: set[Any]) -> Any:
    """One that tells all keys apart, where their cells would not."""
    if len(kinds) == 1 and getattr(next(iter(kinds)), "unit", None) == "ns":
        return next(iter(kinds))
    scales = [kind.scale for kind in kinds if types.is_decimal(kind)]
    if scales and all(types.is_decimal(kind) or types.is_integer(kind) for kind in kinds):
        return pa.decimal256(_MOST_DECIMAL_DIGITS, max(scales))
    return None


def column_of(pieces: list[Piece], wanted: Wanted, fill: Any) -> tuple[Kind, Cells]:
    """It empties ``pieces``, so that each is freed as soon as it has been read."""
    if wanted is None:
        pieces[:] = _with_text_as_the_first(pieces)
    runs = [list(run) for _, run in itertools.groupby(pieces, _type_of)]
    pieces.clear()
    readings: list[Reading] = []
    for run in runs:
        try:
            readings.append(_reading(run, wanted, fill))
        except CellError as error:
            before = sum(reading.length for reading in readings)
            raise error.renumbered(partial(add, before)) from None
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeError) as error:
            raise CellError(f"{error}. Write it again, with a plain type", None) from None
    return joined(readings, fill is not None)


def _type_of(piece: Piece) -> tuple[Any, bool]:
    return piece.column.type, piece.is_untyped


def _with_text_as_the_first(pieces: list[Piece]) -> list[Piece]:
    """Where only some files hold text, the first file's type stands if it changes no value."""
    stored = (
        p.column.type for p in pieces if not p.is_untyped and p.column.null_count < len(p.column)
    )
    first = next(stored, None)
    if first is None or types.is_dictionary(first):
        return pieces

    def converted(piece: Piece) -> Piece:
        column = piece.column
        if is_text(column.type) != is_text(first) and not types.is_dictionary(column.type):
            with contextlib.suppress(pa.ArrowException):
                cast = column.cast(first)
                is_parsed = types.is_temporal(first) or types.is_float64(first) or piece.is_untyped
                if is_parsed or cast.cast(column.type).equals(column):
                    return piece._replace(column=cast, is_untyped=False)
        return piece._replace(is_untyped=False) if is_text(first) else piece

    return list(map(converted, pieces))


def _reading(run: list[Piece], wanted: Wanted, fill: Any) -> Reading:
    (stored, is_untyped), origin = _type_of(run[0]), run[0].origin
    column = pa.chunked_array([chunk for piece in run for chunk in _chunks(piece.column)], stored)
    run.clear()
    as_text = is_for_text(wanted)
    asks_to_parse = (wanted is not None or is_untyped) and not as_text
    if is_coded_text(stored) and not asks_to_parse:
        return Reading(TEXT, shared_texts(column), "text", f"text in {origin}")
    column = plain(column)
    if column.get_total_buffer_size() > _BYTES_WORTH_RETURNING:
        return_memory()  # of the pieces that it was joined from
    has_digits = isinstance(wanted, str) and types.is_integer(column.type)  # 20240131
    if has_digits or (asks_to_parse and (is_text(column.type) or types.is_null(column.type))):
        texts = column.cast(pa.large_string()).fill_null("")
        kind, cells = parse_cells(texts, wanted, fill, DecimalClues(None, ",", [texts], origin))
        means = {TEXT.name: "text", TIME.name: "date"}.get(kind.name, "number")
    else:
        if as_text and not (is_text(column.type) or is_binary(column.type)):
            try:
                column = column.cast(pa.large_string())
            except pa.ArrowException:
                problem = f"its type, {stored}, cannot be read as text. Leave it out of dtypes"
                raise CellError(problem, None) from None
        kind, cells = cells_of(column, wanted if isinstance(wanted, np.dtype) else None)
        means = meaning(column.type)
    return Reading(*as_wanted(kind, cells, wanted), means, f"{stored} in {origin}")


class FrameTable(MemoryTable):
    def __init__(self, frame: Any) -> None:
        super().__init__("the DataFrame", list(map(str, frame.columns)), self._converted)
        self._frame = frame
        self._labels = set(frame.columns)

    def place(self, name: str, argument: str) -> int:
        """An integer that is a column's label means that column."""
        if isinstance(name, ColumnPosition) and int(name) in self._labels:
            name = str(int(name))
        return super().place(name, argument)

    def _converted(self, place: int) -> Any:
        column = self._frame.iloc[:, place]
        if hasattr(column.array, "sp_values"):
            column = column.sparse.to_dense()
        if isinstance(column.dtype, np.dtype) and not column.dtype.isnative:  # as FITS files give
            column = column.astype(column.dtype.newbyteorder())
        kinds = set(map(type, column)) if column.dtype == OBJECT else set()
        for one, other in ((str, bytes), (datetime.date, datetime.datetime)):
            if one in kinds and any(issubclass(kind, other) for kind in kinds):
                problem = f"it mixes {one.__name__} and {other.__name__}. Give it one type"
                raise CellError(problem, None)
        if column.dtype == OBJECT and any(
            np.ndim(cell) > 1 for cell in column.dropna()[:1] if hasattr(cell, "ndim")
        ):
            column = column.map(_nested, na_action="ignore")
        if uuid.UUID in kinds:
            column = column.map(str, na_action="ignore")
        try:
            try:
                return pa.array(column, from_pandas=True)
            except OverflowError:  # integers beyond int64
                wide = column.map(decimal.Decimal, na_action="ignore")
                return pa.array(wide, from_pandas=True)
        except (pa.ArrowException, ArithmeticError, TypeError, ValueError) as error:
            raise CellError(f"{error}. Give the column values of one type", None) from None


def return_memory() -> None:
    """pyarrow keeps what it has freed, and NumPy cannot use that."""
    pa.default_memory_pool().release_unused()


def _nested(array: Any) -> Any:
    """Arrow takes arrays of one axis only."""
    return np.asarray(array) if array.ndim < 2 else [_nested(inner) for inner in array]
