"""Text that is not UTF-8, in databases that do not check it.

A batch gets it as Latin-1. As a key it has to find its own bytes again, and to differ from the same
letters in UTF-8, so a key holds those bytes as lone surrogates.
"""

from __future__ import annotations

import re
from typing import Any

_ESCAPED = re.compile("[\udc80-\udcff]")


class Latin1(str):
    """It was stored so."""

    def as_key(self) -> str:
        return self.encode("latin-1").decode(errors="surrogateescape")


def decoded(stored: bytes) -> str:
    try:
        return stored.decode()
    except UnicodeDecodeError:
        return Latin1(stored, "latin-1")


def is_escaped(key: Any) -> bool:
    return isinstance(key, str) and _ESCAPED.search(key) is not None


def stored_key(key: str) -> bytes:
    return key.encode(errors="surrogateescape")
