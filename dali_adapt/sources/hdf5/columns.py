"""One dataset from each segment, joined into a column of delivered values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, cast

import h5py
import numpy as np

from ...errors import DataError
from ...kernels.library import compiled
from ...kernels.one_pass import Packed
from ...rows.conversion import convert, decode_texts, delivered_type
from ...rows.dense import OBJECT_OVERHEAD_BYTES, DenseRows
from ...rows.dtypes import OBJECT, RowType, objects
from ...rows.packed import PackedRows
from ...rows.ragged import RaggedRows, shape_table
from ...rows.ranges import edges_of, range_of, runs_of
from ...rows.slab import as_ragged, concatenate
from ...runtime.allowance import reserve
from ...storage.base import Watched
from ..boxes import BoxAccess
from ..chunks import Chunking
from ..column import ROWS_SAMPLED_FOR_SIZE, Column, evenly_spaced, require_readable_rows
from ..column_parts import and_more, by_part, parts_holding, row_in_words
from .boxes import boxes_of_parts
from .dataset import DatasetInfo, StoredRows
from .find import Member
from .heap import HeapRows
from .mapped import MappedRows
from .packing import Packing, unpacked_type
from .region import RegionRows

_FEW_PARTS = 16
_SMALL_ROW_BYTES = 64 << 10
_CONVERTED_BYTES = 4 << 20
_FEWEST_VALUES_LEFT_PACKED = 64  # of a row, which then needs an address and a packing of its own


class HDF5Column(Column):
    """With several ``members`` its rows are records, so that their chunks are decoded once."""

    def __init__(
        self, parts: Sequence[StoredRows], lengths: Sequence[int], members: Sequence[Member]
    ) -> None:
        self._members = members
        self._infos = [part.info for part in parts]
        # An empty dataset adds no rows, and writers often leave its type and shape at a default.
        filled = list(itertools.compress(self._infos, lengths)) or self._infos[:1]
        self._unpacked = None  # the type of all segments' numbers, once those of any are packed
        if any(info.packing is not None for info in filled):
            self._unpacked = unpacked_type(info.dtype for info in filled)
        self.member_types = [_common_type(filled, member, self._unpacked) for member in members]
        first = parts[0].info
        # Of the numbers in a row, where rows are arrays that differ in shape between segments.
        self.uneven_type: np.dtype[Any] | None = None
        kind, numbers = _member_type(filled[0], members[0], self._unpacked)
        if self.member_types[0].ragged and not kind.ragged:
            self.uneven_type = numbers
        if len(members) == 1:
            row_type = self.member_types[0]
        else:
            axes = len(first.row_shape)
            layout = [(str(n), t.dtype, t.shape[axes:]) for n, t in enumerate(self.member_types)]
            row_type = RowType(np.dtype(layout), first.row_shape)
        super().__init__(and_more(first.label, len(parts)), row_type, sum(lengths))
        self.chunking = Chunking.of_parts(lengths, [part.rows_per_chunk for part in parts])
        self._parts, self._part_edges = _joined(parts, lengths)
        decoded = "" if self._unpacked is None else f"; unpacked to {self._unpacked}"
        read = list(itertools.compress(parts, lengths)) or parts[:1]
        self._described = list(
            dict.fromkeys(
                f"{part.layout}; path: {part.path}, since {part.why}{decoded}" for part in read
            )
        )
        # Python runs once for each part that a slab touches, which outweighs copying small rows.
        scattered = len(self._parts) > _FEW_PARTS and first.row_bytes < _SMALL_ROW_BYTES
        steady = not any(part.info.file.written_here for part in parts)
        self.worth_caching = steady and (scattered or any(part.worth_caching for part in parts))
        self.takes_any_order = len(self._parts) == 1 and self._parts[0].takes_any_order
        self.scratch_bytes = max(part.scratch_bytes for part in parts)
        self._all_files = list(dict.fromkeys(file for part in parts for file in part.files))

    @cached_property
    def _mapped(self) -> Callable[[np.ndarray], DenseRows] | None:
        part = self._parts[0] if len(self._parts) == 1 else None
        if not isinstance(part, MappedRows) or not self._is_delivered_as_stored(part.info, "="):
            return None
        return partial(part.pick, dtype=self.row_type.dtype.newbyteorder(part.info.dtype.byteorder))

    def described(self) -> list[str]:
        return self._described

    def stored_at(self, row: int) -> str:
        return row_in_words(self.chunking.edges, row, lambda number: self._infos[number].label)

    def in_place(self, rows: np.ndarray) -> DenseRows | None:
        if self._unpacked is not None and self._packings is not None and len(rows) and compiled():
            return self._left_packed(rows, self._unpacked, *self._packings)
        return None if self._mapped is None else self._mapped(rows)

    @cached_property
    def _packings(self) -> tuple[np.dtype[Any], np.ndarray] | None:
        """The stored type and each part's line, where a kernel can unpack rows from the files."""
        if math.prod(self.row_type.shape) < _FEWEST_VALUES_LEFT_PACKED:
            return None
        each = [(part.info.packing or Packing(), part.info.dtype) for part in self._parts]
        dtypes = {packing.meant_type(dtype) for packing, dtype in each}
        lines = [packing.for_a_kernel(dtype) for packing, dtype in each]
        mapped = all(type(part) in (MappedRows, RegionRows) for part in self._parts)
        return (
            (dtypes.pop(), np.array(lines)) if mapped and len(dtypes) == 1 and all(lines) else None
        )

    def _left_packed(
        self, rows: np.ndarray, unpacked: np.dtype[Any], stored: np.dtype[Any], lines: np.ndarray
    ) -> PackedRows | None:
        owners = range_of(self._part_edges, rows)
        order = np.argsort(owners, kind="stable")
        addresses, bases = np.empty(len(rows), np.int64), []
        for part, own, start, stop in by_part(self._parts, self._part_edges, rows[order]):
            pick = part.viewed if isinstance(part, RegionRows) else cast(MappedRows, part).pick
            if (picked := pick(own, stored)) is None:
                return None
            base, indices, _ = picked
            indices = np.arange(len(own)) if indices is None else indices
            if indices.min() < 0 or indices.max() >= len(base):  # the kernel trusts an address
                raise IndexError(f"Rows that lie outside the {part.info.label} were asked for")
            addresses[order[start:stop]] = base.ctypes.data + indices * base.strides[0]
            bases.append(base)
        if len({base.strides[1:] for base in bases}) > 1:  # one region, of grids that differ
            return None
        return PackedRows(Packed(addresses, lines[owners], unpacked), bases)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        for part, own, start, stop in by_part(self._parts, self._part_edges, rows):
            self._read_part(part, own, out[start:stop])

    def box_access(self) -> BoxAccess | None:
        dtype = self.row_type.dtype if self.uneven_type is None else self.uneven_type
        return boxes_of_parts(self._parts, self._part_edges, dtype, self._unpacked is not None)

    def shapes_of(self, rows: np.ndarray) -> np.ndarray:
        """A line for each row of a column that has an ``uneven_type``. Nothing is read."""
        return np.asarray(self._part_shapes[range_of(self._part_edges, rows)])

    @cached_property
    def row_bytes(self) -> int:
        """Uneven rows may be whole volumes, so they are judged by their shapes, and not read."""
        if self.uneven_type is None:
            return super().row_bytes
        rows = evenly_spaced(self.length, ROWS_SAMPLED_FOR_SIZE)
        size = int(self.shapes_of(rows).prod(axis=1).sum()) * self.uneven_type.itemsize
        return self.row_type.nbytes + OBJECT_OVERHEAD_BYTES + size // len(rows)

    @cached_property
    def _part_shapes(self) -> np.ndarray:
        kinds = (_member_type(p.info, self._members[0], self._unpacked)[0] for p in self._parts)
        return shape_table([kind.shape for kind in kinds])

    def _read_part(self, part: StoredRows, rows: np.ndarray, out: np.ndarray) -> None:
        with part.metered():
            if self._is_delivered_as_stored(part.info, "|"):
                part.read(rows, out)
            else:
                self._read_converting(part, rows, out)

    def _read_uneven(self, rows: np.ndarray, dtype: np.dtype[Any]) -> RaggedRows:
        shapes = self.shapes_of(rows)
        edges = edges_of(shapes.prod(axis=1))
        require_readable_rows(int(np.diff(edges).max(initial=0)) * dtype.itemsize, self.label)
        reserve(int(edges[-1]) * dtype.itemsize)
        values = np.empty(edges[-1], dtype)
        for part, own, start, stop in by_part(self._parts, self._part_edges, rows):
            out = values[edges[start] : edges[stop]]
            if out.size:
                self._read_part(part, own, out.reshape(len(own), *shapes[start]))
        return RaggedRows(values, edges[:-1], shapes)

    def read_ragged(self, rows: np.ndarray) -> RaggedRows:
        if self.uneven_type is not None:
            return self._read_uneven(rows, self.uneven_type)
        pieces = []
        for part, own, start, stop in by_part(self._parts, self._part_edges, rows):
            is_a_row = isinstance(part, HeapRows) and part.info.row_shape == self.row_type.shape
            piece = cast(HeapRows, part).read_ragged(own) if is_a_row else None
            pieces.append(super().read_ragged(rows[start:stop]) if piece is None else piece)
        return as_ragged(concatenate(pieces)) if pieces else super().read_ragged(rows)

    def files(self, rows: np.ndarray | None = None) -> Iterable[Watched]:
        if rows is None or len(self._all_files) == 1:
            return self._all_files
        parts = parts_holding(self._parts, self._part_edges, rows)
        return dict.fromkeys(file for part in parts for file in part.files)

    def _is_delivered_as_stored(self, info: DatasetInfo, byte_order: Any) -> bool:
        if self._unpacked is not None:
            return False
        dtype = info.dtype.newbyteorder(byte_order)
        delivered = self.row_type.dtype if self.uneven_type is None else self.uneven_type
        return dtype == delivered and not dtype.hasobject and not dtype.names

    def _read_converting(self, part: StoredRows, rows: np.ndarray, out: np.ndarray) -> None:
        info = part.info
        chunks_at_once = max(1, _CONVERTED_BYTES // max(1, part.rows_per_chunk * info.row_bytes))
        counted = np.arange(len(rows)) if part.takes_any_order or part.rows_per_chunk == 1 else rows
        for start, stop in runs_of(counted // (part.rows_per_chunk * chunks_at_once)):
            stored = np.empty((stop - start, *info.row_shape), info.dtype)
            part.read(rows[start:stop], stored)
            if self._unpacked is not None:
                info.unpack(stored, out[start:stop])
                continue
            for number, member in enumerate(self._members):
                target = (
                    out[start:stop] if len(self._members) == 1 else out[start:stop][str(number)]
                )
                values = stored
                for name in member:
                    values = values[name]
                _deliver(values, target, info.label, rows[start:stop])


def _deliver(stored: np.ndarray, out: np.ndarray, label: str, rows: np.ndarray) -> None:
    if stored.dtype != OBJECT:
        convert(stored, out, label, rows)
    elif h5py.check_string_dtype(stored.dtype):
        out[...] = decode_texts(stored)
    else:
        dtype = delivered_type(np.dtype(h5py.check_vlen_dtype(stored.dtype)), label)
        out[...] = objects([np.asarray(row, dtype) for row in stored.flat]).reshape(stored.shape)


def _member_type(
    info: DatasetInfo, member: Member, unpacked: np.dtype[Any] | None
) -> tuple[RowType, np.dtype[Any]]:
    """The type of a row, and of the numbers in it."""
    dtype, shape = info.member_type(member)
    if unpacked is not None and info.dtype.kind in "iuf":
        return RowType(unpacked, shape), unpacked
    label = f"The {info.member_label(member)}"
    if dtype != OBJECT or h5py.check_string_dtype(dtype):
        delivered = delivered_type(dtype, label)
        return RowType(delivered, shape), delivered
    element = h5py.check_vlen_dtype(dtype)
    if element is None or np.dtype(element).kind not in "biufc":
        held = "references" if element is None else f"variable-length lists of {element}"
        raise DataError(f"{label} holds {held}, for which torch has no tensor. Leave it out.")
    return RowType(OBJECT, shape, ragged=True), delivered_type(np.dtype(element), label)


def _common_type(
    infos: Sequence[DatasetInfo], member: Member, unpacked: np.dtype[Any] | None
) -> RowType:
    first, *others = infos
    kind, numbers = _member_type(first, member, unpacked)
    common = kind
    for info in others:
        other, other_numbers = _member_type(info, member, unpacked)
        if (other, other_numbers) == (kind, numbers):
            continue
        alike = kind.dtype == other.dtype != OBJECT and len(kind.shape) == len(other.shape)
        if not alike:
            raise DataError(
                f"The segments disagree: {first.label} has rows that are {_words(kind, numbers)}, "
                f"but {info.label} has {_words(other, other_numbers)}. Narrow path= or group= to "
                f"data of one type and {'number of axes' if numbers != OBJECT else 'shape'}."
            )
        common = RowType(OBJECT, (), ragged=True)
    return common


def _words(kind: RowType, numbers: np.dtype[Any]) -> str:
    return f"{kind} ({numbers})" if kind.ragged else str(kind)


def _joined(
    parts: Sequence[StoredRows], lengths: Sequence[int]
) -> tuple[list[StoredRows], np.ndarray]:
    """The parts that have rows, with mapped neighbours of one file and type made into one."""

    def kind(entry: tuple[int, tuple[StoredRows, int]]) -> object:
        place, (part, _) = entry
        info = part.info
        joinable = isinstance(part, MappedRows) and info.dtype.kind not in "Mm"
        return (part.files, info.dtype, info.row_shape, info.packing) if joinable else place

    joined: list[StoredRows] = []
    joined_lengths = []
    filled = [(part, length) for part, length in zip(parts, lengths, strict=True) if length]
    for _, entries in itertools.groupby(enumerate(filled), kind):
        run, run_lengths = zip(*(entry for _, entry in entries), strict=True)
        joined.append(run[0] if len(run) == 1 else type(run[0]).join(run, run_lengths))
        joined[-1].files = run[0].files
        joined_lengths.append(sum(run_lengths))
    return joined, edges_of(joined_lengths)
