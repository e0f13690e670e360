"""From a file's bytes to its text."""

from __future__ import annotations

import codecs
import re

from ...errors import DataError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, which it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_SAMPLE_BYTES = 4096
_LIKE_UTF8 = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}")
# Western words have an accent here and there. Other scripts give runs, or symbols within words.
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{4}|[\x80-\x90\x98-\x9f\xa1-\xff]{5}|[A-Za-z][\x81-\x84\x86-\x89\xa2-\xa5\xb1\xb3"
    rb"\xb6\xb9\xbc-\xbf][a-z]|[a-z][\x8a\x8c\x8e][a-z]|[A-Za-z]\x9f|\xa3[a-z\xe0-\xff]"
)


def decode(data: bytes, encoding: str | None, label: str) -> str:
    chosen = encoding or _guess(data, label)
    try:
        text = data.decode(chosen)
    except UnicodeError as error:
        raise _unreadable(
            data, getattr(error, "start", 0), f"is not valid {chosen}", label
        ) from None
    return text.lstrip("\ufeff").removesuffix("\x1a")


def _guess(data: bytes, label: str) -> str:
    for mark, name in _MARKS:
        if data.startswith(mark):
            return name
    sample = data[:_SAMPLE_BYTES]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) // 8:
        if min(even, odd) > len(sample) // 8:
            raise _unreadable(data, 0, "is not text", label)
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        data.decode()
    except UnicodeDecodeError as error:
        if _LIKE_UTF8.search(data):
            raise _unreadable(data, error.start, "is not UTF-8 as others are", label) from None
        if foreign := _NOT_WESTERN.search(data):
            problem = "is neither UTF-8 nor, by the look of it, Windows-1252"
            raise _unreadable(data, foreign.start(), problem, label) from None
        return "cp1252"
    return "utf-8"


def _unreadable(data: bytes, offset: int, problem: str, label: str) -> DataError:
    line = data.count(b"\n", 0, offset) + 1
    return DataError(
        f"Cannot read {label}: line {line:,} {problem}. Name its encoding, as in "
        'encoding="cp1252", "cp1251" or "shift_jis", or save it as UTF-8.'
    )
