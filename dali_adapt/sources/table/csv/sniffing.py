"""Finding a CSV file's delimiter and header. The names that were asked for are the best clue."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from ....errors import DataError
from ...tabular import plain_name
from ..base import ColumnPosition, CsvOptions, is_position
from ..parsing import is_missing, is_typed
from .headers import (
    Layout,
    by_content,
    common_width,
    lowest_header,
    with_a_doubt_of_its_first_row,
    with_row_names,
    without_hash,
)
from .records import Record, records

_DELIMITERS = "\t;|,"  # the comma last, since it also stands within numbers and sentences
_RECORDS_SAMPLED = 200
_MOST_TITLE_RECORDS = 100
_RECORDS_TO_FIT = 50
_CHARACTERS_SAMPLED = 1 << 20
_EXPONENT = re.compile(r"-?[0-9]\.[0-9]+e[+-][0-9]+|nan|-?inf")
_DECLARED = re.compile(r'"?sep=(.)"?[ \t]*(?:\r\n?|\n)', re.I)


def sniff(
    text: str, names: Sequence[str], options: CsvOptions, label: str, *, quoted: bool
) -> Layout:
    """Without ``quoted``, a quote is a character like any other."""
    declared = _DECLARED.match(text)
    start, line = (declared.end(), 2) if declared else (0, 1)
    delimiters = options.delimiter or (declared[1] if declared else _DELIMITERS)
    samples = {mark: _sample(text, mark, start, line, quoted) for mark in delimiters}
    if not all(samples.values()):
        raise DataError(f"{label} is empty: it has neither a header nor rows.")
    best = _likeliest_delimiter(samples, options.decimal)
    if len(samples) > 1 and not _evenness(samples[best]):
        spaced = _sample(text, " ", start, line, quoted)
        if _is_set_off_by_spaces(spaced, samples[best], names, text.startswith('"', start)):
            samples, best = {" ": spaced}, " "
    if options.header is not False:
        layout = with_row_names(Layout(best, None, samples[best]), samples[best], text, label)
        if layout.header and set(map(plain_name, names)) & set(map(plain_name, layout.names)):
            return layout
    layout = _layout(samples, best, names, options.header, label)
    if options.header is not False:
        layout = with_row_names(layout, samples[layout.delimiter], text, label)
    return with_a_doubt_of_its_first_row(layout, label)


def _layout(
    samples: dict[str, list[Record]],
    best: str,
    names: Sequence[str],
    header: bool | None,
    label: str,
) -> Layout:
    sample, width = samples[best], common_width(samples[best])
    spelled = [name for name in names if not isinstance(name, ColumnPosition)]
    # A "3" is a name only under a header that is plain to see: any row may hold it.
    wanted = [name for name in spelled if not is_position(name, width)]
    if not wanted or header is False:
        _require_one_reading(samples, best, label)
        return by_content(best, sample, header, spelled, label)
    if named := _by_names(samples, best, wanted, label):
        return named
    # None is there. The error that follows lists the names that are.
    first = next(record for record in sample if len(record.cells) == width)
    layout = by_content(best, sample, header or not any(map(is_typed, first.cells)), [], label)
    return lowest_header(layout, label)


def _is_set_off_by_spaces(
    spaced: list[Record], whole: list[Record], names: Sequence[str], is_quoted: bool
) -> bool:
    """As R's write.table and np.savetxt have it. Any other line with spaces is one cell of text."""
    if not _evenness(spaced):
        return False
    if whole[-1].bad_quote:
        return not any(record.bad_quote for record in spaced) and is_quoted
    if plain_name(whole[0].cells[0]) in map(plain_name, names):
        return False
    last = spaced[-1].cells
    has_header = whole[0].cells[0].startswith("# ") and not is_typed(whole[-1].cells[0])
    return all(map(_EXPONENT.fullmatch, last)) or (has_header and all(map(_is_value, last)))


def _is_value(cell: str) -> bool:
    return is_typed(cell) or is_missing(cell)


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

    def promise(mark: str, place: int) -> tuple[int, bool, bool, bool]:
        record, below = samples[mark][place], samples[mark][place + 1 :][:_RECORDS_TO_FIT]
        exact = wanted.intersection(map(plain_name, record.cells))
        found = exact | (wanted & {plain_name(without_hash(record.cells[0]))})
        is_wide = record.used_width > 1 or common_width(below) <= 1
        return len(found), is_wide, mark == best, found == exact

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


def _sample(text: str, mark: str, start: int, line: int, quoted: bool) -> list[Record]:
    sample: list[Record] = []
    for record in itertools.islice(records(text, mark, start, line, quoted), _RECORDS_SAMPLED):
        if mark == " " and record.cells[0] == "#" and any(record.cells[1:]):  # np.savetxt's header
            record = record._replace(cells=record.cells[1:])
        sample.append(record)
        if record.stop > _CHARACTERS_SAMPLED and len(sample) > 8:
            break
    return sample


def _evenness(sample: list[Record]) -> int:
    """How many records a delimiter cuts into the same number of cells, if that is most of them."""
    width = common_width(sample)
    even = sum(len(record.cells) == width and not record.bad_quote for record in sample)
    return even if width > 1 and 2 * even >= len(sample) else 0
