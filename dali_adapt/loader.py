"""The loader."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal

import torch

from . import arguments
from .backends.choice import check_backend, check_device, choose, make_backend
from .budget import divide_memory
from .errors import whole_number
from .iteration import BatchIterator
from .machine import usable_cores
from .order import Draw
from .plans import Batched
from .prefetch import Feed, Prefetcher, Schedule
from .programs import Program, steps_by_slot
from .samplers import BatchingFacts, OwnSampler, batch_count
from .sources.reader import Reader
from .sources.wrappers import require_reader

_MOST_CHOSEN_THREADS = 8  # beyond this they mostly wait for the GIL


class DaliLoader:
    """Batches of torch tensors on the device, in place of ``torch.utils.data.DataLoader``.

    The positional arguments are DataLoader's. ``num_workers`` counts reader threads, and 0 chooses
    their number from the usable cores.

    Args:
        transform: A dict from a field (position, key or name) to a transform or a list of them.
            A bare transform or list goes to the first field.
        device: Where batches are. Auto is the current CUDA device, else the CPU.
        backend: ``"dali"`` or ``"torch"``. Auto is DALI where it can serve the device.
        seed: Fixes the order. Unset, it is drawn from ``generator`` or torch's global generator.
        memory_limit: The bound on the loader's host buffers: bytes, or a string such as "500MB".
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        transform: Any = None,
        device: str | int | torch.device = "auto",
        backend: Literal["auto", "dali", "torch"] = "auto",
        seed: int | None = None,
        memory_limit: int | str = "2GiB",
    ) -> None:
        self._shuffle = arguments.checked_flag("shuffle", shuffle)
        drop_last = arguments.checked_flag("drop_last", drop_last)
        arguments.check_sampling(batch_size, self._shuffle, sampler, batch_sampler, drop_last)
        if collate_fn is not None:
            raise ValueError(
                "DaliLoader reads whole batches, so there are no samples for a collate_fn. Use "
                "transform=: T.Pad for variable-length rows, or a callable on a field's batch."
            )
        batch_size = whole_number("batch_size", batch_size, least=1)
        reader = require_reader(dataset, "DaliLoader")
        self._dataset = dataset
        self._sampler = sampler
        self._batch_sampler = batch_sampler
        self._steps = steps_by_slot(transform, reader.fields)
        self._programs(reader)
        self._reader: Reader | None = reader
        self._memory_limit = arguments.byte_count("memory_limit", memory_limit)
        self._pin_memory = bool(pin_memory)
        self._wanted = (check_backend(backend), check_device(device, backend))
        self._chosen: tuple[str, torch.device] | None = None
        self._schedule = Schedule(
            batch_size=batch_size,
            drop_last=drop_last,
            sampled=batch_sampler if sampler is None else Batched(sampler, batch_size, drop_last),
            sampled_by="The batch_sampler" if sampler is None else "The sampler",
            threads=whole_number("num_workers", num_workers, least=0),
            slabs_per_thread=whole_number(
                "prefetch_factor", 2 if prefetch_factor is None else prefetch_factor, least=1
            ),
            persistent=bool(persistent_workers),
            timeout=arguments.checked_timeout(timeout),
            seed=arguments.checked_seed(seed, generator),
        )
        self._epoch = 0
        self._prefetcher: Prefetcher | None = None
        self._started: weakref.WeakSet[Prefetcher] = weakref.WeakSet()

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        return self._schedule.batch_size if self._batch_sampler is None else None

    @property
    def drop_last(self) -> bool:
        return self._schedule.drop_last

    @property
    def sampler(self) -> Any:
        return OwnSampler(self) if self._sampler is None else self._sampler

    @property
    def batch_sampler(self) -> Any:
        if self._batch_sampler is not None:
            return self._batch_sampler
        return BatchingFacts(self.sampler, self._schedule.batch_size, self.drop_last)

    @property
    def backend(self) -> str:
        """``"dali"`` or ``"torch"``."""
        return self._choice()[0]

    @property
    def device(self) -> torch.device:
        return self._choice()[1]

    def __len__(self) -> int:
        if self._batch_sampler is not None:
            return len(self._batch_sampler)  # type: ignore[arg-type]
        rows = self._current_reader().length if self._sampler is None else len(self.sampler)
        return batch_count(rows, self._schedule.batch_size, self.drop_last)

    def __iter__(self) -> BatchIterator:
        return BatchIterator(self._begin_epoch, self.__len__)

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration epoch ``epoch``, and tell a sampler that wants to know."""
        self._epoch = whole_number("epoch", epoch, least=0)
        if self._prefetcher is not None:
            self._prefetcher.expect(self._epoch)
        told: list[Any] = [
            self._sampler,
            self._batch_sampler,
            getattr(self._batch_sampler, "sampler", None),
        ]
        for sampler in [s for s in told if hasattr(s, "set_epoch")][:1]:
            sampler.set_epoch(self._epoch)

    def close(self) -> None:
        """Stop the threads, and free memory and files. A new iteration starts them again."""
        self._prefetcher = None
        for prefetcher in list(self._started):
            prefetcher.close()
        if self._reader is not None:
            self._reader.release()

    def __enter__(self) -> DaliLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, **dict.fromkeys(["_reader", "_chosen", "_prefetcher", "_started"])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _started=weakref.WeakSet())

    def __repr__(self) -> str:
        return (
            f"DaliLoader({self._dataset!r}, batch_size={self.batch_size}, shuffle={self._shuffle})"
        )

    def _choice(self) -> tuple[str, torch.device]:
        if self._chosen is None:
            self._chosen = choose(*self._wanted)
        return self._chosen

    def _current_reader(self) -> Reader:
        if self._reader is None or not self._reader.is_current():
            self._reader = require_reader(self._dataset, "DaliLoader")
        return self._reader

    def _programs(self, reader: Reader) -> list[Program]:
        programs = [Program(reader.label(slot), self._steps[slot]) for slot in reader.slots]
        for program, kind in zip(programs, reader.types, strict=True):
            if kind is not None:
                program.check(kind)
        return programs

    def _begin_epoch(self) -> tuple[Prefetcher, Feed]:
        reader, prefetcher = self._current_reader(), self._prefetcher
        if prefetcher is None or prefetcher.reader is not reader or prefetcher.pid != os.getpid():
            self._prefetcher = prefetcher = None  # free the old buffers before taking new ones
            self._prefetcher = prefetcher = self._start(reader)
            self._started.add(prefetcher)
        feed = prefetcher.begin(self._epoch)
        self._epoch += 1
        return prefetcher, feed

    def _start(self, reader: Reader) -> Prefetcher:
        budget = divide_memory(reader, self._memory_limit, self._shuffle)
        threads = self._schedule.threads
        if not threads:
            scratch = max([1, *(column.scratch_bytes for column in reader.columns())])
            affordable = self._memory_limit // 4 // scratch
            threads = max(1, min(max(2, usable_cores()), _MOST_CHOSEN_THREADS, affordable))
        backend = make_backend(*self._choice(), self._memory_limit, self._pin_memory)
        schedule = replace(self._schedule, threads=threads)
        return Prefetcher(reader, self._programs(reader), backend, budget, schedule)

    def _coming_rows(self) -> Iterable[Any]:
        order = divide_memory(self._current_reader(), self._memory_limit, self._shuffle).order
        rows = order.rows(Draw(self._schedule.seed, self._epoch))
        return range(order.length) if rows is None else rows
