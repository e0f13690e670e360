"""Variable-length rows in one array, so that no work is done row by row."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .errors import DataError
from .rows import consecutive, edges_of


@dataclass(frozen=True)
class Packed:
    """Row ``i`` is ``values[starts[i]:][:lengths[i]]``. With clips, ``i`` has several axes."""

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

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
        if len({row.shape[1:] for row in listed}) > 1 or any(row.ndim == 0 for row in listed):
            shapes = sorted({row.shape for row in listed})
            raise DataError(
                "Pad takes arrays of numbers that differ only along their first axis, but these "
                f"have the shapes {shapes[0]} to {shapes[-1]}. Use batch_size=1."
            )
        lengths = np.fromiter(map(len, listed), np.int64, len(listed)).reshape(rows.shape)
        return cls.end_to_end(np.concatenate([r for r in listed if len(r)] or listed), lengths)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | np.ndarray) -> Packed:
        return Packed(self.values, self.starts[rows], self.lengths[rows])

    def compacted(self) -> Packed:
        places = consecutive(self.starts.ravel(), self.lengths.ravel())
        return self.end_to_end(self.values[places], self.lengths)

    def padded(self, width: int, value: np.ndarray) -> np.ndarray:
        """A new array. ``value`` has the type of ``values``. No row exceeds ``width``."""
        values = self.values
        if self.starts.max(initial=0) + width > len(values):
            values = np.concatenate([values, np.empty((width, *values.shape[1:]), values.dtype)])
        # Each row is copied as one run, with whatever follows it.
        shape = (len(values) - width + 1, width, *values.shape[1:])
        runs = np.lib.stride_tricks.as_strided(values, shape, (values.strides[0], *values.strides))
        padded: np.ndarray = runs[self.starts]
        beyond = np.arange(width) >= self.lengths[..., None]
        np.copyto(padded, value, where=beyond.reshape(beyond.shape + (1,) * (values.ndim - 1)))
        return padded
