"""Copying many boxes, which may all differ in size, from one array to another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .library import compiled


class Copies(NamedTuple):
    """A list of copies as the kernels take it."""

    lines: np.ndarray  # for each: its byte in the source, its byte in the target, and its sizes
    axes: np.ndarray  # for each axis: room for a size, and the strides in the source and the target

    @classmethod
    def of(
        cls,
        offsets: np.ndarray,
        strides: Sequence[int],
        sizes: np.ndarray,
        targets: np.ndarray,
        out: np.ndarray,
    ) -> Copies:
        """An axis that all boxes have whole, on both sides, is joined to the one before it."""
        lengths: list[np.ndarray] = []
        steps: list[tuple[int, int]] = []
        bounds = sizes.min(axis=0).tolist(), sizes.max(axis=0).tolist()
        each = zip(sizes.T, *bounds, strides, out.strides, strict=True)
        for size, least, most, source, target in each:
            if most == 1:
                continue
            if steps and least == most and steps[-1] == (most * source, most * target):
                size, _ = lengths.pop() * size, steps.pop()
            lengths.append(size)
            steps.append((source, target))
        spare = max(0, 2 - len(steps))
        axes = np.array([(0, *step) for step in [(0, 0)] * spare + steps], np.int64)
        lines = [offsets, targets @ out.strides, *[np.ones_like(offsets)] * spare, *lengths]
        return cls(np.array(lines, np.int64).T.copy(), axes)

    def arguments(self, out: np.ndarray) -> tuple[int | np.ndarray, ...]:
        return self.lines, len(self.lines), self.axes, len(self.axes), out.itemsize, out, out.nbytes


def copy_boxes(
    source: np.ndarray, starts: np.ndarray, sizes: np.ndarray, targets: np.ndarray, out: np.ndarray
) -> None:
    """Box ``i`` has ``sizes[i]``, and goes from ``starts[i]`` to the corner ``targets[i]``."""
    if source.dtype == out.dtype and _suits_a_kernel(out) and min(source.strides) >= 0:
        extent = int(np.dot(np.subtract(source.shape, 1), source.strides)) + source.itemsize
        _copy_compiled(source, extent, starts @ source.strides, source.strides, sizes, targets, out)
        return
    for start, size, target in zip(starts.tolist(), sizes.tolist(), targets.tolist(), strict=True):
        out[box_slices(target, size)] = source[box_slices(start, size)]


def copy_boxes_from_bytes(
    source: np.ndarray,
    offsets: np.ndarray,
    strides: Sequence[int],
    sizes: np.ndarray,
    targets: np.ndarray,
    out: np.ndarray,
) -> None:
    """The same for boxes that start at these bytes of a flat source, in the type of ``out``."""
    if _suits_a_kernel(out):
        _copy_compiled(source, len(source), offsets, strides, sizes, targets, out)
        return
    for at, size, target in zip(offsets.tolist(), sizes.tolist(), targets.tolist(), strict=True):
        out[box_slices(target, size)] = np.ndarray(size, out.dtype, source, at, strides)


def box_slices(start: Sequence[int], size: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(first, first + count) for first, count in zip(start, size, strict=True))


def _suits_a_kernel(out: np.ndarray) -> bool:
    return compiled() is not None and out.flags.c_contiguous and not out.dtype.hasobject


def _copy_compiled(
    source: np.ndarray,
    extent: int,
    offsets: np.ndarray,
    strides: Sequence[int],
    sizes: np.ndarray,
    targets: np.ndarray,
    out: np.ndarray,
) -> None:
    if len(sizes) and (library := compiled()) is not None:
        copies = Copies.of(offsets, strides, sizes, targets, out)
        library.run("copy_boxes", out.nbytes, source, extent, *copies.arguments(out))
