"""Finding a CSV file's delimiter and header. The names that were asked for are the best clue."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...errors import DataError
from ..cells import plain_name
from .columns import is_position
from .options import CsvOptions
from .parsing import is_missing, is_typed
from .records import Record, records

_DELIMITERS = "\t;|,"  # the comma last, since it also stands within numbers and sentences
_RECORDS_SAMPLED = 200
_MOST_TITLE_RECORDS = 100
_RECORDS_TO_FIT = 50
_CHARACTERS_SAMPLED = 1 << 20
_DECLARED = re.compile(r'"?sep=(.)"?[ \t]*(?:\r\n?|\n)', re.I)


class Layout(NamedTuple):
    delimiter: str
    header: Record | None
    body: list[Record]  # its first records

    @property
    def width(self) -> int:
        return _common_width(self.body or ([self.header] if self.header else []))


def sniff(text: str, names: Sequence[str], options: CsvOptions, label: str) -> Layout:
    declared = _DECLARED.match(text)
    start, line = (declared.end(), 2) if declared else (0, 1)
    delimiters = options.delimiter or (declared[1] if declared else _DELIMITERS)
    samples = {mark: _sample(text, mark, start, line) for mark in delimiters}
    if not all(samples.values()):
        raise DataError(f"{label} is empty: it has neither a header nor rows.")
    best = max(samples, key=lambda mark: _evenness(samples[mark]))
    if not _evenness(samples[best]):
        best = delimiters[-1]
    sample, width = samples[best], _common_width(samples[best])
    wanted = {plain_name(name) for name in names if not is_position(name, width)}
    if not wanted or options.header is False:
        return _by_content(best, sample, options.header, label)

    def promise(layout: Layout) -> tuple[int, bool, bool]:
        cells = layout.header.cells if layout.header else []
        found = len(wanted.intersection(map(plain_name, cells)))
        return found, len(cells) > 1 or layout.width == 1, layout.delimiter == best

    # The first of equals wins, since a cell further down may hold a column's name as its text.
    layouts = (
        Layout(mark, record, own[place + 1 :][:_RECORDS_TO_FIT])
        for mark, own in samples.items()
        for place, record in enumerate(own[:_MOST_TITLE_RECORDS])
    )
    if promise(likeliest := max(layouts, key=promise))[0]:
        return likeliest
    # None is there. The error that follows lists the names that are.
    first = next(record for record in sample if len(record.cells) == width)
    has_words = options.header or not any(map(is_typed, first.cells))
    return _by_content(best, sample, has_words, label)


def _sample(text: str, mark: str, start: int, line: int) -> list[Record]:
    sample: list[Record] = []
    for record in itertools.islice(records(text, mark, start, line), _RECORDS_SAMPLED):
        sample.append(record)
        if record.stop > _CHARACTERS_SAMPLED and len(sample) > 8:
            break
    return sample


def _common_width(sample: list[Record]) -> int:
    counts = Counter(len(record.cells) for record in sample)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _evenness(sample: list[Record]) -> int:
    """How many records a delimiter cuts into the same number of cells, if that is most of them."""
    width = _common_width(sample)
    even = sum(len(record.cells) == width and not record.bad_quote for record in sample)
    return even if width > 1 and 2 * even >= len(sample) else 0


def _by_content(mark: str, sample: list[Record], header: bool | None, label: str) -> Layout:
    """A header has words where the rows below it have numbers, dates or booleans."""
    width = _common_width(sample)
    rows = [record.cells for record in sample[len(sample) // 2 :] if len(record.cells) == width]
    typed = [n for n in range(width) if 2 * sum(is_typed(cells[n]) for cells in rows) > len(rows)]

    def words_and_values(record: Record) -> tuple[int, int]:
        cells = [record.cells[n] for n in typed if n < len(record.cells)]
        values = sum(map(is_typed, cells))
        return len(cells) - values - sum(map(is_missing, cells)), values

    def could_be_a_title(record: Record) -> bool:
        short = len(record.cells) < width or record.used_width == 1 < width
        return short and not words_and_values(record)[1] and not is_missing(record.cells[0])

    titles = list(itertools.takewhile(could_be_a_title, sample[:-1]))
    first, *rest = sample[len(titles) :]
    if header is None:
        words, values = words_and_values(first)
        header = words > values
        counting = list(filter(None, first.cells)) == list(
            map(str, range(width - (not first.cells[0])))
        )
        if (words and not header) or (counting and width > 2):
            raise DataError(
                f"Line {first.line} of {label} could be a header or a row. Say which, with "
                "header=True or header=False."
            )
    if header:
        return Layout(mark, first, rest)
    # With no header under it, a line that could be a row is one.
    rows_too = [r for r in titles if len(r.cells) >= width and not words_and_values(r)[0]]
    return Layout(mark, None, sample[sample.index(rows_too[0] if rows_too else first) :])
