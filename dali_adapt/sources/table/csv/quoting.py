"""Text between tabs or bars is often written with no quoting, so its quotes may be text."""

from __future__ import annotations

import itertools

import pyarrow as pa
import pyarrow.compute as pc

from ....errors import DataError
from ..parsing import is_missing, is_typed
from .headers import Layout, typed_columns
from .records import SELDOM_QUOTED, Record, records

_INSIDE = '(?:[^"]|"")*'


def quotes_are_text(text: str, layout: Layout, label: str) -> bool:
    """Whether two quotes that seem to enclose a cell lie in different cells of whole rows."""
    mark, width = layout.delimiter, len(layout.names)
    if mark not in SELDOM_QUOTED or '"' not in text or not layout.body or width < 2:
        return False
    start, line = layout.body[0].start, layout.body[0].line
    whole, edge = pa.array([text[start:]], pa.large_string()), f"[{mark}\r\n]"

    def has(pattern: str) -> bool:
        return bool(pc.match_substring_regex(whole, pattern)[0].as_py())

    def has_quoted(*inside: str) -> bool:
        cell = _INSIDE.join(['"', *inside, '"'])
        return has(rf"(?:\A|{edge}) *{cell} *(?:{edge}|\z)")

    if (layout.header and text[layout.header.start] == '"') or not has_quoted(edge):
        return False  # its writer quotes, or no quote hides anything
    cell = f'(?: *"{_INSIDE}" *|[^"{mark}\r\n]*)'
    has_bare_quotes = not has(rf"\A{cell}(?:{edge}{cell})*\z")
    hides_rows = has_quoted(f"[{mark}]", "\n") or has_quoted("\n", f"[{mark}]")
    if not (has_bare_quotes or hides_rows) and all(one.fits(width) for one in layout.body):
        return False
    doubtful = None
    for record in records(text, mark, start, line):
        if not any(mark in cell or "\n" in cell for cell in record.cells):
            continue
        lines = list(
            records(text[record.start : record.stop], mark, line=record.line, quoted=False)
        )
        if not all(one.fits(width) for one in lines):
            return False
        if not record.fits(width) or (len(lines) > 1 and has_bare_quotes):
            return True
        if len(lines) > 1:
            doubtful = doubtful or lines
    return doubtful is not None and _are_rows(doubtful, text, layout, label)


def _are_rows(lines: list[Record], text: str, layout: Layout, label: str) -> bool:
    """They are if each has its numbers where the other rows have theirs."""
    first = layout.body[0]
    rows = records(text, layout.delimiter, first.start, first.line)
    typed = typed_columns(list(itertools.islice(rows, len(layout.body))), layout.width)
    if not typed:
        raise DataError(
            f"Lines {lines[0].line} to {lines[-1].line} of {label} could be rows whose text holds "
            "quotes, or one row with a quoted cell. Pass the DataFrame of pandas.read_csv(path, "
            f"sep={layout.delimiter!r}, quoting=3) for the first, or quoting=0 for the second."
        )
    cells = [one.cells[place] for one in lines for place in typed if place < len(one.cells)]
    return all(is_typed(cell) or is_missing(cell) for cell in cells)
