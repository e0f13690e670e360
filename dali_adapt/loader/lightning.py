"""What Lightning does for a DataLoader only. It tells a loader nothing, but the call stack does."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

from ..engines.settings import Settings
from ..errors import warn
from ..order.own_state import size_of
from ..runtime.torch_private import first_offered

_seeds_used: list[str] = []


def global_seed() -> int:
    """What ``seed_everything`` was given, as the seed of a sharded loader."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0)) % 2**64


def agreed_global_seed() -> int:
    """The same on every rank, though some programs give each rank a seed of its own."""
    if "PL_GLOBAL_SEED" not in os.environ:
        return 0
    if (own := str(global_seed())) not in _seeds_used:
        _seeds_used.append(own)
    if (agreed := first_offered(f"dali_adapt seed {_seeds_used.index(own)}", own)) != own:
        warn(
            f"seed_everything was given {own} on this rank and {agreed} on another. The ranks must "
            f"shuffle alike, so all use {agreed}. Pass seed= to the loader for a repeatable order."
        )
    return int(agreed)


def is_cycling(caller: FrameType) -> bool:
    """Whether it starts the shorter of several training loaders again within its own epoch."""
    code = caller.f_code
    return code.co_name == "__next__" and code.co_filename.endswith("combined_loader.py")


def check_predicting(dataset: Any, settings: Settings) -> None:
    """For ``predict``, it makes a DataLoader give each row once."""
    world_size, cures = settings.current_shard().world_size, []
    rows = size_of(dataset if settings.user_sampler is None else settings.user_sampler) or 1
    if settings.drop_last and rows % (world_size * settings.step_size):
        cures.append("drop_last=False")
    if settings.remainder != "keep" and rows % world_size:
        cures.append('remainder="keep"')
    if cures:
        warn(
            "Lightning's predict will not get each row exactly once from this loader, since it "
            f"changes only a DataLoader's arguments. Pass {' and '.join(cures)} to the loader."
        )


def is_predicting() -> bool:
    return _caller_in("prediction_loop.py") is not None


def batches_held() -> int:
    """It fetches ahead of its loop where a loader has no length, and saves the state regardless."""
    fetcher = (frame := _caller_in("fetchers.py")) and frame.f_locals.get("self")
    return getattr(fetcher, "prefetch_batches", 0) if getattr(fetcher, "length", 0) is None else 0


def _caller_in(name: str) -> FrameType | None:
    if "lightning" not in sys.modules and "pytorch_lightning" not in sys.modules:
        return None
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(f"loops{os.sep}{name}"):
        frame = frame.f_back
    return frame
