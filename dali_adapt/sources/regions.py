"""The ``region=`` argument: the same part of every row of a field."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError, nearest_first
from ..rows.fields import Fields

# Plain, hashable data, with an entry for each axis that the user named: ("...",), ("at", index),
# ("slice", start, stop, step), ("list", indices) or ("mask", length, indices).
RegionSpec = tuple[tuple[Any, ...], ...]

_REST = ("...",)
_WHOLE = ("slice", None, None, 1)
_ONE_REGION = "A source has one region for a dataset; join two sources with StackDataset."
_EXAMPLE = '{"t2m": np.s_[40:104, 100:164]}'


class Region(NamedTuple):
    """A region of rows of one shape. Each axis is indexed by itself, as in h5py and xarray."""

    # For each axis of a stored row, the indices that are taken: at least one, and none negative.
    # An array may be in any order and have repeats, and a range may step backwards.
    picks: tuple[range | np.ndarray, ...]
    shape: tuple[int, ...]  # of a delivered row, which lacks the axes that an integer picked from
    kept: tuple[int, ...]  # the other axes


def parse_regions(region: Any, fields: Fields) -> dict[str, RegionSpec]:
    """Check what can be checked without the data. The result goes by the stored names."""
    if region is None:
        return {}
    if not isinstance(region, Mapping):
        raise TypeError(
            f"region must be a dict from a field to slices of one row, such as {_EXAMPLE}, "
            f"not {region!r:.80}"
        )
    specs: dict[str, RegionSpec] = {}
    for field, index in region.items():
        spec = _parse(index, f"region[{field!r}]")
        for name in _names_of(field, fields):
            if specs.setdefault(name, spec) != spec:
                raise ValueError(f"region has two regions for {name!r}. {_ONE_REGION}")
    return specs


def _names_of(field: Any, fields: Fields) -> list[str]:
    """A key of a dict batch stands for its names."""
    if field not in fields.keys:
        if field not in (names := fields.names()):
            listed = nearest_first(str(field), names)
            raise ValueError(f"region names {field!r}, which is not among the fields: {listed}")
        return [field]
    index = fields.keys.index(field)
    names, others = fields.names([index]), [n for n in range(len(fields)) if n != index]
    for name in set(names).intersection(fields.names(others)):
        raise ValueError(f"region names {field!r}, but {name!r} is read twice. {_ONE_REGION}")
    return names


def select(values: np.ndarray, picks: Sequence[range | np.ndarray | None]) -> np.ndarray:
    """Each axis by itself. None keeps one whole."""
    for axis, pick in enumerate(picks):
        values = values if pick is None else values.take(np.asarray(pick), axis)
    return values


def value_under(spec: RegionSpec, value: np.ndarray, label: str) -> np.ndarray:
    """For one row that is in memory already."""
    region = resolve(spec, value.shape, label)
    return select(value, region.picks).reshape(region.shape)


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
    kept = tuple(axis for axis, entry in enumerate(entries) if entry[0] != "at")
    return Region(tuple(picks), tuple(len(picks[axis]) for axis in kept), kept)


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
    if -1 in indices:
        raise ValueError(
            f"{name} has -1 at place {indices.index(-1)} of a list, which is what pandas' "
            "get_indexer gives for a name that it lacks. Leave that name out. If you mean the last "
            "entry, count it from the front."
        )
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
