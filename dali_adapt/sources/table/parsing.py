"""From a column of text cells to numbers, booleans, dates or text. All cells must agree."""

from __future__ import annotations

import decimal
import numbers
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import warn
from ..tabular import BOOLEAN, FLOAT, INTEGER, TEXT, TIME, CellError, Cells, Kind
from .base import EXACT_IN_A_FLOAT, Wanted, is_for_dates, is_for_text
from .dates import DATE, parse_dates
from .texts import repeats_itself, shared_texts

WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")  # an integer that prints as it was written

_MISSING = {"", "-", "--", ".", "?", "#n/a", "#na", "<na>", "n/a", "n.a.", "na", "-nan", "nan"}
_MISSING |= {"nat", "nil", "none", "null", "\\n", "\u2013", "\u2014"}
_TRUTHS = [("true", "false"), ("wahr", "falsch"), ("vrai", "faux"), ("verdadero", "falso")]
# One of these alone may be a word: F for female, no for Norway.
_SHORT_TRUTHS = [
    ("yes", "no"),
    ("y", "n"),
    ("t", "f"),
    ("on", "off"),
    ("ja", "nein"),
    ("oui", "non"),
]
_GAPS = " '\xa0\u202f\u2019"
_ROWS_SAMPLED_FOR_CLUES = 1000
_AS_TEXT = "If the column is text, pass dtypes={<column>: str}"


def _number(point: str, group: str) -> str:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}{_GAPS}][0-9]{{3}})+)"
    digits = rf"(?:{whole}(?:[{point}][0-9]*)?|[{point}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    return rf"[+\u2212-]?(?:{digits}|(?i:inf|infinity))".replace(r"\u2212", "\u2212")


_NUMBER = {".": _number(".", ","), ",": _number(",", ".")}
_WORDS = "|".join(word for pair in _TRUTHS + _SHORT_TRUTHS for word in pair)
_TYPED = re.compile("|".join([*_NUMBER.values(), DATE, f"(?i:{_WORDS})"]))
_OTHER_DIGIT = re.compile(r"(?![0-9])\d")
_WIDE_MARKS = str.maketrans("\uff0e\uff0d", ".-")
# They parse as numbers, and nobody means them so: 007, 042.1, +4915112345678, 2310009E13.
_CODE = "[+-]?0[0-9].*|[+][0-9]{9,}|[0-9]{6,}[eE][0-9]+"
_ADDRESS = "[12]?[0-9]{1,2}([.][0-2][0-9]{2}){3}"
# Numbers with a decimal comma that no list of labels looks like: 1.234,5, -1,5, 3,05, 1,5e3.
_NO_LIST = "[0-9]+[.].*,.*|[\u2212-].*,.*|.*,0[0-9].*|.*,.*[eE].*"
_TENTHS_THAT_ARE_NO_LISTS = 8
_LONG_WHOLE = "-?[0-9]{16,19}(?:[.]0*)?"
_PLAIN_INTEGER = "-?(?:0|[1-9][0-9]{0,17})"
# As programs write them, and never a code.
_PLAIN_FLOAT = "-?(?:0|[1-9][0-9]*)(?:[.][0-9]+(?:[eE][+-]?[0-9]+)?|[eE][+-][0-9]+)?"
_ROWS_SAMPLED_FOR_A_POINT = 16


def is_typed(cell: str) -> bool:
    """Digits of any script count, so that a row which has them is never taken for a header."""
    cell = cell if cell.isascii() else _OTHER_DIGIT.sub("0", cell).translate(_WIDE_MARKS)
    return (
        len(cell) > 0 and cell.lower() not in ("y", "n", "t", "f") and bool(_TYPED.fullmatch(cell))
    )


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


class DecimalClues:
    """What the other columns say of a column's marks. They may hold lists such as 1,2."""

    def __init__(
        self, given: str | None, delimiter: str, columns: Sequence[Any], label: str
    ) -> None:
        self.given = given
        self._delimiter = delimiter
        self._columns = columns
        self._label = label

    def settle(self, example: str, has_commas: bool) -> str | None:
        """The decimal mark of a column whose every number could have either, such as 1,234."""
        shown = set(self._shown)
        if shown == {","} and (has_commas or self._delimiter != ","):
            if self._is_sure or (has_commas and self._delimiter == ";"):
                return ","
            if not has_commas and self._delimiter != ";":
                return None
            warn(
                f"{self._label} is read with a decimal comma, also in {example!r}, because it has "
                f'cells such as {self._shown[","]!r}. If those are lists, pass decimal=".". If '
                'they are numbers, decimal="," ends this warning.'
            )
            return ","
        usual = not shown and not has_commas and self._delimiter != ";"
        has_points = shown == {"."} and not (has_commas and self._delimiter == ";")
        return "." if usual or has_points else None

    def check_commas(self, cells: Any) -> None:
        """Before 1,2 is taken for a number."""
        commas = _matches(cells, ".*,.*")
        if self.given or not commas.any() or _are_no_lists(cells):
            return
        place = int(commas.argmax())
        if "." not in self._shown:
            pairs = cells.filter(commas)[:_ROWS_SAMPLED_FOR_CLUES].to_pylist()
            are_sorted = self._delimiter != ";" and not commas.all() and all(map(_ascends, pairs))
            if are_sorted and not self._is_sure:
                warn(
                    f"In {self._label}, {pairs[0]!r} is read as a number with a decimal comma, but "
                    "could be a list. Say which, with float or str in dtypes=."
                )
            return
        doubt = (
            f"{cells[place].as_py()!r} could be a number or a list, since other columns have a "
            f"decimal point, as in {self._shown['.']!r}. Say which, with float or str in dtypes="
        )
        if self._delimiter != ";":
            raise CellError(doubt, place)
        warn(f"In {self._label}, {doubt}. It is read as a number.")

    @cached_property
    def _telling(self) -> list[tuple[str, Any]]:
        """The first cells of each column that only one of the marks makes numbers of."""
        found = []
        for column in self._columns:
            present, _ = _present(column[:_ROWS_SAMPLED_FOR_CLUES])
            fitting = [mark for mark in _NUMBER if _matches(present, _NUMBER[mark]).all()]
            if len(fitting) == 1 and not _matches(present, _ADDRESS).all():
                found.append((fitting[0], present))
        return found

    @cached_property
    def _shown(self) -> dict[str, str]:
        """An example for each mark."""
        return {
            mark: cells[int(_matches(cells, ".*[.,].*").argmax())].as_py()
            for mark, cells in dict(self._telling).items()
        }

    @cached_property
    def _is_sure(self) -> bool:
        return any(_are_no_lists(cells) for mark, cells in self._telling if mark == ",")


def _are_no_lists(cells: Any) -> bool:
    """Labels that have two digits before a comma would have two after one as well."""
    if _matches(cells, _NO_LIST).any():
        return True
    tenths = cells.filter(_matches(cells, "[0-9]{2,},[0-9]")).unique()
    return len(tenths) >= _TENTHS_THAT_ARE_NO_LISTS and not _matches(cells, ".*,..+").any()


def _ascends(pair: str) -> bool:
    first, _, second = pair.partition(",")
    return first.isdecimal() and second.isdecimal() and float(first) < float(second)


def text_cells(column: Any) -> Cells:
    missing = _marks(pc.equal(column, ""))
    if repeats_itself(column):
        return shared_texts(column.dictionary_encode())._replace(missing=missing)
    return Cells(column.to_numpy(zero_copy_only=False), missing)


def parse_cells(column: Any, wanted: Wanted, fill: Any, clues: DecimalClues) -> tuple[Kind, Cells]:
    if is_for_text(wanted):
        return TEXT, text_cells(column)
    if (floats := _plain_floats(column, wanted, clues)) is not None:
        return FLOAT, floats
    if wanted is None and len(column) and _matches(column, _PLAIN_INTEGER).all():
        return INTEGER, Cells(column.cast(pa.int64()).to_numpy())
    present, missing = _present(column)
    try:
        parsed = _parsed(present, wanted, clues)
    except CellError as error:
        raise error.renumbered(np.flatnonzero(~missing).item) from None
    if parsed is None or (wanted is None and not len(present) and isinstance(fill, str)):
        return TEXT, text_cells(column)
    kind, values = parsed
    if (
        kind == INTEGER
        and wanted is None
        and missing.any()
        and not isinstance(fill, numbers.Integral)
    ):
        if (lost := values.astype(float).astype(object) != values.astype(object)).any():
            raise CellError(
                f"with missing cells it would be float64, which cannot hold {values[lost][0]}. "
                "Pass an integer in fill=, or dtypes={<column>: str}",
                int(np.flatnonzero(~missing)[lost.argmax()]),
            )
        kind = FLOAT
    spread = np.zeros(len(column), kind.dtype)
    spread[~missing] = values
    return kind, Cells(spread, missing)


def _plain_floats(column: Any, wanted: Wanted, clues: DecimalClues) -> Cells | None:
    """The usual column of floats, with one pattern where the general way tries a dozen."""
    if clues.given == "," or isinstance(wanted, str) or (wanted is not None and wanted.kind != "f"):
        return None
    first = column[:_ROWS_SAMPLED_FOR_A_POINT].to_pylist()
    if not any("." in cell and not re.fullmatch(_NUMBER[","], cell) for cell in first):
        return None  # the point may set off thousands
    if not _matches(column, f"(?:{_PLAIN_FLOAT})?").all():
        return None
    empty = pc.equal(column, "")
    missing = _marks(empty)
    values = (pc.if_else(empty, "0", column) if missing.any() else column).cast(pa.float64())
    values = values.to_numpy()
    is_large = np.abs(values) >= EXACT_IN_A_FLOAT
    if np.isinf(values).any() or (is_large.any() and _matches(column, _LONG_WHOLE).any()):
        return None
    return Cells(values, missing)


def _parsed(cells: Any, wanted: Wanted, clues: DecimalClues) -> tuple[Kind, np.ndarray] | None:
    """None for text."""
    if is_for_dates(wanted):
        return TIME, parse_dates(cells, wanted if isinstance(wanted, str) else None)
    assert not isinstance(wanted, str)
    if not len(cells):
        return FLOAT, np.empty(0)
    fits = {mark: _matches(cells, _NUMBER[mark]) for mark in clues.given or _NUMBER}
    if clues.given is None and fits["."].all() and fits[","].all():
        return _numbers(cells, _settled_mark(cells, clues), wanted)
    mark = max(fits, key=lambda mark: fits[mark].sum())
    if fits[mark].all():
        parsed = _numbers(cells, mark, wanted)
        if parsed and mark == "," and wanted is None:
            clues.check_commas(cells)
        return parsed
    if (truths := _truths(cells, insist=wanted is not None)) is not None:
        return BOOLEAN, truths
    like_numbers = _matches(cells, "|".join(_NUMBER.values()))
    if wanted is not None or 2 * like_numbers.sum() >= len(cells):
        place = int((fits[mark] if like_numbers.all() else like_numbers).argmin())
        cure = "Use one decimal mark" if like_numbers.all() else "Correct or empty the cell"
        cell, problem = cells[place].as_py(), f"is not a number like the others. {cure}"
        if _OTHER_DIGIT.search(cell) and is_typed(cell):
            problem = "has full-width digits, or those of another script. Write it with 0 to 9"
        raise CellError(f"{cell!r:.80} {problem}. {_AS_TEXT}", place)
    if 2 * _matches(cells, DATE).sum() >= len(cells):
        return TIME, parse_dates(cells, None)
    return None


def _settled_mark(cells: Any, clues: DecimalClues) -> str:
    marked = _marks(pc.match_substring_regex(cells, "[.,]"))
    if not marked.any():
        return "."
    place = int(marked.argmax())
    mark = clues.settle(cells[place].as_py(), bool(_matches(cells, ".*,.*").any()))
    if mark is None:
        raise CellError(
            f"the mark in {cells[place].as_py()!r} could be a decimal mark or could set off "
            'thousands. Name the decimal mark, with decimal="." or decimal=","',
            place,
        )
    return mark


def _numbers(cells: Any, mark: str, wanted: np.dtype[Any] | None) -> tuple[Kind, np.ndarray] | None:
    if wanted is None and (_matches(cells, _CODE).any() or _matches(cells, _ADDRESS).all()):
        return None
    group = "," if mark == "." else "."
    if wanted is not None and wanted.kind in "iu":  # so that a long 12.0 is not rounded as a float
        cells = pc.replace_substring_regex(cells, f"([0-9])[{mark}]0*$", r"\1")
    if _marks(pc.match_substring_regex(cells, f"[{group}{_GAPS}\u2212]|^[+]")).any():
        cells = pc.replace_substring_regex(cells, f"[{group}{_GAPS}]|^[+]", "")
        cells = pc.replace_substring(cells, "\u2212", "-")
    if _matches(cells, "-?[0-9]+").all() and (wanted is None or wanted.kind not in "fc"):
        whole = np.dtype(np.uint64) if wanted == np.uint64 else INTEGER.dtype
        try:
            return INTEGER._replace(dtype=whole), cells.cast(pa.from_numpy_dtype(whole)).to_numpy()
        except pa.ArrowInvalid:
            if wanted is None:
                return None  # too long for int64, and a float would change them
    cells = pc.replace_substring(cells, mark, ".")
    values = cells.cast(pa.float64()).to_numpy()
    for place in np.flatnonzero(np.isinf(values)).tolist():
        if "inf" not in (cell := cells[place].as_py()).lower():
            raise CellError(f"float64 cannot hold {cell}. {_AS_TEXT}", place)
    if (wanted is None or wanted.kind in "iu") and (np.abs(values) >= EXACT_IN_A_FLOAT).any():
        _require_exact(cells, values, wanted)
    return FLOAT, values


def _require_exact(cells: Any, values: np.ndarray, wanted: np.dtype[Any] | None) -> None:
    """A long whole number beside floats may be an id. One that prints its float is a float."""
    in_doubt = _matches(cells, _LONG_WHOLE) if wanted is None else np.isfinite(values)
    for place in np.flatnonzero(in_doubt & (np.abs(values) >= EXACT_IN_A_FLOAT)).tolist():
        value, cell = float(values[place]), cells[place].as_py()
        written = decimal.Decimal(cell)
        if written != value and (wanted is not None or written != decimal.Decimal(repr(value))):
            raise CellError(
                f"not all of its cells are plain integers, and as float64 {cell} would be rounded. "
                "Pass dtypes={<column>: str}, or float to have it rounded",
                place,
            )


def _truths(cells: Any, insist: bool) -> np.ndarray | None:
    lower = pc.utf8_lower(cells)
    words = set(lower.unique()[:64].to_pylist())
    for pair in _TRUTHS + _SHORT_TRUTHS:
        if words == set(pair) or (words < set(pair) and (insist or pair in _TRUTHS)):
            return _marks(pc.equal(lower, pair[0]))
    known = _marks(pc.is_in(lower, pa.array(_TRUTHS[0])))
    if 2 * known.sum() > len(cells) and len(words) < 4:
        place = int(known.argmin())
        raise CellError(
            f"{cells[place].as_py()!r:.80} is neither true nor false. {_AS_TEXT}", place
        )
    return None


def _present(column: Any) -> tuple[Any, np.ndarray]:
    """The cells that are not missing, if the column is not text; and marks for the others."""
    trimmed = pc.utf8_trim_whitespace(column)
    missing = pc.is_in(pc.ascii_lower(trimmed), pa.array(sorted(_MISSING)))
    return trimmed.filter(pc.invert(missing)), _marks(missing)


def _matches(cells: Any, pattern: str) -> np.ndarray:
    return _marks(pc.match_substring_regex(cells, rf"\A(?:{pattern})\z"))


def _marks(booleans: Any) -> np.ndarray:
    return np.asarray(booleans.to_numpy(zero_copy_only=False), bool)
