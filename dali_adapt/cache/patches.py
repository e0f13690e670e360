"""Patches over a cache, which holds the rows that they are cut from."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..rows.fields import Fields
from ..rows.slab import Rows
from ..sources.readers.base import ReadContext, Reader
from ..sources.readers.views import map_stored
from .columns import CachedColumn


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


def over_cached_rows(
    reader: Reader, fields: Fields, columns: list[CachedColumn], places: np.ndarray | None
) -> Reader:
    """``columns`` are on the host, and have the ``fields`` of the stored parts, end to end."""
    ends = [0]

    def cached(part: Reader) -> Reader:
        ends.append(ends[-1] + part.length)
        own = [columns[fields.keys.index(key)] for key in part.fields.keys] or columns
        return _CachedRows(part, ends[-2], own, places)

    return map_stored(reader, cached)
