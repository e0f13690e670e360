"""Which rows of a column share their chunks, so that reading one costs as much as reading all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..rows.ranges import consecutive, edges_of, range_of, run_edges, runs_of
from ..storage.readahead import neighbours

_SPAN_BYTES = 4 << 20


class Chunking(NamedTuple):
    """``edges`` cut the rows into runs, and run ``r`` has ``rows_per_chunk[r]`` rows a chunk.

    A run may be a file of even chunks or a single chunk, so chunks may all differ in height.
    """

    edges: np.ndarray
    rows_per_chunk: np.ndarray

    @classmethod
    def even(cls, length: int, rows_per_chunk: int = 1) -> Chunking:
        return cls(np.array([0, length]), np.array([rows_per_chunk]))

    @classmethod
    def of_parts(cls, lengths: Sequence[int], rows_per_chunk: Sequence[int]) -> Chunking:
        """A run for each part, whose chunks count as no taller than the part."""
        return cls(edges_of(lengths), np.clip(rows_per_chunk, 1, np.maximum(lengths, 1)))

    @property
    def tallest(self) -> int:
        return int(self.rows_per_chunk.max(initial=1))

    def start_of(self, rows: np.ndarray) -> np.ndarray:
        """The first row of the chunk that each row lies in."""
        run = range_of(self.edges, rows) if len(self.rows_per_chunk) > 1 else 0
        return np.asarray(rows - (rows - self.edges[run]) % self.rows_per_chunk[run])

    def chunk_edges(self) -> np.ndarray:
        """Where each chunk starts, and where the last one ends."""
        counts = -(-np.diff(self.edges) // self.rows_per_chunk)
        within = consecutive(np.zeros_like(counts), counts) * self.rows_per_chunk.repeat(counts)
        return np.append(self.edges[:-1].repeat(counts) + within, self.edges[-1])

    def rows_decoded_for(self, rows: np.ndarray) -> int:
        """How many rows the chunks of these ascending rows hold."""
        if self.tallest == 1 or not len(rows):
            return len(rows)
        starts = self.start_of(rows)
        starts = starts[run_edges(starts)[:-1]]
        runs = range_of(self.edges, starts)
        return int(np.minimum(self.rows_per_chunk[runs], self.edges[runs + 1] - starts).sum())


def aligned(chunkings: Sequence[Chunking]) -> tuple[np.ndarray, np.ndarray]:
    """The runs of the tallest chunks, and a line of heights for each chunking that shares them.

    Blocks follow those. Of any other, a chunk at the edge of a block is decoded twice.
    """
    edges = max(chunkings, key=lambda chunking: chunking.tallest).edges
    sharing = [one.rows_per_chunk for one in chunkings if np.array_equal(one.edges, edges)]
    return edges, np.array(sharing)


def spans(
    rows: np.ndarray, rows_per_chunk: int, row_bytes: int, bridges_gaps: bool = True
) -> Iterator[tuple[int, int]]:
    """Cut ascending rows into ranges that are each worth one slice, and never within a chunk.

    Unless it ``bridges_gaps``, no range holds a chunk that is not needed.
    """
    chunk_bytes = rows_per_chunk * max(row_bytes, 1)
    starts = rows // rows_per_chunk * chunk_bytes
    most = max(1, _SPAN_BYTES // chunk_bytes) * chunk_bytes
    if bridges_gaps:
        return neighbours(starts, starts + chunk_bytes, most)
    is_apart = (np.diff(starts) > chunk_bytes) | (np.diff(starts // most) > 0)
    return runs_of(np.cumsum(np.append(False, is_apart))[: len(rows)])
