"""Which of an HDF5 file's datasets are likely the training data, and what their rows are."""

from __future__ import annotations

import fnmatch
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from ...errors import DataError, nearest_first
from ...sources.hdf5.source import HDF5Source
from .hdf5_conventions import SPARSE
from .recipe import Choice, Recipe, split_names

_MOST_FIELDS, _MOST_GUESSES = 8, 20
_SMALLEST_IMAGE_SIDE = 16
_FEWEST_NUMBERED = 3
_DIFFERING = (
    "The datasets differ in shape between groups or files, so each is one sample, and a batch "
    "holds one. For larger batches, give them one size with a crop or a Resize, and then a Pad."
)
SPLIT = re.compile(r"(?<![a-z])(train|test|val|eval)", re.I)


RowsDiffer = Callable[[str, list[str]], bool]  # from a pattern of groups and names in them


class DatasetSummary(NamedTuple):
    pattern: str  # of its group, which stands for ``copies`` alike
    copies: int
    group: str  # the first of them
    name: str
    shape: tuple[int, ...] | None
    dtype: np.dtype[Any]
    layout: str
    role: str = ""  # what it is, if it is not data
    packed_by: tuple[str, ...] = ()
    dimension: Hashable = None  # of its first axis, where the file names one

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
    differ: bool = False  # in shape between segments, after their first axis

    @property
    def promise(self) -> tuple[bool, int]:
        return "train" in self.members[0].shown.lower(), sum(one.weight for one in self.members)

    def compared(self, rows_differ: RowsDiffer) -> _Set:
        """Datasets whose rows differ between segments can only be samples themselves."""
        names = [one.name for one in self.members]
        differ = names and self.axis != -1 and rows_differ(self.members[0].pattern, names)
        return _Set(self.members, None, True) if differ else self

    def recipe(self, data: str, fields: list[Any], group: str) -> Recipe:
        options: dict[str, Any] = {} if group == "/" else {"group": group.strip("/")}
        if self.axis != 0:
            options["axis"] = self.axis
        if any(one.packed_by for one in self.members):
            options["decode"] = True
        return Recipe(HDF5Source, (data,), fields, options, one_at_a_time=self.differ)


def guesses(
    data: str,
    found: list[DatasetSummary],
    choice: Choice,
    remarks: list[str],
    rows_differ: RowsDiffer,
) -> Iterator[Recipe]:
    """The likeliest first. ``remarks`` get what a user should know of each that is taken."""
    if packed := [one for one in found if one.packed_by and not one.role]:
        attributes = dict.fromkeys(name for one in packed for name in one.packed_by)
        remarks.append(
            f"Stored packed or with a fill value ({', '.join(attributes)}): "
            f"{nearest_first('', [one.shown for one in packed], most=5)}. With decode=True they "
            "come as their real values, with NaN where one is missing."
        )
    if choice.group is None:
        found = list(map(_from_its_family, found))
    else:
        found = list(_within(choice.group, found))
    if choice.fields:
        fields = split_names(choice.fields, {one.name for one in found})
        named = [one for one in found if any(f"{f}/".startswith(f"{one.name}/") for f in fields)]
        best = next(iter(_row_sets(named)), _Set([])).compared(rows_differ)
        group = best.members[0].pattern if best.members else choice.group or "/"
        remarks += [_DIFFERING] * best.differ
        yield best.recipe(data, fields, group)
        return
    if choice.group is not None and not found:
        raise DataError(f"No group {choice.group!r} with datasets was found. Try inspect.")
    sets = _row_sets(_without_numbered_samples([one for one in found if not one.role], remarks))
    sparse = sum(one.weight for one in found if one.role == SPARSE)
    if sets and sparse > sets[0].promise[1]:  # the rest only describes the matrix
        others = nearest_first("", [one.members[0].shown for one in sets], most=5)
        remarks.append(f"Smaller data beside the sparse matrix, for --group or --fields: {others}.")
        return
    for guessed in sets[:_MOST_GUESSES]:
        chosen = guessed.compared(rows_differ)
        fields = [field for one in chosen.members for field in _fields(one.name, one.dtype)]
        kept = fields if len(fields) <= _MOST_FIELDS else [*fields[: _MOST_FIELDS - 1], fields[-1]]
        for group in dict.fromkeys([chosen.members[0].pattern, chosen.members[0].group]):
            own = list(_remarks(chosen, sets, len(fields) - len(kept), group))
            remarks += own
            yield chosen.recipe(data, kept, group)
            remarks[:] = [remark for remark in remarks if remark not in own]


def _remarks(chosen: _Set, sets: list[_Set], left_out: int, group: str) -> Iterator[str]:
    if left_out:
        yield f"{left_out:,} more field(s) have the same rows. Choose with --fields."
    volumes = sum(len(one.shape or ()) > 2 for one in chosen.members)
    is_one_family = len({re.sub(r"[0-9]+", "", one.name) for one in chosen.members}) == 1
    if is_one_family and (left_out or volumes >= _FEWEST_NUMBERED) and chosen.axis is not None:
        yield (
            "If each of these numbered datasets is one sample, they are not rows. Read them with a "
            "Source of your own, or put each in a group and pass axis=None."
        )
    if chosen.differ:
        yield _DIFFERING
    if group != (first := chosen.members[0]).pattern:
        yield (
            f"Only the first of the {first.copies:,} groups {first.pattern!r} is loaded, since "
            "they cannot be joined."
        )
    if "*" in group and chosen.axis == 0:
        yield "The rows of all groups are joined. If each group is one sample, pass axis=None."
    if others := [one.members[0].shown for one in sets if one.members is not chosen.members]:
        yield f"Other data, for --group or --fields: {nearest_first('', others, most=5)}."


def _without_numbered_samples(
    found: list[DatasetSummary], remarks: list[str]
) -> list[DatasetSummary]:
    """Of vol0, vol1 and so on, whose lengths differ, any guess would load only a few."""
    families = defaultdict(list)
    for one in found:
        if one.shape:
            pattern = posixpath.join(one.pattern, re.sub(r"[0-9]+", "*", one.name))
            families[pattern, len(one.shape or ()), one.dtype].append(one)
    lengths = {key: [(m.shape or ())[0] for m in members] for key, members in families.items()}
    # Datasets of one axis count only as the labels of others: x0 to x7, and y0 to y7.
    of_arrays = [own for (_, axes, _), own in lengths.items() if axes > 1]
    left_out: set[str] = set()
    for key, members in families.items():
        pattern, own = key[0], lengths[key]
        if len(own) >= _FEWEST_NUMBERED and len(set(own)) > 1 and own in of_arrays:
            left_out.update(one.shown for one in members)
            remarks.append(
                f"{pattern!r} are {len(members):,} datasets of differing shapes, and a field is "
                "one dataset in each group. If each is a sample, put each in a group of its own "
                "and pass axis=None. If each holds rows, join their sources in a ConcatDataset."
            )
    return [one for one in found if one.shown not in left_out]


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
            split = SPLIT.search(one.name)
            by_place[one.pattern, split and split[0].lower()].setdefault(one.name, one)
    sets = [made for members in by_place.values() for made in _sets_of(list(members.values()))]
    return sorted(sets, key=lambda one: one.promise, reverse=True)


def _sets_of(members: list[DatasetSummary]) -> list[_Set]:
    shapes = [one.shape or () for one in members]
    by_length = defaultdict(list)
    are_named = all(one.dimension is not None for one in members if one.shape)
    for one, shape in zip(members, shapes, strict=True):
        by_length[shape[:1], one.dimension if are_named else None].append(one)
    if not any(shapes) or (
        members[0].copies > 1 and (len(by_length) > 1 or _is_a_picture(members))
    ):
        return [_Set(members, None)]
    if (
        not are_named
        and len(by_length) == len(members) > 1
        and len({shape[-1:] for shape in shapes}) == 1
    ):
        return [_Set(members, -1)]  # as MATLAB writes them
    return [_Set(alike) for (length, _), alike in by_length.items() if any(length)]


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
