"""Taking a slab's rows through their per-sample functions. What those return is rows again, which
the rest of each chain treats as if they had been stored so."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np
import torch

from ...backends.base import Backend
from ...backends.choice import BackendChoice
from ...backends.host_rows import host_rows
from ...errors import SampleError
from ...order.augmentation import SampleNumbers
from ...rows.dtypes import OBJECT, torch_type
from ...rows.ranges import bounds_of
from ...rows.slab import Rows, as_rows
from ...runtime.allowance import OverAllowance
from ...runtime.meter import TRANSFORM, StepsOfField, count, timed
from ...runtime.process import Owner
from ...transforms.binding import calls_in_order, needs_dali, per_sample_steps
from ...transforms.chain import TransformChain, misfit
from ...transforms.per_sample import Fault, PerSample
from ..exceptions import add_note
from ..settings import Settings
from .pool import FunctionPool

NameRow = Callable[[int, int], str]  # from a field's index and a place in the slab


class FunctionFault(Exception):
    """Carries an error to the batch that holds a place in the slab. That batch gets no second try:
    a function that draws for itself might pass it, and hide its bug."""

    def __init__(self, place: int, error: BaseException) -> None:
        self.place, self.error = place, error


class FunctionStage:
    """Of one engine. ``threads`` share each slab's samples, where its caller is a single thread."""

    def __init__(self, settings: Settings, backend: Backend, threads: int = 0) -> None:
        self._backend, self._own_backend = backend, backend.device.type != "cpu"
        if self._own_backend:
            name = "dali" if needs_dali(settings.transform) else "torch"
            choice = BackendChoice(name, torch.device("cpu"))
            self._backend = choice.make_backend(settings.memory_limit // 4, pin=False)
        self._owner = Owner()
        self._pools: dict[tuple[int, int], FunctionPool] = {}
        steps = {_key(step): step for step in per_sample_steps(settings.transform)}
        try:
            for key, step in sorted(steps.items(), key=lambda item: not item[1].processes):
                self._pools[key] = FunctionPool(step, threads, settings.multiprocessing_context)
        except BaseException:
            self.close()
            raise

    @classmethod
    def if_needed(
        cls, settings: Settings, backend: Backend, threads: int = 0
    ) -> FunctionStage | None:
        return cls(settings, backend, threads) if per_sample_steps(settings.transform) else None

    def run(
        self,
        fields: list[Any],
        chains: Sequence[TransformChain],
        sizes: list[int],
        numbers: SampleNumbers,
        name_row: NameRow,
    ) -> int:
        """Replaces the rows in ``fields``. Returns the bytes that they took on the way, or raises
        FunctionFault."""
        if not sum(sizes):
            return 0
        backend, taken = self._backend, 0
        before = [iter(chain.before) for chain in chains]
        for step in calls_in_order(chains):
            given, size, first = [], 0, step._fields[0]
            for index in step._fields:
                with _naming_rows(name_row, index), timed(TRANSFORM):
                    rows = host_rows(fields[index], next(before[index]), sizes, backend, numbers)
                    given.append(rows.gather(backend.allocate))
                size += rows.nbytes
            seeds, started = step._seeds(numbers.randomness(*sizes)), perf_counter()
            with timed(TRANSFORM):
                made = self._pools[_key(step)].call_each(given, seeds, size, backend.allocate)
            steps = StepsOfField("function", (PerSample,), chains[first].label)
            count(steps, perf_counter() - started)
            if isinstance(made, Fault):
                raise FunctionFault(made.place, _with_row(made, step, name_row(first, made.place)))
            for index, values in zip(step._fields, made, strict=True):
                with _naming_rows(name_row, index):
                    may_differ = _may_differ(step, chains[index])
                    fields[index] = _checked_rows(values, sizes, step, may_differ)
            taken += 2 * size
        return taken

    def stop(self) -> None:
        for pool in self._pools.values():
            pool.stop()

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
        if self._own_backend and self._owner.is_here:
            self._backend.close()


def _key(step: PerSample) -> tuple[int, int]:
    """The same for a step and its bound copies."""
    return id(step.function), step.processes


@contextmanager
def _naming_rows(name_row: NameRow, index: int) -> Iterator[None]:
    try:
        yield
    except SampleError as error:
        raise FunctionFault(error.place, misfit(name_row(index, error.place), error)) from None


def _with_row(fault: Fault, step: PerSample, row: str) -> BaseException:
    if fault.is_of_result:
        return misfit(row, fault.error)
    add_note(fault.error, f"{row} was the sample that {step!r} was working on.")
    return fault.error


def _may_differ(step: PerSample, chain: TransformChain) -> bool:
    """Whether a later step may even out the shapes."""
    last = chain.last
    is_last = step._stream == chain.functions[-1]._stream
    return not is_last or bool(last.pad or last.pads_later or last.by_sample)


def _checked_rows(values: np.ndarray, sizes: list[int], step: PerSample, may_differ: bool) -> Rows:
    """Only the samples of one batch have to agree, whichever batches share its slab."""
    if values.dtype != OBJECT:
        return as_rows(values)
    types = [one.dtype if isinstance(one, np.ndarray) else OBJECT for one in values]
    if len(set(types)) > 1:
        if len(sizes) > 1:
            raise OverAllowance
        raise _unlike(values, types, step, "Convert every result to one type.")
    if types[0] != OBJECT and not may_differ:
        for start, stop in bounds_of(sizes):
            if len(set(shapes := [one.shape for one in values[start:stop]])) > 1:
                cure = "Return one shape, or follow it with T.Pad(), a crop or a Resize."
                error = _unlike(values[start:stop], shapes, step, cure)
                error.place += start
                raise error
    return as_rows(values)


def _unlike(values: np.ndarray, traits: list[Any], step: PerSample, cure: str) -> SampleError:
    place = next(place for place, trait in enumerate(traits) if trait != traits[0])
    first, other = (
        f"{torch_type(one.dtype)} of shape {one.shape}" if isinstance(one, np.ndarray) else "text"
        for one in (values[0], values[place])
    )
    return SampleError(
        f"{step!r} returned {other} for it, but {first} for the first of its batch, and those do "
        f"not stack. {cure}",
        place=place,
    )
