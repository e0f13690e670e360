"""What an HDF5 file holds, what in it will be slow, and which of it is likely the training data."""

from __future__ import annotations

import contextlib
import fnmatch
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from ..errors import DataError, describe_bytes
from ..sources.hdf5.file import OpenFiles
from ..sources.hdf5.find import natural_key
from ..sources.hdf5.layout import describe, describe_layout, stored_rows
from ..sources.hdf5.source import HDF5Source
from ..wording import counted
from .recipe import Choice, Recipe, Survey, split_names

_MOST_DATASETS, _MOST_DEPTH = 5000, 32
_MANY_GROUPS = 8  # fewer may be training, validation and test, which must not be joined
_MOST_FIELDS, _MOST_GUESSES, _MOST_JUDGED = 8, 20, 8
_GOOD_CHUNK_BYTES = 1 << 20
_UNREADABLE = (OSError, KeyError, RuntimeError, TypeError, ValueError)


class _Found(NamedTuple):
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
            * (64 if self.dtype.hasobject and not _is_text(self.dtype) else 1)
        )


def survey_hdf5(data: str, first: str, choice: Choice, listing: bool) -> Survey:
    files = OpenFiles()
    title = f"HDF5 file {first!r}"
    survey = Survey(title, ["dataset", "shape", "type", "size", "layout"])
    try:
        root = files[first].handle()
        found = list(_limited(_walk(root, "/", "/", 1, set(), survey.remarks), survey.remarks))
        survey.rows = list(map(_row, found))
        largest = sorted(found, key=lambda one: -one.weight)[: _MOST_JUDGED * listing]
        survey.slow = [note for one in largest for note in _slow(one, files, first)]
    finally:
        files.drop_handles()
    for recipe in _guesses(data, found, choice):
        if survey.settle(recipe, given=bool(choice.fields)):
            break
    return survey


def _limited(found: Iterator[_Found], remarks: list[str]) -> Iterator[_Found]:
    for count, one in enumerate(found):
        if count == _MOST_DATASETS:
            remarks.append(f"Only the first {count:,} datasets were looked at.")
            return
        yield one


def _walk(
    group: h5py.Group, path: str, pattern: str, copies: int, seen: set[Any], remarks: list[str]
) -> Iterator[_Found]:
    if group.id in seen or path.count("/") > _MOST_DEPTH:
        return
    seen.add(group.id)
    subgroups = []
    for name in sorted((name for name in group if isinstance(name, str)), key=natural_key):
        try:
            kind = group.get(name, getclass=True)
            if kind is h5py.Group:
                subgroups.append(name)
            elif kind is not h5py.Datatype:
                dataset = group[name]
                layout = describe_layout(dataset.id.get_create_plist())
                yield _Found(pattern, copies, path, name, dataset.shape, dataset.dtype, layout)
        except _UNREADABLE as error:
            remarks.append(f"{posixpath.join(path, name)!r} cannot be opened ({error}).")
    for level, names in _families(group, subgroups).items():
        places = posixpath.join(path, names[0]), posixpath.join(pattern, level)
        yield from _walk(group[names[0]], *places, copies * len(names), seen, remarks)


def _families(parent: h5py.Group, names: list[str]) -> dict[str, list[str]]:
    """Groups that are numbered, or many, and hold the same names go by one pattern."""

    def are_alike(some: list[str]) -> bool:
        return len({frozenset(parent[name]) for name in (*some[:2], some[-1])}) == 1

    if len(names) > _MANY_GROUPS and are_alike(names):
        return {"*": names}
    numbered = defaultdict(list)
    for name in names:
        numbered[re.sub(r"[0-9]+", "*", name)].append(name)
    families = {}
    for level, some in numbered.items():
        joins = len(some) > 1 and fnmatch.filter(names, level) == some and are_alike(some)
        families.update({level: some} if joins else {name: [name] for name in some})
    return families


def _row(one: _Found) -> list[str]:
    name = one.shown + f" (the first of {one.copies:,})" * (one.copies > 1)
    size = "varies" if one.dtype.hasobject else describe_bytes(one.size)
    return [
        name,
        "none" if one.shape is None else str(one.shape),
        _type(one.dtype),
        size,
        one.layout,
    ]


def _is_text(dtype: np.dtype[Any]) -> bool:
    return h5py.check_string_dtype(dtype) is not None


def _type(dtype: np.dtype[Any]) -> str:
    if dtype.names:
        return f"compound of {counted(len(dtype.names), 'member')}"
    if _is_text(dtype):
        return "text"
    if dtype.hasobject:
        element = h5py.check_vlen_dtype(dtype)
        return "references" if element is None else f"variable-length {_type(np.dtype(element))}"
    return str(dtype if dtype.shape else dtype.name)


def _slow(one: _Found, files: OpenFiles, path: str) -> Iterator[str]:
    if not one.shape or not one.size:
        return
    with contextlib.suppress(*_UNREADABLE):  # whatever cannot be read is reported when it is tried
        dataset = files[path].handle()[one.group][one.name]
        rows = stored_rows(dataset, describe(dataset, files[path], 0), files)
        name, row_bytes = repr(one.shown), rows.about.row_bytes
        if rows.height > 1 and rows.height * row_bytes > _GOOD_CHUNK_BYTES:
            better = (max(1, _GOOD_CHUNK_BYTES // 4 // row_bytes), *one.shape[1:])
            yield (
                f"{name}: reading one row means decoding {rows.height:,}, as its chunks are that "
                "tall. The loader decodes each chunk once, and shuffles by blocks if the data "
                f"exceeds memory_limit. Cure: raise memory_limit, or write it with chunks={better}."
            )
        if "gzip" in one.layout and one.size * one.copies > _GOOD_CHUNK_BYTES:
            yield (
                f"{name}: gzip is slow to decode. Cure: a memory_limit above "
                f"{describe_bytes(one.size * one.copies)}, so that it is decoded only once; "
                'cache="disk"; or LZ4, or no compression.'
            )
        if rows.route.startswith("h5py") and one.weight > _GOOD_CHUNK_BYTES:
            yield (
                f"{name} is read through {rows.route}, one thread at a time. Cure: a memory_limit "
                'that it fits in, or cache="disk", so that it is read only once.'
            )
        if one.dtype.name == "float64" and one.size * one.copies > 64 * _GOOD_CHUNK_BYTES:
            yield f"{name}: float64 is twice as much to read and upload. Cure: store float32."


def _guesses(data: str, found: list[_Found], choice: Choice) -> Iterator[Recipe]:
    """The likeliest first: the largest set of datasets that have the same rows."""
    if choice.group is not None:
        wanted = posixpath.join("/", choice.group.strip("/"))
        inside = [one for one in found if wanted in (one.pattern, one.group)]
        found = [one._replace(pattern=wanted) for one in inside or _like(wanted, found)]
        if not found and not choice.fields:
            raise DataError(f"No group {choice.group!r} with datasets was found. Try inspect.")
    sets = _row_sets(found)
    if choice.fields:
        known = {one.name for one in found}
        fields = split_names(choice.fields, known)
        holders = (s for s in sets if fields[0].split("/")[0] in [one.name for one in s[0]])
        group, options = choice.group or "/", {}
        if holder := next(holders, None):
            group = holder[0][0].pattern
            named = [one for one in holder[0] if one.name in fields]
            options = _row_sets(named)[0][1] if named and _row_sets(named) else {}
        yield Recipe(HDF5Source, (data,), list(fields), _with_group(group, options))
        return
    for members, options in sets[:_MOST_GUESSES]:
        fields = [field for one in members for field in _fields(one.name, one.dtype)][:_MOST_FIELDS]
        for group in dict.fromkeys([members[0].pattern, members[0].group]):
            yield Recipe(HDF5Source, (data,), list(fields), _with_group(group, options))


def _like(group: str, found: list[_Found]) -> list[_Found]:
    fits = fnmatch.fnmatchcase
    return [one for one in found if fits(group, one.pattern) or fits(one.group, group)]


def _row_sets(found: list[_Found]) -> list[tuple[list[_Found], dict[str, Any]]]:
    by_group = defaultdict(list)
    for one in sorted(found, key=lambda one: -one.weight):
        if one.shape is not None and not one.name.startswith("@"):
            by_group[one.pattern].append(one)
    sets: list[tuple[list[_Found], dict[str, Any]]] = []
    for members in by_group.values():
        by_length = defaultdict(list)
        for one in members:
            by_length[one.shape and one.shape[0]].append(one)
        if (members[0].copies > 1 and len(by_length) > 1) or list(by_length) == [()]:
            sets.append((members, {"axis": None}))  # each group is one sample
        else:
            sets += [(alike, {}) for length, alike in by_length.items() if length]
    return sorted(sets, key=lambda one: -sum(member.weight for member in one[0]))


def _fields(name: str, dtype: np.dtype[Any]) -> Iterator[str]:
    if not dtype.base.names:
        yield name
    for member in dtype.base.names or ():
        yield from _fields(f"{name}/{member}", dtype.base[member])


def _with_group(group: str, options: dict[str, Any]) -> dict[str, Any]:
    return options if group == "/" else {"group": group.strip("/"), **options}
