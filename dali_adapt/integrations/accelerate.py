"""A DaliLoader under Hugging Face's Accelerate."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from ..errors import MissingExtraError
from ..loader import DaliLoader
from ..loader.arguments import order_giver
from ..order.samplers import generators_of, splits_itself

try:
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader
    from accelerate.utils import broadcast_object_list
except ImportError as error:
    raise MissingExtraError("This needs Accelerate: install dali-adapt[accelerate]") from error

from .prepared import PreparedLoader

__all__ = ["prepare"]

_prepared_counts: weakref.WeakKeyDictionary[Accelerator, int] = weakref.WeakKeyDictionary()


def prepare(accelerator: Accelerator, loader: DaliLoader | PreparedLoader) -> PreparedLoader:
    """Do for a DaliLoader what `accelerator.prepare` does for a DataLoader.

    Call it on every process, and pass models and optimizers to `accelerator.prepare` as usual.
    Prepare loaders in the same order in each run, and before `accelerator.load_state`.

    The result is split over the processes, and its batches are on `accelerator.device` unless the
    loader was given a `device`. `save_state` and `load_state` save and restore its position.
    `accumulate` steps at the end of each epoch, `gather_for_metrics` gives each row once, and
    `skip_first_batches` keeps the transforms.

    Args:
        accelerator: The program's `Accelerator`. Its `split_batches` and `even_batches` apply.
        loader: The loader, which is copied and not changed. Its rows are not split again if it has
            `shard=False`, or a sampler or `IterableDataset` that splits the rows itself, such as a
            `DistributedSampler`. Any other `IterableDataset` must give the same samples on every
            process.

    Returns:
        A loader with the members of a `DaliLoader`. A loader that is prepared already is returned
        as it is.

    Raises:
        TypeError: If `loader` is not a `DaliLoader`.
        ValueError: If `split_batches` is set, and the batch size is not a multiple of the number
            of processes.

    Examples:
        >>> import numpy as np
        >>> from accelerate import Accelerator
        >>> from dali_adapt import ArraySource, DaliLoader
        >>> from dali_adapt.integrations.accelerate import prepare
        >>> accelerator = Accelerator()
        >>> loader = prepare(accelerator, DaliLoader(ArraySource(np.arange(6)), 4))
        >>> [accelerator.gather_for_metrics(batch).tolist() for batch in loader]
        [[0, 1, 2, 3], [4, 5]]
    """
    if isinstance(loader, PreparedLoader):
        return loader
    if not isinstance(loader, DaliLoader):
        raise TypeError(
            f"prepare takes one DaliLoader, not a {type(loader).__name__}. Pass models, optimizers "
            "and DataLoaders to accelerator.prepare."
        )
    prepared = PreparedLoader(sharded(accelerator, loader))
    number = _prepared_counts.get(accelerator, 0)
    _prepared_counts[accelerator] = number + 1
    name = f"dali_loader_{number}"
    # Registered objects are saved by the first process only, and a stream's state may differ.
    alive, rank = weakref.ref(prepared), accelerator.process_index
    accelerator.register_save_state_pre_hook(
        partial(_hook, alive, PreparedLoader._save, name, rank)
    )
    accelerator.register_load_state_pre_hook(
        partial(_hook, alive, PreparedLoader._load, name, rank)
    )
    return prepared


def sharded(accelerator: Accelerator, loader: DaliLoader) -> DaliLoader:
    """A copy with the arguments that make its steps those of a prepared DataLoader."""
    settings, dataset, seed = loader._settings, loader.dataset, loader._seed
    changes: dict[str, Any] = {}
    if settings.device is None and accelerator.device_placement:
        changes["device"] = accelerator.device
    rank, world_size = _data_parallel_place(accelerator)
    is_split = settings.shard is False or splits_itself(order_giver(dataset, settings))
    if is_split and accelerator.num_processes > 1:
        return loader._copy_with(seed, **{**changes, "shard": False})

    if type(batches := settings.batch_sampler) is BatchSampler:  # so that it can be split
        changes.update(sampler=batches.sampler, batch_sampler=None)
        changes.update(batch_size=batches.batch_size, drop_last=batches.drop_last)
    if accelerator.split_batches:
        changes["batch_size"] = _share(changes.get("batch_size", settings.batch_size), world_size)
    drops = settings.drop_last or getattr(settings.batch_sampler, "drop_last", False)
    if drops or settings.remainder == "drop":
        changes["remainder"] = "drop"
    else:
        changes["remainder"] = "pad" if accelerator.even_batches or world_size == 1 else "keep"
    changes.update(gathered=changes["remainder"] != "keep", shard=False)
    if accelerator.num_processes > 1:
        changes.update(shard=(rank, world_size), seeded=True)
        if not settings.seeded:  # each process has drawn its own
            (seed,) = broadcast_object_list([seed])
        for generator in generators_of(settings.user_sampler):
            generator.set_state(*broadcast_object_list([generator.get_state()]))
    has_order = settings.shuffle or settings.user_sampler is not None
    if world_size > 1 and not (has_order or isinstance(dataset, IterableDataset)):
        changes["sampler"] = SequentialSampler(dataset)  # gathered, the rows are then in order
    return loader._copy_with(seed, **changes)


def _data_parallel_place(accelerator: Accelerator) -> tuple[int, int]:
    """As Accelerate works it out for a DataLoader. Tensor-parallel processes share their rows."""
    mesh = getattr(accelerator, "_prepare_device_mesh", lambda: None)()
    rows: Any = [0]
    batches = prepare_data_loader(DataLoader(rows), torch_device_mesh=mesh).batch_sampler
    return getattr(batches, "process_index", 0), getattr(batches, "num_processes", 1)


def _share(batch_size: int | None, world_size: int) -> int:
    if batch_size is None or batch_size % world_size:
        raise ValueError(
            f"With split_batches, batch_size must be a multiple of the {world_size} processes, "
            f"not {batch_size}."
        )
    return batch_size // world_size


def _hook(
    alive: Callable[[], PreparedLoader | None], act: Any, name: str, rank: int, *arguments: Any
) -> None:
    """Accelerate passes the folder last."""
    if (prepared := alive()) is not None:
        act(prepared, arguments[-1], name, rank)
