"""What a reader thread does with a slab, and what is left for the caller's thread."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..backends.base import Backend
from ..backends.run import field_batches, field_samples
from ..errors import SampleError
from ..order.augmentation import SampleNumbers
from ..rows.ranges import bounds_of, listed_on
from ..runtime.meter import BYTES_USED, GATHER, TRANSFORM, count, touching_pages
from ..sources.readers.base import ReadContext, Reader
from ..sources.windows import Window
from ..transforms.chain import TransformChain
from .base import Failure, Pending
from .slabs import Slab


class Assembled(NamedTuple):
    batches: list[Pending]  # each with a list of the fields' values, or a Failure
    bytes_per_batch: int = 0
    read_seconds_per_batch: float = 0.0
    passing_error: BaseException | None = None  # one that did not come back on a second try


class Assembler:
    """With a ``collate`` function, the last stage splits each batch into its samples."""

    def __init__(
        self,
        reader: Reader,
        chains: Sequence[TransformChain],
        backend: Backend,
        collate: Callable[[Any], Any] | None = None,
    ) -> None:
        self.reader = reader
        self.backend = backend
        self.runs_callables = collate is not None or any(chain.in_caller for chain in chains)
        self._chains = chains
        self._collate = collate
        self._is_random_in_caller = any(chain.is_random_in_caller for chain in chains)

    def assemble(
        self, slab: Slab, numbers: SampleNumbers, resident: tuple[Window, ...]
    ) -> Assembled:
        """An exception takes the place of the batch that it belongs to."""
        try:
            return self._assemble(slab, numbers, (*resident, *slab.windows))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if len(slab.sizes) == 1:
                return Assembled([Pending(Failure(error), 0)])
            first_error = error
        batches, rows = [], slab.rows()
        for step, (start, stop) in enumerate(bounds_of(slab.sizes)):
            one = Slab([stop - start], partial(listed_on, rows[start:stop]), slab.windows)
            batches += self.assemble(one, numbers.later(step), resident).batches
        recurred = any(isinstance(batch.value, Failure) for batch in batches)
        return Assembled(batches, passing_error=None if recurred else first_error)

    def finisher(self) -> Callable[[list[Any]], Any]:
        """For the caller's thread: hands the values over, and runs the callables."""
        backend, arrange, collate = self.backend, self.reader.fields.arrange, self._collate
        is_random = self._is_random_in_caller
        late = [(index, chain) for index, chain in enumerate(self._chains) if chain.in_caller]
        if collate is not None:
            return lambda values: collate([arrange(list(one)) for one in zip(*values, strict=True)])
        if not late and backend.device.type != "cuda":
            return arrange

        def finish(values: list[Any]) -> Any:
            numbers = values.pop() if is_random else None
            values = backend.hand_over(values)
            for index, chain in late:
                values[index] = chain.run_in_caller(values[index], backend.place, numbers)
            return arrange(values)

        return finish

    def _assemble(self, slab: Slab, numbers: SampleNumbers, windows: Sequence[Window]) -> Assembled:
        backend, sizes = self.backend, slab.sizes
        context = ReadContext(backend.allocate, numbers.epoch.seed, windows, slab.rows)
        started = time.perf_counter()
        with touching_pages(GATHER), backend.on_stream():
            fetched = self.reader.fetch_slab(context)
        read_seconds = time.perf_counter() - started
        count(BYTES_USED, sum(rows.nbytes for rows in fetched if not rows.on_device))
        by_field, size = [], 0
        for index, (rows, chain) in enumerate(zip(fetched, self._chains, strict=True)):
            try:
                with touching_pages(TRANSFORM if chain.in_reader else GATHER):
                    if self._collate is None:
                        values, own_size = field_batches(rows, chain, sizes, backend, numbers)
                    else:
                        values, own_size = field_samples(rows, sizes, backend)
            except SampleError as error:
                stored_at = self.reader.stored_at(index, int(slab.rows()[error.place]))
                raise chain.bad_row(error, slab.rows(), stored_at) from None
            by_field.append(values)
            size += own_size
        if self._is_random_in_caller:
            each = np.split(slab.rows(), np.cumsum(sizes[:-1], dtype=int))
            by_field.append(list(itertools.starmap(numbers.later, enumerate(each))))
        batches = list(map(Pending, map(list, zip(*by_field, strict=True)), sizes))
        batch_bytes = size * max(sizes) // max(1, sum(sizes))
        return Assembled(batches, batch_bytes, read_seconds / len(sizes))
