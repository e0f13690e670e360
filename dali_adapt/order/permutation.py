"""Random permutations, from integer arithmetic that NumPy and torch do alike.

So an order is the same in every version of either, and a GPU can compute it for itself. Saved
states depend on every bit of this file's results.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch

from ..kernels.library import compiled
from ..rows.ranges import compact_type

MOST_SORTED = 1 << 18
_PIECE = 1 << 14  # stays in the processor's cache through all passes
_ROUND_PAIRS = 3


def signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


def scrambled(numbers: Any, key: int) -> Any:
    """SplitMix64: random-looking bits for each int64 of an array or a tensor."""
    bits = numbers * signed(0x9E3779B97F4A7C15)
    bits += signed(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= high_bits(bits, shift)
        bits *= signed(factor)
    bits ^= high_bits(bits, 31)
    return bits


def high_bits(bits: Any, shift: int) -> Any:
    """A shift that brings in zeros, whatever the sign."""
    shifted = bits >> shift
    shifted &= (1 << (64 - shift)) - 1
    return shifted


def as_uniform(bits: np.ndarray) -> np.ndarray:
    """A float64 in [0, 1) from each int64 of random bits."""
    return np.asarray(high_bits(bits, 11) * 2.0**-53)


class Permutation:
    """Of ``range(count)``: int64 arrays, or with a ``device`` tensors that are computed there.

    Up to ``MOST_SORTED`` it sorts random keys. Beyond, it is a Feistel network over random
    tables, so any stretch of it costs only its own length.
    """

    def __init__(self, count: int, key: int, device: torch.device | None = None) -> None:
        self._count = count
        self._arange: Any = partial(np.arange, dtype=np.int64)
        self._piece = _PIECE
        if device is not None:
            self._arange, self._piece = partial(torch.arange, device=device), max(1, count)
        self._sorted = self._sort(key) if count <= MOST_SORTED else None
        if self._sorted is None:
            self._low_bits = count.bit_length() // 2
            self._highs = -(-count >> self._low_bits)
            size = max(self._highs, 1 << self._low_bits)
            random = high_bits(scrambled(self._arange(2 * _ROUND_PAIRS * size), key), 1)
            self._rounds = [
                (for_high % self._highs - self._highs, for_low & ((1 << self._low_bits) - 1))
                for for_high, for_low in random.reshape(_ROUND_PAIRS, 2, size)
            ]
            self._tables = np.array(self._rounds) if device is None else None

    def between(self, start: int, stop: int) -> Any:
        """The values at these positions. The caller must not write to them."""
        if self._sorted is not None:
            return self._sorted[start:stop]
        if self._tables is not None and (library := compiled()) is not None:
            values, tables = np.empty(stop - start, np.int64), self._tables
            network: Any = (self._count, self._low_bits, self._highs, tables, *tables.shape[::2])
            library.run("permute_range", values.nbytes, start, stop, *network, values)
            return values
        values = self._arange(start, stop)
        for first in range(0, stop - start, self._piece):
            values[first : first + self._piece] = self._network(values[first : first + self._piece])
        # The network permutes a few more numbers than count. Walk on from those.
        while (outside := values >= self._count).any():
            values[outside] = self._network(values[outside])
        return values

    def _sort(self, key: int) -> Any:
        """Each key carries its position in its low bits."""
        position_mask = (1 << max(self._count - 1, 1).bit_length()) - 1
        keys = self._arange(self._count)
        for first in range(0, self._count, self._piece):
            piece = keys[first : first + self._piece]
            piece |= scrambled(piece, key) & ~position_mask
        if isinstance(keys, np.ndarray):
            keys.sort()
        else:
            keys = keys.sort().values
        keys &= position_mask
        return keys

    def _network(self, numbers: Any) -> Any:
        high, low = numbers >> self._low_bits, numbers & ((1 << self._low_bits) - 1)
        for for_high, for_low in self._rounds:
            high += for_high.take(low)
            high += (high >> 63) & self._highs
            low ^= for_low.take(high)
        return (high << self._low_bits) | low


def spread_permutation(count: int, key: int) -> np.ndarray:
    """A random permutation in which every stretch samples the whole range evenly.

    Neighbours go to opposite halves, neighbouring pairs to different quarters and so on, a coin
    deciding each time. On sorted data, a window then holds every class in its true proportion.
    """
    keys = scrambled(np.arange(max(count - 1, 1).bit_length(), dtype=np.int64), key).tolist()
    by_place = np.full(1 << len(keys), -1, compact_type(count))
    for first in range(0, count, _PIECE):
        items = np.arange(first, min(first + _PIECE, count), dtype=np.int64)
        places = np.zeros_like(items)
        for level, level_key in enumerate(keys):
            above = items >> level
            coins = scrambled((above >> 1 << level) | places, level_key)
            places = (places << 1) | ((above ^ coins) & 1)
        by_place[places] = items
    return np.asarray(by_place[by_place >= 0])
