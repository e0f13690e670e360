"""The types of the sources' arguments, for editors and type checkers.

Two uses of `Any` are deliberate. The keys of a dict batch are the user's own, and `Mapping` is
invariant in its keys. And entries have `| Any`, since mypy infers `object` for the entries of a
variable such as `window = {"frames": range(16), "label": 0}`, and would reject it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any, Protocol, SupportsIndex

from numpy.typing import DTypeLike


class Sliceable(Protocol):
    """An array of any library, such as NumPy, torch, SciPy, h5py, Zarr or xarray."""

    @property
    def shape(self) -> Sequence[object]: ...

    @property
    def dtype(self) -> object: ...

    def __getitem__(self, rows: slice, /) -> object: ...


class BinaryFile(Protocol):
    """An open binary file."""

    def read(self, size: int, /) -> bytes: ...


class PandasFrame(Protocol):
    """A pandas DataFrame."""

    @property
    def columns(self) -> object: ...

    @property
    def iloc(self) -> object: ...


class ArrowStream(Protocol):
    """A table that exports itself to Arrow, such as a pyarrow Table or a Polars DataFrame."""

    def __arrow_c_stream__(self) -> object: ...


class Connection(Protocol):
    """A DB-API connection."""

    def cursor(self) -> object: ...


Integers = Iterable[SupportsIndex]  # a list, a range, an array or a tensor
Index = SupportsIndex | slice | Integers

Array = Sliceable | Sequence[object]
Arrays = Sliceable | Sequence[Array | Any] | Mapping[Any, Array | Any]

Window = SupportsIndex | Mapping[Any, SupportsIndex | Integers | Any]

AxisIndex = Index | EllipsisType
Regions = Mapping[Any, AxisIndex | tuple[AxisIndex, ...] | Any]

TableFile = str | os.PathLike[str] | BinaryFile
TableArgument = TableFile | Sequence[TableFile | Any] | PandasFrame | ArrowStream
TableColumn = str | SupportsIndex
TableField = TableColumn | Iterable[TableColumn]
TableFields = TableColumn | Iterable[TableField | Any] | Mapping[Any, TableField | Any]
ColumnTypes = Mapping[Any, DTypeLike | Any]
