"""``stream=True``: what is found out when the source is made, and the reader that rests on it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import add
from typing import Any, cast

import numpy as np

from ...errors import DataError
from ...order.shuffle import EpochSeed
from ...rows.dtypes import RowType
from ...rows.fields import Fields
from ...rows.slab import Rows
from ...storage.files import LocalFile, Stamp
from ..column import Column
from ..paths import StorageOptions, reopened
from ..readers.base import ReadContext, Reader
from ..readers.columns import ColumnReader, whole_located
from ..readers.numbers import NumberColumn, number_columns
from ..tabular import INTEGER, CellError, changed_by, series_edges
from .arrow import keys_of
from .arrow_cells import taken
from .base import EXACT_IN_A_FLOAT, ColumnPosition, Wanted, warn_of_rounded_stack
from .files import PARQUET, Part
from .joining import Piece
from .list_shapes import common_shape
from .members import Member
from .numbering import segment_names
from .parquet import ParquetFile
from .parts import Group, PartsTable
from .streamed_columns import Converter, StreamedColumn, StreamedStack
from .witnesses import find_witnesses, pieces_of


def open_stream(
    table: PartsTable,
    fields: Fields,
    names: list[str],
    series: list[str],
    types: Mapping[str, Wanted],
    fills: Mapping[str, Any],
    storage_options: StorageOptions,
) -> tuple[dict[str, Any], Reader]:
    """The plain data that a source keeps and pickles, and its first reader."""
    table.choose([group for group in table.groups if table.length_of(group)])
    columns = {}
    for name in names:
        place, wanted, fill = table.place(name, "fields"), types.get(name), fills.get(name)
        with table._located(name):
            found = [] if table.is_in_folders(place) else find_witnesses(table, place, wanted, fill)
        witnesses = [(row, *piece) for row, piece in found]
        columns[str(name)] = isinstance(name, ColumnPosition), wanted, fill, witnesses
    edges, segments = np.array([0, table.edges[-1]]), None
    if series:
        with table._located(series[0]):
            edges, segments = _segments(table, table.place(series[0], "segment_by"))
    kept = {
        "files": [_saved(cast(ParquetFile, file)) for file in table.files],
        "storage_options": dict(storage_options or {}),
        "groups": list(map(tuple, table.groups)),
        "columns": columns,
        "shapes": {},  # of lists, which the first reader finds
        "edges": edges,
        "segment_names": segments,
    }
    reader = StreamReader(table, fields, kept)
    reader.report_early()
    return kept, reader


def reopened_stream(label: str, fields: Fields, kept: Mapping[str, Any]) -> Reader:
    """It reads the footers again, and nothing else."""
    parts = []
    for path, below, is_remote, stamp, _ in kept["files"]:
        if not is_remote:
            Stamp(*stamp).check(label)
        file = reopened(stamp, kept["storage_options"]) if is_remote else LocalFile(path)
        parts.append(Part(path, PARQUET, below, file))
    table = PartsTable(label, parts)
    for file, (*_, digest) in zip(table.files, kept["files"], strict=True):
        if cast(ParquetFile, file).digest != digest:
            raise DataError(
                f"{file.label} is not the file that this source was made from, so its rows cannot "
                "be trusted. Make the source again."
            )
    table.choose([Group(*group) for group in kept["groups"]])
    return StreamReader(table, fields, kept)


def _saved(file: ParquetFile) -> tuple[Any, ...]:
    part = file.part
    stamp = part.file.saved() if part.is_remote else tuple(part.file.stamp)
    return part.path, part.below, part.is_remote, stamp, file.digest


def _segments(table: PartsTable, place: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Only the first row of each run is kept, and runs that go on in the next piece are joined."""
    firsts, starts = [table.empty(0, place)], [np.empty(0, np.int64)]
    for start, piece in pieces_of(table, place):
        try:  # the name of a folder stands for a type only beside the others
            own = series_edges(keys_of([piece._replace(is_untyped=False)]))[:-1]
        except CellError as error:
            raise error.renumbered(partial(add, start)) from None
        firsts.append(piece._replace(column=taken(piece.column, own)))
        starts.append(start + own)
    rows = np.concatenate([*starts, table.edges[-1:]])
    try:
        keys = keys_of(firsts)
    except CellError as error:
        raise error.renumbered(rows.item) from None
    runs = series_edges(keys)
    return rows[runs], segment_names(table, keys, runs)


class StreamReader(ColumnReader):
    """A stacked field is one column, so that a window keeps it as its batches will have it."""

    def __init__(self, table: PartsTable, fields: Fields, kept: Mapping[str, Any]) -> None:
        self._table, edges = table, kept["edges"]
        self._converters = {
            name: Converter(
                table,
                ColumnPosition(name) if is_position else name,
                wanted,
                fill,
                [(row, Piece(*piece)) for row, *piece in witnesses],
            )
            for name, (is_position, wanted, fill, witnesses) in kept["columns"].items()
        }
        stacks = [i for i, entry in enumerate(fields.entries) if not isinstance(entry, str)]
        in_stacks = dict.fromkeys(fields.names(stacks))
        for name, converter in self._converters.items():
            if converter.row_type.ragged:
                if name not in kept["shapes"]:
                    kept["shapes"][name] = common_shape(table, converter, name in in_stacks)
                if (shape := kept["shapes"][name]) is not None:
                    converter.row_type = RowType(converter.rule.dtype, shape)
        self._single = {n: StreamedColumn(table, one) for n, one in self._converters.items()}
        located = whole_located(self._single)
        super().__init__(fields, located, edges)
        layers: dict[str, Converter | NumberColumn] = {**self._converters}
        layers.update(number_columns(in_stacks, located, edges))
        self._of_field: list[Column] = []
        for index, entry in enumerate(fields.entries):
            if isinstance(entry, str):
                column = self.located[entry].column
            else:
                label = f"the stack of {entry[0]!r} to {entry[-1]!r} of {table.label}"
                row_type = cast(RowType, self.types[index])
                column = StreamedStack(table, [layers[name] for name in entry], label, row_type)
            self._of_field.append(column)
        self.columns = list(dict.fromkeys(self._of_field))
        self.with_lists([name for name, one in self._converters.items() if one.kind.shape is None])
        self.with_segment_names(kept["segment_names"])

    def fetch(self, rows: np.ndarray, wanted: Sequence[int], context: ReadContext) -> list[Rows]:
        picked: dict[Column, Rows] = {}
        fetched = []
        for column in (self._of_field[index] for index in wanted):
            fetched.append(picked[column] if column in picked else context.pick(column, rows))
            picked[column] = fetched[-1].lent()  # no two fields share memory
        return fetched

    def stored_rows(
        self, rows: np.ndarray, wanted: Sequence[int], seed: EpochSeed | None
    ) -> Iterator[tuple[Column, np.ndarray]]:
        return ((column, rows) for column in dict.fromkeys(self._of_field[i] for i in wanted))

    def row_columns(self) -> list[Column]:
        return self.columns

    def describe(self, index: int) -> Iterator[tuple[str, Column | None]]:
        return ((route, self._of_field[index]) for route in self._of_field[index].described())

    def identity(self) -> Iterator[bytes]:
        yield from super().identity()
        digest = hashlib.blake2b(self.edges.tobytes())
        for part, number, kept in self._table.groups:
            footer = cast(ParquetFile, self._table.files[part]).digest
            digest.update(footer + b"%d " % number + (kept or b""))
        yield digest.digest()

    def report_early(self) -> None:
        """The errors and warnings of a table in memory, as far as the footers give them away."""
        for name, converter in self._converters.items():
            self._table.report_lacking(converter.name, converter.kind, converter.fill, stream=True)
            if not converter.rule.takes_missing and converter.kind.shape == ():
                for rows in self._groups_where(converter, _has_nulls):
                    # It raises, unless the filter has left those rows out.
                    self._single[name].pick(rows, np.empty)
        for entry, kind in zip(self.fields.entries, self.types, strict=True):
            if not isinstance(entry, str) and kind is not None and kind.dtype.kind == "f":
                for name in filter(self._converters.__contains__, entry):
                    self._warn_if_rounded(name, kind.dtype)

    def _warn_if_rounded(self, name: str, dtype: np.dtype[Any]) -> None:
        converter = self._converters[name]
        if converter.rule.dtype.kind in "iu" and converter.kind.name == INTEGER.name:
            for rows in self._groups_where(converter, _has_large_integers):
                values = self._single[name].pick(rows, np.empty).gather()
                if not values.dtype.hasobject and changed_by(values, dtype).any():
                    return warn_of_rounded_stack(name, converter.label)

    def _groups_where(self, converter: Converter, test: Any) -> Iterator[np.ndarray]:
        """The rows of each group that ``test`` is true for."""
        table = self._table
        for index, group in enumerate(table.groups):
            member = table.member(group.part, converter.place)
            if test(table.files[group.part], group.number, member):
                start, stop = table.edges[index : index + 2]
                yield np.arange(start, stop if member else start + 1)


def _has_nulls(file: ParquetFile, group: int, member: Member | None) -> bool:
    """A column that is not stored may be missing, or come from the name of a folder."""
    return member is None or file.null_count(group, member) > 0


def _has_large_integers(file: ParquetFile, group: int, member: Member | None) -> bool:
    return member is not None and file.largest_integer(group, member) > EXACT_IN_A_FLOAT
