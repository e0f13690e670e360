"""The order of an epoch: pure functions of the seed, the epoch and the layout. No I/O.

An epoch gives each *position* from 0 to its length a row. Ranks and saved states count positions.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from ..rows.ranges import compact_type, consecutive, edges_of, range_of, run_edges
from ..runtime.threads import Once
from .permutation import Permutation, as_uniform, scrambled, spread_permutation
from .sharding import rank_edges

# Independent random streams.
_ROWS, _BLOCKS, _WINDOW, _SAMPLES, SAMPLER, WORKERS, TRANSFORMS = range(7)
_KEYS_AT_ONCE = 1 << 16


class EpochSeed(NamedTuple):
    """All that an epoch's randomness depends on."""

    loader_seed: int = 0
    epoch: int = 0

    def key(self, *stream: int) -> int:
        """64 random bits."""
        text = " ".join(map(str, (self.loader_seed, self.epoch, *stream)))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def uniform_per_sample(seed: EpochSeed, stream: int, samples: np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each sample, whichever other samples are drawn with it."""
    bits = scrambled(samples.astype(np.int64), seed.key(_SAMPLES, stream))
    return as_uniform(bits)


@dataclass(frozen=True)
class Blocks:
    """Rows that are decoded together: block ``b`` is ``members[edges[b]:edges[b + 1]]``."""

    edges: np.ndarray
    members: np.ndarray | None = None  # None where each block is a run of rows

    @classmethod
    def from_keys(cls, keys: np.ndarray) -> Blocks:
        if (keys[1:] >= keys[:-1]).all():
            return cls(run_edges(keys))
        # A stable counting sort, by pieces: one argsort of all keys would take 12 bytes a row.
        distinct = np.sort(keys)
        edges = run_edges(distinct)
        distinct = distinct[edges[:-1]]
        members, free = np.empty(len(keys), compact_type(len(keys))), edges[:-1].copy()
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            piece = keys[start : start + _KEYS_AT_ONCE]
            by_key = np.argsort(piece, kind="stable")
            runs = run_edges(piece[by_key])
            blocks, counts = np.searchsorted(distinct, piece[by_key[runs[:-1]]]), np.diff(runs)
            members[consecutive(free[blocks], counts)] = by_key + start
            free[blocks] += counts
        return cls(edges, members)

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.edges)

    def rows_of(self, blocks: np.ndarray) -> np.ndarray:
        starts = self.edges[blocks]
        places = consecutive(starts, self.edges[blocks + 1] - starts)
        return np.asarray(places if self.members is None else self.members[places])


@dataclass(frozen=True)
class Order:
    """How a loader orders ``length`` rows.

    With ``blocks``, an epoch spreads them at random over about ``window_count`` windows and
    shuffles the rows within each. Unshuffled, the windows only say what is decoded together.
    """

    length: int
    shuffle: bool
    blocks: Blocks | None = None
    window_count: int = 1


class Stretch(NamedTuple):
    """Consecutive positions within one window."""

    first: int
    length: int
    window_rows: Callable[..., Any]

    def rows(self, start: int, stop: int, device: torch.device | None = None) -> Any:
        """An int64 array, or a tensor that is computed on ``device``. Not to be written to."""
        return self.window_rows(self.first + start, self.first + stop, device)


class EpochOrder:
    """No window reaches from one rank's run into the next, for the ``world_size`` at its start."""

    def __init__(self, order: Order, seed: EpochSeed, world_size: int = 1) -> None:
        self._order = order
        self._seed = seed
        self._uniform: dict[torch.device | None, Once[Permutation]] = {}
        self._edges: np.ndarray | None = None  # of the windows, where there are several
        if order.blocks is None and order.window_count == 1:
            return
        runs = rank_edges(order.length, world_size)
        shares = np.diff(runs)
        counts = np.ceil(shares / max(1, order.length) * order.window_count).astype(np.int64)
        numbers = consecutive(np.zeros_like(counts), counts)
        steps = (shares / np.maximum(1, counts)).repeat(counts)
        inner = (runs[:-1].repeat(counts) + numbers * steps)[numbers > 0]
        if order.blocks is not None:
            if order.shuffle:
                self._block_order = spread_permutation(len(order.blocks), seed.key(_BLOCKS))
            else:
                self._block_order = np.arange(len(order.blocks))
            ends = self._block_edges = edges_of(order.blocks.sizes[self._block_order])
            after = np.searchsorted(ends, inner).clip(1)  # each goes to the nearer end of its block
            inner = ends[after - (inner <= (ends[after - 1] + ends[after]) / 2)]
        self._edges = np.unique(np.concatenate([runs, inner.astype(np.int64)]))

    def stretches(self, spans: Iterable[range]) -> Iterator[Stretch]:
        """These positions, cut where one window ends and the next begins."""
        for span in filter(None, spans):
            if self._edges is None:
                yield Stretch(span.start, len(span), self._window_rows(0, self._order.length))
                continue
            first, last = range_of(self._edges, np.array([span[0], span[-1]]))
            for start, stop in pairwise(self._edges[first : last + 2].tolist()):
                begin, end = max(start, span.start), min(stop, span.stop)
                yield Stretch(begin, end - begin, self._window_rows(start, stop))

    def _window_rows(self, start: int, stop: int) -> Callable[..., Any]:
        if not self._order.shuffle:
            return _in_order
        if self._order.blocks is None:
            return self._uniform_rows
        mixed = Once(partial(self._mixed, self._order.blocks, start, stop))
        return lambda first, last, _: mixed()[first - start : last - start].astype(np.int64)

    def _uniform_rows(self, start: int, stop: int, device: torch.device | None) -> Any:
        if device not in self._uniform:
            make = partial(Permutation, self._order.length, self._seed.key(_ROWS), device)
            self._uniform.setdefault(device, Once(make))
        return self._uniform[device]().between(start, stop)

    def _mixed(self, blocks: Blocks, start: int, stop: int) -> np.ndarray:
        first, last = range_of(self._block_edges, np.array([start, stop - 1]))
        members = blocks.rows_of(self._block_order[first : last + 1])[
            start - self._block_edges[first] :
        ]
        mix = Permutation(stop - start, self._seed.key(_WINDOW, start)).between(0, stop - start)
        return np.asarray(members[mix], compact_type(self._order.length))


def _in_order(start: int, stop: int, device: torch.device | None) -> Any:
    return np.arange(start, stop) if device is None else torch.arange(start, stop, device=device)


def rows_of(pieces: Sequence[Callable[..., Any]], device: torch.device | None = None) -> Any:
    """The rows of several parts of stretches, end to end. Not to be written to."""
    rows = [piece(device) for piece in pieces]
    if len(rows) == 1:
        return rows[0]
    return np.concatenate(rows) if device is None else torch.cat(rows)
