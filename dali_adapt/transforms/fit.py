"""The mean and standard deviation of a field, in one pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from ..errors import DataError
from ..rows.dtypes import BFLOAT16, OBJECT, as_tensor, holds_arrays
from ..sources.readers.base import Reader
from ..sources.scan import scan_rows

_VALUES_AT_ONCE = 1 << 18


def field_moments(
    reader: Reader, index: int, kept_axis: Callable[[tuple[int, ...]], int | None]
) -> tuple[np.ndarray, np.ndarray]:
    """Over all but the axis that ``kept_axis`` picks for a sample's shape; with None, scalars."""
    label = reader.labels[index]
    moments: _Moments | None = None
    axis = None
    for rows, values in _number_batches(reader, index):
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


def _number_batches(reader: Reader, index: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for rows, (read,) in scan_rows(reader, [index]):
        values = read.gather()
        if holds_arrays(values):
            for place, row in np.ndenumerate(values):
                yield rows[place[0], None], row[None]
            continue
        if values.dtype == BFLOAT16:
            values = as_tensor(values).float().numpy()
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
