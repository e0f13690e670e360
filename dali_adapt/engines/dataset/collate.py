"""Collating a Dataset's samples, but for fields whose shapes their transforms will even out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ...rows.dtypes import as_array, objects
from ...rows.fields import fields_of
from ...rows.nested import UnevenList, parts_of, rebuilt
from ...transforms import Pad
from ...transforms.base import SampleTransform
from ...transforms.binding import StepsByKey, field_indices_of, per_sample_steps

_ARRAYS = (torch.Tensor, np.ndarray, bytearray, memoryview)


def choose_collate(given: Callable[[Any], Any] | None, steps: StepsByKey) -> Any:
    # Only these facts travel to workers, since the steps may not be picklable.
    padded_by_key = {
        key: any(isinstance(step, Pad) for step in own)
        for key, own in steps.items()
        if any(isinstance(step, (Pad, SampleTransform)) for step in own)
    }
    with_function = {key for key, own in steps.items() if per_sample_steps({key: own})}
    if given is not None or not padded_by_key:
        return given
    return _LeavingUnevenRows(padded_by_key, with_function)


class _LeavingUnevenRows:
    """``default_collate``, but for fields whose transforms take samples of differing shapes."""

    def __init__(self, padded_by_key: Mapping[Any, bool], with_function: set[Any]) -> None:
        self._padded_by_key, self._with_function = padded_by_key, with_function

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
            for name in map(names.__getitem__, field_indices_of(key, fields, "transform"))
            if not isinstance(first[name], (str, bytes))
            and (
                padded
                or _are_uneven([part[name] for part in parts])
                # default_collate would put a list's positions before the samples.
                or (key in self._with_function and type(first[name]) in (list, tuple))
            )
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


def _rows(values: Sequence[Any]) -> UnevenList:
    # Arrays, because a worker would send each small tensor through a shared file of its own.
    return UnevenList(map(_array, values))


def _array(value: Any) -> np.ndarray:
    if _is_a_clip(value):
        frames = [frame if isinstance(frame, bytes) else _array(frame) for frame in value]
        files = isinstance(frames[0], bytes) or _are_uneven(frames)
        return objects(frames) if files else np.stack(frames)
    if isinstance(value, (bytearray, memoryview)):
        return np.frombuffer(value, np.uint8)
    return as_array(value) if isinstance(value, torch.Tensor) else np.asarray(value)
