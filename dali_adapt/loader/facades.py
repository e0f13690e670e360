"""What frameworks find as a loader's sampler and batch sampler, where its user gave none."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


class SamplerFacade:
    """This rank's rows. Frameworks call ``set_epoch`` here."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return int(self._loader._row_count())

    def __iter__(self) -> Iterator[int]:
        """The rows of the coming epoch, which this does not use up."""
        yield from self._loader._coming_rows()

    def __reduce__(self) -> Any:
        name = "sampler" if self._loader.batch_size is None else "batch_sampler.sampler"
        return operator.attrgetter(name), (self._loader,)


@dataclass(frozen=True)
class BatchSamplerFacade:
    """Not iterable, so that a framework which would rebuild a DataLoader from it fails aloud."""

    sampler: SamplerFacade
    batch_size: int
    drop_last: bool

    def __len__(self) -> int:
        return len(self.sampler._loader)

    def __reduce__(self) -> Any:
        return getattr, (self.sampler._loader, "batch_sampler")
