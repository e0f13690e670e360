"""Finding a CSV file's delimiter and header. The names that were asked for are the best clue."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ....errors import DataError
from ...tabular import plain_name
from ..base import ColumnPosition, CsvOptions, is_position
from ..parsing import is_missing, is_typed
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
    best = _likeliest_delimiter(samples, options.decimal)
    sample, width = samples[best], _common_width(samples[best])
    # A "3" is a name only under a header that is plain to see: any row may hold it.
    wanted = [n for n in names if not isinstance(n, ColumnPosition) and not is_position(n, width)]
    if not wanted or options.header is False:
        _require_one_reading(samples, best, label)
        return _by_content(best, sample, options.header, label)
    if named := _by_names(samples, best, wanted, label):
        return named
    # None is there. The error that follows lists the names that are.
    first = next(record for record in sample if len(record.cells) == width)
    has_words = options.header or not any(map(is_typed, first.cells))
    return _by_content(best, sample, has_words, label)


def _likeliest_delimiter(samples: dict[str, list[Record]], decimal: str | None) -> str:
    uncut = [record.cells for record in samples.get(";", [])[1:]]
    if decimal == "," and uncut and all(len(c) == 1 and is_typed(c[0]) for c in uncut):
        return ";"  # one column of numbers
    best = max(samples, key=lambda mark: _evenness(samples[mark]))
    return best if _evenness(samples[best]) else list(samples)[-1]


def _require_one_reading(samples: dict[str, list[Record]], best: str, label: str) -> None:
    def has_values(mark: str) -> bool:
        return any(map(is_typed, samples[mark][-1].cells))

    for other, sample in samples.items():
        as_even = _evenness(sample) == _evenness(samples[best]) > 0
        if as_even and has_values(other) and not has_values(best):
            raise DataError(
                f"The cells of {label} could be set off by {best!r} or by {other!r}. Say which, "
                "with delimiter=."
            )


def _by_names(
    samples: dict[str, list[Record]], best: str, names: list[str], label: str
) -> Layout | None:
    wanted = set(map(plain_name, names))

    def promise(mark: str, place: int) -> tuple[int, bool, bool]:
        record, below = samples[mark][place], samples[mark][place + 1 :][:_RECORDS_TO_FIT]
        found = len(wanted.intersection(map(plain_name, record.cells)))
        return found, record.used_width > 1 or _common_width(below) <= 1, mark == best

    promises = {
        (mark, place): promise(mark, place)
        for mark, sample in samples.items()
        for place in range(min(len(sample), _MOST_TITLE_RECORDS))
    }
    # The first of equals, since a cell further down may hold a column's name as its text.
    most = max(promises.values())
    (mark, place), *others = (at for at, own in promises.items() if own == most)
    if not promises[mark, place][0]:
        return None
    sample = samples[mark]
    for later in (at for own, at in others if own == mark):
        if (
            sample[later].start > sample[later - 1].stop
            and sample[later].cells != sample[place].cells
        ):
            raise DataError(
                f"Line {sample[place].line} of {label} could be its header, and so could line "
                f"{sample[later].line}, after an empty one. Remove the lines above the header, or "
                "that empty line, or name more of the columns."
            )
    return Layout(mark, sample[place], sample[place + 1 :][:_RECORDS_TO_FIT])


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

    is_told = header is not None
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
        words, values = words_and_values(first)
        if titles and values > words:  # that is a row, so the line above it is the header
            first, rest = titles[-1], [first, *rest]
        return Layout(mark, first, rest)
    # With no header under it, a line that could be a row is one. A short one is then an error.
    rows_too = [
        record
        for record in titles
        if not words_and_values(record)[0] and (len(record.cells) >= width or is_told or not typed)
    ]
    return Layout(mark, None, sample[sample.index(rows_too[0] if rows_too else first) :])
