"""Running a DataLoader over the indices of our epochs."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from ...errors import TimedOut, closed_error
from ...order.own_state import has_own_state
from ...order.position import Epoch
from ...order.sharding import Shard
from ...order.shuffle import WORKERS, Order
from ...order.streams import StreamPass
from ...rows.nested import rows_in
from ...runtime.machine import process_group
from ...runtime.meter import DATASET, timed
from ...runtime.process import Owner, first_at_exit
from ...runtime.torch_private import from_a_worker, next_without_label, shut_down_workers
from ..base import Engine, EpochStream, Failure, Pending, Sampled, unchanged
from ..settings import Settings
from ..slabs import listed_rows
from .streams import Receiver, StreamBatches
from .worker_errors import explained, note_open_handles, start_worker

_inherited_iterators: list[Any] = []
_runs_with_workers: weakref.WeakSet[_Run] = weakref.WeakSet()


def worker_options(settings: Settings, count: int | None = None) -> dict[str, Any]:
    """The DataLoader arguments that say how its workers run."""
    names = ("num_workers", "timeout", "worker_init_fn", "multiprocessing_context")
    options = {name: getattr(settings, name) for name in (*names, "prefetch_factor")}
    if count is not None:
        options.update(num_workers=count, timeout=0)
    if not options["num_workers"]:  # it may have been set since the others were checked
        options.update(prefetch_factor=None, multiprocessing_context=None)
    else:
        options["worker_init_fn"] = partial(start_worker, settings.worker_init_fn)
    return options if settings.in_order else {**options, "in_order": False}


class _Indices:
    """The sampler of the DataLoader. It counts, and keeps a sampler's error from the DataLoader,
    which would lose a batch over it."""

    def __init__(self) -> None:
        self.follow(())

    def follow(self, steps: Iterable[Any]) -> None:
        self._steps = steps
        self.issued = 0
        self.out: deque[Any] = deque()  # the steps whose batches have yet to come
        self.error: Exception | None = None

    def __iter__(self) -> Iterator[Any]:
        try:
            for step in self._steps:
                self.issued += 1
                self.out.append(step)
                yield step
        except Exception as error:
            self.error = error


class _Run:
    """One iterator of the DataLoader. With persistent workers it may serve several epochs."""

    def __init__(self, loader: DataLoader[Any], indices: _Indices, sampled: Sampled) -> None:
        wrapper = loader.dataset if isinstance(loader.dataset, StreamBatches) else None
        self.dataset = wrapper.stream if wrapper else loader.dataset
        self.shard = wrapper and wrapper.shard
        self._stream_pass = sampled if isinstance(sampled, StreamPass) else None
        self._sent_rows = 0
        self._real_rows: int | None = None
        self.indices = indices
        self.has_workers = loader.num_workers > 0
        self._collates = loader.batch_size is not None
        self._in_order = getattr(loader, "in_order", True)
        self.received = 0
        self.at_start_of: Epoch | None = None
        self.failed = False
        self.superseded = False
        try:
            self.batches: Any = iter(loader)
        except TypeError as error:  # what cannot be pickled for a spawned worker
            note_open_handles(error, self.dataset)
            raise
        self._receiver = None
        if wrapper and self._stream_pass:
            self._receiver = Receiver(wrapper, self.batches, self._stream_pass)
        self.owner = Owner()
        weakref.finalize(self, _let_go, self.batches, self.owner).atexit = False
        if self.has_workers:
            _runs_with_workers.add(self)
            first_at_exit(_stop_all_workers)  # multiprocessing's hook would kill them

    @property
    def is_past_workers(self) -> bool:
        return self._receiver is not None and self._receiver.leftovers is not None

    def next_batch(self) -> Any:
        if self._stream_pass is None:
            return next_without_label(self.batches)
        self._real_rows = None
        if self._receiver is None:
            return next(self.batches)
        sent = self._receiver.next_batch()
        self._sent_rows, self._real_rows = sent.rows, sent.real_rows
        return sent.batch

    def note_step(self) -> None:
        self.received += 1
        if self._stream_pass is not None:
            self._stream_pass.note_step(self._real_rows)

    def rows_of(self, batch: Any) -> tuple[int, Any]:
        """How many rows the batch that has just come holds, and which, where that is known."""
        if not self.indices.out:
            return self._sent_rows or (rows_in(batch) if self._collates else 1), None
        step = self.indices.out.popleft()
        listed = isinstance(step, (list, range)) or getattr(step, "ndim", 0) > 0
        return (len(step), step if self._in_order else None) if listed else (1, None)

    def close(self) -> None:
        batches, self.batches, self.failed = self.batches, None, True  # so the next starts anew
        shut_down_workers(batches)


def _stop_all_workers() -> None:
    """Workers that are killed leave their sockets' folders behind."""
    for run in list(_runs_with_workers):
        if run.owner.is_here:
            with contextlib.suppress(RuntimeError):  # about one that has died
                run.close()


def _let_go(batches: Any, owner: Owner) -> None:
    """Being held until now keeps the collector from closing its queues before its workers have
    been told to stop. In a forked child it is held for good, or it would stop the parent's."""
    if not owner.is_here:
        _inherited_iterators.append(batches)


class DatasetEngine(Engine):
    def __init__(
        self, dataset: Any, settings: Settings, collate: Callable[[Any], Any] | None, pin: bool
    ) -> None:
        super().__init__()
        self._dataset = dataset
        self._settings = settings
        self._options = {**worker_options(settings), "collate_fn": collate, "pin_memory": pin}
        self._persistent: tuple[DataLoader[Any], _Indices, _Run] | None = None
        self._runs: weakref.WeakSet[_Run] = weakref.WeakSet()

    def begin(self, epoch: Epoch, sampled: Sampled) -> EpochStream:
        settings, own_order = self._settings, sampled is None
        runs_on = settings.persistent_workers and settings.in_order and own_order
        runs_on = runs_on and self._step_count(epoch.following()) > 0
        run = self._persistent[2] if self._persistent else None
        if run is None or run.failed or run.at_start_of != epoch:
            run = self._start(
                epoch, _ordered_steps(epoch, settings, runs_on) if own_order else sampled
            )
        run.at_start_of = None
        count = self._step_count(epoch) if own_order else None
        return _Batches(run, count, epoch.following() if runs_on else None)

    def close(self) -> None:
        self._persistent = None
        for run in list(self._runs):
            run.close()

    def _start(self, epoch: Epoch, sampled: Sampled) -> _Run:
        kept, self._persistent = self._persistent, None
        loaded = isinstance(sampled, StreamPass) and sampled.first_places
        if kept is not None:
            kept[2].superseded = True
        if kept is None or kept[2].failed or loaded or kept[2].shard not in (None, epoch.shard):
            indices = _Indices()
            loader = self._data_loader(indices, epoch.shard)
        else:
            loader, indices, _ = kept
        if not isinstance(sampled, StreamPass):
            indices.follow(sampled or ())
        elif isinstance(loader.dataset, StreamBatches):
            loader.dataset.set_pass(epoch.seed, sampled.first_places, sampled.first_worker)
        loader.generator = self._generator(epoch)
        run = _Run(loader, indices, sampled)
        self._runs.add(run)
        if self._settings.persistent_workers:
            self._persistent = loader, indices, run
        return run

    def _generator(self, epoch: Epoch) -> torch.Generator | None:
        """What the DataLoader draws its workers' seeds from."""
        settings = self._settings
        if not (settings.seeded or settings.shuffle):
            if epoch.is_whole:  # they get the very seeds that a DataLoader's would
                return settings.generator
            if not (settings.persistent_workers and epoch.seed.epoch):
                # The epoch drew this as it began, and a sampler's draws came after it.
                torch.empty((), dtype=torch.int64).random_(generator=settings.generator)
        delivered = epoch.splits[-1].delivered
        key = epoch.seed.key(WORKERS, epoch.shard.rank, process_group()[0], delivered)
        if settings.shard and isinstance(self._dataset, IterableDataset):
            key = epoch.seed.key(WORKERS)  # a stream that shuffles by its worker's seed must agree
        return torch.Generator().manual_seed(key)

    def _data_loader(self, indices: _Indices, shard: Shard) -> DataLoader[Any]:
        settings, dataset = self._settings, self._dataset
        options = {**self._options, "persistent_workers": settings.persistent_workers}
        if not isinstance(dataset, IterableDataset):
            if settings.collates:
                return DataLoader(dataset, batch_sampler=indices, **options)
            return DataLoader(dataset, None, sampler=indices, **options)
        is_plain = shard.world_size == 1 and not shard.step and not has_own_state(dataset)
        if is_plain or isinstance(dataset, IterDataPipe):  # torch seeds and splits those itself
            batching = settings.batch_size, settings.shuffle or None
            return DataLoader(dataset, *batching, drop_last=settings.drop_last, **options)
        collate = options["collate_fn"] or settings.as_data_loader_has("collate_fn")
        if shard.world_size > 1:  # each step must come from the same worker on every rank
            options.pop("in_order", None)
        options["collate_fn"] = unchanged
        return DataLoader(StreamBatches(dataset, settings, collate, shard), None, **options)

    def _step_count(self, epoch: Epoch) -> int:
        spans = epoch.spans(self._settings.step_size, self._settings.drop_last)
        return self._settings.steps(sum(map(len, spans)))


def _ordered_steps(epoch: Epoch, settings: Settings, runs_on: bool) -> Iterator[Any]:
    size = settings.step_size
    while True:
        order = epoch.ordered(Order(epoch.length, settings.shuffle))
        for rows in listed_rows(order, epoch.spans(size, settings.drop_last), size):
            batches = (rows[start : start + size] for start in range(0, len(rows), size))
            yield from batches if settings.collates else rows
        if not runs_on:
            return
        epoch = epoch.following()


class _Batches(EpochStream):
    def __init__(self, run: _Run, count: int | None, runs_on_to: Epoch | None) -> None:
        self._run = run
        self._left = count  # None where only the end tells
        self._runs_on_to = runs_on_to
        self.finish = unchanged

    def take(self) -> Sequence[Pending]:
        run = self._run
        if self._left == 0:
            return ()
        if run.batches is None:
            raise closed_error()
        if run.superseded:
            raise RuntimeError(
                "A newer iterator has taken over this loader's persistent workers. Use one "
                "iterator at a time, or persistent_workers=False."
            )
        try:
            with timed(DATASET):
                batch = run.next_batch()
        except StopIteration as stop:
            if run.received >= run.indices.issued:
                return self._end()
            batch = Failure(stop)  # the Dataset's own
        except Exception as error:
            batch = self._failure(error)
        except BaseException:
            run.failed = True
            raise
        run.note_step()
        pending = Pending(batch, *run.rows_of(batch))
        if self._left is not None:
            self._left -= 1
            if not self._left:
                run.at_start_of = self._runs_on_to
        return (pending,)

    def _end(self) -> Sequence[Pending]:
        self._left = 0
        error, self._run.indices.error = self._run.indices.error, None
        self._run.at_start_of = self._runs_on_to
        return () if error is None else (Pending(Failure(error), 0),)

    def _failure(self, error: Exception) -> Failure:
        """Raises what is no single batch's fault."""
        if not self._run.has_workers or self._run.is_past_workers:
            return Failure(error)
        if record := from_a_worker(error):
            return Failure(explained(error, record, self._run.dataset))
        self._run.failed = True
        if str(error).startswith("DataLoader timed out"):
            raise TimedOut(str(error).replace("DataLoader", "DaliLoader")) from None
        self._run.close()
        if isinstance(error, (ConnectionError, EOFError)):
            raise RuntimeError(
                "A DataLoader worker exited unexpectedly while its batch was being fetched. It may "
                "have run out of memory; with num_workers=0 any error of its own will show."
            ) from error
        raise error
