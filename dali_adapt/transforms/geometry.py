"""What image transforms come to once their parameters are drawn, and how torch carries that out.

An operation has a line of parameters for each sample. ``sizes`` are heights and widths after it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn.functional import interpolate

from ..kernels.gather import as_lines
from ..rows.dtypes import as_array, as_signed, as_tensor
from ..runtime.buffers import Allocate
from ..runtime.streams import uploaded

Samples = torch.Tensor | list[torch.Tensor]  # a list where their shapes differ

MOST_PIXELS = 80_000_000
_SAMPLE_BYTES_WORTH_A_CALL = 64 << 10
_MOST_REDUCTION_ON_A_GPU = 32  # beyond it, torch's filter outgrows a kernel's shared memory


class Crop(NamedTuple):
    starts: np.ndarray
    sizes: np.ndarray
    fill: float | None = None  # None where no crop reaches past its image

    def of_one(self, image: torch.Tensor, place: int, by_numpy: bool) -> torch.Tensor:
        (top, left), (height, width) = self.starts[place].tolist(), self.sizes[place].tolist()
        inside = image[..., max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
        if inside.shape[-2:] == (height, width):
            return inside
        return self._framed(inside, (max(-top, 0), max(-left, 0)), (height, width), by_numpy)

    def of_all(self, batch: torch.Tensor, by_numpy: bool) -> torch.Tensor:
        size = self.sizes[0]
        before = np.maximum(0, -self.starts.min(axis=0))
        reach = np.maximum(batch.shape[-2:], self.starts.max(axis=0) + size) + before
        if tuple(reach) != batch.shape[-2:]:
            batch = self._framed(batch, before.tolist(), reach.tolist(), by_numpy)
        index = np.vstack([np.arange(len(batch)), (self.starts + before).T])
        bits = as_signed(batch)
        if by_numpy:
            windows: Any = sliding_window_view(
                bits.contiguous().numpy(), tuple(size), axis=(-2, -1)
            )
            crops = as_lines(windows)[index[0], ..., index[1], index[2], :, :]
            return torch.from_numpy(crops.view(windows.dtype)).view(batch.dtype)
        places, tops, lefts = _beside(batch, index)
        windows = bits.unfold(-2, int(size[0]), 1).unfold(-2, int(size[1]), 1)
        return windows[places, ..., tops, lefts, :, :].view(batch.dtype)  # type: ignore[no-any-return]

    def _framed(
        self, inner: torch.Tensor, at: Sequence[int], size: Sequence[int], by_numpy: bool
    ) -> torch.Tensor:
        filler = as_signed(torch.full((), self.fill or 0, dtype=inner.dtype, device="cpu"))
        bits, shape = as_signed(inner), (*inner.shape[:-2], *size)
        region: Any = (..., *(slice(a, a + n) for a, n in zip(at, inner.shape[-2:], strict=True)))
        if by_numpy:
            array = np.full(shape, filler.numpy())
            if bits.stride(-1) == 1 and bits.numel():
                as_lines(array[region])[...] = as_lines(bits.numpy())
            else:
                array[region] = bits.numpy()
            return torch.from_numpy(array).view(inner.dtype)
        framed = bits.new_full(shape, filler.item())
        framed[region] = bits
        return framed.view(inner.dtype)


class Resample(NamedTuple):
    """Bilinear with antialiasing, as Pillow and torchvision do it, or by nearest neighbour."""

    sizes: np.ndarray
    nearest: bool

    def of_one(self, image: torch.Tensor, place: int, by_numpy: bool) -> torch.Tensor:
        size = tuple(self.sizes[place].tolist())
        if image.shape[-2:] == size:
            return image
        return (_nearest if self.nearest else _bilinear)(image, size, by_numpy)

    def of_all(self, batch: torch.Tensor, by_numpy: bool) -> torch.Tensor:
        return self.of_one(batch, 0, by_numpy)


class Flip(NamedTuple):
    axis: int
    flipped: np.ndarray
    sizes: np.ndarray

    def of_one(self, image: torch.Tensor, place: int, by_numpy: bool) -> torch.Tensor:
        if not self.flipped[place]:
            return image
        bits = as_signed(image)
        if by_numpy:
            return torch.from_numpy(np.flip(bits.numpy(), self.axis).copy("K")).view(image.dtype)
        return bits.flip(self.axis).view(image.dtype)

    def of_all(self, batch: torch.Tensor, by_numpy: bool) -> torch.Tensor:
        bits = as_signed(batch)
        if by_numpy:
            out = bits.numpy().copy()
            chosen = np.flatnonzero(self.flipped)
            images = out.take(chosen, axis=0)
            flipped = _mirrored_lines(images) if self.axis == -1 else as_lines(images)[..., ::-1, :]
            as_lines(out)[chosen] = flipped
            return torch.from_numpy(out).view(batch.dtype)
        where = _beside(batch, self.flipped).view(-1, *[1] * (batch.ndim - 1))
        return torch.where(where, bits.flip(self.axis), bits).view(batch.dtype)


Operation = Crop | Resample | Flip


class _NearestRegions(NamedTuple):
    """A crop whose sizes differ and a resize by nearest neighbour, for a whole batch at once."""

    crop: Crop
    sizes: np.ndarray

    def of_all(self, batch: torch.Tensor, by_numpy: bool) -> torch.Tensor:
        bits = as_signed(batch)
        for axis in (-2, -1):
            places = _nearest_places(self.crop.sizes[:, axis, None], int(self.sizes[0, axis]))
            index = _beside(batch, self.crop.starts[:, axis, None] + places)
            shape, wanted = [len(batch), *[1] * (batch.ndim - 1)], list(bits.shape)
            shape[axis] = wanted[axis] = index.shape[1]
            bits = bits.gather(axis, index.view(shape).expand(wanted))
        return bits.view(batch.dtype)


def _with_regions_joined(operations: Sequence[Operation]) -> list[Any]:
    joined: list[Any] = []
    for operation in operations:
        crop = joined[-1] if joined and isinstance(joined[-1], Crop) else None
        if crop and crop.fill is None and isinstance(operation, Resample) and operation.nearest:
            joined[-1] = _NearestRegions(crop, operation.sizes)
        else:
            joined.append(operation)
    return joined


def are_alike(sizes: np.ndarray) -> bool:
    return bool((sizes == sizes[:1]).all())


def through_operations(samples: Iterable[torch.Tensor], operations: Sequence[Operation]) -> Samples:
    """The result may share memory with ``samples``, which are never written to."""
    if isinstance(samples, torch.Tensor):
        by_numpy = _on_host(samples)
        for_all = operations if by_numpy else _with_regions_joined(operations)
        is_small = not by_numpy or samples[:1].nbytes < _SAMPLE_BYTES_WORTH_A_CALL
        if is_small and all(are_alike(one.sizes) for one in for_all):
            for operation in for_all:
                samples = operation.of_all(samples, by_numpy)
            return samples
    results = []
    for place, image in enumerate(samples):
        for operation in operations:
            image = operation.of_one(image, place, _on_host(image))
        results.append(image)
    return results


def stacked(samples: Samples, allocate: Allocate = np.empty, keep_layout: bool = False) -> Samples:
    """One tensor, unless they differ. ``keep_layout`` leaves channels last in memory."""
    if isinstance(samples, torch.Tensor) or len({(s.shape, s.dtype) for s in samples}) != 1:
        return samples
    first = samples[0]
    if not _on_host(first):
        return torch.stack(list(map(as_signed, samples))).view(first.dtype)
    last = keep_layout and first.ndim == 3 and first.stride(0) == 1 and len(first) > 1
    arrays = [as_array(sample.permute(1, 2, 0) if last else sample) for sample in samples]
    out = allocate((len(arrays), *arrays[0].shape), arrays[0].dtype)
    for place, array in enumerate(arrays):
        out[place] = array
    return as_tensor(out).permute(0, 3, 1, 2) if last else as_tensor(out)


def _on_host(tensor: torch.Tensor) -> bool:
    """There NumPy moves the values, since torch would start a team of threads under each reader."""
    return tensor.device.type == "cpu" and not tensor.requires_grad


def _mirrored_lines(images: np.ndarray) -> np.ndarray:
    """All values backwards in one long run, bytes eight at a time; then the lines back in order."""
    flat = images.reshape(-1)
    if images.itemsize == 1 and not flat.size % 8:
        backwards = flat.view(np.uint64)[::-1].byteswap().view(images.dtype)
    else:
        backwards = flat[::-1].copy()
    return as_lines(backwards.reshape(-1, images.shape[-1]))[::-1].reshape(*images.shape[:-1], 1)


def _beside(tensor: torch.Tensor, parameters: np.ndarray) -> torch.Tensor:
    return uploaded(torch.from_numpy(parameters), tensor.device)


def _nearest_places(old: Any, new: int) -> Any:
    """In integers, so that every device picks the same pixel where two are equally near."""
    return (2 * np.arange(new) + 1) * old // (2 * new)


def _nearest(images: torch.Tensor, size: tuple[int, ...], by_numpy: bool) -> torch.Tensor:
    bits: Any = as_signed(images)
    for axis, new in zip((-2, -1), size, strict=True):
        index = _nearest_places(images.shape[axis], new)
        if by_numpy:
            bits = torch.from_numpy(bits.numpy().take(index, axis))
        else:
            bits = bits.index_select(axis, _beside(images, index))
    return bits.view(images.dtype)  # type: ignore[no-any-return]


def _bilinear(images: torch.Tensor, size: tuple[int, ...], by_numpy: bool) -> torch.Tensor:
    if images.is_complex():
        return torch.complex(*(_bilinear(p, size, by_numpy) for p in (images.real, images.imag)))
    *leading, height, width = images.shape
    if images.is_cuda and max(height / size[0], width / size[1]) > _MOST_REDUCTION_ON_A_GPU:
        return _bilinear(images.cpu(), size, True).to(images.device)
    channels = leading[-1] if leading and 0 < leading[-1] <= 4 else 1
    flat, dtype = images[None] if images.ndim == 3 else images, images.dtype
    if flat.ndim != 4 or flat.shape[1] != channels:
        flat = images.reshape(-1, channels, height, width)
    if dtype != torch.uint8 or not by_numpy:  # only the CPU has a kernel for bytes
        wide = dtype.itemsize >= 4 and dtype != torch.float32
        flat = flat.to(torch.float64 if wide else torch.float32)
    if size[1] == 1:  # torch's kernel for floats miscomputes the rows of a single column
        flat, target = (
            interpolate(flat, (height, 1), mode="bilinear", antialias=True).mT,
            size[::-1],
        )
    else:
        target = size
    resized = interpolate(flat, target, mode="bilinear", antialias=True)
    if resized.is_floating_point() and not dtype.is_floating_point:
        resized = resized.round_()
    return resized.to(dtype).reshape(*leading, *size)
