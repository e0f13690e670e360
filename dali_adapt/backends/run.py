"""The one loop that runs a plan: from a field's rows of a slab to its values in the batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from ..order.augmentation import SampleNumbers, SampleRandomness
from ..rows.dense import DenseRows
from ..rows.dtypes import RowType, as_tensor
from ..rows.ranges import bounds_of
from ..rows.slab import Rows, as_ragged
from ..runtime.allowance import reserve
from ..runtime.meter import DECODE, TRANSFORM, StepsOfField, count, timed
from ..transforms.chain import TransformChain
from ..transforms.decode import Encoded
from ..transforms.geometry import stacked
from ..transforms.image import kinds_of
from .base import Backend
from .images import (
    Decoding,
    Files,
    as_samples,
    one_by_one,
    opened_files,
    places_from,
    through_images,
    unequal_error,
)
from .padding import UnevenBatches, through_ragged, uneven_batches
from .placement import DALI, KERNEL, TORCH, Plan, Stage

_SAMPLE_OVERHEAD_BYTES = 256


def field_batches(
    rows: Rows, chain: TransformChain, sizes: list[int], backend: Backend, numbers: SampleNumbers
) -> tuple[list[Any], int]:
    """The field's value in each batch, and the bytes that the rows took on the way.

    On a GPU, call it within ``backend.working()``.
    """
    kind = rows.row_type
    if kind.dtype.hasobject and is_left_as_text(rows, chain):
        texts = rows.gather()
        return [texts[start:stop].tolist() for start, stop in bounds_of(sizes)], rows.nbytes
    if chain.by_sample and not rows.length:  # no row has shown the type, so it cannot be checked
        return [torch.empty(0, device=backend.device) for _ in sizes], 0
    plan = backend.plan(chain, kind, rows.on_device)
    chain.check_range(rows)
    whole = Run(backend, chain, sizes, numbers)
    if whole.goes_by_batch(plan):
        batches = []
        for places, run in whole.each_batch():
            with places_from(places.start):
                batches += run.batches(rows.take(places), plan)
            reserve(getattr(batches[-1], "nbytes", 0))
    else:
        batches = whole.batches(rows, plan)
    if plan.row_bytes is not None:
        return batches, rows.length * plan.row_bytes
    ends = [one[0] if type(one) is tuple else one for one in (batches[0], batches[-1])]
    copies = 1 if [stage.executor for stage in plan.stages] == [KERNEL] else 2
    made = copies * len(batches) * max(getattr(one, "nbytes", 0) for one in ends)
    return batches, made if rows.on_device else made + rows.nbytes


def is_left_as_text(rows: Rows, chain: TransformChain) -> bool:
    """Whether a batch of them is a list, which needs no plan."""
    kind = rows.row_type
    is_empty = kind.dtype.hasobject and not (rows.length or chain.encoder or chain.by_sample)
    return is_empty or (kind.is_text and not chain.in_reader)


def field_samples(rows: Rows, sizes: list[int], backend: Backend) -> tuple[list[Any], int]:
    """In place of ``field_batches``, for a ``collate_fn``: each batch as a list of samples."""
    reserve(rows.nbytes if rows.row_type.ragged else 0)
    values = rows.gather(backend.allocate)
    if values.dtype.hasobject:
        samples = list(map(_object_sample, values.tolist()))
    else:
        samples = [as_tensor(values[row, ...]) for row in range(len(values))]
    size = rows.nbytes + _SAMPLE_OVERHEAD_BYTES * len(values)
    return [samples[start:stop] for start, stop in bounds_of(sizes)], size


def _object_sample(row: Any) -> Any:
    if isinstance(row, list):
        return [_object_sample(item) for item in row]
    return as_tensor(row.copy()) if isinstance(row, np.ndarray) else row


class Run(NamedTuple):
    """Between two stages, the value is rows, encoded files, samples, or batches of their own."""

    backend: Backend
    chain: TransformChain
    sizes: list[int]
    numbers: SampleNumbers

    def goes_by_batch(self, plan: Plan) -> bool:
        """Whether the slab's samples may not stack, so that each batch needs a run of its own."""
        sizes = self.sizes
        return self.chain.by_sample and len(sizes) > 1 and (plan.by_batch or not all(sizes))

    def each_batch(self) -> Iterator[tuple[slice, Run]]:
        """Its places in the slab, and its own run."""
        for step, (start, stop) in enumerate(bounds_of(self.sizes)):
            run = Run(self.backend, self.chain, [stop - start], self.numbers.later(step))
            yield slice(start, stop), run

    def randomness(self) -> SampleRandomness | None:
        return self.numbers.randomness(*self.sizes) if self.chain.by_sample else None

    def batches(self, rows: Rows, plan: Plan) -> list[Any]:
        backend, chain = self.backend, self.chain
        if chain.by_sample and not rows.length:
            return [torch.empty(0, device=backend.device)]
        randomness = self.randomness()
        if not chain.decodes:
            return self.uploaded(rows, plan.stages, randomness)
        with chain.naming_the_field():
            files = opened_files(rows, chain)
        return self.decoded(files, plan, randomness)

    def decoded(self, files: Files, plan: Plan, randomness: Any) -> list[Any]:
        with self.chain.naming_the_field():
            samples = Decoding(self.through, plan, self.chain).samples(files, randomness)
        return self.uploaded(samples, (), randomness)

    def uploaded(self, value: Any, stages: Sequence[Stage], randomness: Any) -> list[Any]:
        """Through the last stages, and into batches on the device."""
        backend, chain = self.backend, self.chain
        value = self.through(value, stages, randomness)
        if isinstance(value, UnevenBatches):
            return value.on_device(backend)
        if isinstance(value := self._dense(value), DenseRows):
            return backend.batches(value, self.sizes)
        if not chain.pads_later:
            raise unequal_error(kinds_of(value), kinds_of(value))
        return [value]

    def through(self, value: Any, stages: Sequence[Stage], randomness: Any) -> Any:
        for stage in stages:
            started = perf_counter()
            if stage.work == "encode":
                done: Any = self.chain.encode(value)
            elif stage.work == "batches":
                done = uneven_batches(as_ragged(value), self.chain, self.sizes, self.backend)
            else:
                with self.chain.naming_the_field():
                    value = self._prepared(value, stage)
                    done = _EXECUTORS[stage.executor](self, value, stage, randomness)
            steps = StepsOfField(stage.work, tuple(map(type, stage.steps)), self.chain.label)
            count(steps, perf_counter() - started)
            value = self.through(value, stage.fallback, randomness) if done is None else done
        return value

    def _prepared(self, value: Any, stage: Stage) -> Any:
        """In the form that the stage works on."""
        if stage.work == "ragged" or isinstance(value, (UnevenBatches, Encoded)):
            return value
        if stage.work not in ("dense", "fused"):
            return as_samples(value, self.backend.allocate, stage.work == "graph")
        value = self._dense(value)
        return self.backend.staged(value) if isinstance(value, DenseRows) else value

    def _by_dali(self, value: Any, stage: Stage, randomness: Any) -> Any:
        """None where DALI declines."""
        dali = self.backend.dali
        assert dali is not None  # T.Dali is checked when the backend is chosen
        if stage.work == "graph":
            return dali.run_graph(value, stage.steps[0], randomness)
        if stage.work == "images":
            with timed(DECODE if isinstance(value, Encoded) else TRANSFORM):
                return dali.run_images(value, stage.steps, randomness)
        return dali.run_dense(value, stage.steps) if isinstance(value, DenseRows) else None

    def _by_kernel(self, value: Any, stage: Stage, randomness: Any) -> Any:
        return self.backend.kernel.run(value, stage.steps, randomness)

    def _by_torch(self, value: Any, stage: Stage, randomness: Any) -> Any:
        backend, steps = self.backend, stage.steps
        if stage.work == "ragged":
            return through_ragged(as_ragged(value), steps)
        if stage.work == "images":
            with timed(DECODE if isinstance(value, Encoded) else TRANSFORM):
                return through_images(value, steps, randomness, backend)
        if isinstance(value, UnevenBatches):
            pieces = [backend.apply(DenseRows(piece), steps).base for piece in value.pieces]
            return value._replace(pieces=pieces)
        if isinstance(value, DenseRows):
            return backend.apply(value, steps)
        if isinstance(value := stacked(value, backend.allocate), list):
            return one_by_one(value, steps)
        steps[0]._result(RowType.of(value))
        return steps[0]._apply(value)  # a view, which the next step reads as it lies

    def _dense(self, value: Any) -> DenseRows | list[torch.Tensor]:
        """A list where the samples differ."""
        if isinstance(value, DenseRows):
            return value
        samples = stacked(as_samples(value, self.backend.allocate), self.backend.allocate)
        return samples if isinstance(samples, list) else DenseRows.of_tensor(samples)


_EXECUTORS = {DALI: Run._by_dali, KERNEL: Run._by_kernel, TORCH: Run._by_torch}
