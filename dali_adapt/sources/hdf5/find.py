"""From the names that a user typed to files, groups and datasets."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import h5py
import numpy as np

from ...errors import DataError, missing_file, nearest_first

PathArgument = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Member = tuple[str, ...]  # the way down through a compound type; empty for the whole value

_WILDCARD = re.compile(r"[*?\[]")


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts 2 before 10."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name


def absolute_patterns(path: PathArgument) -> list[tuple[str, str]]:
    """Each path with the folder that it is relative to, which is never taken for a pattern."""
    if isinstance(path, (h5py.HLObject, bytes)) or hasattr(path, "read"):
        raise TypeError(f"path must be a file's name, not {path!r}. An open file has a .filename.")
    several = isinstance(path, Iterable) and not isinstance(path, str)
    paths: list[Any] = list(path) if several else [path]  # type: ignore[arg-type]
    if not paths:
        raise ValueError("path is an empty list: name at least one file")
    if not all(isinstance(one, (str, os.PathLike)) for one in paths):
        raise TypeError(f"path must be a file's name, a list of them or a pattern, not {path!r}")
    return [(os.getcwd(), os.path.expanduser(one)) for one in paths]


def find_files(patterns: Iterable[tuple[str, str]]) -> Iterator[str]:
    for folder, pattern in patterns:
        literal = os.path.join(folder, pattern)
        if os.path.exists(literal) or not _WILDCARD.search(pattern):
            yield literal
            continue
        matches = glob.glob(pattern, root_dir=folder, recursive=True)
        if not matches:
            raise missing_file(literal, "No file matches the pattern")
        yield from (os.path.join(folder, match) for match in sorted(matches, key=natural_key))


def find_groups(file: h5py.File, pattern: str, path: str) -> list[str]:
    """The names of the groups that match, each wildcard standing within one level."""
    names = ["/"]
    for level in filter(None, pattern.split("/")):
        parents = names
        # By the way that was walked: past an external link, a group's own name is another file's.
        names = [
            posixpath.join(p, name) for p in parents for name in _subgroups(file[p], level, path)
        ]
        if not names:
            first = file[parents[0]]
            matching = "matching " if _WILDCARD.search(level) else ""
            raise DataError(
                f"{path!r} has no group {matching}{pattern!r}. "
                f"Group {first.name!r} has {nearest_first(level, _listing(first))}. "
                "Give groups as group= and datasets as fields."
            )
    return names


def _subgroups(parent: h5py.Group, level: str, path: str) -> list[str]:
    if level in parent:
        matches = [level]
    elif _WILDCARD.search(level):
        names = (name for name in parent if isinstance(name, str))
        matches = sorted((n for n in names if fnmatch.fnmatchcase(n, level)), key=natural_key)
    else:
        matches = []
    return [name for name in matches if isinstance(_follow(parent, name, path), h5py.Group)]


class _Dataset(h5py.Dataset):  # type: ignore[misc]
    """Kept only while a source is opened. h5py builds a type anew each time, member by member."""

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return self.id.dtype  # type: ignore[no-any-return]


def _follow(group: h5py.Group, name: str, path: str) -> Any:
    try:
        # As group[name], which takes twice as long, since it makes a File for each dataset.
        found = h5py.h5o.open(group.id, name.encode())
        if isinstance(found, h5py.h5d.DatasetID):
            return _Dataset(found, readonly=True)
        return h5py.Group(found) if isinstance(found, h5py.h5g.GroupID) else h5py.Datatype(found)
    except (KeyError, OSError, RuntimeError) as error:
        if name not in group:
            return None
        link = group.get(name, getlink=True)
        target = f"{link.path!r} in {link.filename!r}" if hasattr(link, "filename") else None
        cause = f"it links to {target}, which cannot be opened" if target else "it cannot be opened"
        raise DataError(
            f"Cannot read {posixpath.join(group.name, name)!r} in {path!r}: {cause}. "
            f"Restore what it refers to, or leave it out. ({error})"
        ) from error


def _listing(group: h5py.Group) -> list[str]:
    return [*map(str, group), *(f"@{name}" for name in group.attrs)]


def find_dataset(
    group: h5py.Group, field: str, path: str, met: dict[str, Any]
) -> tuple[h5py.Dataset, Member]:
    """The dataset that a field names, and the member of it.

    ``met`` keeps what the group's other fields have led to, so that each is opened once.
    """
    node, way = (group.file, "/") if field.startswith("/") else (group, "")
    levels = [level for level in field.split("/") if level]

    def place() -> str:
        return f"group {group.name!r} of {path!r}"

    while isinstance(node, h5py.Group):
        if not levels:
            listed = nearest_first("", [posixpath.join(field, str(name)) for name in node])
            raise DataError(f"Field {field!r} in {place()} is a group. Name a dataset: {listed}.")
        level = levels.pop(0)
        if (way := f"{way}{level}/") not in met:
            met[way] = _follow(node, level, path)
        if met[way] is None:
            raise DataError(
                f"There is no field {field!r} in {place()}. Group {node.name!r} has "
                f"{nearest_first(level, _listing(node))}."
            )
        node = met[way]
    if not isinstance(node, h5py.Dataset):
        raise DataError(f"Field {field!r} in {place()} is a named type. Name a dataset.")
    try:
        dtype: np.dtype[Any] = node.dtype.base
    except (TypeError, ValueError) as error:
        raise DataError(
            f"Field {field!r} in {place()} has a type that h5py cannot read ({error}). "
            "Leave it out."
        ) from error
    member: list[str] = []
    rest = "/".join(levels)
    while rest:
        # A member's own name may hold a slash.
        starts = itertools.accumulate(rest.split("/"), "{}/{}".format)
        fitting = [name for name in starts if name in (dtype.fields or ())]
        if not fitting:
            raise DataError(
                f"There is no field {field!r} in {place()}. The members there are "
                f"{nearest_first(rest, dtype.names or ())}."
            )
        member.append(max(fitting, key=len))
        dtype, rest = dtype[member[-1]].base, rest[len(member[-1]) + 1 :]
    if dtype.names:
        listed = ", ".join(repr(f"{field}/{name}") for name in dtype.names)
        raise DataError(
            f"Field {field!r} in {place()} has a compound type, for which torch has no tensor. "
            f"Name its members: {listed}."
        )
    return node, tuple(member)


def find_attribute(group: h5py.Group, field: str, path: str) -> Any:
    name = field.removeprefix("@")
    try:
        return group.attrs[name]
    except KeyError:
        if name in group.attrs:
            raise
    listed = nearest_first(field, [f"@{other}" for other in group.attrs])
    raise DataError(
        f"There is no attribute {field!r} on group {group.name!r} of {path!r}. It has {listed}."
    )
