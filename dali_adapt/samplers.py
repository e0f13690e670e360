"""What frameworks find under ``loader.sampler`` and ``loader.batch_sampler`` by default."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .loader import DaliLoader


class OwnSampler:
    """The loader's own order. Frameworks call ``set_epoch`` here."""

    def __init__(self, loader: DaliLoader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._loader.dataset)

    def __iter__(self) -> Iterator[int]:
        """The rows of the coming epoch, which this does not use up."""
        return map(int, self._loader._coming_rows())


@dataclass(frozen=True)
class BatchingFacts:
    """Not iterable, so that a framework which would rebuild a DataLoader from it fails aloud."""

    sampler: Any
    batch_size: int
    drop_last: bool

    def __len__(self) -> int:
        return batch_count(len(self.sampler), self.batch_size, self.drop_last)


def batch_count(rows: int, batch_size: int, drop_last: bool) -> int:
    return rows // batch_size if drop_last else -(-rows // batch_size)
