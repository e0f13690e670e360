"""JPEG and PNG files as images."""

from __future__ import annotations

import importlib.util
import io
import struct
import zlib
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import MissingExtraError, SampleError
from ..order.augmentation import SampleRandomness
from ..rows.conversion import stored_bytes
from ..rows.dtypes import RowType
from .base import SampleTransform
from .geometry import MOST_PIXELS, Samples, stacked

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
_PNG_PALETTE = 3
_PNG_CHUNKS_READ_IN_SEVERAL_WAYS = (b"tRNS", b"eXIf", b"acTL")
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_COMMON_FRAMES = (0xC0, 0xC1, 0xC2)
_JPEG_SCAN = 0xDA
# torchvision's names, with Pillow's mode and the channels.
_MODES = {"RGB": ("RGB", 3), "GRAY": ("L", 1), "RGB_ALPHA": ("RGBA", 4), "UNCHANGED": ("", 0)}
_OTHER_NAMES = {"L": "GRAY", "GREY": "GRAY", "RGBA": "RGB_ALPHA"}


class _NoFrame(bytes):
    pass


NO_FRAME = _NoFrame()  # fills up a clip that has fewer files than another of its batch


class Header(NamedTuple):
    """What the start of a file says about its image."""

    height: int
    width: int
    channels: int
    bits: int
    palette: bool
    plain: bool  # whole, and of a kind that all decoders agree on


class DecodeImage(SampleTransform):
    """Decode JPEG or PNG files into uint8 images of shape (channels, height, width).

    The field holds each file as bytes, or as a row of uint8 that may be padded with zeros. EXIF
    orientation is not applied. If the images differ in size, follow it with a resize or a crop.

    A file that is damaged, cut short, of another format or larger than 80 million pixels raises a
    `DataError` that names its row.

    Args:
        mode: `"RGB"`, `"GRAY"`, `"RGB_ALPHA"` or `"UNCHANGED"`, or torchvision's `ImageReadMode` of
            that name. `"UNCHANGED"` keeps a file's channels, a palette's indices, and grey values
            of 1 to 16 bits (16 bits as uint16), so use it for masks.

    Raises:
        ValueError: If `mode` is none of those.
        ImportError: If Pillow, which the extra `images` brings, is not installed.

    Examples:
        >>> import io
        >>> from PIL import Image
        >>> from dali_adapt import transforms as T
        >>> file = io.BytesIO()
        >>> Image.new("RGB", (80, 60), "teal").save(file, "PNG")
        >>> images = T.DecodeImage()([file.getvalue()])
        >>> images.shape, images[0, :, 0, 0].tolist()
        (torch.Size([1, 3, 60, 80]), [0, 128, 128])
    """

    def __init__(self, mode: str | Enum = "RGB") -> None:
        name = str(getattr(mode, "name", mode)).upper()
        self.mode = _OTHER_NAMES.get(name, name)
        if self.mode not in _MODES:
            raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")
        if importlib.util.find_spec("PIL") is None:
            raise MissingExtraError("DecodeImage needs Pillow. Install dali-adapt[images].")

    def __repr__(self) -> str:
        return f"DecodeImage({self.mode!r})"

    @property
    def _channels(self) -> int:
        """0 where each file has its own."""
        return _MODES[self.mode][1]

    def _with_randomness(self, batch: Any, randomness: SampleRandomness) -> Samples:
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

    def _kind(self, header: Header) -> RowType:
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
        shape = (self._channels or channels, height, width)
        return RowType(np.dtype(np.uint16 if deep else np.uint8), shape)


class Encoded(NamedTuple):
    """Files whose headers have been read, and what they will decode to."""

    step: DecodeImage
    files: list[memoryview]
    headers: list[Header]
    kinds: list[RowType]

    def at(self, places: slice) -> Encoded:
        """Return some of the files."""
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


def _pixels(file: memoryview, mode: str, kind: RowType) -> np.ndarray:
    from PIL import Image, UnidentifiedImageError

    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=("JPEG", "PNG"))
    except UnidentifiedImageError:
        raise ValueError("its header is damaged, or of a kind that Pillow does not read") from None
    if image.size[::-1] != kind.shape[1:]:
        raise ValueError("its header gives two sizes")
    if kind.dtype == np.uint16:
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
        raise ValueError(
            "it is missing (if a Hugging Face table holds only paths, they are in the member "
            '"path", as in the field "image.path")'
        )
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


def is_image_file(start: bytes) -> bool:
    """Tell by its first bytes whether a file is a JPEG or a PNG."""
    return start.startswith((b"\xff\xd8\xff", _PNG_START))


def read_header(data: memoryview) -> Header:
    """Read a file's header, from which crops are chosen before anything is decoded.

    Pillow takes ten times as long for that, and holds the GIL meanwhile. Raises ValueError with a
    clause that says what is wrong.
    """
    try:
        if bytes(data[:2]) == b"\xff\xd8":
            header = _jpeg(data)
        elif bytes(data[:16]) == _PNG_START:
            header = _png(data)
        else:
            start = f"starts with {bytes(data[:12])!r}" if len(data) else "is empty"
            raise ValueError(f"it is neither JPEG nor PNG, and {start}")
    except (IndexError, KeyError, struct.error):
        raise ValueError("it is damaged or cut short") from None
    if not header.height * header.width * header.channels:
        raise ValueError("its header says that it has no pixels")
    return header


def _jpeg(data: memoryview) -> Header:
    at, frames, tidy = 2, [], True
    while True:
        while data[at] != 0xFF or data[at + 1] in (0, 0xFF):  # stray bytes, which libjpeg skips
            at, tidy = at + 1, False
        marker = data[at + 1]
        if marker == _JPEG_SCAN:
            break
        if marker in _JPEG_FRAMES:
            frames.append((marker, *struct.unpack_from(">BHHB", data, at + 4)))
        at += 2 if 0xD0 <= marker <= 0xD9 else 2 + (data[at + 2] << 8 | data[at + 3])
    if len(frames) != 1:
        raise ValueError(f"its header describes {len(frames)} pictures")
    marker, bits, height, width, channels = frames[0]
    common = marker in _JPEG_COMMON_FRAMES and bits == 8 and channels in (1, 3)
    plain = tidy and common and bytes(data[-2:]) == b"\xff\xd9"
    return Header(height, width, min(channels, 3), bits, False, plain)


def _png(data: memoryview) -> Header:
    width, height, bits, colour = struct.unpack_from(">IIBB", data, 16)
    plain = bits == 8 and colour in (0, 2)
    at, kind = 8, b""
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IHDR" and at > 8:
            raise ValueError("its header describes 2 pictures")
        (checksum,) = struct.unpack_from(">I", data, at + 8 + length)
        # Pillow passes over these, and makes wrong pixels of damaged ones.
        if kind == b"IDAT" and zlib.crc32(data[at + 4 : at + 8 + length]) != checksum:
            raise ValueError("its pixels do not match their checksum")
        plain = plain and kind not in _PNG_CHUNKS_READ_IN_SEVERAL_WAYS
        at += length + 12
    return Header(height, width, _PNG_CHANNELS[colour], bits, colour == _PNG_PALETTE, plain)
