"""The random numbers of transforms. They follow a sample's place in its epoch, not its row, so a
row that a sampler repeats is augmented anew."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ..rows.ranges import consecutive, edges_of, range_of
from ..runtime.machine import process_group
from .permutation import as_uniform, scrambled
from .position import Epoch
from .shuffle import TRANSFORMS, EpochSeed

_POSITION_BITS = 40


class SampleRandomness(NamedTuple):
    """Of some samples. Each random transform has a ``stream`` of its own."""

    seed: EpochSeed
    rank: int
    numbers: np.ndarray
    sizes_seen: dict[tuple[int, int], list[int]]  # by stream and number, for fields to compare

    @classmethod
    def from_torch(cls, count: int) -> SampleRandomness:
        """For a transform that is called outside a loader."""
        return cls(EpochSeed(int(torch.randint(2**62, (), device="cpu"))), 0, np.arange(count), {})

    def uniform(self, stream: int, count: int) -> np.ndarray:
        """``count`` numbers in [0, 1) for each sample."""
        key = self.seed.key(TRANSFORMS, stream, self.rank)
        bits = scrambled(scrambled(self.numbers, key)[:, None] + np.arange(count), key)
        return as_uniform(bits)

    def dali_seed(self, stream: int) -> int:
        return int(self.uniform(stream, 1)[0, 0] * 2**31)

    def at(self, places: slice | np.ndarray) -> SampleRandomness:
        return self._replace(numbers=self.numbers[places])


@dataclass(frozen=True)
class SampleNumbers:
    """Numbers the samples of one step, alike whether or not the epoch was resumed."""

    epoch: Epoch
    step_size: int
    step: int = 0  # counted from the iterator's first
    rows: Any = None  # of this step, for messages, where they are known
    sizes_seen: dict[tuple[int, int], list[int]] = field(default_factory=dict)

    def later(self, steps: int, rows: Any = None) -> SampleNumbers:
        return SampleNumbers(self.epoch, self.step_size, self.step + steps, rows, self.sizes_seen)

    def randomness(self, *sizes: int) -> SampleRandomness:
        """For this step and the following ones, which have so many samples each."""
        epoch, counts = self.epoch, np.array(sizes)
        steps = self.step + np.arange(len(counts)).repeat(counts)
        # A batch_sampler or a collate_fn may make more samples of a step than it has positions.
        surplus, places = np.divmod(consecutive(0 * counts, counts), self.step_size)
        items, rank = steps * self.step_size + places, 0
        if spans := [span for span in epoch.spans(1, False) if span]:
            edges = edges_of(list(map(len, spans)))[:-1]
            within = range_of(edges, items)
            positions = np.array([span.start for span in spans])[within] + items - edges[within]
        else:  # a sampler's or a stream's order, which each rank counts for itself
            positions = epoch.splits[-1].delivered + items
            rank = epoch.shard.rank or process_group()[0]
        return SampleRandomness(
            epoch.seed, rank, positions + (surplus << _POSITION_BITS), self.sizes_seen
        )
