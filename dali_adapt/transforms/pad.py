"""Variable-length rows as one tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..errors import DataError, whole_number
from ..values import as_array, as_tensor


class Pad:
    """Pad each row along its first axis, to ``length`` or else to the longest in its batch.

    With ``return_lengths`` the field becomes ``(padded, lengths)``. The lengths are int64 and on
    the CPU, where ``pack_padded_sequence`` wants them. A longer row is an error, never cut.
    """

    def __init__(
        self, length: int | None = None, *, value: float = 0, return_lengths: bool = False
    ) -> None:
        if not isinstance(value, (int, float, np.integer, np.floating)):
            raise TypeError(f"Pad's value must be a number, not {value!r}")
        self.length = None if length is None else whole_number("length", length, least=0)
        self.value: float = value
        self.return_lengths = bool(return_lengths)

    def __repr__(self) -> str:
        return f"Pad({self.length}, value={self.value}, return_lengths={self.return_lengths})"

    def __call__(self, rows: torch.Tensor | Sequence[Any]) -> Any:
        """Pad a list of tensors or arrays, or a tensor whose rows are all of one length."""
        if isinstance(rows, torch.Tensor):
            if rows.ndim < 2:
                raise ValueError(f"{self!r} takes rows that have a length, not single numbers.")
            lengths = np.full(len(rows), rows.shape[1])
            self._check_value(as_array(rows[:0]).dtype)
            shape = (len(rows), self._padded_length(lengths), *rows.shape[2:])
            padded = rows.new_full(shape, self.value)
            padded[:, : rows.shape[1]] = rows[:, : shape[1]]
        else:
            arrays = [as_array(r) if isinstance(r, torch.Tensor) else np.asarray(r) for r in rows]
            array, lengths = self._pad(arrays)
            padded = as_tensor(array)
        return (padded, torch.from_numpy(lengths)) if self.return_lengths else padded

    def _pad(self, rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        if not rows:
            return np.zeros((0, self.length or 0), np.float32), np.zeros(0, np.int64)
        tails = {row.shape[1:] for row in rows}
        if len(tails) > 1 or any(row.ndim == 0 for row in rows):
            shapes = sorted({row.shape for row in rows})
            raise DataError(
                f"{self!r} takes arrays of numbers that differ only along their first axis, but "
                f"a batch has the shapes {shapes[0]} to {shapes[-1]}. Use batch_size=1."
            )
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        width = self._padded_length(lengths)
        values = np.concatenate([row for row in rows if len(row)] or rows)
        self._check_value(values.dtype)
        padded = np.empty((len(rows), width, *values.shape[1:]), values.dtype)
        as_tensor(padded).fill_(self.value)
        padded[np.arange(width) < lengths[:, None]] = values
        return padded, lengths

    def _padded_length(self, lengths: np.ndarray) -> int:
        longest = int(lengths.max(initial=0))
        if self.length is not None and longest > self.length:
            raise DataError(
                f"{self!r} got a row of length {longest}, at place {lengths.argmax()} of its "
                "batch. Raise length, or leave it out to pad to each batch's longest row."
            )
        return longest if self.length is None else self.length

    def _check_value(self, dtype: np.dtype[Any]) -> None:
        if dtype.kind not in "biu":
            return
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not low <= self.value <= high or self.value != int(self.value):
            raise ValueError(
                f"{self!r} pads {dtype} data, which cannot hold {self.value}. Put a Cast before it."
            )
