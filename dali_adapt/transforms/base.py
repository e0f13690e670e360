"""What the package's own transforms have in common."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..order.augmentation import SampleRandomness
from ..pickles import Pickled
from ..rows.dtypes import BFLOAT16, RowType, as_tensor

Batch = torch.Tensor | np.ndarray | Sequence[Any]  # of one field, with an item for each sample


def as_numbers(values: np.ndarray) -> np.ndarray:
    """With float32 for bfloat16, which NumPy cannot compute with."""
    return as_tensor(values.copy()).float().numpy() if values.dtype == BFLOAT16 else values


class Transform(Pickled):
    """One of the package's own. Its underscored methods are for the backends, not for users."""


class SlabTransform(Transform, ABC):
    """Treats every sample alike, so a backend may run it early, on several batches at once."""

    @abstractmethod
    def _result(self, sample: RowType) -> RowType:
        """What a sample becomes. Raises ValueError for one that does not fit."""

    @abstractmethod
    def _apply(self, batch: torch.Tensor) -> torch.Tensor: ...

    def _check_values(self, batch: torch.Tensor) -> None:
        """May warn of values that it was hardly meant for."""

    def _of_list(self, values: Any) -> torch.Tensor:
        raise TypeError(f"{self!r} takes a tensor, not a {type(values).__name__}")

    def __call__(self, batch: Batch) -> torch.Tensor:
        """Transform a batch, without a loader.

        Args:
            batch: A tensor whose first axis counts the samples. `Labels` also takes a list.

        Returns:
            The transformed batch, on the same device.

        Raises:
            TypeError: If the batch is not a tensor.
            ValueError: If the samples' type, shape or values do not fit the transform.
        """
        if not isinstance(batch, torch.Tensor):
            return self._of_list(batch)
        self._result(RowType.of(batch))
        self._check_values(batch)
        return self._apply(batch).contiguous()


class SampleTransform(Transform, ABC):
    """Treats each sample in a way of its own: by its size, or by its random parameters."""

    _stream = 0
    _of_mask = False
    _is_shared = False  # by several fields

    @property
    def _is_random(self) -> bool:
        return False

    def _bound(self, stream: int, of_mask: bool, is_shared: bool) -> SampleTransform:
        """A copy for one field. Fields that share a stream share their random parameters."""
        bound = copy.copy(self)
        bound._stream, bound._of_mask, bound._is_shared = stream, of_mask, is_shared
        return bound

    def _parts(self) -> tuple[Any, ...]:
        """The steps that it is made of, which may each have an executor of their own."""
        return (self,)

    @abstractmethod
    def _with_randomness(self, batch: Any, randomness: SampleRandomness) -> Any: ...

    def __call__(self, batch: Batch) -> Any:
        """Transform a batch, without a loader. Random numbers come from torch's global generator.

        Args:
            batch: A tensor whose first axis counts the samples, or a list of samples.

        Returns:
            A tensor, or a list if the results are strings or differ in shape.

        Raises:
            DataError: If a sample does not fit the transform.
        """
        return self._with_randomness(batch, SampleRandomness.from_torch(len(batch)))
