"""From a CSV file's bytes to its records and cells, with their lines.

This is the definition. pyarrow does the same much faster, where the text is plain enough.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import chardet
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ....errors import DataError, warn

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
SPACES = " \t\xa0"
SELDOM_QUOTED = "\t|"  # text between these is often written with no quoting at all
_LINE_END = re.compile(r"\r\n?|\n")
_BLOCK_BYTES = 8 << 20
_NAME_IT = 'Name its encoding, as in encoding="cp1252" or "shift_jis", or save it as UTF-8.'


def decoded_text(data: bytes, encoding: str | None, label: str) -> str:
    found = encoding or _detected_encoding(data)
    try:
        text = data.decode(found)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        problem = f"line {line:,} is not valid {found}"
        raise DataError(f"Cannot read {label}: {problem}. {_NAME_IT}") from None
    if encoding is None and found == "cp1252":
        warn(f"{label} is not UTF-8, so it is read as Windows-1252, which is a guess. {_NAME_IT}")
    return text.lstrip("\ufeff").removesuffix("\x1a")


def _detected_encoding(data: bytes) -> str:
    """chardet takes a header such as "BMI" for a bitmap, unless its capital goes. It has no answer
    for text with control characters."""
    options: dict[str, Any] = {"include_encodings": _ENCODINGS, "compat_names": False}
    guess = chardet.detect(data[:1].lower() + data[1:], max_bytes=len(data) or 1, **options)
    return guess["encoding"] or json.detect_encoding(data[:4])


class Record(NamedTuple):
    line: int
    start: int
    stop: int
    cells: list[str]
    bad_quote: bool  # a cell opens a quote that does not close at its end

    @property
    def used_width(self) -> int:
        """Without the empty cells at its end."""
        return next((len(self.cells) - n for n, cell in enumerate(self.cells[::-1]) if cell), 0)

    def fits(self, width: int) -> bool:
        return self.used_width <= width <= len(self.cells)


def records(
    text: str, delimiter: str, start: int = 0, line: int = 1, quoted: bool = True
) -> Iterator[Record]:
    """Those that are not empty. Spaces around a cell go, unless they are within its quotes."""
    mark, spaces = re.escape(delimiter), SPACES.replace(delimiter, "")
    enclosed = rf'[{spaces}]*"([^"]*(?:""[^"]*)*)"[{spaces}]*' if quoted else "(?!)()"
    cell = re.compile(rf"(?:{enclosed}|([^{mark}\r\n]*))(?:({mark})|\r\n?|\n|\Z)")
    while start < len(text):
        cells, stop, bad_quote = [], start, False
        while match := cell.match(text, stop):
            inner, bare, goes_on = match.groups()
            cells.append(bare.strip(spaces) if inner is None else inner.replace('""', '"'))
            bad_quote = bad_quote or (inner is None and cells[-1].startswith('"'))
            stop = match.end()
            if not goes_on:
                break
        if any(cells) or (len(cells) == 1 and inner is not None):  # "" is a missing value
            yield Record(line, start, stop, cells, bad_quote and delimiter not in SELDOM_QUOTED)
        line += len(_LINE_END.findall(text, start, stop))
        start = stop


def plain_columns(
    text: str, delimiter: str, width: int, quoted: bool
) -> list[pa.ChunkedArray] | None:
    """The cells of ``records``, if all have this width and pyarrow is sure to agree on them."""
    data = text.encode()
    has_quoting = quoted and '"' in text
    if text.startswith("\ufeff") or (has_quoting and not _quotes_are_plain(data, delimiter)):
        return None
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, quote_char=quoted and '"', newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    columns = table.columns
    if any(space in text for space in SPACES.replace(delimiter, "")):
        columns = [pc.utf8_trim(column, SPACES) for column in columns]
    empty = pc.equal(columns[0], "")
    for column in columns[1:]:
        if not pc.any(empty).as_py():
            break
        empty = pc.and_(empty, pc.equal(column, ""))
    if not pc.any(empty).as_py():
        return columns  # type: ignore[no-any-return]
    return [column.filter(pc.invert(empty)) for column in columns] if width > 1 else None


def _quotes_are_plain(data: bytes, delimiter: str) -> bool:
    """Every quote encloses a whole cell that has no spaces at its ends."""
    mark = f"\\x{ord(delimiter):02x}"
    edge = rf'(?:[^"{SPACES}]|"")'
    cell = rf'(?:"(?:{edge}(?:(?:[^"]|"")*{edge})?)?"|[^"{mark}\r\n]*)'
    whole = pa.array([data], pa.large_string())
    return bool(pc.match_substring_regex(whole, rf"\A{cell}(?:[{mark}\r\n]{cell})*\z")[0].as_py())
