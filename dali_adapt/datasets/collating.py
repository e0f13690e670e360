"""Samples, and the fields of the batches that are made from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ..assembly import Assembler
from ..plans import Slab
from ..programs import Program, Step, programs_for
from ..rows import Picked, bounds_of
from ..sources.column import object_bytes
from ..sources.fields import Fields
from ..sources.reader import ReadContext
from ..structure import Rows, parts_of, rebuilt
from ..transforms import Pad
from ..values import as_array, as_tensor

_SAMPLE_OVERHEAD_BYTES = 256


def fields_of(batch: Any, parts: dict[Any, Any] | None, named: Fields | None = None) -> Fields:
    """``named`` lends its names to a list of as many values."""
    if parts is None:
        return named if named and len(named) == 1 else Fields("single", ("0",))
    if type(batch) in (list, tuple):
        alike = named is not None and named.form == "list" and len(named) == len(parts)
        return named if named and alike else Fields("list", tuple(map(str, parts)))
    return Fields("dict", tuple(map(str, parts)), tuple(parts))


def choose_collate(given: Callable[[Any], Any] | None, steps: Mapping[Any, list[Step]]) -> Any:
    pads = any(isinstance(step, Pad) for listed in steps.values() for step in listed)
    if given is not None or not pads:
        return given
    return _LeavingRowsToPad(
        {key: [s for s in own if isinstance(s, Pad)] for key, own in steps.items()}
    )


class _LeavingRowsToPad:
    """``default_collate``, but for fields with a Pad, whose rows could not be stacked."""

    def __init__(self, pads: Mapping[Any, list[Step]]) -> None:
        self._pads = pads

    def __call__(self, samples: list[Any]) -> Any:
        if isinstance(samples[0], (torch.Tensor, np.ndarray)):
            return _rows(samples)
        if (first := parts_of(samples[0])) is None:
            return default_collate(samples)
        fields = fields_of(samples[0], first)
        programs = programs_for(self._pads, fields, fields.label)
        left = [
            key
            for (key, value), program in zip(first.items(), programs, strict=True)
            if program.steps and not isinstance(value, (str, bytes))
        ]
        parts = [parts_of(sample) or {} for sample in samples]
        blanks = dict.fromkeys(left, 0)
        batch = default_collate(
            [rebuilt(s, p | blanks) for s, p in zip(samples, parts, strict=True)]
        )
        rows = {key: _rows([part[key] for part in parts]) for key in left}
        return rebuilt(batch, (parts_of(batch) or {}) | rows)


def _rows(values: Sequence[Any]) -> Rows:
    # Arrays, because a worker would send each small tensor through a shared file of its own.
    return Rows(as_array(v) if isinstance(v, torch.Tensor) else np.asarray(v) for v in values)


class SampleAssembler(Assembler):
    """Gives a ``collate_fn`` the samples that another assembler fetches from a source."""

    def __init__(self, fetching: Assembler, collate: Callable[[Any], Any]) -> None:
        super().__init__(fetching.reader, fetching.programs, fetching.backend)
        self._fetching = fetching
        self._collate = collate

    def _fetch(self, slab: Slab, context: ReadContext) -> Sequence[Any]:
        return self._fetching._fetch(slab, context)

    def finisher(self) -> Callable[[list[Any]], Any]:
        arrange, collate = self.reader.fields.arrange, self._collate
        return lambda values: collate([arrange(list(one)) for one in zip(*values, strict=True)])

    def _batches(self, rows: Any, program: Program, sizes: list[int]) -> tuple[list[Any], int]:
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
