"""Files that are named by URLs."""

from __future__ import annotations

import errno
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..errors import StorageError
from .block_cache import BLOCK_BYTES
from .clients import Transfer, Version
from .failures import Cause, Failure, explained, opening_error
from .remote import RemoteFile, RemoteStamp, Request
from .store import Store
from .urls import WILDCARD, is_http, public_name, scheme_of, server_of, split_query

# Some stores answer for a missing object as for another version.
_CHANGES = {Cause.CHANGED: "has been replaced or removed", Cause.MISSING: "has been removed"}


class RemoteObject(RemoteFile):
    def __init__(self, url: str, store: Store, stamp: RemoteStamp) -> None:
        super().__init__(url, stamp)
        self._store = store

    def release(self) -> None:
        self._store.release()

    def _fetch(self, requests: Sequence[Request], label: str) -> None:
        version = Version(self.stamp.size, self.stamp.version)
        transfers = [Transfer(self._origin, start, buffer, version) for start, buffer in requests]
        if (failure := self._store.fetch(transfers)) is not None:
            self._change = _CHANGES.get(failure.cause, self._change)
            self.check(label)
            named = label if self.name in label else f"{label} from {self.name!r}"
            raise StorageError(f"Cannot read {named}: {explained(failure)}")


def matching(pattern: str, options: Mapping[str, Any]) -> list[str]:
    """The URL itself, unless it has wildcards."""
    scheme = scheme_of(pattern)
    if not pattern[len(scheme) :].startswith("://"):
        raise ValueError(
            f"The URL {scheme}:/... lacks its second slash, which pathlib drops. Pass it as a str."
        )
    over_http = is_http(pattern)
    path = split_query(pattern)[0].partition("://")[2]
    if not WILDCARD.search(path.partition("/")[2] if over_http else path):
        return [pattern]
    found = Store.of(pattern, options).glob(pattern)
    if isinstance(found, Failure) and not (over_http and found.cause is not Cause.PASSING):
        raise opening_error(found)
    if isinstance(found, list) and found:
        return found
    if over_http and "*" not in path:
        return [pattern]
    cure = ". An HTTP server may not list its files, so name each in a list" if over_http else ""
    raise FileNotFoundError(
        errno.ENOENT, f"No object matches the pattern{cure}", public_name(pattern)
    )


def open_objects(urls: Iterable[str], options: Mapping[str, Any]) -> dict[str, RemoteObject]:
    """Each one's first block tells its size and version. A signed URL may not allow a HEAD."""
    firsts = {url: Transfer(url, 0, memoryview(bytearray(BLOCK_BYTES)), None) for url in urls}
    by_server, stores = defaultdict(list), {}
    for url, first in firsts.items():
        by_server[server_of(url)].append(first)
    for server, transfers in by_server.items():
        store = stores[server] = Store.of(transfers[0].url, options)
        if (failure := store.fetch(transfers)) is not None:
            store.release()
            if failure.cause is Cause.CHANGED and firsts[failure.url].version is None:
                name = public_name(failure.url)  # it has no first byte
                raise StorageError(f"Cannot open {name!r}: it is empty. Upload it again.")
            raise opening_error(failure)
    objects = {}
    for url, first in firsts.items():
        assert first.version is not None
        stamp = RemoteStamp(public_name(url), *first.version)
        objects[url] = RemoteObject(url, stores[server_of(url)], stamp)
        objects[url].head = bytes(first.buffer)
    return objects
