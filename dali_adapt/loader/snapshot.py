"""A dataset as a loader sees it at one time: how it is read and ordered, and what it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, StackDataset, Subset, TensorDataset

from ..backends.choice import BackendChoice
from ..engines.base import Engine
from ..engines.budget import Budget, all_for_slabs, divide_memory
from ..engines.settings import Settings
from ..errors import warn
from ..order.samplers import gives_fixed_rows
from ..order.shuffle import Order
from ..order.state import describe_order, digest
from ..sources.base import Source
from ..sources.readers.base import Reader
from ..sources.readers.zipped import warn_of_unequal_segments, zipped_in
from ..sources.readers.zipped_fields import ZippedFields
from ..sources.wrappers import leaves_of, reader_of, wrapped_by
from ..transforms.base import Transform
from .build import dataset_engine, source_engine
from .slow_roads import LOSSES, wasted_source

_GOES_ON = "This loader goes on with"
_ANEW = "At the end of an epoch, make a new loader and call set_epoch in place of load_state_dict."


class DatasetSnapshot:
    """``as_released`` gives a StackDataset the order and the identity of an ordinary Dataset, which
    the first release took it for."""

    def __init__(self, dataset: Any, settings: Settings, as_released: bool = False) -> None:
        self._dataset = dataset
        self._settings = settings
        self.is_stream = isinstance(dataset, IterableDataset)
        self.is_as_released = as_released and has_stack(dataset)
        self.reader, self.obstacle = _batch_reader(dataset, settings, self.is_as_released)
        if self.reader is not None:
            _warn_of_stacks(self.reader, settings)
        self.has_own_order = settings.user_sampler is None and not self.is_stream
        self.keeps_position = not self.is_stream and (settings.in_order or bool(self.reader))
        self._cached_length = self.length if settings.cache else None
        self._epoch_identity: tuple[int | None, str] | None = None

    def is_current(self) -> bool:
        if self.reader is not None:
            return self.reader.is_current()
        return not self._settings.cache or self._cached_length == self.length

    @property
    def length(self) -> int:
        return len(self._dataset) if self.reader is None else self.reader.length

    @property
    def order(self) -> Order:
        if self.reader is None:
            return Order(self.length, self._settings.shuffle)
        return self.budget.order

    def start(self, choice: BackendChoice) -> Engine:
        if self.reader is None:
            matters = self._settings.collates and not self._settings.cache
            if matters and (waste := self.obstacle or wasted_source(self._dataset, True)):
                warn(waste)
            return dataset_engine(self._dataset, self._settings, choice)
        return source_engine(self.reader, self.budget, self._settings, choice)

    def identity(self) -> tuple[int | None, str]:
        """The number of rows, and a digest."""
        if self.reader is not None and not self.is_as_released:
            return self.length, self._reader_digest
        sized = not self.is_stream and hasattr(type(self._dataset), "__len__")
        return self.length if sized else None, digest(_subset_indices(self._dataset))

    def begin_epoch(self) -> None:
        self._epoch_identity = None

    def epoch_identity(self) -> tuple[int | None, str]:
        """The identity, found once an epoch, since a state may be saved at every step."""
        self._epoch_identity = self._epoch_identity or self.identity()
        return self._epoch_identity

    def order_name(self, world_size: int) -> str:
        settings = self._settings
        if not self.keeps_position:
            return "not kept"
        if settings.user_sampler is None:
            return self._own_order_name
        return f"a sampler's, {settings.step_size} at a time on {world_size} rank(s)"

    @cached_property
    def _own_order_name(self) -> str:
        return describe_order(self.order)

    @cached_property
    def _reader_digest(self) -> str:
        assert self.reader is not None
        return digest(self.reader.identity())

    @cached_property
    def budget(self) -> Budget:
        assert self.reader is not None
        settings = self._settings
        divide = all_for_slabs if settings.cache else divide_memory
        budget = divide(self.reader, settings.memory_limit, settings.shuffle)
        if self.is_as_released and settings.shuffle and budget.order.blocks is not None:
            budget.order = budget.order_without_blocks()
            warn(
                f"{_GOES_ON} the uniform shuffle that an earlier release gave a StackDataset, so "
                f"it decodes each chunk many times. {_ANEW}"
            )
        return budget


def has_stack(dataset: Any) -> bool:
    return any(isinstance(one, StackDataset) for one in _nested(dataset))


def _warn_of_stacks(reader: Reader, settings: Settings) -> None:
    for stack in zipped_in(reader):
        warn_of_unequal_segments(stack)
        if settings.cache and stack.has_clips:
            warn(
                "The cache keeps each clip or patch of a StackDataset's parts whole, and random "
                "ones are drawn only once. Use Clips(StackDataset(...)) or "
                "Patches(StackDataset(...)), whose rows it keeps once each."
            )


def reader_or_obstacle(
    dataset: Any, settings: Settings, find: Callable[[Any], Reader | None] = reader_of
) -> tuple[Reader | None, str | None]:
    """What ``find`` gives, or why a StackDataset of sources is read sample by sample after all."""
    if not has_stack(dataset):
        return find(dataset), None
    try:
        reader = find(dataset)
    except ValueError as error:
        if not _has_concat(dataset):
            raise
        # Collating promotes types, and a sampler or a collate_fn may keep unlike parts apart.
        return None, f"{error} Until then, the StackDataset is read one row at a time. {LOSSES}"
    obstacle = None if reader is None else _obstacle(reader, dataset, settings)
    return None if obstacle else reader, obstacle


def _has_concat(dataset: Any) -> bool:
    return isinstance(dataset, ConcatDataset) or any(map(_has_concat, wrapped_by(dataset)))


def _obstacle(reader: Reader, dataset: Any, settings: Settings) -> str | None:
    """Where reading by the batch would not give what a DataLoader gives."""
    if settings.collate_fn:
        for leaf in leaves_of(dataset):
            if isinstance(leaf, (np.ndarray, TensorDataset)):
                return (
                    f"collate_fn gets the samples of the StackDataset's {type(leaf).__name__} as "
                    f"that gives them, so all parts are read one row at a time. {LOSSES} Make "
                    "that part an ArraySource, or use batch_transform."
                )
        return None
    for kind, label in zip(reader.types, reader.labels, strict=True):
        if kind is not None and kind.is_text and kind.shape:
            return (
                f"A sample of {label} is several texts, which DataLoader groups by their place in "
                f"the sample, so the StackDataset is read one row at a time. {LOSSES} For clips, "
                "write Clips(StackDataset(...)), which gives a list for each sample."
            )
    if not isinstance(fields := reader.fields, ZippedFields):
        return None
    for key, steps in settings.transform.items():
        named = key if isinstance(key, tuple) else (key,)
        is_callable = bool(steps) and not isinstance(steps[0], Transform)
        if is_callable and any(map(fields.names_a_container, named)):
            return (
                f"transform[{key!r}] gives a callable a whole part of the StackDataset, so that is "
                f"read one row at a time. {LOSSES} Name a field, or use batch_transform."
            )
    return None


def _batch_reader(
    dataset: Any, settings: Settings, as_released: bool
) -> tuple[Reader | None, str | None]:
    """No reader where only a DataLoader's way of reading gives a DataLoader's result."""
    reader, obstacle = reader_or_obstacle(dataset, settings, partial(_reader_for, settings))
    if reader is None or not has_stack(dataset):  # Clips of a stack share their reader
        return reader, obstacle
    # Random clips were drawn once, and with in_order=False the place was not kept.
    if as_released and (reader.has_clips or not settings.in_order):
        way = "reading a StackDataset row by row, as an earlier release did"
        return None, f"{_GOES_ON} {way}. {_ANEW}"
    if settings.collate_fn and isinstance(reader.fields, ZippedFields):
        reader.fields = reader.fields.of_samples()
    return reader, None


def _reader_for(settings: Settings, dataset: Any) -> Reader | None:
    if not settings.collates:
        return None
    leaves = leaves_of(dataset)
    if all(isinstance(leaf, Source) for leaf in leaves):
        return reader_of(dataset)
    tensors = [t for leaf in leaves if isinstance(leaf, TensorDataset) for t in leaf.tensors]
    special = any(type(tensor) is not torch.Tensor or tensor.requires_grad for tensor in tensors)
    sampler = settings.user_sampler
    foreseeable = sampler is None or gives_fixed_rows(sampler, settings.sampler is None)
    has_source = any(isinstance(leaf, Source) for leaf in leaves)
    may_change = settings.collate_fn or settings.worker_init_fn or not foreseeable
    if special or (may_change and not (has_source and has_stack(dataset))):
        return None
    try:
        return reader_of(dataset)
    except (TypeError, ValueError, AttributeError):  # such as parts whose types torch would promote
        if has_source:
            raise
        return None


def _nested(dataset: Any) -> Iterator[Any]:
    """The dataset, and all that its Subsets and ConcatDatasets wrap."""
    yield dataset
    if isinstance(dataset, (Subset, ConcatDataset)):
        for part in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            yield from _nested(part)


def _subset_indices(dataset: Any) -> Iterator[bytes]:
    for indices in (np.asarray(one.indices) for one in _nested(dataset) if isinstance(one, Subset)):
        yield indices.astype("<i8").tobytes() if indices.dtype.kind in "iu" else b""
