"""The ``region=`` argument: the same part of every row of a field."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError, nearest_first

# Plain, hashable data, with an entry for each axis that the user named: ("...",), ("at", index),
# ("slice", start, stop, step), ("list", indices) or ("mask", length, indices).
RegionSpec = tuple[tuple[Any, ...], ...]

_REST = ("...",)
_WHOLE = ("slice", None, None, 1)
_EXAMPLE = '{"t2m": np.s_[40:104, 100:164]}'


class Region(NamedTuple):
    """A region of rows of one shape. Each axis is indexed by itself, as in h5py and xarray."""

    # For each axis of a stored row, the indices that are taken: at least one, and none negative.
    # An array may be in any order and have repeats, and a range may step backwards.
    picks: tuple[range | np.ndarray, ...]
    shape: tuple[int, ...]  # of a delivered row, which lacks the axes that an integer picked from


def parse_regions(region: Any, names: Collection[str]) -> dict[str, RegionSpec]:
    """Check what can be checked without the data. ``names`` are those of the fields."""
    if region is None:
        return {}
    if not isinstance(region, Mapping):
        raise TypeError(
            f"region must be a dict from a field to slices of one row, such as {_EXAMPLE}, "
            f"not {region!r:.80}"
        )
    for name in region:
        if name not in names:
            listed = nearest_first(str(name), names)
            raise ValueError(f"region names {name!r}, which is not among the fields: {listed}")
    return {name: _parse(index, f"region[{name!r}]") for name, index in region.items()}


def resolve(spec: RegionSpec, row_shape: tuple[int, ...], label: str) -> Region:
    """``label`` names the file and the field, as in "dataset '/x' of 'a.h5'"."""

    def misfit(cause: str) -> DataError:
        return DataError(
            f"The region does not fit the {label}, whose rows have shape {row_shape}: {cause}. "
            "Change region=, which indexes one row and so leaves out the sample axis."
        )

    named = len(spec) - (_REST in spec)
    if named > len(row_shape):
        raise misfit(f"it has indices for {named} {'axis' if named == 1 else 'axes'}")
    at = spec.index(_REST) if _REST in spec else len(spec)
    entries = (*spec[:at], *[_WHOLE] * (len(row_shape) - named), *spec[at + 1 :])
    picks = []
    for axis, (entry, size) in enumerate(zip(entries, row_shape, strict=True)):
        if cause := _why_outside(entry, size):
            raise misfit(f"axis {axis} has {size:,} entries, but {cause}")
        picks.append(pick := _pick(entry, size))
        if not len(pick):
            raise misfit(f"it takes nothing from axis {axis}")
    kept = (pick for pick, entry in zip(picks, entries, strict=True) if entry[0] != "at")
    return Region(tuple(picks), tuple(map(len, kept)))


def _parse(index: Any, name: str) -> RegionSpec:
    spec = tuple(_entry(one, name) for one in (index if isinstance(index, tuple) else [index]))
    if spec.count(_REST) > 1:
        raise ValueError(f"{name} has more than one '...'. Write ':' for a whole axis.")
    if sum(entry[0] in ("list", "mask") for entry in spec) > 1:
        raise ValueError(f"{name} has lists for several axes. Give slices for all but one.")
    return spec


def _entry(index: Any, name: str) -> tuple[Any, ...]:
    if index is Ellipsis:
        return _REST
    if isinstance(index, slice):
        start, stop, step = (
            None if bound is None else _integer(bound, name)
            for bound in (index.start, index.stop, index.step)
        )
        if step == 0:
            raise ValueError(f"{name} has a slice with a step of 0. Give another step.")
        return ("slice", start, stop, step or 1)
    if np.ndim(index) == 0:
        return ("at", _integer(index, name))
    listed = np.asarray(index)
    if listed.ndim != 1 or (listed.size and listed.dtype.kind not in "biu"):
        raise TypeError(
            f"{name} takes a flat list of integers or of booleans for an axis, not {index!r:.80}. "
            "Give positions, not names or coordinates."
        )
    is_mask = listed.dtype.kind == "b"
    indices = tuple((np.flatnonzero(listed) if is_mask else listed).tolist())
    if not indices:
        raise ValueError(f"{name} has a list that selects nothing. Select at least one index.")
    return ("mask", len(listed), indices) if is_mask else ("list", indices)


def _integer(value: Any, name: str) -> int:
    if isinstance(value, (bool, np.bool_)) or not hasattr(value, "__index__"):
        raise TypeError(
            f"{name} takes slices, integers, '...' and one list of indices, as in {_EXAMPLE}, not "
            f"{value!r:.80}. Give positions, not names or coordinates."
        )
    return operator.index(value)


def _why_outside(entry: tuple[Any, ...], size: int) -> str:
    kind, first = entry[:2]
    if kind == "mask":
        return "" if first == size else f"the mask has {first:,}"
    if kind == "slice":  # NumPy would clip it, and so give smaller rows than were asked for
        beyond = [bound for bound in entry[1:3] if bound is not None and abs(bound) > size]
        return f"the slice reaches to {beyond[-1]}" if beyond else ""
    ends = (first,) if kind == "at" else (min(first), max(first))
    beyond = [index for index in ends if not -size <= index < size]
    return f"it asks for index {beyond[-1]}" if beyond else ""


def _pick(entry: tuple[Any, ...], size: int) -> range | np.ndarray:
    if entry[0] == "slice":
        return range(size)[slice(*entry[1:])]
    if entry[0] == "at":
        return range(entry[1] % size, entry[1] % size + 1)
    return np.array(entry[-1], np.int64) % size
