"""What the loader asks of a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from ..buffers import BufferPool
from ..rows import Picked
from ..transforms import Cast, Normalize
from ..transforms.base import Transform
from ..transforms.normalize import FLOAT32_HOLDS
from ..values import torch_type


class Front(Protocol):
    """Does the first part of a backend's work in its place. DALI is one."""

    def run(
        self, picked: Picked, steps: Sequence[Transform]
    ) -> tuple[torch.Tensor, Sequence[Transform]] | None:
        """The slab on the device and the steps that remain, or None if it has nothing to offer."""

    def close(self) -> None: ...


class Backend(ABC):
    """``hand_over`` and ``place`` run on the caller's thread, all else on reader threads."""

    def __init__(self, device: torch.device, pool: BufferPool) -> None:
        self.device = device
        self.front: Front | None = None
        self.allocate = pool.allocate
        self._pool = pool

    def batches(
        self,
        picked: Picked,
        steps: Sequence[Transform],
        sizes: list[int],
        *,
        steady_shape: bool = True,
    ) -> list[torch.Tensor]:
        """Finished batches of these sizes. ``picked.base`` is never written to."""
        front = self.front if steady_shape and picked.length * picked.row_bytes else None
        return self._batches(picked, _needed(steps, torch_type(picked.dtype)), sizes, front)

    @abstractmethod
    def _batches(
        self, picked: Picked, steps: Sequence[Transform], sizes: list[int], front: Front | None
    ) -> list[torch.Tensor]: ...

    @abstractmethod
    def hand_over(self, values: list[Any]) -> list[Any]:
        """Make a batch's values safe for the caller to use."""

    def place(self, value: Any) -> Any:
        """Move the tensors in what a callable returned to the device."""
        if isinstance(value, torch.Tensor):
            return value if value.device == self.device else value.to(self.device)
        if type(value) is dict:
            return {key: self.place(item) for key, item in value.items()}
        if type(value) in (list, tuple) and value and not isinstance(value[0], (str, bytes)):
            return type(value)(map(self.place, value))
        return value

    def close(self) -> None:
        if self.front is not None:
            self.front.close()
        self._pool.close()


def _needed(steps: Sequence[Transform], dtype: torch.dtype) -> list[Transform]:
    """Without the casts that change no result, so that what follows them can be fused."""
    needed = []
    for step, following in zip(steps, [*steps[1:], None], strict=False):
        if isinstance(step, Cast):
            absorbed = isinstance(following, Normalize) and dtype in FLOAT32_HOLDS
            if step.dtype == dtype or (step.dtype == torch.float32 and absorbed):
                continue
            dtype = step.dtype
        elif isinstance(step, Normalize):
            dtype = torch.float32
        needed.append(step)
    return needed
