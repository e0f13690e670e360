"""What a reader thread does with a slab, and what is left for the caller's thread."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from .backends.base import Backend
from .keeping import Kept, Window
from .order import Draw
from .plans import Failure, Slab
from .programs import Program
from .rows import Picked, edges_of
from .sources.column import object_bytes
from .sources.reader import ReadContext, Reader
from .transforms.base import Sample
from .values import RowType, holds_arrays, torch_type

_ROWS_SAMPLED_FOR_SIZE = 4


class Assembled(NamedTuple):
    batches: list[Any]  # each a list with a value for each slot, or a Failure
    bytes_per_batch: int = 0
    read_seconds_per_batch: float = 0.0
    passing_error: BaseException | None = None  # one that did not come back on a second try


class Assembler:
    def __init__(
        self, reader: Reader, programs: Sequence[Program], backend: Backend, resident: Window | None
    ) -> None:
        self._reader = reader
        self._programs = programs
        self._backend = backend
        self._resident = (resident,) if resident else ()
        self._late = [(slot, program) for slot, program in enumerate(programs) if program.late]

    def assemble(self, slab: Slab, draw: Draw) -> Assembled:
        """Never raises: a fault takes the place of the batch that it belongs to."""
        try:
            return self._assemble(slab, draw)
        except BaseException as error:
            if len(slab.sizes) == 1:
                return Assembled([Failure(error)])
            first_error = error
        batches = []
        for start, stop in pairwise(edges_of(slab.sizes).tolist()):
            one = Slab([stop - start], lambda a=start, b=stop: slab.rows()[a:b], slab.windows)  # type: ignore[misc]
            batches += self.assemble(one, draw).batches
        recurred = any(isinstance(batch, Failure) for batch in batches)
        return Assembled(batches, passing_error=None if recurred else first_error)

    def finish(self, values: list[Any]) -> Any:
        """On the caller's thread: hand the values over, and run the callables."""
        values = self._backend.hand_over(values)
        for slot, program in self._late:
            values[slot] = program.run_late(values[slot], self._backend.place)
        return self._reader.fields.arrange(values)

    def _assemble(self, slab: Slab, draw: Draw) -> Assembled:
        allocate = self._backend.allocate
        windows = (*self._resident, *slab.windows)
        context = ReadContext(allocate, draw, Kept(windows, allocate) if windows else None)
        rows = slab.rows()
        started = time.perf_counter()
        fetched = self._reader.fetch(rows, self._reader.slots, context)
        read_seconds = time.perf_counter() - started
        by_slot, row_bytes = [], 0
        for picked, program in zip(fetched, self._programs, strict=True):
            by_slot.append(self._batches(picked, program, slab.sizes))
            row_bytes += self._row_bytes(picked, program)
            if program.pad or picked.dtype.hasobject:  # only the result tells how large it is
                row_bytes += sum(map(_tensor_bytes, by_slot[-1])) // max(1, len(rows))
        batches = list(map(list, zip(*by_slot, strict=True)))
        return Assembled(batches, row_bytes * max(slab.sizes), read_seconds / len(slab.sizes))

    def _batches(self, picked: Picked, program: Program, sizes: list[int]) -> list[Any]:
        if not picked.dtype.hasobject and program.pad is None:
            program.samples(program.early, Sample(torch_type(picked.dtype), picked.row_shape))
            return self._backend.batches(picked, program.early, sizes)
        values = picked.gather()
        pieces = [values[start:stop] for start, stop in pairwise(edges_of(sizes).tolist())]
        if values.dtype.hasobject and not holds_arrays(values):
            if values.size:
                program.check(RowType(values.dtype, ()))
            return [piece.tolist() for piece in pieces]
        return [self._padded_batch(piece, program) for piece in pieces]

    def _padded_batch(self, rows: np.ndarray, program: Program) -> Any:
        joined, lengths = program.joined(rows)
        steps = program.after_pad if program.pad else program.early
        program.samples(steps, Sample(torch_type(joined.dtype), joined.shape[1:]))
        (batch,) = self._backend.batches(Picked(joined), steps, [len(joined)], steady_shape=False)
        return batch if lengths is None else (batch, torch.from_numpy(lengths))

    def _row_bytes(self, picked: Picked, program: Program) -> int:
        """The memory that a row takes on its way, as read and after each step."""
        if picked.dtype.hasobject:
            rows = np.arange(picked.length) if picked.rows is None else picked.rows
            some = picked.base[rows[:_ROWS_SAMPLED_FOR_SIZE]]
            return object_bytes(some) // max(1, len(some))
        samples = program.samples(program.early, Sample(torch_type(picked.dtype), picked.row_shape))
        return sum(math.prod(sample.shape) * sample.dtype.itemsize for sample in samples)


def _tensor_bytes(value: Any) -> int:
    tensor = value[0] if type(value) is tuple else value
    return int(tensor.nbytes) if isinstance(tensor, torch.Tensor) else 0
