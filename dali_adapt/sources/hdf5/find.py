"""From the names that a user typed to files, groups and datasets."""

from __future__ import annotations

import fnmatch
import itertools
import os
import posixpath
from collections.abc import Iterable, KeysView, Sequence, Set
from functools import cached_property
from typing import IO, Any

import h5py
import numpy as np

from ...errors import DataError, nearest_first
from ...storage.urls import WILDCARD
from ..paths import Pattern, natural_key, pattern_of

PathArgument = str | os.PathLike[str] | IO[bytes] | Iterable[str | os.PathLike[str] | IO[bytes]]
Member = tuple[str, ...]  # the way down through a compound type; empty for the whole value

ITSELF = "."  # the field that is a dataset which group= has matched


def absolute_patterns(path: PathArgument) -> list[Pattern]:
    """Each path with the folder that it is relative to, which is never taken for a pattern."""
    several = isinstance(path, Iterable) and not (isinstance(path, (str, bytes)) or _is_open(path))
    paths: list[Any] = list(path) if several else [path]  # type: ignore[arg-type]
    if not paths:
        raise ValueError("path is an empty list: name at least one file")
    return list(map(_pattern, paths))


def _is_open(path: Any) -> bool:
    return isinstance(path, h5py.HLObject) or hasattr(path, "read")


def _pattern(path: Any) -> Pattern:
    if not isinstance(path, h5py.HLObject):
        return pattern_of(path)
    cure = "Pass the name or the file object that it was opened with."
    if path and os.path.isfile(path.file.filename):
        cure = f"Pass its {'.filename' if isinstance(path, h5py.File) else '.file.filename'}."
    raise TypeError(f"path must be a file's name, not an open {type(path).__name__}. {cure}")


def group_patterns(group: Any) -> str | tuple[str, ...]:
    """The argument as plain data. Names that a file lists, as for a split, are read as bytes."""
    if isinstance(group, str):
        return group
    is_list = isinstance(group, Iterable) and not isinstance(group, (bytes, Set, h5py.Group))
    names = list(group) if is_list or isinstance(group, KeysView) else [None]
    if not all(isinstance(name, (str, bytes)) for name in names):
        raise TypeError(f"group must be a name, a pattern or a list of them, not {group!r:.80}")
    if not names:
        raise ValueError("group is an empty list: name at least one group")
    return tuple(name.decode() if isinstance(name, bytes) else str(name) for name in names)


def find_segments(
    file: h5py.File, group: str | Sequence[str], fields: Sequence[str], path: str
) -> list[str]:
    """The names of the groups that match, or of the datasets where the fields are their parts."""
    kinds: tuple[type, ...] = (h5py.Group,)
    if ITSELF in fields:
        kinds = (h5py.Dataset,)
    elif all(field.startswith(("@", "#", "/", f"{ITSELF}/")) for field in fields):
        kinds = (h5py.Group, h5py.Dataset)
    patterns = [group] if isinstance(group, str) else group
    return [name for pattern in patterns for name in find_groups(file, pattern, path, kinds)]


def find_groups(
    file: h5py.File, pattern: str, path: str, kinds: Sequence[type] = (h5py.Group,)
) -> list[str]:
    """The names of what matches, each wildcard standing within one level. The last level takes the
    first of ``kinds`` that has a match."""
    names, levels = ["/"], list(filter(None, pattern.split("/")))
    for depth, level in enumerate(levels, 1):
        parents, wanted = names, kinds if depth == len(levels) else (h5py.Group,)
        for kind in wanted:
            # By the way that was walked: past an external link, a group's own name is another's.
            if names := [n for p in parents for n in _matches(file[p], p, level, path, kind)]:
                break
        else:
            matching = "matching " if WILDCARD.search(level) else ""
            raise DataError(
                f"{path!r} has no {wanted[0].__name__.lower()} {matching}{pattern!r}. "
                f"Group {parents[0]!r} has {nearest_first(level, _listing(file[parents[0]]))}. "
                f"Give groups as group= and datasets as fields, or datasets as group= and "
                f"{ITSELF!r} as the field."
            )
    return names


def _matches(parent: h5py.Group, way: str, level: str, path: str, kind: type) -> list[str]:
    if level in parent:
        matches = [level]
    elif WILDCARD.search(level):
        names = (name for name in parent if isinstance(name, str))
        matches = sorted((n for n in names if fnmatch.fnmatchcase(n, level)), key=natural_key)
    else:
        matches = []
    ways = [posixpath.join(way, name) for name in matches]
    return [one for one in ways if isinstance(_follow(parent, one, path), kind)]


class _Dataset(h5py.Dataset):  # type: ignore[misc]
    """Kept only while a source is opened. h5py builds a type anew each time, member by member."""

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return self.id.dtype  # type: ignore[no-any-return]


def _follow(group: h5py.Group, way: str, path: str) -> Any:
    """What the last level of ``way`` names in the group, or None."""
    name = posixpath.basename(way)
    try:
        # As group[name], which takes twice as long, since it makes a File for each dataset.
        found = h5py.h5o.open(group.id, name.encode())
        if isinstance(found, h5py.h5d.DatasetID):
            return _Dataset(found, readonly=True)
        return h5py.Group(found) if isinstance(found, h5py.h5g.GroupID) else h5py.Datatype(found)
    except (KeyError, OSError, RuntimeError) as error:
        if name not in group:
            return None
        link, cause = group.get(name, getlink=True), "it cannot be opened"
        if not isinstance(link, h5py.HardLink):
            within = f" in {link.filename!r}" if isinstance(link, h5py.ExternalLink) else ""
            cause = f"it links to {link.path!r}{within}, which cannot be opened"
        raise DataError(
            f"Cannot read {way!r} in {path!r}: {cause}. "
            f"Restore what it refers to, or leave it out. ({error})"
        ) from error


def _listing(group: h5py.Group) -> list[str]:
    return [*map(str, group), *(f"@{name}" for name in group.attrs)]


def find_dataset(
    group: h5py.Group, group_name: str, field: str, path: str, met: dict[Any, Any]
) -> tuple[h5py.Dataset, Member]:
    """The dataset that a field names, and the member of it.

    ``met`` keeps what the group's other fields have led to, so that each is opened once.
    """
    node, way = (group.file, "/") if field.startswith("/") else (group, group_name)
    levels = [level for level in field.split("/") if level]
    place = f"group {group_name!r} of {path!r}"
    if isinstance(node, h5py.Dataset):
        place = f"dataset {group_name!r} of {path!r}"
        if levels[:1] != [ITSELF]:
            raise DataError(
                f"There is no field {field!r} in {place}. Its fields are {ITSELF!r} for itself, "
                f'"{ITSELF}/name" for a member and "@name" for an attribute.'
            )
        del levels[0]
    while isinstance(node, h5py.Group):
        if not levels:
            raise _group_error(node, field, place)
        level, parent = levels.pop(0), way
        way = posixpath.join(way, level)
        if (key := (field.startswith("/"), way)) not in met:
            met[key] = _follow(node, way, path)
        if met[key] is None:
            raise DataError(
                f"There is no field {field!r} in {place}. Group {parent!r} has "
                f"{nearest_first(level, _listing(node))}."
            )
        node = met[key]
    if not isinstance(node, h5py.Dataset):
        raise DataError(f"Field {field!r} in {place} is a named type. Name a dataset.")
    try:
        dtype: np.dtype[Any] = node.dtype.base
    except (TypeError, ValueError) as error:
        raise DataError(
            f"Field {field!r} in {place} has a type that h5py cannot read ({error}). Leave it out."
        ) from error
    member: list[str] = []
    rest = "/".join(levels)
    while rest:
        # A member's own name may hold a slash.
        starts = itertools.accumulate(rest.split("/"), "{}/{}".format)
        fitting = [name for name in starts if name in (dtype.fields or ())]
        if not fitting and not dtype.names:
            owner = field.removesuffix("/").removesuffix(rest).rstrip("/")
            raise DataError(
                f"There is no field {field!r} in {place}: {owner!r} has no members. "
                + (f'An attribute of it is "{owner}/@name".' if "@" in rest else "Name it alone.")
            )
        if not fitting:
            raise DataError(
                f"There is no field {field!r} in {place}. The members there are "
                f"{nearest_first(rest, dtype.names or ())}."
            )
        member.append(max(fitting, key=len))
        dtype, rest = dtype[member[-1]].base, rest[len(member[-1]) + 1 :]
    if dtype.names:
        listed = ", ".join(repr(f"{field}/{name}") for name in dtype.names)
        raise DataError(
            f"Field {field!r} in {place} has a compound type, for which torch has no tensor. "
            f"Name its members: {listed}."
        )
    return node, tuple(member)


def _group_error(group: h5py.Group, field: str, place: str) -> DataError:
    listed = nearest_first("", [posixpath.join(field, str(name)) for name in group])
    return DataError(f"Field {field!r} in {place} is a group. Name a dataset: {listed}.")


def is_bare_dimension(dataset: h5py.Dataset) -> bool:
    """netCDF stores a dimension that has no values as a dataset, which reads as zeros."""
    name = dataset.attrs["NAME"] if h5py.h5a.exists(dataset.id, b"NAME") else None
    return isinstance(name, bytes) and name.startswith(b"This is a netCDF dimension but not a")
