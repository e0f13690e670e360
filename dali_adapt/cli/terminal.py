"""Printing. Whatever a name holds, it stays text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..wording import printable

_PIPED_WIDTH = 10_000


def console(stderr: bool = False) -> Console:
    """Piped output has no colour, whatever the environment says, and its lines are not folded."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if made.file.isatty():
        return made
    return Console(
        stderr=stderr,
        markup=False,
        emoji=False,
        highlight=False,
        force_terminal=False,
        color_system=None,
        width=_PIPED_WIDTH,
    )


def one_line(message: str) -> str:
    return printable(" ".join(line.strip() for line in message.strip().split("\n")))


def table(header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_header=any(header), show_edge=False, pad_edge=False)
    for title in header:
        made.add_column(Text(title), overflow="fold")
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    return made
