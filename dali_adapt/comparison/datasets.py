"""The Datasets that a baseline reads a source's rows with. Each is indexed with a list of rows."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import h5py
import numpy as np
from torch.utils.data import Dataset, Subset

from ..rows.conversion import decode_texts
from ..rows.dtypes import RowType, as_tensor, holds_arrays
from ..rows.ranges import edges_of, range_of, runs_of, storage_order
from ..sources.hdf5.byte_order import foreign_item_type
from ..sources.hdf5.opening import Segment
from ..sources.hdf5.source import HDF5Source
from ..sources.readers.base import Reader
from ..sources.wrappers import require_reader

_MOST_OPEN_FILES = 128


class Batches(Dataset[Any]):
    """Reads with the source's own code, so the baseline gets all of its speed but the threads."""

    way = "a batch at a time through the source"

    def __init__(self, dataset: Any, memory: int) -> None:
        self._dataset, self._memory = dataset, memory

    def __len__(self) -> int:
        return len(self._dataset)

    @cached_property
    def _reader(self) -> Reader:
        return require_reader(self._dataset, "compare")

    def __getitem__(self, rows: Sequence[int]) -> Any:
        values = self._read(np.asarray(rows, np.int64) % len(self))
        return self._reader.fields.arrange(list(map(_as_field, values)))

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in self.__dict__.items() if k not in ("_reader", "_opened")}

    def _read(self, rows: np.ndarray) -> list[np.ndarray]:
        reader = self._reader
        return [found.gather() for found in reader.read(rows, reader.all_fields)]


class H5pyBatches(Batches):
    """What people write without this package: datasets kept open, with a chunk cache, and one
    sorted read for each."""

    way = "a batch at a time with h5py"

    def __init__(self, dataset: Any, memory: int) -> None:
        super().__init__(dataset, memory)
        self._subsets, source = _unwrapped(dataset)
        self._names, self._segments = source._fields().entries, _segments_of(source)
        self._edges = edges_of([segment.length for segment in self._segments])

    @staticmethod
    def can_read(dataset: Any) -> bool:
        _, source = _unwrapped(dataset)
        if type(source) is not HDF5Source or source._hdf5_arguments().axis != 0:
            return False
        entries, segments = source._fields().entries, _segments_of(source)
        names = [entry for entry in entries if isinstance(entry, str)]  # the others are stacks
        arguments, files = source._hdf5_arguments(), {one.path for one in segments}
        if arguments.constants or arguments.decode or arguments.regions:
            return False
        if len(files) > _MOST_OPEN_FILES or len(names) < len(entries):
            return False
        try:
            with h5py.File(segments[0].path, "r") as file:
                stored = (file[posixpath.join(segments[0].group, name)] for name in names)
                return all(map(_is_plain, stored, source._reader().types))
        except (OSError, KeyError):  # such as a file under a writer, or a member of a compound
            return False

    @cached_property
    def _opened(self) -> list[list[h5py.Dataset]]:
        datasets = len(self._segments) * max(1, len(self._names) - 1)  # labels need next to none
        cache = {"rdcc_nbytes": self._memory // datasets, "rdcc_nslots": 521 + 500_000 // datasets}
        paths = dict.fromkeys(one.path for one in self._segments)
        files = {path: h5py.File(path, "r", **cache) for path in paths}
        return [
            [files[one.path][posixpath.join(one.group, name)] for name in self._names]
            for one in self._segments
        ]

    def _read(self, rows: np.ndarray) -> list[np.ndarray]:
        for indices in self._subsets:
            rows = indices[rows]
        # Any order within a batch will do, but a sampler's repeats have to stay.
        distinct, restore = storage_order(rows)
        owners = range_of(self._edges, distinct)
        pieces = [
            [
                self._take(data, distinct[a:b] - self._edges[owners[a]])
                for data in self._opened[owners[a]]
            ]
            for a, b in runs_of(owners)
        ]
        fields = [np.concatenate(own) if own[1:] else own[0] for own in zip(*pieces, strict=True)]
        for index, stored in enumerate(self._opened[0]):
            if h5py.check_string_dtype(stored.dtype):
                fields[index] = decode_texts(fields[index])
        return fields if len(distinct) == len(rows) else [field[restore] for field in fields]

    def _take(self, dataset: h5py.Dataset, rows: np.ndarray) -> np.ndarray:
        return np.asarray(dataset[rows])


class H5pyRowByRow(H5pyBatches):
    way = "row by row with h5py"

    def _take(self, dataset: h5py.Dataset, rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), *dataset.shape[1:]), dataset.dtype)
        for place, row in enumerate(rows.tolist()):
            out[place] = dataset[row]
        return out


def ways_to_read(dataset: Any) -> list[type[Batches]]:
    return [H5pyBatches, H5pyRowByRow] if H5pyBatches.can_read(dataset) else [Batches]


def _unwrapped(dataset: Any) -> tuple[list[np.ndarray], Any]:
    subsets = []
    while isinstance(dataset, Subset):
        subsets.append(np.asarray(dataset.indices, np.int64) % max(1, len(dataset.dataset)))  # type: ignore[arg-type]
        dataset = dataset.dataset
    return subsets, dataset


def _segments_of(source: HDF5Source) -> list[Segment]:
    return list(map(Segment._make, source._segments))


def _is_plain(dataset: h5py.Dataset | h5py.Group, kind: RowType | None) -> bool:
    """Whether indexing it gives the source's rows, which are of that ``kind``."""
    if not isinstance(dataset, h5py.Dataset):  # a sparse matrix or a categorical column
        return False
    dtype = dataset.dtype
    if kind and kind.ragged and not dtype.hasobject:  # its shape differs between segments
        return False
    if foreign_item_type(dtype) is not None:  # h5py gives such rows with their bytes swapped
        return False
    return bool(dtype.kind in "biufcS" or h5py.check_vlen_dtype(dtype) is not None)


def _as_field(values: np.ndarray) -> Any:
    if holds_arrays(values) and len({row.shape for row in values.flat}) == 1:
        values = np.stack(values.ravel().tolist()).reshape(*values.shape, *values.flat[0].shape)
    if values.dtype.kind == "O":
        return values.tolist()
    return as_tensor(values.astype(values.dtype.newbyteorder("="), copy=False))
