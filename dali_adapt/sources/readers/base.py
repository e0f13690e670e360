"""A reader: an unchanging view of a dataset, as the loader reads it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from ...errors import DataError
from ...order.shuffle import Draw
from ...rows.dtypes import BFLOAT16, OBJECT, RowType
from ...rows.fields import Fields
from ...rows.ranges import Picked, range_of
from ...runtime.buffers import Allocate
from ...storage.files import WatchedFile
from ..column import Column, band_starts

# From columns that share their rows, the height of a block in each segment; None for "any".
# The integer is the fewest rows that a block should have.
BlockHeights = Callable[[Sequence[Column], int], np.ndarray | None]


class Keeper(Protocol):
    def pick(self, column: Column, rows: np.ndarray) -> Picked | None:
        """The rows from memory, or None if they are not kept."""


@dataclass
class ReadContext:
    """What one slab is read with."""

    allocate: Allocate = np.empty
    draw: Draw = field(default_factory=Draw)
    keeper: Keeper | None = None
    _checked: set[WatchedFile] = field(default_factory=set)

    def pick(self, column: Column, rows: np.ndarray) -> Picked:
        for file in column.files(rows):
            if file not in self._checked:
                file.check(column.label)
                self._checked.add(file)
        if self.keeper is not None and (kept := self.keeper.pick(column, rows)) is not None:
            return kept
        return column.pick(rows, self.allocate)


class Reader(ABC):
    """Thread-safe. An epoch keeps its first reader, whatever happens to the dataset."""

    reads_ahead = True  # False where users expect changes made between epochs to show
    most_read_seconds: float | None = None  # for one slab, where small rows can be slow to read
    has_clips = False  # whether one stored row may serve several samples

    def __init__(self, fields: Fields, edges: np.ndarray, types: Sequence[RowType | None]) -> None:
        self.fields = fields
        self.edges = edges  # of its own parts: files, groups or datasets
        self.length = int(edges[-1])
        self.types = list(types)  # of each slot; None where only reading tells
        self.constant_slots: frozenset[int] = frozenset()

    @abstractmethod
    def fetch(self, rows: np.ndarray, slots: Sequence[int], context: ReadContext) -> list[Picked]:
        """The rows of each slot. They are in range, but in any order and perhaps repeated."""

    def stored_rows(
        self, rows: np.ndarray, slots: Sequence[int], draw: Draw | None
    ) -> Iterator[tuple[Column, np.ndarray]]:
        """The rows of columns that ``fetch`` would read: in one epoch, or with no draw in any."""
        return iter(())

    def block_keys(self, rows: np.ndarray, heights: BlockHeights, least: int = 1) -> np.ndarray:
        """Numbers from 0 up to ``key_limit``, equal for rows that are best decoded together."""
        return rows

    @property
    def key_limit(self) -> int:
        return self.length

    def segment_edges(self) -> np.ndarray:
        """Where one run of related rows ends and the next begins."""
        return self.edges

    def columns(self) -> list[Column]:
        return []

    def plain(self) -> ColumnReader | None:
        """The reader of columns that this one is, row for row."""
        return None

    def over(self, replace: Callable[[Reader], Reader]) -> Reader:
        """This reader with each part that has no clips replaced."""
        return replace(self)

    def identity(self) -> Iterator[bytes]:
        """What tells this data from other data, wherever it is. Saved states hold a digest."""
        yield b"%d" % self.length

    def is_current(self) -> bool:
        """Whether the dataset is still as it was when this reader was made."""
        return True

    def label(self, slot: int) -> str:
        return self.fields.label(slot)

    def routes(self, slot: int) -> Iterator[tuple[str, Column | None]]:
        """How a slot is stored and read, in words, with the column that each line is about."""
        return iter(())

    def stored_at(self, slot: int, row: int) -> str:
        """Where a row lies, in words, if its number and the slot's label do not tell."""
        return ""

    def release(self) -> None:
        """Close files and connections. They are opened again when needed."""
        for column in self.columns():
            for file in column.files():
                file.release()

    @property
    def slots(self) -> range:
        return range(len(self.fields))


class Located(NamedTuple):
    """Where a field is: in a column, or in one member of a column of records."""

    column: Column
    row_type: RowType
    label: str
    member: str | None = None
    per_segment: bool = False  # the column has one row for each segment

    @classmethod
    def whole(cls, column: Column) -> Located:
        return cls(column, column.row_type, column.label)


class NamedReader(Reader):
    """Reads each name once, and makes the slots from those."""

    @abstractmethod
    def fetch_named(
        self, rows: np.ndarray, names: Sequence[str], context: ReadContext
    ) -> dict[str, Picked]: ...

    def fetch(self, rows: np.ndarray, slots: Sequence[int], context: ReadContext) -> list[Picked]:
        named = self.fetch_named(rows, self.fields.names(slots), context)
        return fill_slots(self.fields, slots, named, context.allocate)


class ColumnReader(NamedReader):
    """Reads fields that are stored as columns."""

    def __init__(self, fields: Fields, located: Mapping[str, Located], edges: np.ndarray) -> None:
        self._located = located
        types = [
            slot_type(entry, {name: located[name].row_type for name in fields.names([slot])})
            for slot, entry in enumerate(fields.entries)
        ]
        super().__init__(fields, edges, types)
        self.constant_slots = frozenset(
            slot for slot in self.slots if all(located[n].per_segment for n in fields.names([slot]))
        )

    def fetch_named(
        self, rows: np.ndarray, names: Sequence[str], context: ReadContext
    ) -> dict[str, Picked]:
        picked = {column: context.pick(column, at) for column, at in self._stored(rows, names)}
        named = {}
        for name in names:
            column, _, _, member, _ = self._located[name]
            found = picked[column]
            named[name] = found if member is None else Picked(found.base[member], found.rows, True)
            picked[column] = found._replace(borrowed=True)  # a second user has to copy
        return named

    def stored_rows(
        self, rows: np.ndarray, slots: Sequence[int], draw: Draw | None
    ) -> Iterator[tuple[Column, np.ndarray]]:
        return self._stored(rows, self.fields.names(slots))

    def block_keys(self, rows: np.ndarray, heights: BlockHeights, least: int = 1) -> np.ndarray:
        chosen = heights(self.row_columns(), least)
        return rows if chosen is None else band_starts(self.edges, chosen, rows)

    def row_columns(self) -> list[Column]:
        return list(dict.fromkeys(f.column for f in self._located.values() if not f.per_segment))

    def plain(self) -> ColumnReader:
        return self

    def identity(self) -> Iterator[bytes]:
        yield from super().identity()
        for column in self.columns():
            yield from column.identity()

    def columns(self) -> list[Column]:
        return list(dict.fromkeys(found.column for found in self._located.values()))

    def label(self, slot: int) -> str:
        entry = self.fields.entries[slot]
        return self._located[entry].label if isinstance(entry, str) else super().label(slot)

    def routes(self, slot: int) -> Iterator[tuple[str, Column | None]]:
        columns = dict.fromkeys(self._located[name].column for name in self.fields.names([slot]))
        return ((route, column) for column in columns for route in column.described())

    def stored_at(self, slot: int, row: int) -> str:
        column, at = next(self._stored(np.array([row]), self.fields.names([slot])))
        return column.stored_at(int(at[0]))

    def _stored(
        self, rows: np.ndarray, names: Sequence[str]
    ) -> Iterator[tuple[Column, np.ndarray]]:
        wanted = {self._located[name].column: self._located[name].per_segment for name in names}
        for column, per_segment in wanted.items():
            yield column, range_of(self.edges, rows) if per_segment else rows


def slot_type(entry: str | tuple[str, ...], types: Mapping[str, RowType]) -> RowType:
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


def fill_slots(
    fields: Fields, slots: Sequence[int], named: dict[str, Picked], allocate: Allocate
) -> list[Picked]:
    """Named rows as the slots of a batch. No two slots share memory."""
    filled = []
    for slot in slots:
        entry = fields.entries[slot]
        if isinstance(entry, str):
            filled.append(named[entry])
            named[entry] = named[entry]._replace(borrowed=True)
            continue
        parts = {name: named[name] for name in entry}
        dtype, shape, _ = slot_type(
            entry, {n: RowType(p.dtype, p.row_shape) for n, p in parts.items()}
        )
        stack = allocate((parts[entry[0]].length, *shape), dtype)
        for place, name in enumerate(entry):
            parts[name].gather_into(stack[..., place])
        filled.append(Picked(stack))
    return filled


def require_equal_lengths(lengths: Mapping[str, int], place: str) -> int:
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name!r} has {length:,}" for name, length in lengths.items())
        raise DataError(
            f"The fields of {place} differ in their number of rows: {listed}. "
            "Rows are matched by position, so choose fields of one length."
        )
    return next(iter(lengths.values()))
