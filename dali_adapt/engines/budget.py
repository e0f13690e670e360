"""Dividing ``memory_limit``, which also settles the kind of shuffle.

Nothing here depends on the machine, the backend or the number of threads, so the order does not.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ..errors import describe_bytes, warn
from ..order.shuffle import Blocks, EpochSeed, Order
from ..rows.ranges import RowSet, range_of
from ..sources.chunks import Chunking, aligned
from ..sources.column import Column
from ..sources.readers.base import Reader
from ..sources.scan import columns_in_use, find_blocks, rows_in_use
from ..storage.pacing import blocks_in_a_window

FEWEST_BLOCKS_TO_MIX = 64  # fewer can leave a batch with only some of the classes
_SHARE_FOR_SMALL_COLUMNS = 0.1
_SHARE_WITHOUT_SLABS = 0.75
_MOST_WINDOW_SHARE = 0.45  # two windows are held at once
_UNSHUFFLED_WINDOW_BYTES = 64 << 20
_PROBES = 32


@dataclass
class Budget:
    order: Order
    slab_bytes: int  # what is left for the slabs in flight
    resident: dict[Column, RowSet] = field(default_factory=dict)  # decoded once, kept for good
    windowed: frozenset[Column] = frozenset()  # decoded a window at a time
    window_rows: int = 0  # how many rows fit in a window, wherever they lie

    def order_without_blocks(self) -> Order:
        """Its windows only say which rows are decoded together, wherever those lie."""
        length = self.order.length
        return Order(length, self.order.shuffle, None, -(-length // self.window_rows))


def all_for_slabs(reader: Reader, limit: int, shuffle: bool) -> Budget:
    """Where single rows are cheap to reach, as they are in a cache."""
    return Budget(Order(reader.length, shuffle), limit)


def divide_memory(reader: Reader, limit: int, shuffle: bool) -> Budget:
    budget = all_for_slabs(reader, limit, shuffle)
    costly = {column for column in reader.columns if column.worth_caching}
    used = rows_in_use(reader, range(reader.length), None, costly) if costly else {}
    size = {column: len(rows) * column.row_bytes + rows.nbytes for column, rows in used.items()}
    # Of two columns of one size, the one that is met first is kept.
    met = columns_in_use(reader, reader.all_fields) if reader.has_clips and used else used
    smallest_first = sorted((column for column in met if column in used), key=size.__getitem__)

    def keep(columns: list[Column], most_in_use: float) -> None:
        for column in columns:
            if limit - budget.slab_bytes + size[column] <= most_in_use:
                budget.resident[column] = used[column]
                budget.slab_bytes -= size[column]

    chunked = [column for column in smallest_first if column.is_read_in_blocks]
    fits = sum(size[column] for column in chunked) <= limit
    keep(chunked, limit if fits else limit * _SHARE_FOR_SMALL_COLUMNS)
    budget.windowed = frozenset(chunked).difference(budget.resident)
    if budget.windowed:
        _lay_out_windows(reader, limit, budget, sum(map(size.__getitem__, budget.windowed)))
    keep(
        [column for column in smallest_first if not column.is_read_in_blocks],
        limit * _SHARE_WITHOUT_SLABS,
    )
    return budget


def _lay_out_windows(reader: Reader, limit: int, budget: Budget, stored_bytes: int) -> None:
    length, shuffle = reader.length, budget.order.shuffle
    probes = np.unique(np.linspace(0, length - 1, _PROBES, dtype=np.int64))

    def footprint(rows: np.ndarray) -> int:
        """Its row numbers too, which a window of scattered rows has to keep."""
        used = rows_in_use(reader, rows, EpochSeed(), budget.windowed)
        return sum(len(kept) * (column.row_bytes + 8) for column, kept in used.items())

    lone_row_bytes = max(1, *(footprint(row[None]) for row in probes))
    budget.window_rows = max(1, limit // 3 // lone_row_bytes)
    blocks = find_blocks(reader, partial(_choose_blocks, budget.windowed, limit // 3))
    if blocks.members is not None and not shuffle:  # the order jumps between blocks, as a sampler's
        budget.order = budget.order_without_blocks()
        budget.slab_bytes -= 2 * budget.window_rows * lone_row_bytes
        return
    sampled = range_of(blocks.edges, probes)
    costs = {b: footprint(blocks.rows_of(b[None])) for b in np.unique(sampled)}
    row_bytes = max(1.0, *(cost / blocks.sizes[b] for b, cost in costs.items()))
    total, block_bytes = row_bytes * length, row_bytes * length / len(blocks)
    most = limit * _MOST_WINDOW_SHARE
    if not shuffle:
        most = min(most, max(_UNSHUFFLED_WINDOW_BYTES, 8 * block_bytes))
    # As large as they may be; only windows of very few blocks end up below a third of the limit.
    count = math.ceil(len(blocks) / max(1, most // block_bytes))
    least_share = min(column.least_window_share for column in budget.windowed)
    are_scattered = shuffle and reader.has_clips and len(blocks) == length
    if are_scattered and total / count < least_share * stored_bytes:
        budget.windowed = frozenset()  # they would only be copied once more
        return
    budget.order = Order(length, shuffle, blocks, count)
    budget.slab_bytes -= int(2 * total / count)
    if shuffle:
        _warn_of_few_blocks(budget, blocks, max(costs.values()), total / count, limit)


def _choose_blocks(
    windowed: frozenset[Column], window_bytes: int, columns: Sequence[Column], least: int
) -> Chunking | None:
    columns = [column for column in columns if column in windowed]
    if not columns:
        return None
    window_rows = max(1, window_bytes // max(1, sum(column.row_bytes for column in columns)))
    edges, (common, *others) = aligned([column.chunking for column in columns])
    tallest, lengths = np.max([common, *others], axis=0), np.maximum(1, np.diff(edges))
    for heights in others:
        common = np.minimum(np.lcm(common, heights), lengths)
    # A common multiple cuts no chunk. Where it would spoil the shuffle, some are decoded twice.
    heights = np.where(common * FEWEST_BLOCKS_TO_MIX <= window_rows, common, tallest)
    if any(column.is_remote for column in columns):
        blocks = blocks_in_a_window(window_bytes, FEWEST_BLOCKS_TO_MIX)
        heights = heights * np.maximum(1, window_rows // blocks // heights)
    return Chunking(edges, np.minimum(heights * -(-least // heights), window_rows))


def _warn_of_few_blocks(
    budget: Budget, blocks: Blocks, block_bytes: int, window_bytes: float, limit: int
) -> None:
    mixed = min(len(blocks) // budget.order.window_count, window_bytes // max(1, block_bytes) + 1)
    column = max(budget.windowed, key=lambda c: (c.row_bytes * c.chunking.tallest, c.label))
    if len(blocks) == budget.order.length:
        return column.warn_of_repeated_decoding(limit)
    if mixed >= FEWEST_BLOCKS_TO_MIX:
        return
    total = window_bytes * budget.order.window_count
    enough = min(total, FEWEST_BLOCKS_TO_MIX * block_bytes * 3) + limit * _SHARE_FOR_SMALL_COLUMNS
    warn(
        f"The shuffle mixes only {int(mixed)} block(s) of {blocks.sizes.max():,} rows at a time, "
        f"because {column.label} is stored in {column.chunks_in_words} and does "
        f"not fit in memory_limit ({describe_bytes(limit)}). If the rows are sorted, batches "
        f'will be biased. Raise memory_limit to "{math.ceil(enough / 2**20)}MiB", or write the '
        "data with fewer rows in a chunk."
    )
