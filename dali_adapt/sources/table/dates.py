"""Dates as people write them. Which number is the day is settled for a whole column at once."""

from __future__ import annotations

import contextlib
import datetime
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..tabular import CellError, microseconds

_MONTHS = [
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
]
_MONTH = "(?i:" + "|".join(f"{name}|{name[:3]}" for name in _MONTHS) + "|sept)"
_DAYS = {
    "ymd": r"([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})",
    "dmy": rf"([0-9]{{1,2}})(?:st|nd|rd|th|\.)?[ -]({_MONTH})\.?,?[ -]([0-9]{{4}}|[0-9]{{2}})",
    "mdy": rf"({_MONTH})\.? ([0-9]{{1,2}})(?:st|nd|rd|th)?,? ([0-9]{{4}})",
    "dmy.": r"([0-9]{1,2})\. ?([0-9]{1,2})\. ?([0-9]{4})",
    "??y": r"([0-9]{1,2})[-/]([0-9]{1,2})[-/]([0-9]{4})",
    "???": r"([0-9]{1,2})/([0-9]{1,2})/([0-9]{2})",
}
_TIME = (
    r"(?:(?:T|,? +)([0-9]{1,2}):([0-9]{2})(?::([0-9]{2})(?:[.,]([0-9]{1,9}))?)? ?([AaPp][Mm])?"
    r" ?(?:Z|UTC|GMT)?(?:([+-])([0-9]{2}):?([0-9]{2})?)?)?"
)
DATE = f"(?:{'|'.join(_DAYS.values())}){_TIME}"
_PATTERNS = {order: re.compile(day + _TIME) for order, day in _DAYS.items()}
_GIVE_A_FORMAT = 'Give its format, as in dtypes={<column>: "%d/%m/%Y"}, or keep it as text with str'


def parse_dates(cells: Any, form: str | None) -> np.ndarray:
    """Microseconds since 1970 UTC."""
    for zone in (None, "UTC") if form is None else ():
        with contextlib.suppress(pa.ArrowInvalid):
            return np.asarray(cells.cast(pa.timestamp("us", zone)).cast(pa.int64()).to_numpy())
    distinct = cells.unique()
    which: np.ndarray[Any, np.dtype[np.int32]] = pc.index_in(cells, distinct).to_numpy()
    texts = distinct.to_pylist()
    try:
        if form is not None:
            return _all(texts, _reader_of(form)).take(which)
        return _in_either_order(texts).take(which)
    except CellError as error:
        raise error.renumbered(lambda place: (which == place).argmax()) from None


def _reader_of(form: str) -> Callable[[str], datetime.datetime | datetime.time]:
    """A format with no day in it is for times of day, which strptime would put in 1900."""
    if set(re.findall("%(.)", form)) <= set("HIMSfpXzZ%"):
        return lambda text: datetime.datetime.strptime(text, form).timetz()
    return lambda text: datetime.datetime.strptime(text, form)


def _in_either_order(texts: list[str]) -> np.ndarray:
    readings, errors = [], []
    for order in ("dmy", "mdy"):
        try:
            readings.append(_all(texts, lambda text: _moment(text, order)))  # noqa: B023
        except CellError as error:
            errors.append(error)
    if not readings:
        raise max(errors, key=lambda error: error.place or 0)
    if (differs := readings[0] != readings[-1]).any():
        place = int(differs.argmax())
        problem = f"{texts[place]!r} could have its day or its month first. {_GIVE_A_FORMAT}"
        raise CellError(problem, place)
    return readings[0]


def _all(texts: list[str], parse: Callable[[str], datetime.datetime | datetime.time]) -> np.ndarray:
    moments = np.empty(len(texts), np.int64)
    for place, text in enumerate(texts):
        try:
            moments[place] = microseconds(parse(text))
        except (ValueError, OverflowError) as error:
            raise CellError(
                f"{text!r:.80} is not a date ({error}). {_GIVE_A_FORMAT}", place
            ) from None
    return moments


def _moment(text: str, unclear_order: str) -> datetime.datetime:
    matches = ((order, pattern.fullmatch(text)) for order, pattern in _PATTERNS.items())
    order, match = next(((order, match) for order, match in matches if match), ("", None))
    if match is None:
        raise ValueError("unlike the others")
    parts = dict(zip(unclear_order if "?" in order else order, match.groups()[:3], strict=False))
    if len(parts["y"]) < 4:
        raise ValueError("its year has no century")
    name = parts["m"][:3].lower()
    month = int(name) if name.isdigit() else [one[:3] for one in _MONTHS].index(name) + 1
    hour, minute, second, fraction, half, sign, zone_hours, zone_minutes = match.groups("")[3:]
    if half and not 1 <= int(hour) <= 12:
        raise ValueError(f"no such hour {half}")
    hours = int(hour) % 12 + 12 * (half[0] in "Pp") if half else int(hour or 0)
    clock = (hours, int(minute or 0), int(second or 0), int(fraction.ljust(6, "0")[:6]))
    offset = datetime.timedelta(hours=int(zone_hours or 0), minutes=int(zone_minutes or 0))
    zone = datetime.timezone(-offset if sign == "-" else offset)
    return datetime.datetime(int(parts["y"]), month, int(parts["d"]), *clock, tzinfo=zone)
