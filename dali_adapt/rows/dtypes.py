"""The types of rows, in NumPy and in torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import DataError

OBJECT = np.dtype(object)
# NumPy has no bfloat16. Its bits travel in a record, which no arithmetic accepts by mistake.
BFLOAT16 = np.dtype([("bfloat16", np.int16)])

_TORCH_TYPES: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(name): getattr(torch, name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
} | {BFLOAT16: torch.bfloat16}
_NUMPY_TYPES = {theirs: ours for ours, theirs in _TORCH_TYPES.items()}
# The same for float8 and the like, which are named in a RowType but never held in an array.
_RECORDS_AND_NUMPY_TYPES = {
    one: _NUMPY_TYPES.get(one, np.dtype([(str(one), f"V{one.itemsize}")]))
    for one in vars(torch).values()
    if isinstance(one, torch.dtype)
}
_TORCH_TYPES_OF_ALL = {ours: theirs for theirs, ours in _RECORDS_AND_NUMPY_TYPES.items()}
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class RowType(NamedTuple):
    """What one row of a field is. Text, bytes and variable-length rows count as objects."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    ragged: bool = False

    @classmethod
    def of(cls, batch: torch.Tensor) -> RowType:
        return cls(_RECORDS_AND_NUMPY_TYPES[batch.dtype], tuple(batch.shape[1:]))

    def __str__(self) -> str:
        kind = "variable-length rows" if self.ragged else "text" if self.is_text else self.dtype
        return str(kind) if self.ragged and not self.shape else f"{kind} of shape {self.shape}"

    @property
    def is_text(self) -> bool:
        return self.dtype == OBJECT and not self.ragged

    @property
    def tensor_dtype(self) -> torch.dtype:
        return torch_type(self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def cast(self, dtype: torch.dtype) -> RowType:
        return self._replace(dtype=_RECORDS_AND_NUMPY_TYPES[dtype])


def torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    return _TORCH_TYPES_OF_ALL[dtype]


def has_tensor(dtype: np.dtype[Any]) -> bool:
    return dtype in _TORCH_TYPES


def numpy_type(dtype: torch.dtype) -> np.dtype[Any] | None:
    return _NUMPY_TYPES.get(dtype)


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """A tensor over the array's memory, with its own storage object and version counter."""
    if array.dtype.names:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_tensors(arrays: list[np.ndarray]) -> list[torch.Tensor]:
    """Of arrays of one type."""
    return list(map(as_tensor if arrays and arrays[0].dtype.names else torch.from_numpy, arrays))


def as_signed(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits, for moving about: torch cannot index or flip most unsigned types."""
    return tensor if tensor.requires_grad else tensor.view(_SIGNED[tensor.element_size()])


def as_array(tensor: torch.Tensor, label: str = "a tensor") -> np.ndarray:
    if tensor.layout != torch.strided or tensor.dtype not in _NUMPY_TYPES:
        raise DataError(
            f"{label} is a {tensor.layout} tensor of {tensor.dtype}, which cannot be gathered by "
            "row. Use a dense tensor of an ordinary number type."
        )
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().cpu().view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy(force=True)


def objects(items: Sequence[Any]) -> np.ndarray:
    """One element per item, even where the items are arrays of one length."""
    return np.fromiter(items, object, len(items))


def holds_arrays(values: np.ndarray) -> bool:
    return values.dtype == OBJECT and values.size > 0 and isinstance(values.flat[0], np.ndarray)
