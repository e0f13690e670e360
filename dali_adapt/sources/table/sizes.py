"""What the columns of Parquet files will take in memory, judged from their footers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import psutil
from pyarrow import types

from ...errors import describe_bytes
from ...rows.fields import Fields
from ...runtime.machine import free_memory
from .arrow_cells import is_binary, is_list, is_text
from .parquet import ParquetFile
from .parts import Group, PartsTable

_POINTER_BYTES = 8


def decoded_bytes(table: PartsTable, place: int) -> int:
    """Too few where text repeats itself, since a dictionary has each value once."""
    by_part: dict[int, list[Group]] = {}
    for group in table.groups:
        by_part.setdefault(group.part, []).append(group)
    total = 0.0
    for part, groups in by_part.items():
        file, member = table.files[part], table.member(part, place)
        rows = list(map(table.length_of, groups))
        if member is None or not isinstance(file, ParquetFile):
            total += _POINTER_BYTES * sum(rows)
            continue
        kind = member.type_in(file.schema)
        if (width := _value_bytes(kind)) and not is_list(getattr(kind, "storage_type", kind)):
            total += width * sum(rows)
            continue
        extents = file.extents(member)
        for group, count in zip(groups, rows, strict=True):
            extent = extents[group.number]
            whole = extent.values * width if width else extent.plain_bytes
            total += whole * count / max(1, file.length(group.number)) + _POINTER_BYTES * count
    return int(total)


def _value_bytes(kind: Any) -> int:
    """Of one number, also within lists. It is 0 for text and bytes."""
    kind = getattr(kind, "storage_type", kind)
    if is_list(kind) or types.is_dictionary(kind):
        return _value_bytes(kind.value_type)
    if is_text(kind) or is_binary(kind):
        return 0
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    return max(1, kind.bit_width // 8) if is_number else 8


def bytes_to_load(table: PartsTable, fields: Fields, places: Mapping[str, int]) -> int:
    """The least that loading takes. Each field is held twice for a while."""
    if not all(isinstance(file, ParquetFile) for file in table.files):
        return 0
    sizes = {name: decoded_bytes(table, place) for name, place in places.items()}
    each = (sum(sizes.get(n, 0) for n in fields.names([index])) for index in range(len(fields)))
    return sum(sizes.values()) + max(each)


def free_swap() -> int:
    """It counts as room, since loading needs its peak only for a while."""
    return int(psutil.swap_memory().free)


def require_room(table: PartsTable, fields: Fields, places: Mapping[str, int]) -> None:
    needed, free = bytes_to_load(table, fields, places), free_memory()
    if needed > free and needed > free + free_swap():
        raise MemoryError(
            f"Loading these fields of {table.label} takes at least {describe_bytes(needed)}, but "
            f"{describe_bytes(free)} of memory are free. Pass stream=True, which reads the rows as "
            "they are needed."
        )
