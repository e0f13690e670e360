"""Datasets that are stored just like an earlier one, as those of many groups or files mostly are.

Choosing how to read a dataset takes several times as long as telling that it is like another.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import h5py

from .dataset import DatasetInfo, StoredRows
from .file import HDF5File
from .mapped import MappedRows

WithPacking = Callable[[Any, DatasetInfo], DatasetInfo]  # adds what a dataset's attributes say


class MappedModel:
    """A contiguous dataset of numbers that was found fit to be mapped."""

    def __init__(self, field: str, dataset: h5py.Dataset, part: StoredRows) -> None:
        self._field = field.encode()
        self._type = dataset.id.get_type().copy()  # a named type would keep its file open
        self._part = part

    @classmethod
    def of(cls, field: str, dataset: h5py.Dataset, part: StoredRows) -> MappedModel | None:
        mapped = type(part) is MappedRows and part.layout == "contiguous" and not part.info.axis
        return cls(field, dataset, part) if mapped and dataset.dtype.kind in "biufc" else None

    def like_it(
        self, group: h5py.Group, file: HDF5File, with_packing: WithPacking
    ) -> StoredRows | None:
        """The same field of another group, or None where anything at all needs a closer look."""
        if file.written_here or file.swmr or not file.plain:
            return None
        try:
            return self._checked(h5py.h5o.open(group.id, self._field), file, with_packing)
        except (OSError, KeyError, RuntimeError, ValueError):
            return None

    def _checked(self, found: Any, file: HDF5File, with_packing: WithPacking) -> StoredRows | None:
        model = self._part.info
        if not isinstance(found, h5py.h5d.DatasetID) or found.fileno != file.handle().id.fileno:
            return None
        # Only a contiguous dataset within the file has an offset.
        offset, shape = found.get_offset(), found.shape
        if offset is None or shape is None or len(shape) != len(model.shape):
            return None
        size = math.prod(shape) * model.dtype.itemsize
        if not size or found.get_storage_size() != size or not found.get_type().equal(self._type):
            return None
        info = DatasetInfo(file, h5py.h5i.get_name(found).decode(), model.dtype, shape, model.axis)
        if not file.bytes.holds(offset + size):
            return None
        file.bytes.map(info.label)
        part = MappedRows.contiguous(with_packing(found, info), offset)
        part.layout = self._part.layout
        return part
