"""What the runner asks of a backend, and how that is done for rows on the device."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import torch

from ..rows.dense import DenseRows
from ..rows.dtypes import RowType
from ..rows.nested import moved
from ..runtime.buffers import BufferPool
from ..transforms.base import SlabTransform
from ..transforms.chain import TransformChain, types_through
from .fused import KernelExecutor
from .placement import Placement, Plan, make_plan

if TYPE_CHECKING:
    from .dali.executor import DaliExecutor

_MOST_PLANS = 256  # the shapes of an ordinary Dataset's batches may keep changing
_NOTHING = nullcontext()


class Backend:
    """``hand_over`` and ``place`` run on the caller's thread, all else on the loader's own."""

    uploads_later = False  # whether slabs wait in host memory until the device has room

    def __init__(self, device: torch.device, placement: Placement, pool: BufferPool) -> None:
        self.device, self.placement = device, placement
        self.dali: DaliExecutor | None = None
        self.allocate = pool.allocate
        self.kernel = KernelExecutor(pool.allocate)
        self.place = partial(moved, device=device)
        self.plan = lru_cache(_MOST_PLANS)(partial(_checked_plan, placement))
        self._pool = pool

    def on_stream(self) -> AbstractContextManager[Any]:
        """Around work on the device, which a later ``working`` waits for."""
        return _NOTHING

    def working(self) -> AbstractContextManager[Any]:
        """Around work on the device, whose results are then ready for any stream."""
        return _NOTHING

    def staged(self, rows: DenseRows) -> DenseRows:
        """Rows of the host in the form from which they reach the device."""
        return rows

    def upload(self, samples: torch.Tensor) -> torch.Tensor:
        return samples.to(self.device)

    def apply(self, rows: DenseRows, steps: Sequence[SlabTransform]) -> DenseRows:
        """The rows after these steps, on the device. ``rows.base`` is never written to."""
        slab = rows.gather()
        types_through(steps, rows.row_type)
        for step in steps:
            slab = step._apply(slab)
        return DenseRows(slab)

    def batches(self, rows: DenseRows, sizes: list[int]) -> list[torch.Tensor]:
        """On the device, with allocations of their own, so that ``record_stream`` works on them."""
        slab = rows.gather().contiguous()
        if len(sizes) > 1:
            return list(torch.ops.aten.split_with_sizes_copy(slab, sizes))
        return [slab if slab.untyped_storage().nbytes() == slab.nbytes else slab.clone()]

    def uneven_batches(self, pieces: list[Any]) -> list[torch.Tensor]:
        """A batch from each new array or tensor."""
        return [self.batches(DenseRows(piece), [len(piece)])[0] for piece in pieces]

    def hand_over(self, values: list[Any]) -> list[Any]:
        """Make a batch's values safe for the caller to use."""
        return values

    def close(self) -> None:
        if self.dali is not None:
            self.dali.close()
        self._pool.close()


def _checked_plan(placement: Placement, chain: TransformChain, kind: RowType, there: bool) -> Plan:
    if kind.dtype.hasobject or not chain.by_sample:  # else the stages check, and name the row
        chain.check(kind)
    return make_plan(placement, chain, kind, there)
