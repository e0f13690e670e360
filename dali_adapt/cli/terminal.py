"""Printing. Whatever a name holds, it stays text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..runtime.formatting import printable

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


def print_table(out: Console, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, show_header=any(header), pad_edge=False, header_style="underline")
    for title in header:
        table.add_column(Text(title), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    for line in out.render_lines(table, pad=False):
        text = Text.assemble(*((piece.text, piece.style or "") for piece in line))
        text.rstrip()
        out.print(text, soft_wrap=True)
