"""The public face of patches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from ...errors import whole_number
from ...order.shuffle import EpochSeed
from ...rows.ranges import checked_rows
from ..base import BuiltInSource
from ..readers.base import Reader
from ..wrappers import require_reader
from .grid import Size
from .reader import PatchReader


class Patches(BuiltInSource):
    """Samples that are boxes within one row, such as patches of a volume.

    Only what lies under a box is read, so rows may exceed memory. They may also differ in shape.

    Args:
        source: A source, or a Subset, ConcatDataset or StackDataset of sources.
        size: The box's length along each of a row's last axes. None keeps an axis whole, and so
            are any axes before these.
        fields: The fields to cut, by name or position. The others come whole. The default is all
            that have enough axes.
        step: The distance between boxes, for all axes or for each. The default is ``size``, or 1
            with ``per_row``. The last box along an axis is flush with the edge.
        per_row: Each epoch of a DaliLoader draws so many fresh boxes from each row. Without it,
            the samples are the whole grid, row by row, with the last axis running fastest.

    Raises:
        DataError: A row is smaller than a box, or fields disagree in an axis that is cut.

    Example:
        >>> from dali_adapt import ArraySource
        >>> patches = Patches(ArraySource(np.zeros((2, 3, 40, 50))), (32, 32))
        >>> len(patches), patches[0].shape
        (8, torch.Size([3, 32, 32]))
        >>> patches.corners(range(4)).tolist()
        [[0, 0], [0, 18], [8, 0], [8, 18]]
    """

    def __init__(
        self,
        source: Any,
        size: int | Sequence[int | None],
        *,
        fields: str | int | Sequence[str | int] | None = None,
        step: int | Sequence[int | None] | None = None,
        per_row: int | None = None,
    ) -> None:
        inner = require_reader(source, "Patches", checked_often=True)
        super().__init__(inner.fields.as_argument())
        self._source = source
        self._size = _lengths("size", size)
        if not any(self._size):
            raise ValueError(f"size must give a length for at least one axis, not {size!r}")
        self._per_row = None if per_row is None else whole_number("per_row", per_row, least=1)
        self._step = _steps(step, self._size, self._per_row)
        self._cut = None if fields is None else _indices(inner, fields)
        self._source_reader = self._patches_of(inner)

    def corners(self, samples: Any) -> torch.Tensor:
        """Where the boxes of these samples start in their rows, for stitching results together.

        Args:
            samples: A sample's number, or a list, range, array or slice of them.

        Returns:
            An int64 tensor with an entry for each axis of ``size``, and a line for each sample
            unless a single number was given.

        Raises:
            ValueError: With ``per_row``, since those boxes change with the epoch.
        """
        if self._per_row is not None:
            raise ValueError(
                "corners() is for a grid, and with per_row the boxes change with every epoch. "
                "To stitch results together, make Patches without per_row."
            )
        reader = cast(PatchReader, self._own_reader())
        samples = range(reader.length)[samples] if isinstance(samples, slice) else samples
        single = not isinstance(samples, (list, tuple, range)) and np.ndim(samples) == 0
        numbers = checked_rows([samples] if single else samples, reader.length, "corners()")
        corners = torch.from_numpy(reader.grid.corners(numbers, EpochSeed()))
        return corners[0] if single else corners

    def _new_reader(self) -> Reader:
        return self._patches_of(require_reader(self._source, "Patches", checked_often=True))

    def _patches_of(self, inner: Reader) -> PatchReader:
        return PatchReader(inner, self._size, self._cut, self._step, self._per_row)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} of size {self._size} from {self._source!r})"


def _lengths(name: str, given: Any) -> Size:
    if not isinstance(given, (list, tuple)) and not np.ndim(given):
        return (whole_number(name, given, least=1),)
    return tuple(n if n is None else whole_number(f"each {name}", n, least=1) for n in given)


def _steps(step: Any, size: Size, per_row: int | None) -> tuple[int, ...]:
    steps = (None,) * len(size) if step is None else _lengths("step", step)
    if not isinstance(step, (list, tuple)) and not np.ndim(step):
        steps = steps[:1] * len(size)
    if len(steps) != len(size):
        raise ValueError(f"step must be one number, or one for each of size {size}, not {step!r}")
    return tuple(own or (1 if per_row else n or 1) for own, n in zip(steps, size, strict=True))


def _indices(inner: Reader, fields: Any) -> list[int]:
    listed = [fields] if isinstance(fields, (str, int, np.integer)) else list(fields)
    if not listed:
        raise ValueError("fields is empty: name at least one field to cut")
    return sorted({index for field in listed for index in inner.fields.indices_of(field, "fields")})
