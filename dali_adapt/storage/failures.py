"""What a client's exception means, and how the user is told.

A client's exceptions quote URLs and keys, so none is raised, chained or shown as it is.
"""

from __future__ import annotations

import asyncio
import errno
import os
import re
import ssl
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from ..errors import AccessError, MissingExtraError, StorageError
from .clients import Changed, NoLocalFile, NoRanges, Status, WebPage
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
    WEB_PAGE = auto()
    BAD_REDIRECT = auto()
    UNTRUSTED = auto()
    NO_LOCAL_FILE = auto()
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
    if "Redirect" in name:  # its words quote an address that may hold secrets of its own
        return Failure(Cause.BAD_REDIRECT, name, url)
    if unverified := re.search(r"certificate verify failed: (.*?) \(_ssl", str(error)):
        return Failure(Cause.UNTRUSTED, unverified[1], url)
    words = without_secrets(f"{name}: {error}".strip(": "), url, options)[:300]
    if any(word in name for word in _CREDENTIAL_WORDS):
        return Failure(Cause.REFUSED, name, url)
    for kinds, cause in (
        (FileNotFoundError, Cause.MISSING),
        (IsADirectoryError, Cause.FOLDER),
        (PermissionError, Cause.REFUSED),
        (Changed, Cause.CHANGED),
        (NoRanges, Cause.NO_RANGES),
        (WebPage, Cause.WEB_PAGE),
        (NoLocalFile, Cause.NO_LOCAL_FILE),
        (ImportError, Cause.NO_PACKAGE),
        ((TypeError, ValueError, LookupError, NotImplementedError), Cause.REJECTED),
    ):
        if isinstance(error, kinds):
            return Failure(cause, words, url)
    if (
        isinstance(error, OSError)
        and not isinstance(error, ssl.SSLError)
        and (error.errno or 0) > 0
    ):
        words = os.strerror(error.errno or 0)
    return Failure(Cause.REJECTED if "Validation" in name else Cause.PASSING, words, url)


def _status_of(error: BaseException) -> Status | None:
    if isinstance(error, Status):
        return error
    answer = getattr(error.__cause__, "response", None)  # botocore's, under s3fs's
    if isinstance(answer, dict) and "ResponseMetadata" in answer:
        word = str(answer.get("Error", {}).get("Code", ""))
        return Status(answer["ResponseMetadata"]["HTTPStatusCode"], word if word.isalpha() else "")
    number = error.status if hasattr(error, "status") else getattr(error, "code", None)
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
        Cause.WEB_PAGE: (
            "the server answers with a web page, such as a list of files or a form to sign in. "
            "Pass the URL of the file itself, with any token as a header in storage_options."
        ),
        Cause.BAD_REDIRECT: (
            "the server redirects in a circle, or to an address that is not HTTP. Pass the URL of "
            "the file itself."
        ),
        Cause.UNTRUSTED: (
            f"the server's certificate is not trusted ({failure.words}). If your organization "
            "made it, set SSL_CERT_FILE to the file of its authority before Python starts, or "
            "AWS_CA_BUNDLE for s3://."
        ),
        Cause.NO_LOCAL_FILE: (
            f"a file that the client needs cannot be read ({failure.words}). Check the path in "
            "AWS_CA_BUNDLE or REQUESTS_CA_BUNDLE."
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
