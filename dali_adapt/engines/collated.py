"""Uploading and transforming batches of any structure."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backends.base import Backend
from ..backends.run import field_batches
from ..errors import SampleError, closed_error, warn
from ..order.augmentation import Numbering
from ..order.position import Epoch
from ..rows.dtypes import as_array, numpy_type, objects
from ..rows.fields import Fields
from ..rows.nested import is_text, map_leaves, parts_of, rebuilt
from ..rows.ranges import Picked
from ..runtime.meter import CALLABLES, TRANSFORM, stage
from ..runtime.threads import Job, Workers
from ..transforms.binding import programs_for
from ..transforms.chain import Program
from ..transforms.image import ImageTransform
from .base import Engine, Failure, Supply
from .dataset.collate import fields_of
from .prefetch import stop_work
from .settings import Settings


class _Prepared(NamedTuple):
    batch: Any  # as it was collated
    keys: list[Any] | None  # of its fields; None where it is one value
    values: list[Any]
    programs: list[Program]
    made: list[Any]  # what the backend has made, for it to hand over
    numbering: Numbering


class _Preparer:
    def __init__(self, backend: Backend, settings: Settings, named: Fields | None) -> None:
        self._backend = backend
        self._steps = settings.transform
        self._collates = settings.collates
        self._named = named
        self._known: tuple[Fields, list[Program]] | None = None

    def prepare(self, batch: Any, numbering: Numbering) -> _Prepared | Failure:
        try:
            parts = parts_of(batch) if self._steps else None
            programs = list(self._programs(fields_of(batch, parts, self._named)))
            values = [batch] if parts is None else list(parts.values())
            made: list[Any] = []
            for slot, program in enumerate(programs):
                rows = _as_rows(values[slot], program) if program.runs_ahead else None
                if rows is not None:
                    if rows.ndim == 3 and not self._collates:
                        _warn_of_channels_as_samples(program, rows.shape)
                    values[slot] = self._transformed(rows, program, made, numbering)
                    continue
                if program.runs_ahead:
                    programs[slot] = program.all_late()
                if self._backend.device.type != "cpu":
                    values[slot] = map_leaves(
                        lambda leaf, _: self._upload(leaf, made, numbering), values[slot]
                    )
            keys = None if parts is None else list(parts)
            return _Prepared(batch, keys, values, programs, made, numbering)
        except Exception as error:
            return Failure(error)

    def finish(self, prepared: _Prepared) -> Any:
        batch, keys, values, programs, made, numbering = prepared
        backend = self._backend
        backend.hand_over(made)
        for slot, program in enumerate(programs):
            if not program.runs_ahead:
                values[slot] = backend.place(values[slot])  # whatever could not go ahead
            values[slot] = program.run_late(values[slot], backend.place, numbering)
        return values[0] if keys is None else rebuilt(batch, dict(zip(keys, values, strict=True)))

    def _programs(self, fields: Fields) -> list[Program]:
        if self._known is None or self._known[0] != fields:
            self._known = fields, programs_for(self._steps, fields, fields.label)
        return self._known[1]

    def _transformed(
        self, rows: np.ndarray, program: Program, made: list[Any], numbering: Numbering
    ) -> Any:
        picked = Picked(rows, borrowed=True)
        try:
            with stage(TRANSFORM):
                (value,) = field_batches(picked, program, [len(rows)], self._backend, numbering)
        except SampleError as error:
            raise program.bad_row(error, numbering.rows) from None
        made.append(value)
        return value

    def _upload(self, leaf: Any, made: list[Any], numbering: Numbering) -> Any:
        if not _is_plain(leaf):
            return leaf
        return self._transformed(as_array(leaf), _UPLOAD, made, numbering)


_UPLOAD = Program("a tensor", ())


def _warn_of_channels_as_samples(program: Program, shape: tuple[int, ...]) -> None:
    if any(isinstance(step, ImageTransform) and step._is_random for step in program.by_sample):
        warn(
            f"With batch_size=None, {program.label} of shape {shape} is taken for a batch of grey "
            "images, and each gets its own draws. For single images, use batch_size=1."
        )


def _is_plain(value: Any) -> bool:
    """Whether a backend can take it as an array."""
    if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested:
        return False
    usable = value.device.type == "cpu" and value.ndim > 0 and not value.requires_grad
    return usable and numpy_type(value.dtype) is not None


def _as_rows(value: Any, program: Program) -> np.ndarray | None:
    if _is_plain(value):
        return as_array(value)
    if is_text(value):
        return objects(value)
    if (program.pad or program.by_sample) and isinstance(value, (list, tuple)) and value:
        rows = [as_array(row) if _is_plain(row) else row for row in value]
        if not all(isinstance(row, np.ndarray) for row in rows):
            return None
        return np.stack(rows) if rows[0].dtype.hasobject else objects(rows)  # clips of files
    return None


class Delivery(Engine):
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
    ) -> None:
        super().__init__()
        self._inner = inner
        self._preparer = _Preparer(backend, settings, named)
        self._step_size = settings.step_size
        self._workers = Workers(int(ahead))
        self._stop = weakref.finalize(self, stop_work, self._workers, backend, self.pid)
        self._stop.atexit = False

    def begin(self, epoch: Epoch, sampled: Iterable[Any] | None) -> Supply:
        return _Deliveries(
            self, self._inner.begin(epoch, sampled), partial(Numbering, epoch, self._step_size)
        )

    def expect(self, epoch_number: int) -> None:
        self._inner.expect(epoch_number)

    def paused(self) -> AbstractContextManager[None]:
        return self._inner.paused()

    def close(self) -> None:
        self._stop()
        self._inner.close()


class _Deliveries(Supply):
    def __init__(
        self, delivery: Delivery, inner: Supply, numbering: Callable[..., Numbering]
    ) -> None:
        self._numbering, self._steps = numbering, itertools.count()
        self._delivery = delivery  # which has to live as long as this does
        self._inner = inner
        self._collected: deque[Any] = deque()
        self._jobs: deque[Job[Any]] = deque()
        self._sizes: deque[int] = deque()
        self._ended = False
        self._halt: Exception | None = None  # raised once the batches before it are out
        self.finish, self.runs_callables = delivery._preparer.finish, True

    def take(self) -> Sequence[Any] | None:
        workers = self._delivery._workers
        if workers.closed:
            raise closed_error()
        while len(self._jobs) <= workers.count and not self._ended and self._halt is None:
            if self._collected:
                self._jobs.append(Job(self._work_for(*self._collected.popleft())))
                workers.submit(self._jobs[-1])
            else:
                self._collect()
        if self._jobs:
            workers.wait_for(self._jobs[0])
            self.sizes = (self._sizes.popleft(),)
            return (self._jobs.popleft().result(),)
        if self._halt is None:
            return None
        halt, self._halt = self._halt, None
        raise halt

    def _collect(self) -> None:
        try:
            self._inner.wait()
            taken = self._inner.take()
        except Exception as error:
            self._halt = error
            return
        self._ended = taken is None
        self._collected.extend((one, self._inner.indices) for one in taken or ())
        self._sizes.extend(self._inner.sizes if taken else ())

    def _work_for(self, unfinished: Any, indices: Any) -> Any:
        numbering = self._numbering(next(self._steps), indices)
        prepare = self._delivery._preparer.prepare
        if type(unfinished) is not Failure:
            try:
                with stage(CALLABLES) if self._inner.runs_callables else nullcontext():
                    return partial(prepare, self._inner.finish(unfinished), numbering)
            except Exception as error:
                unfinished = Failure(error)
        return lambda: unfinished
