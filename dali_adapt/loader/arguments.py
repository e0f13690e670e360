"""The types and checks of the loader's arguments."""

from __future__ import annotations

import errno
import numbers
import os
import re
import warnings
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, Protocol, cast

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from ..engines.per_sample.processes import check_startable
from ..engines.settings import Settings
from ..errors import whole_number
from ..order.samplers import is_distributed, splits_itself
from ..order.sharding import ShardArgument
from ..runtime.datasets_private import is_split_by_node
from ..runtime.machine import process_group
from ..transforms.base import Transform
from ..transforms.binding import per_sample_steps

_SIZE = re.compile(
    r"\s*([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*(?:([kmgt])(i?))?b?\s*", re.I | re.A
)


class Indexable(Protocol):
    """What serves as a Dataset without being one, such as a list or a Hugging Face dataset."""

    def __getitem__(self, index: Any, /) -> Any: ...


def byte_count(name: str, value: Any) -> int:
    """Bytes from a number, or a string such as "200MB" (powers of 1000) or "2GiB" (of 1024)."""
    if isinstance(value, str):
        if not (match := _SIZE.fullmatch(value)):
            raise ValueError(f'{name} must be a size such as "500MB" or "2GiB", not {value!r}')
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        value = int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif isinstance(value, float) and value.is_integer():  # as in 2e9
        value = int(value)
    return whole_number(name, value, least=1)


def checked_seed(seed: Any, generator: Any, shard: bool, shuffle: bool) -> int | None:
    """None where it is to follow Lightning's seed_everything, which may be called later."""
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {generator!r}")
    if seed is not None:
        return whole_number("seed", seed) % 2**64
    if shard:  # ranks must agree, and their global generators need not
        return None if generator is None else int(generator.initial_seed()) % 2**64
    generator = generator or torch.default_generator
    if not shuffle:  # the program's other random numbers stay what they were with a DataLoader
        generator = torch.Generator(generator.device).set_state(generator.get_state())
    drawn = torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)
    return int(drawn)


def checked_choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if not isinstance(value, (str, type(None))) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def checked_cache_dir(folder: Any, cache: str | None) -> str | None:
    if folder is None:
        return None
    if cache != "disk":
        raise ValueError(f'cache_dir is for cache="disk", but cache is {cache!r}')
    path = os.path.abspath(os.path.expanduser(os.fsdecode(folder)))
    if not os.path.isdir(path):
        raise FileNotFoundError(errno.ENOENT, "cache_dir must be a folder that exists", path)
    return path


def checked_batch_transform(function: Any) -> Any:
    if isinstance(function, Transform):
        raise TypeError(
            f"batch_transform gets all fields of a batch at once, and {function!r} works on a "
            "field. Pass it in transform=, under that field's name."
        )
    if function is not None and not callable(function):
        raise TypeError(
            f"batch_transform must be one function of the whole batch, not {function!r:.80}"
        )
    return function


def checked_timeout(timeout: Any) -> float:
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not float(timeout) >= 0:
        raise ValueError("timeout option should be non-negative")
    return float(timeout)


def checked_flag(name: str, value: Any) -> bool:
    if value is not None and value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_sampling(
    batch_size: Any, shuffle: bool, sampler: Any, batch_sampler: Any, drop_last: bool
) -> None:
    """DataLoader checks its own rules."""
    DataLoader(cast(Any, [0]), batch_size, shuffle, sampler, batch_sampler, drop_last=drop_last)
    for name, given in (("sampler", sampler), ("batch_sampler", batch_sampler)):
        if not (given is None or isinstance(given, Iterable) or hasattr(given, "__getitem__")):
            raise TypeError(f"{name} must be iterable, not {given!r}")


def check_combination(dataset: Any, settings: Settings) -> None:
    """The rules of our own arguments."""
    for step in per_sample_steps(settings.transform):
        if step.processes:
            check_startable(step, settings.multiprocessing_context)
    if isinstance(dataset, IterableDataset) and settings.cache:
        raise ValueError(
            "cache needs rows that have numbers, and an IterableDataset has none. Leave it out, "
            "or use a map-style Dataset."
        )
    if settings.shard and isinstance(dataset, IterDataPipe):
        raise ValueError(
            "shard cannot split a DataPipe, which torch splits over the ranks itself. Add "
            ".sharding_filter() to the DataPipe, and pass shard=False."
        )
    if settings.shard and isinstance(dataset, IterableDataset) and is_split_by_node(dataset):
        raise ValueError(
            "split_dataset_by_node has split this IterableDataset over the ranks, and shard would "
            "split it again. Pass the dataset as it was before, or leave shard out."
        )
    if settings.shard and is_distributed(settings.user_sampler):
        raise ValueError(
            "A DistributedSampler splits the epoch over the ranks, and shard would split it again. "
            "Use shard=True with shuffle=True in its place, or leave shard out."
        )
    if settings.cache == "device" and (settings.collate_fn or not settings.collates):
        raise ValueError(
            'cache="device" makes batches on the device, so there are no samples for a collate_fn '
            'or for batch_size=None. Use cache="host", or T.Pad for variable-length rows.'
        )


def check_as_data_loader(dataset: Any, settings: Settings) -> None:
    """DataLoader's own checks of its workers' arguments, and of those for an IterableDataset."""
    names = ["num_workers", "prefetch_factor", "persistent_workers", "multiprocessing_context"]
    if isinstance(dataset, IterableDataset):
        names += ["sampler", "batch_sampler", "shuffle"]
    if any(step.processes for step in per_sample_steps(settings.transform)):
        names.remove("multiprocessing_context")  # it has a use even without workers
    given = {name: value for name in names if (value := getattr(settings, name)) is not False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the one that does the work will give them
        DataLoader(dataset, **given)


def checked_shard(shard: Any) -> ShardArgument:
    if shard is None or isinstance(shard, bool):
        return shard
    if not isinstance(shard, (tuple, list)) or len(shard) != 2:
        raise TypeError(f"shard must be True, False or (rank, world_size), not {shard!r}")
    rank = whole_number("The rank in shard", shard[0])
    world_size = whole_number("The world_size in shard", shard[1], least=1)
    if not 0 <= rank < world_size:
        raise ValueError(
            f"shard is (rank, world_size), and ranks count from 0 to {world_size - 1}: "
            f"rank {rank} is outside the world."
        )
    return rank, world_size


def ranks_problem(dataset: Any, settings: Settings) -> str | None:
    """Why the ranks are about to repeat or lose rows, if their user probably does not want that."""
    shard, world_size, given = settings.shard, process_group()[1], order_giver(dataset, settings)
    what = f"the {type(given).__name__}"
    if shard is None and world_size > 1 and given is None:
        return (
            f"torch.distributed has {world_size} ranks, and each gets every row. Pass shard=True "
            "to split the epoch over them, or shard=False if that is what you want."
        )
    if shard is None and world_size > 1 and not splits_itself(given):
        return (
            f"torch.distributed has {world_size} ranks, and each gets every row that {what} gives "
            "it. Pass shard=True to split those over the ranks, or shard=False if it splits them "
            "itself or that is what you want."
        )
    if settings.current_shard().world_size > 1 and splits_itself(given):
        return (
            f"It looks as if {what} splits the rows over the ranks itself. If it does, shard "
            "splits each part again and rows are lost, so pass shard=False."
        )
    if shard is True and world_size == 1 and os.environ.get("WORLD_SIZE", "1") != "1":
        return (
            "shard=True finds no process group, though WORLD_SIZE is set, so this rank gets every "
            "row. Start the group before iterating, or pass shard=(rank, world_size)."
        )
    return None


def order_giver(dataset: Any, settings: Settings) -> Any:
    """The user's sampler or stream. None where the loader orders the rows."""
    return dataset if isinstance(dataset, IterableDataset) else settings.user_sampler
