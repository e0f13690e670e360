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
    """Something is wrong with the data, such as a damaged file or a value that fits no transform.

    The message names the file, field and row where they are known, and says what to do. During an
    epoch, the error is raised by the `next()` of the batch that holds the row, and the following
    `next()` gives the following batch. `DataError` is a subclass of `ValueError`.

    Examples:
        >>> from dali_adapt import ArraySource, DaliLoader, DataError
        >>> from dali_adapt import transforms as T
        >>> source = ArraySource({"pet": ["eel", "dog"]})
        >>> batches = iter(DaliLoader(source, 1, transform=T.Labels(["cat", "dog"])))
        >>> try:
        ...     next(batches)
        ... except DataError as error:
        ...     print(error)  # doctest: +ELLIPSIS
        Row 0 of ... Labels got 'eel', which is not among its classes: ...
        >>> next(batches)["pet"].tolist()
        [1]
    """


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
    """The loader works, but less well than you probably expect.

    Examples are a shuffle that mixes too few rows, and a transform that was hardly meant for its
    data. The message says what to change. `LoaderWarning` is a subclass of `UserWarning`, so the
    `warnings` module can silence it or turn it into an exception.

    Examples:
        >>> import warnings
        >>> import torch
        >>> from dali_adapt import LoaderWarning
        >>> from dali_adapt import transforms as T
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", LoaderWarning)
        ...     T.Normalize(0.5, 0.25)(torch.full((2, 4), 200))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        dali_adapt.errors.LoaderWarning: Normalize has statistics for values from 0 to 1, ...
    """


def closed_error() -> RuntimeError:
    """Return the error for an iterator whose loader has been closed."""
    return RuntimeError("The loader was closed while it was being iterated.")


def warn(message: str) -> None:
    """Issue a LoaderWarning that points at the user's line, however deep the caller is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LoaderWarning, stacklevel=level)


def without_passwords(text: str) -> str:
    """Return ``text`` with asterisks for the passwords in its URLs and options."""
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
    """Return the error for a missing file, which lists similar names in its folder."""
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
    """Return a size for a message, such as "1.5 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"
