"""What the loader asks of a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch

from ..order.augmentation import Draws
from ..rows.dtypes import torch_type
from ..rows.nested import Path, map_leaves, moves_itself
from ..rows.ranges import Picked
from ..runtime.buffers import BufferPool
from ..transforms import Dali
from ..transforms.base import Transform
from ..transforms.decode import Encoded
from ..transforms.geometry import Samples
from .placement import needed_steps


class Front(Protocol):
    """Does the first part of a backend's work in its place. DALI is one."""

    def run(
        self, picked: Picked, steps: Sequence[Transform]
    ) -> tuple[torch.Tensor, Sequence[Transform]] | None:
        """The slab on the device and the steps that remain, or None if it has nothing to offer."""

    def run_images(
        self, samples: Samples | Encoded, pending: Sequence[Any]
    ) -> tuple[Samples, int] | None:
        """The samples after some of the stages and steps in ``pending``, and how many of those."""

    def run_graph(self, samples: Any, step: Dali, draws: Draws) -> Samples: ...

    def close(self) -> None: ...


class Backend(ABC):
    """``hand_over`` and ``place`` run on the caller's thread, all else on reader threads."""

    def __init__(self, device: torch.device, pool: BufferPool) -> None:
        self.device = device
        self.front: Front | None = None
        self.allocate = pool.allocate
        self._pool = pool

    def batches(
        self, picked: Picked, steps: Sequence[Transform], sizes: list[int]
    ) -> list[torch.Tensor]:
        """Finished batches of these sizes. ``picked.base`` is never written to."""
        front = self.front if picked.length * picked.row_bytes else None
        return self._batches(picked, needed_steps(steps, torch_type(picked.dtype)), sizes, front)

    def uneven_batches(
        self, arrays: list[np.ndarray], steps: Sequence[Transform]
    ) -> list[torch.Tensor]:
        """A batch from each new array. Their shapes vary, so no DALI graph would fit for long."""
        return [self._batches(Picked(array), steps, [len(array)], None)[0] for array in arrays]

    def working(self) -> AbstractContextManager[None]:
        """Around work on the device, whose results are then ready for any stream."""
        return nullcontext()

    @abstractmethod
    def _batches(
        self, picked: Picked, steps: Sequence[Transform], sizes: list[int], front: Front | None
    ) -> list[torch.Tensor]: ...

    def hand_over(self, values: list[Any]) -> list[Any]:
        """Make a batch's values safe for the caller to use."""
        return values

    def place(self, value: Any) -> Any:
        """Move the tensors in what a callable returned to the device."""
        if isinstance(value, torch.Tensor):
            return value.to(self.device)
        return map_leaves(self._moved, value)

    def _moved(self, leaf: Any, _: Path) -> Any:
        if self.device.type == "cpu" and not isinstance(leaf, torch.Tensor):
            return leaf
        return leaf.to(self.device) if moves_itself(leaf) else leaf

    def close(self) -> None:
        if self.front is not None:
            self.front.close()
        self._pool.close()
