"""A reader: an unchanging view of a dataset, as the loader reads it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ...order.shuffle import EpochSeed
from ...rows.dtypes import RowType
from ...rows.fields import Fields
from ...rows.slab import Rows
from ...runtime.buffers import Allocate
from ...storage.base import Watched
from ..chunks import Chunking
from ..column import Column
from ..windows import Window, pick_from

# From columns that share their rows, and the fewest rows that a block should have, to the blocks.
# None stands for any.
ChooseBlocks = Callable[[Sequence[Column], int], Chunking | None]
AnyReader = TypeVar("AnyReader", bound="Reader")


@dataclass
class ReadContext:
    """What one slab is read with. Rows may lie in a mapped file until they are gathered, so do
    that within a ``with`` block, at whose end the files are checked."""

    allocate: Allocate = np.empty
    seed: EpochSeed = field(default_factory=EpochSeed)
    windows: Sequence[Window] = ()
    rows_on: Any = None  # from a device, or None for the host, to the slab's rows computed there
    _files: dict[Watched, str] = field(default_factory=dict)  # each with what was read from it

    def pick(self, column: Column, rows: np.ndarray) -> Rows:
        for file in column.files(rows):
            self._files.setdefault(file, column.label)
        return pick_from(self.windows, column, rows, self.allocate)

    def watch(self, file: Watched, label: str) -> None:
        self._files.setdefault(file, label)

    def __enter__(self) -> ReadContext:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):  # which a changed file may have caused
            for file, label in self._files.items():
                file.check(label)


class Reader(ABC):
    """Thread-safe. An epoch keeps its first reader, whatever happens to the dataset.

    A field goes by its ``index`` in a batch, and ``wanted`` lists some of those.
    """

    reads_ahead = True  # False where users expect changes made between epochs to show
    most_read_seconds: float | None = None  # for one slab, where small rows can be slow to read
    asked: object = ()  # as plain data, the arguments that chose its rows within their files
    has_clips = False  # whether one stored row may serve several samples
    rows_in_a_sample = 1  # stored ones, on average, where a sample's type does not tell
    _segment_names: Sequence[Any] | np.ndarray | None = None

    def __init__(self, fields: Fields, edges: np.ndarray, types: Sequence[RowType | None]) -> None:
        self.fields, self.all_fields = fields, range(len(fields))
        self.edges = edges  # of its own parts: files, groups or datasets
        self.length = self.key_limit = int(edges[-1])
        self.types = list(types)  # of each field; None where only reading tells
        self.labels = list(map(fields.label, self.all_fields))
        self.constant_fields: frozenset[int] = frozenset()
        # Their rows could have any length, even if their type says that all happen to have one.
        self.list_fields: frozenset[int] = frozenset()
        self.columns: list[Column] = []

    def with_lists(self, names: Collection[str]) -> Reader:
        """Itself, once it has noted which of its names are ``list_fields``."""
        entries = enumerate(self.fields.entries)
        self.list_fields = frozenset(index for index, entry in entries if entry in names)
        return self

    def with_segment_names(self: AnyReader, names: Sequence[Any] | np.ndarray | None) -> AnyReader:
        """Itself, once it has noted a name for each of its segments."""
        self._segment_names = names
        return self

    @abstractmethod
    def fetch(self, rows: np.ndarray, wanted: Sequence[int], context: ReadContext) -> list[Rows]:
        """The rows of each field. They are in range, but in any order and perhaps repeated."""

    def read(self, rows: np.ndarray, wanted: Sequence[int]) -> list[Rows]:
        """As ``fetch``, but gathered and checked."""
        with ReadContext() as context:
            fetched = self.fetch(rows, wanted, context)
            return [found.grouped((len(rows),), np.empty) for found in fetched]

    def fetch_slab(self, context: ReadContext) -> list[Rows]:
        """Every field of the context's own rows, whose numbers the host need not compute."""
        return self.fetch(context.rows_on(None), self.all_fields, context)

    def stored_rows(
        self, rows: np.ndarray, wanted: Sequence[int], seed: EpochSeed | None
    ) -> Iterator[tuple[Column, np.ndarray]]:
        """The rows of columns that ``fetch`` would read: in one epoch, or with no seed in any."""
        return iter(())

    def block_keys(self, rows: np.ndarray, choose: ChooseBlocks, least: int = 1) -> np.ndarray:
        """Numbers from 0 up to ``key_limit``, equal for rows that are best decoded together."""
        return rows

    def segment_edges(self) -> np.ndarray:
        """Where one run of related rows ends and the next begins."""
        return self.edges

    def segment_names(self) -> list[Any]:
        """One for each segment of ``segment_edges``. It is None where a segment has no name."""
        if (names := self._segment_names) is None:
            return [None] * (len(self.segment_edges()) - 1)
        return names.tolist() if isinstance(names, np.ndarray) else list(names)

    def identity(self) -> Iterator[bytes]:
        """What tells this data from other data, wherever it is. Saved states hold a digest."""
        yield b"%d" % self.length

    def origin(self) -> Iterator[bytes]:
        """Where its rows come from, if the files of its columns do not tell. For ``cache_key``."""
        return iter(())

    def number_as_released(self) -> list[Callable[[], None]]:
        """Have the source number its rows as an earlier release did, where that differs. The
        reader is then not current. Returns what undoes it."""
        return []

    def is_current(self) -> bool:
        """Whether the dataset is still as it was when this reader was made."""
        return True

    def describe(self, index: int) -> Iterator[tuple[str, Column | None]]:
        """How a field is stored and read, in words, with the column that each line is about."""
        return iter(())

    def stored_at(self, index: int, row: int) -> str:
        """Where a row lies, in words, if its number and the field's label do not tell."""
        return ""

    def release(self) -> None:
        """Close files and connections. They are opened again when needed."""
        for column in self.columns:
            for file in column.files():
                file.release()
