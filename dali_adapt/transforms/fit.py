"""The mean and standard deviation of a field, in one pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from ..errors import DataError, SampleError
from ..rows.conversion import stored_bytes
from ..rows.dtypes import OBJECT, holds_arrays
from ..runtime.machine import usable_cores
from ..runtime.threads import in_threads
from ..sources.readers.base import Reader
from ..sources.scan import scan_rows
from .base import as_numbers
from .decode import DecodeImage, is_image_file

_VALUES_AT_ONCE = 1 << 18
_HEADER_BYTES = 16
_MOST_DECODERS = 4  # more would wait for the thread that sums


def field_moments(
    reader: Reader,
    index: int,
    kept_axis: Callable[[tuple[int, ...]], int | None],
    decode: DecodeImage | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Over all but the axis that ``kept_axis`` picks for a sample's shape; with None, scalars."""
    label = reader.labels[index]
    moments: _Moments | None = None
    axis = None
    for rows, values in _number_batches(reader, index, decode):
        axis = kept_axis(values.shape[1:])
        width = 1 if axis is None else values.shape[axis + 1]
        moments = moments or _Moments(width)
        if width != len(moments.mean):
            raise DataError(
                f"Rows of {label} differ in length along axis {axis}. "
                "Pass axis=None or another axis."
            )
        if values.size == 0:
            continue
        infinite = np.isinf(values).reshape(len(values), -1).any(axis=1)
        if infinite.any():
            raise DataError(
                f"Row {rows[infinite.argmax()]} of {label} holds an infinite value, so the field "
                "has no mean. Fit on a Subset without such rows."
            )
        by_feature = values if axis is None else np.moveaxis(values, axis + 1, -1)
        moments.add(by_feature.reshape(-1, width).T.astype(np.float64, order="C"))
    if moments is None:
        raise DataError(f"Normalize.fit needs data, but {label} has no rows.")
    mean, std = moments.result()
    return (mean.reshape(()), std.reshape(())) if axis is None else (mean, std)


def decoder_for(reader: Reader, index: int) -> DecodeImage | None:
    """None unless the field's first row is a JPEG or PNG file."""
    if not reader.length:
        return None
    first = reader.read(np.zeros(1, np.int64), [index])[0].gather()
    first = first.flat[0] if first.dtype.hasobject and first.size else first[0]
    if isinstance(first, np.ndarray) and first.ndim == 1 and first.itemsize == 1:
        first = first[:_HEADER_BYTES].tobytes()
    is_file = isinstance(first, (str, bytes)) and is_image_file(stored_bytes(first[:_HEADER_BYTES]))
    return DecodeImage() if is_file else None


def _images(
    rows: np.ndarray, values: np.ndarray, decode: DecodeImage, label: str
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """One at a time. A row may be a clip of several files."""
    frames = values.shape[1:] if values.dtype.hasobject else values.shape[1:-1]
    files, per_row = values.reshape(-1, *values.shape[1 + len(frames) :]), math.prod(frames)

    def decoded(place: int) -> tuple[np.ndarray, np.ndarray]:
        row = rows[place // per_row, None]
        try:
            (image,) = decode._opened([files[place]]).decoded()
        except SampleError as error:
            raise DataError(f"Row {row[0]} of {label} cannot be measured: {error}") from None
        return row, image.numpy()[None]

    return in_threads(decoded, range(len(files)), min(usable_cores(), _MOST_DECODERS))


def _number_batches(
    reader: Reader, index: int, decode: DecodeImage | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for rows, (read,) in scan_rows(reader, [index]):
        values = read.gather()
        if decode is not None:
            yield from _images(rows, values, decode, reader.labels[index])
            continue
        if holds_arrays(values):
            for place, row in np.ndenumerate(values):
                yield rows[place[0], None], row[None]
            continue
        values = as_numbers(values)
        if values.dtype.kind not in "biuf":
            held = "text" if values.dtype == OBJECT else values.dtype
            raise DataError(
                f"Normalize.fit takes real numbers, but {reader.labels[index]} is {held}."
            )
        step = max(1, _VALUES_AT_ONCE // max(1, values[0].size))
        for start in range(0, len(values), step):
            yield rows[start : start + step], values[start : start + step]


class _Moments:
    """Merges batches by Chan's formula, which stays accurate where the mean dwarfs the spread."""

    def __init__(self, width: int) -> None:
        self.count, self.mean, self.squares = np.zeros((3, width))
        self.lowest, self.highest = np.full((2, width), np.nan)

    def add(self, features: np.ndarray) -> None:
        """``features`` has a line for each feature, and is overwritten."""
        self.lowest = np.fmin(self.lowest, np.fmin.reduce(features, axis=1))
        self.highest = np.fmax(self.highest, np.fmax.reduce(features, axis=1))
        missing = np.isnan(features)
        count = features.shape[1] - np.count_nonzero(missing, axis=1)
        features[missing] = 0
        mean = features.sum(axis=1) / np.maximum(count, 1)
        features -= mean[:, None]
        features[missing] = 0
        share = count / np.maximum(self.count + count, 1)
        shift = mean - self.mean
        self.squares += np.einsum("fn,fn->f", features, features) + shift**2 * self.count * share
        self.mean += shift * share
        self.count += count

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        std = np.sqrt(self.squares / np.maximum(self.count, 1))
        # By the extremes, since rounding leaves a constant feature with a tiny std.
        varies = (self.lowest < self.highest) & (std > 0)
        return np.where(varies, self.mean, np.nan_to_num(self.lowest)), np.where(varies, std, 1.0)
