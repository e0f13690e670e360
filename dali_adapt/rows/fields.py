"""The ``fields`` argument: what to read, and the form of a batch."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import nearest_first

FieldsArgument = str | Sequence[str | Sequence[str]] | Mapping[Any, str | Sequence[str]]


@dataclass(frozen=True)
class Fields:
    """A batch has one field for each entry: a name, or a tuple of names that are stacked."""

    form: Literal["single", "list", "dict"]
    entries: tuple[str | tuple[str, ...], ...]
    keys: tuple[Hashable, ...] = ()

    @classmethod
    def parse(cls, fields: FieldsArgument) -> Fields:
        if isinstance(fields, str):
            return cls("single", (_entry(fields),))
        if not isinstance(fields, (list, tuple, Mapping)):
            raise TypeError(f"fields must be a name, a list or a dict of names, not {fields!r}")
        if not fields:
            raise ValueError("fields is empty: name at least one field to read")
        if isinstance(fields, Mapping):
            return cls("dict", tuple(map(_entry, fields.values())), tuple(fields))
        return cls("list", tuple(map(_entry, fields)))

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return repr(self.as_argument())

    def as_argument(self) -> Any:
        return self.arrange([e if isinstance(e, str) else list(e) for e in self.entries])

    def names(self, wanted: Sequence[int] | None = None) -> list[str]:
        """The distinct names that these fields, or all, are made of."""
        entries = self.entries if wanted is None else [self.entries[index] for index in wanted]
        return list(dict.fromkeys(n for e in entries for n in ((e,) if isinstance(e, str) else e)))

    def arrange(self, values: list[Any]) -> Any:
        """One value for each field, in the form of a batch."""
        if self.form == "list":
            return values
        return values[0] if self.form == "single" else dict(zip(self.keys, values, strict=True))

    def as_batch(self, values: list[Any]) -> Any:
        """As the loop gets them."""
        return self.arrange(values)

    def label(self, index: int) -> str:
        return f"field {self.keys[index] if self.keys else self.entries[index]!r}"

    def indices_of(self, field: Any, purpose: str) -> list[int]:
        """The fields that a position, a dict batch's key or a field's name stands for."""
        if isinstance(field, int) and not isinstance(field, bool):
            if -len(self) <= field < len(self):
                return [field % len(self)]
            raise ValueError(
                f"{purpose} names position {field}, but a batch has {len(self)} field(s): {self!r}"
            )
        if field in self.keys:
            return [self.keys.index(field)]
        if not isinstance(field, str):
            raise TypeError(f"{purpose} must name a field by position or name, not by {field!r}")
        if found := [index for index, entry in enumerate(self.entries) if entry == field]:
            return found
        for index in range(len(self)):
            if field in self.names([index]):
                raise ValueError(
                    f"{purpose} names {field!r}, which is stacked with other fields. "
                    f"Name the stack by its position, {index}."
                )
        known = [name for name in (*self.keys, *self.entries) if isinstance(name, str)]
        raise ValueError(
            f"{purpose} names {field!r}, which is not in the batch. It has "
            f"{nearest_first(field, dict.fromkeys(known))}; a position works too."
        )


def _entry(entry: object) -> str | tuple[str, ...]:
    if isinstance(entry, str):
        return str(entry)
    if isinstance(entry, (list, tuple)) and entry and all(isinstance(n, str) for n in entry):
        return tuple(map(str, entry))
    raise TypeError(f"each entry of fields must be a name or a list of names, not {entry!r}")


def fields_of(batch: Any, parts: dict[Any, Any] | None, named: Fields | None = None) -> Fields:
    """Of a collated batch. ``named`` lends its names to one that has its form."""
    if parts is None:
        return named if named and len(named) == 1 else Fields("single", ("0",))
    names, is_list = tuple(map(str, parts)), type(batch) in (list, tuple)
    own = Fields("list", names) if is_list else Fields("dict", names, tuple(parts))
    alike = named and (named.form, named.keys, len(named)) == (own.form, own.keys, len(own))
    return named if named and alike else own
