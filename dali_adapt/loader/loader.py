"""The loader."""

from __future__ import annotations

import copy
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from types import GenericAlias
from typing import Any, Literal

import torch
from torch.utils.data import IterableDataset, default_collate

from ..backends.choice import BackendChoice, check_backend, check_device
from ..cache.entry import checked_key
from ..cache.filling import known_bytes
from ..cache.reader import stored_part
from ..engines.base import Engine, EpochStream
from ..engines.settings import Settings
from ..errors import warn, whole_number
from ..order.position import Position, Progress, Tracker
from ..order.samplers import SamplerDriver
from ..order.sharding import REMAINDERS
from ..order.state import State
from ..pickles import plain
from ..runtime.meter import Meter
from ..transforms.binding import needs_dali, steps_by_key
from . import arguments, lightning
from .batch_size import check_batch_fits
from .build import checked_chains, medium_for
from .explain import explanation
from .facades import BatchSamplerFacade, SamplerFacade, SequentialFacade, check_rebuilding
from .iterator import BatchIterator
from .own_states import OwnStates
from .resumable import Resumable
from .snapshot import DatasetSnapshot
from .stats import Stats, stats_of

# DataLoader's other attributes, which programs read and set.
AS_GIVEN = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "in_order", "pin_memory_device"),
    "collate_fn",
)


class DaliLoader(Resumable):
    """Batches of torch tensors on the device, in place of ``torch.utils.data.DataLoader``.

    It takes a source or any other Dataset, and DataLoader's arguments. On a source,
    ``num_workers`` counts reader threads, and 0 chooses their number from the usable cores.

    Args:
        transform: A dict from a field (position, key or name) to a transform or a list of them.
            A bare transform or list goes to the first field.
        batch_transform: A function from the whole batch, on the device, to what the loop gets. It
            runs last, on the loop's thread.
        device: Where batches are. Auto is the current CUDA device, else the CPU.
        backend: ``"dali"`` or ``"torch"``. Auto is DALI where it can serve the device.
        seed: Fixes the order. Unset, it is drawn from ``generator`` or torch's global generator.
            Under ``shard`` it is then the generator's first seed, that of Lightning's
            ``seed_everything``, or 0.
        cache: Read rows once, and keep them on the ``"device"``, the ``"host"`` or a ``"disk"``.
        cache_dir: The folder for a cache on disk.
        cache_key: A name that makes a cache on disk last. A machine's ranks and later runs share
            it: one fills it, and the others wait. One that is of other data raises DataError.
        memory_limit: The bound on the loader's host buffers: bytes, or a string such as "500MB".
        device_memory_limit: The bound on GPU memory for work done ahead of the loop, with its
            intermediates and without ``cache``. It rises to three batches where it must.
        shard: True splits each epoch over the torch.distributed group, also that of a sampler or an
            IterableDataset; ``(rank, world_size)`` says it outright; False leaves it whole.
        remainder: Under ``shard``: ``"pad"`` or ``"drop"`` the fewest rows that give all ranks
            equal counts, or ``"keep"`` each row exactly once.
    """

    _not_pickled = (
        "_seen",
        "_choice",
        "_running",
        "_engines",
        "_iterators",
        "_begun",
        "_meter",
        "_own",
    )
    _running: tuple[DatasetSnapshot, Engine] | None
    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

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
        batch_transform: Callable[[Any], Any] | None = None,
        device: str | int | torch.device = "auto",
        backend: Literal["auto", "dali", "torch"] = "auto",
        seed: int | None = None,
        cache: Literal["device", "host", "disk"] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_key: str | None = None,
        memory_limit: int | str = "2GiB",
        device_memory_limit: int | str = "256MiB",
        shard: bool | tuple[int, int] | None = None,
        remainder: Literal["pad", "drop", "keep"] = "pad",
    ) -> None:
        shuffle = arguments.checked_flag("shuffle", shuffle)
        drop_last = arguments.checked_flag("drop_last", drop_last)
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, least=1)
        arguments.check_sampling(batch_size, shuffle, sampler, batch_sampler, drop_last)
        if prefetch_factor is not None:
            prefetch_factor = whole_number("prefetch_factor", prefetch_factor, least=1)
        collates = batch_size is not None
        steps = steps_by_key(transform)
        backend_name = check_backend(backend, needs_dali(steps))
        self._dataset = dataset
        self._is_stream = isinstance(dataset, IterableDataset)
        self._settings = settings = Settings(
            batch_size=batch_size if batch_sampler is None else None,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=whole_number("num_workers", num_workers, least=0),
            collate_fn=None if collates and collate_fn is default_collate else collate_fn,
            pin_memory=bool(pin_memory),
            drop_last=drop_last,
            timeout=arguments.checked_timeout(timeout),
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=bool(persistent_workers),
            pin_memory_device=pin_memory_device,
            in_order=bool(in_order),
            transform=steps,
            batch_transform=arguments.checked_batch_transform(batch_transform),
            backend=backend_name,
            device=check_device(device, backend_name),
            seeded=seed is not None or bool(shard),
            cache=arguments.checked_choice("cache", cache, (None, "device", "host", "disk")),
            cache_dir=arguments.checked_cache_dir(cache_dir, cache),
            cache_key=checked_key(cache_key, cache),
            memory_limit=arguments.byte_count("memory_limit", memory_limit),
            device_memory_limit=arguments.byte_count("device_memory_limit", device_memory_limit),
            shard=arguments.checked_shard(shard),
            remainder=arguments.checked_choice("remainder", remainder, REMAINDERS),
        )
        arguments.check_combination(dataset, settings)
        self._tracker = Tracker()
        self._restored = None
        self._warned_of_ranks = False
        self._start_afresh()
        if (reader := self._snapshot().reader) is None:
            arguments.check_as_data_loader(dataset, settings)
        else:
            check_batch_fits(reader, checked_chains(reader, settings), settings, self._choice)
            if cache in ("host", "disk"):
                medium_for(settings, self._choice).require_room(known_bytes(stored_part(reader)))
        self._seed = arguments.checked_seed(seed, generator, bool(shard), shuffle)

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        return self._settings.batch_size

    @property
    def drop_last(self) -> bool:
        return self._settings.drop_last

    @property
    def sampler(self) -> Any:
        if self._settings.sampler is not None:
            return self._settings.sampler
        in_order = not self._settings.shuffle and self._settings.batch_sampler is None
        return SequentialFacade(self) if in_order else SamplerFacade(self)

    @property
    def batch_sampler(self) -> Any:
        if self.batch_size is None:
            return self._settings.batch_sampler
        return BatchSamplerFacade(SamplerFacade(self), self.batch_size, self.drop_last)

    @property
    def backend(self) -> str:
        """``"dali"`` or ``"torch"``."""
        return self._choice.name

    @property
    def device(self) -> torch.device:
        return self._choice.device

    def __getattr__(self, name: str) -> Any:
        if name not in AS_GIVEN:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name == "collate_fn":
            check_rebuilding(self._settings, sys._getframe(1).f_globals.get("__name__", ""))
        return self._settings.as_data_loader_has(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in AS_GIVEN:
            super().__setattr__(name, value)
            return
        self._settings = replace(self._settings, **{name: value})
        self._seen = None  # the next iteration starts an engine with it

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        self._own.reported_steps = steps = self._settings.steps(self._items_per_epoch())
        return steps

    def __iter__(self) -> BatchIterator:
        self._cycles += lightning.is_cycling(sys._getframe(1))
        last = self._settings.batch_transform
        batches = BatchIterator(self._begin_epoch, self.__len__, self._meter, last)
        self._iterators.add(batches)
        return batches

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration epoch ``epoch``, and tell a sampler that wants to know."""
        epoch = whole_number("epoch", epoch, least=0)
        self._tracker.set_epoch(epoch)
        if self._running is not None:
            self._running[1].expect(epoch)
        self._sampler_driver.tell(epoch)

    def stats(self) -> Stats:
        """Where the time has gone so far. It prints as a table of stages, with advice."""
        return stats_of(self._meter, self._settings, self._dataset)

    def explain(self) -> str:
        """How each field is read and transformed, the kind of shuffle, backend, device, memory."""
        return explanation(self._dataset, self._snapshot(), self._settings, self._choice)

    def close(self) -> None:
        """Stop threads and workers, and free memory and files. Iterating starts them again."""
        self._running = None
        for batches in list(self._iterators):
            if batches.holds_batches and self.device.type == "cuda":
                batches.drop_batches()
        for engine in list(self._engines):
            if engine.owner.is_here:
                engine.close()
        if self._seen is not None and self._seen.reader is not None:
            self._seen.reader.release()

    def __enter__(self) -> DaliLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        driver = self._sampler_driver
        return {
            **super().__getstate__(),
            "_settings": dict(vars(self._settings)),
            "_tracker": self._tracker.saved(),
            "_restored": plain(self._restored),
            "_sampler_driver": (driver.told, driver.generator_states),
        }

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        saved = dict(vars(self))
        self._settings = Settings(**saved["_settings"])
        self._start_afresh()
        self._tracker = Tracker.restored(saved["_tracker"])
        self._sampler_driver.told, self._sampler_driver.generator_states = saved["_sampler_driver"]
        if restored := saved["_restored"]:
            self._restored = State(restored[0], Position.restored(restored[1]), *restored[2:])

    def __repr__(self) -> str:
        shuffle = self._settings.shuffle
        return f"DaliLoader({self._dataset!r}, batch_size={self.batch_size}, shuffle={shuffle})"

    @contextmanager
    def _stand_in(self, borrow: bool) -> Iterator[DaliLoader]:
        """A copy to be timed, with a position of its own. It may borrow a cache that is filled."""
        twin = copy.copy(self)
        twin._seen, twin._choice = self._snapshot(), self._choice
        twin._running = self._running if borrow and self._settings.cache else None
        try:
            with self._meter.undone() if twin._running else self._paused():
                yield twin
        finally:
            for engine in list(twin._engines):
                engine.close()

    def _copy_with(self, seed: int | None, **changes: Any) -> DaliLoader:
        """One at the same position, with other settings."""
        twin = copy.copy(self)
        state = twin.__getstate__()
        state["_settings"].update(changes)
        twin.__setstate__({**state, "_seed": seed})
        return twin

    def _paused(self) -> AbstractContextManager[None]:
        running = self._running and self._running[1].owner.is_here
        return self._running[1].paused() if self._running and running else nullcontext()

    def _start_afresh(self) -> None:
        settings, stream = self._settings, self._dataset if self._is_stream else None
        batching = settings.batch_size, settings.drop_last, bool(settings.shard)
        by_batches = settings.batch_sampler is not None
        self._sampler_driver = SamplerDriver(settings.user_sampler, *batching, by_batches, stream)
        self._own = OwnStates(self._sampler_driver, stream)
        self._seen = None
        self._begun = None
        self._choice = BackendChoice(self._settings.backend, self._settings.device)
        self._meter = Meter()
        self._running = None
        self._engines: weakref.WeakSet[Engine] = weakref.WeakSet()
        self._iterators: weakref.WeakSet[BatchIterator] = weakref.WeakSet()

    def _begin_epoch(self) -> tuple[EpochStream, Progress, Tracker]:
        snapshot, settings = self._snapshot(), self._settings
        if not self._warned_of_ranks and (
            problem := arguments.ranks_problem(self._dataset, settings)
        ):
            warn(problem)
            self._warned_of_ranks = True
        if (settings.drop_last or settings.shard) and lightning.is_predicting():
            lightning.check_predicting(self._dataset, settings)
        position = self._coming_position(snapshot)
        engine, progress = self._engine(snapshot), self._progress_from(position, snapshot)
        sampled = self._own.begin(progress, position, self._loaded_own_state(position), settings)
        sampler_epoch = self._sampler_driver.epoch  # before the sampler is iterated
        stream = engine.begin(progress.epoch, sampled)
        self._tracker.begin(progress)
        snapshot.begin_epoch()
        self._begun, self._has_begun_since_loading = (snapshot, sampler_epoch), True
        return stream, progress, self._tracker

    def _engine(self, snapshot: DatasetSnapshot) -> Engine:
        if not (self._running and self._running[0] is snapshot and self._running[1].owner.is_here):
            self._running = None  # free the old buffers before taking new ones
            self._running = snapshot, snapshot.start(self._choice)
            self._engines.add(self._running[1])
        return self._running[1]
