"""Variable-length rows, with no Python object for each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import DataError
from ..kernels.runs import join_runs
from ..runtime.buffers import Allocate
from .dense import DenseRows, select_rows
from .dtypes import OBJECT, RowType, as_signed, as_tensor, objects
from .ranges import edges_of

_NO_AXIS = -1  # fills up the shape of a row that has fewer axes than another


class RaggedRows(NamedTuple):
    """Row ``i`` has the shape ``shapes[i]``, and lies flat in ``values`` from ``starts[i]``.

    With clips, ``i`` has several axes. ``values`` is never written to. Rows that arrive as Python
    objects, from h5py or a user, are not copied until they are ``packed``: until then there are no
    ``shapes``, and row ``i`` is the array ``values[starts[i]]``.
    """

    values: Any  # an array, or a tensor on the device
    starts: np.ndarray
    shapes: Any
    stands_for: np.dtype[Any] | None = None  # where the values are kept in a narrower type
    extents: Any = None  # beside values on the device: each row's first position, and its length

    @classmethod
    def end_to_end(cls, values: Any, shapes: np.ndarray) -> RaggedRows:
        starts = edges_of(sizes_of(shapes).ravel())[:-1]
        return cls(values, starts.reshape(shapes.shape[:-1]), shapes)

    @classmethod
    def of(cls, rows: np.ndarray) -> RaggedRows:
        """From arrays as objects, or from one array whose rows are all of one shape."""
        if rows.dtype.hasobject:
            return cls(rows.ravel(), np.arange(rows.size).reshape(rows.shape), None)
        return cls.end_to_end(rows.ravel(), np.tile(shape_table([rows.shape[1:]]), (len(rows), 1)))

    @property
    def length(self) -> int:
        return len(self.starts)

    @property
    def on_device(self) -> bool:
        return self.extents is not None

    @property
    def row_type(self) -> RowType:
        return RowType(OBJECT, self.starts.shape[1:], ragged=True)

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the numbers in packed rows."""
        if self.on_device:
            return RowType.of(self.values).dtype
        return self.values.dtype if self.stands_for is None else self.stands_for

    @property
    def nbytes(self) -> int:
        if self.shapes is None:
            return DenseRows(self.values, self.starts.ravel()).nbytes
        return int(sizes_of(self.shapes).sum()) * self.dtype.itemsize + 2 * self.starts.nbytes

    def take(self, places: slice | np.ndarray | None) -> RaggedRows:
        return self if places is None else self._rearranged(lambda part: part[places])

    def lent(self) -> RaggedRows:
        return self

    def grouped(self, shape: tuple[int, ...], allocate: Allocate) -> RaggedRows:
        return self._rearranged(lambda part: part.reshape((*shape, *part.shape[1:])))

    def gather(self, allocate: Allocate = np.empty) -> np.ndarray:
        """An object for each row, for whoever works row by row. They share the values' memory."""
        if self.shapes is None:
            return np.asarray(self.values[self.starts])
        shapes = self.shapes.reshape(-1, self.shapes.shape[-1]).tolist()
        rows = [
            flat.astype(self.dtype, copy=False).reshape([n for n in shape if n != _NO_AXIS])
            for flat, shape in zip(self._slices(), shapes, strict=True)
        ]
        return objects(rows).reshape(self.starts.shape)

    def packed(self) -> RaggedRows:
        if self.shapes is not None:
            return self
        rows = self.values[self.starts.ravel()].tolist()
        shapes = shape_table([row.shape for row in rows])
        filled = [row for row in rows if row.size] or rows[:1] or [np.empty(0, np.float32)]
        values = np.concatenate(filled, axis=None)
        return self.end_to_end(values, shapes.reshape(*self.starts.shape, shapes.shape[1]))

    def compacted(self) -> RaggedRows:
        """Packed, with values that hold just these rows, in their order."""
        if self.shapes is None:
            return self.packed()
        values = join_runs(self.values, self.starts.ravel(), sizes_of(self.shapes).ravel())
        return self.end_to_end(values.astype(self.dtype, copy=False), self.shapes)

    def stacked(self, label: str, cure: str = "") -> Any:
        """Rows that happen to agree in shape, as one new array or tensor.

        ``cure`` takes the place of the advice for a loader whose field has no Pad.
        """
        rows = self.packed()
        shapes = rows.shapes.reshape(-1, rows.shapes.shape[-1])
        if (shapes != shapes[:1]).any():
            filled = shapes[shapes[:, 0] != 0, 1:]
            padding = "Give the field a T.Pad() transform, or use batch_size=1."
            if (filled != filled[:1]).any():
                padding = "Give the field a crop or a Resize((height, width)), or use batch_size=1."
            raise DataError(
                f"{label} has rows of different shapes in one batch, such as "
                f"{' and '.join(_extremes(shapes))}. {cure or padding}"
            )
        shape = [n for n in shapes[:1].ravel().tolist() if n != _NO_AXIS]
        if self.on_device:
            return rows.padded(int(shapes[:1, 0].sum()), np.zeros((), rows.dtype))
        values = rows.values if self.shapes is None else rows.compacted().values
        return values.reshape((*rows.starts.shape, *shape))

    def trailing_shape(self) -> tuple[int, ...]:
        """What all packed rows have after their first axis. An empty row does not count."""
        shapes = self.shapes.reshape(-1, self.shapes.shape[-1])
        if shapes.shape[1] == 1 and shapes.min(initial=0) != _NO_AXIS:
            return ()
        filled = shapes[shapes[:, 0] != 0] if shapes[:, 0].any() else shapes[:1]
        if (filled[:, 1:] != filled[:1, 1:]).any() or (filled[:, 0] == _NO_AXIS).any():
            raise DataError(
                "Pad takes arrays of numbers that differ only along their first axis, but these "
                f"have the shapes {' to '.join(_extremes(filled))}. Use batch_size=1, and no cache."
            )
        return tuple(n for n in filled[:1, 1:].ravel().tolist() if n != _NO_AXIS)

    def padded(self, width: int, filler: np.ndarray, trailing: tuple[int, ...] = ()) -> Any:
        """A new array or tensor, which may keep the narrower type. No row may exceed ``width``."""
        pad = self._padded_on_device if self.on_device else self._padded_on_host
        return pad(width, filler, math.prod(trailing)).reshape(
            (*self.starts.shape, width, *trailing)
        )

    def _padded_on_host(self, width: int, filler: np.ndarray, step: int) -> Any:
        lengths = self.shapes[..., 0].ravel()
        padded = _runs(self.values, self.starts.ravel(), width * step)  # with whatever follows
        padded = padded.reshape(len(lengths), width, step)
        within = _runs(np.arange(2 * width) < width, width - lengths, width)[..., None]
        if padded.dtype.kind in "iu" and not filler:
            padded *= within.view(np.uint8) if padded.dtype.kind == "u" else within
            return padded
        if self.stands_for is not None and filler.astype(padded.dtype) != filler:
            padded = padded.astype(self.dtype)
        np.copyto(padded, filler, where=~within, casting="unsafe")
        return padded

    def _padded_on_device(self, width: int, filler: np.ndarray, step: int) -> Any:
        values = self.values if len(self.values) else self.values.new_zeros(step)
        values = values.view(len(values) // step if step else 1, step)
        starts, lengths = self.extents.reshape(-1, 2).split(1, dim=1)
        positions = torch.arange(width, device=values.device)
        padded = select_rows(values, (starts + positions).clamp_(max=len(values) - 1))
        bits = as_signed(as_tensor(filler)).item()
        as_signed(padded).masked_fill_((positions >= lengths)[..., None], bits)
        return padded

    def _rearranged(self, change: Callable[[Any], Any]) -> RaggedRows:
        shapes, extents = (p if p is None else change(p) for p in (self.shapes, self.extents))
        return self._replace(starts=change(self.starts), shapes=shapes, extents=extents)

    def _slices(self) -> list[np.ndarray]:
        starts, sizes = self.starts.ravel().tolist(), sizes_of(self.shapes).ravel().tolist()
        return [self.values[at : at + size] for at, size in zip(starts, sizes, strict=True)]


def sizes_of(shapes: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(shapes[..., 0] if shapes.shape[-1] == 1 else shapes.prod(axis=-1)))


def shape_table(shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    """A line for each shape."""
    counts = set(map(len, shapes))
    axes = max({1, *counts})
    if counts != {axes}:
        shapes = [shape + (_NO_AXIS,) * (axes - len(shape)) for shape in shapes]
    return np.fromiter(itertools.chain.from_iterable(shapes), np.int64).reshape(-1, axes)


def joined_shapes(tables: Sequence[np.ndarray]) -> np.ndarray:
    axes = max(table.shape[-1] for table in tables)
    fillers = (np.full((*t.shape[:-1], axes - t.shape[-1]), _NO_AXIS) for t in tables)
    return np.concatenate([np.concatenate(p, axis=-1) for p in zip(tables, fillers, strict=True)])


def _extremes(shapes: np.ndarray) -> list[str]:
    listed = [tuple(n for n in shape if n != _NO_AXIS) for shape in shapes.tolist()]
    return [str(min(listed)), str(max(listed))]


def _runs(values: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """``values[start : start + length]`` for each start, with one copy each. Past the end of the
    values, a run holds zeros."""
    last = len(values) - length
    if not length or not len(starts):
        return np.empty((len(starts), length), values.dtype)
    if last < 0:
        return _runs(np.concatenate([values, np.zeros(length, values.dtype)]), starts, length)
    run, flat = np.dtype((np.void, length * values.itemsize)), np.ascontiguousarray(values)
    every_run = np.ndarray(last + 1, run, flat.view(np.uint8), strides=(values.itemsize,))
    late = np.flatnonzero(starts > last)
    runs = every_run[np.minimum(starts, last) if len(late) else starts]
    runs = runs.view(values.dtype).reshape(-1, length)
    if len(late):
        runs[late] = _runs(values[last + 1 :], starts[late] - last - 1, length)
    return np.asarray(runs)
