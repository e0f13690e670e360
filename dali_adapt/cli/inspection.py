"""``dali-adapt inspect``: printing a survey."""

from __future__ import annotations

from rich.text import Text

from ..errors import DataError
from .inspect.recipe import Survey
from .terminal import console, one_line, print_table

_MOST_ROWS, _MOST_NOTES = 100, 10


def show(survey: Survey) -> None:
    out = console()
    out.print(Text(one_line(survey.title), "bold"), soft_wrap=True)
    out.print()
    print_table(out, survey.header, survey.rows[:_MOST_ROWS])
    if len(survey.rows) > _MOST_ROWS:
        out.print(f"and {len(survey.rows) - _MOST_ROWS:,} more")
    slow = survey.slow or ["Nothing was found."]
    for title, notes in (("What will be slow", slow), ("Remarks", survey.remarks)):
        notes = list(dict.fromkeys(notes))
        if len(notes) > _MOST_NOTES:
            notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES:,} more"]
        if notes:
            out.print(Text(f"\n{title}", "bold"))
        for note in notes:
            out.print(Text(f"- {one_line(note)}"))
    if survey.recipe is None:
        if survey.remarks:
            raise DataError(f"Nothing in it can be loaded. {survey.remarks[0]}")
        out.print("\nNothing in it can be loaded as rows.")
        return
    out.print(Text("\nTo load it (the fields are a guess unless you named them)\n", "bold"))
    out.print(Text(survey.recipe.code()), soft_wrap=True)
