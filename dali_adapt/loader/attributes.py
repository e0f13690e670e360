"""The attributes that a DaliLoader shares with torch's DataLoader."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.context import BaseContext
from typing import Any

import torch

from ..engines.settings import Settings
from .facades import (
    BatchSamplerFacade,
    SamplerFacade,
    SequentialFacade,
    check_rebuilding,
    lost_by_rebuilding,
)
from .snapshot import DatasetSnapshot


class DataLoaderAttributes:
    """The part of DaliLoader that programs and frameworks read and set as on a DataLoader."""

    _dataset: Any
    _settings: Settings
    _seen: DatasetSnapshot | None

    # The dataset and the samplers are the user's own objects. A narrower type than Any would
    # reject `len(loader.dataset)` and `loader.sampler.set_epoch(n)`.

    @property
    def dataset(self) -> Any:
        """The source or Dataset that the loader reads."""
        return self._dataset

    @property
    def sampler(self) -> Any:
        """The sampler that was passed, or else an object that stands for this rank's rows.

        That object has a length and a `set_epoch` method. Iterating over it gives the row numbers
        of the coming epoch, and does not use that epoch up.
        """
        if self._settings.sampler is not None:
            return self._settings.sampler
        in_order = not self._settings.shuffle and self._settings.batch_sampler is None
        return SequentialFacade(self) if in_order else SamplerFacade(self)

    @property
    def batch_sampler(self) -> Any:
        """The batch sampler that was passed, or else an object that describes the batches.

        That object has a length and the attributes `sampler`, `batch_size` and `drop_last`.
        Iterating over it raises `TypeError`. With `batch_size=None`, the value is None.
        """
        if self.batch_size is None:
            return self._settings.batch_sampler
        return BatchSamplerFacade(SamplerFacade(self), self.batch_size, self.drop_last)

    @property
    def batch_size(self) -> int | None:
        """The number of rows per batch, or None with a `batch_sampler` or without batching."""
        return self._settings.batch_size

    @property
    def drop_last(self) -> bool:
        """Whether the last batch of an epoch is left out if it is short."""
        return self._settings.drop_last

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        """The function that makes a batch of samples; by default torch's. It can be set.

        Programs read this attribute to build a plain DataLoader, which would lose the loader's
        `transform`, `batch_transform` and `shard`. If the loader has one of those, reading the
        attribute issues a `LoaderWarning`. Within Accelerate it raises `TypeError` instead, as it
        does within Opacus and Ray where a transform would be lost.
        """
        check_rebuilding(self._settings, sys._getframe(1).f_globals.get("__name__", ""))
        function: Callable[[Any], Any] = self._settings.as_data_loader_has("collate_fn")
        return function

    @collate_fn.setter
    def collate_fn(self, value: Callable[[Any], Any] | None) -> None:
        self._change(collate_fn=value)

    @property
    def prefetch_factor(self) -> int | None:
        """How far each reader thread or worker process reads ahead. It can be set."""
        factor: int | None = self._settings.as_data_loader_has("prefetch_factor")
        return factor

    @prefetch_factor.setter
    def prefetch_factor(self, value: int | None) -> None:
        self._change(prefetch_factor=value)

    @property
    def num_workers(self) -> int:
        """The number of reader threads or worker processes that was asked for. It can be set."""
        return self._settings.num_workers

    @num_workers.setter
    def num_workers(self, value: int) -> None:
        self._change(num_workers=value)

    @property
    def pin_memory(self) -> bool:
        """Whether batches on the CPU are put in pinned memory. It can be set."""
        return self._settings.pin_memory

    @pin_memory.setter
    def pin_memory(self, value: bool) -> None:
        self._change(pin_memory=value)

    @property
    def pin_memory_device(self) -> str:
        """The argument of that name, which has no effect. It can be set."""
        return self._settings.pin_memory_device

    @pin_memory_device.setter
    def pin_memory_device(self, value: str) -> None:
        self._change(pin_memory_device=value)

    @property
    def timeout(self) -> float:
        """The seconds that `next()` waits for a batch, or 0 for no limit. It can be set."""
        return self._settings.timeout

    @timeout.setter
    def timeout(self, value: float) -> None:
        self._change(timeout=value)

    @property
    def worker_init_fn(self) -> Callable[[int], None] | None:
        """The function that each worker process calls as it starts, or None. It can be set."""
        return self._settings.worker_init_fn

    @worker_init_fn.setter
    def worker_init_fn(self, value: Callable[[int], None] | None) -> None:
        self._change(worker_init_fn=value)

    @property
    def multiprocessing_context(self) -> str | BaseContext | None:
        """How processes are started, or None for the default way. It can be set."""
        context: str | BaseContext | None = self._settings.multiprocessing_context
        return context

    @multiprocessing_context.setter
    def multiprocessing_context(self, value: str | BaseContext | None) -> None:
        self._change(multiprocessing_context=value)

    @property
    def generator(self) -> torch.Generator | None:
        """The torch generator that was passed, or None. It can be set."""
        return self._settings.generator

    @generator.setter
    def generator(self, value: torch.Generator | None) -> None:
        self._change(generator=value)

    @property
    def persistent_workers(self) -> bool:
        """Whether worker processes last from one epoch to the next. It can be set."""
        return self._settings.persistent_workers

    @persistent_workers.setter
    def persistent_workers(self, value: bool) -> None:
        self._change(persistent_workers=value)

    @property
    def in_order(self) -> bool:
        """Whether the batches of worker processes arrive in order. It can be set."""
        return self._settings.in_order

    @in_order.setter
    def in_order(self, value: bool) -> None:
        self._change(in_order=value)

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may hide a property behind a method or a class attribute of the same name.
        if name in SETTABLE:
            vars(DataLoaderAttributes)[name].fset(self, value)
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        # Debuggers and mocks read every name that is listed, and reading collate_fn may warn.
        warns = hasattr(self, "_settings") and lost_by_rebuilding(self._settings)
        return [name for name in super().__dir__() if not (warns and name == "collate_fn")]

    def _change(self, **settings: Any) -> None:
        self._settings = replace(self._settings, **settings)
        self._seen = None  # the next iteration starts an engine with the new settings


SETTABLE = frozenset(
    name
    for name, member in vars(DataLoaderAttributes).items()
    if isinstance(member, property) and member.fset is not None
)
