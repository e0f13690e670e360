"""What a reader thread does with a slab, and what is left for the caller's thread."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .backends.base import Backend
from .batching import bytes_on_the_way, field_batches
from .errors import SampleError
from .keeping import Kept, Window
from .order import Draw
from .packed import Packed
from .plans import Slab
from .programs import Program
from .rows import Picked, bounds_of
from .sources.reader import ReadContext, Reader
from .supply import Failure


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

    def assemble(self, slab: Slab, draw: Draw, resident: tuple[Window, ...]) -> Assembled:
        """A fault takes the place of the batch that it belongs to."""
        try:
            return self._assemble(slab, draw, (*resident, *slab.windows))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if len(slab.sizes) == 1:
                return Assembled([Failure(error)])
            first_error = error
        batches = []
        for start, stop in bounds_of(slab.sizes):
            one = Slab([stop - start], lambda a=start, b=stop: slab.rows()[a:b], slab.windows)  # type: ignore[misc]
            batches += self.assemble(one, draw, resident).batches
        recurred = any(isinstance(batch, Failure) for batch in batches)
        return Assembled(batches, passing_error=None if recurred else first_error)

    def finisher(self) -> Callable[[list[Any]], Any]:
        """For the caller's thread: hands the values over, and runs the callables."""
        backend, arrange = self.backend, self.reader.fields.arrange
        late = [(slot, program) for slot, program in enumerate(self.programs) if program.late]

        if not late and backend.device.type != "cuda":
            return arrange

        def finish(values: list[Any]) -> Any:
            values = backend.hand_over(values)
            for slot, program in late:
                values[slot] = program.run_late(values[slot], backend.place)
            return arrange(values)

        return finish

    def _assemble(self, slab: Slab, draw: Draw, windows: tuple[Window, ...]) -> Assembled:
        allocate = self.backend.allocate
        context = ReadContext(allocate, draw, Kept(windows, allocate) if windows else None)
        started = time.perf_counter()
        fetched = self._fetch(slab, context)
        read_seconds = time.perf_counter() - started
        by_slot, size = [], 0
        for rows, program in zip(fetched, self.programs, strict=True):
            try:
                batches, own_size = self._batches(rows, program, slab.sizes)
            except SampleError as error:
                raise program.bad_row(error, slab.rows()) from None
            by_slot.append(batches)
            size += own_size
        batch_bytes = size * max(slab.sizes) // max(1, sum(slab.sizes))
        together = list(map(list, zip(*by_slot, strict=True)))
        return Assembled(together, batch_bytes, read_seconds / len(slab.sizes))

    def _fetch(self, slab: Slab, context: ReadContext) -> Sequence[Any]:
        return self.reader.fetch(slab.rows(), self.reader.slots, context)

    def _batches(
        self, rows: Picked | Packed, program: Program, sizes: list[int]
    ) -> tuple[list[Any], int]:
        """One field's values, and the bytes that they took on the way."""
        batches = field_batches(rows, program, sizes, self.backend)
        return batches, bytes_on_the_way(rows, program, batches)
