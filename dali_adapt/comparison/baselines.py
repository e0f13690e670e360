"""DataLoaders that deliver what a given loader does: its data, order, transforms and device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ..engines.base import unchanged
from ..engines.dataset.collate import choose_collate
from ..engines.dataset.workers import worker_options
from ..engines.settings import Settings
from ..loader.snapshot import reader_or_obstacle
from ..rows.fields import Fields
from ..rows.nested import moved
from ..runtime.formatting import counted
from ..sources.readers.zipped_fields import ZippedFields
from ..transforms import CodePoints, Labels, Normalize, Pad
from ..transforms.base import SampleTransform
from ..transforms.binding import BatchChains, StepsByKey, needs_dali, through_functions
from ..transforms.chain import Step, TransformChain, gives_lengths
from .datasets import Batches, ways_to_read


class Variant(NamedTuple):
    workers: int
    reading: type[Batches] | None  # None for the dataset's own samples
    transforms_in_workers: bool  # otherwise only those that cannot wait for the device

    def __str__(self) -> str:
        way = self.reading.way if self.reading else "sample by sample"
        return f"{counted(self.workers, 'worker')}, reading {way}"


class Baselines:
    def __init__(self, dataset: Any, settings: Settings, device: torch.device) -> None:
        if needs_dali(settings.transform):
            raise ValueError("No DataLoader can run T.Dali. Give compare a baseline of your own.")
        self._dataset, self._settings, self._device = dataset, settings, device
        self._reader = reader_or_obstacle(dataset, settings)[0] if settings.collates else None

    def variants(self, cores: int) -> list[Variant]:
        """The likeliest first. Whichever wins is then tried with ``other_worker_counts``."""
        settings = self._settings
        readings: list[Any] = [None]
        if self._reader is not None and settings.collate_fn is None:
            readings = ways_to_read(self._dataset)
        counts = [settings.num_workers] if self._is_stream else [cores, 0]
        return [
            Variant(workers, reading, early)
            for reading, workers, early in itertools.product(readings, counts, (False, True))
            if not early or (workers and settings.transform)
        ]

    def other_worker_counts(self, cores: int) -> list[int]:
        if self._is_stream:  # more workers might repeat its rows
            return []
        own = self._settings.num_workers if self._reader is None else 0
        return sorted({cores // 4, cores // 2, own} - {0, cores})

    def build(self, variant: Variant) -> Baseline:
        settings = self._settings
        named = self._reader.fields if self._reader else None
        halves = _Halves(settings.transform, named, variant.transforms_in_workers, self._device)
        if isinstance(named, ZippedFields) and named.is_nested and not settings.collate_fn:
            halves.nested = named
        options = {
            **worker_options(settings, variant.workers),
            "persistent_workers": variant.workers > 0,
            "pin_memory": self._device.type == "cuda",
        }
        if variant.reading is None:
            steps = settings.transform if settings.collates else {}
            collate = choose_collate(settings.collate_fn, steps)
            halves.collate = collate or settings.as_data_loader_has("collate_fn")
            loader = DataLoader(
                self._dataset, **self._batching(), collate_fn=halves.first, **options
            )
        else:
            batches = variant.reading(
                self._dataset, settings.memory_limit // max(1, variant.workers)
            )
            options.update(batch_size=None, sampler=self._batch_sampler())
            loader = DataLoader(batches, collate_fn=halves.first, **options)
        last = settings.batch_transform or unchanged
        return Baseline(loader, lambda batch: last(halves.second(batch)), settings.batch_size)

    @property
    def _is_stream(self) -> bool:
        return isinstance(self._dataset, IterableDataset)

    def _batching(self) -> dict[str, Any]:
        settings = self._settings
        if settings.batch_sampler is not None:
            return {"batch_sampler": settings.batch_sampler}
        names = ("batch_size", "shuffle", "sampler", "drop_last")
        return {name: getattr(settings, name) for name in names}

    def _batch_sampler(self) -> Any:
        settings = self._settings
        if settings.batch_sampler is not None:
            return settings.batch_sampler
        rows = settings.sampler
        if rows is None:
            rows = (RandomSampler if settings.shuffle else SequentialSampler)(self._dataset)
        return BatchSampler(rows, settings.step_size, settings.drop_last)


class Baseline:
    def __init__(
        self, loader: DataLoader[Any], finish: Callable[[Any], Any], batch_size: int | None
    ) -> None:
        self.loader, self._finish, self.batch_size = loader, finish, batch_size
        self.num_workers, self.prefetch_factor = loader.num_workers, loader.prefetch_factor

    def __iter__(self) -> Iterator[Any]:
        return map(self._finish, self.loader)


class _Halves:
    """The transforms, split between the DataLoader's workers and the loop."""

    def __init__(
        self, steps: StepsByKey, named: Fields | None, all_first: bool, device: torch.device
    ) -> None:
        self.collate: Callable[[Any], Any] = unchanged
        self.nested: ZippedFields | None = None
        self._chains, self._has_steps = BatchChains(steps, named), bool(steps)
        self._is_single = named is not None and named.form == "single"
        self._all_first, self._device = all_first, device

    def first(self, samples: Any) -> Any:
        return self._applied(self.collate(samples), first=True)

    def second(self, batch: Any) -> Any:
        return self._applied(on_device(batch, self._device), first=False)

    def _applied(self, batch: Any, first: bool) -> Any:
        if not self._has_steps:
            return batch
        if self.nested is None:
            return self._applied_to_fields(batch, first)
        by_path = dict(zip(self.nested.keys, self.nested.values_in(batch), strict=True))
        return self.nested.arrange(list(self._applied_to_fields(by_path, first).values()))

    def _applied_to_fields(self, batch: Any, first: bool) -> Any:
        values, chains, joined = self._chains.split(batch, self._is_single)
        if first:
            through_functions(values, chains, _call)
        for index, chain in enumerate(chain.last for chain in chains):
            some = slice(self._split(chain)) if first else slice(self._split(chain), None)
            values[index] = value = chain.call_steps(some, values[index], _call, unchanged)
            if not first and any(map(gives_lengths, chain.steps)):
                values[index] = value[0], value[1].cpu()
        return joined(values)

    def _split(self, chain: TransformChain) -> int:
        ahead = chain.steps[: len(chain.in_reader) + chain.pads_in_caller]
        if self._all_first:  # a callable expects its batch on the device
            return len(chain.steps if self._device.type == "cpu" else ahead)
        on_host = (CodePoints, Labels, Pad, SampleTransform)
        return max((n + 1 for n, step in enumerate(ahead) if isinstance(step, on_host)), default=0)


def on_device(batch: Any, device: torch.device) -> Any:
    return batch if device.type == "cpu" else moved(batch, device, non_blocking=True)


def _call(step: Step, value: Any) -> Any:
    return step._in_place(value) if type(step) is Normalize else step(value)
