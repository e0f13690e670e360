"""Variable-length rows in one array, so that no work is done row by row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import DataError
from .ranges import consecutive, edges_of


@dataclass(frozen=True)
class Packed:
    """Row ``i`` is ``values[starts[i]:][:lengths[i]]``. With clips, ``i`` has several axes."""

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    stands_for: np.dtype[Any] | None = None  # where the values are kept in a narrower type

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype if self.stands_for is None else self.stands_for

    @classmethod
    def end_to_end(cls, values: np.ndarray, lengths: np.ndarray) -> Packed:
        return cls(values, edges_of(lengths.ravel())[:-1].reshape(lengths.shape), lengths)

    @classmethod
    def of(cls, rows: np.ndarray) -> Packed:
        """From arrays as objects, or from one array whose rows are all of one length."""
        if not rows.dtype.hasobject:
            flat = rows.reshape(len(rows) * rows.shape[1], *rows.shape[2:])
            return cls.end_to_end(flat, np.full(len(rows), rows.shape[1]))
        listed = rows.ravel().tolist()
        filled = [row for row in listed if row.shape[:1] != (0,)] or listed[:1]
        if len({row.shape[1:] for row in filled}) > 1 or any(row.ndim == 0 for row in filled):
            shapes = sorted({row.shape for row in filled})
            raise DataError(
                "Pad takes arrays of numbers that differ only along their first axis, but these "
                f"have the shapes {shapes[0]} to {shapes[-1]}. Use batch_size=1, and no cache."
            )
        lengths = np.fromiter(map(len, listed), np.int64, len(listed)).reshape(rows.shape)
        return cls.end_to_end(np.concatenate(filled), lengths)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | np.ndarray) -> Packed:
        return Packed(self.values, self.starts[rows], self.lengths[rows], self.stands_for)

    def compacted(self) -> Packed:
        places = consecutive(self.starts.ravel(), self.lengths.ravel())
        return self.end_to_end(self.values[places].astype(self.dtype, copy=False), self.lengths)

    def padded(self, width: int, value: np.ndarray) -> np.ndarray:
        """A new array in the type of ``values``. No row may exceed ``width``."""
        values = self.values
        if self.starts.max(initial=0) + width > len(values):
            values = np.concatenate([values, np.empty((width, *values.shape[1:]), values.dtype)])
        padded = _runs(values, self.starts, width)  # each row, with whatever follows it
        within = _runs(np.arange(2 * width) < width, width - self.lengths, width)
        within = within.reshape(within.shape + (1,) * (values.ndim - 1))
        if values.dtype.kind in "iu" and not value:
            padded *= within.view(np.uint8) if values.dtype.kind == "u" else within
        else:
            np.copyto(padded, value, where=~within, casting="unsafe")
        return padded


def _runs(values: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """``values[start : start + length]`` for each start, with one copy each."""
    shape, step = (*starts.shape, length, *values.shape[1:]), values[:1].nbytes
    if not length * step:
        return np.empty(shape, values.dtype)
    run, flat = np.dtype((np.void, length * step)), np.ascontiguousarray(values).view(np.uint8)
    every_run = np.ndarray(len(values) - length + 1, run, flat, strides=(step,))
    return np.asarray(every_run[starts.ravel()].view(values.dtype).reshape(shape))
