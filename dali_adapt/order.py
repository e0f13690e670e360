"""The order of an epoch: pure functions of the seed, the epoch and the layout. No I/O.

Only PCG64's raw output is used, which NumPy keeps the same in every version. Its shuffling
methods carry no such guarantee.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .rows import compact_type, edges_of, run_edges

_PIECE = 1 << 16
_ONE = np.uint64(1)
_ROWS, _BLOCKS, _WINDOW, _SAMPLES = range(4)  # independent random streams


class Draw(NamedTuple):
    """All that an epoch's randomness depends on."""

    seed: int = 0
    epoch: int = 0

    def entropy(self, *stream: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed, spawn_key=(self.epoch, *stream))


def permutation(count: int, entropy: np.random.SeedSequence) -> np.ndarray:
    """A uniform permutation, by sorting random keys that carry their position in the low bits."""
    position_mask = np.uint64((1 << max(count - 1, 1).bit_length()) - 1)
    keys = np.asarray(np.random.PCG64(entropy).random_raw(count), np.uint64)
    keys &= ~position_mask
    for start in range(0, count, _PIECE):
        keys[start : start + _PIECE] |= np.arange(
            start, min(start + _PIECE, count), dtype=np.uint64
        )
    keys.sort()
    keys &= position_mask
    return keys.astype(compact_type(count))


def spread_permutation(count: int, entropy: np.random.SeedSequence) -> np.ndarray:
    """A random permutation in which every stretch samples the whole range evenly.

    Neighbours go to opposite halves, neighbouring pairs to different quarters and so on, a coin
    deciding each time. On sorted data, a window then holds every class in its true proportion.
    """
    items = np.arange(count, dtype=np.uint64)
    places = np.zeros(count, np.uint64)
    for level, key in enumerate(entropy.generate_state(max(count - 1, 1).bit_length(), np.uint64)):
        above = items >> np.uint64(level)
        coins = _mixed((above >> _ONE << np.uint64(level)) | places, key)
        places = (places << _ONE) | ((above ^ coins) & _ONE)
    return np.argsort(places)


def uniform_per_sample(draw: Draw, stream: int, samples: np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each sample, whichever other samples are drawn with it."""
    (key,) = draw.entropy(_SAMPLES, stream).generate_state(1, np.uint64)
    return np.asarray((_mixed(samples.astype(np.uint64), key) >> np.uint64(11)) * 2.0**-53)


def _mixed(numbers: np.ndarray, key: np.uint64) -> np.ndarray:
    """SplitMix64: random-looking bits for each number."""
    mixed: np.ndarray = numbers * np.uint64(0x9E3779B97F4A7C15) + key
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


@dataclass(frozen=True)
class Blocks:
    """Rows that are decoded together: block ``b`` is ``members[edges[b]:edges[b + 1]]``."""

    edges: np.ndarray
    members: np.ndarray | None = None  # None where each block is a run of rows

    @classmethod
    def from_keys(cls, keys: np.ndarray) -> Blocks:
        if (keys[1:] >= keys[:-1]).all():
            return cls(run_edges(keys))
        members = np.argsort(keys, kind="stable").astype(compact_type(len(keys)))
        return cls(run_edges(keys[members]), members)

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.edges)

    def rows_of(self, blocks: np.ndarray) -> np.ndarray:
        starts = self.edges[blocks]
        sizes = self.edges[blocks + 1] - starts
        places = np.repeat(starts - edges_of(sizes)[:-1], sizes) + np.arange(sizes.sum())
        return np.asarray(places if self.members is None else self.members[places])


def equal_windows(sizes: np.ndarray, count: int) -> np.ndarray:
    """Edges, in blocks, that cut blocks of these sizes into windows of nearly equal rows."""
    ends = edges_of(sizes)
    middles = (ends[:-1] + ends[1:]) / 2
    inner = np.searchsorted(middles, np.arange(1, count) * (ends[-1] / count))
    return np.unique(np.concatenate([[0], inner, [len(sizes)]]))


@dataclass(frozen=True)
class Order:
    """How a loader orders ``length`` rows.

    With ``blocks``, an epoch deals them at random into ``window_count`` windows and shuffles the
    rows within each. Unshuffled, the windows only say what is decoded together.
    """

    length: int
    shuffle: bool
    blocks: Blocks | None = None
    window_count: int = 1

    def rows(self, draw: Draw) -> np.ndarray | None:
        """The epoch's rows, or None for 0, 1, 2 and so on."""
        if not self.shuffle:
            return None
        if self.blocks is None:
            return permutation(self.length, draw.entropy(_ROWS))
        dealt, edges = self._deal(self.blocks, draw)
        rows = np.empty(self.length, compact_type(self.length))
        filled = 0
        for window, (first, last) in enumerate(pairwise(edges.tolist())):
            members = self.blocks.rows_of(dealt[first:last])
            mixed = members[permutation(len(members), draw.entropy(_WINDOW, window))]
            rows[filled : filled + len(mixed)] = mixed
            filled += len(mixed)
        return rows

    def window_edges(self, draw: Draw) -> np.ndarray:
        """The positions in the epoch at which one window ends and the next begins."""
        if self.blocks is None:
            return np.arange(self.window_count + 1) * self.length // self.window_count
        dealt, edges = self._deal(self.blocks, draw)
        return np.asarray(edges_of(self.blocks.sizes[dealt])[edges])

    def _deal(self, blocks: Blocks, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        count = len(blocks)
        dealt = np.arange(count)
        if self.shuffle:
            dealt = spread_permutation(count, draw.entropy(_BLOCKS))
        return dealt, equal_windows(blocks.sizes[dealt], self.window_count)
