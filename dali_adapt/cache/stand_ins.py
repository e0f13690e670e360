"""Readers that stand in for stored parts, so that clips and patches are cut from a cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..rows.dense import DenseRows
from ..rows.fields import Fields
from ..rows.slab import Rows
from ..sources.readers.base import ReadContext, Reader
from ..sources.readers.views import map_stored
from .columns import CachedColumn
from .fingerprint import Fingerprint


class RowNumbers(Reader):
    """Stands in for rows that a cache holds. Each of its fields is the row's number there."""

    def __init__(
        self,
        fields: Fields,
        length: int,
        first: int = 0,
        identify: Callable[[], Fingerprint] = dict,
    ) -> None:
        """``identify`` tells of the rows that it stands in for."""
        super().__init__(fields, np.array([0, length]), [None] * len(fields))
        self._first, self.identify = first, identify

    def fetch(self, rows: np.ndarray, wanted: Sequence[int], context: ReadContext) -> list[Rows]:
        return [DenseRows(rows + self._first) for _ in wanted]


class _CachedRows(Reader):
    """Takes the place of one stored part, whose rows start at ``first`` among all."""

    def __init__(
        self, part: Reader, first: int, columns: list[CachedColumn], places: np.ndarray | None
    ) -> None:
        super().__init__(part.fields, np.array([0, part.length]), [None] * len(part.fields))
        self._first, self._cached, self._places = first, columns, places

    def fetch(self, rows: np.ndarray, wanted: Sequence[int], context: ReadContext) -> list[Rows]:
        at = rows + self._first if self._places is None else self._places[rows + self._first]
        return [self._cached[index].pick(lambda _: at, context.allocate) for index in wanted]


def over_row_numbers(reader: Reader) -> Reader:
    """It gives the numbers of the stored rows that each of its samples is made of."""
    return _with_stand_ins(reader, lambda part, first: RowNumbers(part.fields, part.length, first))


def over_cached_rows(
    reader: Reader, fields: Fields, columns: list[CachedColumn], places: np.ndarray | None
) -> Reader:
    """``columns`` are on the host, and have the ``fields`` of the stored parts, end to end."""

    def cached(part: Reader, first: int) -> Reader:
        own = [columns[fields.keys.index(key)] for key in part.fields.keys] or columns
        return _CachedRows(part, first, own, places)

    return _with_stand_ins(reader, cached)


def _with_stand_ins(reader: Reader, stand_in: Callable[[Reader, int], Reader]) -> Reader:
    """``stand_in`` gets each stored part, and where its rows start among those of all."""
    end = 0

    def replaced(part: Reader) -> Reader:
        nonlocal end
        first, end = end, end + part.length
        return stand_in(part, first)

    return map_stored(reader, replaced)
