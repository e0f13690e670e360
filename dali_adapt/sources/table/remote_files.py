"""From a URL to the objects that it names: one, those that match, or those below it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...storage.objects import matching
from ...storage.urls import WILDCARD, is_http, public_name
from ..paths import natural_key


def listed(url: str, options: Mapping[str, Any], as_folder: bool) -> dict[str, str] | None:
    """From each object's URL to the end of its name, which a folder or a wildcard led to.

    None stands for a URL that names one object.
    """
    name = public_name(url)
    if as_folder:
        found = sorted(matching(url.rstrip("/") + "/**", options), key=str.encode)
        root = name.rstrip("/")
    elif (found := sorted(matching(url, options), key=natural_key)) == [url]:
        return None
    else:
        start, _, path = name.partition("://")
        host, _, path = path.partition("/")
        root = f"{start}://{host}/" + WILDCARD.split(path)[0].rpartition("/")[0]
    # By depth, since a listing may spell the scheme in another way.
    depth = len(_levels(root))
    return {one: "/".join(_levels(public_name(one))[depth:]) for one in found}


def may_be_folder(url: Any) -> bool:
    """An HTTP server's listing is a page of links, which may lead anywhere."""
    return isinstance(url, str) and not is_http(url) and "::" not in url


def _levels(name: str) -> list[str]:
    return list(filter(None, name.partition("://")[2].partition("::")[0].split("/")))
