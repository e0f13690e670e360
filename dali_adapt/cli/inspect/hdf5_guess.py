"""Which of an HDF5 file's datasets are likely the training data, and what their rows are."""

from __future__ import annotations

import fnmatch
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...errors import DataError, nearest_first
from ...sources.hdf5.find import ITSELF
from ...sources.hdf5.source import HDF5Source
from ...sources.patches.source import Patches
from . import hdf5_samples as samples
from .hdf5_conventions import SPARSE
from .hdf5_probe import Probe
from .hdf5_summary import SPLIT, DatasetSummary
from .recipe import Choice, Recipe, Wrapper, split_names

_MOST_FIELDS, _MOST_LABELS, _MOST_GUESSES = 8, 4, 20
_MOST_LISTED = 5
_SMALLEST_IMAGE_SIDE = 16
_PATCHES_IN_A_ROW, _PATCHES_IN_A_BATCH = 16, 8
_TRAINING_COUNTS = 20  # times its size
_DIFFERING = (
    "The {} differ in shape between groups or files, so a batch holds one. For larger batches, "
    "give them one size with a crop or a Resize{}."
)
_PATCHES = (
    "These look like volumes, so a sample is a box within one, drawn afresh each epoch. Without "
    "per_row, the boxes lie on a grid that covers each volume."
)


class _Set(NamedTuple):
    """Datasets that have the same rows."""

    members: list[DatasetSummary]
    axis: int | None = 0
    differ: bool = False  # in shape between segments, beyond what Pad can even out
    patch: tuple[int, ...] = ()

    @property
    def weight(self) -> int:
        return sum(one.weight for one in self.members)

    @property
    def promise(self) -> int:
        """The training split goes first, unless it is a mere list of names or numbers."""
        return self.weight * (_TRAINING_COUNTS if "train" in self.members[0].shown.lower() else 1)

    @property
    def remarks(self) -> list[str]:
        if self.patch:
            return [_PATCHES]
        words = ("datasets", ", and then a Pad") if self.axis is None else ("rows", "")
        return [_DIFFERING.format(*words)] if self.differ else []

    def compared(self, probe: Probe) -> _Set:
        """With what only a look at the other groups and files can tell."""
        if not self.members or self.axis not in (0, None):
            return self
        main = self.members[0]
        if probe.file_count > 1 and samples.is_a_map(main):
            return _Set([one for one in self.members if samples.is_a_map(one)], None)
        shapes = probe.shapes(main.pattern, [one.name for one in self.members])
        differ = any(len({shape[1:] for shape in seen}) > 1 for seen in shapes.values())
        # Slices of k-space, time steps and an episode's steps stay samples, whatever their shape.
        has_rows = main.dtype.kind == "c" or samples.time_axis(main) is not None
        has_rows = has_rows or any(map(samples.is_actions, self.members))
        axis = None if differ and not has_rows else self.axis
        return _Set(self.members, axis, differ, samples.patch_size(main, shapes[main.name], axis))

    def recipe(self, data: str, fields: list[Any], group: str) -> Recipe:
        options: dict[str, Any] = {} if group == "/" else {"group": group.strip("/")}
        if self.axis != 0:
            options["axis"] = self.axis
        if any(one.packed_by for one in self.members):
            options["decode"] = True
        if self.patch:
            patches = Wrapper(
                Patches, (self.patch,), {"per_row": _PATCHES_IN_A_ROW}, _PATCHES_IN_A_BATCH
            )
            return Recipe(HDF5Source, (data,), fields, options, wrapper=patches)
        return Recipe(HDF5Source, (data,), fields, options, one_at_a_time=self.differ)


def guesses(
    data: str,
    found: list[DatasetSummary],
    choice: Choice,
    remarks: list[str],
    probe: Probe,
) -> Iterator[Recipe]:
    """The likeliest first. ``remarks`` get what a user should know of each that is taken."""
    if packed := [one for one in found if one.packed_by and not one.role]:
        attributes = dict.fromkeys(name for one in packed for name in one.packed_by)
        remarks.append(
            f"Stored packed or with a fill value ({', '.join(attributes)}): "
            f"{_some_of([one.shown for one in packed])}. With decode=True they "
            "come as their real values, with NaN where one is missing."
        )
    if choice.group is None:
        found = _from_their_anchor(list(map(_from_its_family, found)))
    else:
        found = list(_within(choice.group, found))
    if choice.fields:
        fields = split_names(choice.fields, {one.name for one in found})
        named = [one for one in found if any(f"{f}/".startswith(f"{one.name}/") for f in fields)]
        best = next(iter(_row_sets(named)), _Set([])).compared(probe)
        group = best.members[0].pattern if best.members else choice.group or "/"
        remarks += best.remarks
        yield best.recipe(data, fields, group)
        return
    if choice.group is not None and not found:
        raise DataError(f"No group {choice.group!r} with datasets was found. Try inspect.")
    sets = _row_sets(_without_paired_datasets([one for one in found if not one.role], remarks))
    sparse = sum(one.weight for one in found if one.role == SPARSE)
    if sets and sparse > sets[0].weight:  # the rest only describes the matrix
        others = _some_of([one.members[0].shown for one in sets])
        remarks.append(f"Smaller data beside the sparse matrix, for --group or --fields: {others}.")
        return
    for guessed in sets[:_MOST_GUESSES]:
        chosen = guessed.compared(probe)
        main = chosen.members[0]
        fields = [field for one in chosen.members for field in _fields(one.name, one.dtype)]
        kept = fields if len(fields) <= _MOST_FIELDS else _first_fields(fields, chosen)
        notes = list(_remarks(chosen, fields, len(fields) - len(kept)))
        if rest := [one.members[0].shown for one in sets if one is not guessed]:
            notes.append(f"Other data, for --group or --fields: {_some_of(rest)}.")
        if chosen.axis is None:
            kept += probe.labels(main.pattern, [main.name])[:_MOST_LABELS]
        alone = (
            f"Only the first of the {main.copies:,} groups {main.pattern!r} is loaded, since they "
            "cannot be joined."
        )
        for group in dict.fromkeys([main.pattern, main.group]):
            own = notes if group == main.pattern else [alone, *notes]
            remarks += own
            yield chosen.recipe(data, kept, group)
            remarks[:] = [remark for remark in remarks if remark not in own]


def _some_of(names: list[str]) -> str:
    return nearest_first("", names, most=_MOST_LISTED)


def _first_fields(fields: list[str], chosen: _Set) -> list[str]:
    """The largest, and the one that is likely the target."""
    actions = [one.name for one in chosen.members if samples.is_actions(one)]
    target = next((name for name in actions if name in fields), fields[-1])
    return [*[name for name in fields if name != target][: _MOST_FIELDS - 1], target]


def _remarks(chosen: _Set, fields: list[str], left_out: int) -> Iterator[str]:
    if left_out:
        yield f"{left_out:,} more field(s) have the same rows. Choose with --fields."
    is_one_family = len({re.sub(r"[0-9]+", "", one.name) for one in chosen.members}) == 1
    if is_one_family and left_out and chosen.axis is not None:
        yield (
            "If each of these numbered datasets is one sample, match them with a wildcard in "
            f"group=, and pass {ITSELF!r} as the field and axis=None."
        )
    yield from chosen.remarks
    if chosen.members[0].name == ITSELF:
        yield "Each dataset is one sample. If each holds rows, leave out axis=None to join them."
    elif chosen.axis is not None and not chosen.patch:
        yield from samples.next_steps(chosen.members, fields)


def _without_paired_datasets(
    found: list[DatasetSummary], remarks: list[str]
) -> list[DatasetSummary]:
    """Of x0 to x7 beside y0 to y7, a source takes either, so any guess would lose one."""
    by_place = defaultdict(list)
    for one in found:
        if one.name == ITSELF:
            split = SPLIT.search(one.pattern)
            place = posixpath.dirname(one.pattern), one.copies, split[0] if split else None
            by_place[place].append(one.pattern)
    paired = [patterns for patterns in by_place.values() if len(patterns) > 1]
    for patterns in paired:
        sources = (f"HDF5Source(path, {ITSELF!r}, group={one!r})" for one in patterns[:2])
        remarks.append(
            f"{_some_of(patterns)} are numbered datasets that go together. Load "
            f"them with StackDataset({', '.join(sources)}), adding axis=None to each source if a "
            "dataset is one sample."
        )
    return [one for one in found if not any(one.pattern in patterns for patterns in paired)]


def _from_their_anchor(found: list[DatasetSummary]) -> list[DatasetSummary]:
    """Observations lie in groups below an episode's actions, and labels below a volume."""
    single = (one for one in found if "*" not in one.pattern)
    anchor = next(
        (one for one in single if samples.is_actions(one) or samples.is_a_volume(one)), None
    )
    if anchor is None:
        return found
    start = anchor.pattern.rstrip("/") + "/"
    return [
        _named_from(one, start.count("/"))._replace(pattern=anchor.pattern, group=anchor.group)
        if one.pattern.startswith(start) and "*" not in one.pattern
        else one
        for one in found
    ]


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
        if len(levels) < len(wanted) or not all(fit):
            continue
        if one.name == ITSELF and one.pattern.count("/") >= len(wanted):
            own = one.pattern.split("/")[len(wanted) :]  # the group holds the datasets
            yield one._replace(pattern="/".join([*wanted, *own]))
        else:
            pattern = "/".join(wanted) or "/"
            copies = one.copies if "*" in pattern else 1
            yield _named_from(one, len(wanted))._replace(
                pattern=pattern, group=pattern, copies=copies
            )


def _named_from(one: DatasetSummary, depth: int) -> DatasetSummary:
    levels = one.group.rstrip("/").split("/")
    return one._replace(group="/".join(levels[:depth]), name="/".join([*levels[depth:], one.name]))


def _row_sets(found: list[DatasetSummary]) -> list[_Set]:
    by_place: dict[tuple[str, str], dict[str, DatasetSummary]] = defaultdict(dict)
    for one in sorted(found, key=lambda one: -one.weight):
        if one.shape is not None and not one.name.startswith("@"):
            by_place[one.pattern, one.split].setdefault(one.name, one)
    sets = [made for members in by_place.values() for made in _sets_of(list(members.values()))]
    return sorted(sets, key=lambda one: one.promise, reverse=True)


def _sets_of(members: list[DatasetSummary]) -> list[_Set]:
    sides = (members[0].shape or ())[-3:]  # a volume's labels may well outweigh it
    members.sort(key=lambda one: not (samples.is_a_volume(one) and (one.shape or ())[-3:] == sides))
    shapes = [one.shape or () for one in members]
    by_length = defaultdict(list)
    are_named = all(one.dimension is not None for one in members if one.shape)
    for one, shape in zip(members, shapes, strict=True):
        by_length[shape[:1], one.dimension if are_named else None].append(one)
    main, beside_main = members[0], next(iter(by_length.values()))
    if any(map(samples.is_actions, beside_main)):
        return [_Set(beside_main)]
    if (axis := samples.time_axis(main)) is not None and axis > 0:
        return [_Set([one for one in members if samples.time_axis(one) == axis], axis)]
    if main.name == ITSELF or samples.is_an_event(main) or not any(shapes):
        return [_Set(members, None)]
    if main.copies > 1 and (len(by_length) > 1 or _is_a_picture(members)):
        return [_Set(members, None)]
    if samples.is_a_volume(main) and not are_named and shapes[0][:1] not in shapes:
        return [_Set([one for one in members if (one.shape or ())[-3:] == shapes[0][-3:]], None)]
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
