"""Signed URLs in place of S3's own requests, which take botocore several times the processor time.

An object is signed once in some minutes, and its ranges are then asked for by plain HTTP.
"""

from __future__ import annotations

import os
import ssl
import time
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

_VALID_SECONDS, _USED_SECONDS = 900, 300
_MOST_KEPT = 4096
# Any other setting may change how a request is sent, which only botocore knows.
_PLAIN_OPTIONS = {"key", "secret", "token", "anon", "profile", "endpoint_url", "client_kwargs"}
_PLAIN_CLIENT_OPTIONS = {"endpoint_url", "region_name"}


class Signatures:
    def __init__(self, files: Any, client: Any, options: Mapping[str, Any]) -> None:
        """``files`` is s3fs's file system, and ``client`` the botocore client in it."""
        from botocore.utils import get_environ_proxies  # type: ignore[import-untyped]

        self._files = files
        self._is_plain = (
            _PLAIN_OPTIONS.issuperset(options)
            and _PLAIN_CLIENT_OPTIONS.issuperset(options.get("client_kwargs") or ())
            and not get_environ_proxies(client.meta.endpoint_url)
        )
        # The options of an HTTP client that trusts whom botocore trusts.
        self.http_options: dict[str, Any] = {"encoded": True}
        bundle = files.session.get_config_variable("ca_bundle") or os.getenv("REQUESTS_CA_BUNDLE")
        if bundle and self._is_plain and client.meta.endpoint_url.startswith("https"):
            self.http_options["ssl"] = ssl.create_default_context(cafile=bundle)
        self._usable_from: dict[str, float] = {}  # for each bucket whose region botocore has found
        self._signed: OrderedDict[str, tuple[str, float]] = OrderedDict()
        client.meta.events.register("choose-signer.s3.GetObject", _with_version_4)

    async def of(self, url: str, bucket: str) -> str | None:
        """None where botocore has to make the request."""
        now = time.monotonic()
        if not self._is_plain or now < self._usable_from.get(bucket, now + 1):
            return None
        signed, until = self._signed.pop(url, ("", now))
        if until <= now:
            signed, until = await self._files._url(url, _VALID_SECONDS), now + _USED_SECONDS
        self._signed[url] = signed, until
        if len(self._signed) > _MOST_KEPT:
            self._signed.popitem(last=False)
        return signed

    def note_answer(self, bucket: str, *, signed_was_refused: bool) -> None:
        """To a request of botocore's. A policy may forbid signed URLs, or a token have expired."""
        if signed_was_refused:
            self._usable_from[bucket] = time.monotonic() + _USED_SECONDS
        self._usable_from.setdefault(bucket, 0.0)


def _with_version_4(signature_version: Any, **_: Any) -> str | None:
    """botocore signs URLs by version 2, which newer buckets refuse."""
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None
