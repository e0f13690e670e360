"""The same part of every row of a dataset, read without the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...rows.dense import DenseRows
from ...rows.ranges import edges_of, range_of, runs_of
from ...storage.readahead import storage_is_cold
from ..boxes import Boxes, Tiling, strides_of
from ..regions import RegionSpec, resolve, select
from .dataset import StoredRows
from .find import Member
from .mapped import PAGE_BYTES, MappedRows

_COVERED_BYTES_AT_ONCE = 4 << 20


class _Cover(NamedTuple):
    """Runs along one axis that hold some indices. They are read end to end."""

    starts: np.ndarray
    sizes: np.ndarray
    places: np.ndarray | None  # of the indices in what is read, unless that is just them

    @classmethod
    def of(cls, picks: range | np.ndarray, grain: int) -> _Cover:
        """A gap is read too where that touches no further chunk or page, of ``grain`` entries."""
        if isinstance(picks, range) and picks.step == 1:
            return cls(np.array([picks.start]), np.array([len(picks)]), None)
        picks = np.asarray(picks, np.int64)
        distinct = np.unique(picks)
        ends = np.flatnonzero(np.diff(distinct // grain) > 1)
        starts = distinct[np.append(0, ends + 1)]
        sizes = distinct[np.append(ends, -1)] + 1 - starts
        if sizes.sum() == len(picks) and np.array_equal(picks, distinct):
            return cls(starts, sizes, None)
        runs = range_of(starts, picks)
        return cls(starts, sizes, picks - starts[runs] + edges_of(sizes)[runs])


class RegionRows(StoredRows):
    """To all others it is a dataset of smaller rows. Of records, it has one ``member``."""

    def __init__(self, whole: StoredRows, spec: RegionSpec, member: Member) -> None:
        info = whole.info
        dtype, shape = info.member_type(member)
        region = resolve(spec, shape, info.member_label(member))
        rows, axis = ((), None) if info.axis is None else ((info.length,), 0)
        super().__init__(replace(info, dtype=dtype, shape=(*rows, *region.shape), axis=axis))
        self._whole, self._member, self._region = whole, member, region
        self._grain = whole.chunk_shape or [
            max(1, PAGE_BYTES // max(1, stride))
            for stride in strides_of((1, *info.row_shape), info.dtype.itemsize)
        ]
        self._covers = self._covers_of(region.picks)
        self._covered_bytes = info.dtype.itemsize * math.prod(
            int(cover.sizes.sum()) for cover in self._covers
        )
        self._kept = [0, *(axis + 1 for axis in region.kept)]
        self._is_a_box = not member and all(
            isinstance(pick, range) and pick.step == 1 for pick in region.picks
        )
        self.route, self.why = whole.route, whole.why
        self.layout = f"{whole.layout}, of which only the region is read"
        self.files, self.compressed = whole.files, whole.compressed
        self.rows_per_chunk, self.worth_caching = whole.rows_per_chunk, whole.worth_caching
        self.scratch_bytes = self.rows_per_chunk * self._covered_bytes
        self.scratch_bytes += 2 * info.dtype.itemsize * math.prod(whole.chunk_shape or [0])

    @property
    def path(self) -> str:
        return self._whole.path

    @property
    def tiling(self) -> Tiling | None:
        if not self._is_a_box or (whole := self._whole.tiling) is None:
            return None
        shift = self._origin % whole.chunk
        chunk = np.array(whole.chunk)[self._kept]
        return Tiling(tuple(chunk.tolist()), tuple(shift[self._kept].tolist()))

    @property
    def _origin(self) -> np.ndarray:
        return np.array([0, *(pick[0] for pick in self._region.picks)])

    def viewed(self, rows: np.ndarray, dtype: np.dtype[Any]) -> DenseRows | None:
        """A box of mapped rows, where it lies. Not on cold storage, which would read them whole."""
        if not self._is_a_box or type(self._whole) is not MappedRows or storage_is_cold():
            return None
        base, indices, _ = self._whole.pick(rows, dtype)
        box = (
            slice(pick[0], pick[-1] + 1) if axis in self._region.kept else pick[0]
            for axis, pick in enumerate(self._region.picks)
        )
        return DenseRows(base[(slice(None), *box)], indices, True)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        height = self.rows_per_chunk
        chunks_at_once = max(1, _COVERED_BYTES_AT_ONCE // max(1, height * self._covered_bytes))
        chunks = np.cumsum(np.diff(rows // height, prepend=rows[0] // height) > 0)
        for start, stop in runs_of(chunks // chunks_at_once):
            self._read_picks(rows[start:stop], self._region.picks, self._covers, out[start:stop])

    def read_boxes(self, boxes: Boxes, out: np.ndarray) -> None:
        def widened(lines: np.ndarray, filler: int) -> np.ndarray:
            """With the axes that an integer has dropped."""
            full = np.full((len(lines), 1 + len(self._region.picks)), filler)
            full[:, self._kept] = lines
            return full

        whole = Boxes(widened(boxes.starts, 0), widened(boxes.sizes, 1), widened(boxes.targets, 0))
        out = np.expand_dims(out, [n for n in range(whole.starts.shape[1]) if n not in self._kept])
        if self._is_a_box:
            self._whole.read_boxes(whole.moved(self._origin), out)
            return
        for (rows, *within), target in whole.slices():
            picks = [pick[own] for pick, own in zip(self._region.picks, within, strict=True)]
            numbers = np.arange(rows.start, rows.stop)
            self._read_picks(numbers, picks, self._covers_of(picks), out[target])

    def _covers_of(self, picks: Sequence[range | np.ndarray]) -> list[_Cover]:
        """For the dataset's own axes. A member's are within a record, which is read whole."""
        return list(map(_Cover.of, picks, self._grain[1:]))

    def _read_picks(
        self, rows: np.ndarray, picks: Sequence[Any], covers: list[_Cover], out: np.ndarray
    ) -> None:
        covers = [_Cover.of(rows, self.rows_per_chunk), *covers]
        shape = [int(cover.sizes.sum()) for cover in covers]
        runs = np.indices([len(cover.starts) for cover in covers]).reshape(len(covers), -1)
        each = [(cover.starts, cover.sizes, edges_of(cover.sizes)) for cover in covers]
        boxes = Boxes(
            *(
                np.stack([own[at] for own, at in zip(part, runs, strict=True)], axis=1)
                for part in zip(*each, strict=True)
            )
        )
        is_exact = not self._member and all(cover.places is None for cover in covers)
        if is_exact and out.flags.c_contiguous:
            self._whole.read_boxes(boxes, out.reshape(shape))
            return
        self._whole.read_boxes(boxes, values := np.empty(shape, self._whole.info.dtype))
        for name in self._member:
            values = values[name]
        places = [cover.places for cover in covers] + list(picks[len(covers) - 1 :])
        out[...] = select(values, places).reshape(out.shape)


def under_region(parts: Sequence[StoredRows], spec: RegionSpec, member: Member) -> list[StoredRows]:
    """Writers often leave the shape of an empty dataset at a default, so none has to fit it."""
    any_rows = any(part.info.length for part in parts)
    return [RegionRows(p, spec, member) if p.info.length or not any_rows else p for p in parts]
