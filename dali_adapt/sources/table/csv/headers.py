"""Telling a CSV file's header from its titles and its rows."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ....errors import DataError
from ..dates import DATE
from ..parsing import WHOLE, is_missing, is_typed
from .records import Record

_YEARS = range(1800, 2200)
_MOST_YEARS_APART = 10
_AS_LARGE_AS_YEARS = range(1000, 5000)
_FEWEST_IN_ORDER = 8  # one row in 20,000 has so many by chance
_DATE = re.compile(DATE)
_DASHES = {"", "-", "--", "\u2013", "\u2014"}
_SAY_WHICH = "Say which, with header=True or header=False."


class Layout(NamedTuple):
    delimiter: str
    header: Record | None
    body: list[Record]  # its first records
    doubts: tuple[str, ...] = ()  # to be warned of

    @property
    def width(self) -> int:
        return common_width(self.body or ([self.header] if self.header else []))

    @property
    def names(self) -> list[str]:
        if self.header is None:
            return list(map(str, range(self.width)))
        cells = self.header.cells
        return cells[: max(self.header.used_width, min(len(cells), self.width))]


def common_width(sample: Sequence[Record]) -> int:
    counts = Counter(len(record.cells) for record in sample)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def without_hash(name: str) -> str:
    return name.removeprefix("#").lstrip() or name


def typed_columns(sample: Sequence[Record], width: int) -> list[int]:
    """Those that hold numbers, dates or booleans further down."""
    rows = [record.cells for record in sample[len(sample) // 2 :] if len(record.cells) == width]
    return [n for n in range(width) if 2 * sum(is_typed(cells[n]) for cells in rows) > len(rows)]


def _words_and_values(record: Record, typed: list[int]) -> tuple[int, int]:
    cells = [record.cells[n] for n in typed if n < len(record.cells)]
    values = sum(map(is_typed, cells))
    return len(cells) - values - sum(map(is_missing, cells)), values


def by_content(
    mark: str, sample: list[Record], header: bool | None, names: Sequence[str], label: str
) -> Layout:
    """A header has words where the rows below it have numbers, dates or booleans.

    ``names`` are those asked for that could be positions too, such as "0".
    """
    width = common_width(sample)
    typed = typed_columns(sample, width)

    def could_be_a_title(record: Record) -> bool:
        short = len(record.cells) < width or record.used_width == 1 < width
        has_values = _words_and_values(record, typed)[1]
        return short and not has_values and not is_missing(record.cells[0])

    is_told = header is not None
    doubts: tuple[str, ...] = ()
    titles = list(itertools.takewhile(could_be_a_title, sample[:-1]))
    first, *rest = sample[len(titles) :]
    words, values = _words_and_values(first, typed)
    if header is None:
        header, doubts = (
            (True, ()) if words > values else _first_line(first, rest, typed, names, label)
        )
    elif header and titles and values > words:
        first, rest = titles[-1], [first, *rest]  # that is a row, so the line above is the header
    if header:
        layout = Layout(mark, first, rest)
        return layout if is_told else lowest_header(layout, label)
    # With no header under it, a line that could be a row is one. A short one is then an error.
    rows_too = [
        record
        for record in titles
        if not _words_and_values(record, typed)[0]
        and (len(record.cells) >= width or is_told or not typed)
    ]
    return Layout(mark, None, sample[sample.index(rows_too[0] if rows_too else first) :], doubts)


def lowest_header(layout: Layout, label: str) -> Layout:
    """One word among numbers may be a row's own, unless merged cells above it show a group."""
    typed, is_lower = typed_columns(layout.body, layout.width), False
    while layout.header and len(layout.body) > 1:
        lower, *body = layout.body
        words, values = _words_and_values(lower, typed)
        groups = layout.header.cells[1 : lower.used_width]
        has_groups = len(set(filter(None, groups))) < len(groups)
        if is_lower and words == lower.used_width == 1 < len(lower.cells):
            # Under several headers, pandas gives the name of its index a line of its own.
            cells = [lower.cells[0], *layout.header.cells[1:]]
            return layout._replace(header=lower._replace(cells=cells), body=body)
        if values or words < (1 if has_groups else 2):
            break
        doubt = (
            f"Line {lower.line} of {label} has words where the lines below have numbers, so it is "
            "taken for a second header and not read as a row. Remove one of the two headers. If it "
            "is a row, pass header=True."
        )
        doubts = layout.doubts if has_groups and words > 1 else (*layout.doubts, doubt)
        layout, is_lower = Layout(layout.delimiter, lower, body, doubts), True
    return layout


def _labels(record: Record, typed: list[int]) -> range | None:
    """Its numbers, if they go up in equal steps, as years and the numbers of columns do."""
    cells = list(filter(is_typed, (record.cells[n] for n in typed if n < len(record.cells))))
    if not cells or not all(map(WHOLE.fullmatch, cells)):
        return None
    numbers = list(map(int, cells))
    step = numbers[1] - numbers[0] if len(numbers) > 1 else 1
    run = range(numbers[0], numbers[0] + step * len(numbers), step) if step > 0 else range(0)
    return run if list(run) == numbers else None


def _first_line(
    first: Record, rest: list[Record], typed: list[int], names: Sequence[str], label: str
) -> tuple[bool, tuple[str, ...]]:
    """Whether a first line that looks like the rows is a header, and any doubt of that."""
    width, labels = len(first.cells), _labels(first, typed)
    words, _ = _words_and_values(first, typed)
    has_corner = not first.cells[0] and bool(rest) and all(record.cells[0] for record in rest)
    counted = list(filter(None, first.cells)) == list(map(str, range(width - (not first.cells[0]))))
    is_named = bool(names) and set(names) <= set(first.cells)
    below = [record.cells[n] for record in rest[:8] for n in typed if n < len(record.cells)]
    are_years = bool(labels and len(labels) > 1 and labels[0] in _YEARS and labels[-1] in _YEARS)
    are_years &= labels is not None and labels.step <= _MOST_YEARS_APART
    whole_below = list(map(int, filter(WHOLE.fullmatch, below)))
    are_years &= bool(below) and not any(number in _YEARS for number in whole_below)
    each_year = labels is not None and len(labels) > 2 and labels.step == 1
    may_be_readings = not each_year and any(n in _AS_LARGE_AS_YEARS for n in whole_below)
    own = [n for n in typed if n < width and WHOLE.fullmatch(first.cells[n])]
    stands_out = bool(labels and rest) and not any(
        WHOLE.fullmatch(record.cells[n]) for record in rest for n in own if n < len(record.cells)
    )
    # As pandas writes an index.
    is_above_an_index = has_corner and width > 1 and (counted or len(labels or ()) > 2)
    if (
        is_above_an_index
        or (are_years and (is_named or not may_be_readings))
        or _has_dates_above_numbers(first, rest, typed)
        or (is_named and (words or stands_out or (counted and width > 2)))
    ):
        return True, ()
    if words or (counted and width > 2):
        raise DataError(f"Line {first.line} of {label} could be a header or a row. {_SAY_WHICH}")
    if not typed and _stands_above_classes(first, rest):
        return False, (
            f"Line {first.line} of {label} is read as a row, but could be a header. {_SAY_WHICH}",
        )
    is_a_run = labels is not None and bool(rest) and len(labels) > 2 and not _labels(rest[0], typed)
    is_a_run |= are_years or (
        bool(rest) and _is_sorted(first, typed) and not any(_is_sorted(r, typed) for r in rest[:8])
    )
    if is_a_run or (is_named and (counted or labels)) or (stands_out and (counted or len(own) > 1)):
        doubt = f"Line {first.line} of {label} is read as a row, but could be a header of numbers."
        return False, (f"{doubt} {_SAY_WHICH}",)
    return False, ()


def _has_dates_above_numbers(first: Record, rest: list[Record], typed: list[int]) -> bool:
    def dates(record: Record) -> set[int]:
        return {n for n in typed if n < len(record.cells) and _DATE.fullmatch(record.cells[n])}

    return len(own := dates(first)) > 1 and not any(own & dates(record) for record in rest)


def _is_sorted(record: Record, typed: list[int]) -> bool:
    """Whether it has many numbers that only rise or only fall, as a spectrum's wavelengths do."""
    numbers = []
    for cell in filter(is_typed, (record.cells[n] for n in typed if n < len(record.cells))):
        with contextlib.suppress(ValueError):
            numbers.append(float(cell.replace(",", ".")))
    return len(numbers) >= _FEWEST_IN_ORDER and sorted(set(numbers)) in (numbers, numbers[::-1])


def _stands_above_classes(first: Record, rest: list[Record]) -> bool:
    """In a table of text: the only line, or one whose cell no row of a class column repeats."""
    columns = zip(first.cells, *(record.cells for record in rest), strict=False)
    return (not rest and len(first.cells) > 1) or any(
        name not in cells and 0 < 2 * len(set(cells)) <= len(cells) for name, *cells in columns
    )


def with_row_names(layout: Layout, sample: list[Record], text: str, label: str) -> Layout:
    """R's write.table gives its first column, the names of the rows, no place in the header."""
    header = layout.header or sample[0]
    rows = [record for record in sample if record.start > header.start]
    width = len(header.cells) + 1
    if not rows or not all(header.cells) or any(len(row.cells) != width for row in rows):
        return layout
    names = [row.cells[0] for row in rows]
    if not any(row.cells[-1] for row in rows) or len(set(filter(None, names))) < len(names):
        return layout
    typed = typed_columns(rows, width)
    is_quoted = all(text[record.start] == '"' for record in (header, *rows))
    is_a_title = layout.header is None and (width == 2 and not (is_quoted and typed))
    is_a_short_row = layout.header is None and any(map(is_typed, header.cells))
    if is_a_title or is_a_short_row or _words_and_values(rows[0], typed)[0]:
        return layout
    doubts: tuple[str, ...] = ()
    if not is_quoted:
        # Between commas, one too many in each row is the likelier cause.
        if layout.delimiter == "," or not typed or any(map(is_typed, header.cells)):
            return layout
        doubts = (
            f"The header of {label} has one cell fewer than its rows, so its first column is taken "
            "for names of rows, as R writes them. Give every column a name to settle that.",
        )
    return Layout(layout.delimiter, header._replace(cells=["", *header.cells]), rows, doubts)


def with_a_doubt_of_its_first_row(layout: Layout, label: str) -> Layout:
    """A line of units, or the lower of two headers, would be a row of the text columns."""
    if layout.header is None or len(layout.body) < 2 or any(map(is_typed, layout.body[0].cells)):
        return layout
    typed = typed_columns(layout.body, layout.width)
    words, _ = _words_and_values(layout.body[0], typed)
    has_only_dashes = (
        bool(typed) and layout.body[0].used_width and set(layout.body[0].cells) <= _DASHES
    )
    if not (words or has_only_dashes):
        return layout
    doubt = (
        f"Line {layout.body[0].line} of {label} has no numbers where the lines below have, and is "
        "read as a row. If it holds units or a second header, remove it."
    )
    return layout._replace(doubts=(*layout.doubts, doubt))
