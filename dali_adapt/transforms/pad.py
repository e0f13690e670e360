"""Variable-length rows as one tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from ..errors import SampleError, whole_number
from ..rows.dense import select_rows
from ..rows.dtypes import as_array, as_signed, as_tensor, numpy_type, objects
from ..rows.nested import moved
from ..rows.ragged import RaggedRows, shape_table
from ..rows.ranges import edges_of
from ..runtime.streams import uploaded
from .base import Transform


class Pad(Transform):
    """Join rows of differing lengths into one tensor, by padding each along its first axis.

    With an ordinary Dataset, a field that has a `Pad` needs no `collate_fn`. Transforms after
    `Pad` change only the padded tensor, and not the lengths or the mask.

    Args:
        length: The length that every row is padded to. A longer row raises `DataError`, unless
            `max_length` cuts it. None pads to the longest row of each batch.
        value: The value of the padding. The field's dtype must be able to hold it.
        return_lengths: Whether the field becomes `(padded, lengths)`. The lengths are int64 and on
            the CPU, where `pack_padded_sequence` wants them.
        max_length: Longer rows keep only their first `max_length` values. None cuts nothing.
        side: `"right"` puts the padding after a row's values, and `"left"` before them.
        return_mask: Whether the field becomes `(padded, mask)`. The mask is bool, on the device,
            and True where a row has a value, so it serves as an attention mask.

    Raises:
        TypeError: If `value` is not a number, or a length is not an integer.
        ValueError: If an argument has a wrong value, or both `return_lengths` and `return_mask`
            are set.

    Examples:
        >>> from dali_adapt import transforms as T
        >>> rows = [[1, 2, 3], [4]]
        >>> T.Pad()(rows).tolist()
        [[1, 2, 3], [4, 0, 0]]
        >>> padded, mask = T.Pad(max_length=2, side="left", return_mask=True)(rows)
        >>> padded.tolist(), mask.tolist()
        ([[1, 2], [0, 4]], [[True, True], [False, True]])
    """

    # Older pickles lack these.
    max_length: int | None = None
    side: Literal["right", "left"] = "right"
    return_mask = False

    def __init__(
        self,
        length: int | None = None,
        *,
        value: float = 0,
        return_lengths: bool = False,
        max_length: int | None = None,
        side: Literal["right", "left"] = "right",
        return_mask: bool = False,
    ) -> None:
        if not isinstance(value, (int, float, np.integer, np.floating)):
            raise TypeError(f"Pad's value must be a number, not {value!r}")
        if side not in ("right", "left"):
            raise ValueError(f'Pad\'s side must be "right" or "left", not {side!r}')
        if return_lengths and return_mask:
            raise ValueError(
                "Pad takes return_lengths or return_mask, not both. mask.sum(-1) gives the lengths."
            )
        self.length = None if length is None else whole_number("length", length, least=0)
        self.value: float = value
        self.return_lengths, self.return_mask = bool(return_lengths), bool(return_mask)
        self.side = side
        if max_length is not None:
            self.max_length = whole_number("max_length", max_length, least=1)

    def __repr__(self) -> str:
        more = "".join(
            f", {name}={getattr(self, name)!r}"
            for name in ("max_length", "side", "return_mask")
            if getattr(self, name) != getattr(Pad, name)
        )
        return f"Pad({self.length}, value={self.value}, return_lengths={self.return_lengths}{more})"

    def __call__(self, rows: torch.Tensor | Sequence[Any]) -> Any:
        """Pad a batch, without a loader.

        Args:
            rows: A list of tensors, arrays or lists, or one tensor whose first axis counts rows.

        Returns:
            The padded tensor, or a pair of that tensor and the lengths or the mask.

        Raises:
            DataError: If a row is longer than `length`.
            ValueError: If the rows' dtype cannot hold `value`.
        """
        if isinstance(rows, torch.Tensor):
            if rows.ndim < 2:
                raise ValueError(f"{self!r} takes rows that have a length, not single numbers.")
            rows = rows[:, : self.max_length]
            lengths = np.full(len(rows), rows.shape[1])
            self._filler(as_array(torch.empty(0, dtype=rows.dtype, device="cpu")).dtype)
            padded = rows.new_full((len(rows), self._width(lengths), *rows.shape[2:]), self.value)
            start = max(0, padded.shape[1] - rows.shape[1]) if self.side == "left" else 0
            padded[:, start : start + rows.shape[1]] = rows[:, : padded.shape[1]]
        elif isinstance(rows, Mapping):
            raise TypeError(
                f"{self!r} takes a list of rows, not a {type(rows).__name__} with the keys "
                f"{list(rows)!r:.80}. Have the callable before it return one of those entries."
            )
        elif len(rows) == 0:
            padded, lengths = torch.zeros(0, self.length or 0), np.zeros(0, np.int64)
        else:
            ragged = self._cut(_packed_on_a_gpu(rows) if _are_on_one_gpu(rows) else _packed(rows))
            trailing, lengths = ragged.trailing_shape(), ragged.shapes[:, 0].copy()
            width, filler = self._width(lengths), self._filler(ragged.dtype)
            padded = self._padded(ragged, width, filler, trailing)
            padded = padded if ragged.on_device else as_tensor(padded)
        if self.return_mask:
            mask = torch.from_numpy(self._mask(lengths, padded.shape[1]))
            return padded, moved(mask, padded.device)
        return (padded, torch.from_numpy(lengths)) if self.return_lengths else padded

    def _cut(self, rows: RaggedRows) -> RaggedRows:
        """Packed rows, with at most ``max_length`` positions each. No value is moved."""
        if self.max_length is None:
            return rows
        shapes, extents = rows.shapes.copy(), rows.extents
        np.minimum(shapes[..., 0], self.max_length, out=shapes[..., 0])
        if extents is not None:
            extents = extents.clone()
            extents[..., 1].clamp_(max=self.max_length)
        return rows._replace(shapes=shapes, extents=extents)

    def _padded(
        self, rows: RaggedRows, width: int, filler: np.ndarray, trailing: tuple[int, ...]
    ) -> Any:
        """As ``rows.padded``, on its own side."""
        padded = rows.padded(width, filler, trailing)
        if self.side == "right" or 0 in padded.shape:
            return padded
        # Each row is rotated by its length.
        positions, count = padded.reshape(-1, *trailing), rows.starts.size
        if rows.on_device:
            lengths = rows.extents[..., 1].reshape(count, 1)
            places = torch.arange(count * width, device=padded.device).view(count, width)
            index = places[:, :1] + (places + lengths) % width
            return select_rows(positions, index).view(padded.shape)
        numbers = np.arange(count * width).reshape(count, width)
        turned = numbers[:, :1] + (numbers + rows.shapes[..., 0].reshape(count, 1)) % width
        return positions[turned].reshape(padded.shape)

    def _mask(self, lengths: np.ndarray, width: int) -> np.ndarray:
        positions = np.arange(width)
        return (positions[::-1] if self.side == "left" else positions) < lengths[..., None]

    def _width(self, lengths: np.ndarray) -> int:
        longest = int(lengths.max(initial=0))
        if self.length is not None and longest > self.length:
            raise SampleError(
                f"{self!r} got a row of length {longest}. Raise length, or leave it out to pad to "
                "each batch's longest row, or pass max_length to cut longer rows.",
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
