"""What frameworks find where they take a loader for a DataLoader."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import SequentialSampler

from ..engines.settings import Settings
from ..errors import warn, whole_number

_REBUILDERS = ("opacus", "ray")  # which split the rows over the ranks themselves


class SamplerFacade:
    """This rank's rows. Frameworks call ``set_epoch`` here."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(whole_number("epoch", epoch, least=0) + self._loader._cycles)

    def __len__(self) -> int:
        return int(self._loader._row_count())

    def __iter__(self) -> Iterator[int]:
        """The rows of the coming epoch, which this does not use up."""
        yield from self._loader._coming_rows()

    def __reduce__(self) -> Any:
        name = "sampler" if self._loader.batch_size is None else "batch_sampler.sampler"
        return operator.attrgetter(name), (self._loader,)


class SequentialFacade(SamplerFacade, SequentialSampler):
    """Frameworks take a loader with any other kind of sampler for one that shuffles."""

    @property
    def data_source(self) -> Any:  # type: ignore[override]
        return self._loader.dataset


@dataclass(frozen=True)
class BatchSamplerFacade:
    """Not iterable, so that a framework which would rebuild a DataLoader from it fails aloud."""

    sampler: SamplerFacade
    batch_size: int
    drop_last: bool

    def __len__(self) -> int:
        return len(self.sampler._loader)

    def __iter__(self) -> Iterator[list[int]]:
        raise TypeError(
            "A DaliLoader's batch_sampler cannot be iterated, since a DataLoader built from it "
            "would bypass the loader. To resume within an epoch, use loader.state_dict() and "
            "load_state_dict(). For Accelerate's skip_first_batches, first pass the loader through "
            "dali_adapt.integrations.accelerate.prepare."
        )

    def __reduce__(self) -> Any:
        return getattr, (self.sampler._loader, "batch_sampler")


def lost_by_rebuilding(settings: Settings) -> list[str]:
    """The arguments in use that a DataLoader has no counterpart of."""
    return [name for name in ("transform", "batch_transform", "shard") if getattr(settings, name)]


def check_rebuilding(settings: Settings, module: str) -> None:
    """For when a module reads ``collate_fn``, as all do that build a DataLoader from a loader."""
    lost = " and ".join(lost_by_rebuilding(settings))
    if not lost:
        return
    problem = (
        f"A plain DataLoader that is built from this DaliLoader's attributes loses its {lost}. "
        "Iterate the DaliLoader itself, and resume it with state_dict() and load_state_dict(). "
        "With Accelerate, use dali_adapt.integrations.accelerate.prepare."
    )
    package = module.partition(".")[0]
    if package == "accelerate" or (package in _REBUILDERS and lost != "shard"):
        raise TypeError(f"{package} is about to build a DataLoader. {problem}")
    warn(f"collate_fn was read. {problem}")
