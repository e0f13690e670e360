"""The loader."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from types import GenericAlias
from typing import Any, Literal

import torch
from torch.utils.data import IterableDataset, default_collate

from ..backends.choice import BackendChoice, check_backend, check_device
from ..cache.filling import known_bytes, place_for
from ..cache.reader import stored_part
from ..engines.base import Engine, Supply
from ..engines.settings import Settings
from ..engines.slabs import listed_rows
from ..errors import warn, whole_number
from ..order.position import Epoch, Position, Progress, Tracker
from ..order.samplers import BatchingFacts, Following, OwnSampler
from ..order.sharding import REMAINDERS, Share, checked_shard, current_share, ranks_problem
from ..order.state import State
from ..runtime.meter import Meter
from ..transforms.binding import needs_dali, steps_by_key
from . import arguments
from .build import check_batch_fits, checked_programs
from .explain import explanation
from .iterator import BatchIterator
from .snapshot import DataView
from .stats import Stats, stats_of

# DataLoader's other attributes, which programs read and set.
_AS_GIVEN = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "in_order", "pin_memory_device"),
    "collate_fn",
)


class DaliLoader:
    """Batches of torch tensors on the device, in place of ``torch.utils.data.DataLoader``.

    It takes a source or any other Dataset, and DataLoader's arguments. On a source,
    ``num_workers`` counts reader threads, and 0 chooses their number from the usable cores.

    Args:
        transform: A dict from a field (position, key or name) to a transform or a list of them.
            A bare transform or list goes to the first field.
        device: Where batches are. Auto is the current CUDA device, else the CPU.
        backend: ``"dali"`` or ``"torch"``. Auto is DALI where it can serve the device.
        seed: Fixes the order. Unset, it is drawn from ``generator`` or torch's global generator.
        cache: Read rows once, and keep them on the ``"device"``, the ``"host"`` or a ``"disk"``.
        cache_dir: The folder for a cache on disk.
        memory_limit: The bound on the loader's host buffers: bytes, or a string such as "500MB".
        shard: True splits each epoch over the torch.distributed group; ``(rank, world_size)`` says
            it outright; False gives every rank everything.
        remainder: Under ``shard``: ``"pad"`` or ``"drop"`` the fewest rows that give all ranks
            equal counts, or ``"keep"`` each row exactly once.
    """

    _seen: DataView | None
    _running: tuple[DataView, Engine] | None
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
        device: str | int | torch.device = "auto",
        backend: Literal["auto", "dali", "torch"] = "auto",
        seed: int | None = None,
        cache: Literal["device", "host", "disk"] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        memory_limit: int | str = "2GiB",
        shard: bool | tuple[int, int] | None = None,
        remainder: Literal["pad", "drop", "keep"] = "pad",
    ) -> None:
        shuffle = arguments.checked_flag("shuffle", shuffle)
        drop_last = arguments.checked_flag("drop_last", drop_last)
        arguments.check_sampling(batch_size, shuffle, sampler, batch_sampler, drop_last)
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, least=1)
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
            backend=backend_name,
            device=check_device(device, backend_name),
            seeded=seed is not None or bool(shard),
            cache=arguments.checked_choice("cache", cache, (None, "device", "host", "disk")),
            cache_dir=arguments.checked_cache_dir(cache_dir, cache),
            memory_limit=arguments.byte_count("memory_limit", memory_limit),
            shard=checked_shard(shard),
            remainder=arguments.checked_choice("remainder", remainder, REMAINDERS),
        )
        arguments.check_combination(dataset, settings)
        self._tracker = Tracker()
        self._following = Following(settings, dataset if self._is_stream else None)
        self._restored: State | None = None
        self._warned_of_ranks = False
        self._start_afresh()
        if (reader := self._view().reader) is None:
            arguments.check_as_data_loader(dataset, settings)
        else:
            checked_programs(reader, settings)
            check_batch_fits(reader, settings)
            if cache in ("host", "disk"):
                place = place_for(settings, torch.device("cpu"))
                place.require_room(known_bytes(stored_part(reader)))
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
        return OwnSampler(self) if self._settings.sampler is None else self._settings.sampler

    @property
    def batch_sampler(self) -> Any:
        if self.batch_size is None:
            return self._settings.batch_sampler
        return BatchingFacts(OwnSampler(self), self.batch_size, self.drop_last, self.__len__)

    @property
    def backend(self) -> str:
        """``"dali"`` or ``"torch"``."""
        return self._choice.name

    @property
    def device(self) -> torch.device:
        return self._choice.device

    def __getattr__(self, name: str) -> Any:
        if name not in _AS_GIVEN:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._settings.as_data_loader_has(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _AS_GIVEN:
            super().__setattr__(name, value)
            return
        self._settings = replace(self._settings, **{name: value})
        self._seen = None  # the next iteration starts an engine with it

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        return self._settings.steps(self._items_per_epoch())

    def __iter__(self) -> BatchIterator:
        return BatchIterator(self._begin_epoch, self.__len__, self._meter)

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration epoch ``epoch``, and tell a sampler that wants to know."""
        epoch = whole_number("epoch", epoch, least=0)
        self._tracker.set_epoch(epoch)
        if self._running is not None:
            self._running[1].expect(epoch)
        self._following.tell(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is, as a little JSON data. It is the same on every rank."""
        position, (view, sampler_epoch) = self._tracker.now(), (self._view(), self._following.epoch)
        if position.deals and self._tracker.latest and self._begun is not None:
            view, sampler_epoch = self._begun  # as they were, whatever has happened to them since
        order = self._order_name(view) if position.deals else ""
        if position.deals and not self._tracker.latest and self._restored is not None:
            order = self._restored.order
        return State(self._seed, position, *view.identity(), order, sampler_epoch).as_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on where ``state`` was saved."""
        if isinstance(state, Mapping) and not state:
            return
        saved, view = State.parse(state), self._view()
        saved.require_data(*view.identity())
        position = saved.position
        if position.finished:
            if self._order_name(view) != saved.order or not view.keeps_position:
                position = Position(position.epoch + 1)
        elif position.deals:
            group_may_come = self._settings.shard is True and self._share().world_size == 1
            if view.has_own_order or not group_may_come:
                saved.require_order(self._order_name(view))
            if not view.keeps_position:
                warn(
                    f"Epoch {position.epoch} starts again from its beginning: with an "
                    "IterableDataset or in_order=False, a state keeps only the epoch."
                )
                position = Position(position.epoch)
        self._seed, self._tracker, self._restored = saved.seed, Tracker(position), saved
        if saved.sampler_epoch is not None:
            self._following.tell(saved.sampler_epoch)

    def stats(self) -> Stats:
        """Where the time has gone so far. It prints as a table of stages, with advice."""
        return stats_of(self._meter, self._settings, self._dataset)

    def explain(self) -> str:
        """How each field is read and transformed, the kind of shuffle, backend, device, memory."""
        return explanation(self._dataset, self._view(), self._settings, self._choice)

    def close(self) -> None:
        """Stop threads and workers, and free memory and files. Iterating starts them again."""
        self._running = None
        for engine in list(self._engines):
            if engine.pid == os.getpid():
                engine.close()
        if self._seen is not None and self._seen.reader is not None:
            self._seen.reader.release()

    def __enter__(self) -> DaliLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        local = ("_seen", "_choice", "_running", "_engines", "_begun", "_meter")
        state = {name: value for name, value in self.__dict__.items() if name not in local}
        return {**state, "_tracker": copy.deepcopy(self._tracker)}  # for copy.copy, too

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start_afresh()

    def __repr__(self) -> str:
        shuffle = self._settings.shuffle
        return f"DaliLoader({self._dataset!r}, batch_size={self.batch_size}, shuffle={shuffle})"

    @contextmanager
    def _stand_in(self, borrow: bool) -> Iterator[DaliLoader]:
        """A copy to be timed, with a position of its own. It may borrow a cache that is filled."""
        twin = copy.copy(self)
        twin._following = copy.copy(self._following)
        twin._seen, twin._choice = self._view(), self._choice
        twin._running = self._running if borrow and self._settings.cache else None
        try:
            with self._meter.undone() if twin._running else self._paused():
                yield twin
        finally:
            for engine in list(twin._engines):
                engine.close()

    def _paused(self) -> AbstractContextManager[None]:
        running = self._running and self._running[1].pid == os.getpid()
        return self._running[1].paused() if self._running and running else nullcontext()

    def _start_afresh(self) -> None:
        self._seen = None
        self._begun: tuple[DataView, int | None] | None = None  # with the sampler's epoch
        self._choice = BackendChoice(self._settings.backend, self._settings.device)
        self._meter = Meter()
        self._running = None
        self._engines: weakref.WeakSet[Engine] = weakref.WeakSet()

    def _view(self) -> DataView:
        if self._seen is None or not self._seen.is_current():
            self._seen = DataView(self._dataset, self._settings)
        return self._seen

    def _share(self) -> Share:
        """Looked up each time, since a loader is often made and measured before its group is up."""
        return current_share(self._settings.shard, self._settings.remainder)

    def _order_name(self, view: DataView) -> str:
        return view.order_name(self._following.ranks(self._share()))

    def _items_per_epoch(self) -> int:
        sampler: Any = self._settings.user_sampler
        return self._share().count(self._view().length if sampler is None else len(sampler))

    def _begin_epoch(self) -> tuple[Supply, Progress, Tracker]:
        view, settings = self._view(), self._settings
        if not self._warned_of_ranks and (
            problem := ranks_problem(settings.shard, view.has_own_order)
        ):
            warn(problem)
            self._warned_of_ranks = True
        position = self._coming_position(view)
        engine, epoch = self._engine(view), self._epoch_at(position, view)
        progress = Progress(epoch, settings.step_size, self._steps_left(epoch), self._may_peek())
        sampled = None
        if settings.user_sampler is not None:
            sampled = self._following.steps(progress, position.opening)
        supply = engine.begin(epoch, sampled)
        self._tracker.begin(progress)
        self._begun = view, self._following.epoch
        return supply, progress, self._tracker

    def _coming_position(self, view: DataView) -> Position:
        """A restored one is checked again, since data, group and sampler may have changed."""
        position, saved = self._tracker.coming(), self._restored
        if saved is not None and position.deals:
            if saved.sampler_epoch not in (None, self._following.epoch):
                self._tracker.set_epoch(position.epoch + 1)
                return self._tracker.coming()
            saved.require_data(*view.identity())
            saved.require_order(self._order_name(view))
        return position

    def _engine(self, view: DataView) -> Engine:
        if not (self._running and self._running[0] is view and self._running[1].pid == os.getpid()):
            self._running = None  # free the old buffers before taking new ones
            self._running = view, view.start(self._choice)
            self._engines.add(self._running[1])
        return self._running[1]

    def _may_peek(self) -> bool:
        try:
            return bool(self._settings.shard) and len(self) > 1
        except (TypeError, NotImplementedError):  # a sampler with no length
            return True

    def _epoch_at(self, position: Position, view: DataView) -> Epoch:
        return Epoch.at(
            position, self._seed, self._share(), view.length if view.has_own_order else 0
        )

    def _steps_left(self, epoch: Epoch) -> int | None:
        """For the first rank, which never has fewer than another."""
        settings, first = self._settings, epoch.share._replace(rank=0)
        sampler: Any = settings.user_sampler
        if sampler is None:
            spans = first.spans(epoch.length, epoch.deals)
            return None if self._is_stream else settings.steps(sum(map(len, spans)))
        try:
            return settings.steps(max(0, first.count(len(sampler)) - epoch.deals[-1].delivered))
        except (TypeError, NotImplementedError):
            return None

    def _row_count(self) -> int:
        by_batches = self._settings.batch_sampler is not None
        return len(self._dataset) if by_batches else self._items_per_epoch()

    def _coming_rows(self) -> Iterator[int]:
        if self._settings.user_sampler is not None:
            own = self._settings.sampler
            yield from range(len(self._dataset)) if own is None else own
            return
        view = self._view()
        epoch = self._epoch_at(self._tracker.coming(), view)
        for rows in listed_rows(epoch.ordered(view.order), epoch.spans(1, False), 1):
            yield from rows
