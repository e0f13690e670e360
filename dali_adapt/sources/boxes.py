"""Boxes within rows, and the chunks that they touch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..kernels.boxes import box_slices
from ..rows.ranges import consecutive, runs_of


class Boxes(NamedTuple):
    """What to copy where. Each has a line for a box and a column for an axis, rows first.

    No box is empty, and no two overlap in the output.
    """

    starts: np.ndarray
    sizes: np.ndarray
    targets: np.ndarray  # corners in the output

    @classmethod
    def stacked(cls, rows: np.ndarray, corners: np.ndarray, shape: Sequence[int]) -> Boxes:
        """Boxes of one shape, each within a row and each a row of the output."""
        starts = np.column_stack([rows, corners]).astype(np.int64, copy=False)
        targets = np.zeros_like(starts)
        targets[:, 0] = np.arange(len(rows))
        return cls(starts, np.broadcast_to(np.array([1, *shape], np.int64), starts.shape), targets)

    @property
    def rows(self) -> np.ndarray:
        return self.starts[:, 0]

    def in_rows(self, rows: Any) -> Boxes:
        """The same boxes of other rows."""
        starts = self.starts.copy()
        starts[:, 0] = rows
        return self._replace(starts=starts)

    def take(self, places: Any) -> Boxes:
        return Boxes(self.starts[places], self.sizes[places], self.targets[places])

    def by(self, keys: np.ndarray) -> Iterator[tuple[int, Boxes]]:
        """Each distinct key, with the boxes that have it."""
        order = np.argsort(keys, kind="stable")
        for start, stop in runs_of(keys[order]):
            yield int(keys[order[start]]), self.take(order[start:stop])

    def moved(self, offset: Any) -> Boxes:
        return self._replace(starts=self.starts + offset)

    def chunk_counts(self, chunk: np.ndarray) -> np.ndarray:
        """How many chunks each box touches along each axis."""
        return np.asarray((self.starts + self.sizes - 1) // chunk - self.starts // chunk + 1)

    def split(self, chunk: Any) -> tuple[Boxes, np.ndarray]:
        """The part of each box in each chunk that it touches, and that chunk's place."""
        chunk = np.asarray(chunk, np.int64)
        first, counts = self.starts // chunk, self.chunk_counts(chunk)
        each = counts.prod(axis=1)
        owners, rest = np.arange(len(each)).repeat(each), consecutive(np.zeros_like(each), each)
        places = first[owners]
        for axis in np.flatnonzero(counts.max(axis=0, initial=1) > 1)[::-1]:
            rest, step = np.divmod(rest, counts[owners, axis])
            places[:, axis] += step
        starts, sizes, targets = self.take(owners)
        lows = np.maximum(starts, places * chunk)
        highs = np.minimum(starts + sizes, (places + 1) * chunk)
        return Boxes(lows, highs - lows, targets + lows - starts), places

    def slices(self) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """Of the source and of the output, for each box."""
        for start, size, target in zip(*(part.tolist() for part in self), strict=True):
            yield box_slices(start, size), box_slices(target, size)


class Tiling(NamedTuple):
    """How a run of rows is cut into chunks that are decoded whole. Both have the rows first."""

    chunk: tuple[int, ...]
    shift: tuple[int, ...]  # of the first value within its chunk, as under a region


class BoxAccess(NamedTuple):
    """How a column gives boxes. The rows from ``edges[r]`` on are a run of ``shapes[r]``."""

    dtype: np.dtype[Any]
    edges: np.ndarray
    shapes: np.ndarray
    tilings: Sequence[Tiling | None]  # for each run whose chunks are worth keeping
    # No box leaves its run, and no two share a row of the output.
    read: Callable[[Boxes, np.ndarray], None]

    @classmethod
    def of_one_run(
        cls,
        shape: Sequence[int],
        dtype: np.dtype[Any],
        read: Callable[[Boxes, np.ndarray], None],
        chunk: tuple[int, ...] | None = None,
    ) -> BoxAccess:
        """``shape`` and ``chunk`` have the rows first."""
        tiling = None if chunk is None else Tiling(chunk, (0,) * len(chunk))
        return cls(dtype, np.array([0, shape[0]]), np.array([shape[1:]], np.int64), [tiling], read)


def strides_of(shape: Sequence[int], item_bytes: int) -> list[int]:
    return [math.prod(shape[axis + 1 :]) * item_bytes for axis in range(len(shape))]
