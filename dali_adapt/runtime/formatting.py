"""Putting figures and users' names into reports."""

from __future__ import annotations

import textwrap
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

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


def table_lines(
    out: Console, header: Sequence[str], rows: Iterable[Sequence[str]], justify: JustifyMethod
) -> Iterator[Text]:
    """With no spaces at their ends. The first column is always on the left."""
    table = Table(box=None, show_header=any(header), pad_edge=False, header_style="underline")
    for place, title in enumerate(header):
        table.add_column(Text(title), overflow="fold", justify=justify if place else "left")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    for line in out.render_lines(table, pad=False):
        text = Text.assemble(*((piece.text, piece.style or "") for piece in line))
        text.rstrip()
        yield text


def progress_bar(**options: Any) -> Any:
    """A tqdm bar that starts no thread, and leaves the process's start method open."""
    from tqdm.auto import tqdm

    bar: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    bar.set_lock(threading.RLock())
    return bar(**options)


class Report(ABC):
    """Prints as a table with a few sentences under it, in a terminal and in a notebook."""

    @abstractmethod
    def _table(self) -> list[tuple[str, ...]]:
        """The header, then the rows. The first column is text, and the others figures."""

    @abstractmethod
    def _sentences(self) -> list[str]: ...

    def __repr__(self) -> str:
        header, *rows = self._table()
        lines = table_lines(Console(width=10_000, force_jupyter=False), header, rows, "right")
        prose = [textwrap.fill(printable(text), _WIDTH) for text in self._sentences()]
        return "\n".join([*map(str, lines), "", *prose])

    def _repr_html_(self) -> str:
        table = SubElement(report := Element("div"), "table")
        for number, row in enumerate(self._table()):
            line = SubElement(table, "tr")
            for place, cell in enumerate(row):
                style = f"text-align: {'right' if place else 'left'}"
                SubElement(line, "td" if number else "th", style=style).text = cell
        for sentence in self._sentences():
            SubElement(report, "p").text = sentence
        return tostring(report, "unicode", "html")
