"""What a client's exception means, and how the user is told.

A client's exceptions quote URLs and keys, so none is raised, chained or shown as it is.
"""

from __future__ import annotations

import asyncio
import errno
import os
import ssl
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from ..errors import AccessError, MissingExtraError, StorageError
from .clients import Changed, NoRanges, Status
from .urls import public_name, scheme_of, without_secrets

_PACKAGES = {"gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs", "abfss": "adlfs"}
_PASSING_STATUSES = (408, 425, 429)
_CREDENTIAL_WORDS = ("Credential", "Token", "AccessKey", "Signature", "Authoriz")


class Cause(Enum):
    MISSING = auto()
    FOLDER = auto()
    REFUSED = auto()
    CHANGED = auto()
    NO_RANGES = auto()
    NO_PACKAGE = auto()
    REJECTED = auto()
    PASSING = auto()  # worth another attempt


class Failure(NamedTuple):
    cause: Cause
    words: str
    url: str

    def __repr__(self) -> str:
        return f"Failure({self.cause.name}, {self.words!r})"


def failure_of(error: Exception, url: str, options: Mapping[str, Any]) -> Failure:
    if (status := _status_of(error)) is not None:
        return Failure(_cause_of_status(status), str(status), url)
    name = type(error).__name__
    if isinstance(error, (TimeoutError, asyncio.TimeoutError)):
        return Failure(Cause.PASSING, "no answer came in time", url)
    words = without_secrets(f"{name}: {error}".strip(": "), url, options)[:300]
    if any(word in name for word in _CREDENTIAL_WORDS):
        return Failure(Cause.REFUSED, name, url)
    for kinds, cause in (
        (FileNotFoundError, Cause.MISSING),
        (IsADirectoryError, Cause.FOLDER),
        (PermissionError, Cause.REFUSED),
        (Changed, Cause.CHANGED),
        (NoRanges, Cause.NO_RANGES),
        (ImportError, Cause.NO_PACKAGE),
        ((TypeError, ValueError, LookupError, NotImplementedError, ssl.SSLError), Cause.REJECTED),
    ):
        if isinstance(error, kinds):
            return Failure(cause, words, url)
    if isinstance(error, OSError) and (error.errno or 0) > 0:
        words = os.strerror(error.errno or 0)
    return Failure(Cause.REJECTED if "Validation" in name else Cause.PASSING, words, url)


def _status_of(error: BaseException) -> Status | None:
    if isinstance(error, Status):
        return error
    answer = getattr(error.__cause__, "response", None)  # botocore's, under s3fs's
    if isinstance(answer, dict) and "ResponseMetadata" in answer:
        word = str(answer.get("Error", {}).get("Code", ""))
        return Status(answer["ResponseMetadata"]["HTTPStatusCode"], word * word.isalpha())
    number = getattr(error, "status", None) or getattr(error, "code", None)
    return Status(number) if isinstance(number, int) and number > 400 else None


def _cause_of_status(status: Status) -> Cause:
    if status.number in (401, 403) or any(word in status.word for word in _CREDENTIAL_WORDS):
        return Cause.REFUSED
    if status.number in (404, 410):
        return Cause.MISSING
    if status.number in (412, 416):
        return Cause.CHANGED
    if status.number >= 500 or status.number in _PASSING_STATUSES or "Timeout" in status.word:
        return Cause.PASSING
    return Cause.REJECTED


def opening_error(failure: Failure) -> Exception:
    name, scheme = public_name(failure.url), scheme_of(failure.url)
    if failure.cause is Cause.MISSING:
        what = "No such bucket" if "NoSuchBucket" in failure.words else "No such object"
        return FileNotFoundError(errno.ENOENT, f"{what}. Check the URL and the endpoint", name)
    if failure.cause is Cause.NO_PACKAGE:
        beside = f" {_PACKAGES[scheme]}" if scheme in _PACKAGES else ""
        return MissingExtraError(
            f"Reading {scheme}:// needs a package that is missing ({failure.words}). "
            f'Run: pip install "dali-adapt[remote]"{beside}'
        )
    kind = AccessError if failure.cause is Cause.REFUSED else StorageError
    return kind(f"Cannot open {name!r}: {explained(failure)}")


def explained(failure: Failure) -> str:
    """The cause and the cure."""
    return {
        Cause.REFUSED: (
            f"access was denied ({failure.words}). Check the credentials in storage_options or "
            "the environment, and that a signed URL has not expired. For a public bucket, pass "
            'storage_options={"anon": True}.'
        ),
        Cause.FOLDER: "it is a folder. Name a file, or a pattern with * in it.",
        Cause.NO_RANGES: (
            "the server ignores the Range header, so the file cannot be read in place. Serve it "
            "from one that supports byte ranges, or download it and pass its path."
        ),
        Cause.CHANGED: "it was replaced while it was being opened. Make the source again.",
        Cause.PASSING: (
            f"the request failed each time that it was tried ({failure.words}). Check the "
            "network and the server's address."
        ),
    }.get(
        failure.cause,
        f"the request cannot be made ({failure.words}). Check the URL and storage_options.",
    )
