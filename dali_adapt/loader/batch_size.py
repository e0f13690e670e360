"""Refusing a batch that can never fit in memory. Whatever is in doubt counts for nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ..backends.choice import BackendChoice
from ..engines.settings import Settings
from ..errors import describe_bytes
from ..rows.dtypes import RowType
from ..runtime.machine import container_memory, machine_memory
from ..sources.column import require_readable_rows
from ..sources.readers.base import Reader
from ..transforms import Labels, Pad
from ..transforms.base import SampleTransform, SlabTransform
from ..transforms.chain import TransformChain
from ..transforms.image import ImageTransform

# Asking these for their length runs none of the user's code.
_COUNTED = (
    *(list, tuple, range, np.ndarray, torch.Tensor),
    *(RandomSampler, SubsetRandomSampler, WeightedRandomSampler),
)
_PLAIN_CALLS = (SlabTransform.__call__, SampleTransform.__call__)


def check_batch_fits(
    reader: Reader, chains: Sequence[TransformChain], settings: Settings, choice: BackendChoice
) -> None:
    for kind, label in zip(reader.types, reader.labels, strict=True):
        require_readable_rows(_bytes(kind) if kind else 0, label)
    rows = most_rows(settings, reader.length) if reader.length else 0
    known = [(kind, chain) for kind, chain in zip(reader.types, chains, strict=True) if kind]
    stored = rows * sum(_bytes(kind) for kind, _ in known)
    made = rows * sum(_bytes(_transformed(kind, chain)) for kind, chain in known)
    machine, container = machine_memory(), container_memory()
    limit = min(machine, container or machine)
    if stored > limit:
        size = describe_bytes(stored)
    elif made > limit and choice.device.type == "cpu":  # else it is the device that holds them
        size = f"{describe_bytes(made)} once it is transformed"
    else:
        return
    whose = "this machine's memory" if limit == machine else "the memory of this job or container"
    cure = "Lower batch_size" if settings.batch_sampler is None else "Give batch_sampler fewer rows"
    raise ValueError(
        f"A batch of {rows:,} rows takes {size}, which is more than all of {whose} "
        f"({describe_bytes(limit)}). {cure}, or read fewer fields."
    )


def most_rows(settings: Settings, length: int) -> int:
    """In one batch, as far as that can be told without advancing a sampler."""
    batches: Any = settings.batch_sampler
    size, sampler = settings.step_size, settings.sampler
    if type(batches) is BatchSampler:
        size, sampler = batches.batch_size, batches.sampler
    elif isinstance(batches, (np.ndarray, torch.Tensor)) and batches.ndim == 2:
        return int(batches.shape[1])
    elif isinstance(batches, (list, tuple)):
        return max(map(_count, batches), default=0)
    return min(size, _count(sampler) if type(sampler) in _COUNTED else length)


def _count(indices: Any) -> int:
    single = not isinstance(indices, Sized) or getattr(indices, "ndim", None) == 0
    return 1 if single else len(indices)


def _bytes(kind: RowType) -> int:
    return 0 if kind.dtype.hasobject else kind.nbytes


def _transformed(kind: RowType, chain: TransformChain) -> RowType:
    """What a row has become where the first step of unknown effect begins."""
    with contextlib.suppress(ValueError):  # a step that does not fit is reported with its batch
        for step in chain.steps:
            if type(step) is Pad and step.length is not None:
                # The numbers of a variable-length row take a byte at least.
                dtype = np.dtype(np.uint8) if kind.dtype.hasobject else kind.dtype
                kind = RowType(dtype, (step.length, *kind.shape[1:]))
            elif isinstance(step, Labels) and step is chain.encoder:
                kind = RowType(np.dtype(np.int64), kind.shape)
            elif (
                isinstance(step, (SlabTransform, ImageTransform))
                and type(step).__call__ in _PLAIN_CALLS
                and not kind.dtype.hasobject
            ):
                kind = step._result(kind)
            else:
                break
    return kind
