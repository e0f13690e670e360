"""Variable-length rows as one tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..errors import SampleError, whole_number
from ..rows.dtypes import as_array, as_signed, as_tensor, numpy_type, objects
from ..rows.ragged import RaggedRows, shape_table
from ..rows.ranges import edges_of
from ..runtime.streams import uploaded
from .base import Transform


class Pad(Transform):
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
            self._filler(as_array(torch.empty(0, dtype=rows.dtype, device="cpu")).dtype)
            padded = rows.new_full((len(rows), self._width(lengths), *rows.shape[2:]), self.value)
            padded[:, : rows.shape[1]] = rows[:, : padded.shape[1]]
        elif len(rows) == 0:
            padded, lengths = torch.zeros(0, self.length or 0), np.zeros(0, np.int64)
        else:
            ragged = _packed_on_a_gpu(rows) if _are_on_one_gpu(rows) else _packed(rows)
            trailing, lengths = ragged.trailing_shape(), ragged.shapes[:, 0].copy()
            padded = ragged.padded(self._width(lengths), self._filler(ragged.dtype), trailing)
            padded = padded if ragged.on_device else as_tensor(padded)
        return (padded, torch.from_numpy(lengths)) if self.return_lengths else padded

    def _width(self, lengths: np.ndarray) -> int:
        longest = int(lengths.max(initial=0))
        if self.length is not None and longest > self.length:
            raise SampleError(
                f"{self!r} got a row of length {longest}. Raise length, or leave it out to pad to "
                "each batch's longest row.",
                lengths == longest,
            )
        return longest if self.length is None else self.length

    def _filler(self, dtype: np.dtype[Any]) -> np.ndarray:
        if dtype.kind in "biu":
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if not low <= self.value <= high or self.value != int(self.value):
                raise ValueError(
                    f"{self!r} pads {dtype} data, which cannot hold {self.value}. "
                    "Put a Cast before it."
                )
        filler = np.empty((), dtype)
        as_tensor(filler).fill_(self.value)
        return filler


def _packed(rows: Sequence[Any]) -> RaggedRows:
    arrays = [as_array(row) if isinstance(row, torch.Tensor) else np.asarray(row) for row in rows]
    return RaggedRows.of(objects(arrays)).packed()


def _are_on_one_gpu(rows: Sequence[Any]) -> bool:
    if not all(isinstance(row, torch.Tensor) and row.is_cuda for row in rows):
        return False
    alike = len({(row.device, row.dtype, row.layout) for row in rows}) == 1
    return alike and rows[0].layout == torch.strided and numpy_type(rows[0].dtype) is not None


def _packed_on_a_gpu(rows: Sequence[torch.Tensor]) -> RaggedRows:
    """They stay there, since a copy to the host would wait for all that the stream has to do."""
    flat = [as_signed(row.detach().resolve_conj()).reshape(-1) for row in rows]
    values = torch.cat(flat).view(rows[0].dtype)
    shapes = shape_table([tuple(row.shape) for row in rows])
    extents = np.stack([edges_of(shapes[:, 0])[:-1], shapes[:, 0]], axis=-1)
    packed = RaggedRows.end_to_end(values, shapes)
    return packed._replace(extents=uploaded(torch.from_numpy(extents), values.device))
