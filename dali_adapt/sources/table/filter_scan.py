"""Applying ``filter=`` to files: first to their folders and footers, and then to their rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from .base import Wanted
from .filtering import RowFilter, parsed_column, wanted_for
from .members import Member
from .parquet import ParquetFile
from .parts import Group, PartsTable


def kept_groups(
    table: PartsTable, row_filter: RowFilter, types: Mapping[str, Wanted]
) -> list[Group]:
    """Those with rows that the filter keeps. Only the filter's own columns are read."""
    scan = _Scan(table, row_filter, types)
    for place in table.mentioned(row_filter).values():
        table.warn_if_lacking(place, "filter sees missing values there, and may drop all its rows")
    possible = [group for part in range(len(table.files)) for group in scan.possible_groups(part)]
    return [group for group in table.each(scan.filtered, possible) if group is not None]


class _Scan:
    def __init__(
        self, table: PartsTable, row_filter: RowFilter, types: Mapping[str, Wanted]
    ) -> None:
        self._table, self._filter = table, row_filter
        self._places = table.mentioned(row_filter)
        self._in_folders = {
            name: parsed_column(*table.folder_cells(place, wanted_for(name, types), None))
            for name, place in self._places.items()
            if table.is_in_folders(place)
        }
        # What a column is taken for in the files that lack it.
        self._types: dict[str, Any] = {}
        for part in range(len(table.files)):
            for name, member in self._members(part).items():
                if name not in self._types:
                    self._types[name] = table.files[part].empty(member).type

    def possible_groups(self, part: int) -> list[Group]:
        file, members, constants = self._table.files[part], self._members(part), self._same(part)
        numbers = list(range(file.group_count))
        if not members:
            return [Group(part, n) for n in numbers if self._marks({}, constants, 1)[0]]
        empty = {name: file.empty(member) for name, member in members.items()}
        self._marks(empty, constants, 0)  # a filter that does not fit fails here, whatever is kept
        # Statistics go by the names that the file has, and say nothing of structs as a whole.
        if isinstance(file, ParquetFile) and all(
            file.schema.field(member.column).name == name and not member.path
            for name, member in members.items()
        ):
            columns = {**empty, **constants}
            schema = pa.schema({name: column.type for name, column in columns.items()})
            numbers = file.possible_groups(self._filter, members.values(), schema, constants)
        return [Group(part, number) for number in numbers]

    def filtered(self, group: Group) -> Group | None:
        if not (members := self._members(group.part)):
            return group
        file, constants = self._table.files[group.part], self._same(group.part)
        pieces = [
            self._marks(dict(zip(members, arrays, strict=True)), constants, len(arrays[0]))
            for arrays in file.batches(group.number, list(members.values()))
        ]
        marks = np.concatenate([np.empty(0, bool), *pieces])
        if not marks.any():
            return None
        return group if marks.all() else group._replace(kept=np.packbits(marks).tobytes())

    def _members(self, part: int) -> dict[str, Member]:
        found = {}
        for name, place in self._places.items():
            if (member := self._table.member(part, place)) is not None:
                is_whole = place < len(self._table.names)  # so also a struct that stands for bytes
                found[name] = (
                    Member(member.column, (), self._filter.mentions) if is_whole else member
                )
        return found

    def _same(self, part: int) -> dict[str, Any]:
        """A scalar for each column that the file does not store."""
        found = {}
        for name in self._places.keys() - self._members(part).keys():
            if name in self._in_folders:
                found[name] = self._in_folders[name][part]
            else:
                text = self._table.folder_value(part, self._places[name])
                found[name] = self._filter.scalar(text, self._types[name], name, self._table.label)
        return found

    def _marks(self, stored: dict[str, Any], constants: dict[str, Any], length: int) -> np.ndarray:
        columns = {**stored, **{name: pa.repeat(one, length) for name, one in constants.items()}}
        return self._filter.marks(columns, length, self._table.label, self._table.names)
