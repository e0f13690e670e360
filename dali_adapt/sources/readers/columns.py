"""Readers of fields that are read by name, from columns or otherwise, and may be stacked."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from ...errors import DataError
from ...order.shuffle import EpochSeed
from ...rows.dense import DenseRows
from ...rows.dtypes import BFLOAT16, OBJECT, RowType
from ...rows.fields import Fields
from ...rows.ragged import RaggedRows
from ...rows.ranges import range_of
from ...rows.slab import Rows
from ..column import Column
from .base import ChooseBlocks, ReadContext, Reader
from .numbers import no_rows_error, number_columns


class Located(NamedTuple):
    """Where a field is: in a column, or in one member of a column of records."""

    column: Column
    row_type: RowType
    label: str
    member: str | None = None
    per_segment: bool = False  # the column has one row for each segment


class NamedReader(Reader):
    """Reads each name once, and makes the fields from those."""

    @abstractmethod
    def fetch_named(
        self, rows: np.ndarray, names: Sequence[str], context: ReadContext
    ) -> dict[str, Rows]: ...

    def fetch(self, rows: np.ndarray, wanted: Sequence[int], context: ReadContext) -> list[Rows]:
        named = self.fetch_named(rows, self.fields.names(wanted), context)
        fetched = []
        for entry in (self.fields.entries[index] for index in wanted):
            if isinstance(entry, str):
                fetched.append(named[entry])
                named[entry] = named[entry].lent()  # no two fields share memory
                continue
            dtype, shape, _ = field_type(entry, {name: named[name].row_type for name in entry})
            stack = context.allocate((len(rows), *shape), dtype)
            for place, name in enumerate(entry):
                cast(DenseRows, named[name]).gather_into(stack[..., place])
            fetched.append(DenseRows(stack))
        return fetched


class ColumnReader(NamedReader):
    """Reads fields that are stored as columns. It computes "#row" and "#segment" if those are
    among the fields and not in ``located``."""

    is_superseded = False  # by its source's refresh()

    def __init__(self, fields: Fields, located: Mapping[str, Located], edges: np.ndarray) -> None:
        computed = number_columns(fields.names(), located, edges)
        self.located = located = {**located, **whole_located(computed)}
        types = {name: found.row_type for name, found in located.items()}
        super().__init__(fields, edges, [field_type(entry, types) for entry in fields.entries])
        self.columns = list(dict.fromkeys(found.column for found in located.values()))
        for index, entry in enumerate(fields.entries):
            if isinstance(entry, str):
                self.labels[index] = located[entry].label
            if all(located[name].per_segment for name in fields.names([index])):
                self.constant_fields |= {index}

    def with_constants(self, names: Collection[str]) -> ColumnReader:
        """Itself, once it has noted which names the user has called constants."""
        for index in self.all_fields:
            if all(n in names or self.located[n].per_segment for n in self.fields.names([index])):
                self.constant_fields |= {index}
        return self

    def fetch_named(
        self, rows: np.ndarray, names: Sequence[str], context: ReadContext
    ) -> dict[str, Rows]:
        picked = {column: context.pick(column, at) for column, at in self._stored(rows, names)}
        named = {}
        for name in names:
            column, row_type, _, member, _ = self.located[name]
            named[name] = found = picked[column]
            if member is not None and isinstance(found, DenseRows):
                own = DenseRows(found.base[member], found.indices, borrowed=True)
                named[name] = RaggedRows.of(own.gather()) if row_type.ragged else own
            picked[column] = found.lent()  # a second user has to copy
        return named

    def stored_rows(
        self, rows: np.ndarray, wanted: Sequence[int], seed: EpochSeed | None
    ) -> Iterator[tuple[Column, np.ndarray]]:
        return self._stored(rows, self.fields.names(wanted))

    def block_keys(self, rows: np.ndarray, choose: ChooseBlocks, least: int = 1) -> np.ndarray:
        blocks = choose(self.row_columns(), least)
        return rows if blocks is None else blocks.start_of(rows)

    def row_columns(self) -> list[Column]:
        return list(dict.fromkeys(f.column for f in self.located.values() if not f.per_segment))

    def identity(self) -> Iterator[bytes]:
        yield from super().identity()
        for column in self.columns:
            yield from column.identity()

    def is_current(self) -> bool:
        return not self.is_superseded

    def describe(self, index: int) -> Iterator[tuple[str, Column | None]]:
        columns = dict.fromkeys(self.located[name].column for name in self.fields.names([index]))
        return ((route, column) for column in columns for route in column.described())

    def stored_at(self, index: int, row: int) -> str:
        column, at = next(self._stored(np.array([row]), self.fields.names([index])))
        return column.stored_at(int(at[0]))

    def _stored(
        self, rows: np.ndarray, names: Sequence[str]
    ) -> Iterator[tuple[Column, np.ndarray]]:
        wanted = {self.located[name].column: self.located[name].per_segment for name in names}
        for column, per_segment in wanted.items():
            yield column, range_of(self.edges, rows) if per_segment else rows


def whole_columns(
    fields: Fields, columns: Mapping[str, Column], edges: np.ndarray | None = None
) -> ColumnReader:
    """A reader with a column for each stored name. With no ``edges``, they are one segment."""
    if columns:
        length = require_equal_lengths({n: c.length for n, c in columns.items()}, "the arrays")
        edges = np.array([0, length]) if edges is None else edges
    if edges is None:
        raise no_rows_error(fields.names())
    return ColumnReader(fields, whole_located(columns), edges)


def whole_located(columns: Mapping[str, Column]) -> dict[str, Located]:
    return {name: Located(c, c.row_type, c.label) for name, c in columns.items()}


def field_type(entry: str | tuple[str, ...], types: Mapping[str, RowType]) -> RowType:
    if isinstance(entry, str):
        return types[entry]
    first = types[entry[0]]
    for name in entry:
        if types[name].dtype in (OBJECT, BFLOAT16) or types[name].shape != first.shape:
            beside = "" if name == entry[0] else f" and {entry[0]!r} is {first}"
            raise DataError(
                f"The fields {list(entry)} cannot be stacked: {name!r} is {types[name]}{beside}. "
                "A stack takes numbers of one shape; list the others apart."
            )
    return RowType(np.result_type(*(types[n].dtype for n in entry)), (*first.shape, len(entry)))


def require_equal_lengths(lengths: Mapping[str, int], place: str) -> int:
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name!r} has {length:,}" for name, length in lengths.items())
        raise DataError(
            f"The fields of {place} differ in their number of rows: {listed}. "
            "Rows are matched by position, so choose fields of one length."
        )
    return next(iter(lengths.values()))
