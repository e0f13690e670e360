"""Putting figures and users' names into reports."""

from __future__ import annotations


def printable(text: str) -> str:
    """With control characters spelled out, so that a terminal does not obey them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
