"""Putting figures and users' names into reports."""

from __future__ import annotations

import html
import textwrap
from abc import ABC, abstractmethod

_WIDTH = 88


def printable(text: str) -> str:
    """With control characters spelled out, so that a terminal does not obey them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def three_figures(value: float) -> str:
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def factor(value: float) -> str:
    return f"{value:.2f}" if value < 10 else three_figures(value)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{three_figures(seconds)} s"
    return f"{three_figures(round(seconds * 1e3, 3))} ms"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


class Report(ABC):
    """Prints as a table with a few sentences under it, in a terminal and in a notebook."""

    @abstractmethod
    def _table(self) -> list[tuple[str, ...]]:
        """The header, then the rows. The first column is text, and the others figures."""

    @abstractmethod
    def _sentences(self) -> list[str]: ...

    def __repr__(self) -> str:
        rows = [list(map(printable, row)) for row in self._table()]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
        prose = [textwrap.fill(printable(text), _WIDTH) for text in self._sentences()]
        return "\n".join([*map(str.rstrip, lines), "", *prose])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            sides = ["left", *["right"] * (len(cells) - 1)]
            each = (
                f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f"<tr>{''.join(each)}</tr>"

        header, *rows = self._table()
        body = "".join(line("td", row) for row in rows)
        prose = "".join(f"<p>{html.escape(text)}</p>" for text in self._sentences())
        return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>{prose}"
