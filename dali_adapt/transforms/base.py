"""What the package's own transforms have in common."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

from ..order.augmentation import Draws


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


class SampleTransform(ABC):
    """Treats each sample in a way of its own: by its size, or by its random draws."""

    _stream = 0
    _of_mask = False
    _is_shared = False  # by several fields

    @property
    def _is_random(self) -> bool:
        return False

    def _bound(self, stream: int, of_mask: bool, is_shared: bool) -> SampleTransform:
        """A copy for one field. Fields that share a stream share their draws."""
        bound = copy.copy(self)
        bound._stream, bound._of_mask, bound._is_shared = stream, of_mask, is_shared
        return bound

    @abstractmethod
    def _with_draws(self, batch: Any, draws: Draws) -> Any: ...

    def __call__(self, batch: Any) -> Any:
        """Transform a batch, or a list of samples. The draws come from torch's generator."""
        return self._with_draws(batch, Draws.from_torch(len(batch)))
