"""The package's exceptions, and helpers that word their messages."""

from __future__ import annotations

import contextlib
import difflib
import errno
import operator
import os
import re
import sys
import warnings
from collections.abc import Iterable
from typing import Any

_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep
# In a URL, which may have lost a slash or its host, and as an option.
_PASSWORDS = re.compile(
    r"(:/+[^:/@\s]*:).*@\S*|(://[^:/@\s]*:)(?!\d+\b)\S+|((?:password|passwd|\bpwd)\s*[=:]\s*)\S+",
    re.I | re.S,
)


class DataError(ValueError):
    """Something is wrong with the data. The message says where, why and what to do."""


class RowError(DataError, IndexError):
    """A row number outside the data. An IndexError too, as any Dataset would raise."""


class SampleError(DataError):
    """A sample does not fit a transform. ``wrong`` marks values; its first axis counts samples."""

    def __init__(self, message: str, wrong: Any = None, *, place: int = 0) -> None:
        super().__init__(message)
        self.place = place if wrong is None else int(wrong.reshape(len(wrong), -1).any(1).argmax())


class StorageError(DataError):
    """A remote file cannot be read, whatever it holds. No row is at fault."""


class AccessError(StorageError, PermissionError):
    """A store has refused the credentials that a file was to be opened with."""


class MissingExtraError(ImportError, ValueError):
    """An argument asks for something that an optional dependency provides."""


class TimedOut(RuntimeError):
    """No batch came within ``timeout``. Nothing is lost, and the caller may try again."""


class LoaderWarning(UserWarning):
    """The loader works, but not as well as its user probably expects."""


def closed_error() -> RuntimeError:
    return RuntimeError("The loader was closed while it was being iterated.")


def warn(message: str) -> None:
    """Issue a LoaderWarning that points at the user's line, however deep the caller is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LoaderWarning, stacklevel=level)


def without_passwords(text: str) -> str:
    return _PASSWORDS.sub(r"\1\2\3***", text)


def nearest_first(wanted: str, names: Iterable[str], *, most: int = 20) -> str:
    """List ``names`` for a message, those most like ``wanted`` first."""
    matcher = difflib.SequenceMatcher(b=wanted.lower())

    def distance(name: str) -> float:
        matcher.set_seq1(name.lower())
        return -matcher.ratio()

    ranked = sorted(names, key=distance)
    listed = ", ".join(map(repr, ranked[:most])) or "nothing"
    return listed if len(ranked) <= most else f"{listed} and {len(ranked) - most:,} more"


def missing_file(path: str, what: str = "No such file") -> FileNotFoundError:
    folder, name = os.path.split(path)
    with contextlib.suppress(OSError):
        what += f" (its folder has {nearest_first(name, os.listdir(folder)[:10_000], most=5)})"
    return FileNotFoundError(errno.ENOENT, what, path)


def whole_number(name: str, value: Any, *, least: int | None = None) -> int:
    """Return the argument called ``name`` as an int, or say what is wrong with it."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def describe_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"
