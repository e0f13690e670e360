"""What every way of reading one dataset has in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

import numpy as np

from ...kernels.boxes import copy_boxes
from ...runtime.meter import DECODE, touching_pages
from ...storage.base import Watched
from ..boxes import Boxes, Tiling
from .file import HDF5File
from .packing import Packing

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class DatasetInfo:
    """A dataset without its handle. An array type's axes count as the last axes of ``shape``."""

    file: HDF5File
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    axis: int | None  # with None, the whole dataset is one row
    packing: Packing | None = None  # where the user has asked for decoding

    @property
    def label(self) -> str:
        return f"dataset {self.name!r} of {self.file.path!r}"

    @property
    def length(self) -> int:
        return 1 if self.axis is None else self.shape[self.axis]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.rows_first(self.shape, 1)[1:]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    def member_label(self, member: Sequence[str]) -> str:
        return f"{self.label} (member {'/'.join(member)!r})" if member else self.label

    def unpack(self, stored: np.ndarray, out: np.ndarray) -> None:
        """Also for a dataset with no packing, in a column whose other datasets have one."""
        (self.packing or Packing()).unpack(stored, out, self.label)

    def member_type(self, member: Sequence[str]) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """Its stored type, and its shape within one row."""
        dtype, shape = self.dtype, self.row_shape
        for name in member:
            dtype, shape = dtype[name].base, (*shape, *dtype[name].shape)
        return dtype, shape

    def rows_first(self, per_axis: Sequence[Item], added: Item) -> tuple[Item, ...]:
        """Something given for each stored axis, with the sample axis moved or added in front."""
        if self.axis is None:
            return (added, *per_axis)
        return (per_axis[self.axis], *per_axis[: self.axis], *per_axis[self.axis + 1 :])

    def by_row(self, stored: np.ndarray) -> np.ndarray:
        if self.axis == 0:
            return stored
        return stored[None] if self.axis is None else np.moveaxis(stored, self.axis, 0)


class Route(Enum):
    MAPPED = "mapped"
    TRANSPOSED = "mapped, transposed"
    DIRECT = "chunks, decoded directly"
    HEAP = "the heap, read directly"
    H5PY = "h5py"


class StoredRows(ABC):
    """The rows of a dataset, in the type that h5py gives them."""

    route: Route
    reason = ""  # for going through h5py
    why = ""
    layout = ""  # how they are stored
    compressed = False
    rows_per_chunk = 1
    chunk_shape: tuple[int, ...] | None = None  # rows first, where chunks are read whole
    worth_caching = takes_any_order = False
    scratch_bytes = 0

    def __init__(self, info: DatasetInfo) -> None:
        self.info = info
        self.files: tuple[Watched, ...] = (info.file,)

    @property
    def path(self) -> str:
        return self.route.value + (f" ({self.reason})" if self.reason else "")

    @property
    def tiling(self) -> Tiling | None:
        """Where chunks, once decoded, are worth keeping for other boxes."""
        if self.chunk_shape is None or not self.compressed or self.info.file.written_here:
            return None
        return Tiling(self.chunk_shape, (0,) * len(self.chunk_shape))

    def metered(self) -> AbstractContextManager[None]:
        """Around a read, so that the time counts as decoding where the rows are compressed."""
        return touching_pages(DECODE) if self.compressed else nullcontext()

    def read_boxes(self, boxes: Boxes, out: np.ndarray) -> None:
        """Write boxes, at least one, to ``out``. Subclasses read only what lies under them."""
        pieces, _ = boxes.split([1, *self.info.row_shape])
        rows, places = np.unique(pieces.starts[:, 0], return_inverse=True)
        self.read(rows, values := np.empty((len(rows), *self.info.row_shape), out.dtype))
        pieces.starts[:, 0] = places
        copy_boxes(values, *pieces, out)

    @abstractmethod
    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Write distinct, ascending rows, at least one, to ``out``."""


def describe_rows(rows: np.ndarray) -> str:
    return f"row {rows[0]}" if len(rows) == 1 else f"rows {rows[0]} to {rows[-1]}"
