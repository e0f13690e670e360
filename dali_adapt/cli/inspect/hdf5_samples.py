"""What a sample is in the files of robotics, physics, imaging and weather, told by their habits."""

from __future__ import annotations

import fnmatch
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from ...sources.hdf5.find import ITSELF
from .hdf5_summary import DatasetSummary, numbered_pattern

_ACTIONS = re.compile(r"actions?", re.I)
_EVENT = re.compile(r"(?<![a-z])(event|evt|jet|shower|graph|molecule|cloud)s?(?![a-z])", re.I)
_EVENT_NUMBER = re.compile(r"(.*/)?(event|evt)_?(id|no|num|number|idx|index)", re.I)
_VOLUME = re.compile(r"(?<![a-z])(raw|vol|volumes?|ct|mri|t1|t2|flair)(?![a-z])", re.I)
_TIME = re.compile(r"(.*_)?time(_.*|\d*)", re.I)
_SPACE = re.compile(r"r?(lat|lon)|latitude|longitude|[xy]|p?lev|(pressure_)?level|depth", re.I)

_FEWEST_NUMBERED, _MOST_PAIRED, _MOST_FIELD_NAMES = 3, 4, 32
_SMALLEST_SIDE, _PATCH_SIDE, _MOST_CHANNELS = 32, 64, 8


def is_actions(one: DatasetSummary) -> bool:
    return bool(one.shape and _ACTIONS.fullmatch(one.name))


def is_an_event(one: DatasetSummary) -> bool:
    """Whether it lies in one of many groups that are each a set of hits, particles or points."""
    return one.copies > 1 and bool(_EVENT.search(one.pattern))


def is_a_volume(one: DatasetSummary) -> bool:
    """Only its name tells a volume from a stack of images."""
    shape = one.shape or ()
    has_its_axes = len(shape) == 3 or (len(shape) == 4 and shape[0] <= _MOST_CHANNELS)
    return has_its_axes and min(shape[-3:]) >= _SMALLEST_SIDE and bool(_VOLUME.search(one.shown))


def patch_size(
    one: DatasetSummary, shapes: Collection[tuple[int, ...]], axis: int | None
) -> tuple[int, ...]:
    """Of the boxes to cut from a field that has these shapes. Empty where rows serve better."""
    row_axes = min(map(len, shapes), default=0) - (axis is not None)
    if row_axes < 3 or axis == -1 or one.axis_names or one.dtype.kind not in "biuf":
        return ()
    least = [min(shape[n] for shape in shapes) for n in (-3, -2, -1)]
    differ = len({shape[-2:] for shape in shapes}) > 1
    is_large = math.prod(least) >= 4 * _PATCH_SIDE**3
    is_one = _VOLUME.search(one.shown) or min(least) >= 2 * _PATCH_SIDE  # else it may be a video
    if min(least) < _SMALLEST_SIDE or not (differ or (is_large and is_one)):
        return ()
    return tuple(min(side, _PATCH_SIDE) for side in least)


def time_axis(one: DatasetSummary) -> int | None:
    return next((n for n, name in enumerate(one.axis_names) if _TIME.fullmatch(name)), None)


def is_a_map(one: DatasetSummary) -> bool:
    """Whether it is a grid at a single time."""
    return len(one.axis_names) > 1 and all(map(_SPACE.fullmatch, one.axis_names))


def next_steps(members: Sequence[DatasetSummary], fields: Sequence[str]) -> Iterator[str]:
    """The samples that people make of such rows, where only they can say how long or large."""
    if time_axis(members[0]) is not None:
        yield (
            "A row is a time step. For sequences, use Clips(source, 4), with across_segments=True "
            "if the files continue one another. To read a part of the grid, pass region=."
        )
    elif any(map(is_actions, members)):
        yield (
            "A row is a step of an episode. For a window at every step, use "
            'Clips(source, 8, edges="repeat"), and for whole episodes Segments(source).'
        )
    elif number := next(filter(_EVENT_NUMBER.fullmatch, fields), None):
        yield (
            f"If the rows that share {number!r} make one event, read the columns into a DataFrame "
            "and use Segments(TableSource(frame, fields, "
            f"segment_by={posixpath.basename(number)!r}))."
        )
    elif "*" in members[0].pattern:
        yield "The rows of all groups are joined. If each group is one sample, pass axis=None."


def with_datasets_as_samples(found: list[DatasetSummary]) -> list[DatasetSummary]:
    """Of datasets that are a sample each, as vol0 to vol7 are, the first stands for all."""
    by_group = defaultdict(list)
    for one in found:
        by_group[one.pattern].append(one)
    standing: dict[str, DatasetSummary | None] = {}
    for siblings in by_group.values():
        for level, members in _families(siblings).items():
            first = members[0]
            standing.update(dict.fromkeys(one.shown for one in members))
            standing[first.shown] = first._replace(
                pattern=posixpath.join(first.pattern, level),
                copies=first.copies * len(members),
                group=posixpath.join(first.group, first.name),
                name=ITSELF,
            )
    return [kept for one in found if (kept := standing.get(one.shown, one)) is not None]


def _families(siblings: list[DatasetSummary]) -> dict[str, list[DatasetSummary]]:
    """Each by a pattern that matches it and no other dataset."""
    numbered = defaultdict(list)
    for one in siblings:
        numbered[numbered_pattern(one.name)].append(one)
    names = [one.name for one in siblings]
    exact = {
        level: members
        for level, members in numbered.items()
        if len(members) >= _FEWEST_NUMBERED and len(fnmatch.filter(names, level)) == len(members)
    }
    counts = list(map(len, exact.values()))
    are_paired = len(counts) > 1 and len(set(counts)) == 1 and sum(counts) == len(siblings)
    # Those that were not looked at may be named otherwise, so no narrower pattern will do.
    is_many = len(siblings) > _MOST_FIELD_NAMES and not (are_paired and len(counts) <= _MOST_PAIRED)
    if is_many and len({one.split for one in siblings}) == 1 and _are_samples(siblings, set()):
        return {"*": siblings}
    families = {}
    for level, members in exact.items():
        others = (one for one in siblings if numbered_pattern(one.name) not in exact)
        if _are_samples(members, {(one.shape or ())[:1] for one in others}):
            families[level] = members
    return families


def _are_samples(members: list[DatasetSummary], other_lengths: set[tuple[int, ...]]) -> bool:
    """Rather than fields, which have one length, and mostly share it with a label."""
    shapes = [one.shape or () for one in members]
    kinds = {(one.dtype, len(shape)) for one, shape in zip(members, shapes, strict=True)}
    if len(kinds) > 1 or not shapes[0] or any(one.role or one.axis_names for one in members):
        return False
    lengths = {shape[:1] for shape in shapes}
    if len(lengths) > 1:
        return True
    are_arrays = len(shapes[0]) > (1 if len(members) > _MOST_FIELD_NAMES else 2)
    return are_arrays and not lengths & other_lengths
