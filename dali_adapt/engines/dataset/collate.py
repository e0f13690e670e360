"""Samples, and the fields of the batches that are made from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ...order.augmentation import Numbering
from ...rows.dtypes import as_array, as_tensor, objects
from ...rows.fields import Fields
from ...rows.nested import Rows, parts_of, rebuilt
from ...rows.ranges import Picked, bounds_of
from ...sources.column import object_bytes
from ...sources.readers.base import ReadContext
from ...transforms import Pad
from ...transforms.base import SampleTransform
from ...transforms.binding import StepsByKey, slots_of
from ...transforms.chain import Program
from ..assemble import Assembler
from ..slabs import Slab

_SAMPLE_OVERHEAD_BYTES = 256
_ARRAYS = (torch.Tensor, np.ndarray, bytearray, memoryview)


def fields_of(batch: Any, parts: dict[Any, Any] | None, named: Fields | None = None) -> Fields:
    """``named`` lends its names to a list of as many values."""
    if parts is None:
        return named if named and len(named) == 1 else Fields("single", ("0",))
    if type(batch) in (list, tuple):
        alike = named is not None and named.form == "list" and len(named) == len(parts)
        return named if named and alike else Fields("list", tuple(map(str, parts)))
    return Fields("dict", tuple(map(str, parts)), tuple(parts))


def choose_collate(given: Callable[[Any], Any] | None, steps: StepsByKey) -> Any:
    # Only these facts travel to workers, since the steps may not be picklable.
    padded_by_key = {
        key: any(isinstance(step, Pad) for step in own)
        for key, own in steps.items()
        if any(isinstance(step, (Pad, SampleTransform)) for step in own)
    }
    return _LeavingUnevenRows(padded_by_key) if padded_by_key and given is None else given


class _LeavingUnevenRows:
    """``default_collate``, but for fields whose transforms take samples of differing shapes."""

    def __init__(self, padded_by_key: Mapping[Any, bool]) -> None:
        self._padded_by_key = padded_by_key

    def __call__(self, samples: list[Any]) -> Any:
        if isinstance(samples[0], _ARRAYS):
            uneven = any(self._padded_by_key.values()) or _are_uneven(samples)
            return _rows(samples) if uneven else default_collate(samples)
        if (first := parts_of(samples[0])) is None:
            return default_collate(samples)
        fields, names = fields_of(samples[0], first), list(first)
        parts = [parts_of(sample) or {} for sample in samples]
        left = [
            name
            for key, padded in self._padded_by_key.items()
            for name in map(names.__getitem__, slots_of(key, fields, "transform"))
            if not isinstance(first[name], (str, bytes))
            and (padded or _are_uneven([part[name] for part in parts]))
        ]
        blanks = dict.fromkeys(left, 0)
        batch = default_collate(
            [rebuilt(s, p | blanks) for s, p in zip(samples, parts, strict=True)]
        )
        rows = {key: _rows([part[key] for part in parts]) for key in left}
        return rebuilt(batch, (parts_of(batch) or {}) | rows)


def _are_uneven(values: Sequence[Any]) -> bool:
    if _is_a_clip(values[0]):  # default_collate would put its frames before the samples
        return True
    if not all(isinstance(value, _ARRAYS) for value in values):
        return False
    buffers = isinstance(values[0], (bytearray, memoryview))
    return buffers or len({tuple(value.shape) for value in values}) > 1


def _is_a_clip(value: Any) -> bool:
    if type(value) not in (list, tuple) or not value:
        return False
    return all(isinstance(frame, (bytes, *_ARRAYS)) for frame in value)


def _rows(values: Sequence[Any]) -> Rows:
    # Arrays, because a worker would send each small tensor through a shared file of its own.
    return Rows(map(_array, values))


def _array(value: Any) -> np.ndarray:
    if _is_a_clip(value):
        frames = [frame if isinstance(frame, bytes) else _array(frame) for frame in value]
        files = isinstance(frames[0], bytes) or _are_uneven(frames)
        return objects(frames) if files else np.stack(frames)
    if isinstance(value, (bytearray, memoryview)):
        return np.frombuffer(value, np.uint8)
    return as_array(value) if isinstance(value, torch.Tensor) else np.asarray(value)


class SampleAssembler(Assembler):
    """Gives a ``collate_fn`` the samples that another assembler fetches from a source."""

    def __init__(self, fetching: Assembler, collate: Callable[[Any], Any]) -> None:
        super().__init__(fetching.reader, fetching.programs, fetching.backend)
        self._fetching = fetching
        self._collate = collate

    def _fetch(self, slab: Slab, context: ReadContext) -> Sequence[Any]:
        return self._fetching._fetch(slab, context)

    @property
    def runs_callables(self) -> bool:
        return True

    def finisher(self) -> Callable[[list[Any]], Any]:
        arrange, collate = self.reader.fields.arrange, self._collate
        return lambda values: collate([arrange(list(one)) for one in zip(*values, strict=True)])

    def _batches(
        self, rows: Any, program: Program, sizes: list[int], numbering: Numbering
    ) -> tuple[list[Any], int]:
        assert isinstance(rows, Picked)
        values = rows.gather(self.backend.allocate)
        if values.dtype.hasobject:
            samples = [_object_sample(row) for row in values.tolist()]
        else:
            samples = [as_tensor(values[row, ...]) for row in range(len(values))]
        batches = [samples[start:stop] for start, stop in bounds_of(sizes)]
        return batches, values.nbytes + object_bytes(values) + _SAMPLE_OVERHEAD_BYTES * len(values)


def _object_sample(row: Any) -> Any:
    if isinstance(row, list):
        return [_object_sample(item) for item in row]
    return as_tensor(row.copy()) if isinstance(row, np.ndarray) else row
