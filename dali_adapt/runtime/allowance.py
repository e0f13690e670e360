"""A bound on what one piece of work may take, where only reading tells how large its rows are.

Code that learns a size calls ``reserve`` before it takes the memory. Whoever set the allowance then
does the work again in smaller pieces. The smallest piece has no allowance.
"""

from __future__ import annotations

import math
import threading


class OverAllowance(Exception):
    """It says nothing about the data, and never reaches a user."""


class _Here(threading.local):
    left = math.inf


_here = _Here()


class allowance:
    """Within it, this thread may reserve so many bytes, whatever an outer one has left."""

    __slots__ = ("_most", "_outer")

    def __init__(self, most: float) -> None:
        self._most = most

    def __enter__(self) -> None:
        self._outer, _here.left = _here.left, self._most

    def __exit__(self, *_: object) -> None:
        _here.left = self._outer


def bytes_left() -> float:
    return _here.left


def reserve(size: float) -> None:
    if size > _here.left:
        raise OverAllowance
    _here.left -= size
