"""Crops, flips and resizing. A sample's last two axes are its height and width."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence, Set
from typing import Any

import numpy as np
import torch

from ..errors import SampleError, warn, whole_number
from ..order.augmentation import SampleRandomness
from ..order.shuffle import EpochSeed
from ..rows.dtypes import OBJECT, RowType
from .base import SampleTransform
from .geometry import (
    MOST_PIXELS,
    Crop,
    Flip,
    Operation,
    Resample,
    Samples,
    stacked,
    through_operations,
)

Size = int | Sequence[int]
FieldNames = str | int | Sequence[str | int] | Set[str | int]  # an int is a field's position

_ATTEMPTS = 10  # at a random region that fits, as in torchvision
_MOST_CHANNELS_LAST = 4


class ImageTransform(SampleTransform):
    """Works on the last two axes of each sample, by an operation that it chooses for each."""

    masks: tuple[Any, ...] = ()
    _numbers_drawn = 0  # for each sample

    @property
    def _is_random(self) -> bool:
        return self._numbers_drawn > 0

    @abstractmethod
    def _operation(self, sizes: np.ndarray, uniform: np.ndarray) -> Operation:
        """For images of these heights and widths, each with its line of random numbers."""

    def _result(self, sample: RowType) -> RowType:
        """What a sample becomes. No random number changes that."""
        operations = draw_operations(
            self._parts(), [sample], SampleRandomness(EpochSeed(), 0, np.zeros(1, np.int64), {})
        )
        return sample._replace(shape=(*sample.shape[:-2], *operations[-1].sizes[0].tolist()))

    def _check_type(self, dtype: torch.dtype) -> None:
        """Raises SampleError for numbers that it cannot work on."""

    def _with_randomness(self, batch: Any, randomness: SampleRandomness) -> Samples:
        if not isinstance(batch, torch.Tensor):
            if not all(isinstance(image, (torch.Tensor, np.ndarray)) for image in batch):
                raise TypeError(f"{self!r} takes tensors. Put T.DecodeImage() before it.")
            batch = list(map(torch.as_tensor, batch))
        if not len(batch):
            return batch  # type: ignore[no-any-return]
        if any(kind.dtype.kind == "c" for kind in kinds_of(batch)):  # a lazy conjugate has no bits
            is_whole = isinstance(batch, torch.Tensor)
            batch = batch.resolve_conj() if is_whole else [one.resolve_conj() for one in batch]
        result = stacked(
            through_operations(batch, draw_operations(self._parts(), kinds_of(batch), randomness))
        )
        return result.contiguous() if isinstance(result, torch.Tensor) else result


def kinds_of(samples: Samples) -> list[RowType]:
    """One for each sample, or one for all."""
    if isinstance(samples, torch.Tensor):
        return [RowType.of(samples)]
    return [RowType(OBJECT, tuple(sample.shape)).cast(sample.dtype) for sample in samples]


def draw_operations(
    steps: Sequence[ImageTransform], kinds: Sequence[RowType], randomness: SampleRandomness
) -> list[Operation]:
    """Draw the parameters of consecutive steps. ``kinds`` are as from ``kinds_of``."""
    for kind in dict.fromkeys(kinds) if steps else ():
        try:
            _check_image(steps[0], kind.shape)
            for step in steps:
                step._check_type(kind.tensor_dtype)
                _check_for_mask(step, kind)
        except SampleError as error:
            error.place = kinds.index(kind)
            raise
    sizes = np.broadcast_to([kind.shape[-2:] for kind in kinds], (len(randomness.numbers), 2))
    operations: list[Operation] = []
    for step in steps:
        if step._is_shared and isinstance(step, (RandomCrop, RandomResizedCrop)):
            _require_shared_sizes(step, sizes, randomness)
        uniform = randomness.uniform(step._stream, step._numbers_drawn)
        operations.append(step._operation(sizes, uniform))
        sizes = operations[-1].sizes
    return operations


def _require_shared_sizes(
    step: ImageTransform, sizes: np.ndarray, randomness: SampleRandomness
) -> None:
    for place, (number, size) in enumerate(
        zip(randomness.numbers.tolist(), sizes.tolist(), strict=True)
    ):
        if (other := randomness.sizes_seen.setdefault((step._stream, number), size)) != size:
            raise SampleError(
                f"{step!r} would cut unrelated regions from the fields that share it, since one is "
                f"{other[0]} by {other[1]} pixels and this one {size[0]} by {size[1]}. Put a "
                "Resize to one size before it, or look for an image that is stored turned.",
                place=place,
            )


def _check_for_mask(step: ImageTransform, kind: RowType) -> None:
    blends = isinstance(step, Resize) and not (step.masks or step._of_mask)
    like_a_mask = kind.tensor_dtype in (torch.bool, torch.int32, torch.int64) or (
        len(kind.shape) == 2 and kind.dtype.kind in "iu"
    )
    if blends and step._is_shared and like_a_mask:
        warn(
            f"{step!r} blends neighbouring values of a {kind.tensor_dtype} field of shape "
            f"{kind.shape}. If those are classes, name the field in masks=."
        )


def _check_image(step: ImageTransform, shape: tuple[int, ...]) -> None:
    if len(shape) < 2:
        raise SampleError(
            f"{step!r} takes samples whose last two axes are height and width, but got shape "
            f"{shape}. If it is a JPEG or PNG file's bytes, put T.DecodeImage() first."
        )
    if 0 in shape:
        raise SampleError(f"{step!r} got an empty image of shape {shape}. Leave the row out.")
    if len(shape) >= 3 and shape[-1] <= _MOST_CHANNELS_LAST < min(shape[-3:-1]):
        *leading, height, width, channels = range(len(shape))
        axes = ", ".join(map(str, (*leading, channels, height, width)))
        warn(
            f"{step!r} takes channel-first images, so it sees a sample of shape {shape} as "
            f"{shape[-1]} pixel(s) wide. If those are channels, put T.Permute({axes}) before it."
        )


class Resize(ImageTransform):
    """Resize images, by bilinear interpolation with antialiasing.

    The last two axes of a sample are its height and width. The dtype is kept, so integers are
    rounded.

    Args:
        size: `(height, width)`, or one number for the shorter side, which keeps the aspect ratio.
        masks: The names or positions of fields that hold classes. They are resized by nearest
            neighbour, so that no new values appear. The transform must be applied to them too, as
            in `transform={("image", "mask"): ...}`.

    Raises:
        TypeError: If a size is not an integer.
        ValueError: If `size` is not one or two positive numbers.

    Examples:
        >>> import torch
        >>> from dali_adapt import transforms as T
        >>> images = torch.zeros(8, 3, 60, 80)
        >>> T.Resize(30)(images).shape
        torch.Size([8, 3, 30, 40])
        >>> T.Resize((32, 32))(images).shape
        torch.Size([8, 3, 32, 32])
    """

    def __init__(self, size: Size, *, masks: FieldNames = ()) -> None:
        sizes = _pixel_counts("size", size, (1, 2), least=1)
        self.size = sizes[0] if len(sizes) == 1 else sizes
        self.masks = _listed_fields(masks)

    def __repr__(self) -> str:
        return f"Resize({self.size}{_masks_text(self.masks)})"

    def _operation(self, sizes: np.ndarray, uniform: np.ndarray) -> Operation:
        if isinstance(self.size, int):
            new = sizes * self.size // sizes.min(axis=1)[:, None]
        else:
            new = np.broadcast_to(self.size, sizes.shape)
        if (too_large := new.prod(axis=1, dtype=float) > MOST_PIXELS).any():
            height, width = sizes[too_large.argmax()]
            raise SampleError(
                f"{self!r} would make more than {MOST_PIXELS:,} pixels of an image that is "
                f"{height} high and {width} wide. Give it a smaller (height, width), or leave the "
                "row out.",
                too_large,
            )
        return Resample(new, self._of_mask)


class CenterCrop(ImageTransform):
    """Cut out the middle of each image.

    The last two axes of a sample are its height and width. An image that is smaller than the crop
    raises `DataError`.

    Args:
        size: `(height, width)`, or one number for a square.

    Raises:
        TypeError: If a size is not an integer.
        ValueError: If `size` is not one or two positive numbers.

    Examples:
        >>> import torch
        >>> from dali_adapt import transforms as T
        >>> T.CenterCrop(2)(torch.arange(16).reshape(1, 4, 4)).tolist()
        [[[5, 6], [9, 10]]]
    """

    def __init__(self, size: Size) -> None:
        self.size = _height_and_width(size)

    def __repr__(self) -> str:
        return f"CenterCrop({self.size})"

    def _operation(self, sizes: np.ndarray, uniform: np.ndarray) -> Operation:
        starts = np.round(_spare(self, self.size, sizes, 0) / 2).astype(np.int64)
        return Crop(starts, np.broadcast_to(self.size, sizes.shape))


class RandomCrop(ImageTransform):
    """Cut a region of fixed size from a random place in each image.

    The last two axes of a sample are its height and width. An image that is smaller than the crop,
    even with its padding, raises `DataError`. Fields under one tuple key are cut at the same place,
    and must have the same height and width.

    Args:
        size: `(height, width)`, or one number for a square.
        padding: The pixels to add around the image before it is cut: one number for all sides,
            `(left and right, top and bottom)`, or `(left, top, right, bottom)`. None is 0.
        fill: The value of the added pixels. The field's dtype must be able to hold it.

    Raises:
        TypeError: If a number of pixels is not an integer, or `fill` is not a number.
        ValueError: If `size` or `padding` has a wrong number of values, or one that is too small.

    Examples:
        >>> import torch
        >>> from dali_adapt import transforms as T
        >>> T.RandomCrop(32, padding=4)(torch.zeros(8, 3, 32, 32)).shape
        torch.Size([8, 3, 32, 32])
    """

    _numbers_drawn = 2

    def __init__(self, size: Size, *, padding: Size | None = 0, fill: float = 0) -> None:
        self.size = _height_and_width(size)
        sides = _pixel_counts("padding", 0 if padding is None else padding, (1, 2, 4), least=0)
        self.padding = sides * (4 // len(sides))
        if not isinstance(fill, (int, float, np.integer, np.floating)):
            raise TypeError(f"RandomCrop's fill must be one number, not {fill!r}")
        self.fill: float = np.asarray(fill).item()

    def __repr__(self) -> str:
        padding = self.padding if len(set(self.padding)) > 1 else self.padding[0]
        options = f", padding={padding}, fill={self.fill}" if padding else ""
        return f"RandomCrop({self.size}{options})"

    def _check_type(self, dtype: torch.dtype) -> None:
        if dtype.is_floating_point or dtype.is_complex:
            fits = not math.isfinite(self.fill) or abs(self.fill) <= torch.finfo(dtype).max
        else:
            low, high = (
                (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            )
            fits = low <= self.fill <= high and self.fill == int(self.fill)
        if not fits:
            raise SampleError(
                f"{self!r} pads {dtype} data, which cannot hold {self.fill}. Put a Cast before it."
            )

    def _operation(self, sizes: np.ndarray, uniform: np.ndarray) -> Operation:
        left, top, right, bottom = self.padding
        spare = _spare(self, self.size, sizes, np.array([top + bottom, left + right]))
        starts = (uniform * (spare + 1)).astype(np.int64) - (top, left)
        fill = self.fill if any(self.padding) else None
        return Crop(starts, np.broadcast_to(self.size, sizes.shape), fill)


class RandomResizedCrop(ImageTransform):
    """Cut a region of random size and shape from each image, and resize it.

    The region is chosen as torchvision chooses it, and resized as `Resize` does. The last two axes
    of a sample are its height and width. Fields under one tuple key get the same region, and must
    have the same height and width.

    Args:
        size: The `(height, width)` of the result, or one number for a square.
        scale: The lowest and highest share of the image's area that the region covers.
        ratio: The lowest and highest value of the region's width divided by its height.
        masks: The names or positions of fields that hold classes. They are resized by nearest
            neighbour, so that no new values appear. The transform must be applied to them too, as
            in `transform={("image", "mask"): ...}`.

    Raises:
        TypeError: If a size is not an integer, or `scale` or `ratio` is not a pair of numbers.
        ValueError: If `size` is not one or two positive numbers, or the bounds of `scale` or
            `ratio` are not positive or are out of order. `scale` may start at 0.

    Examples:
        >>> import numpy as np
        >>> from dali_adapt import ArraySource, DaliLoader
        >>> from dali_adapt import transforms as T
        >>> images, masks = np.zeros((4, 3, 60, 80), np.uint8), np.zeros((4, 60, 80), np.uint8)
        >>> source = ArraySource({"image": images, "mask": masks})
        >>> crop = T.RandomResizedCrop(32, masks=["mask"])
        >>> batch = next(iter(DaliLoader(source, 2, transform={("image", "mask"): crop})))
        >>> batch["image"].shape, batch["mask"].shape
        (torch.Size([2, 3, 32, 32]), torch.Size([2, 32, 32]))
    """

    _numbers_drawn = 2 + 2 * _ATTEMPTS

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        *,
        masks: FieldNames = (),
    ) -> None:
        self.size = _height_and_width(size)
        self.scale = _positive_bounds("scale", scale)
        self.ratio = _positive_bounds("ratio", ratio)
        self.masks = _listed_fields(masks)

    def __repr__(self) -> str:
        return f"RandomResizedCrop({self.size}{_masks_text(self.masks)})"

    def _operation(self, sizes: np.ndarray, uniform: np.ndarray) -> Operation:
        for_place, for_area, for_ratio = np.split(uniform, [2, 2 + _ATTEMPTS], axis=1)
        areas = sizes.prod(axis=1)[:, None] * np.interp(for_area, (0, 1), self.scale)
        ratios = np.exp(np.interp(for_ratio, (0, 1), np.log(self.ratio)))
        tried = np.round(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=-1)))
        fits = ((tried > 0) & (tried <= sizes[:, None])).all(axis=-1)
        found = fits.any(axis=1)[:, None]
        # Where none fits: the largest central region of an allowed ratio.
        allowed = np.clip(sizes[:, 1] / sizes[:, 0], *self.ratio)
        largest = np.clip(np.round(sizes[:, ::-1] * allowed[:, None] ** [-1, 1]), 1, sizes)
        regions = np.where(found, tried[np.arange(len(sizes)), fits.argmax(axis=1)], largest)
        starts = np.where(found, for_place * (sizes - regions + 1), (sizes - regions) / 2)
        return Crop(starts.astype(np.int64), regions.astype(np.int64))

    def _parts(self) -> tuple[Any, ...]:
        return self, _RegionResize(self)


class _RegionResize(Resize):
    """The second part of a RandomResizedCrop, whose own operation is the crop."""

    def __init__(self, whole: RandomResizedCrop) -> None:
        vars(self).update(vars(whole), _whole=repr(whole))

    def __repr__(self) -> str:
        return str(vars(self)["_whole"])


class RandomFlip(ImageTransform):
    """Reverses one axis of each sample, with probability ``p``."""

    _numbers_drawn = 1
    _axis: int

    def __init__(self, p: float = 0.5) -> None:
        wanted = f"p must be a probability from 0 to 1, not {p!r}"
        if isinstance(p, bool) or not isinstance(p, (int, float, np.floating)):
            raise TypeError(wanted)
        if not 0 <= p <= 1:
            raise ValueError(wanted)
        self.p = float(p)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(p={self.p})"

    def _operation(self, sizes: np.ndarray, uniform: np.ndarray) -> Operation:
        return Flip(self._axis, uniform[:, 0] < self.p, sizes)


class RandomHorizontalFlip(RandomFlip):
    """Mirror images from left to right, at random.

    It reverses the last axis of a sample. Fields under one tuple key are flipped together.

    Args:
        p: The probability that a sample is flipped.

    Raises:
        TypeError: If `p` is not a number.
        ValueError: If `p` is not from 0 to 1.

    Examples:
        >>> import torch
        >>> from dali_adapt import transforms as T
        >>> T.RandomHorizontalFlip(p=1)(torch.tensor([[[1, 2], [3, 4]]])).tolist()
        [[[2, 1], [4, 3]]]
    """

    _axis = -1


class RandomVerticalFlip(RandomFlip):
    """Turn images upside down, at random.

    It reverses the second last axis of a sample. Fields under one tuple key are flipped together.

    Args:
        p: The probability that a sample is flipped.

    Raises:
        TypeError: If `p` is not a number.
        ValueError: If `p` is not from 0 to 1.

    Examples:
        >>> import torch
        >>> from dali_adapt import transforms as T
        >>> T.RandomVerticalFlip(p=1)(torch.tensor([[[1, 2], [3, 4]]])).tolist()
        [[[3, 4], [1, 2]]]
    """

    _axis = -2


def _spare(
    step: ImageTransform, crop: tuple[int, ...], sizes: np.ndarray, added: Any
) -> np.ndarray:
    spare = np.asarray(sizes + added - crop)
    if (too_small := spare < 0).any():
        height, width = sizes[too_small.any(axis=1).argmax()]
        raise SampleError(
            f"{step!r} is larger than the image, which is {height} high and {width} wide. Put "
            f"T.Resize({max(crop)}) before it, or crop less.",
            too_small,
        )
    return spare


def _pixel_counts(name: str, given: Any, counts: tuple[int, ...], least: int) -> tuple[int, ...]:
    listed = list(given) if isinstance(given, (list, tuple)) or np.ndim(given) else [given]
    if len(listed) not in counts:
        allowed = " or ".join(map(str, counts))
        raise ValueError(f"{name} must be {allowed} numbers of pixels, not {given!r}")
    return tuple(whole_number(name, number, least=least) for number in listed)


def _height_and_width(size: Size) -> tuple[int, ...]:
    sizes = _pixel_counts("size", size, (1, 2), least=1)
    return sizes[0], sizes[-1]


def _positive_bounds(name: str, given: Any) -> tuple[float, float]:
    wanted = f"{name} must be (lowest, highest), both above 0, not {given!r}"
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        raise TypeError(wanted) from None
    if not (0 < low <= high < math.inf or (name == "scale" and 0 == low < high < math.inf)):
        raise ValueError(wanted)
    return low, high


def _listed_fields(masks: FieldNames) -> tuple[Any, ...]:
    return tuple(masks) if isinstance(masks, (list, tuple, range, Set)) else (masks,)


def _masks_text(masks: tuple[Any, ...]) -> str:
    return f", masks={list(masks)}" if masks else ""
