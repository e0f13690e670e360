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


def prepare(accelerator: Accelerator, loader: DaliLoader) -> PreparedLoader:
    """Do for a DaliLoader what ``accelerator.prepare`` does for a DataLoader.

    The result is split over the processes, and its batches are on ``accelerator.device``.
    ``save_state`` and ``load_state`` save and restore its position. ``accumulate`` steps at the end
    of its epochs, ``gather_for_metrics`` gives each row once, and ``skip_first_batches`` keeps its
    transforms. Call this on every process.

    Args:
        accelerator: The program's Accelerator.
        loader: It is left as it is. With ``shard=False``, a DistributedSampler or a stream that is
            split by node, its rows are not split again.

    Returns:
        A loader with the members of a DaliLoader.

    Raises:
        TypeError: If ``loader`` is not a DaliLoader.
        ValueError: If ``split_batches`` is set and the batch size does not divide evenly.

    Example:
        >>> loader = prepare(accelerator, DaliLoader(source, 64, shuffle=True))
    """
    if isinstance(loader, PreparedLoader):
        return loader
    if not isinstance(loader, DaliLoader):
        raise TypeError(
            f"prepare takes one DaliLoader, not a {type(loader).__name__}. Pass models, optimizers "
            "and DataLoaders to accelerator.prepare."
        )
    prepared = PreparedLoader(sharded(accelerator, loader))
    name = f"dali_loader_{_prepared_counts.get(accelerator, 0)}"
    _prepared_counts[accelerator] = _prepared_counts.get(accelerator, 0) + 1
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
