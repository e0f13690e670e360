"""Members of structs, which go by names such as "image.bytes"."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ..tabular import plain_name

_HUGGING_FACE_FILE = {"bytes", "path"}  # its Image, Audio, Video and Pdf


class Member(NamedTuple):
    """A column of a file, or a part of one."""

    column: int
    path: tuple[int, ...] = ()  # through its structs
    named: Callable[[str], bool] | None = None  # from there on, the only members that are needed

    def type_in(self, schema: Any) -> Any:
        kind = schema.field(self.column).type
        for place in self.path:
            kind = kind.field(place).type
        return kind

    def names_in(self, schema: Any) -> list[str]:
        """Of its path. Names stay where only some of a struct's members are read."""
        return path_names(schema.field(self.column).type, self.path)


def path_names(kind: Any, path: tuple[int, ...]) -> list[str]:
    names = []
    for place in path:
        names.append(kind.field(place).name)
        kind = kind.field(place).type
    return names


def find_member(kind: Any, name: str | None) -> tuple[int, ...] | None:
    """The path to a member, or with no name to the column's own value. None if there is none."""
    names = [field.name for field in kind] if types.is_struct(kind) else []
    if name is None:
        return (names.index("bytes"),) if sorted(names) == sorted(_HUGGING_FACE_FILE) else ()
    for spelling in (str, plain_name):
        for head, rest in cuts(name):
            places = [place for place, own in enumerate(names) if spelling(own) == spelling(head)]
            if len(places) == 1 and (path := find_member(kind[places[0]].type, rest)) is not None:
                return (places[0], *path)
    return None


def cuts(name: str) -> Iterator[tuple[str, str | None]]:
    """The name whole, and then cut at each dot from the last, since names may hold dots too."""
    yield name, None
    for dot in reversed(range(len(name))):
        if name[dot] == ".":
            yield name[:dot], name[dot + 1 :]


def member_names(name: str, kind: Any) -> Iterator[str]:
    """Of all members that are no structs themselves."""
    if not types.is_struct(kind):
        yield name
        return
    for field in kind:
        yield from member_names(f"{name}.{field.name}", field.type)


def member_of(column: Any, names: list[str]) -> Any:
    """It is missing wherever a struct above it is."""
    return pc.struct_field(column, names) if names else column


def leaves_of(kind: Any, path: tuple[int, ...], named: Callable[[str], bool] | None) -> list[int]:
    """Parquet's own columns that hold a member, counted from the first of the whole column."""
    if not types.is_struct(kind):
        return list(range(leaf_count(kind)))
    some = path[:1] or [place for place, field in enumerate(kind) if named and named(field.name)]
    found, first = [], 0
    for place, field in enumerate(kind):
        if place in some or not some:
            found += [first + leaf for leaf in leaves_of(field.type, path[1:], named)]
        first += leaf_count(field.type)
    return found


def leaf_count(kind: Any) -> int:
    if isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    return sum(leaf_count(kind.field(place).type) for place in range(kind.num_fields)) or 1
