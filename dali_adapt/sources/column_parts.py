"""Columns that are joined from parts, such as a dataset from each file.

Part ``p`` has the rows from ``edges[p]`` up to ``edges[p + 1]``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from ..rows.ranges import range_of, runs_of

Part = TypeVar("Part")


def and_more(first: str, count: int) -> str:
    """A label for so many things, which names only the first."""
    return f"{first} and {count - 1:,} more" if count > 1 else first


def row_in_words(edges: np.ndarray, row: int, label_of: Callable[[int], str]) -> str:
    """For ``stored_at``. Of a single part, the row's number and the column's label tell enough."""
    if len(edges) <= 2:
        return ""
    number = int(range_of(edges, np.array(row)))
    return f"row {row - edges[number]} of {label_of(number)}"


def parts_holding(parts: Sequence[Part], edges: np.ndarray, rows: np.ndarray) -> list[Part]:
    """Each part that has some of these rows, which come in any order."""
    return [parts[n] for n in np.flatnonzero(np.bincount(range_of(edges, rows))).tolist()]


def by_part(
    parts: Sequence[Part], edges: np.ndarray, rows: np.ndarray
) -> Iterator[tuple[Part, np.ndarray, int, int]]:
    """For each run of rows within one part: that part, their numbers in it, and their places."""
    if len(parts) == 1 and len(rows):
        yield parts[0], rows, 0, len(rows)
        return
    owners = range_of(edges, rows)
    for start, stop in runs_of(owners):
        owner = owners[start]
        yield parts[owner], rows[start:stop] - edges[owner], start, stop
