"""Changes of type and of axis order."""

from __future__ import annotations

import torch

from ..errors import whole_number
from ..rows.dtypes import RowType
from .base import SlabTransform


class Cast(SlabTransform):
    """Convert a field to another dtype, exactly as `Tensor.to` does.

    Args:
        dtype: A torch dtype, such as `torch.float32`.

    Raises:
        TypeError: If `dtype` is not a torch dtype.

    Examples:
        >>> import torch
        >>> from dali_adapt import transforms as T
        >>> T.Cast(torch.float16)(torch.tensor([1, 2]))
        tensor([1., 2.], dtype=torch.float16)
    """

    def __init__(self, dtype: torch.dtype) -> None:
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"Cast takes a torch dtype, such as torch.float32, not {dtype!r}")
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"Cast({self.dtype})"

    def _result(self, sample: RowType) -> RowType:
        return sample.cast(self.dtype)

    def _apply(self, batch: torch.Tensor) -> torch.Tensor:
        return batch.to(self.dtype)


class Permute(SlabTransform):
    """Reorder the axes of each sample.

    `Permute(2, 0, 1)` turns images of shape (height, width, channels) into the channel-first form
    that the image transforms take.

    Args:
        *axes: All axes of a sample, in their new order. They count from 0 without the batch axis,
            and negative ones count from the end.

    Raises:
        TypeError: If an axis is not an integer.
        ValueError: If `axes` does not name each axis exactly once.

    Examples:
        >>> import torch
        >>> from dali_adapt import transforms as T
        >>> T.Permute(2, 0, 1)(torch.zeros(8, 32, 24, 3)).shape
        torch.Size([8, 3, 32, 24])
    """

    def __init__(self, *axes: int) -> None:
        numbers = [whole_number("each axis of Permute", axis) for axis in axes]
        self.axes = tuple(axis + len(axes) if axis < 0 else axis for axis in numbers)
        if not axes or sorted(self.axes) != list(range(len(axes))):
            raise ValueError(
                f"Permute must name each axis of a sample once, counting from 0 without the batch "
                f"axis, as in Permute(2, 0, 1); it got {axes}"
            )

    def __repr__(self) -> str:
        return f"Permute({', '.join(map(str, self.axes))})"

    def _result(self, sample: RowType) -> RowType:
        if len(sample.shape) != len(self.axes):
            raise ValueError(
                f"{self!r} names {len(self.axes)} axes, but a sample has shape {sample.shape}. "
                "Leave the batch axis out."
            )
        return sample._replace(shape=tuple(sample.shape[axis] for axis in self.axes))

    def _apply(self, batch: torch.Tensor) -> torch.Tensor:
        return batch.permute(0, *(axis + 1 for axis in self.axes))
