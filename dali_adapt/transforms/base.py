"""What the package's own transforms have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch


class Sample(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, batch: torch.Tensor) -> Sample:
        return cls(batch.dtype, tuple(batch.shape[1:]))


class Transform(ABC):
    """Treats every sample alike, so a backend may run it early, on several batches at once."""

    @abstractmethod
    def _result(self, sample: Sample) -> Sample:
        """What a sample becomes. Raises ValueError for one that does not fit."""

    @abstractmethod
    def _apply(self, batch: torch.Tensor) -> torch.Tensor: ...

    def _of_list(self, values: Any) -> torch.Tensor:
        raise TypeError(f"{self!r} takes a tensor, not a {type(values).__name__}")

    def __call__(self, batch: Any) -> torch.Tensor:
        """Transform a batch: its first axis counts the samples."""
        if not isinstance(batch, torch.Tensor):
            return self._of_list(batch)
        self._result(Sample.of(batch))
        return self._apply(batch).contiguous()
