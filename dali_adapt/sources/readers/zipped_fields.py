"""The fields of a StackDataset: those of its parts, in the form that DataLoader gives them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ...rows.fields import Fields


@dataclass(frozen=True, repr=False)
class ZippedFields(Fields):
    """Where a part gives a list or a dict, the batch is nested. ``keys`` are then each field's
    path, such as ``[1]['y']``, by which a ConcatDataset matches its parts."""

    parts: tuple[Fields, ...] = ()
    part_keys: tuple[Hashable, ...] = ()  # none where the parts go by position
    sequence: type[Any] = list

    @classmethod
    def of(cls, parts: Sequence[Fields], keys: Sequence[Hashable]) -> ZippedFields:
        entries = tuple(entry for part in parts for entry in part.entries)
        flat = cls("dict" if keys else "list", entries, tuple(keys), tuple(parts), tuple(keys))
        return replace(flat, form="dict", keys=tuple(_paths(flat))) if flat.is_nested else flat

    @cached_property
    def is_nested(self) -> bool:
        return any(part.form != "single" for part in self.parts)

    def __repr__(self) -> str:
        return repr(self.arrange([e if isinstance(e, str) else list(e) for e in self.entries]))

    def as_argument(self) -> Any:
        """That cannot be nested, so the fields of a nested batch are listed."""
        return (Fields("list", self.entries) if self.is_nested else _plain(self)).as_argument()

    def of_samples(self) -> ZippedFields:
        """As a ``collate_fn`` gets them. A sample is a tuple, of which collating makes a list."""
        parts = tuple(p.of_samples() if isinstance(p, ZippedFields) else p for p in self.parts)
        return replace(self, parts=parts, sequence=tuple)

    def arrange(self, values: list[Any]) -> Any:
        if self.sequence is list and not self.is_nested:
            return super().arrange(values)
        arranged, start = [], 0
        for part in self.parts:
            arranged.append(part.arrange(values[start : (start := start + len(part.entries))]))
        if self.part_keys:
            return dict(zip(self.part_keys, arranged, strict=True))
        return self.sequence(arranged)

    def as_batch(self, values: list[Any]) -> Any:
        """torch's collation makes a tuple of the texts that stand in a list or a tuple."""
        each = zip(values, self._in_sequence, strict=True)
        return self.arrange([tuple(v) if is_in and _is_text(v) else v for v, is_in in each])

    @cached_property
    def _in_sequence(self) -> list[bool]:
        return _in_sequence(self, False)

    def values_in(self, batch: Any) -> list[Any]:
        """The reverse of ``arrange``."""
        return _values(self, batch)

    def label(self, index: int) -> str:
        number = next(n for n in range(len(self.parts)) if index in self._span(n))
        if self.part_keys and self.parts[number].form == "single":
            return f"field {self.part_keys[number]!r}"
        return self.parts[number].label(index - self._span(number).start)

    def names_a_container(self, field: Any) -> bool:
        """Whether it is the position or key of a part that gives a list or a dict."""
        number = self._part_at(field)
        return number is not None and self.parts[number].form != "single"

    def indices_of(self, field: Any, purpose: str) -> list[int]:
        """A position or a key is a part's. A name is looked for in all parts."""
        number = self._part_at(field)
        if number is not None and len(self.parts[number]) == 1:
            return list(self._span(number))
        if _is_position(field) and number is None:
            raise ValueError(
                f"{purpose} names position {field}, but the StackDataset has {len(self.parts)} "
                f"part(s): {self!r}"
            )
        holders = [n for n, part in enumerate(self.parts) if field in _words(part)]
        if len(holders) > 1:
            first, second = (_keys(self)[n] for n in holders[:2])
            raise ValueError(
                f"{purpose} names {field!r}, which parts {first!r} and {second!r} of the "
                f"StackDataset both have: {self!r}. Name a part that has one field by its position "
                "or key, or give the fields keys of their own, as in "
                f"fields={{'other': {field!r}}}."
            )
        if holders:
            start = self._span(holders[0]).start
            return [start + index for index in self.parts[holders[0]].indices_of(field, purpose)]
        if number is not None:
            raise ValueError(
                f"{purpose} names part {field!r} of the StackDataset, which has several fields: "
                f"{self.parts[number]!r}. Name the field that you mean."
            )
        return Fields("list", tuple(_words(self))).indices_of(field, purpose)  # words the error

    def _part_at(self, field: Any) -> int | None:
        if _is_position(field):
            return field % len(self.parts) if -len(self.parts) <= field < len(self.parts) else None
        return self.part_keys.index(field) if field in self.part_keys else None

    def _span(self, number: int) -> range:
        start = sum(map(len, self.parts[:number]))
        return range(start, start + len(self.parts[number]))


def _is_position(field: Any) -> bool:
    return isinstance(field, int) and not isinstance(field, bool)


def _is_text(value: Any) -> bool:
    return type(value) is list and bool(value) and isinstance(value[0], (str, bytes))


def _in_sequence(fields: Fields, stands_in_one: bool) -> list[bool]:
    if isinstance(fields, ZippedFields):
        return [is_in for p in fields.parts for is_in in _in_sequence(p, not fields.part_keys)]
    return [stands_in_one if fields.form == "single" else fields.form == "list"] * len(fields)


def _plain(fields: Fields) -> Fields:
    return Fields(fields.form, fields.entries, fields.keys)


def _keys(fields: Fields) -> Sequence[Hashable]:
    if isinstance(fields, ZippedFields):
        return fields.part_keys or range(len(fields.parts))
    return fields.keys or range(len(fields))


def _words(fields: Fields) -> list[Any]:
    """The keys and names that may stand for one of its fields."""
    if isinstance(fields, ZippedFields):
        return [*fields.part_keys, *(word for part in fields.parts for word in _words(part))]
    return [key for key in fields.keys if not _is_position(key)] + fields.names()


def _paths(fields: Fields) -> list[str]:
    if isinstance(fields, ZippedFields):
        parts = zip(_keys(fields), fields.parts, strict=True)
        return [f"[{key!r}]{path}" for key, part in parts for path in _paths(part)]
    return [""] if fields.form == "single" else [f"[{key!r}]" for key in _keys(fields)]


def _values(fields: Fields, batch: Any) -> list[Any]:
    if isinstance(fields, ZippedFields):
        parts = zip(_keys(fields), fields.parts, strict=True)
        return [value for key, part in parts for value in _values(part, batch[key])]
    return [batch] if fields.form == "single" else [batch[key] for key in _keys(fields)]
