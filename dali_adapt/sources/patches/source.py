"""The public face of patches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import Dataset

from ...errors import whole_number
from ...order.shuffle import EpochSeed
from ...rows.ranges import checked_rows
from ..argument_types import Index
from ..base import BuiltInSource
from ..readers.base import Reader
from ..wrappers import require_reader
from .grid import Size
from .reader import PatchReader


class Patches(BuiltInSource):
    """A source whose samples are boxes within one row, such as patches of a scan.

    From HDF5 files and arrays, only what lies under a box is read, so a row may be larger than
    memory. Rows may also differ in shape. Nothing is padded. Split the data for validation before
    cutting it, as in `Patches(Subset(scans, rows), size)`, so that no scan is on both sides.

    Args:
        source: A source or a `TensorDataset`, or a `Subset`, `ConcatDataset` or `StackDataset` of
            those.
        size: The box's length along each of a row's last axes. Earlier axes stay whole, and so does
            an axis with None, as in `(64, 64, None)`. A single number is for the last axis alone.
        fields: The fields to cut, by name, key or position. All are cut at the same place, and the
            others come whole with every box. None means every field of numbers with enough axes.
        step: The distance between boxes, as one number or one per axis of `size`. None means
            `size`, or 1 with `per_row`. The last box along an axis is flush with the edge, so it
            may overlap the one before it.
        per_row: The number of random boxes per row. `DaliLoader` chooses new ones in every epoch,
            while indexing always gives the same ones. With None, the samples are all boxes of the
            grid, row by row, with the last axis running fastest.

    Raises:
        TypeError: If `source` is another kind of Dataset, or a length is not an integer.
        ValueError: If a length is less than 1, `step` does not match `size`, or `fields` names an
            unknown field.
        DataError: If a row is smaller than a box or has too few axes, or if two fields differ in an
            axis that is cut.

    Examples:
        >>> import numpy as np
        >>> from dali_adapt import ArraySource, Patches
        >>> images = ArraySource(np.zeros((2, 3, 40, 50)))
        >>> grid = Patches(images, (32, 32))
        >>> len(grid), grid[0].shape
        (8, torch.Size([3, 32, 32]))
        >>> len(Patches(images, (32, 32), per_row=10))
        20
    """

    def __init__(
        self,
        source: Dataset[object],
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

    def corners(self, samples: Index) -> torch.Tensor:
        """Return where the boxes of some samples start in their rows, for stitching results.

        Args:
            samples: A sample's number, or a list, range, array, tensor or slice of such numbers.

        Returns:
            An int64 tensor of shape `(len(samples), len(size))`, or of shape `(len(size),)` for a
            single number. The corner is 0 along an axis that stays whole.

        Raises:
            ValueError: If the source was made with `per_row`, whose boxes change with the epoch.
            IndexError: If a number is out of range. The exception is a `DataError` too.

        Examples:
            >>> import numpy as np
            >>> from dali_adapt import ArraySource, Patches
            >>> grid = Patches(ArraySource(np.zeros((1, 40, 50))), (32, 32))
            >>> grid.corners(range(len(grid))).tolist()
            [[0, 0], [0, 18], [8, 0], [8, 18]]
        """
        if self._per_row is not None:
            raise ValueError(
                "corners() is for a grid, and with per_row the boxes change with every epoch. "
                "To stitch results together, make Patches without per_row."
            )
        reader = cast(PatchReader, self._own_reader())
        samples = range(reader.length)[samples] if isinstance(samples, slice) else samples
        single = _is_single(samples)
        numbers = checked_rows([samples] if single else samples, reader.length, "corners()")
        corners = torch.from_numpy(reader.grid.corners(numbers, EpochSeed()))
        return corners[0] if single else corners

    def _new_reader(self) -> Reader:
        return self._patches_of(require_reader(self._source, "Patches", checked_often=True))

    def _patches_of(self, inner: Reader) -> PatchReader:
        return PatchReader(inner, self._size, self._cut, self._step, self._per_row)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} of size {self._size} from {self._source!r})"


def _is_single(given: Any) -> bool:
    return not isinstance(given, (list, tuple, range)) and np.ndim(given) == 0


def _lengths(name: str, given: Any) -> Size:
    if _is_single(given):
        return (whole_number(name, given, least=1),)
    return tuple(n if n is None else whole_number(f"each {name}", n, least=1) for n in given)


def _steps(step: Any, size: Size, per_row: int | None) -> tuple[int, ...]:
    steps = (None,) * len(size) if step is None else _lengths("step", step)
    if _is_single(step):
        steps = steps[:1] * len(size)
    if len(steps) != len(size):
        raise ValueError(f"step must be one number, or one for each of size {size}, not {step!r}")
    defaults = [1 if per_row or length is None else length for length in size]
    return tuple(own or default for own, default in zip(steps, defaults, strict=True))


def _indices(inner: Reader, fields: Any) -> list[int]:
    listed = [fields] if isinstance(fields, (str, int, np.integer)) else list(fields)
    if not listed:
        raise ValueError("fields is empty: name at least one field to cut")
    return sorted({index for field in listed for index in inner.fields.indices_of(field, "fields")})
