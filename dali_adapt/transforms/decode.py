"""JPEG and PNG files as images."""

from __future__ import annotations

import importlib.util
import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import MissingExtraError, SampleError
from ..order.augmentation import Draws
from ..rows.dtypes import stored_bytes
from .base import Sample, SampleTransform
from .geometry import MOST_PIXELS, Samples, stacked
from .image_headers import Header, read_header

# torchvision's names, with Pillow's mode and the channels.
_MODES = {"RGB": ("RGB", 3), "GRAY": ("L", 1), "RGB_ALPHA": ("RGBA", 4), "UNCHANGED": ("", 0)}
_OTHER_NAMES = {"L": "GRAY", "GREY": "GRAY", "RGBA": "RGB_ALPHA"}


class DecodeImage(SampleTransform):
    """JPEG or PNG bytes to uint8 images, channels first. EXIF orientation is not applied.

    ``mode`` is "RGB", "GRAY", "RGB_ALPHA", or "UNCHANGED", which keeps a file's channels, a
    palette's indices, and grey values of 1 to 16 bits.
    """

    def __init__(self, mode: str = "RGB") -> None:
        name = str(getattr(mode, "name", mode)).upper()
        self.mode = _OTHER_NAMES.get(name, name)
        if self.mode not in _MODES:
            raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")
        if importlib.util.find_spec("PIL") is None:
            raise MissingExtraError("DecodeImage needs Pillow. Install dali-adapt[images].")

    def __repr__(self) -> str:
        return f"DecodeImage({self.mode!r})"

    def _with_draws(self, batch: Any, draws: Draws) -> Samples:
        return stacked(list(self._opened(batch).decoded()))

    def _opened(self, values: Sequence[Any]) -> Encoded:
        files, headers, kinds = [], [], []
        for place, value in enumerate(values):
            try:
                files.append(_without_padding(_file_in(value)))
                headers.append(read_header(files[-1]))
                kinds.append(self._kind(headers[-1]))
            except SampleError as error:
                error.place = place
                raise
            except ValueError as error:
                raise _undecodable(place, error) from None
        return Encoded(self, files, headers, kinds)

    def _kind(self, header: Header) -> Sample:
        height, width, channels, bits, palette, _ = header
        if height * width > MOST_PIXELS:
            raise SampleError(
                f"its header claims {width:,} by {height:,} pixels, and the limit is "
                f"{MOST_PIXELS:,} in all. Store it in tiles, or leave the row out with a Subset."
            )
        if self._of_mask and self.mode != "UNCHANGED" and (palette or bits == 16):
            raise SampleError(
                f"{self!r} would turn this mask's classes into colours, since it has "
                f"{'a palette' if palette else '16 bits'}. Use DecodeImage('UNCHANGED')."
            )
        deep = self.mode == "UNCHANGED" and bits == 16
        if deep and channels > 1:
            raise SampleError(f"{self!r} keeps 16 bits only for grey. Use 'RGB', which keeps 8.")
        shape = (_MODES[self.mode][1] or channels, height, width)
        return Sample(torch.uint16 if deep else torch.uint8, shape)


class Encoded(NamedTuple):
    """Files whose headers have been read, and what they will decode to."""

    step: DecodeImage
    files: list[memoryview]
    headers: list[Header]
    kinds: list[Sample]

    def at(self, places: slice) -> Encoded:
        return Encoded(self.step, self.files[places], self.headers[places], self.kinds[places])

    def decoded(self) -> Iterator[torch.Tensor]:
        """By Pillow, which releases the GIL. Channels stay last in memory."""
        for place, (file, header, kind) in enumerate(zip(*self[1:], strict=True)):
            try:
                pixels = _pixels(file, _MODES[self.step.mode][0], kind)
            except MemoryError:
                raise
            except Exception as error:  # Pillow has many types for a damaged file
                raise _undecodable(place, error) from None
            if self.step.mode == "UNCHANGED" and header.bits < 8 and not header.palette:
                pixels //= 255 // (2**header.bits - 1)  # Pillow stretches them to 255
            yield torch.from_numpy(pixels.reshape(*kind.shape[1:], -1)).permute(2, 0, 1)


def _pixels(file: memoryview, mode: str, kind: Sample) -> np.ndarray:
    from PIL import Image, UnidentifiedImageError

    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=("JPEG", "PNG"))
    except UnidentifiedImageError:
        raise ValueError("its header is damaged, or of a kind that Pillow does not read") from None
    if image.size[::-1] != kind.shape[1:]:
        raise ValueError("its header gives two sizes")
    if kind.dtype == torch.uint16:
        return np.array(image).astype(np.uint16, copy=False)
    if image.mode.startswith("I"):  # converting would clip 16 bits, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    mode = mode or {"1": "L", "CMYK": "RGB"}.get(image.mode, image.mode)
    if image.mode == "P" and mode in ("RGB", "L"):
        image.info.pop("transparency", None)
    return np.array(image if image.mode == mode else image.convert(mode))


def _file_in(value: Any) -> memoryview:
    if isinstance(value, str) and value.isprintable() and value:
        raise SampleError(
            f"DecodeImage takes a file's bytes, but got the text {value!r:.80}. If that is a path, "
            "read the file in a Dataset or a Source."
        )
    if isinstance(value, str):
        value = stored_bytes(value)
    if isinstance(value, torch.Tensor) and value.dtype.itemsize == 1:
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.itemsize == 1:
        return np.ascontiguousarray(value).view(np.uint8).data
    if isinstance(value, (bytes, bytearray, memoryview)):
        return memoryview(value).cast("B")
    if value is None:
        raise ValueError("it is missing")
    what = (
        f"{value.dtype} of shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value)
    )
    raise SampleError(
        f"DecodeImage takes a file's bytes, or a row of uint8 that holds them, but got {what}. "
        "Leave it out for pixels. With batch_size=None, a sample must be a list of files."
    )


def _without_padding(file: memoryview) -> memoryview:
    """No whole file ends in a zero. A decoder would take those after a cut one for pixels."""
    return file if not len(file) or file[-1] else memoryview(bytes(file).rstrip(b"\0"))


def _undecodable(place: int, cause: Exception) -> SampleError:
    return SampleError(
        f"the image cannot be decoded: {cause}. Store the image again, or leave the row out with a "
        "Subset.",
        place=place,
    )
