"""Uploading and transforming batches of any structure."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from ..backends.base import Backend
from ..backends.run import field_batches
from ..errors import DataError, SampleError, closed_error, warn
from ..order.augmentation import SampleNumbers
from ..order.position import Epoch
from ..rows.dtypes import as_array, numpy_type, objects
from ..rows.fields import Fields
from ..rows.nested import is_text, map_leaves
from ..rows.slab import Rows, as_rows
from ..runtime.meter import CALLABLES, TRANSFORM, timed
from ..runtime.threads import Job, ThreadPool
from ..transforms.binding import BatchChains
from ..transforms.chain import TransformChain
from ..transforms.decode import NO_FRAME
from ..transforms.image import ImageTransform
from .base import Engine, EpochStream, Failure, Pending, Sampled, stop_with
from .per_sample.stage import FunctionFault, FunctionStage
from .settings import Settings


class _Preparer:
    def __init__(
        self,
        backend: Backend,
        settings: Settings,
        named: Fields | None,
        functions: FunctionStage | None,
    ) -> None:
        self._backend, self._settings = backend, settings
        self._chains = BatchChains(settings.transform, named)
        self.functions = functions

    def prepare(self, batch: Any, numbers: SampleNumbers) -> Callable[[], Any] | Failure:
        """Does what may be done ahead of the loop. The result finishes the batch in the caller."""
        backend, made = self._backend, list[Any]()

        def run(rows: Rows, chain: TransformChain) -> Any:
            try:
                with timed(TRANSFORM):
                    made.extend(field_batches(rows, chain, [rows.length], backend, numbers)[0])
            except SampleError as error:
                raise chain.bad_row(error, numbers.rows) from None
            return made[-1]

        def upload(leaf: Any, _: Any) -> Any:
            return run(as_rows(as_array(leaf), borrowed=True), _UPLOAD) if _is_plain(leaf) else leaf

        def finish() -> Any:
            backend.hand_over(made)
            for index, chain in enumerate(chains):
                value = values[index] if chain.in_reader else backend.place(values[index])
                values[index] = chain.run_in_caller(value, backend.place, numbers)
            return joined(values)

        try:
            values, chains, joined = self._chains.split(batch, whole=not self._settings.transform)
            self._through_functions(values, chains, numbers)
            with backend.working():
                for index, chain in enumerate(chains):
                    if chain.functions:
                        values[index] = run(values[index], chain.last)
                        continue
                    if chain.in_reader and (rows := _as_array(values[index], chain)) is not None:
                        if rows.ndim == 3 and not self._settings.collates:
                            _warn_of_channels_as_samples(chain, rows.shape)
                        values[index] = run(as_rows(rows, borrowed=True), chain)
                        continue
                    if chain.in_reader:
                        chains[index] = chain.all_in_caller()
                    if backend.device.type != "cpu":
                        values[index] = map_leaves(upload, values[index])
        except FunctionFault as fault:
            return Failure(fault.error)
        except Exception as error:
            return Failure(error)
        return finish

    def _through_functions(
        self, values: list[Any], chains: list[TransformChain], numbers: SampleNumbers
    ) -> None:
        """Leaves rows in place of the values of fields that have a per-sample function."""
        own = [index for index, chain in enumerate(chains) if chain.functions]
        if self.functions is None or not own:
            return
        for index in own:
            values[index] = _samples_for_a_function(values[index], chains[index])
        if len(lengths := {values[index].length for index in own}) > 1:
            labels = " and ".join(chains[index].label for index in own)
            raise DataError(
                f"T.PerSample is applied to {labels}, which have {min(lengths)} to {max(lengths)} "
                "samples in one batch. Give each field one value for each sample."
            )

        def name_row(index: int, place: int) -> str:
            return chains[index].name_row(place, numbers.rows)

        self.functions.run(values, chains, [lengths.pop()], numbers, name_row)


def _samples_for_a_function(value: Any, chain: TransformChain) -> Rows:
    samples = value if isinstance(value, np.ndarray) and value.ndim else _as_array(value, chain)
    if samples is None:
        raise DataError(
            f"{chain.functions[0]!r} takes arrays, tensors or text, but {chain.label} of a batch "
            f"is {value!r:.80}. Have the Dataset or collate_fn give it as one of those, on the CPU "
            "and without a gradient."
        )
    return as_rows(samples, borrowed=True)


_UPLOAD = TransformChain("a tensor", ())


def _warn_of_channels_as_samples(chain: TransformChain, shape: tuple[int, ...]) -> None:
    if any(isinstance(step, ImageTransform) and step._is_random for step in chain.in_reader):
        warn(
            f"With batch_size=None, {chain.label} of shape {shape} is taken for a batch of grey "
            "images, and each gets its own draws. For single images, use batch_size=1."
        )


def _is_plain(value: Any) -> bool:
    """Whether a backend can take it as an array."""
    if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested:
        return False
    usable = value.device.type == "cpu" and value.ndim > 0 and not value.requires_grad
    return usable and numpy_type(value.dtype) is not None


def _as_array(value: Any, chain: TransformChain) -> np.ndarray | None:
    if _is_plain(value):
        return as_array(value)
    if is_text(value):
        return objects(value)
    may_differ = chain.pad or chain.pads_later or chain.by_sample or chain.functions
    if may_differ and isinstance(value, (list, tuple)) and value:
        chain = chain.before[0] if chain.functions else chain
        rows = [as_array(row) if _is_plain(row) else row for row in value]
        if not all(isinstance(row, np.ndarray) for row in rows):
            return None
        # A clip's files have been stacked where they are arrays of one size.
        stacked = chain.decodes and all(row.ndim == 2 and row.itemsize == 1 for row in rows)
        are_clips = stacked or any(row.dtype.hasobject for row in rows)
        return _clips(rows, chain) if are_clips else objects(rows)
    return None


def _clips(clips: list[np.ndarray], chain: TransformChain) -> np.ndarray:
    """A line of frames for each clip. Those are files, or images that differ in size."""
    lengths = [len(clip) for clip in clips]
    if len(set(lengths)) > 1 and not chain.decodes:
        raise DataError(
            f"{chain.label} has clips of {min(lengths)} to {max(lengths)} frames, which are files "
            "or differ in size. Put T.DecodeImage() first for files, or store a clip's frames at "
            "one size."
        )
    frames = np.empty((len(clips), max(lengths)), object)
    frames.fill(NO_FRAME)
    for line, clip in zip(frames, clips, strict=True):
        line[: len(clip)] = objects(list(clip))
    return frames


class CollatedBatchStage(Engine):
    """Follows an engine that yields collated batches on the CPU.

    It works one batch ``ahead`` only behind worker processes. In this process, a dataset may
    reuse its memory or keep its place, and must not be asked early.
    """

    def __init__(
        self,
        inner: Engine,
        backend: Backend,
        settings: Settings,
        named: Fields | None,
        ahead: bool,
        functions: FunctionStage | None,
    ) -> None:
        super().__init__()
        self._inner = inner
        self._preparer = _Preparer(backend, settings, named, functions)
        self._step_size = settings.step_size
        self._timeout = settings.timeout if functions else 0  # only a user's function may hang
        self._threads = ThreadPool(int(ahead))
        self._stop = stop_with(self, [self._threads, *filter(None, [functions])], backend)
        self._streams: weakref.WeakSet[_CollatedBatches] = weakref.WeakSet()

    def begin(self, epoch: Epoch, sampled: Sampled) -> EpochStream:
        first = SampleNumbers(epoch, self._step_size)
        self._streams.add(
            stream := _CollatedBatches(self, self._inner.begin(epoch, sampled), first)
        )
        return stream

    def expect(self, epoch_number: int) -> None:
        self._inner.expect(epoch_number)

    def paused(self) -> AbstractContextManager[None]:
        return self._inner.paused()

    def close(self) -> None:
        self._stop()
        self._inner.close()
        for stream in list(self._streams):  # an iterator that is still about must not keep them
            stream._jobs = deque()


class _CollatedBatches(EpochStream):
    def __init__(self, stage: CollatedBatchStage, inner: EpochStream, first: SampleNumbers) -> None:
        self._stage = stage  # which has to live as long as this does
        self._inner = inner
        self._first, self._steps = first, itertools.count()
        self._collected: deque[Pending] = deque()
        self._jobs: deque[Pending] = deque()  # each with a Job as its value
        self._ended = False
        self._halt: Exception | None = None  # raised once the batches before it are out
        self.finish, self.runs_callables = lambda finish: finish(), True

    def take(self) -> Sequence[Pending]:
        threads, jobs = self._stage._threads, self._jobs
        if threads.closed:
            raise closed_error()
        while len(jobs) <= threads.count and not self._ended and self._halt is None:
            if self._collected:
                value, rows, indices = self._collected.popleft()
                jobs.append(Pending(job := Job(self._work_for(value, indices)), rows, indices))
                threads.submit(job)
                continue
            try:
                self._inner.wait()
                self._collected.extend(self._inner.take())
                self._ended = not self._collected
            except Exception as error:
                self._halt = error
        if jobs:
            threads.wait_for(jobs[0].value, self._stage._timeout)
            job, rows, indices = jobs.popleft()
            return (Pending(job.result(), rows, indices),)
        if self._halt is None:
            return ()
        halt, self._halt = self._halt, None
        raise halt

    def _work_for(self, unfinished: Any, indices: Any) -> Any:
        numbers = self._first.later(next(self._steps), indices)
        prepare = self._stage._preparer.prepare
        if type(unfinished) is not Failure:
            try:
                with timed(CALLABLES) if self._inner.runs_callables else nullcontext():
                    return partial(prepare, self._inner.finish(unfinished), numbers)
            except Exception as error:
                unfinished = Failure(error)
        return lambda: unfinished
