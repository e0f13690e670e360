"""The public face of HDF5 reading."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from ...errors import nearest_first, whole_number
from ...rows.fields import FieldsArgument
from ...storage.files import WatchedFile
from ..base import BuiltInSource
from ..readers.base import Reader
from .find import PathArgument, absolute_patterns
from .opening import Request, Segment, scan


class HDF5Source(BuiltInSource):
    """Rows of datasets in HDF5 files, which are opened read-only.

    Args:
        path: A file, a list of files or a glob pattern.
        fields: A dataset's name, or a list or dict of names. ``"table/energy"`` is a member of a
            compound dataset and ``"@name"`` an attribute of the group. A list within the list or
            dict is stacked along a new last axis.
        group: Where the fields are; it may hold wildcards. Each match in each file is a segment.
        axis: The sample axis. With None, each segment is one sample.
        constants: Fields that have one value for each segment, which every row of it gets.
    """

    def __init__(
        self,
        path: PathArgument,
        fields: FieldsArgument,
        *,
        group: str = "/",
        axis: int | None = 0,
        constants: Iterable[str] = (),
    ) -> None:
        super().__init__(fields)
        names = self._source_fields.names()
        if not isinstance(group, str):
            raise TypeError(f"group must be a name or a pattern, not {group!r}")
        constants = frozenset([constants] if isinstance(constants, str) else constants)
        for name in constants.difference(names):
            listed = nearest_first(str(name), names)
            raise ValueError(f"constants names {name!r}, which is not among the fields: {listed}")
        if axis is not None:
            axis = whole_number("axis", axis)
            if all(name in constants or name.startswith("@") for name in names):
                raise ValueError(
                    "Every field is a constant, so none says how many rows there are. Add a field "
                    "that has rows, or pass axis=None for one sample from each group."
                )
        self._request = Request(
            absolute_patterns(path), self._source_fields, group, axis, constants
        )
        self._columns: Reader | None = None
        self._segments: list[Segment] = []
        self._stamps: list[WatchedFile] = []
        self.refresh()

    def refresh(self) -> None:
        """Take in new rows, groups and files. An epoch under way keeps the rows that it had."""
        if self._columns is not None:
            self._columns.release()  # or HDF5 would answer from what it has cached
        self._columns, self._segments = scan(self._request, None)

    def _own_reader(self) -> Reader:
        if self._columns is None:
            for stamp in self._stamps:
                stamp.check("the unpickled source")
            self._columns, _ = scan(self._request, self._segments)
        return self._columns

    def __getstate__(self) -> dict[str, Any]:
        if self._columns is None:
            return self.__dict__
        files = {file for column in self._columns.columns() for file in column.files()}
        return {**self.__dict__, "_columns": None, "_stamps": [file.stamp() for file in files]}

    def __repr__(self) -> str:
        request = self._request
        paths = [os.path.join(*pattern) for pattern in request.patterns]
        where = repr(paths[0]) if len(paths) == 1 else f"[{paths[0]!r} and {len(paths) - 1:,} more]"
        rows = sum(segment.length or 0 for segment in self._segments)
        return (
            f"{type(self).__name__}({where}, {request.fields!r}, group={request.group!r}, "
            f"{rows:,} rows)"
        )
