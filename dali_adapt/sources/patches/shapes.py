"""Which fields are cut, and the shapes of their rows. All misfits are found before any patch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from ...errors import DataError
from ...rows.ranges import edges_of
from ..readers.base import Reader
from .cutters import Cutter, shapes_with_equal_axes
from .grid import Size
from .through_views import Cutters

_ROWS_AT_ONCE = 1 << 15
_FIRST_ROW = np.zeros(1, np.int64)


def chosen_cutters(inner: Reader, size: Size, fields: Sequence[int] | None) -> dict[int, Cutter]:
    """With no ``fields``, those of all that are numbers with enough axes."""
    if not inner.length:
        return {}
    cutters, chosen, misfits = Cutters(), {}, []
    for index in inner.all_fields if fields is None else fields:
        cutter = cutters.of(inner, index, size)
        shape = tuple(cutter.shapes(_FIRST_ROW)[0].tolist())
        if cutter.dtype.hasobject:
            misfits.append(f"{inner.labels[index]} is text")
        elif len(shape) < len(size):
            misfits.append(f"{inner.labels[index]} has rows of shape {shape}")
        else:
            chosen[index] = cutter
    if misfits and (fields is not None or not chosen):
        raise DataError(
            f"Patches of size {size} need rows of numbers with {len(size)} "
            f"{'axis' if len(size) == 1 else 'axes'} or more, but {' and '.join(misfits[:3])}. "
            "Change size or fields. If a whole dataset is one volume, give HDF5Source axis=None."
        )
    return chosen


def row_shapes(
    inner: Reader, cutters: dict[int, Cutter], size: Size
) -> tuple[np.ndarray, np.ndarray, dict[int, np.ndarray]]:
    """The edges of runs of alike rows. For each run, the axes to be cut, and each field's shape."""
    if not inner.length:
        return np.zeros(1, np.int64), np.zeros((0, len(size)), np.int64), {}
    widths = [cutter.shapes(_FIRST_ROW).shape[1] for cutter in cutters.values()]
    firsts, tables = zip(*_runs(inner, cutters), strict=True)
    edges, table = np.append(np.concatenate(firsts), inner.length), np.concatenate(tables)
    shapes = {
        index: table[:, start:stop]
        for index, (start, stop) in zip(cutters, pairwise(edges_of(widths)), strict=True)
    }

    def row(index: int, misfits: np.ndarray) -> str:
        run = int(misfits.any(axis=1).argmax())
        place = inner.stored_at(index, int(edges[run]))
        place = f" (row {edges[run]:,}, which is {place})" if place else f" (row {edges[run]:,})"
        return f"{inner.labels[index]} has the shape {tuple(shapes[index][run].tolist())}{place}"

    first, *others = cutters
    extents, is_cut = shapes[first][:, -len(size) :].copy(), [n is not None for n in size]
    for other in others:
        if (differs := (shapes[other][:, -len(size) :] != extents) & is_cut).any():
            raise DataError(
                f"Patches of size {size} cut their fields alike, but {row(first, differs)} and "
                f"{row(other, differs)}. List those that agree in their last axes in fields=, and "
                "the others come whole."
            )
    if (too_small := extents < [n or 0 for n in size]).any():
        raise DataError(
            f"A patch of size {size} is larger than a row: {row(first, too_small)}. Use a smaller "
            "size, which gives the last axes of a row, or leave such rows out with a Subset."
        )
    return edges, extents, shapes


def _runs(inner: Reader, cutters: dict[int, Cutter]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Piece by piece: the first row of each run, and the shapes of all fields side by side."""
    are_alike = all((kind := inner.types[index]) and not kind.ragged for index in cutters)
    length = 1 if are_alike else inner.length
    first = {index: cutter.shapes(_FIRST_ROW) for index, cutter in cutters.items()}
    for start in range(0, length, _ROWS_AT_ONCE):
        rows = np.arange(start, min(start + _ROWS_AT_ONCE, length))
        table = np.hstack(
            [
                shapes_with_equal_axes([first[n], cutter.shapes(rows)], inner.labels[n])[1:]
                for n, cutter in cutters.items()
            ]
        )
        begins = np.append(True, (table[1:] != table[:-1]).any(axis=1))
        yield rows[begins], table[begins]
