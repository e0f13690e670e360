"""Every transform and every way to the device, against NumPy. They are the ``gpu`` tests too.

Random draws are read off a grid of coordinates that shares them, not asked of the transform.
"""

from __future__ import annotations

import contextlib
import importlib.util
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import transforms as T
from ..loader.loader import DaliLoader
from ..rows.dtypes import objects
from ..sources.arrays import ArraySource

_ROWS, _BATCH_SIZE, _EPOCHS = 100, 8, 3
_HEIGHT, _WIDTH = 72, 88
_MEAN, _STD = np.array([120, 110, 100.0]), np.array([50, 60, 70.0])
_BUSY_SIDE = 4096
RESIZE_BOUND, RESIZE_BORDER_BOUND = 1.01, 64  # in levels of 255
JPEG_MEAN_BOUND, JPEG_BOUND = 2, 32


class Setting(NamedTuple):
    backend: str
    device: str
    busy: bool = False  # the consumer's stream is still at work when it drops each batch

    def __str__(self) -> str:
        stream = ", busy consumer stream" if self.busy else ""
        return f"{self.backend} backend on {self.device}{stream}"

    def why_not(self, check: str) -> str | None:
        if check.startswith("Dali") and self.backend != "dali":
            return "it needs the DALI backend"
        if check.startswith("DecodeImage") and importlib.util.find_spec("PIL") is None:
            return "it needs dali-adapt[images]"
        return None

    def run(
        self,
        *fields: Any,
        transform: Any = None,
        batch_size: int = _BATCH_SIZE,
        ordinary: bool = False,
        **options: Any,
    ) -> list[np.ndarray]:
        """The row numbers of some shuffled epochs, and then each field as it was delivered."""
        count = len(fields[0])
        columns = [*fields, np.arange(count)]
        dataset = list(zip(*columns, strict=True)) if ordinary else ArraySource(columns)
        options.update(transform=transform, device=self.device, backend=self.backend, seed=0)
        with DaliLoader(dataset, batch_size, True, **options) as loader:
            *delivered, rows = self._consumed(loader)
        every_row = np.arange(count).repeat(_EPOCHS)
        _require(np.array_equal(np.sort(rows), every_row), "rows were lost or repeated")
        return [rows, *delivered]

    def _consumed(self, loader: DaliLoader) -> list[np.ndarray]:
        device, copies = torch.device(self.device), []
        with contextlib.ExitStack() as stack:
            if self.busy:
                stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))  # type: ignore[no-untyped-call]
                ballast = torch.rand(_BUSY_SIDE, _BUSY_SIDE, device=device)
            for _ in range(_EPOCHS):
                for batch in loader:
                    placed = all(field.device == device for field in batch)
                    _require(placed, f"a batch is not on {device}")
                    if self.busy:
                        ballast.mm(ballast)
                    copies.append([field.clone() for field in batch])
            return [
                np.concatenate([copy.cpu().numpy() for copy in field])
                for field in zip(*copies, strict=True)
            ]


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _agree(got: np.ndarray, expected: np.ndarray, bound: float = 0) -> None:
    _require(got.shape == expected.shape, f"the shape is {got.shape}, not {expected.shape}")
    error = np.abs(got.astype(np.float64) - expected).max(initial=0)
    _require(error <= bound, f"values are off by up to {error:.3g}, and may be by {bound}")


def _noise(*shape: int, count: int = _ROWS) -> np.ndarray:
    return np.random.default_rng(0).integers(1, 256, (count, *shape), np.uint8)


def _images() -> np.ndarray:
    return _noise(3, _HEIGHT, _WIDTH)


def _grids() -> np.ndarray:
    """Each pixel holds its own place, counted from 1."""
    return np.stack([np.indices((_HEIGHT, _WIDTH), np.int32) + 1] * _ROWS)


def _normalized(images: np.ndarray) -> np.ndarray:
    return np.asarray((images - _MEAN[:, None, None]) / _STD[:, None, None])


def _resized(images: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    def weights(old: int, new: int) -> np.ndarray:
        centres = (np.arange(new) + 0.5) * old / new
        distances = np.abs(centres[:, None] - np.arange(old) - 0.5) / max(1, old / new)
        triangle = np.maximum(0, 1 - distances)
        return np.asarray(triangle / triangle.sum(axis=1, keepdims=True))

    down, across = map(weights, images.shape[-2:], size)
    return np.asarray(down @ images @ across.T)


def _agree_resized(got: np.ndarray, expected: np.ndarray) -> None:
    _agree(got, expected, RESIZE_BORDER_BOUND)
    _agree(got[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1], RESIZE_BOUND)


def _like(
    make: Callable[[], np.ndarray],
    steps: Any,
    reference: Callable[[np.ndarray], np.ndarray] = np.asarray,
    bound: float = 0,
    **options: Any,
) -> Callable[[Setting], None]:
    def check(setting: Setting) -> None:
        values = make()
        rows, got = setting.run(values, transform=steps, **options)
        _agree(got, reference(values)[rows], bound)

    return check


def _every_type(setting: Setting) -> None:
    types = ("?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", ">f4")
    for width in (3, 4096):
        fields = [(_noise(width) % 3).astype(dtype) for dtype in types]
        rows, *delivered = setting.run(*fields)
        for got, stored in zip(delivered, fields, strict=True):
            _require(got.dtype.name == stored.dtype.name, f"{stored.dtype} came as {got.dtype}")
            _agree(got, stored[rows])


def _text(setting: Setting) -> None:
    texts = [chr(0x3B1 + row % 20) * (row % 7) for row in range(_ROWS)]
    codes = np.array([[*map(ord, text), *[0] * (6 - len(text))] for text in texts])
    for cache in (None, "device"):
        rows, got = setting.run(objects(texts), transform=[T.CodePoints(), T.Pad(6)], cache=cache)
        _agree(got, codes[rows])


def _moves(*steps: Any, normalize: bool = False, **options: Any) -> Callable[[Setting], None]:
    def check(setting: Setting) -> None:
        images = _images()
        transform = {(0, 1): list(steps), 0: [T.Normalize(_MEAN, _STD)] if normalize else []}
        rows, got, grids = setting.run(images, _grids(), transform=transform, **options)
        _require(len(np.unique(grids, axis=0)) > 1, "all samples got the same draw")
        framed = np.pad(images, [(0, 0), (0, 0), (1, 0), (1, 0)])  # place 0 is padding
        expected = framed[rows[:, None, None], :, grids[:, 0], grids[:, 1]].transpose(0, 3, 1, 2)
        if normalize:
            _agree(got, _normalized(expected), 1e-5)
        else:
            _agree(got, expected)
        for axis in (1, 2):
            places = grids[:, axis - 1]
            apart = np.abs(np.diff(np.where(places, places, np.nan), axis=axis))
            _require(np.nanmin(apart) == np.nanmax(apart) == 1, "a crop is not in one piece")

    return check


def _random_regions(setting: Setting, stored: Any, pixels: np.ndarray, first: list[Any]) -> None:
    size = (_HEIGHT + 8, _WIDTH + 8)  # enlarged, so that the grid keeps all places
    step = T.RandomResizedCrop(size, masks=1)
    rows, got, grids = setting.run(stored, _grids(), transform={0: first, (0, 1): step})
    starts, stops = grids.min(axis=(2, 3)) - 1, grids.max(axis=(2, 3))
    _require(len(np.unique(starts, axis=0)) > _ROWS, "samples share their draws")
    regions = (
        pixels[row, :, top:bottom, left:right]
        for row, (top, left), (bottom, right) in zip(rows, starts, stops, strict=True)
    )
    _agree_resized(got, np.stack([_resized(region, size) for region in regions]))


def _resize(setting: Setting) -> None:
    for size in ((30, 41), (100, 90)):
        rows, got = setting.run(_images(), transform=T.Resize(size))
        _agree_resized(got, _resized(_images(), size)[rows])


def _files(images: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """With what Pillow decodes them to."""
    from PIL import Image

    buffers = [io.BytesIO() for _ in images]
    for image, buffer in zip(images, buffers, strict=True):
        Image.fromarray(image.transpose(1, 2, 0)).save(buffer, kind)
    decoded = np.stack([np.asarray(Image.open(buffer)) for buffer in buffers])
    return objects([buffer.getvalue() for buffer in buffers]), decoded.transpose(0, 3, 1, 2)


def _png(setting: Setting) -> None:
    files, _ = _files(_images(), "PNG")
    rows, got = setting.run(files, transform=T.DecodeImage())
    _agree(got, _images()[rows])
    _random_regions(setting, files, _images(), [T.DecodeImage()])


def _jpeg(setting: Setting) -> None:
    files, decoded = _files(_resized(_noise(3, 4, 5), (_HEIGHT, _WIDTH)).astype(np.uint8), "JPEG")
    cropped = [T.CenterCrop((30, 42)), T.Normalize(0, 1)], decoded[..., 21:51, 23:65]
    for steps, expected in (([], decoded), cropped):
        rows, got = setting.run(files, transform=[T.DecodeImage(), *steps])
        _agree(got, expected[rows], JPEG_BOUND)
        error = np.abs(got.astype(np.float64) - expected[rows]).mean()
        _require(error <= JPEG_MEAN_BOUND, f"values are off by {error:.3g} on average")


def _own_graph(setting: Setting) -> None:
    graph = T.Dali(lambda node: node[:, 2:9] * 2.0)
    for first in ([], [T.Cast(torch.int16)]):  # fed from the host, and from the device
        rows, got = setting.run(_images(), transform=[*first, graph])
        _agree(got, _images()[rows, :, 2:9] * 2.0)


def _random_graph(setting: Setting) -> None:
    from ..backends.dali.probes import add_a_random_fraction

    values, graph = _noise(3, 4), T.Dali(add_a_random_fraction)
    rows, got = setting.run(values, transform=graph)
    draws = (got - values[rows])[:, :1, :1]
    _agree(got, values[rows] + draws, 1e-4)
    _require(draws.min() >= 0 and draws.max() <= 1, "draws are outside their range")
    _require(len(np.unique(draws.round(4))) > 2 * _ROWS, "batches or epochs share their draws")
    again = setting.run(values, transform=graph)[1]
    _require(np.array_equal(got, again), "the same seed gave other draws")


_NORMALIZE = T.Normalize(_MEAN, _STD)
_CROP, _FLIP = T.RandomCrop((60, 50)), T.RandomHorizontalFlip()

CHECKS: dict[str, Callable[[Setting], None]] = {
    "upload and shuffle, of every type": _every_type,
    "rows with no values": _like(lambda: _noise(0), T.Normalize(1, 2)),
    "a batch of 70,000 rows": _like(
        lambda: _noise(1, 5, 5, count=70_000),
        [T.Normalize(1, 2), T.Permute(0, 2, 1)],
        lambda x: (x.swapaxes(2, 3) - 1.0) / 2,
        1e-4,
        batch_size=70_000,
    ),
    "an ordinary Dataset": _like(_images, _NORMALIZE, _normalized, 1e-5, ordinary=True),
    "an ordinary Dataset in workers": _like(
        _images, _NORMALIZE, _normalized, 1e-5, ordinary=True, num_workers=2
    ),
    'cache="device"': _moves(_CROP, _FLIP, normalize=True, cache="device"),
    "a callable": _like(_images, [_NORMALIZE, torch.neg], lambda x: -_normalized(x), 1e-5),
    "Normalize": _like(_images, _NORMALIZE, _normalized, 1e-5),
    "Normalize, of 64-bit values": _like(
        lambda: _noise(600) + np.int64(2**40), T.Normalize(2**40, 64), lambda x: (x - 2**40) / 64
    ),
    "Cast": _like(_images, [T.Cast(torch.bfloat16), T.Cast(torch.float32)]),
    "Permute": _like(_images, T.Permute(1, 2, 0), lambda x: x.transpose(0, 2, 3, 1)),
    "Labels, OneHot": _like(
        lambda: _noise() % 3 * 7,
        [T.Labels([14, 0, 7]), T.OneHot(3)],
        lambda x: x[:, None] == [14, 0, 7],
    ),
    "CodePoints, Pad": _text,
    "PerSample": _like(
        _images,
        [T.PerSample(np.invert), T.Normalize(_MEAN, _STD)],
        lambda x: _normalized(255 - x),
        1e-5,
    ),
    "CenterCrop": _like(_images, T.CenterCrop((30, 42)), lambda x: x[..., 21:51, 23:65]),
    "RandomCrop": _moves(T.RandomCrop((70, 90), padding=5)),
    "RandomHorizontalFlip": _moves(_FLIP),
    "RandomVerticalFlip": _moves(T.RandomVerticalFlip()),
    "a crop, a flip and Normalize together": _moves(_CROP, _FLIP, normalize=True),
    "Resize": _resize,
    "RandomResizedCrop": lambda setting: _random_regions(setting, _images(), _images(), []),
    "DecodeImage, of PNG": _png,
    "DecodeImage, of JPEG": _jpeg,
    "Dali": _own_graph,
    "Dali, with a random operator": _random_graph,
}
