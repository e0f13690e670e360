"""Parquet and Arrow files as one table, which is read a row group at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...errors import DataError, warn
from ...rows.ranges import edges_of, range_of
from ...runtime.threads import in_threads
from ..tabular import CellError, Cells, Kind, plain_name
from .arrow import ArrowTable, column_of
from .arrow_cells import taken
from .base import ColumnPosition, Wanted, place_among
from .files import PARQUET, Part
from .joining import Piece
from .members import Member, find_member
from .parquet import Footers, ParquetFile
from .stored import ArrowFile, StoredFile

_REMOTE_READS_AT_ONCE = 8
_FILLS = {"f": 'float("nan")', "O": '""'}
_ONLY_ITS_FILES = "or name only the files that belong to the table."


class Group(NamedTuple):
    """A row group, or an Arrow file."""

    part: int
    number: int
    kept: bytes | None = None  # a bit for each row, unless the filter keeps them all

    def stored_rows(self) -> np.ndarray | None:
        if self.kept is None:
            return None
        return np.flatnonzero(np.unpackbits(np.frombuffer(self.kept, np.uint8)).view(bool))


class PartsTable(ArrowTable):
    """Its columns are its first file's, those that folders name, and then those of other files.

    Columns are matched by name. Negative positions do not count the last kind.
    Opening it reads only the files' schemas. Its rows are those of its ``groups``.
    """

    def __init__(self, label: str, parts: Sequence[Part]) -> None:
        self.is_remote = any(part.is_remote for part in parts)
        self.files = list(self.each(partial(_opened, footers=Footers()), parts))
        names: list[str] = []
        stored = [tuple(file.schema.names) for file in self.files]
        folders = [part.partitions for part in parts]
        matched = {
            own: _matched(own, names) for own in dict.fromkeys([stored[0], *map(tuple, folders)])
        }
        self._first_width = len(names)
        matched |= {own: _matched(own, names) for own in dict.fromkeys(stored)}
        super().__init__(label, names)
        self._in_files = [matched[own] for own in stored]
        self._in_folders = [
            {place: list(own.values())[at] for place, at in matched[tuple(own)].items()}
            for own in folders
        ]
        self.groups = [
            Group(part, number)
            for part, file in enumerate(self.files)
            for number in range(file.group_count)
        ]
        firsts: dict[Any, int] = {}
        # Older pyarrow cannot hash a schema that has metadata.
        schemas = (file.schema.remove_metadata() for file in self.files)
        self._first_alike = [firsts.setdefault(schema, at) for at, schema in enumerate(schemas)]
        self._found: dict[Hashable, tuple[list[Member | None], tuple[Member, ...]]] = {}
        self._uses: Counter[int] = Counter()
        self._loaded: dict[int, list[Piece]] = {}

    def each(self, work: Any, items: Sequence[Any]) -> Iterator[Any]:
        """``map``, with several requests under way where the files are remote."""
        if self.is_remote and len(items) > 1:
            return in_threads(work, items, _REMOTE_READS_AT_ONCE)
        return map(work, items)

    def choose(self, groups: list[Group]) -> None:
        self.groups = groups
        for name in ("lengths", "edges"):
            vars(self).pop(name, None)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.fromiter(map(self.length_of, self.groups), np.int64)

    @cached_property
    def edges(self) -> np.ndarray:
        """Where each group's rows start."""
        return edges_of(self.lengths)

    def length_of(self, group: Group) -> int:
        if group.kept is None:
            return int(self.files[group.part].length(group.number))
        return int.from_bytes(group.kept, "little").bit_count()

    def place(self, name: str, argument: str) -> int:
        if isinstance(name, ColumnPosition) and int(name) < 0:
            return place_among(self._by_name, self._first_width, name, argument, self.label)
        try:
            return super().place(name, argument)
        except DataError as error:
            for level in PurePath(self.files[0].part.path).parent.parts:
                key, is_pair, _ = level.partition("=")
                if is_pair and plain_name(key) == plain_name(name) and key not in self.names:
                    raise DataError(
                        f"{error} The folder {level!r} gives a column only below the folder that "
                        f"you name, or in a pattern. Write it as {f'[{level[0]}]{level[1:]}'!r}."
                    ) from None
            raise

    def where(self, row: int) -> str:
        group = self.groups[index := int(range_of(self.edges, np.array(row)))]
        file, kept, within = self.files[group.part], group.stored_rows(), row - self.edges[index]
        before = sum(map(file.length, range(group.number)))
        stored = before + (within if kept is None else kept[within])
        return f"row {stored} of {file.label}" if len(self.files) > 1 else f"row {stored}"

    def member(self, part: int, place: int) -> Member | None:
        """Where a file stores a column, if it does."""
        column, name = self.address(place)
        if (own := self._in_files[part].get(column)) is None:
            return None
        path = find_member(self.files[part].schema.field(own).type, name)
        return None if path is None else Member(own, path)

    def empty(self, part: int, place: int) -> Piece:
        """No rows, of the type that a file gives the column."""
        file = self.files[part]
        if (member := self.member(part, place)) is None:
            return self._unstored(part, place, 0)
        return Piece(file.empty(member), file.label)

    def batches(
        self, group: Group, places: Sequence[int], rows: np.ndarray | None = None
    ) -> Iterator[list[Piece]]:
        """The group's rows, or these ascending ones of them, with a piece for each place."""
        file, kept = self.files[group.part], group.stored_rows()
        members, stored = self._members_of(group.part, tuple(places))
        if not stored:
            count = self.length_of(group) if rows is None else len(rows)
            yield [self._unstored(group.part, place, count) for place in places]
            return
        if kept is not None:
            rows = kept if rows is None else kept[rows]
        start, stop = 0, None if rows is None else int(rows[-1]) + 1
        for arrays in file.batches(group.number, stored, stop):
            count = length = len(arrays[0])
            if rows is not None:
                first, after = np.searchsorted(rows, [start, start + length]).tolist()
                if 0 < (count := after - first) < length:
                    arrays = [taken(array, rows[first:after] - start) for array in arrays]
            start, found = start + length, iter(arrays)
            if count:
                yield [
                    Piece(next(found), file.label)
                    if member
                    else self._unstored(group.part, place, count)
                    for place, member in zip(places, members, strict=True)
                ]

    def _members_of(
        self, part: int, places: tuple[int, ...]
    ) -> tuple[list[Member | None], tuple[Member, ...]]:
        """For each place, and those that are stored. Files of one schema share the answer."""
        if (found := self._found.get(key := (self._first_alike[part], places))) is None:
            members = [self.member(part, place) for place in places]
            found = self._found[key] = members, tuple(filter(None, members))
        return found

    def _unstored(self, part: int, place: int, count: int) -> Piece:
        origin, folders = self.files[part].label, self._in_folders[part]
        if place not in folders:
            return Piece(pa.nulls(count), origin, is_absent=True)
        return Piece(pa.repeat(pa.scalar(folders[place], pa.large_string()), count), origin, True)

    def folder_value(self, part: int, place: int) -> str | None:
        return self._in_folders[part].get(place)

    def is_in_folders(self, place: int) -> bool:
        """Whether only the names of folders give the column."""
        return place < len(self.names) and not any(place in own for own in self._in_files)

    def folder_cells(self, place: int, wanted: Wanted, fill: Any) -> tuple[Kind, Cells]:
        """A cell for each file. All of them settle the type, whichever the filter keeps."""
        pieces = [self._unstored(part, place, 1) for part in range(len(self.files))]
        try:
            return column_of(pieces, wanted, fill)
        except CellError as error:
            name = self.names[place]
            raise error.of_column(name).located(
                self.column_label(name), lambda part: f"the path {self.files[part].label}"
            ) from None

    def lacking(self, place: int) -> str | None:
        """Words that name a file without the column, if one with rows is among the groups."""
        parts = range(len(self.files))
        having = [p for p in parts if place in self._in_folders[p] or self.member(p, place)]
        if len(having) == len(parts):
            return None
        without = {group.part for group in self.groups if self.length_of(group)}.difference(having)
        if not without:
            return None
        return (
            f"{self.files[having[0]].label} has a column {self.name_at(place)!r}, but "
            f"{self.files[min(without)].label} has none"
        )

    def report_lacking(self, name: str, kind: Kind, fill: Any, stream: bool = False) -> None:
        """Floats and text in memory get only a warning, since programs rely on their gaps."""
        if fill is not None or not (lacking := self.lacking(self.place(name, "fields"))):
            return
        example = "[]" if kind.shape is None else _FILLS.get(kind.dtype.kind, "0")
        words = (
            f"{lacking}, so its rows have missing values there. Say what those become with "
            f"fill={{{str(name)!r}: {example}}}, {_ONLY_ITS_FILES}"
        )
        if stream or kind.shape is None or kind.dtype.kind not in "fO":
            raise DataError(words)
        warn(words)

    def warn_if_lacking(self, place: int, outcome: str) -> None:
        if lacking := self.lacking(place):
            warn(f"{lacking}, so {outcome}. Add the column there, {_ONLY_ITS_FILES}")

    def column(self, name: str, wanted: Wanted, fill: Any) -> tuple[Kind, Cells]:
        kind, cells = super().column(name, wanted, fill)
        self.report_lacking(name, kind, fill)
        return kind, cells

    def load(self, places: Sequence[int]) -> None:
        """Read these columns. A place comes once for each time that it will be asked for."""
        self._uses = Counter(places)
        self._loaded = {place: [] for place in places}
        if not places:
            return
        read = self.each(lambda group: list(self.batches(group, list(self._loaded))), self.groups)
        by_part: list[list[list[Piece]]] = [[] for _ in self.files]
        for group, batches in zip(self.groups, read, strict=True):
            by_part[group.part] += batches
        for part, batches in enumerate(by_part):
            for at, (place, pieces) in enumerate(self._loaded.items()):
                pieces += [batch[at] for batch in batches] or [self.empty(part, place)]

    def _types_at(self, place: int) -> list[Any]:
        pairs = zip(self.files, self._in_files, strict=True)
        return [file.schema.field(own[place]).type for file, own in pairs if place in own]

    def _read(self, place: int, wanted: Wanted, fill: Any) -> tuple[Kind, Cells]:
        pieces = self._pieces(place)
        if self.is_in_folders(place):
            kind, cells = self.folder_cells(place, wanted, fill)
            parts = np.array([group.part for group in self.groups], np.int64)
            return kind, cells.take(parts.repeat(self.lengths))
        return column_of(pieces, wanted, fill)

    def _pieces(self, place: int) -> list[Piece]:
        """A column is let go at its last use."""
        self._uses[place] -= 1
        return list(self._loaded[place]) if self._uses[place] else self._loaded.pop(place)


def _opened(part: Part, footers: Footers) -> StoredFile:
    return ParquetFile(part, footers) if part.format == PARQUET else ArrowFile(part)


def _matched(own: Sequence[str], names: list[str]) -> dict[int, int]:
    """From a place in ``names`` to one in ``own``. Names that are new are added to ``names``."""
    found: dict[int, int] = {}
    left = dict(enumerate(own))
    for spelling in (str, plain_name):
        free: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            if place not in found:
                free.setdefault(spelling(name), []).append(place)
        for index, name in list(left.items()):
            if places := free.get(spelling(name)):
                found[places.pop(0)] = index
                del left[index]
    found.update(enumerate(left, len(names)))
    names += left.values()
    return found
