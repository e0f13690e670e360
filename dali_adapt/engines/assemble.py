"""What a reader thread does with a slab, and what is left for the caller's thread."""

from __future__ import annotations

import itertools
import math
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backends.base import Backend
from ..backends.footprint import Footprint, together
from ..backends.run import field_batches, field_samples
from ..backends.staging import StagedField, staged_field
from ..errors import DataError, SampleError
from ..order.augmentation import SampleNumbers
from ..rows.slab import Rows
from ..runtime.allowance import OverAllowance, allowance
from ..runtime.meter import BYTES_USED, GATHER, TRANSFORM, count, timed, touching_pages
from ..sources.readers.base import ReadContext, Reader
from ..sources.windows import Window
from ..transforms.chain import TransformChain, misfit
from .base import Failure, Pending, all_pending
from .per_sample.stage import FunctionFault, FunctionStage
from .slabs import Slab

_NO_FOOTPRINT = Footprint()


class Assembled(NamedTuple):
    batches: list[Pending]  # each with a list of the fields' values, or a Failure
    bytes_per_batch: int = 0
    read_seconds_per_batch: float = 0.0
    cpu_seconds_per_batch: float = 0.0
    seconds_per_batch: float = 0.0
    passing_error: BaseException | None = None  # one that did not come back on a second try
    rest: Callable[[], Assembled] | None = None  # the work on the batches that did not fit
    # For a GPU, there are no batches until ``upload`` has run, which takes so much memory there.
    upload: Callable[[], Assembled] | None = None
    footprint: Footprint = _NO_FOOTPRINT
    device_bytes: Sequence[int] = ()  # of each batch, after that

    def uploaded(self) -> Assembled:
        if self.upload is None:
            return self
        done = self.upload()
        return self._replace(batches=done.batches, passing_error=done.passing_error, upload=None)


class Assembler:
    """With a ``collate`` function, the last stage splits each batch into its samples."""

    def __init__(
        self,
        reader: Reader,
        chains: Sequence[TransformChain],
        backend: Backend,
        collate: Callable[[Any], Any] | None = None,
        device_limit: float = math.inf,
        functions: FunctionStage | None = None,
    ) -> None:
        self.functions = functions
        self.reader = reader
        self.backend = backend
        self.runs_callables = collate is not None or any(chain.in_caller for chain in chains)
        self._whole_chains, self._chains = chains, [chain.last for chain in chains]
        self._stages = [TRANSFORM if chain.in_reader else GATHER for chain in chains]
        self._collate = collate
        self._device_limit = device_limit
        self._is_random_in_caller = any(chain.is_random_in_caller for chain in chains)

    def assemble(
        self,
        slab: Slab,
        numbers: SampleNumbers,
        resident: tuple[Window, ...],
        most_bytes: float = math.inf,
        most_batches: int | None = None,
    ) -> Assembled:
        """An exception takes the place of the batch that it belongs to.

        Where rows turn out to need more than ``most_bytes``, the later batches are left for later.
        """
        count, assembled = min(len(slab.sizes), most_batches or len(slab.sizes)), None
        work = self._stage if self.backend.uploads_later else self._assemble
        culprit = None  # the batch that an error is known to belong to
        while assembled is None:
            first, rest = (slab, None) if count == len(slab.sizes) else slab.cut(count)
            try:
                with allowance(most_bytes if count > 1 else math.inf):
                    assembled = work(first, numbers, resident)
            except OverAllowance:
                count = max(1, count // 4)
            except FunctionFault as fault:
                culprit = int(np.searchsorted(np.cumsum(first.sizes), fault.place, "right"))
                assembled = Assembled([Pending(Failure(fault.error), 0)])
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                assembled = Assembled([Pending(Failure(error), 0)])
        batches = assembled.batches
        if count > 1 and batches and isinstance(failure := batches[0].value, Failure):
            again = partial(self._one_by_one, first, numbers, resident, failure.error, culprit)
            if self.backend.uploads_later:  # its size is unknown, so it gets the device to itself
                assembled = Assembled([], upload=again, footprint=Footprint(math.inf))
            else:
                assembled = again()
        if rest is None:
            return assembled
        later = partial(self.assemble, rest, numbers.later(count), resident, most_bytes, count + 1)
        return assembled._replace(rest=later)

    def _one_by_one(
        self,
        slab: Slab,
        numbers: SampleNumbers,
        resident: tuple[Window, ...],
        error: BaseException,
        culprit: int | None = None,
    ) -> Assembled:
        batches: list[Pending] = []
        while slab.sizes:
            one, slab = slab.cut(1)
            if len(batches) == culprit:
                batches.append(Pending(Failure(error), 0))
                continue
            batches += self.assemble(one, numbers.later(len(batches)), resident).uploaded().batches
        recurred = any(isinstance(batch.value, Failure) for batch in batches)
        return Assembled(batches, passing_error=None if recurred else error)

    def finisher(self) -> Callable[[list[Any]], Any]:
        """For the caller's thread: hands the values over, and runs the callables."""
        backend, fields, collate = self.backend, self.reader.fields, self._collate
        arrange, as_batch = fields.arrange, fields.as_batch
        is_random = self._is_random_in_caller
        late = [(index, chain) for index, chain in enumerate(self._chains) if chain.in_caller]
        if collate is not None:
            return lambda values: collate([arrange(list(one)) for one in zip(*values, strict=True)])
        if not late and backend.device.type != "cuda":
            return as_batch

        def finish(values: list[Any]) -> Any:
            numbers = values.pop() if is_random else None
            values = backend.hand_over(values)
            for index, chain in late:
                values[index] = chain.run_in_caller(values[index], backend.place, numbers)
            return as_batch(values)

        return finish

    def _assemble(
        self, slab: Slab, numbers: SampleNumbers, resident: tuple[Window, ...]
    ) -> Assembled:
        backend, sizes, windows = self.backend, slab.sizes, (*resident, *slab.windows)
        with ReadContext(backend.allocate, numbers.epoch.seed, windows, slab.rows) as context:
            started, cpu = time.perf_counter(), time.thread_time()
            fetched, read_seconds = self._fetch(context, started)
            passed = self._through_functions(fetched, slab, numbers)
            made = [self._field(index, rows, slab, numbers) for index, rows in enumerate(fetched)]
        batches = self._pending([values for values, _ in made], slab, numbers)
        slab_bytes = passed + sum(size for _, size in made)
        return Assembled(batches, *_per_batch(sizes, slab_bytes, read_seconds, cpu, started))

    def _stage(self, slab: Slab, numbers: SampleNumbers, resident: tuple[Window, ...]) -> Assembled:
        """As ``_assemble``, up to where the rows would take memory on the GPU."""
        backend, sizes, windows = self.backend, slab.sizes, (*resident, *slab.windows)
        context = ReadContext(backend.allocate, numbers.epoch.seed, windows, slab.rows)
        started, cpu, fields = time.perf_counter(), time.thread_time(), list[StagedField]()
        with context, backend.on_stream():
            fetched, read_seconds = self._fetch(context, started)
            passed = self._through_functions(fetched, slab, numbers)
            for index, (rows, chain) in enumerate(zip(fetched, self._chains, strict=True)):
                try:
                    with touching_pages(self._stages[index]):
                        fields.append(staged_field(rows, chain, sizes, backend, numbers))
                except SampleError as error:
                    raise self._bad_row(error, index, slab) from None
        footprint = together(field.footprint for field in fields)
        if len(sizes) > 1 and footprint.peak > self._device_limit:
            raise OverAllowance
        slab_bytes = passed + sum(field.host_bytes for field in fields)
        return Assembled(
            [],
            *_per_batch(sizes, slab_bytes, read_seconds, cpu, started),
            upload=partial(self._upload, fields, slab, numbers, resident),
            footprint=footprint,
        )

    def _upload(
        self,
        fields: list[StagedField],
        slab: Slab,
        numbers: SampleNumbers,
        resident: tuple[Window, ...],
    ) -> Assembled:
        try:
            with self.backend.working():
                by_field = [self._uploaded(index, one, slab) for index, one in enumerate(fields)]
            return Assembled(self._pending(by_field, slab, numbers))
        except Exception as error:
            # Its frames would keep memory on the device, and these two errors say enough.
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, (DataError, torch.cuda.OutOfMemoryError)):
                error.__traceback__ = error.__context__ = None
            if len(slab.sizes) == 1:
                return Assembled([Pending(Failure(error), 0)])
            return self._one_by_one(slab, numbers, resident, error)

    def _uploaded(self, index: int, field: StagedField, slab: Slab) -> list[Any]:
        try:
            with timed(self._stages[index]):
                return field.upload()
        except SampleError as error:
            raise self._bad_row(error, index, slab) from None

    def _fetch(self, context: ReadContext, started: float) -> tuple[list[Rows], float]:
        with touching_pages(GATHER):
            fetched = self.reader.fetch_slab(context)
            read_seconds = time.perf_counter() - started
            count(BYTES_USED, sum(rows.nbytes for rows in fetched if not rows.on_device))
        return fetched, read_seconds

    def _through_functions(self, fetched: list[Rows], slab: Slab, numbers: SampleNumbers) -> int:
        if self.functions is None:
            return 0
        name_row = partial(self._name_row, slab)
        return self.functions.run(fetched, self._whole_chains, slab.sizes, numbers, name_row)

    def _name_row(self, slab: Slab, index: int, place: int) -> str:
        stored_at = self.reader.stored_at(index, int(slab.rows()[place]))
        return self._chains[index].name_row(place, slab.rows(), stored_at)

    def _pending(
        self, by_field: list[list[Any]], slab: Slab, numbers: SampleNumbers
    ) -> list[Pending]:
        if self._is_random_in_caller:
            each = np.split(slab.rows(), np.cumsum(slab.sizes[:-1], dtype=int))
            by_field.append(list(itertools.starmap(numbers.later, enumerate(each))))
        return all_pending(map(list, zip(*by_field, strict=True)), slab.sizes)

    def _field(
        self, index: int, rows: Rows, slab: Slab, numbers: SampleNumbers
    ) -> tuple[list[Any], int]:
        try:
            with touching_pages(self._stages[index]):
                if self._collate is not None:
                    return field_samples(rows, slab.sizes, self.backend)
                return field_batches(rows, self._chains[index], slab.sizes, self.backend, numbers)
        except SampleError as error:
            raise self._bad_row(error, index, slab) from None

    def _bad_row(self, error: SampleError, index: int, slab: Slab) -> DataError:
        return misfit(self._name_row(slab, index, error.place), error)


def _per_batch(
    sizes: list[int], slab_bytes: int, reading: float, cpu: float, started: float
) -> tuple[int, float, float, float]:
    """The bytes of the largest, and for each the seconds of reading, of this thread, and in all."""
    cpu, elapsed = time.thread_time() - cpu, time.perf_counter() - started
    largest, batches = slab_bytes * max(sizes) // max(1, sum(sizes)), len(sizes)
    return largest, reading / batches, cpu / batches, elapsed / batches
