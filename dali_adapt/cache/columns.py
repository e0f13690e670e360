"""One field's rows in a cache. They are added piece by piece, and numbered as they came."""

from __future__ import annotations

import io
import math
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ..errors import DataError
from ..rows.dtypes import as_array, as_tensor, numpy_type, objects, torch_type
from ..rows.ragged import Packed
from ..rows.ranges import Picked, edges_of
from ..runtime.buffers import Allocate
from ..sources.column import object_bytes
from ..storage.readahead import storage_is_cold, will_need
from .media import Host, Place, Tape

_ZERO = partial(np.zeros, ())


class Shelf(ABC):
    exact = False  # whether every row takes as much as any other

    def __init__(self, place: Place, label: str) -> None:
        self.place = place
        self._label = label

    @abstractmethod
    def size_of(self, piece: Any) -> int: ...

    @abstractmethod
    def add(self, piece: Any, expected_bytes: int) -> None:
        """``expected_bytes`` is a guess at the size of all pieces."""

    @abstractmethod
    def close(self) -> None:
        """There are no more pieces."""

    @abstractmethod
    def pick(self, numbers: np.ndarray, allocate: Allocate) -> Picked | Packed:
        """From a shelf on the host or a disk. ``numbers`` has more than one axis for clips."""

    def _changing_rows(self, first: Any, other: Any) -> DataError:
        return DataError(
            f"The rows of {self._label} cannot be cached: some are {first} and others {other}. "
            "Give them one type, and one shape after their first axis; or leave cache out."
        )


class DenseShelf(Shelf):
    exact = True
    values: Any  # an array, or a tensor on the device

    def __init__(self, place: Place, label: str) -> None:
        super().__init__(place, label)
        self._tape: Tape | None = None
        self._count = 0

    def size_of(self, piece: np.ndarray) -> int:
        return piece.nbytes

    def add(self, piece: np.ndarray, expected_bytes: int) -> None:
        if self._tape is None:
            self._tape = self.place.tape(expected_bytes)
            self.dtype, self.row_shape = piece.dtype, piece.shape[1:]
        if (piece.dtype, piece.shape[1:]) != (self.dtype, self.row_shape):
            raise self._changing_rows(
                f"{self.dtype} {self.row_shape}", f"{piece.dtype} {piece.shape[1:]}"
            )
        self._tape.append(np.ascontiguousarray(piece).reshape(-1).view(np.uint8))
        self._count += len(piece)

    def close(self) -> None:
        assert self._tape is not None
        stored = self._tape.finished()
        on_host = isinstance(stored, np.ndarray)
        typed = stored.view(self.dtype if on_host else torch_type(self.dtype))
        self.values = typed.reshape(self._count, *self.row_shape)

    def keep_as(self, dtype: np.dtype[Any]) -> None:
        self.values, self._tape = self.values.astype(dtype), None

    def pick(self, numbers: np.ndarray, allocate: Allocate) -> Picked:
        self.will_need(numbers, 1)
        return _picked(self.values, numbers, allocate)

    def will_need(self, starts: np.ndarray, counts: np.ndarray | int) -> None:
        if self._tape and self._tape.descriptor is not None and starts.size and storage_is_cold():
            row_bytes = math.prod(self.row_shape) * self.dtype.itemsize
            first, last = np.sort(np.stack([starts, starts + counts]).reshape(2, -1) * row_bytes)
            will_need(self._tape.descriptor, first, last)


class PackedShelf(Shelf):
    """Its values end in ``filler``, as much as the longest row."""

    def __init__(
        self, place: Place, label: str, filler: Callable[[np.dtype[Any]], np.ndarray] = _ZERO
    ) -> None:
        super().__init__(place, label)
        self.flat = DenseShelf(place, label)
        self._filler = filler
        self._lengths: list[np.ndarray] = []

    def size_of(self, piece: Packed) -> int:
        return piece.values.nbytes + 2 * piece.lengths.nbytes

    def add(self, piece: Packed, expected_bytes: int) -> None:
        if len(piece.values):  # an empty row does not tell the shape of the others
            self.flat.add(piece.values, expected_bytes * 5 // 4)
        if len(piece.values) or not self._lengths:
            self._like = piece.values[:0].copy()
        self._lengths.append(piece.lengths)

    def close(self) -> None:
        self.lengths = np.concatenate(self._lengths)
        self.starts = edges_of(self.lengths.ravel())[:-1].reshape(self.lengths.shape)
        self._lengths.clear()
        spare = (int(self.lengths.max(initial=0)) + 1, *self._like.shape[1:])
        self.flat.add(np.broadcast_to(self._filler(self._like.dtype), spare), 0)
        self.flat.close()
        values = self.flat.values
        if isinstance(self.place, Host) and values.dtype.kind in "iu" and values.size:
            # Most of the work of padding is moving bytes, and most text needs one a character.
            narrow = np.result_type(*map(np.min_scalar_type, (values.min(), values.max())))
            if narrow.itemsize < values.itemsize:
                self.flat.keep_as(narrow)

    def pick(self, numbers: np.ndarray, allocate: Allocate) -> Packed:
        packed = Packed(
            self.flat.values, self.starts[numbers], self.lengths[numbers], self.flat.dtype
        )
        self.flat.will_need(packed.starts, packed.lengths)
        return packed


class ObjectShelf(Shelf):
    """Texts and arrays as they are, on the host."""

    def __init__(self, place: Place, label: str) -> None:
        super().__init__(place, label)
        self._pieces: list[np.ndarray] = []

    def size_of(self, piece: np.ndarray) -> int:
        return piece.nbytes + object_bytes(piece)

    def add(self, piece: np.ndarray, expected_bytes: int) -> None:
        self._pieces.append(piece)

    def close(self) -> None:
        self._values = np.concatenate(self._pieces)
        self._pieces.clear()

    def pick(self, numbers: np.ndarray, allocate: Allocate) -> Picked:
        return _picked(self._values, numbers, allocate)


class PickledShelf(PackedShelf):
    """Any objects. Each reader gets a copy of its own. Pieces come from ``pickled``."""

    def pick(self, numbers: np.ndarray, allocate: Allocate) -> Picked:  # type: ignore[override]
        packed = super().pick(numbers, allocate)
        data = packed.values.data
        spans = zip(packed.starts.ravel().tolist(), packed.lengths.ravel().tolist(), strict=True)
        loaded = objects([pickle.loads(data[start : start + length]) for start, length in spans])
        return Picked(loaded.reshape(packed.starts.shape))


def pickled(items: np.ndarray) -> Packed:
    buffer, ends = io.BytesIO(), [0]
    for item in items.flat:
        _RowPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(item)
        ends.append(buffer.tell())
    lengths = np.diff(ends).reshape(items.shape)
    return Packed.end_to_end(np.frombuffer(buffer.getvalue(), np.uint8), lengths)


class _RowPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch would store all of the tensor that a sample is a view of."""
        plain = type(value) is torch.Tensor and value.layout == torch.strided
        if plain and value.device.type == "cpu" and numpy_type(value.dtype) is not None:
            return as_tensor, (as_array(value).copy(),)
        return NotImplemented


def _picked(values: np.ndarray, numbers: np.ndarray, allocate: Allocate) -> Picked:
    picked = Picked(values, numbers.ravel(), borrowed=True)
    if numbers.ndim == 1:
        return picked
    return Picked(picked.gather(allocate).reshape(*numbers.shape, *picked.row_shape))
