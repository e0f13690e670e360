"""Passing a user's exception on to the loop, with its own type and with what is known about it."""

from __future__ import annotations

from typing import Any


def rebuilt_exception(kind: Any, args: tuple[Any, ...]) -> Any:
    """Without its ``__init__``, which may take other arguments than those that it keeps."""
    error = kind.__new__(kind)
    error.args = args
    return error


def add_note(error: BaseException, note: str) -> None:
    if hasattr(error, "add_note"):
        error.add_note(note)
    # Before Python 3.11 the note joins the message, which an OSError does not take from args.
    elif isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror} ({note})"
    else:
        error.args = (f"{error}\n{note}",)
