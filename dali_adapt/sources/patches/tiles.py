"""A column whose rows are the chunks of another, so that the shared code keeps them decoded."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ...errors import describe_bytes, warn
from ...kernels.boxes import copy_boxes
from ...rows.dtypes import RowType
from ...rows.ranges import consecutive, edges_of, range_of
from ...storage.base import Watched
from ..boxes import BoxAccess, Boxes
from ..column import Column
from ..readers.base import ReadContext
from .grid import Size, flat_numbers, grid_places

_WASTE_WORTH_A_WARNING = 16


class TileColumn(Column):
    """The chunks of those runs of ``whole`` that have one ``chunk`` shape, rows first.

    The part of a chunk that lies beyond its dataset is never written, and never used.
    """

    worth_caching = is_read_on_demand = True

    def __init__(
        self,
        whole: Column,
        access: BoxAccess,
        runs: np.ndarray,
        chunk: tuple[int, ...],
        shifts: np.ndarray,
        size: Size,
        frames: int,
    ) -> None:
        """Boxes of ``size`` are cut from clips of so many ``frames``, or from single rows."""
        self.whole, self.chunk = whole, np.array(chunk)
        self._access, self._first_rows, self._shifts = access, access.edges[runs], shifts
        self._shapes = np.column_stack([np.diff(access.edges)[runs], access.shapes[runs]])
        self._counts = -(-(self._shapes + shifts) // self.chunk)
        self._edges = edges_of(self._counts.prod(axis=1))
        super().__init__(whole.label, RowType(access.dtype, chunk), int(self._edges[-1]))
        largest = self._shapes[self._counts[:, 1:].prod(axis=1).argmax()]
        row = np.array([frames, *largest[1:]])
        lengths = (*[None] * len(chunk), *size)[-len(chunk) :]
        box = np.array([n or extent for n, extent in zip(lengths, row, strict=True)])
        self.most_in_a_row = int((-(-row // self.chunk)).prod())
        self.fewest_in_a_box = int((-(-box // self.chunk)).prod())
        self.waste = float((np.minimum(largest, box + self.chunk - 1) / box).prod())
        self._is_shared = bool((self.chunk > [1, *box[1:]]).any())

    @property
    def is_read_in_blocks(self) -> bool:
        return self._is_shared

    @property
    def chunks_in_words(self) -> str:
        return f"chunks of {self.row_type.shape}"

    def described(self) -> list[str]:
        return [
            f"boxes come from {self.chunks_in_words}, and one at a random place touches about "
            f"{self.waste:.1f} times its own bytes"
        ]

    def warn_of_repeated_decoding(self, limit: int) -> None:
        if self.waste >= _WASTE_WORTH_A_WARNING:
            enough = math.ceil(1.1 * self.length * self.row_bytes / 2**20)
            warn(
                f"Each patch of {self.label} decodes about {self.waste:,.0f} times its own bytes, "
                f"because the data is stored in {self.chunks_in_words} and does not fit in "
                f'memory_limit ({describe_bytes(limit)}). Raise memory_limit to "{enough}MiB", or '
                "write the data in chunks that are no larger than a patch."
            )

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        runs = range_of(self._edges, rows)
        places = grid_places(rows - self._edges[runs], self._counts[runs])
        corners = places * self.chunk - self._shifts[runs]
        starts = np.maximum(corners, 0)
        sizes = np.minimum(corners + self.chunk, self._shapes[runs]) - starts
        targets = starts - corners
        starts[:, 0] += self._first_rows[runs]
        targets[:, 0] += np.arange(len(rows)) * self.chunk[0]
        self._access.read(Boxes(starts, sizes, targets), out.reshape(-1, *self.chunk[1:]))

    def files(self, rows: np.ndarray | None = None) -> Iterable[Watched]:
        firsts = None if rows is None else self._first_rows[range_of(self._edges, rows)]
        return self.whole.files(firsts)

    def under(self, boxes: Boxes) -> tuple[Boxes, np.ndarray]:
        """The part of each box in each chunk, from that chunk's corner, and the chunk's number."""
        runs = range_of(self._first_rows, boxes.starts[:, 0])
        local = boxes.moved(self._shifts[runs])
        local.starts[:, 0] -= self._first_rows[runs]
        runs = runs.repeat(local.chunk_counts(self.chunk).prod(axis=1))
        pieces, places = local.split(self.chunk)
        numbers = self._edges[runs] + flat_numbers(places, self._counts[runs])
        return pieces.moved(-places * self.chunk), numbers

    def in_rows(self, rows: np.ndarray) -> np.ndarray:
        """All chunks of these rows of the whole column."""
        runs = range_of(self._first_rows, rows)
        heights = (rows - self._first_rows[runs] + self._shifts[runs, 0]) // self.chunk[0]
        each = self._counts[runs, 1:].prod(axis=1)
        firsts, at = np.unique(self._edges[runs] + heights * each, return_index=True)
        return consecutive(firsts, each[at])

    def is_kept(self, context: ReadContext) -> bool:
        return any(self in window.columns() for window in context.windows)

    def cut(self, boxes: Boxes, out: np.ndarray, context: ReadContext) -> None:
        pieces, numbers = self.under(boxes)
        distinct, restore = np.unique(numbers, return_inverse=True)
        values, places, _ = context.pick(self, distinct)[:3]
        pieces.starts[:, 0] += (restore if places is None else places[restore]) * self.chunk[0]
        copy_boxes(values.reshape(-1, *self.chunk[1:]), *pieces, out)


def tile_columns(
    whole: Column, access: BoxAccess, size: Size, frames: int
) -> tuple[list[TileColumn], np.ndarray]:
    """One for each shape of chunk, and the number of each run's, or -1 where it has none."""
    found: dict[tuple[int, ...], list[tuple[int, np.ndarray]]] = {}
    for run, tiling in enumerate(access.tilings):
        shape = np.array([access.edges[run + 1] - access.edges[run], *access.shapes[run]])
        if tiling is not None and shape.all():
            chunk = tuple(np.minimum(tiling.chunk, shape).tolist())
            found.setdefault(chunk, []).append((run, (shape > tiling.chunk) * tiling.shift))
    columns: list[TileColumn] = []
    owners = np.full(len(access.tilings), -1)
    for chunk, entries in found.items():
        runs, shifts = map(np.array, zip(*entries, strict=True))
        owners[runs] = len(columns)
        columns.append(TileColumn(whole, access, runs, chunk, shifts, size, frames))
    return columns, owners
