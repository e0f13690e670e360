"""Where each sample's box lies. No I/O."""

from __future__ import annotations

import numpy as np

from ...order.shuffle import EpochSeed, uniform_per_sample
from ...rows.ranges import edges_of, range_of

Size = tuple[int | None, ...]  # of a row's last axes, where None keeps one whole

_STREAM = 2  # those before it are for clips


def flat_numbers(places: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """As ``np.ravel_multi_index``, but each place lies in a grid with its own line of counts."""
    numbers = np.zeros(len(places), np.int64)
    for place, count in zip(places.T, counts.T, strict=True):
        numbers = numbers * count + place
    return numbers


def grid_places(numbers: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The inverse of ``flat_numbers``."""
    places = np.empty_like(counts)
    for axis in reversed(range(counts.shape[1])):
        numbers, places[:, axis] = np.divmod(numbers, counts[:, axis])
    return places


class Grid:
    """Numbers the boxes row by row, and within a row with the last axis running fastest.

    The rows from ``row_edges[r]`` on have ``extents[r]`` as their last axes.
    """

    def __init__(
        self,
        row_edges: np.ndarray,
        extents: np.ndarray,
        size: Size,
        step: tuple[int, ...],
        per_row: int | None,
    ) -> None:
        self.row_edges, self.per_row = row_edges, per_row
        self._step = np.array(step)
        self._last = np.where([n is None for n in size], 0, extents - [n or 0 for n in size])
        self._counts = -(-self._last // self._step) + 1
        self._each = (
            self._counts.prod(axis=1) if per_row is None else np.full(len(extents), per_row)
        )
        self._edges = edges_of(np.diff(row_edges) * self._each)
        self.most_in_a_row = int(self._each.max(initial=1))

    def first_samples(self, rows: np.ndarray) -> np.ndarray:
        """Of these rows, and of the one after the last."""
        runs = range_of(self.row_edges, rows)
        each = np.append(self._each, 0)[runs]
        return np.asarray(self._edges[runs] + (rows - self.row_edges[runs]) * each)

    def runs_of(self, samples: np.ndarray) -> np.ndarray:
        return range_of(self._edges, samples)

    def rows_of(self, samples: np.ndarray) -> np.ndarray:
        runs = self.runs_of(samples)
        return np.asarray(self.row_edges[runs] + (samples - self._edges[runs]) // self._each[runs])

    def corners(self, samples: np.ndarray, seed: EpochSeed) -> np.ndarray:
        runs = self.runs_of(samples)
        return np.asarray(
            np.minimum(self._places(samples, runs, seed) * self._step, self._last[runs])
        )

    def first_in_chunk(self, samples: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        """The number within its row of the first box whose corner lies in the same chunk."""
        runs, seed = self.runs_of(samples), EpochSeed()
        lowest = self.corners(samples, seed) // chunk * chunk
        places = np.minimum(self._places(samples, runs, seed), -(-lowest // self._step))
        return flat_numbers(places, self._counts[runs])

    def _places(self, samples: np.ndarray, runs: np.ndarray, seed: EpochSeed) -> np.ndarray:
        counts, axes = self._counts[runs], len(self._step)
        if self.per_row is not None:
            drawn = uniform_per_sample(seed, _STREAM, samples[:, None] * axes + np.arange(axes))
            return np.asarray(drawn * counts, np.int64)
        return grid_places((samples - self._edges[runs]) % self._each[runs], counts)
