"""Getting a slab ready to cross the bus: as stored, with the order that the device gives it."""

from __future__ import annotations

import numpy as np
import torch

from ..rows.dtypes import as_signed
from ..rows.ranges import Picked, storage_order
from ..runtime.buffers import Allocate

# Smaller rows cost more to sort than to gather at random, so the host puts them in order.
ROW_BYTES_SHUFFLED_ON_DEVICE = 2048


def stage(picked: Picked, allocate: Allocate) -> Picked:
    """The same rows over a contiguous base of their own, gathered in storage order if borrowed."""
    if not picked.borrowed:
        return picked
    if picked.rows is None or picked.row_bytes < ROW_BYTES_SHUFFLED_ON_DEVICE:
        return Picked(picked.gather(allocate))
    distinct, restore = storage_order(picked.rows)
    return Picked(picked._replace(rows=distinct).gather(allocate), restore)


def shuffle_rows(slab: torch.Tensor, order: np.ndarray) -> torch.Tensor:
    return select_rows(slab, torch.from_numpy(order).to(slab.device, non_blocking=True))


def select_rows(rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """``rows[index]``, of any type."""
    shape = (*index.shape, *rows.shape[1:])
    selected = as_signed(rows).index_select(0, index.flatten())
    return selected.view(rows.dtype).view(shape)


def own_batches(slab: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
    """Batches with allocations of their own, so that a caller's ``record_stream`` works on them."""
    slab = slab.contiguous()
    return [slab] if len(sizes) == 1 else list(torch.ops.aten.split_with_sizes_copy(slab, sizes))
