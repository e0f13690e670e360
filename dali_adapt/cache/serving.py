"""Making batches from a cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backends.base import Backend
from ..backends.device import own_batches, select_rows
from ..backends.images import sample_batches
from ..backends.run import padded_pieces, result_bytes, with_lengths
from ..engines.assemble import Assembler
from ..engines.slabs import Slab
from ..order.augmentation import Numbering
from ..runtime.threads import Once
from ..sources.readers.base import ReadContext, Reader
from ..transforms.base import Sample, Transform
from ..transforms.chain import Program
from .columns import DenseShelf, PackedShelf, Shelf
from .media import Device
from .reader import Cache


class _OnDevice(NamedTuple):
    """Rows of a shelf on the device. Their numbers are worked out wherever they are needed."""

    shelf: Shelf
    on_host: Once[np.ndarray]
    on_device: Once[torch.Tensor]


class CacheAssembler(Assembler):
    def __init__(
        self, reader: Reader, programs: Sequence[Program], backend: Backend, cache: Cache
    ) -> None:
        super().__init__(reader, [program.after_encoding() for program in programs], backend)
        self._cache = cache
        there = [shelf for shelf in cache.shelves if isinstance(shelf.place, Device)]
        self._numbers = (
            self._uploaded(cache.numbers) if there and cache.numbers is not None else None
        )
        self._extents = {
            shelf: (self._uploaded(shelf.starts), self._uploaded(shelf.lengths))
            for shelf in there
            if isinstance(shelf, PackedShelf)
        }
        if there and backend.device.type == "cuda":
            torch.cuda.synchronize(backend.device)  # it was filled on the caller's stream

    def _fetch(self, slab: Slab, context: ReadContext) -> Sequence[Any]:
        located = Once(lambda: self._cache.locate(slab.rows(), context))
        fetched: list[Any] = []
        numbers = None
        for slot, shelf in enumerate(self._cache.shelves):
            if not isinstance(shelf.place, Device):
                fetched.append(shelf.pick(located()[slot], context.allocate))
                continue
            on_host = Once(lambda slot=slot: located()[slot])  # type: ignore[misc]
            if numbers is None or self._cache.has_clips:
                numbers = Once(lambda known=on_host: self._numbers_on_device(slab, known))  # type: ignore[misc]
            fetched.append(_OnDevice(shelf, on_host, numbers))
        return fetched

    def _numbers_on_device(self, slab: Slab, on_host: Once[np.ndarray]) -> torch.Tensor:
        if slab.rows_on is None or self._cache.has_clips:  # a sampler's, or drawn on the host
            return self._uploaded(on_host())
        rows = slab.rows_on(self.backend.device)
        return rows if self._numbers is None else self._numbers[rows]

    def _batches(
        self, rows: Any, program: Program, sizes: list[int], numbering: Numbering
    ) -> tuple[list[Any], int]:
        if not isinstance(rows, _OnDevice):
            return super()._batches(rows, program, sizes, numbering)
        with self.backend.working():
            if not isinstance(rows.shelf, DenseShelf):
                batches = self._padded(rows, program, sizes)
            elif program.by_sample:
                slab = select_rows(rows.shelf.values, rows.on_device())
                batches = sample_batches(slab, program, sizes, self.backend, numbering)
            else:
                slab = select_rows(rows.shelf.values, rows.on_device())
                batches = own_batches(_applied(program, program.early, slab), sizes)
        return batches, 2 * result_bytes(batches)

    def _padded(self, rows: _OnDevice, program: Program, sizes: list[int]) -> list[Any]:
        shelf = rows.shelf
        assert isinstance(shelf, PackedShelf)
        starts, lengths = (extent[rows.on_device()][..., None] for extent in self._extents[shelf])
        values = shelf.flat.values

        def pad(some: slice, width: int) -> torch.Tensor:
            steps = torch.arange(width, device=values.device)
            filler = len(values) - 1
            return select_rows(
                values, (starts[some] + steps).masked_fill_(steps >= lengths[some], filler)
            )

        lengths_here = shelf.lengths[rows.on_host()]
        batches = [
            _applied(program, program.after_pad, piece).clone(memory_format=torch.contiguous_format)
            for piece in padded_pieces(lengths_here, program, sizes, pad)
        ]
        return with_lengths(batches, lengths_here, program, sizes)

    def _uploaded(self, numbers: np.ndarray) -> torch.Tensor:
        return torch.tensor(numbers).to(self.backend.device)


def _applied(program: Program, steps: Sequence[Transform], slab: torch.Tensor) -> torch.Tensor:
    program.samples(steps, Sample.of(slab))
    for step in steps:
        slab = step._apply(slab)
    return slab
