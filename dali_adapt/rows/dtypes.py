"""How stored values become the tensors and lists of a batch."""

from __future__ import annotations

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
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class RowType(NamedTuple):
    """What one row of a field is. Text, bytes and variable-length rows are objects."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    ragged: bool = False

    def __str__(self) -> str:
        kind = "variable-length rows" if self.ragged else "text" if self.is_text else self.dtype
        return str(kind) if self.ragged and not self.shape else f"{kind} of shape {self.shape}"

    @property
    def is_text(self) -> bool:
        return self.dtype == OBJECT and not self.ragged


def torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    return _TORCH_TYPES[dtype]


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


def delivered_type(stored: np.dtype[Any], label: str) -> np.dtype[Any]:
    """The type in which values stored as ``stored`` travel to a batch."""
    if stored.kind in "OSUT" or (stored.kind == "V" and not stored.names):
        return OBJECT
    if stored.kind in "Mm":
        return np.dtype(np.int64)
    if stored == BFLOAT16:
        return BFLOAT16
    if stored.kind in "biufc":
        # By name, which drops byte order, h5py's enum metadata and aliases such as longlong.
        plain = np.dtype(stored.name)
        if plain in _TORCH_TYPES:
            return plain
    raise DataError(
        f"{label} has the type {stored}, for which torch has no tensor. "
        "Leave the field out, or read it with a Source of your own that converts it."
    )


def convert(stored: np.ndarray, out: np.ndarray, label: str, rows: np.ndarray) -> None:
    """Write stored values to ``out``, which has their delivered type. ``rows`` are for messages."""
    if stored.dtype.kind in "Mm":
        missing = np.isnat(stored).reshape(len(stored), -1).any(axis=1) if stored.size else []
        if np.any(missing):
            raise DataError(
                f"{label} has no time (NaT) in row {rows[np.argmax(missing)]}, and int64 cannot "
                "say so. Fill it in, or leave the row out with a Subset."
            )
        out[...] = stored.astype(f"{stored.dtype.kind}8[us]").view(np.int64)
    elif out.dtype != OBJECT or stored.dtype.kind != "S":
        out[...] = stored
    else:
        out[...] = decode_texts(stored)


def decode_texts(stored: np.ndarray) -> np.ndarray:
    texts = stored.ravel().tolist()
    try:
        decoded = list(map(bytes.decode, texts))
    except UnicodeDecodeError:
        decoded = [decode_leniently(text) for text in texts]
    return objects(decoded).reshape(stored.shape)


def decode_leniently(text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text.decode("latin-1")


def stored_bytes(value: str | bytes) -> bytes:
    """A binary file that is stored as a string is no UTF-8, so it has arrived as Latin-1."""
    try:
        return value.encode("latin-1") if isinstance(value, str) else value
    except UnicodeEncodeError:
        return str(value).encode(errors="surrogatepass")


def objects(items: Sequence[Any]) -> np.ndarray:
    """One element per item, even where the items are arrays of one length."""
    return np.fromiter(items, object, len(items))


def array_from_list(items: Sequence[Any], label: str) -> np.ndarray:
    """A list of numbers, texts or arrays as one array; arrays of differing length stay objects."""
    if all(item is None or isinstance(item, (str, bytes)) for item in items):
        return objects(items)
    if all(isinstance(item, (int, float, np.number, np.bool_)) for item in items):
        arrays = [np.array(items)]
        if arrays[0].dtype != OBJECT:
            return arrays[0]
    arrays = [as_array(i, label) if isinstance(i, torch.Tensor) else np.asarray(i) for i in items]
    for item, array in zip(items, arrays, strict=True):
        if array.dtype.kind not in "biufc" and array.dtype != BFLOAT16:
            raise DataError(
                f"{label} holds {item!r:.80}, but a field must be all numbers, all arrays of "
                "numbers, or all text. Use NaN for a missing number."
            )
    if len({array.shape for array in arrays}) == 1:
        return np.stack(arrays)
    dtype = np.result_type(*{array.dtype for array in arrays if array.size} or {arrays[0].dtype})
    return objects([array.astype(dtype, copy=False) for array in arrays])


def holds_arrays(values: np.ndarray) -> bool:
    return values.dtype == OBJECT and values.size > 0 and isinstance(values.flat[0], np.ndarray)


def stack_ragged(values: np.ndarray, label: str) -> np.ndarray:
    """Variable-length rows that happen to agree in length, as one new array."""
    rows = values.ravel().tolist()
    shapes = {row.shape for row in rows}
    if len(shapes) > 1:
        raise unequal_rows_error(label, min(shapes), max(shapes))
    return np.stack(rows).reshape(*values.shape, *rows[0].shape)


def unequal_rows_error(label: str, one: tuple[int, ...], other: tuple[int, ...]) -> DataError:
    return DataError(
        f"{label} has rows of different shapes in one batch, such as {one} and {other}. "
        "Give the field a T.Pad() transform, or use batch_size=1."
    )


def as_batch(values: np.ndarray, label: str) -> Any:
    """An array that nothing else refers to, as a field of a batch."""
    if holds_arrays(values):
        values = stack_ragged(values, label)
    return values.tolist() if values.dtype == OBJECT else as_tensor(values)
