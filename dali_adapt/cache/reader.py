"""A filled cache, and which of its rows a loader's rows are made of."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..rows.ranges import Picked, compact_type
from ..sources.readers.base import ReadContext, Reader
from ..sources.readers.views import JoinedReader, ReaderView
from ..transforms.chain import Program
from .columns import Shelf
from .filling import FieldShelver, fill, known_bytes
from .media import Host, Place

Pieces = Iterable[tuple[np.ndarray, list[np.ndarray]]]  # rows, and their values for each slot


def stored_part(reader: Reader) -> Reader:
    """What a cache holds for this reader. For clips that is their frames, each of them once."""
    parts: list[Reader] = []

    def note(part: Reader) -> Reader:
        parts.append(part)
        return part

    reader.over(note)
    return parts[0] if len(parts) == 1 else JoinedReader(parts)


class Cache:
    def __init__(
        self, reader: Reader, pieces: Pieces, programs: Sequence[Program], place: Place
    ) -> None:
        """``pieces`` hold each row of ``stored_part(reader)`` once, in any order."""
        stored = stored_part(reader)
        place.require_room(known_bytes(stored))
        host = place if isinstance(place, Host) else Host()
        shelvers = [
            FieldShelver(program, place, host, not reader.has_clips) for program in programs
        ]
        numbers = np.empty(stored.length, compact_type(stored.length))

        def shelved() -> Iterator[list[tuple[Shelf, Any]]]:
            done = 0
            for rows, values in pieces:
                numbers[rows] = np.arange(done, done + len(rows))
                done += len(rows)
                yield [one.shelved(rows, own) for one, own in zip(shelvers, values, strict=True)]

        self.row_bytes = fill(shelved(), stored.length) / max(1, stored.length)
        self.shelves = [shelver.shelf for shelver in shelvers if shelver.shelf is not None]
        # Where on the shelves each stored row is. None for where its own number says.
        self.numbers = None if (numbers[1:] > numbers[:-1]).all() else numbers
        self.has_clips = reader.has_clips
        ends = [0]

        def numbered(part: Reader) -> Reader:
            ends.append(ends[-1] + part.length)
            return _RowNumbers(part, ends[-2])

        self._view = reader.over(numbered)

    def locate(self, rows: np.ndarray, context: ReadContext) -> list[np.ndarray]:
        """For each slot, where these rows of the loader are on its shelf."""
        slots = self._view.slots
        if self.has_clips:
            found = [picked.gather() for picked in self._view.fetch(rows, slots, context)]
            return found if self.numbers is None else [self.numbers[at] for at in found]
        return [rows if self.numbers is None else self.numbers[rows]] * len(slots)


class _RowNumbers(ReaderView):
    """Stands in for a stored part. Each of its fields is the row's number among all parts."""

    def __init__(self, part: Reader, first: int) -> None:
        super().__init__(part)
        self.types = [None] * len(self.fields)
        self._first = first

    def fetch(self, rows: np.ndarray, slots: Sequence[int], context: ReadContext) -> list[Picked]:
        return [Picked(rows + self._first) for _ in slots]
