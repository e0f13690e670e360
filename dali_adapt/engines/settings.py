"""A loader's arguments, once they are checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate, default_convert

from ..order.sharding import Shard, ShardArgument, current_shard


@dataclass(frozen=True)
class Settings:
    batch_size: int | None  # None where the loader does no batching of its own
    shuffle: bool
    sampler: Iterable[Any] | None
    batch_sampler: Iterable[Any] | None
    num_workers: int
    collate_fn: Callable[[Any], Any] | None
    pin_memory: bool
    drop_last: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    generator: torch.Generator | None
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory_device: str
    in_order: bool
    transform: dict[Any, list[Callable[[Any], Any]]]
    device: torch.device | None  # None is auto
    backend: str
    seeded: bool  # whether the seed, not torch's generator, is what makes a run repeatable
    cache: str | None
    cache_dir: str | None
    memory_limit: int
    shard: ShardArgument
    remainder: str
    device_memory_limit: int = 256 << 20
    gathered: bool = False  # whether Accelerate may gather the ranks' batches
    batch_transform: Callable[[Any], Any] | None = None
    cache_key: str | None = None

    @property
    def user_sampler(self) -> Iterable[Any] | None:
        return self.batch_sampler if self.sampler is None else self.sampler

    @property
    def step_size(self) -> int:
        """How many of the order's or the sampler's items make one step."""
        return self.batch_size or 1

    @property
    def collates(self) -> bool:
        """Whether a step is a list of indices, not a single one."""
        return self.batch_size is not None or self.batch_sampler is not None

    def current_shard(self) -> Shard:
        """Looked up each time, since a loader is often made and measured before its group is up."""
        shard = current_shard(self.shard, self.remainder)
        return shard._replace(step=self.step_size) if self.gathered else shard

    def steps(self, items: int) -> int:
        return items // self.step_size if self.drop_last else -(-items // self.step_size)

    def as_data_loader_has(self, name: str) -> Any:
        defaults = {
            "collate_fn": default_collate if self.collates else default_convert,
            "prefetch_factor": 2 if self.num_workers else None,
        }
        value = getattr(self, name)
        return defaults.get(name) if value is None else value
