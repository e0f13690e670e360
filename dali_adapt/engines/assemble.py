"""What a reader thread does with a slab, and what is left for the caller's thread."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.base import Backend
from ..backends.run import bytes_on_the_way, field_batches
from ..errors import SampleError
from ..order.augmentation import Numbering
from ..rows.ragged import Packed
from ..rows.ranges import Picked, bounds_of
from ..runtime.meter import BYTES_USED, GATHER, TRANSFORM, count, touching_pages
from ..sources.column import picked_bytes
from ..sources.readers.base import ReadContext, Reader
from ..sources.windows import Kept, Window
from ..transforms.chain import Program
from .base import Failure
from .slabs import Slab


class Assembled(NamedTuple):
    batches: list[Any]  # each a list with a value for each slot, or a Failure
    bytes_per_batch: int = 0
    read_seconds_per_batch: float = 0.0
    passing_error: BaseException | None = None  # one that did not come back on a second try


class Assembler:
    def __init__(self, reader: Reader, programs: Sequence[Program], backend: Backend) -> None:
        self.reader = reader
        self.backend = backend
        self.programs = programs
        self._draws_late = any(program.draws_late for program in programs)

    def assemble(self, slab: Slab, numbering: Numbering, resident: tuple[Window, ...]) -> Assembled:
        """A fault takes the place of the batch that it belongs to."""
        try:
            return self._assemble(slab, numbering, (*resident, *slab.windows))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if len(slab.sizes) == 1:
                return Assembled([Failure(error)])
            first_error = error
        batches = []
        for step, (start, stop) in enumerate(bounds_of(slab.sizes)):
            one = Slab([stop - start], lambda a=start, b=stop: slab.rows()[a:b], slab.windows)  # type: ignore[misc]
            batches += self.assemble(one, numbering.later(step), resident).batches
        recurred = any(isinstance(batch, Failure) for batch in batches)
        return Assembled(batches, passing_error=None if recurred else first_error)

    @property
    def runs_callables(self) -> bool:
        return any(program.late for program in self.programs)

    def finisher(self) -> Callable[[list[Any]], Any]:
        """For the caller's thread: hands the values over, and runs the callables."""
        backend, arrange = self.backend, self.reader.fields.arrange
        draws_late = self._draws_late
        late = [(slot, program) for slot, program in enumerate(self.programs) if program.late]

        if not late and backend.device.type != "cuda":
            return arrange

        def finish(values: list[Any]) -> Any:
            numbering = values.pop() if draws_late else None
            values = backend.hand_over(values)
            for slot, program in late:
                values[slot] = program.run_late(values[slot], backend.place, numbering)
            return arrange(values)

        return finish

    def _assemble(self, slab: Slab, numbering: Numbering, windows: tuple[Window, ...]) -> Assembled:
        allocate = self.backend.allocate
        context = ReadContext(
            allocate, numbering.epoch.draw, Kept(windows, allocate) if windows else None
        )
        started = time.perf_counter()
        with touching_pages(GATHER):
            fetched = self._fetch(slab, context)
        read_seconds = time.perf_counter() - started
        count(BYTES_USED, sum(picked_bytes(rows) for rows in fetched if isinstance(rows, Picked)))
        by_slot, size = [], 0
        for slot, (rows, program) in enumerate(zip(fetched, self.programs, strict=True)):
            try:
                with touching_pages(TRANSFORM if program.runs_ahead else GATHER):
                    batches, own_size = self._batches(rows, program, slab.sizes, numbering)
            except SampleError as error:
                stored_at = self.reader.stored_at(slot, int(slab.rows()[error.place]))
                raise program.bad_row(error, slab.rows(), stored_at) from None
            by_slot.append(batches)
            size += own_size
        if self._draws_late:
            each = np.split(slab.rows(), np.cumsum(slab.sizes[:-1], dtype=int))
            by_slot.append(list(itertools.starmap(numbering.later, enumerate(each))))
        batch_bytes = size * max(slab.sizes) // max(1, sum(slab.sizes))
        together = list(map(list, zip(*by_slot, strict=True)))
        return Assembled(together, batch_bytes, read_seconds / len(slab.sizes))

    def _fetch(self, slab: Slab, context: ReadContext) -> Sequence[Any]:
        return self.reader.fetch(slab.rows(), self.reader.slots, context)

    def _batches(
        self, rows: Picked | Packed, program: Program, sizes: list[int], numbering: Numbering
    ) -> tuple[list[Any], int]:
        """One field's values, and the bytes that they took on the way."""
        batches = field_batches(rows, program, sizes, self.backend, numbering)
        return batches, bytes_on_the_way(rows, program, batches)
