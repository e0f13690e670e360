"""The columns of CSV, Parquet or Arrow files, and how to load them."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import DataError, describe_bytes, warn
from ...rows.fields import Fields
from ...runtime.machine import free_memory
from ...sources.paths import pattern_of
from ...sources.table.base import ColumnPosition, CsvOptions, Table
from ...sources.table.files import TEXT, find_parts
from ...sources.table.source import TableSource, require_extra
from ...sources.tabular import INTEGER, plain_name
from .recipe import Choice, Recipe, Survey, loader_warnings, split_names, stacked_columns

if TYPE_CHECKING:
    from ...sources.table.parts import PartsTable

_TEXT_BYTES_WORTH_CONVERTING = 50 << 20
_BYTES_WORTH_STREAMING = 512 << 20
_ROWS_LOOKED_AT = 256
_NAME = re.compile(r"[^\W\d]\w{0,19}(?:[ .-]\w{1,19})?")
_INDEX_NAME = re.compile(r"|Unnamed: 0|__index_level_0__")


def survey_table(data: str, choice: Choice) -> Survey:
    require_extra()
    with loader_warnings() as doubts:
        survey = _survey(data, choice)
    # Those of opening a table are doubts of its rows, and say nothing of speed.
    survey.slow = [note for note in survey.slow if note not in doubts]
    survey.remarks += doubts
    return survey


def _survey(data: str, choice: Choice) -> Survey:
    from ...sources.table.csv.table import CsvTable
    from ...sources.table.opening import open_table
    from ...sources.table.parts import PartsTable

    _, parts = find_parts([pattern_of(data)], [], {})
    with warnings.catch_warnings(record=True) as doubts:
        table = open_table(data, [], CsvOptions())
    options: dict[str, Any] = {}
    by_position = any(map(_is_position, split_names(choice.fields, ())))
    may_have_header = isinstance(table, CsvTable) and not (table.has_header or by_position)
    if isinstance(table, CsvTable) and (spaced := _cut_at_spaces(table, data)):
        options["delimiter"], table = " ", spaced
    elif may_have_header and _starts_with_names(table):
        options["header"] = True
        table = open_table(data, [], CsvOptions(header=True))
        warn(
            "All columns are text, so it is a guess that the first line is a header. If it is a "
            "row, pass header=False and give the columns by position."
        )
    else:
        for doubt in doubts:
            warnings.warn(doubt.message, stacklevel=1)
    names, unnamed, length, needed = list(table.names), False, None, 0
    lacking: dict[str, str] = {}
    if isinstance(table, CsvTable):
        names, unnamed = names[: table.used_width], not table.has_header
    elif isinstance(table, PartsTable):
        names, length, needed, lacking = _loaded_for_listing(table)
    survey = Survey(f"{parts[0].format} table {data!r}", ["column", "rows", "type"])
    if needed:
        options["stream"] = True
        survey.remarks.append(
            f"Loading all of it takes at least {describe_bytes(needed)}, so stream=True leaves it "
            "where it is. Only its first rows have been looked at."
        )
    kinds = _listed_columns(table, names, unnamed, survey, length)
    for name, words in lacking.items():
        if kinds.pop(name, None) is not None and not choice.fields:
            survey.remarks.append(f"Left out: {words}. To stream it, give it a value in fill.")
    fields: list[Any] = split_names(choice.fields, set(names))
    if unnamed:
        fields = [int(name) if _is_position(name) else name for name in fields]
    if fields or kinds:
        recipe = Recipe(TableSource, (data,), fields or stacked_columns(kinds), options)
        survey.settle(recipe, bool(fields))
    size = sum(part.file.stamp.size for part in parts if part.format == TEXT and part.file)
    if size > _TEXT_BYTES_WORTH_CONVERTING:
        survey.slow.append(
            f"{describe_bytes(size)} of text are parsed each time that the source is made. Cure: "
            "save it as Parquet."
        )
    return survey


def _is_position(name: str) -> bool:
    return name.lstrip("-").isdecimal()


def _loaded_for_listing(table: PartsTable) -> tuple[list[str], int | None, int, dict[str, str]]:
    """The names of its columns and members. Of a table that is best streamed, only the first rows
    are loaded, and its length and the bytes that loading takes come too, with words for each
    column that one of its files lacks."""
    from ...sources.table.sizes import bytes_to_load

    members = {place: table.members_to_list(place) for place in range(len(table.names))}
    # Members come last, so that each column keeps its position.
    names = [*table.names, *(name for own in members.values() for name in own)]
    places = [*members, *(table.place(name, "fields") for name in names[len(members) :])]
    sized = {str(place): place for place in places if not members.get(place)}
    needed = bytes_to_load(table, Fields.parse(list(sized)), sized) if sized else 0
    if needed <= min(_BYTES_WORTH_STREAMING, free_memory() // 2):
        table.load(places)
        return names, None, 0, {}
    length = int(table.edges[-1])
    pairs = zip(names, map(table.lacking, places), strict=True)
    lacking = {name: words for name, words in pairs if words}
    first = next(group for group in table.groups if table.length_of(group))
    marks = np.ones(min(_ROWS_LOOKED_AT, table.length_of(first)), bool)
    table.choose([first._replace(kept=np.packbits(marks).tobytes())])
    table.load(places)
    return names, length, needed, lacking


def _cut_at_spaces(table: Table, data: str) -> Table | None:
    """Of one column of text whose lines are numbers with spaces between, as many in each."""
    from ...sources.table.opening import open_table
    from ...sources.table.parsing import is_typed

    if len(table.names) > 1:
        return None
    cells = table.series(ColumnPosition(0)).values
    last = (cells[-1] or "") if len(cells) else ""
    if " " in last and not is_typed(last) and all(map(is_typed, last.split(" "))):
        with contextlib.suppress(DataError):
            return open_table(data, [], CsvOptions(delimiter=" "))
    return None


def _starts_with_names(table: Table) -> bool:
    """Of a table of text: each cell of its first row is like a name, and comes in no other row."""
    from ...sources.table.parsing import is_typed

    for place in range(len(table.names)):
        cells = table.series(ColumnPosition(place)).values
        if not _NAME.fullmatch(cells[0]) or is_typed(cells[0]) or (cells[1:] == cells[0]).any():
            return False
    return len(table.names) > 1


def _listed_columns(
    table: Table, names: list[str], unnamed: bool, survey: Survey, length: int | None
) -> dict[Any, str]:
    """Adds each column to the survey. Returns the kinds of those that are worth loading.

    ``length`` is given where the table holds only its first rows.
    """
    kinds: dict[Any, str] = {}
    counts, members = Counter(names), names[len(table.names) :]
    for place, name in enumerate(names):
        by_place = unnamed or not plain_name(name) or counts[name] > 1
        if place < len(table.names) and any(one.startswith(f"{name}.") for one in members):
            continue  # a struct, whose members are listed
        try:
            kind, cells = table.column(ColumnPosition(place) if by_place else name, None, None)
        except DataError as error:
            survey.rows.append([name, "", "unreadable"])
            survey.remarks.append(f"Left out: {error}")
            continue
        is_array = cells.shapes is not None
        count = len(cells.values if cells.shapes is None else cells.shapes)
        is_empty = bool(count) and not length and not is_array and bool(np.all(cells.missing))
        is_blank = is_empty and (unnamed or not plain_name(name))
        shown = f"{kind.name} arrays" if is_array else kind.name
        survey.rows.append([name, f"{length or count:,}", "empty" if is_empty else shown])
        is_counted = kind.name == INTEGER.name and not is_array and len(names) > 1
        if is_counted and _INDEX_NAME.fullmatch(name) and (name or not place):
            survey.remarks.append(f"Left out: column {place}, which is an index of the rows.")
        elif not is_blank:
            kinds[place if by_place else name] = "" if is_array else kind.name
    return kinds
