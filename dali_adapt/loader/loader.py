"""The loader."""

from __future__ import annotations

import copy
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from multiprocessing.context import BaseContext
from types import GenericAlias
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset, default_collate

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
from ..transforms.binding import TransformArgument, needs_dali, steps_by_key
from . import arguments, lightning
from .arguments import Indexable
from .attributes import DataLoaderAttributes
from .batch_size import check_batch_fits
from .build import checked_chains, medium_for
from .explain import explanation
from .iterator import BatchIterator
from .own_states import OwnStates
from .resumable import Resumable
from .snapshot import DatasetSnapshot
from .stats import Stats, stats_of

_Loader = TypeVar("_Loader", bound="DaliLoader")


class DaliLoader(DataLoaderAttributes, Resumable):
    """Load batches of torch tensors onto a device, in place of `torch.utils.data.DataLoader`.

    The loader takes all of DataLoader's arguments in the same positions. How it reads depends on
    the dataset:

    - A source, such as `HDF5Source` or `TableSource`, is read many rows at a time, in threads. So
      is a plain `TensorDataset`, and any `Subset`, `ConcatDataset` or `StackDataset` of those.
    - Any other Dataset (an "ordinary Dataset") is read sample by sample in torch's own worker
      processes, as a DataLoader reads it.

    Each iteration that yields a batch is the next epoch, and starts from its first batch even if
    the previous one was left with `break`. A batch never changes after you get it, and writing to
    it changes no source. If a batch cannot be read, its `next()` raises the exception, and the
    following `next()` gives the following batch.

    A loader can be pickled, and a `with` statement closes it. It is not a subclass of DataLoader.
    Setting an attribute such as `num_workers` takes effect at the next iteration.

    Args:
        dataset: A source, or any map-style or iterable Dataset.
        batch_size: The number of rows per batch. None turns batching off, and a source is then
            indexed with whatever the sampler gives, as an ordinary Dataset is.
        shuffle: Whether each epoch has a new random order, which follows from `seed` and the
            epoch's number. Compressed data that does not fit in `memory_limit` is shuffled in
            blocks of rows, so that each compressed chunk is decoded about once per epoch.
        sampler: An iterable of row numbers, which the loader follows exactly. It is iterated once
            per epoch, on your loop's thread. It cannot be combined with `shuffle`.
        batch_sampler: An iterable of lists of row numbers, one list per batch. It cannot be
            combined with `batch_size`, `shuffle`, `sampler` or `drop_last`.
        num_workers: For a source, the number of reader threads; 0 chooses a number from the usable
            cores. For an ordinary Dataset, the number of worker processes; 0 reads in this process.
        collate_fn: A function from a list of samples on the CPU to a batch. It runs before the
            upload and the transforms. For a source it runs on your loop's thread and costs Python
            time per row, so prefer `transform` and `batch_transform`. By default, batches have the
            form that a DataLoader gives them.
        pin_memory: Whether batches on the CPU are put in pinned memory. Uploads to a GPU always go
            through pinned memory.
        drop_last: Whether to leave out the last batch of an epoch if it is short.
        timeout: The seconds that `next()` waits for a batch before it raises `RuntimeError`. No
            batch of a source is lost by that. 0 waits without a limit.
        worker_init_fn: A function that each worker process calls with its number as it starts. It
            has no effect on a source, which has no worker processes.
        multiprocessing_context: How worker processes and the processes of `transforms.PerSample`
            start: a name such as `"spawn"`, or a context object. None is Python's default.
        generator: The torch generator from which the seed is taken if `seed` is None. None is
            torch's global generator.
        prefetch_factor: For an ordinary Dataset, the number of batches that each worker reads
            ahead. For a source, the number of reads that each thread makes ahead, where one read
            covers up to 128 batches or 32 MiB. None means 2.
        persistent_workers: Whether the workers of an ordinary Dataset last from epoch to epoch,
            and read ahead into the next one. It also lets a `TensorDataset` be read ahead into the
            next epoch. A source needs no such permission.
        pin_memory_device: Accepted as by DataLoader. It has no effect.
        in_order: False lets the batches of worker processes arrive as they are finished, and
            `state_dict` then keeps only the epoch. It has no effect on a source.
        transform: A dict from a field of the batch to a transform, or to a list of transforms that
            are applied in order. A key is a field's position or name, or a tuple of those. A
            transform or list without a dict applies to the first field. A transform is one from
            `dali_adapt.transforms`, or any callable that takes a field's whole batch.
        batch_transform: A function from the whole batch, on the device, to what your loop gets. It
            runs last, on your loop's thread.
        device: The device that every tensor of a batch is on. `"auto"` is the current CUDA device
            if there is one, and otherwise the CPU. It is looked up at first use.
        backend: The library that uploads and transforms: `"dali"` or `"torch"`. `"auto"` is DALI
            if it is installed and can serve the device. On the CPU, `"auto"` still gives a step to
            the package's own compiled code where that is quicker.
        seed: Fixes the order of the rows and the random numbers of the transforms. None takes a
            random seed from `generator` or torch's global generator when the loader is made. With
            `shard`, the ranks must agree, so None means `generator.initial_seed()`, or else the
            seed of Lightning's `seed_everything`, or else 0.
        cache: Where to keep all rows after reading them once, at the first `next()`: `"host"` for
            main memory, `"disk"` or `"device"`. Transforms still run on every batch, but any
            randomness in a Dataset's `__getitem__` is frozen. None keeps no cache.
        cache_dir: An existing folder for `cache="disk"`. None is the system's temporary folder.
        cache_key: A name that makes a cache on disk outlast the program. The ranks of one machine
            and later runs share that cache: one process fills it while the others wait. If it was
            filled from other data, the first `next()` raises `DataError`.
        memory_limit: The most main memory for the loader's buffers, as bytes or as a string such
            as `"500MB"`. The loader holds two batches even if they exceed it, and `cache` does not
            count. The limit sets the size of a shuffle by blocks, so it can change the order.
        device_memory_limit: The most GPU memory for batches that are prepared ahead of your loop,
            with their intermediate results. The loader holds three batches even if they exceed it,
            and `cache` does not count.
        shard: True splits each epoch over the ranks (processes) of the `torch.distributed` group,
            in place of a `DistributedSampler`. It also splits what a sampler or an
            `IterableDataset` gives. `(rank, world_size)` does the same without a group. False
            gives every rank all rows. None is False, with a warning if a group of several ranks is
            running and nothing else splits the rows.
        remainder: What `shard` does if the rows do not divide evenly. `"pad"` repeats and `"drop"`
            drops the fewest rows that give all ranks equal counts. `"keep"` gives each row exactly
            once, so ranks may differ by one batch; use it for evaluation.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument has a wrong value, two arguments conflict, or a transform does
            not fit its field.
        ImportError: If `backend="dali"` or `transforms.Dali` is used, and DALI is not installed.
        FileNotFoundError: If `cache_dir` does not exist.
        DataError: If something is wrong with the data. Most such errors come while iterating.

    Examples:
        >>> import h5py
        >>> import numpy as np
        >>> from dali_adapt import DaliLoader, HDF5Source
        >>> from dali_adapt import transforms as T
        >>> with h5py.File("scans.h5", "w") as file:
        ...     file["image"] = np.full((100, 3, 8, 8), 160, np.uint8)
        ...     file["label"] = np.arange(100) % 10
        >>> source = HDF5Source("scans.h5", ["image", "label"])
        >>> transform = {"image": T.Normalize(110, 50)}
        >>> with DaliLoader(source, batch_size=64, shuffle=True, transform=transform) as loader:
        ...     for images, labels in loader:
        ...         print(images.shape, images.dtype, labels.shape)
        torch.Size([64, 3, 8, 8]) torch.float32 torch.Size([64])
        torch.Size([36, 3, 8, 8]) torch.float32 torch.Size([36])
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
        dataset: Dataset[Any] | Indexable,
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
        multiprocessing_context: str | BaseContext | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        transform: TransformArgument | None = None,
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
    def backend(self) -> str:
        """The backend in use, `"dali"` or `"torch"`. It is never `"auto"`."""
        return self._choice.name

    @property
    def device(self) -> torch.device:
        """The device that batches are on. Reading it settles what `device="auto"` means."""
        return self._choice.device

    def __len__(self) -> int:
        """Return the number of batches that this rank gets in a whole epoch.

        Raises:
            TypeError: If the sampler or the `IterableDataset` has no length.
        """
        self._own.reported_steps = steps = self._settings.steps(self._items_per_epoch())
        return steps

    def __iter__(self) -> BatchIterator:
        """Return an iterator over the next epoch. Reading starts at its first `next()`."""
        if lightning.is_cycling(sys._getframe(1)):
            self._cycles += 1
        last = self._settings.batch_transform
        batches = BatchIterator(self._begin_epoch, self.__len__, self._meter, last)
        self._iterators.add(batches)
        return batches

    def set_epoch(self, epoch: int) -> None:
        """Choose which epoch the next iteration is, and with that its order.

        The loader counts epochs by itself, so a plain training loop does not need this call. It is
        passed on to a sampler or an `IterableDataset` that has a `set_epoch` method. After
        `load_state_dict`, the saved epoch keeps its position, and any other epoch starts from its
        first batch.

        Args:
            epoch: The number of the epoch, counted from 0.

        Raises:
            TypeError: If `epoch` is not an integer.
            ValueError: If `epoch` is negative.

        Examples:
            >>> import numpy as np
            >>> from dali_adapt import ArraySource, DaliLoader
            >>> loader = DaliLoader(ArraySource(np.arange(8)), 4, shuffle=True)
            >>> first = [batch.tolist() for batch in loader]
            >>> loader.set_epoch(0)
            >>> [batch.tolist() for batch in loader] == first
            True
        """
        epoch = whole_number("epoch", epoch, least=0)
        self._tracker.set_epoch(epoch)
        if self._running is not None:
            self._running[1].expect(epoch)
        self._sampler_driver.tell(epoch)

    def stats(self) -> Stats:
        """Report how long your loop has waited for the loader, and why.

        Returns:
            The counts and times since the loader was made. Printing the result shows a table of the
            loader's stages, with advice on what to change.

        Examples:
            >>> import numpy as np
            >>> from dali_adapt import ArraySource, DaliLoader
            >>> loader = DaliLoader(ArraySource(np.arange(10)), 4)
            >>> for batch in loader:
            ...     pass
            >>> stats = loader.stats()
            >>> stats.batches, stats.rows
            (3, 10)
        """
        return stats_of(self._meter, self._settings, self._dataset)

    def explain(self) -> str:
        """Describe how the loader is going to work. This starts no epoch and fills no cache.

        Returns:
            Lines to print. They say how each field is stored and read, and what runs each
            transform, and then give the kind of shuffle, the backend, the device and the memory.
            If a field's type is not known before it is read, the lines assume float32 numbers or
            photos.

        Examples:
            >>> import numpy as np
            >>> from dali_adapt import ArraySource, DaliLoader
            >>> source = ArraySource({"x": np.arange(10)})
            >>> loader = DaliLoader(source, 4, shuffle=True, device="cpu", backend="torch")
            >>> print(loader.explain())  # doctest: +ELLIPSIS
            10 rows, read by the batch in up to ... threads
            ...
            Order: a uniform shuffle of all rows
            Backend: torch
            Device: cpu
            Memory: memory_limit is 2 GiB...
        """
        return explanation(self._dataset, self._snapshot(), self._settings, self._choice)

    def close(self) -> None:
        """Stop the loader's threads and workers, and free its buffers, cache and open files.

        Garbage collection and the end of a `with` statement do the same. A closed loader starts
        again when it is iterated. A cache that has a `cache_key` stays on disk.

        Examples:
            >>> import numpy as np
            >>> from dali_adapt import ArraySource, DaliLoader
            >>> loader = DaliLoader(ArraySource(np.arange(4)), 2)
            >>> next(iter(loader)).tolist()
            [0, 1]
            >>> loader.close()
            >>> [batch.tolist() for batch in loader]
            [[0, 1], [2, 3]]
        """
        self._running = None
        for batches in list(self._iterators):
            if batches.holds_batches and self.device.type == "cuda":
                batches.drop_batches()
        for engine in list(self._engines):
            if engine.owner.is_here:
                engine.close()
        if self._seen is not None and self._seen.reader is not None:
            self._seen.reader.release()

    def __enter__(self: _Loader) -> _Loader:
        """Return the loader itself."""
        return self

    def __exit__(self, *_: object) -> None:
        """Close the loader."""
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
        """Return a loader at the same position, with other settings."""
        twin = copy.copy(self)
        state = twin.__getstate__()
        state["_settings"].update(changes)
        twin.__setstate__({**state, "_seed": seed})
        return twin

    def _paused(self) -> AbstractContextManager[None]:
        if self._running is None or not self._running[1].owner.is_here:
            return nullcontext()
        return self._running[1].paused()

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
