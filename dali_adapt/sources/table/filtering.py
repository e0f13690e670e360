"""``filter=``: the columns that a pyarrow expression names, and the rows that it keeps."""

from __future__ import annotations

import pickle
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import acero, types

from ...errors import DataError, nearest_first
from ..tabular import TIME, Cells, Kind, plain_name
from .arrow_cells import plain
from .base import Table, Wanted

# None of these is true of NaN, which Parquet leaves out of its statistics.
_FALSE_FOR_NAN = {"equal", "less", "less_equal", "greater", "greater_equal"}
_CONNECTIVES = {"and_kleene", "or_kleene"}
_COMPARES_A_RESULT = re.compile(r"\) [<=>]=? | [<=>]=? \(")  # as (x < 5) == False does


class RowFilter:
    def __init__(self, expression: Any) -> None:
        if not isinstance(expression, pc.Expression):
            raise TypeError(
                "filter must be a pyarrow expression, such as pyarrow.compute.field('year') >= "
                f"2020, not a {type(expression).__name__}. pyarrow.parquet.filters_to_expression "
                "makes one from a list of tuples."
            )
        try:
            self._serialized = pickle.dumps(expression)
        except pa.ArrowException as error:
            raise ValueError(f"filter must give its columns by name ({error})") from None
        self.expression = expression

    def mentions(self, name: str) -> bool:
        """An expression does not list its names, but each is a flatbuffer string in its pickle.

        A name too many costs only time, and one too few is an error when the filter runs.
        """
        text = name.encode(errors="replace")
        return len(text).to_bytes(4, "little") + text + b"\0" in self._serialized

    def mentions_member_of(self, name: str) -> bool:
        """Whether it may have a name such as "image.path"."""
        return name.encode(errors="replace") + b"." in self._serialized

    def scalar(self, text: str | None, kind: Any, name: str, label: str) -> Any:
        """A folder's name, for a column that other files store."""
        try:
            return pa.scalar(None, kind) if text is None else pa.scalar(text).cast(kind)
        except pa.ArrowException:
            raise DataError(
                f"filter names {name!r}, which is {kind} in some files of {label}, and {text!r} in "
                "the name of a folder. Write the files with one type."
            ) from None

    @cached_property
    def drops_nan(self) -> bool:
        """Whether it is sure to keep no row for the sake of a NaN."""
        if _COMPARES_A_RESULT.search(str(self.expression)):
            return False
        return set(filter(self.mentions, pc.list_functions())) <= _FALSE_FOR_NAN | _CONNECTIVES

    def marks(self, columns: Mapping[str, Any], length: int, label: str, names: Any) -> np.ndarray:
        """True for the rows to keep. ``label`` and ``names`` are the table's, for messages."""
        table = pa.table(
            {name: comparable(column) for name, column in columns.items()} or {"": pa.nulls(length)}
        )
        steps = [
            acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
            acero.Declaration("project", acero.ProjectNodeOptions([self.expression])),
        ]
        try:
            (kept,) = acero.Declaration.from_sequence(steps).to_table(use_threads=False).columns
        except pa.ArrowException as error:
            raise _misfit(str(error), table.schema, label, names) from None
        if not (types.is_boolean(kept.type) or types.is_null(kept.type)):
            raise DataError(
                f"filter must be true or false for each row, but it gives {kept.type} for {label}. "
                "Compare that with a value."
            )
        return np.asarray(kept.cast(pa.bool_()).fill_null(False).to_numpy())


class FilteredText(Table):
    """The rows of a CSV table that a filter keeps. All rows settle the type of a column."""

    def __init__(self, table: Table, row_filter: RowFilter, types: Mapping[str, Wanted]) -> None:
        self.label, self.names, self._table = table.label, table.names, table
        columns = {
            name: parsed_column(*table.column(name, wanted_for(name, types), None))
            for name in self.names
            if row_filter.mentions(name)
        }
        length = len(table._stored(0).values)
        self._kept = np.flatnonzero(row_filter.marks(columns, length, self.label, self.names))

    def place(self, name: str, argument: str) -> int:
        return self._table.place(name, argument)

    def where(self, row: int) -> str:
        return self._table.where(int(self._kept[row]))

    def _read(self, place: int, wanted: Wanted, fill: Any) -> tuple[Kind, Cells]:
        with self._table._located(self.names[place]):  # the row may be one that is left out
            kind, cells = self._table._read(place, wanted, fill)
        return kind, cells.take(self._kept)

    def _stored(self, place: int) -> Cells:
        return self._table._stored(place).take(self._kept)


def _misfit(problem: str, schema: Any, label: str, names: Any) -> DataError:
    if problem.startswith("No match for FieldRef"):
        reference = problem.partition(") in ")[0]
        name = ".".join(step.rstrip(") ") for step in reference.split("FieldRef.Name(")[1:])
        return DataError(
            f"filter names {name!r}, but {label} has no column of exactly that name. It has "
            f"{nearest_first(name, names)}."
        )
    held = ", ".join(f"{field.name!r} is {field.type}" for field in schema)
    return DataError(
        f"filter cannot be applied to {label} ({problem}), where {held}. Compare each column with "
        "a value of its type, or cast() it."
    )


def comparable(column: Any) -> Any:
    """Without the encodings and views that pyarrow's functions do not take."""
    if not types.is_struct(column.type):
        return plain(column)
    column = plain(column)
    members = list(map(comparable, column.flatten()))
    names = [field.name for field in column.type]
    return pa.StructArray.from_arrays(members, names, mask=column.is_null())


def wanted_for(name: str, given: Mapping[str, Wanted]) -> Wanted:
    """``dtypes`` may spell a name as ``fields`` does."""
    return next((one for own, one in given.items() if plain_name(own) == plain_name(name)), None)


def parsed_column(kind: Kind, cells: Cells) -> Any:
    """Cells that were read from text, as a filter sees them."""
    stored = pa.string() if kind.dtype.hasobject else None
    if kind.name == TIME.name:
        stored = pa.timestamp("us")
    return pa.array(cells.values, stored, mask=cells.missing)
