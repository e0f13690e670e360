"""Which of an HDF5 file's datasets are likely the training data, and what their rows are."""

from __future__ import annotations

import fnmatch
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from ...errors import DataError, nearest_first
from ...sources.hdf5.source import HDF5Source
from .recipe import Choice, Recipe, split_names

_MOST_FIELDS, _MOST_GUESSES = 8, 20
_SMALLEST_IMAGE_SIDE = 16
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|eval)", re.I)


class DatasetSummary(NamedTuple):
    pattern: str  # of its group, which stands for ``copies`` alike
    copies: int
    group: str  # the first of them
    name: str
    shape: tuple[int, ...] | None
    dtype: np.dtype[Any]
    layout: str

    @property
    def size(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape) * self.dtype.itemsize

    @property
    def shown(self) -> str:
        return posixpath.join(self.pattern, self.name)

    @property
    def weight(self) -> int:
        """Variable-length values are larger than their references."""
        return (
            self.size
            * self.copies
            * (64 if self.dtype.hasobject and not h5py.check_string_dtype(self.dtype) else 1)
        )


class _Set(NamedTuple):
    """Datasets that have the same rows."""

    members: list[DatasetSummary]
    axis: int | None = 0

    @property
    def promise(self) -> tuple[bool, int]:
        return "train" in self.members[0].shown.lower(), sum(one.weight for one in self.members)

    def options(self, group: str) -> dict[str, Any]:
        named = {} if group == "/" else {"group": group.strip("/")}
        return named if self.axis == 0 else {**named, "axis": self.axis}


def guesses(
    data: str, found: list[DatasetSummary], choice: Choice, remarks: list[str]
) -> Iterator[Recipe]:
    """The likeliest first. ``remarks`` get what a user should know of each that is taken."""
    if choice.group is None:
        found = list(map(_from_its_family, found))
    else:
        found = list(_within(choice.group, found))
    if choice.fields:
        fields = split_names(choice.fields, {one.name for one in found})
        named = [one for one in found if any(f"{f}/".startswith(f"{one.name}/") for f in fields)]
        best = next(iter(_row_sets(named)), _Set([]))
        group = best.members[0].pattern if best.members else choice.group or "/"
        yield Recipe(HDF5Source, (data,), fields, best.options(group))
        return
    if choice.group is not None and not found:
        raise DataError(f"No group {choice.group!r} with datasets was found. Try inspect.")
    sets = _row_sets(found)
    for chosen in sets[:_MOST_GUESSES]:
        fields = [field for one in chosen.members for field in _fields(one.name, one.dtype)]
        kept = fields if len(fields) <= _MOST_FIELDS else [*fields[: _MOST_FIELDS - 1], fields[-1]]
        for group in dict.fromkeys([chosen.members[0].pattern, chosen.members[0].group]):
            own = list(_remarks(chosen, sets, len(fields) - len(kept), group))
            remarks += own
            yield Recipe(HDF5Source, (data,), kept, chosen.options(group))
            remarks[:] = [remark for remark in remarks if remark not in own]


def _remarks(chosen: _Set, sets: list[_Set], left_out: int, group: str) -> Iterator[str]:
    if left_out:
        yield f"{left_out:,} more field(s) have the same rows. Choose with --fields."
    if len({re.sub(r"[0-9]+", "", one.name) for one in chosen.members}) == 1 and left_out:
        yield (
            "If each of these numbered datasets is one sample, they are not rows. Read them with a "
            "Source of your own, or put each in a group and pass axis=None."
        )
    if "*" in group and chosen.axis == 0:
        yield "The rows of all groups are joined. If each group is one sample, pass axis=None."
    if others := [one.members[0].shown for one in sets if one is not chosen]:
        yield f"Other data, for --group or --fields: {nearest_first('', others, most=5)}."


def _from_its_family(one: DatasetSummary) -> DatasetSummary:
    """Named from the numbered group that it lies in, however deep."""
    levels = one.pattern.split("/")
    depth = max((place + 1 for place, level in enumerate(levels) if "*" in level), default=0)
    return _named_from(one, depth)._replace(pattern="/".join(levels[:depth])) if depth else one


def _within(group: str, found: list[DatasetSummary]) -> Iterator[DatasetSummary]:
    wanted = ["", *filter(None, group.split("/"))]
    for one in found:
        levels = list(zip(wanted, one.pattern.rstrip("/").split("/"), strict=False))
        fit = (a == b or fnmatch.fnmatchcase(a, b) or fnmatch.fnmatchcase(b, a) for a, b in levels)
        if len(levels) == len(wanted) and all(fit):
            pattern = "/".join(wanted) or "/"
            copies = one.copies if "*" in pattern else 1
            yield _named_from(one, len(wanted))._replace(
                pattern=pattern, group=pattern, copies=copies
            )


def _named_from(one: DatasetSummary, depth: int) -> DatasetSummary:
    levels = one.group.rstrip("/").split("/")
    return one._replace(group="/".join(levels[:depth]), name="/".join([*levels[depth:], one.name]))


def _row_sets(found: list[DatasetSummary]) -> list[_Set]:
    by_place = defaultdict(dict)  # type: ignore[var-annotated]
    for one in sorted(found, key=lambda one: -one.weight):
        if one.shape is not None and not one.name.startswith("@"):
            split = _SPLIT.search(one.name)
            by_place[one.pattern, split and split[0].lower()].setdefault(one.name, one)
    sets = [made for members in by_place.values() for made in _sets_of(list(members.values()))]
    return sorted(sets, key=lambda one: one.promise, reverse=True)


def _sets_of(members: list[DatasetSummary]) -> list[_Set]:
    shapes = [one.shape or () for one in members]
    by_length = defaultdict(list)
    for one, shape in zip(members, shapes, strict=True):
        by_length[shape[:1]].append(one)
    if not any(shapes) or (
        members[0].copies > 1 and (len(by_length) > 1 or _is_a_picture(members))
    ):
        return [_Set(members, None)]
    if len(by_length) == len(members) > 1 and len({shape[-1:] for shape in shapes}) == 1:
        return [_Set(members, -1)]  # as MATLAB writes them
    return [_Set(alike) for length, alike in by_length.items() if any(length)]


def _is_a_picture(members: list[DatasetSummary]) -> bool:
    """Whether the datasets of one group are an image, and perhaps its mask."""
    sides = {tuple(n for n in one.shape or () if n >= _SMALLEST_IMAGE_SIDE) for one in members}
    few_axes = all(len(one.shape or ()) <= 3 for one in members)
    return few_axes and list(map(len, sides)) == [2] and any(m.dtype.kind in "ub" for m in members)


def _fields(name: str, dtype: np.dtype[Any]) -> Iterator[str]:
    if not dtype.base.names:
        yield name
    for member in dtype.base.names or ():
        yield from _fields(f"{name}/{member}", dtype.base[member])
