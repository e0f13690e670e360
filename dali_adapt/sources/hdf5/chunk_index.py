"""Where each chunk of a dataset lies in its file."""

from __future__ import annotations

import array
import math
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from .dataset import DatasetInfo

_MOST_CHUNKS = 50_000_000


@dataclass(frozen=True)
class ChunkIndex:
    """Thirteen bytes a chunk, by row of chunks and by place in it. Size 0 means never written."""

    addresses: np.ndarray
    sizes: np.ndarray
    skipped_filters: np.ndarray


def index_chunks(dataset: h5py.Dataset, info: DatasetInfo) -> ChunkIndex | None:
    """None where HDF5's account of the chunks is in doubt."""
    unlimited = [axis for axis, most in enumerate(dataset.maxshape) if most is None]
    if len(unlimited) == 1 and unlimited != [0]:
        return None  # HDF5 reports wrong coordinates for such a dataset in its newer format
    grid = [-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True)]
    if math.prod(grid) > _MOST_CHUNKS or not hasattr(dataset.id, "chunk_iter"):
        return None
    try:
        listed = _list_chunks(dataset)
    except OverflowError:
        return None
    if info.file.swmr:  # the writer is ahead of the shape
        listed = listed[(listed[:, 3:] < dataset.shape).all(axis=1)]
    places, misaligned = np.divmod(listed[:, 3:], dataset.chunks)
    if misaligned.any() or (places >= grid).any() or (listed[:, 1] >= 2**31).any():
        return None
    shift = _address_shift(dataset, info, listed)
    if shift is None:
        return None
    by_row = info.rows_first(list(places.T), np.zeros(len(places), np.int64))
    grid_by_row = info.rows_first(grid, 1)
    flat = np.ravel_multi_index(by_row, grid_by_row)

    def spread(values: np.ndarray, dtype: Any) -> np.ndarray:
        table = np.zeros(math.prod(grid), dtype)
        table[flat] = values
        return table.reshape(grid_by_row[0], -1)

    index = ChunkIndex(
        spread(listed[:, 0] + shift, np.int64),
        spread(listed[:, 1], np.int32),
        spread(listed[:, 2] & 0xFF, np.uint8),
    )
    return index if np.count_nonzero(index.sizes) == len(listed) else None


def _list_chunks(dataset: h5py.Dataset) -> np.ndarray:
    """A line for each written chunk: address, size, filter mask, and its first element."""
    numbers = array.array("q")
    dataset.id.chunk_iter(
        lambda c: numbers.extend((c.byte_offset, c.size, c.filter_mask, *c.chunk_offset))
    )
    return np.array(numbers, np.int64).reshape(-1, 3 + dataset.ndim)


def _address_shift(dataset: h5py.Dataset, info: DatasetInfo, listed: np.ndarray) -> int | None:
    """What to add to the addresses: some HDF5 versions leave out the user block. Also a check."""
    if len(listed) == 0:
        return 0
    probes = listed[sorted({len(listed) // 2, len(listed) - 1})].tolist()
    try:
        wanted = [dataset.id.read_direct_chunk(tuple(probe[3:]))[1] for probe in probes]
    except (OSError, RuntimeError):
        return None

    def stored(address: int, size: int) -> bytes:
        starts = np.array([address])
        return b"".join(info.file.bytes.read_ranges(starts, starts + size, info.label))

    shifts = {0, info.file.handle().userblock_size}
    fitting = [n for n in shifts if wanted == [stored(at + n, size) for at, size, *_ in probes]]
    return fitting[0] if len(fitting) == 1 else None
