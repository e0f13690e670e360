"""Normalization: what it means, and the arithmetic that every backend agrees on."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import Dataset

from ..errors import warn, whole_number
from ..kernels.normalize import Statistics
from ..rows.dtypes import RowType
from ..sources.wrappers import require_reader
from .base import SlabTransform
from .decode import DecodeImage
from .fit import decoder_for, field_moments

Axis = int | Literal["auto"] | None

FLOAT32_HOLDS = (
    *(torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16),
    *(torch.float16, torch.bfloat16, torch.float32),
)
# Rounding the mean to float32 shifts a result by up to 6e-8 * mean / std.
_MOST_MEAN_PER_STD = 32
_NARROW_STD_RANGE = (1e-15, 1e15)  # DALI's GPU kernel squares it
_MOST_MEAN_OF_FRACTIONS = 4  # far above 1, and below that of MNIST's mostly black pixels, 33
_MOST_PIXEL_CHANNELS = 4


class Normalize(SlabTransform):
    """Compute `(x - mean) / std`, as float32.

    Unlike torchvision's `ToTensor`, nothing rescales the values first. For pixels from 0 to 255,
    multiply torchvision's statistics by 255; statistics from 0 to 1 on such values issue a
    `LoaderWarning`. `Normalize.fit` measures the statistics of a source.

    Args:
        mean: A number, a vector with one value per position along `axis`, or an array or tensor
            that broadcasts to the shape of a sample.
        std: The standard deviation, in any of the same forms.
        axis: The axis of a sample that vectors lie along. `"auto"` is -3, the channels of an
            image, for samples with three or more axes, and otherwise -1. With None, vectors
            broadcast as they do in NumPy.

    Raises:
        TypeError: If `mean` or `std` does not consist of real numbers.
        ValueError: If a value is not finite, `std` has a zero, or the two vectors differ in length.

    Examples:
        >>> import torch
        >>> from dali_adapt import transforms as T
        >>> normalize = T.Normalize(mean=[10, 100], std=[2, 4])
        >>> normalize(torch.tensor([[12, 100], [8, 108]])).tolist()
        [[1.0, 0.0], [-1.0, 2.0]]
    """

    _not_pickled = ("_has_seen_values", "_is_fitted")
    _has_seen_values = _is_fitted = False

    def __init__(self, mean: ArrayLike, std: ArrayLike, *, axis: Axis = "auto") -> None:
        self._mean = _statistic("mean", mean)
        self._std = _statistic("std", std)
        self.axis = _checked_axis(axis)
        unusable = np.abs(self._std) < np.finfo(np.float64).tiny
        if unusable.any():
            where = f" at index {np.argwhere(unusable)[0].tolist()}" if self._std.ndim else ""
            raise ValueError(
                f"Normalize's std is zero{where}, and nothing can be divided by it. "
                "Use 1 for a constant feature, as Normalize.fit does."
            )
        are_vectors = all(one.ndim == 1 and one.size > 1 for one in (self._mean, self._std))
        if are_vectors and self._mean.size != self._std.size:
            raise ValueError(
                f"Normalize's mean has {self._mean.size} values but its std has {self._std.size}"
            )
        self._on_device: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}

    @property
    def mean(self) -> np.ndarray:
        """A copy of the mean, as a float64 array."""
        return self._mean.copy()

    @property
    def std(self) -> np.ndarray:
        """A copy of the standard deviation, as a float64 array."""
        return self._std.copy()

    @classmethod
    def fit(
        cls,
        source: Dataset[Any],
        field: str | int,
        *,
        axis: Axis = "auto",
        decode: DecodeImage | None = None,
    ) -> Normalize:
        """Make a `Normalize` from the mean and population standard deviation of a field.

        The field is read once and summed in float64. NaN is ignored, and a constant feature gets a
        `std` of 1. Samples are measured as they are stored, so put the result before any `Permute`.

        Args:
            source: A source or a `TensorDataset`, or a `Subset`, `ConcatDataset` or `StackDataset`
                of those. Pass the training rows only.
            field: The field's name or position.
            axis: The axis of a sample along which each position gets its own statistics. None
                gives one mean and one `std` for all values. `"auto"` is -3 for samples with three
                or more axes, and otherwise -1; for a field of several stacked columns it is -1.
                With `"auto"`, samples that look channel-last issue a `LoaderWarning`.
            decode: How to decode a field of JPEG or PNG files, which is measured on its pixels.
                None recognizes such a field, and decodes it as `DecodeImage("RGB")` does.

        Returns:
            The transform. Its attributes `mean` and `std` hold the statistics.

        Raises:
            TypeError: If `source` is an ordinary Dataset, or `decode` is not a `DecodeImage`.
            ValueError: If `source` has no such field, or its samples have no such axis.
            DataError: If the field has no rows, holds anything but real numbers or images, has an
                infinite value, or has rows that differ in length along `axis`.

        Examples:
            >>> import numpy as np
            >>> from dali_adapt import ArraySource
            >>> from dali_adapt import transforms as T
            >>> source = ArraySource({"x": np.array([[1.0, 10.0], [3.0, 30.0]])})
            >>> normalize = T.Normalize.fit(source, "x")
            >>> normalize.mean.tolist(), normalize.std.tolist()
            ([2.0, 20.0], [1.0, 10.0])
        """
        if decode is not None and not isinstance(decode, DecodeImage):
            raise TypeError(f"decode must be a T.DecodeImage, not {decode!r}")
        reader = require_reader(source, "Normalize.fit")
        index = reader.fields.indices_of(field, "Normalize.fit")[0]
        axis = _checked_axis(axis)
        is_stacked, shapes = not isinstance(reader.fields.entries[index], str), set()

        def kept_axis(shape: tuple[int, ...]) -> int | None:
            shapes.add(shape)
            return _resolved_axis(-1 if axis == "auto" and is_stacked else axis, shape)

        decode = decode or decoder_for(reader, index)
        is_stacked = is_stacked and not decode
        mean, std = field_moments(reader, index, kept_axis, decode)
        if axis == "auto" and not decode and len(shape := max(shapes)) >= 3:
            if is_stacked:
                axis = -1
            elif all(map(_looks_channel_last, shapes)):
                warn(
                    f"Normalize.fit takes axis -3 for the channels of {reader.labels[index]}, and "
                    f"so fits {shape[-3]} means to samples of shape {shape}. If the channels are "
                    "last, pass axis=-1, and put Normalize before any Permute. If you mean that "
                    "axis, pass axis=-3."
                )
        fitted = cls(mean, std, axis=axis)
        fitted._is_fitted = True
        return fitted

    def __repr__(self) -> str:
        mean, std = (
            repr(value.tolist()) if value.size <= 4 else f"<shape {value.shape}>"
            for value in (self._mean, self._std)
        )
        return f"Normalize({mean}, {std}{'' if self.axis == 'auto' else f', axis={self.axis}'})"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_on_device": {}}

    @property
    def _expects_fractions(self) -> bool:
        """Whether its statistics are those of values from 0 to 1, as torchvision's are."""
        small = ((self._mean > 0) & (self._mean < 1)).all() and (abs(self._std) <= 1).all()
        return bool(small) and not self._is_fitted

    def _check_values(self, batch: torch.Tensor) -> None:
        if not self._has_seen_values and batch.numel():
            if self._expects_fractions and not batch.is_meta:
                self._check_mean(float(batch.detach().float().nanmean()), "values")
            self._has_seen_values = True

    def _check_mean(self, mean: float, what: str) -> None:
        if mean > _MOST_MEAN_OF_FRACTIONS:
            warn(
                f"Normalize has statistics for values from 0 to 1, but gets {what} that are far "
                f"larger: {self!r} does not rescale them first. For values from 0 to 255, multiply "
                "mean and std by 255. If you mean it, call "
                'warnings.filterwarnings("ignore", "Normalize has statistics").'
            )

    def _statistics(self, sample: RowType) -> Statistics:
        mean, std = np.broadcast_arrays(
            self._laid_out("mean", self._mean, sample.shape),
            self._laid_out("std", self._std, sample.shape),
        )
        low, high = _NARROW_STD_RANGE
        tame = (low < std) & (std < high) & (np.abs(mean) <= _MOST_MEAN_PER_STD * std)
        dtype = np.float32 if sample.tensor_dtype in FLOAT32_HOLDS and tame.all() else np.float64
        return Statistics(np.array(mean, dtype, order="C"), np.array(std, dtype, order="C"))

    def _laid_out(self, name: str, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        laid_out = [1] * len(shape)
        if value.size == 1:
            return value.reshape(laid_out)
        if value.ndim == 1 and (axis := _resolved_axis(self.axis, shape)) is not None:
            if value.size != shape[axis]:
                fitting = [n for n, size in enumerate(shape) if size == value.size]
                cure = (
                    f"Pass axis={fitting[-1]}" if fitting else "Give one for each, or one for all"
                )
                if self._is_fitted:
                    cure = (
                        "Normalize.fit measures samples as they are stored, so give it the axis "
                        "that the channels have there, and put it before any Permute"
                    )
                raise ValueError(
                    f"Normalize's {name} has {value.size} values, but a sample of shape {shape} "
                    f"has {shape[axis]} along axis {axis}. {cure}."
                )
            laid_out[axis] = value.size
            return value.reshape(laid_out)
        extra = value.ndim - len(shape)  # leading axes of one, as keepdims=True leaves them
        sizes = value.shape[extra:] if extra >= 0 else (1,) * -extra + value.shape
        fits = all(size in (1, full) for size, full in zip(sizes, shape, strict=True))
        if not fits or np.prod(sizes) != value.size:
            raise ValueError(
                f"Normalize's {name} has shape {value.shape}, which does not fit a sample of shape "
                f"{shape}. Give a scalar, a vector along axis, or an array of the sample's shape."
            )
        return value.reshape(sizes)

    def _result(self, sample: RowType) -> RowType:
        if sample.tensor_dtype.is_complex:
            raise ValueError(f"Normalize takes real numbers, not {sample.tensor_dtype}.")
        self._laid_out("mean", self._mean, sample.shape)
        self._laid_out("std", self._std, sample.shape)
        return sample.cast(torch.float32)

    def _in_place(self, batch: Any) -> torch.Tensor:
        """For a batch that may be overwritten."""
        return self._apply(batch, copy=False) if isinstance(batch, torch.Tensor) else self(batch)

    def _apply(self, batch: torch.Tensor, copy: bool = True) -> torch.Tensor:
        sample = RowType.of(batch)
        shapes = [self._laid_out("", v, sample.shape).shape for v in (self._mean, self._std)]
        key = (batch.device, batch.dtype, self.axis, *shapes)
        if key not in self._on_device:
            statistics = self._statistics(sample)
            # A blocking copy, so that the tensors are ready for any stream.
            self._on_device[key] = (
                torch.from_numpy(statistics.mean).to(batch.device),
                torch.from_numpy(statistics.scale).to(batch.device),
            )
        mean, scale = self._on_device[key]
        return batch.to(mean.dtype, copy=copy).sub_(mean).mul_(scale).float()


def _statistic(name: str, value: Any) -> np.ndarray:
    if isinstance(value, (list, tuple)) and any(isinstance(v, torch.Tensor) for v in value):
        value = [_statistic(name, item) for item in value]
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double()
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"Normalize's {name} must be a number or an array of them, not {value!r}")
    if array.size == 0 or not np.isfinite(array).all():
        raise ValueError(f"Normalize's {name} must be finite numbers, not {array}")
    return array.astype(np.float64)


def _checked_axis(axis: Axis) -> Axis:
    return axis if axis is None or axis == "auto" else whole_number('axis, unless "auto",', axis)


def _looks_channel_last(shape: tuple[int, ...]) -> bool:
    """As colour pixels, a few bands of a large image, or any bands of a square one."""
    if len(shape) < 3:
        return False
    height, width, bands = shape[-3:]
    side = min(height, width)
    few = bands <= max(_MOST_PIXEL_CHANNELS, side // _MOST_PIXEL_CHANNELS)
    return side > _MOST_PIXEL_CHANNELS and (few or height == width != bands)


def _resolved_axis(axis: Axis, shape: tuple[int, ...]) -> int | None:
    if axis is None or (axis == "auto" and not shape):
        return None
    number = (-3 if len(shape) >= 3 else -1) if axis == "auto" else axis
    if not -len(shape) <= number < len(shape):
        raise ValueError(f"Normalize's axis is {axis}, but a sample has shape {shape}.")
    return number % len(shape)
