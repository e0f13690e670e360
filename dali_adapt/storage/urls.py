"""Telling URLs from paths, and showing them without their secrets."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

WILDCARD = re.compile(r"[*?\[]")

# Two letters at least, so not a drive. pathlib drops a URL's second slash.
_SCHEME = re.compile(r"([a-z][a-z0-9+.:-]+):/", re.I)
_USER = re.compile(r"(?<=://)[^/]*@|(?<=://)[^/:@]*:(?!\d+(?:/|$)).*@")
_QUERY = re.compile(r"\?(?=[\w.-]+=)")  # any other question mark is a wildcard
_OVER_HTTP = re.compile(r"(^|::)https?:/", re.I)
_SHORTEST_SECRET = 4


def is_url(name: str) -> bool:
    return (start := _SCHEME.match(name)) is not None and not os.path.exists(start[0])


def scheme_of(url: str) -> str:
    return url.partition(":/")[0].lower()


def is_http(url: str) -> bool:
    return scheme_of(url) in ("http", "https")


def server_of(url: str) -> tuple[str, str, str]:
    """What URLs have in common that one client can read: scheme, host, and any chained URL."""
    return scheme_of(url), url.partition("://")[2].partition("/")[0], url.partition("::")[2]


def split_query(url: str) -> tuple[str, str]:
    """What comes before the query, and the query with its question mark."""
    mark = re.search(r"\?", url) if _OVER_HTTP.search(url) else _QUERY.search(url)
    return (url[: mark.start()], url[mark.start() :]) if mark else (url, "")


def public_name(origin: Any) -> str:
    """Of a URL or an open file: without a user, a password or a query."""
    if not isinstance(origin, str):
        name = getattr(origin, "full_name", None) or getattr(origin, "name", None)
        return public_name(name) if isinstance(name, str) else f"<{type(origin).__name__}>"
    return _USER.sub("", split_query(origin)[0]) if is_url(origin) else origin


def without_queries(text: str) -> str:
    """Of the URLs of stored files in a message."""
    return re.sub(r"""((?:https?|s3a?|gs|az|abfss?):/[^\s?'"]*)\?[\w.-]+=[^\s'"]*""", r"\1", text)


def without_secrets(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Another library's words, which may quote what it was given."""
    address, query = split_query(url)
    secrets = [query, *re.split("[?&=]", query), *_texts_in(options)]
    for user in _USER.findall(address):
        secrets += user[:-1].split(":")
    text = re.sub(r"\?[^\s'\"]+", "", text)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(inner)
