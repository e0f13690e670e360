"""TableSource's arguments on how to read cells."""

from __future__ import annotations

import codecs
from typing import Any, NamedTuple

import numpy as np

from ...errors import DataError
from ...rows.dtypes import delivered_type

Wanted = np.dtype[Any] | str | None  # a type, a date format, or whatever the cells say


class CsvOptions(NamedTuple):
    """None stands for auto."""

    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    @classmethod
    def checked(cls, header: Any, delimiter: Any, decimal: Any, encoding: Any) -> CsvOptions:
        if not (header is None or isinstance(header, bool) or header == "auto"):
            raise ValueError(f'header must be True, False or "auto", not {header!r}')
        one = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter not in '"\r\n\0'
        if delimiter != "auto" and not (one and delimiter.isascii()):
            raise ValueError(f'delimiter must be one ASCII character or "auto", not {delimiter!r}')
        if decimal not in ("auto", ".", ","):
            raise ValueError(f'decimal must be ".", "," or "auto", not {decimal!r}')
        try:
            if encoding != "auto":
                codecs.lookup(encoding)
        except (LookupError, TypeError):
            raise ValueError(
                f'encoding must be a name such as "cp1251", not {encoding!r}'
            ) from None
        given: tuple[Any, ...] = (header or False, delimiter, decimal, encoding)
        return cls(*(None if value == "auto" else value for value in given))


def checked_dtype(name: str, given: Any) -> Wanted:
    if isinstance(given, str) and "%" in given:
        return given
    try:
        dtype: np.dtype[Any] = np.dtype(given)
        delivered = delivered_type(dtype, "")
    except (TypeError, DataError):
        raise TypeError(
            f'dtypes[{name!r}] must be a NumPy type, str, or a date format such as "%d/%m/%Y", '
            f"not {given!r}"
        ) from None
    return np.dtype("M8[us]") if dtype.kind == "M" else delivered


def is_for_dates(wanted: Wanted) -> bool:
    return isinstance(wanted, str) or (wanted is not None and wanted.kind == "M")
